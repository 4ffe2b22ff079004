/* A stand-in for libcuda.so.1 that runs the portable kernels on the CPU, so that the real GPU back end can be
 * tested without a GPU. Its cards are those of IDEM_EMULATE that are named like sm_86. */
#include <stdlib.h>

#include "args/batch.h"
#include "emulator/cards.h"

EXPORT_AS(cuGetErrorString, cards_error_text);
EXPORT_AS(cuDeviceGetCount, cards_device_count);
EXPORT_AS(cuDeviceGet, cards_device_get);
EXPORT_AS(cuDeviceGetName, cards_device_name);
EXPORT_AS(cuMemGetInfo_v2, cards_memory_info);
EXPORT_AS(cuMemAlloc_v2, cards_alloc);
EXPORT_AS(cuMemFree_v2, cards_free);
EXPORT_AS(cuMemHostAlloc, cards_host_alloc);
EXPORT_AS(cuMemFreeHost, cards_host_free);
EXPORT_AS(cuMemHostRegister_v2, cards_host_register);
EXPORT_AS(cuMemHostUnregister, cards_host_unregister);
EXPORT_AS(cuMemHostGetDevicePointer_v2, cards_host_address);
EXPORT_AS(cuMemcpyHtoDAsync_v2, cards_upload);
EXPORT_AS(cuMemcpyDtoHAsync_v2, cards_download);
EXPORT_AS(cuMemcpyDtoDAsync_v2, cards_copy);
EXPORT_AS(cuMemsetD8Async, cards_fill);
EXPORT_AS(cuModuleUnload, cards_module_unload);
EXPORT_AS(cuModuleGetFunction, cards_module_function);
EXPORT_AS(cuStreamCreate, cards_stream_create);
EXPORT_AS(cuStreamSynchronize, cards_stream_sync);
EXPORT_AS(cuStreamDestroy_v2, cards_stream_destroy);
EXPORT_AS(cuStreamWaitEvent, cards_stream_wait);
EXPORT_AS(cuStreamBeginCapture_v2, cards_capture_begin);
EXPORT_AS(cuStreamEndCapture, cards_capture_end);
EXPORT_AS(cuGraphInstantiateWithFlags, cards_graph_instantiate);
EXPORT_AS(cuGraphDestroy, cards_graph_destroy);
EXPORT_AS(cuGraphLaunch, cards_graph_launch);
EXPORT_AS(cuGraphExecDestroy, cards_graph_destroy);
EXPORT_AS(cuEventCreate, cards_event_create);
EXPORT_AS(cuEventRecord, cards_event_record);
EXPORT_AS(cuEventSynchronize, cards_event_sync);
EXPORT_AS(cuEventElapsedTime, cards_event_elapsed);
EXPORT_AS(cuEventDestroy_v2, cards_event_destroy);

#pragma GCC visibility push(default)

int cuInit(unsigned flags) { return cards_init("sm_", flags); }

int cuDriverGetVersion(int *version) {
    *version = 12000;
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    if (!cards_at(device)) return INVALID_DEVICE;
    int capability = (int)strtol(cards_at(device)->architecture + sizeof "sm_" - 1, NULL, 10);
    switch (attribute) {
    case DEVICE_PROCESSORS: *value = N_PROCESSORS; break;
    case DEVICE_INTEGRATED: *value = cards_are_integrated(); break;
    case DEVICE_CONCURRENT_MANAGED: *value = !cards_ration_pinning(); break;
    case DEVICE_MAJOR: *value = capability / 10; break;
    case DEVICE_MINOR: *value = capability % 10; break;
    case DEVICE_SHARED_BYTES: *value = PORTABLE_SHARED_BYTES; break;
    default: return INVALID_VALUE;
    }
    return 0;
}

/* A context is its card. */
int cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = cards_at(device);
    return *context ? 0 : INVALID_DEVICE;
}

int cuDevicePrimaryCtxRelease_v2(int device) { return cards_at(device) ? 0 : INVALID_DEVICE; }
int cuCtxSetCurrent(void *context) { return cards_use(context); }

int cuModuleLoadData(void **module, const void *image) {
    (void)image;
    return cards_module_load(module, "nvidia");
}

int cuFuncSetAttribute(void *function, int attribute, int value) {
    return function && attribute == FUNCTION_SHARED_BYTES && value <= PORTABLE_SHARED_BYTES ? 0
                                                                                            : INVALID_VALUE;
}

int cuLaunchKernelEx(const struct launch_config *config, void *function, void **arguments, void **extra) {
    if (extra || config->n_attributes || config->shared_bytes > PORTABLE_SHARED_BYTES) return INVALID_VALUE;
    return cards_launch(function, config->grid, config->block, config->shared_bytes, config->stream,
                        arguments);
}

int cuOccupancyMaxActiveClusters(void) { return NOT_SUPPORTED; }
int cuTensorMapEncodeTiled(void) { return NOT_SUPPORTED; }

#pragma GCC visibility pop
