/* Decoding an image file to bytes of red, green and blue. What is transparent is laid on white; gamma and
 * colour profiles are ignored; and an animation gives its first frame. */
#ifndef IDEM_IMAGE_RASTER_H
#define IDEM_IMAGE_RASTER_H

#include "base/error.h"
#include "base/view.h"

struct raster {
    bool is_measured_only; /* set it to stop after the header */
    int width, height;
    int orientation; /* EXIF's: 2 to 8 ask for a turn or a mirror */
    uint8_t *rgb;    /* [height][width][3]; free it after a failure too */
};

/* Tells the format from the first bytes, and leaves the raster upright. */
idem_status raster_read(struct view file, struct raster *raster, idem_error *err);
/* Stretches it with an antialiased bicubic filter, as torchvision does with bytes. The new width is a
 * multiple of 16. */
idem_status raster_resize(struct raster *raster, int width, int height, idem_error *err);

/* ---- For the formats ---- */

idem_status raster_read_jpeg(struct view file, struct raster *raster, idem_error *err);
idem_status raster_read_png(struct view file, struct raster *raster, idem_error *err);
idem_status raster_read_webp(struct view file, struct raster *raster, idem_error *err);
idem_status raster_read_gif(struct view file, struct raster *raster, idem_error *err);

/* Checks the size that a header claims. Unless that is all that is wanted, takes zeroed memory, with room
 * for a fourth byte in each pixel. */
idem_status raster_begin(struct raster *raster, uint64_t width, uint64_t height, idem_error *err);
/* From pixels whose fourth byte is alpha. */
void raster_lay_on_white(struct raster *raster);
idem_status raster_refuse(const char *format, const char *cause, idem_error *err); /* as damaged */

#define EXIF_MARK "Exif\0\0"
enum { EXIF_MARK_BYTES = 6 };
/* From a TIFF structure, which may follow EXIF_MARK. 0 if it states none. */
int exif_orientation(struct view exif);

#endif
