/* Survives reads of a mapped file that has shrunk, or whose disk has failed, which raise SIGBUS.
 *
 * While any range is guarded the process has a handler for SIGBUS. A fault inside a guarded range turns the
 * whole range into zeros and marks it, and the read goes on. Any other SIGBUS goes to the action that was
 * there before, and that action is put back when the last guard ends. */
#ifndef IDEM_BASE_BUS_GUARD_H
#define IDEM_BASE_BUS_GUARD_H

#include <stdatomic.h>

#include "base/common.h"

struct bus_guard {
    void *start; /* of a read-only mapping */
    size_t n_bytes;
    atomic_bool has_faulted;
    struct bus_guard *next;
};

/* The guard must not move in between. Any thread may call these. */
void bus_guard_begin(struct bus_guard *guard, void *start, size_t n_bytes);
void bus_guard_end(struct bus_guard *guard);

#endif
