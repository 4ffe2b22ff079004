#include "backend/gpu/device/images.h"

#include <string.h>

#define IMAGE(rdna, module, path)                                                                            \
    __asm__(".pushsection .rodata\n.balign 64\nimage_" #rdna #module ":\n.incbin \"" path "\"\n"             \
            "end_" #rdna #module ":\n.popsection");                                                          \
    __attribute__((visibility("hidden"))) extern const uint8_t image_##rdna##module[], end_##rdna##module[];
#include "backend/gpu/device/image_list.h"
#undef IMAGE

#define IMAGE(rdna, module, path) {rdna, #module, image_##rdna##module, end_##rdna##module},
static const struct image IMAGES[] = {
#include "backend/gpu/device/image_list.h"
    {0}};

const struct image *image_find(int rdna, const char *module) {
    for (const struct image *image = IMAGES; image->module; image++)
        if (image->rdna == rdna && (!module || strcmp(image->module, module) == 0)) return image;
    return NULL;
}

#ifndef CUDA_IMAGE_VERSION
#define CUDA_IMAGE_VERSION 0
#define CUDA_IMAGE_HAS_SM_120 0
#endif

int cuda_image_version(void) { return CUDA_IMAGE_VERSION; }

bool cuda_image_is_native(int major) { return major <= 9 || (major == 12 && CUDA_IMAGE_HAS_SM_120); }
