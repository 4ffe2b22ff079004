#include "backend/gpu/device/driver.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

const struct vendor_names VENDOR_NAMES[N_VENDORS] = {{"cuda", "NVIDIA"}, {"hip", "AMD"}};

#define ENTRY(field, cuda, hip)                                                                              \
    {                                                                                                        \
        offsetof(struct driver, field), { cuda, hip }                                                        \
    }

static const struct {
    size_t offset;
    const char *names[N_VENDORS]; /* NULL where a vendor has no such call */
} ENTRIES[] = {
    ENTRY(init, "cuInit", "hipInit"),
    ENTRY(version, "cuDriverGetVersion", "hipRuntimeGetVersion"),
    ENTRY(error_text, "cuGetErrorString", "hipDrvGetErrorString"),
    ENTRY(device_count, "cuDeviceGetCount", "hipGetDeviceCount"),
    ENTRY(device_get, "cuDeviceGet", "hipDeviceGet"),
    ENTRY(device_name, "cuDeviceGetName", "hipDeviceGetName"),
    ENTRY(device_attribute, "cuDeviceGetAttribute", "hipDeviceGetAttribute"),
    ENTRY(device_properties, NULL, "hipGetDevicePropertiesR0600"),
    ENTRY(device_use, NULL, "hipSetDevice"),
    ENTRY(context_retain, "cuDevicePrimaryCtxRetain", NULL),
    ENTRY(context_release, "cuDevicePrimaryCtxRelease_v2", NULL),
    ENTRY(context_use, "cuCtxSetCurrent", NULL),
    ENTRY(memory_info, "cuMemGetInfo_v2", "hipMemGetInfo"),
    ENTRY(alloc, "cuMemAlloc_v2", "hipMalloc"),
    ENTRY(free, "cuMemFree_v2", "hipFree"),
    ENTRY(host_alloc, "cuMemHostAlloc", "hipHostMalloc"),
    ENTRY(host_free, "cuMemFreeHost", "hipHostFree"),
    ENTRY(host_register, "cuMemHostRegister_v2", "hipHostRegister"),
    ENTRY(host_unregister, "cuMemHostUnregister", "hipHostUnregister"),
    ENTRY(host_address, "cuMemHostGetDevicePointer_v2", "hipHostGetDevicePointer"),
    ENTRY(upload, "cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync"),
    ENTRY(download, "cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync"),
    ENTRY(copy, "cuMemcpyDtoDAsync_v2", "hipMemcpyDtoDAsync"),
    ENTRY(fill, "cuMemsetD8Async", "hipMemsetD8Async"),
    ENTRY(module_load, "cuModuleLoadData", "hipModuleLoadData"),
    ENTRY(module_unload, "cuModuleUnload", "hipModuleUnload"),
    ENTRY(module_function, "cuModuleGetFunction", "hipModuleGetFunction"),
    ENTRY(function_set, "cuFuncSetAttribute", NULL),
    ENTRY(launch, "cuLaunchKernelEx", NULL),
    ENTRY(launch_plain, NULL, "hipModuleLaunchKernel"),
    ENTRY(stream_create, "cuStreamCreate", "hipStreamCreateWithFlags"),
    ENTRY(stream_sync, "cuStreamSynchronize", "hipStreamSynchronize"),
    ENTRY(stream_wait, "cuStreamWaitEvent", "hipStreamWaitEvent"),
    ENTRY(stream_destroy, "cuStreamDestroy_v2", "hipStreamDestroy"),
    ENTRY(event_create, "cuEventCreate", "hipEventCreateWithFlags"),
    ENTRY(event_record, "cuEventRecord", "hipEventRecord"),
    ENTRY(event_sync, "cuEventSynchronize", "hipEventSynchronize"),
    ENTRY(event_elapsed, "cuEventElapsedTime", "hipEventElapsedTime"),
    ENTRY(event_destroy, "cuEventDestroy_v2", "hipEventDestroy"),
    ENTRY(count_clusters, "cuOccupancyMaxActiveClusters", NULL),
    ENTRY(tensor_map, "cuTensorMapEncodeTiled", NULL),
};

enum { MAX_LIBRARIES = 4 };

/* In the order tried. ROCm's installer leaves its own folder off the loader's path. */
static const char *const LIBRARIES[N_VENDORS][MAX_LIBRARIES] = {
    {"libcuda.so.1"},
    {"libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "/opt/rocm/lib/libamdhip64.so"},
};

/* Returns the first call that the library lacks, or NULL. */
static const char *resolve(struct driver *driver, void *library) {
    for (size_t i = 0; i < COUNT_OF(ENTRIES); i++) {
        const char *name = ENTRIES[i].names[driver->vendor];
        void *address = name ? dlsym(library, name) : NULL;
        if (name && !address) return name;
        memcpy((char *)driver + ENTRIES[i].offset, &address, sizeof address);
    }
    driver->is_emulator = dlsym(library, "idem_emulator") != NULL;
    return NULL;
}

static idem_status find_library(struct driver *driver, idem_error *err) {
    const char *const *files = LIBRARIES[driver->vendor], *maker = VENDOR_NAMES[driver->vendor].maker;
    const char *remedy = driver->vendor == VENDOR_AMD ? "; install the HIP runtime of ROCm 6 or later" : "";
    idem_error problem = {0};
    for (int i = 0; i < MAX_LIBRARIES && files[i]; i++) {
        void *library = dlopen(files[i], RTLD_NOW | RTLD_LOCAL);
        if (!library) {
            if (i == 0) error_set(&problem, IDEM_ERR_DEVICE, "no %s driver: %s%s", maker, dlerror(), remedy);
            continue;
        }
        const char *missing = resolve(driver, library);
        if (!missing) return IDEM_OK;
        error_set(&problem, IDEM_ERR_DEVICE, "the %s driver is too old (%s lacks %s)%s", maker, files[i],
                  missing, *remedy ? remedy : ": update it");
    }
    if (err) *err = problem;
    return IDEM_ERR_DEVICE;
}

idem_status driver_load(struct driver *driver, enum vendor vendor, idem_error *err) {
    *driver = (struct driver){.vendor = vendor};
    TRY(find_library(driver, err));
    int code = driver->init(0), count = 0;
    if (code == 0) return IDEM_OK;
    /* HIP 6.0 gives another code than later versions, but all agree on the count's. */
    if (vendor == VENDOR_AMD && driver->device_count(&count) == DRIVER_NO_DEVICE)
        return FAIL(
            err, IDEM_ERR_DEVICE,
            "the HIP runtime finds no AMD card: it needs the amdgpu driver, and access to /dev/kfd and "
            "/dev/dri (usually by the group render)");
    return FAIL(err, IDEM_ERR_DEVICE, "the %s driver says: %s", VENDOR_NAMES[vendor].maker,
                driver_error(driver, code));
}

const char *driver_error(const struct driver *driver, int code) {
    const char *text = NULL;
    return driver->error_text(code, &text) == 0 && text ? text : "unknown error";
}

void driver_describe(const struct driver *driver, char *text, size_t capacity) {
    int version = 0;
    const char *note = driver->is_emulator ? " (emulator)" : "";
    if (driver->version(&version) != 0)
        snprintf(text, capacity, "unknown");
    else if (driver->vendor == VENDOR_AMD)
        snprintf(text, capacity, "HIP %d.%d.%d%s", version / 10000000, version / 100000 % 100,
                 version % 100000, note);
    else
        snprintf(text, capacity, "CUDA %d.%d%s", version / 1000, version % 1000 / 10, note);
}
