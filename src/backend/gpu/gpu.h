/* The GPU back end. */
#ifndef IDEM_BACKEND_GPU_GPU_H
#define IDEM_BACKEND_GPU_GPU_H

#include "backend/backend.h"
#include "backend/gpu/device/driver.h"

struct gpu_id {
    enum vendor vendor;
    int index;
};

/* Fails with IDEM_ERR_DEVICE if there is no driver, no such card, or no kernels for it in this build. */
idem_status gpu_open(struct gpu_id id, const struct backend_options *options, struct backend **out,
                     idem_error *err);
/* The first card that this build can run on, NVIDIA's before AMD's, or an index of -1. Free memory plays no
 * part: `auto` never follows load. */
struct gpu_id gpu_first_usable(void);
size_t gpu_list(idem_device *devices, size_t capacity);

#endif
