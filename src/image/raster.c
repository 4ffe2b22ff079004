#include "image/raster.h"

#include <inttypes.h>
#include <stdlib.h>

enum { MAX_SIDE_RATIO = 200 };

idem_status raster_refuse(const char *format, const char *cause, idem_error *err) {
    return FAIL(err, IDEM_ERR_FORMAT, "the %s file is damaged or cut short: %s", format, cause);
}

idem_status raster_begin(struct raster *raster, uint64_t width, uint64_t height, idem_error *err) {
    if (width * height == 0 || width * height > IDEM_MAX_IMAGE_PIXELS)
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "the image has %" PRIu64 " x %" PRIu64 " pixels, and must have from 1 to %d in all",
                    width, height, IDEM_MAX_IMAGE_PIXELS);
    if (MAX(width, height) > MAX_SIDE_RATIO * MIN(width, height))
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "the image has %" PRIu64 " x %" PRIu64
                    " pixels, but one side may be at most %d times the other",
                    width, height, MAX_SIDE_RATIO);
    raster->width = (int)width;
    raster->height = (int)height;
    if (raster->is_measured_only) return IDEM_OK;
    raster->rgb = calloc(width * height, 4);
    return raster->rgb ? IDEM_OK : FAIL_NO_MEMORY(err, "an image");
}

void raster_lay_on_white(struct raster *raster) {
    for (size_t i = 0; i < (size_t)raster->width * raster->height; i++) {
        const uint8_t *pixel = raster->rgb + 4 * i;
        int alpha = pixel[3];
        for (int c = 0; c < 3; c++)
            raster->rgb[3 * i + c] = (uint8_t)((pixel[c] * alpha + 255 * (255 - alpha) + 127) / 255);
    }
}

/* ---- Orientation ---- */

/* 0 for a number that lies outside. */
static size_t tiff_number(struct view tiff, size_t at, size_t n_bytes) {
    size_t number = 0;
    for (size_t i = 0; at + n_bytes <= tiff.size && i < n_bytes; i++)
        number = number << 8 | (uint8_t)tiff.data[at + (tiff.data[0] == 'I' ? n_bytes - 1 - i : i)];
    return number;
}

int exif_orientation(struct view exif) {
    enum { ENTRY_BYTES = 12, ORIENTATION_TAG = 274, TYPE_LONG = 4 };
    if (view_starts_with(exif, (struct view){EXIF_MARK, EXIF_MARK_BYTES}))
        exif = view_slice(exif, EXIF_MARK_BYTES, exif.size);
    if (tiff_number(exif, 2, 2) != 42) return 0;
    size_t directory = tiff_number(exif, 4, 4);
    for (size_t i = 0; i < tiff_number(exif, directory, 2); i++) {
        size_t entry = directory + 2 + i * ENTRY_BYTES;
        if (tiff_number(exif, entry, 2) != ORIENTATION_TAG) continue;
        size_t value = tiff_number(exif, entry + 8, tiff_number(exif, entry + 2, 2) == TYPE_LONG ? 4 : 2);
        return value <= 8 ? (int)value : 0;
    }
    return 0;
}

/* From 5 on it is transposed first. Then 2 and 6 mirror it left to right, 4 and 8 top to bottom, and 3 and 7
 * do both. */
static idem_status set_upright(struct raster *raster, idem_error *err) {
    if (raster->orientation < 2) return IDEM_OK;
    bool transposes = raster->orientation > 4;
    int mirror = (raster->orientation - 1) % 4;
    struct raster stored = *raster;
    *raster = (struct raster){.is_measured_only = stored.is_measured_only};
    idem_status status = transposes
                             ? raster_begin(raster, (uint64_t)stored.height, (uint64_t)stored.width, err)
                             : raster_begin(raster, (uint64_t)stored.width, (uint64_t)stored.height, err);
    for (int y = 0; raster->rgb && stored.rgb && y < raster->height; y++) {
        for (int x = 0; x < raster->width; x++) {
            size_t from_x = (size_t)(mirror == 1 || mirror == 2 ? raster->width - 1 - x : x);
            size_t from_y = (size_t)(mirror >= 2 ? raster->height - 1 - y : y);
            size_t from = transposes ? from_x * stored.width + from_y : from_y * stored.width + from_x;
            memcpy(raster->rgb + ((size_t)y * raster->width + x) * 3, stored.rgb + from * 3, 3);
        }
    }
    free(stored.rgb);
    return status;
}

/* ---- Formats ---- */

static bool has_at(struct view file, size_t at, const char *bytes) {
    return file.size >= at && view_starts_with(view_slice(file, at, file.size), view_of(bytes));
}

static const char *other_format(struct view file) {
    if (has_at(file, 4, "ftyp")) return "HEIC, AVIF or a video";
    if (has_at(file, 0, "%PDF")) return "a PDF";
    if (has_at(file, 0, "BM")) return "a BMP";
    if (has_at(file, 0, "II*") || has_at(file, 0, "MM")) return "a TIFF";
    if (has_at(file, 0, "<")) return "SVG or a web page";
    return file.size ? "no image" : "empty";
}

idem_status raster_read(struct view file, struct raster *raster, idem_error *err) {
    if (file.size > IDEM_MAX_IMAGE_BYTES)
        return FAIL(err, IDEM_ERR_ARGUMENT, "the image has %zu bytes, and may have at most %d", file.size,
                    IDEM_MAX_IMAGE_BYTES);
    if (has_at(file, 0, "\xFF\xD8\xFF"))
        TRY(raster_read_jpeg(file, raster, err));
    else if (has_at(file, 0, "\x89PNG"))
        TRY(raster_read_png(file, raster, err));
    else if (has_at(file, 0, "RIFF") && has_at(file, 8, "WEBP"))
        TRY(raster_read_webp(file, raster, err));
    else if (has_at(file, 0, "GIF8"))
        TRY(raster_read_gif(file, raster, err));
    else
        return FAIL(err, IDEM_ERR_FORMAT, "the file is %s; give a JPEG, PNG, WebP or GIF",
                    other_format(file));
    return set_upright(raster, err);
}
