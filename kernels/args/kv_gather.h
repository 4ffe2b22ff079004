/* The arguments of the kernels that gather KV pages: they bring a layer's keys and values from int8, or from
 * host memory, into scratch pages of the form that attention reads. */
#ifndef IDEM_KERNELS_ARGS_KV_GATHER_H
#define IDEM_KERNELS_ARGS_KV_GATHER_H

#include "args/batch.h"

enum {
    GATHER_THREADS = 256,
    GATHER_BLOCKS = 8 /* selected blocks of tokens that one block of threads takes */
};

/* One layer's part of every page. Those from n_on_card on are in mapped host memory. */
struct page_memory {
    uint8_t *card, *mapped;
    uint64_t page_bytes;
    int32_t n_on_card;
    int32_t padding;
};

/* A page that the pass uses. Its place in their list is its number in the scratch. */
struct live_page {
    int32_t page;
    int16_t n_old, n_tokens; /* the first n_old are fetched, and the others are the pass's own */
};

/* A part of a page is the keys or the values of one head. In int8 a page is codes
 * [part][PAGE_TOKENS][head_size], then bf16 scales [part][PAGE_TOKENS][head_size / KV_INT8_GROUP]. */
struct gather_args {
    struct batch_info batch; /* its pages are numbers in the scratch */
    struct page_memory stored;
    const struct live_page *live;
    h16 *gathered;
    const int32_t *rows, *selected; /* the rows that fetch their own blocks, and every row's list */
    int32_t n_parts, head_size, is_int8, n_kept;
};

struct mapped_args {
    void *to, *from;
    uint64_t n_bytes;
    int32_t exchanges;
    int32_t padding;
};

#endif
