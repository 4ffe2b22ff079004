#include "backend/gpu/device/pinned.h"

#include <sys/mman.h>

enum { SMALL_PAGE_BYTES = 4 << 10, TASK_BYTES = 4 << 20, TRIAL_BYTES = 32 << 20 };

uint8_t *pinned_reserve(size_t n_bytes) {
    void *host = mmap(NULL, n_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (host == MAP_FAILED) return NULL;
    madvise(host, n_bytes, MADV_HUGEPAGE);
    madvise(host, n_bytes, MADV_DONTFORK); /* a fork would copy every pinned page */
    return host;
}

struct range {
    volatile uint8_t *start;
    size_t n_bytes;
};

static void touch_pages(void *context, int index, int thread) {
    (void)thread;
    const struct range *range = context;
    size_t first = (size_t)index * TASK_BYTES, end = MIN(first + TASK_BYTES, range->n_bytes);
    for (size_t at = first; at < end; at += SMALL_PAGE_BYTES) range->start[at] = 0;
}

void pinned_touch(uint8_t *host, size_t n_bytes, struct pool *pool) {
    pool_run(pool, touch_pages, &(struct range){host, n_bytes}, (int)CEIL_DIV(n_bytes, TASK_BYTES));
}

void pinned_release(uint8_t *host, size_t n_bytes) {
    if (host) munmap(host, n_bytes);
}

uint8_t *card_pin(struct card *card, uint8_t *host, size_t n_bytes) {
    const struct driver *d = &card->driver;
    void *mapped = NULL;
    if (!card_ready(card) || d->host_register(host, n_bytes, HOST_MAPPED) != 0) return NULL;
    if (d->host_address(&mapped, host, 0) == 0) return mapped;
    card_unpin(card, host);
    return NULL;
}

void card_unpin(struct card *card, uint8_t *host) {
    card_settle(card);
    card->driver.host_unregister(host);
}

size_t card_try_pinning(struct card *card, size_t n_wanted) {
    size_t n_bytes = ROUND_UP(n_wanted + PINNING_SPARE_BYTES, TRIAL_BYTES), n_pinned = 0;
    uint8_t *host = pinned_reserve(n_bytes);
    if (!host) return 0;
    while (n_pinned < n_bytes && card_pin(card, host + n_pinned, TRIAL_BYTES)) n_pinned += TRIAL_BYTES;
    for (size_t at = 0; at < n_pinned; at += TRIAL_BYTES) card_unpin(card, host + at);
    pinned_release(host, n_bytes);
    return MIN(n_pinned - MIN(n_pinned, PINNING_SPARE_BYTES), n_wanted);
}
