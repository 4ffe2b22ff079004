/* The host's memory. */
#ifndef IDEM_BASE_HOST_MEMORY_H
#define IDEM_BASE_HOST_MEMORY_H

#include <stddef.h>
#include <stdint.h>

uint64_t host_total_bytes(void);
/* The least of what the system, this process's control groups and its address space have left. */
size_t host_available_bytes(void);

#endif
