/* The exact choice of a row's best blocks, ties to the lower block.
 *
 * The best k blocks lie in the k pages with the best maxima, ties again to the lower: every page that beats a
 * block's own holds a block that beats it. So one selection over the pages and one over their blocks suffice,
 * and most scores are never read. Scores lie from +0 to infinity, where floats rank as their bits do. */
#include "args/qsa.h"
#include "portable/counting.h"
#include "portable/values.h"

enum { DIGIT_BITS = 8, TOGETHER = 8 };

/* A thread loads several values at once, as a lone block has nothing else to do while it waits. */
struct some_values {
    uint32_t v[TOGETHER];
};

/* Those from `end` on repeat the last. */
DEVICE struct some_values load_some(const uint32_t *values, int first, int step, int end) {
    struct some_values some;
    UNROLL for (int j = 0; j < TOGETHER; j++) { some.v[j] = values[min_int(first + j * step, end - 1)]; }
    return some;
}

/* The k-th largest value, and how many of those equal to it are among the best k. */
struct cut {
    uint32_t value;
    int n_equal;
};

/* A radix select, from the highest digit down. Bin t of the histogram counts the digit 255 - t. */
DEVICE struct cut find_cut(struct select_shared *s, const uint32_t *values, int n, int k) {
    struct cut cut = {0, k};
    NO_UNROLL for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        s->histogram[thread_index()] = 0;
        block_sync();
        NO_UNROLL for (int i = thread_index(); i < n; i += TOGETHER * SELECT_THREADS) {
            struct some_values some = load_some(values, i, SELECT_THREADS, n);
            UNROLL for (int j = 0; j < TOGETHER; j++) {
                uint32_t digit = (some.v[j] ^ cut.value) >> shift;
                if (digit < SELECT_THREADS && i + j * SELECT_THREADS < n)
                    count_up(&s->histogram[SELECT_THREADS - 1 - digit]);
            }
        }
        block_sync();
        int count = s->histogram[thread_index()], n_above = threads_before(count, s->totals[0]);
        if (n_above < cut.n_equal && cut.n_equal <= n_above + count) {
            s->digit = SELECT_THREADS - 1 - thread_index();
            s->n_wanted = cut.n_equal - n_above;
        }
        block_sync();
        cut.value |= (uint32_t)s->digit << shift;
        cut.n_equal = s->n_wanted;
    }
    return cut;
}

/* Lists the indices of the best k of n values, ascending. Each wave takes one range of the values. */
DEVICE void list_best(struct select_shared *s, const uint32_t *values, int n, int k, int32_t *list) {
    struct cut cut = find_cut(s, values, n, k);
    int share = (n + SELECT_THREADS - 1) / SELECT_THREADS * WAVE, first = wave_index() * share;
    int end = min_int(first + share, n), n_above = 0, n_equal = 0;
    NO_UNROLL for (int i = first + lane_index(); i < end; i += TOGETHER * WAVE) {
        struct some_values some = load_some(values, i, WAVE, end);
        UNROLL for (int j = 0; j < TOGETHER; j++) {
            n_above += i + j * WAVE < end && some.v[j] > cut.value;
            n_equal += i + j * WAVE < end && some.v[j] == cut.value;
        }
    }
    n_above = lanes_up_to(n_above);
    n_equal = lanes_up_to(n_equal);
    if (lane_index() == WAVE - 1) {
        s->totals[0][wave_index()] = n_above;
        s->totals[1][wave_index()] = n_equal;
    }
    block_sync();
    n_above = sum_first(s->totals[0], wave_index());
    n_equal = sum_first(s->totals[1], wave_index());
    uint32_t lower_lanes = (1U << lane_index()) - 1;
    NO_UNROLL for (; first < end; first += TOGETHER * WAVE) {
        struct some_values some = load_some(values, first + lane_index(), WAVE, end);
        UNROLL for (int j = 0; j < TOGETHER; j++) {
            int i = first + j * WAVE + lane_index();
            bool is_above = i < end && some.v[j] > cut.value, is_equal = i < end && some.v[j] == cut.value;
            uint32_t above = wave_ballot(is_above), equal = wave_ballot(is_equal);
            int equal_before = n_equal + count_bits(equal & lower_lanes);
            if (is_above || (is_equal && equal_before < cut.n_equal))
                list[n_above + count_bits(above & lower_lanes) + min_int(equal_before, cut.n_equal)] = i;
            n_above += count_bits(above);
            n_equal += count_bits(equal);
        }
    }
}

/* select_blocks: lists a row's n_kept best blocks.
 * Grid:   x = row - first_row.
 * Reads:  the row's `maxima`, the `scores` of its n_kept best pages, and the first value of its query.
 * Writes: selected[row][n_kept], ascending, with QSA_SPOILT as the first entry if the query is NaN. Nothing
 *         for a row that sees no more than n_kept blocks.
 * Order:  only integers are added, so the order of the atomic counts cannot show. */
KERNEL(select_blocks, SELECT_THREADS, 5, select_args) {
    enum { PAGE_LANES = QSA_PAGE_BLOCKS / 4 };
    struct select_shared *s = (struct select_shared *)shared_memory();
    int row = a->first_row + block_x();
    struct span_info span = a->batch.spans[a->batch.row_spans[row]];
    int n_blocks = (span.position + row - span.first_row + 1) / QSA_BLOCK;
    if (n_blocks <= a->n_kept) return;
    size_t first_page = (size_t)block_x() * a->n_pages;
    int n_pages = (n_blocks + QSA_PAGE_BLOCKS - 1) / QSA_PAGE_BLOCKS;
    if (n_pages > a->n_kept) {
        list_best(s, (const uint32_t *)a->maxima + first_page, n_pages, a->n_kept, s->pages);
        n_pages = a->n_kept;
    } else {
        for (int i = thread_index(); i < n_pages; i += SELECT_THREADS) s->pages[i] = i;
    }
    block_sync();
    for (int i = thread_index(); i < n_pages * PAGE_LANES; i += SELECT_THREADS) {
        copy_async(s->candidates + 4 * i,
                   a->scores + (first_page + s->pages[i / PAGE_LANES]) * QSA_PAGE_BLOCKS + i % PAGE_LANES * 4,
                   true);
    }
    copy_commit();
    copy_wait(0);
    int n_in_last = min_int(n_blocks - s->pages[n_pages - 1] * QSA_PAGE_BLOCKS, QSA_PAGE_BLOCKS);
    int32_t *selected = a->selected + (size_t)row * a->n_kept;
    float query = widen(a->queries[(size_t)row * (a->n_heads + 1) * a->head_size]);
    list_best(s, s->candidates, (n_pages - 1) * QSA_PAGE_BLOCKS + n_in_last, a->n_kept, s->best);
    block_sync();
    for (int i = thread_index(); i < a->n_kept; i += SELECT_THREADS) {
        int block = s->pages[s->best[i] / QSA_PAGE_BLOCKS] * QSA_PAGE_BLOCKS + s->best[i] % QSA_PAGE_BLOCKS;
        selected[i] = i == 0 && query != query ? QSA_SPOILT : block;
    }
}
