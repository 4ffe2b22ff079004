/* The compiled kernels that this build carries. */
#ifndef IDEM_BACKEND_GPU_DEVICE_IMAGES_H
#define IDEM_BACKEND_GPU_DEVICE_IMAGES_H

#include "base/common.h"

struct image {
    int rdna;           /* a Radeon generation, or 0 for NVIDIA */
    const char *module; /* a kernel file and a 16-bit type, as "gemm_bf16" */
    const uint8_t *start, *end;
};

/* NULL if the build lacks it. With `module` NULL, any image for those cards. */
const struct image *image_find(int rdna, const char *module);
/* The CUDA version that compiled the modules, as 1000 * major + 10 * minor; 0 in a build without nvcc. */
int cuda_image_version(void);
/* Is there machine code for NVIDIA cards of this compute capability? Otherwise the driver compiles PTX. */
bool cuda_image_is_native(int major);

#endif
