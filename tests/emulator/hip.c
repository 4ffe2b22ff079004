/* A stand-in for libamdhip64.so that runs the portable kernels on the CPU, with a Radeon's matrix layouts.
 * Its cards are those of IDEM_EMULATE that are named like gfx1100. */
#include <stdio.h>
#include <string.h>

#include "backend/gpu/device/radeon.h"
#include "emulator/cards.h"

enum { LDS_BYTES = 64 << 10, PROPERTIES_BYTES = 1472 };

EXPORT_AS(hipDrvGetErrorString, cards_error_text);
EXPORT_AS(hipGetDeviceCount, cards_device_count);
EXPORT_AS(hipDeviceGet, cards_device_get);
EXPORT_AS(hipDeviceGetName, cards_device_name);
EXPORT_AS(hipMemGetInfo, cards_memory_info);
EXPORT_AS(hipMalloc, cards_alloc);
EXPORT_AS(hipFree, cards_free);
EXPORT_AS(hipHostMalloc, cards_host_alloc);
EXPORT_AS(hipHostFree, cards_host_free);
EXPORT_AS(hipHostRegister, cards_host_register);
EXPORT_AS(hipHostUnregister, cards_host_unregister);
EXPORT_AS(hipHostGetDevicePointer, cards_host_address);
EXPORT_AS(hipMemcpyHtoDAsync, cards_upload);
EXPORT_AS(hipMemcpyDtoHAsync, cards_download);
EXPORT_AS(hipMemcpyDtoDAsync, cards_copy);
EXPORT_AS(hipMemsetD8Async, cards_fill);
EXPORT_AS(hipModuleUnload, cards_module_unload);
EXPORT_AS(hipModuleGetFunction, cards_module_function);
EXPORT_AS(hipStreamCreateWithFlags, cards_stream_create);
EXPORT_AS(hipStreamSynchronize, cards_stream_sync);
EXPORT_AS(hipStreamDestroy, cards_stream_destroy);
EXPORT_AS(hipStreamWaitEvent, cards_stream_wait);
EXPORT_AS(hipStreamBeginCapture, cards_capture_begin);
EXPORT_AS(hipStreamEndCapture, cards_capture_end);
EXPORT_AS(hipGraphInstantiateWithFlags, cards_graph_instantiate);
EXPORT_AS(hipGraphDestroy, cards_graph_destroy);
EXPORT_AS(hipGraphLaunch, cards_graph_launch);
EXPORT_AS(hipGraphExecDestroy, cards_graph_destroy);
EXPORT_AS(hipEventCreateWithFlags, cards_event_create);
EXPORT_AS(hipEventRecord, cards_event_record);
EXPORT_AS(hipEventSynchronize, cards_event_sync);
EXPORT_AS(hipEventElapsedTime, cards_event_elapsed);
EXPORT_AS(hipEventDestroy, cards_event_destroy);

#pragma GCC visibility push(default)

int hipInit(unsigned flags) { return cards_init("gfx", flags); }
int hipSetDevice(int device) { return cards_use(cards_at(device)); }

int hipRuntimeGetVersion(int *version) {
    *version = 60300000;
    return 0;
}

int hipDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {
    case HIP_DEVICE_INTEGRATED: *value = cards_are_integrated(); break;
    case HIP_DEVICE_PROCESSORS: *value = N_PROCESSORS; break;
    case HIP_DEVICE_SHARED_BYTES: *value = LDS_BYTES; break;
    default: return INVALID_VALUE;
    }
    return cards_at(device) ? 0 : INVALID_DEVICE;
}

int hipGetDevicePropertiesR0600(struct hip_properties *properties, int device) {
    if (!cards_at(device)) return INVALID_DEVICE;
    memset(properties, 0xFF, PROPERTIES_BYTES);
    snprintf(properties->architecture, sizeof properties->architecture, "%s", cards_at(device)->architecture);
    return 0;
}

/* The kernels' source runs, not the image. But if the build has images, it must be this card's. */
int hipModuleLoadData(void **module, const void *image) {
    if (!cards_current()) return INVALID_DEVICE;
    char name[sizeof cards_current()->architecture];
    const char *architecture = cards_current()->architecture;
    snprintf(name, sizeof name, "%.*s", (int)strcspn(architecture, ":"), architecture);
    const struct radeon *radeon = radeon_named(name);
    if (!radeon || (image && radeon_of_object(image) != radeon)) return INVALID_IMAGE;
    snprintf(name, sizeof name, "rdna%d", radeon->rdna);
    return cards_module_load(module, name);
}

int hipModuleLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream,
                          void **arguments, void **extra) {
    /* The hardware counts a grid in threads, with 32 bits. */
    if (extra || shared_bytes > LDS_BYTES || (uint64_t)grid_x * block_x > UINT32_MAX) return INVALID_VALUE;
    return cards_launch(function, (uint32_t[]){grid_x, grid_y, grid_z},
                        (uint32_t[]){block_x, block_y, block_z}, shared_bytes, stream, arguments);
}

#pragma GCC visibility pop
