/* The CPU back end. */
#ifndef IDEM_BACKEND_CPU_CPU_H
#define IDEM_BACKEND_CPU_CPU_H

#include "backend/backend.h"

/* IDEM_KERNELS_PORTABLE takes the plain C kernels. Every kernel set gives the same bits. */
idem_status cpu_open(const struct backend_options *options, struct backend **out, idem_error *err);
void cpu_describe(idem_device *device);

/* For checks: the kernel sets that this processor can run. Set 0 is plain C and the last is the default. An
 * open CPU back end may change its set between any two operations. */
int cpu_count_kernel_sets(void);
const char *cpu_kernel_set_name(int index);
void cpu_use_kernel_set(struct backend *backend, int index);

#endif
