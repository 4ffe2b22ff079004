/* A line IMAGE(rdna, module, path) for each compiled module, as CMake lists them. Included more than once. */
#ifdef CUDA_IMAGE_VERSION
#include "cuda_images.inc"
#endif
#ifdef HAS_AMD_IMAGES
#include "amd_images.inc"
#endif
