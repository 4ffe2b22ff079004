/* An image as the vision tower takes it. */
#ifndef IDEM_IMAGE_IMAGE_H
#define IDEM_IMAGE_IMAGE_H

#include <stdatomic.h>

#include "args/tower.h"
#include "base/error.h"
#include "base/view.h"

enum { TOKEN_SIDE = 2 * PATCH_SIDE, TOKEN_PIXELS = TOKEN_SIDE * TOKEN_SIDE, IMAGE_DIGEST_WORDS = 4 };

/* An image is resized to an area within these. */
struct image_limits {
    int min_pixels, max_pixels;
};

struct idem_image {
    atomic_int n_owners;
    idem_image_info info;
    uint64_t digest[IMAGE_DIGEST_WORDS]; /* the SHA-256 of `size` and `patches` */
    int32_t size[2];                     /* of the grid of patches: height, width */
    uint8_t patches[];                   /* [patch][channel][y][x] */
};

static inline struct patch_range image_patches(const idem_image *image) {
    return (struct patch_range){image->size[0], image->size[1], 0, image->size[0] * image->size[1]};
}

idem_status image_measure(struct view file, struct image_limits limits, idem_image_info *info,
                          idem_error *err);
/* From [height][width][3] bytes of malloc, which it takes over. */
idem_status image_from_pixels(uint8_t *rgb, int width, int height, struct image_limits limits,
                              idem_image **out, idem_error *err);
idem_status image_open(struct view file, struct image_limits limits, idem_image **out, idem_error *err);

#endif
