/* PNG, through libpng. */
#include <png.h>

#include "image/raster.h"

static void on_error(png_structp png, png_const_charp cause) {
    raster_refuse("PNG", cause, png_get_error_ptr(png));
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, png_const_charp cause) { (void)png, (void)cause; }

static void read_bytes(png_structp png, png_bytep to, size_t n_bytes) {
    struct view *rest = png_get_io_ptr(png);
    if (n_bytes > rest->size) png_error(png, "it ends early");
    memcpy(to, rest->data, n_bytes);
    *rest = view_slice(*rest, n_bytes, rest->size);
}

static void read_rows(png_structp png, png_infop info, struct raster *raster) {
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_add_alpha(png, 255, PNG_FILLER_AFTER);
    png_set_gray_to_rgb(png);
    int n_passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    for (int pass = 0; pass < n_passes; pass++)
        for (int y = 0; y < raster->height; y++)
            png_read_row(png, raster->rgb + (size_t)y * raster->width * 4, NULL);
    png_read_end(png, info);
    raster_lay_on_white(raster);
}

static idem_status read_file(png_structp png, png_infop info, struct raster *raster, idem_error *err) {
    if (setjmp(png_jmpbuf(png))) return IDEM_ERR_FORMAT;
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
    /* Text and profiles would be inflated, to no purpose. */
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_AS_DEFAULT, (png_const_bytep) "eXIf", 1);
    png_read_info(png, info);
    TRY(raster_begin(raster, png_get_image_width(png, info), png_get_image_height(png, info), err));
    if (raster->rgb) read_rows(png, info, raster);
    png_bytep exif;
    png_uint_32 n_bytes;
    if (png_get_eXIf_1(png, info, &n_bytes, &exif))
        raster->orientation = exif_orientation((struct view){(const char *)exif, n_bytes});
    return IDEM_OK;
}

idem_status raster_read_png(struct view file, struct raster *raster, idem_error *err) {
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, err, on_error, on_warning);
    png_infop info = png_create_info_struct(png);
    png_set_read_fn(png, &file, read_bytes);
    idem_status status = info ? read_file(png, info, raster, err) : FAIL_NO_MEMORY(err, "an image");
    png_destroy_read_struct(&png, &info, NULL);
    return status;
}
