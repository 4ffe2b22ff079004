/* A GPU driver, loaded at run time: CUDA's driver API or the HIP runtime. Declarations follow cuda.h and
 * hip_runtime_api.h, so that building needs neither. Every call returns 0 for success. Device addresses are
 * pointers here: in CUDA they are integers, but both are 64 bits in one register. */
#ifndef IDEM_BACKEND_GPU_DEVICE_DRIVER_H
#define IDEM_BACKEND_GPU_DEVICE_DRIVER_H

#include "base/error.h"

enum vendor { VENDOR_NVIDIA, VENDOR_AMD, N_VENDORS };

extern const struct vendor_names {
    const char *device, *maker; /* "cuda", "NVIDIA" */
} VENDOR_NAMES[N_VENDORS];

enum {
    DRIVER_OUT_OF_MEMORY = 2,
    DRIVER_NO_DEVICE = 100,
    DEVICE_PROCESSORS = 16,
    DEVICE_INTEGRATED = 18,
    DEVICE_MAJOR = 75,
    DEVICE_MINOR = 76,
    DEVICE_CONCURRENT_MANAGED = 89, /* 0 on WSL and Tegra */
    DEVICE_SHARED_BYTES = 97,       /* the most that a block may ask for */
    FUNCTION_SHARED_BYTES = 8,
    STREAM_NON_BLOCKING = 1,
    CAPTURE_RELAXED = 2, /* other threads may go on using the driver */
    EVENT_UNTIMED = 2,
    HOST_PORTABLE = 1, /* pinned for every card */
    HOST_MAPPED = 2,   /* kernels can read it */
    LAUNCH_CLUSTER_SIZE = 4,
    LAUNCH_PDL = 6 /* programmatic stream serialization: the kernel itself waits for the one before */
};

enum {
    HIP_DEVICE_INTEGRATED = 16,
    HIP_DEVICE_PROCESSORS = 63, /* workgroup processors, of two compute units each */
    HIP_DEVICE_SHARED_BYTES = 74
};

/* hipDeviceProp_tR0600, which has 1472 bytes, with room for it to grow. */
struct hip_properties {
    _Alignas(8) char before[1160];
    char architecture[256]; /* "gfx1100", perhaps followed by ":feature" */
    char after[2680];
};

struct launch_attribute {
    uint32_t id, padding;
    _Alignas(8) uint32_t value[16];
};

struct launch_config {
    uint32_t grid[3], block[3], shared_bytes;
    void *stream;
    struct launch_attribute *attributes;
    uint32_t n_attributes;
};

/* Calls marked with a vendor are NULL for the other. */
struct driver {
    enum vendor vendor;
    bool is_emulator;
    int (*init)(unsigned flags);
    int (*version)(int *version);
    int (*error_text)(int code, const char **text);
    int (*device_count)(int *count);
    int (*device_get)(int *device, int index);
    int (*device_name)(char *name, int capacity, int device);
    int (*device_attribute)(int *value, int attribute, int device);
    int (*device_properties)(struct hip_properties *properties, int device); /* AMD */
    int (*device_use)(int device);                                           /* AMD */
    int (*context_retain)(void **context, int device);                       /* NVIDIA */
    int (*context_release)(int device);                                      /* NVIDIA */
    int (*context_use)(void *context);                                       /* NVIDIA */
    int (*memory_info)(size_t *free_bytes, size_t *total_bytes);
    int (*alloc)(void **device, size_t n_bytes);
    int (*free)(void *device);
    int (*host_alloc)(void **host, size_t n_bytes, unsigned flags);
    int (*host_free)(void *host);
    int (*host_register)(void *host, size_t n_bytes, unsigned flags);
    int (*host_unregister)(void *host);
    int (*host_address)(void **device, void *host, unsigned flags);
    int (*upload)(void *device, const void *host, size_t n_bytes, void *stream);
    int (*download)(void *host, const void *device, size_t n_bytes, void *stream);
    int (*copy)(void *to, const void *from, size_t n_bytes, void *stream);
    int (*fill)(void *device, unsigned char byte, size_t n_bytes, void *stream);
    int (*module_load)(void **module, const void *image);
    int (*module_unload)(void *module);
    int (*module_function)(void **function, void *module, const char *name);
    int (*function_set)(void *function, int attribute, int value); /* NVIDIA */
    /* NVIDIA */
    int (*launch)(const struct launch_config *config, void *function, void **arguments, void **extra);
    /* AMD */
    int (*launch_plain)(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream,
                        void **arguments, void **extra);
    int (*stream_create)(void **stream, unsigned flags);
    int (*stream_sync)(void *stream);
    int (*stream_wait)(void *stream, void *event, unsigned flags);
    int (*stream_destroy)(void *stream);
    int (*capture_begin)(void *stream, int mode);
    int (*capture_end)(void *stream, void **graph);
    int (*graph_instantiate)(void **instance, void *graph, unsigned long long flags);
    int (*graph_destroy)(void *graph);
    int (*graph_launch)(void *instance, void *stream);
    int (*instance_destroy)(void *instance);
    int (*event_create)(void **event, unsigned flags);
    int (*event_record)(void *event, void *stream);
    int (*event_sync)(void *event);
    int (*event_elapsed)(float *milliseconds, void *start, void *end);
    int (*event_destroy)(void *event);
    /* NVIDIA */
    int (*count_clusters)(int *count, void *function, const struct launch_config *config);
    int (*tensor_map)(void *map, int type, uint32_t rank, const void *device, const uint64_t *sizes,
                      const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                      int swizzle, int l2_promotion, int out_of_bounds);
};

/* Loads and initializes the driver, which then stays loaded: it does not survive being unloaded. */
idem_status driver_load(struct driver *driver, enum vendor vendor, idem_error *err);
const char *driver_error(const struct driver *driver, int code);
void driver_describe(const struct driver *driver, char *text, size_t capacity); /* "CUDA 13.0" */

#endif
