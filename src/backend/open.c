/* Listing the devices, and opening the one that the options name. */
#include "backend/backend.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/cpu.h"
#include "backend/gpu/gpu.h"

/* Matches "vendor" or "vendor:N". */
static bool parse_index(const char *device, const char *vendor, int *index) {
    size_t length = strlen(vendor);
    if (strncmp(device, vendor, length) != 0) return false;
    const char *rest = device + length;
    *index = 0;
    if (*rest == '\0') return true;
    if (rest[0] != ':' || !isdigit((unsigned char)rest[1])) return false;
    char *end;
    long number = strtol(rest + 1, &end, 10);
    *index = (int)MIN(number, INT32_MAX);
    return *end == '\0';
}

static bool parse_gpu(const char *device, struct gpu_id *id) {
    for (id->vendor = 0; id->vendor < N_VENDORS; id->vendor++)
        if (parse_index(device, VENDOR_NAMES[id->vendor].device, &id->index)) return true;
    return false;
}

idem_status backend_open(const idem_engine_options *options, struct weight_kind weights, struct backend **out,
                         idem_error *err) {
    *out = NULL;
    if ((unsigned)options->math > IDEM_MATH_FP8 || (unsigned)options->kernels > IDEM_KERNELS_PORTABLE)
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "the math mode or the kernel set is not one of its enum's values");
    if ((unsigned)options->kv > IDEM_KV_INT8)
        return FAIL(err, IDEM_ERR_ARGUMENT, "the KV type is not one of its enum's values");
    const char *device = options->device ? options->device : "auto";
    struct gpu_id id = {.index = -1};
    if (strcmp(device, "auto") == 0) {
        if (options->math != IDEM_MATH_F32) id = gpu_first_usable();
    } else if (strcmp(device, "cpu") != 0 && !parse_gpu(device, &id)) {
        return FAIL(err, IDEM_ERR_ARGUMENT, "unknown device '%s': use auto, cpu, cuda[:N] or hip[:N]",
                    device);
    }
    struct backend_options own = {options->math, options->kernels, options->n_threads, options->gpu_memory,
                                  weights};
    TRY(id.index < 0 ? cpu_open(&own, out, err) : gpu_open(id, &own, out, err));
    (*out)->int8_kv = options->kv == IDEM_KV_INT8;
    return IDEM_OK;
}

size_t idem_devices(idem_device *devices, size_t capacity) {
    if (capacity == 0) return 0;
    cpu_describe(devices);
    return 1 + gpu_list(devices + 1, capacity - 1);
}
