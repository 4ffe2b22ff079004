/* JPEG, through libjpeg-turbo with its defaults. */
#include <setjmp.h>
#include <stdio.h>

#include <jpeglib.h>

#include <jerror.h>

#include "image/raster.h"

enum { MAX_SCANS = 100 }; /* each takes a pass over the image, and a few bytes of the file */

struct reader {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    char cause[JMSG_LENGTH_MAX];
};

/* The library's own table comes with code that prints, and that cannot be linked into a shared library. */
static const char *const MESSAGES[] = {
#define JCOPYRIGHT_SHORT ""
#define JVERSION ""
#define JMESSAGE(code, text) text,
#include <jerror.h> /* NOLINT(readability-duplicate-include) */
};

static void on_error(j_common_ptr jpeg) {
    struct reader *reader = (struct reader *)jpeg;
    const char *text = MESSAGES[jpeg->err->msg_code];
    snprintf(reader->cause, sizeof reader->cause, "%.*s", (int)strcspn(text, "%0"), text);
    longjmp(reader->escape, 1);
}

static void on_reset(j_common_ptr jpeg) { (void)jpeg; }

/* The library only warns of missing data, and fills in grey. */
static void on_message(j_common_ptr jpeg, int level) {
    if (level < 0 && (jpeg->err->msg_code == JWRN_JPEG_EOF || jpeg->err->msg_code == JWRN_HIT_MARKER))
        on_error(jpeg);
}

static void on_progress(j_common_ptr jpeg) {
    struct reader *reader = (struct reader *)jpeg;
    if (reader->jpeg.input_scan_number <= MAX_SCANS) return;
    snprintf(reader->cause, sizeof reader->cause, "it has more than %d scans", MAX_SCANS);
    longjmp(reader->escape, 1);
}

/* Files store inks inverted, as Adobe's programs do. */
static void convert_inks(const uint8_t *cmyk, int width, uint8_t *rgb) {
    for (int x = 0; x < width; x++, cmyk += 4)
        for (int i = 0; i < 3; i++) *rgb++ = (uint8_t)(cmyk[3] - (cmyk[3] * (255 - cmyk[i]) + 127) / 255);
}

static void read_rows(struct jpeg_decompress_struct *jpeg, struct raster *raster) {
    bool has_inks = jpeg->out_color_space == JCS_CMYK;
    if (!has_inks) jpeg->out_color_space = JCS_RGB;
    jpeg_start_decompress(jpeg);
    JSAMPARRAY inks = jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, 4 * jpeg->output_width, 1);
    while (jpeg->output_scanline < jpeg->output_height) {
        JSAMPROW row = raster->rgb + (size_t)jpeg->output_scanline * raster->width * 3;
        jpeg_read_scanlines(jpeg, has_inks ? inks : &row, 1);
        if (has_inks) convert_inks(inks[0], raster->width, row);
    }
}

static idem_status read_file(struct reader *reader, struct view file, struct raster *raster,
                             idem_error *err) {
    struct jpeg_decompress_struct *jpeg = &reader->jpeg;
    if (setjmp(reader->escape))
        return reader->errors.msg_code == JERR_OUT_OF_MEMORY ? FAIL_NO_MEMORY(err, "an image")
                                                             : raster_refuse("JPEG", reader->cause, err);
    jpeg_create_decompress(jpeg);
    jpeg->progress = &reader->progress;
    jpeg_mem_src(jpeg, (const unsigned char *)file.data, file.size);
    jpeg_save_markers(jpeg, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(jpeg, TRUE);
    for (jpeg_saved_marker_ptr marker = jpeg->marker_list; marker && !raster->orientation;
         marker = marker->next)
        raster->orientation =
            exif_orientation((struct view){(const char *)marker->data, marker->data_length});
    TRY(raster_begin(raster, jpeg->image_width, jpeg->image_height, err));
    if (raster->rgb) read_rows(jpeg, raster);
    return IDEM_OK;
}

idem_status raster_read_jpeg(struct view file, struct raster *raster, idem_error *err) {
    struct reader reader = {
        .errors = {.error_exit = on_error, .emit_message = on_message, .reset_error_mgr = on_reset},
        .progress.progress_monitor = on_progress};
    reader.jpeg.err = &reader.errors;
    idem_status status = read_file(&reader, file, raster, err);
    jpeg_destroy_decompress(&reader.jpeg);
    return status;
}
