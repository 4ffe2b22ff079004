#include "backend/gpu/device/driver.h"

#include <dirent.h>
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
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
    ENTRY(capture_begin, "cuStreamBeginCapture_v2", "hipStreamBeginCapture"),
    ENTRY(capture_end, "cuStreamEndCapture", "hipStreamEndCapture"),
    ENTRY(graph_instantiate, "cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags"),
    ENTRY(graph_destroy, "cuGraphDestroy", "hipGraphDestroy"),
    ENTRY(graph_launch, "cuGraphLaunch", "hipGraphLaunch"),
    ENTRY(instance_destroy, "cuGraphExecDestroy", "hipGraphExecDestroy"),
    ENTRY(event_create, "cuEventCreate", "hipEventCreateWithFlags"),
    ENTRY(event_record, "cuEventRecord", "hipEventRecord"),
    ENTRY(event_sync, "cuEventSynchronize", "hipEventSynchronize"),
    ENTRY(event_elapsed, "cuEventElapsedTime", "hipEventElapsedTime"),
    ENTRY(event_destroy, "cuEventDestroy_v2", "hipEventDestroy"),
    ENTRY(count_clusters, "cuOccupancyMaxActiveClusters", NULL),
    ENTRY(tensor_map, "cuTensorMapEncodeTiled", NULL),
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

/* ---- Finding the library ---- */

struct search {
    struct driver *driver;
    idem_error problem; /* why none would do */
};

static bool try_library(struct search *search, const char *file) {
    enum vendor vendor = search->driver->vendor;
    const char *maker = VENDOR_NAMES[vendor].maker;
    const char *remedy = vendor == VENDOR_AMD
                             ? "; install the HIP runtime of ROCm 6 or later, or set ROCM_PATH to its folder"
                             : "";
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        /* A path names a file that exists, so its failure tells more than that of a bare name. */
        if (search->problem.status == IDEM_OK || strchr(file, '/'))
            error_set(&search->problem, IDEM_ERR_DEVICE, "no %s driver: %s%s", maker, dlerror(), remedy);
        return false;
    }
    const char *missing = resolve(search->driver, library);
    if (missing)
        error_set(&search->problem, IDEM_ERR_DEVICE, "the %s driver is too old (%s lacks %s)%s", maker, file,
                  missing, *remedy ? remedy : ": update it");
    return !missing;
}

/* Tries each entry of `folder` whose name starts with `prefix`, the highest version first. */
static bool try_entries(struct search *search, const char *folder, const char *prefix,
                        bool (*try_entry)(struct search *search, const char *path)) {
    struct dirent **entries = NULL;
    int n_entries = scandir(folder, &entries, NULL, versionsort);
    bool found = false;
    for (int i = n_entries - 1; i >= 0; i--) {
        const char *name = entries[i]->d_name;
        char path[PATH_MAX];
        if (!found && strncmp(name, prefix, strlen(prefix)) == 0 &&
            snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path)
            found = try_entry(search, path);
        free(entries[i]);
    }
    free(entries);
    return found;
}

/* A minimal install has only the names with a version. */
static bool try_library_folder(struct search *search, const char *folder) {
    return try_entries(search, folder, "libamdhip64.so", try_library);
}

static bool try_prefix(struct search *search, const char *prefix) {
    char folder[PATH_MAX];
    return snprintf(folder, sizeof folder, "%s/lib", prefix) < (int)sizeof folder &&
           try_library_folder(search, folder);
}

/* The libraries are in ROOT/lib or, from ROCm 7.14 on, in ROOT/core-VERSION/lib. */
static bool try_rocm(struct search *search, const char *root) {
    return try_prefix(search, root) || try_entries(search, root, "core", try_prefix);
}

/* The loader's own path comes first. ROCm's installer leaves its folders off that. */
static bool find_hip(struct search *search) {
    const char *root = secure_getenv("ROCM_PATH");
    return try_library(search, "libamdhip64.so") || try_library(search, "libamdhip64.so.7") ||
           try_library(search, "libamdhip64.so.6") || (root && *root && try_rocm(search, root)) ||
           try_rocm(search, "/opt/rocm") || try_entries(search, "/opt", "rocm-", try_rocm);
}

static idem_status find_library(struct driver *driver, idem_error *err) {
    struct search search = {.driver = driver};
    if (driver->vendor == VENDOR_AMD ? find_hip(&search) : try_library(&search, "libcuda.so.1"))
        return IDEM_OK;
    if (err) *err = search.problem;
    return IDEM_ERR_DEVICE;
}

/* ---- Using it ---- */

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
