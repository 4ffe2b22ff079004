/* The streams and events of the emulated cards.
 *
 * They take all the freedom that a real card has, so that a missing wait shows. Work runs as late as it can:
 * only when the host, or another stream, waits for it. And an upload that may already have started keeps its
 * target spoilt for the kernels of the card's other streams. */
#ifndef IDEM_TESTS_EMULATOR_QUEUES_H
#define IDEM_TESTS_EMULATOR_QUEUES_H

#include "emulator/cards.h"
#include "emulator/lanes.h"

struct kernel_call {
    __typeof__(emulate_kernel) *emulate;
    const struct emulated_kernel *kernel;
    int grid_x, grid_y, n_threads;
    size_t shared_bytes;
};

/* These return a driver's code. The stream must be of the current card. */
int queue_kernel(void *stream, struct kernel_call call, const void *arguments);
int queue_copy(void *stream, void *to, const void *from, size_t n_bytes);
/* Pinned memory is read when the upload runs, and other memory at once. */
int queue_upload(void *stream, void *to, const void *from, size_t n_bytes, bool is_pinned);
/* Runs all that is queued on a card. */
void queues_drain(const struct emulated_card *card);

#endif
