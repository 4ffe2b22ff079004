/* Gathering one layer's KV pages, from int8 or from host memory, into the 16-bit scratch pages that attention
 * reads (see args/kv_gather.h). backend.h defines the scales and codes of int8. No kernel here has a sum. */
#include "args/qsa.h"
#include "portable/kv/kv_int8.h"
#include "portable/kv/pages.h"

enum {
    TOGETHER = 4, /* loads that a thread has in flight */
    GROUP_RUNS = KV_INT8_GROUP / RUN,
    BF16_NAN = 0x7FC0
};

#define ROUNDER 12582912.0f    /* adding it rounds to an integer, and leaves that in the low bits */
#define LEAST_MAGNITUDE 1e-30f /* a group with no larger value gets a scale of 0 */

/* Where a run of one token is stored, as `plain` or as `coded`, and where it lies in the scratch. */
struct place {
    struct words4 *plain;
    struct coded_place coded;
    struct words4 *gathered;
};

DEVICE struct place find_place(const struct gather_args *a, int number, int part, int token, int col) {
    uint8_t *page = page_address(&a->stored, a->live[number].page);
    int part_size = PAGE_TOKENS * a->head_size, at = part * part_size + panel_place(token, col);
    struct place place = {(struct words4 *)((h16 *)page + at),
                          find_codes(page, a->n_parts, a->head_size, part, token, col),
                          (struct words4 *)(a->gathered + (size_t)number * a->n_parts * part_size + at)};
    return place;
}

/* Copies stored runs to the scratch. `places` may repeat one. */
DEVICE void fetch_runs(const struct gather_args *a, const struct place places[TOGETHER]) {
    if (!a->is_int8) {
        struct words4 words[TOGETHER];
        UNROLL for (int i = 0; i < TOGETHER; i++) { words[i] = run_at(places[i].plain); }
        UNROLL for (int i = 0; i < TOGETHER; i++) { *places[i].gathered = words[i]; }
        return;
    }
    struct coded_run runs[TOGETHER];
    UNROLL for (int i = 0; i < TOGETHER; i++) { runs[i] = load_codes(places[i].coded, true); }
    UNROLL for (int i = 0; i < TOGETHER; i++) { *places[i].gathered = widen_codes(runs[i]); }
}

DEVICE void quantize_group(const struct place places[GROUP_RUNS]) {
    struct run x[GROUP_RUNS];
    float largest = 0, poison = 0; /* NaN if any value is not finite */
    UNROLL for (int r = 0; r < GROUP_RUNS; r++) {
        x[r] = unpack_run(*places[r].gathered);
        UNROLL for (int i = 0; i < RUN; i++) {
            largest = fmaxf(largest, fabsf(x[r].v[i]));
            poison = fmaf(x[r].v[i], 0, poison);
        }
    }
    /* The scale is rounded up to bf16, so that no code exceeds 127. */
    uint32_t scale = largest > LEAST_MAGNITUDE ? (float_to_bits(largest / 127) + 0xFFFF) >> 16 : 0;
    float inverse = scale ? 1 / bits_to_float(scale << 16) : 0;
    if (poison != 0) scale = BF16_NAN;
    *places[0].coded.scale = (uint16_t)scale;
    UNROLL for (int r = 0; r < GROUP_RUNS; r++) {
        struct coded_run run = {{{0}}, scale};
        UNROLL for (int i = 0; i < RUN; i++) {
            run.codes.w[i / 4] |= (float_to_bits(fmaf(x[r].v[i], inverse, ROUNDER)) & 0xFF) << i % 4 * 8;
        }
        *places[r].coded.codes = run.codes;
        *places[r].gathered = widen_codes(run);
    }
}

DEVICE void store_group(const struct gather_args *a, int number, int part, int token, int col) {
    struct place places[GROUP_RUNS];
    UNROLL for (int r = 0; r < GROUP_RUNS; r++) {
        places[r] = find_place(a, number, part, token, col + r * RUN);
    }
    if (a->is_int8) {
        quantize_group(places);
        return;
    }
    UNROLL for (int r = 0; r < GROUP_RUNS; r++) { *places[r].plain = *places[r].gathered; }
}

/* gather_pages: brings a page's old tokens into the scratch, and stores its new ones.
 * Grid:   x = live page; y = part (a KV head's keys or values).
 * Reads:  the stored page's first n_old tokens; the scratch page's tokens from there to n_tokens, which
 *         attention_prepare wrote.
 * Writes: the old tokens to the scratch, and the new ones to the stored page. In int8 the scratch's new
 *         tokens are then replaced by the values of their codes, so this pass sees what later passes will. */
KERNEL(gather_pages, GATHER_THREADS, 4, gather_args) {
    struct live_page live = a->live[block_x()];
    int size = a->head_size, shift = count_bits((uint32_t)size - 1), n_old = live.n_old * size;
    NO_UNROLL for (int first = thread_index() * RUN; first < n_old;
                   first += TOGETHER * GATHER_THREADS * RUN) {
        struct place places[TOGETHER];
        UNROLL for (int i = 0; i < TOGETHER; i++) {
            int at = first + i * GATHER_THREADS * RUN < n_old ? first + i * GATHER_THREADS * RUN : first;
            places[i] = find_place(a, block_x(), block_y(), at >> shift, at & (size - 1));
        }
        fetch_runs(a, places);
    }
    NO_UNROLL for (int at = n_old + thread_index() * KV_INT8_GROUP; at < live.n_tokens * size;
                   at += GATHER_THREADS * KV_INT8_GROUP) {
        store_group(a, block_x(), block_y(), at >> shift, at & (size - 1));
    }
}

/* gather_blocks: brings only the blocks that some rows have selected into the scratch.
 * Grid:   x = entry of `rows`; y = group of GATHER_BLOCKS entries of the row's list * n_parts + part.
 * Reads:  the row's list, and those blocks of the stored pages.
 * Writes: the same blocks of the scratch pages. Rows that share a block write the same bytes. */
KERNEL(gather_blocks, GATHER_THREADS, 4, gather_args) {
    enum { BLOCK_SIZE = QSA_BLOCK * SPARSE_HEAD_SIZE };
    int row = a->rows[block_x()], first = block_y() / a->n_parts * GATHER_BLOCKS;
    const int32_t *selected = a->selected + (size_t)row * a->n_kept;
    if (selected[0] == QSA_SPOILT) return;
    const int32_t *numbers = a->batch.pages + a->batch.spans[a->batch.row_spans[row]].first_page;
    struct place places[TOGETHER];
    UNROLL for (int i = 0; i < TOGETHER; i++) {
        int at = (i * GATHER_THREADS + thread_index()) * RUN;
        int block = selected[min_int(first + at / BLOCK_SIZE, a->n_kept - 1)];
        int position = block * QSA_BLOCK + at % BLOCK_SIZE / SPARSE_HEAD_SIZE;
        places[i] = find_place(a, numbers[position / PAGE_TOKENS], block_y() % a->n_parts,
                               position % PAGE_TOKENS, at % SPARSE_HEAD_SIZE);
    }
    fetch_runs(a, places);
}

/* gather_keys: copies a page's block keys, which are never quantized.
 * Grid:   x = live page; y = one of its n_parts parts. A thread takes 16 bytes.
 * Reads:  the stored page's keys.
 * Writes: entry x of the scratch. */
KERNEL(gather_keys, GATHER_THREADS, 4, gather_args) {
    const struct words4 *from = (const struct words4 *)page_address(&a->stored, a->live[block_x()].page);
    struct words4 *to = (struct words4 *)a->gathered + (size_t)block_x() * a->n_parts * GATHER_THREADS;
    int i = block_y() * GATHER_THREADS + thread_index();
    to[i] = from[i];
}

/* move_mapped: copies n_bytes, a multiple of 16, where either side may be mapped host memory.
 * Grid:   a thread for each 16 bytes.
 * Reads:  `from`, and with `exchanges` also `to`.
 * Writes: `to`, and with `exchanges` also `from`. */
KERNEL(move_mapped, GATHER_THREADS, 4, mapped_args) {
    size_t i = (size_t)block_x() * GATHER_THREADS + thread_index();
    if (i * sizeof(struct words4) >= a->n_bytes) return;
    struct words4 *to = (struct words4 *)a->to + i;
    struct words4 *from = (struct words4 *)a->from + i;
    struct words4 words = run_at(from);
    if (a->exchanges) *from = run_at(to);
    *to = words;
}
