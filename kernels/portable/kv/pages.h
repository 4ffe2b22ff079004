/* Finding a page that may be in host memory. */
#ifndef IDEM_KERNELS_PORTABLE_KV_PAGES_H
#define IDEM_KERNELS_PORTABLE_KV_PAGES_H

#include "args/kv_gather.h"
#include "wave/wave.h"

DEVICE uint8_t *page_address(const struct page_memory *memory, int page) {
    return page < memory->n_on_card ? memory->card + page * memory->page_bytes
                                    : memory->mapped + (page - memory->n_on_card) * memory->page_bytes;
}

#endif
