/* Large ranges of host memory that a card reads and writes by itself.
 *
 * The driver's own allocation touches every page from one thread. Here the caller fills the pages first, with
 * all its threads and on huge pages where the system gives them, and pins them afterwards. */
#ifndef IDEM_BACKEND_GPU_DEVICE_PINNED_H
#define IDEM_BACKEND_GPU_DEVICE_PINNED_H

#include "backend/gpu/device/card.h"
#include "base/pool.h"

enum { HOST_PAGE_BYTES = 64 << 10 }; /* no system's small pages are larger */

/* The card's own memory that its page tables take to map n_bytes: 8 bytes for every 4 KiB. */
static inline size_t pinned_table_bytes(size_t n_bytes) { return n_bytes / 512; }

/* Zeros, not yet pinned. NULL if there is no room. */
uint8_t *pinned_reserve(size_t n_bytes);
/* Has the system find the pages, each thread taking whole huge ones. */
void pinned_touch(uint8_t *host, size_t n_bytes, struct pool *pool);
void pinned_release(uint8_t *host, size_t n_bytes); /* accepts NULL; nothing in it may still be pinned */

/* Pins part of a reservation, which shares no page with another pinned part, and returns its address for
 * kernels. One copy cannot span two parts. NULL if the system refuses, which is no failure of the card. */
uint8_t *card_pin(struct card *card, uint8_t *host, size_t n_bytes);
/* Waits for the card's stream first. Any other must be idle. */
void card_unpin(struct card *card, uint8_t *host);

/* Where pinning is rationed, large ranges must leave this much for the transfer buffers and the driver. */
enum { PINNING_SPARE_BYTES = 128 << 20 };

/* How much of `n_wanted` can be pinned now beside the spare bytes. It finds out by pinning. */
size_t card_try_pinning(struct card *card, size_t n_wanted);

#endif
