#include "image/image.h"

#include <math.h>
#include <openssl/sha.h>
#include <stdlib.h>

#include "image/raster.h"

/* The sides in tokens, as transformers chooses them. Where that would still pass the limit, as with a narrow
 * image and a low limit, the longer side gives way. */
static idem_image_info choose_size(const struct raster *raster, struct image_limits limits) {
    double height = raster->height, width = raster->width;
    double n_down = nearbyint(height / TOKEN_SIDE), n_across = nearbyint(width / TOKEN_SIDE);
    if (n_down * n_across * TOKEN_PIXELS > limits.max_pixels) {
        double shrink = sqrt(height * width / limits.max_pixels);
        n_down = fmax(1, floor(height / shrink / TOKEN_SIDE));
        n_across = fmax(1, floor(width / shrink / TOKEN_SIDE));
    } else if (n_down * n_across * TOKEN_PIXELS < limits.min_pixels) {
        double growth = sqrt(limits.min_pixels / (height * width));
        n_down = ceil(height * growth / TOKEN_SIDE);
        n_across = ceil(width * growth / TOKEN_SIDE);
    }
    while (n_down * n_across * TOKEN_PIXELS > limits.max_pixels) --*(n_down > n_across ? &n_down : &n_across);
    return (idem_image_info){raster->width, raster->height, (int32_t)n_across * TOKEN_SIDE,
                             (int32_t)n_down * TOKEN_SIDE, (int32_t)(n_down * n_across)};
}

idem_status image_measure(struct view file, struct image_limits limits, idem_image_info *info,
                          idem_error *err) {
    struct raster raster = {.is_measured_only = true};
    TRY(raster_read(file, &raster, err));
    *info = choose_size(&raster, limits);
    return IDEM_OK;
}

static void cut_patches(const struct raster *raster, idem_image *image) {
    struct patch_range range = image_patches(image);
    for (int patch = 0; patch < range.count; patch++) {
        uint8_t *to = image->patches + (size_t)patch * PATCH_VALUES;
        size_t top = (size_t)patch_y(range, patch) * PATCH_SIDE,
               left = (size_t)patch_x(range, patch) * PATCH_SIDE;
        for (int channel = 0; channel < 3; channel++)
            for (size_t y = top; y < top + PATCH_SIDE; y++)
                for (size_t x = left; x < left + PATCH_SIDE; x++)
                    *to++ = raster->rgb[(y * raster->width + x) * 3 + channel];
    }
}

static idem_status make_image(struct raster *raster, struct image_limits limits, idem_image **out,
                              idem_error *err) {
    idem_image_info info = choose_size(raster, limits);
    TRY(raster_resize(raster, info.resized_width, info.resized_height, err));
    size_t n_bytes = (size_t)info.n_tokens * TOKEN_PIXELS * 3;
    idem_image *image = malloc(sizeof *image + n_bytes);
    if (!image) return FAIL_NO_MEMORY(err, "an image");
    atomic_init(&image->n_owners, 1);
    image->info = info;
    image->size[0] = info.resized_height / PATCH_SIDE;
    image->size[1] = info.resized_width / PATCH_SIDE;
    cut_patches(raster, image);
    const uint8_t *hashed = (const uint8_t *)image + offsetof(idem_image, size);
    if (!SHA256(hashed, sizeof image->size + n_bytes, (uint8_t *)image->digest)) {
        free(image);
        return FAIL_NO_MEMORY(err, "an image");
    }
    *out = image;
    return IDEM_OK;
}

idem_status image_from_pixels(uint8_t *rgb, int width, int height, struct image_limits limits,
                              idem_image **out, idem_error *err) {
    struct raster raster = {.width = width, .height = height, .rgb = rgb};
    idem_status status = make_image(&raster, limits, out, err);
    free(raster.rgb);
    return status;
}

idem_status image_open(struct view file, struct image_limits limits, idem_image **out, idem_error *err) {
    struct raster raster = {0};
    idem_status status = raster_read(file, &raster, err);
    if (status == IDEM_OK)
        return image_from_pixels(raster.rgb, raster.width, raster.height, limits, out, err);
    free(raster.rgb);
    return status;
}

const idem_image_info *idem_image_describe(const idem_image *image) { return &image->info; }

idem_image *idem_image_share(idem_image *image) {
    atomic_fetch_add(&image->n_owners, 1);
    return image;
}

void idem_image_close(idem_image *image) {
    if (image && atomic_fetch_sub(&image->n_owners, 1) == 1) free(image);
}
