/* The product with quantized weights in int8 math, for any number of rows.
 *
 * Input: each group of 32 values of a row becomes c = round(x * 127 / max|x|), with d = max|x| / 127 in f32.
 * Order: for each run of weights that share a scale, ascending, with n the exact integer sum of q * c:
 *        sum = fmaf(round(n * scale), d, sum). A type with offsets then adds offset * (d * sum of c). */
#if WAVE_RDNA
#include "portable/gemm/k_tiles_rdna.h"
#else
#include "portable/quant/quant_gemm.h"
#endif

#if WAVE_F16 == (WAVE_RDNA == 2) /* around int8 products, activations are bf16 if the card has it */

/* quantize_rows: the input of int8 math.
 * Grid:   x = K tile; y = tile of rows. A thread takes 16 values of one row.
 * Reads:  in: h16 [row or pair][n_cols]; for experts, the routing's tiles and lists.
 * Writes: struct int8_k_tile [K tile][tile of rows]: each group's codes, its scale, and its scaled sums.
 * Order:  the sums are of integers, and exact. */
KERNEL(quantize_rows, K_TILE, 1, quantize_args) {
    int row = thread_index() / (K_TILE / TILE), step = thread_index() % (K_TILE / TILE);
    int col = block_x() * K_TILE + step * TILE, n_tiles = (a->n_rows + TILE - 1) / TILE;
    int source = block_y() * TILE + row;
    bool exists = source < a->n_rows;
    if (a->routing.tiles) {
        struct group_tile tile = a->routing.tiles[block_y() / a->n_tiles];
        int first = block_y() % a->n_tiles * TILE;
        if (first >= tile.n_rows) return;
        exists = first + row < tile.n_rows;
        source = listed_pair(&a->routing, tile, exists ? first + row : 0) / a->pairs_a_row;
    }
    struct run x[2] = {{{0}}, {{0}}};
    if (exists && col < a->n_cols) {
        const h16 *from = a->in + (size_t)source * a->n_cols + col;
        x[0] = load_run(from);
        x[1] = load_run(from + RUN);
    }
    float largest = 0, poison = 0; /* NaN if any value is not finite */
    UNROLL for (int i = 0; i < TILE; i++) {
        largest = fmaxf(largest, fabsf(x[i / RUN].v[i % RUN]));
        poison = fmaf(x[i / RUN].v[i % RUN], 0, poison);
    }
    largest = fmaxf(largest, lane_read_float(largest, lane_index() ^ 1));
    float scale = largest / 127 + lanes_sum(poison, 2), inverse = largest > 1e-30f ? 127 / largest : 0,
          sum = 0;
    struct words4 codes = {{0}};
    UNROLL for (int i = 0; i < TILE; i++) {
        /* Adding MAGIC rounds to an integer, and leaves it in the low bits. */
        float shifted = fmaf(x[i / RUN].v[i % RUN], inverse, MAGIC);
        codes.w[quad_place(i) / 4] |= (float_to_bits(shifted) & 0xFF) << quad_place(i) % 4 * 8;
        sum += shifted - MAGIC;
    }
    float total = lanes_sum(sum, 2);
    struct int8_k_tile *k_tile = &a->k_tiles[(size_t)block_x() * n_tiles + block_y()];
    *(struct words4 *)&k_tile->codes[row][step * TILE] = codes;
    if (step % 2) return;
    k_tile->scales[step / 2][column_place(row)] = scale;
    k_tile->sums[step / 2][0][column_place(row)] = scale * total;
    k_tile->sums[step / 2][1][column_place(row)] = scale * sum;
}

/* quant_gemm_int8: out = weights in, on integer matrix steps. There is a form for each vendor.
 * Grid:   x = block of strips, a wave for each; y = n_tiles tiles of rows, which for experts are one tile of
 * the routing. Reads:  what quantize_rows wrote; the packed weights. Writes: out: h16 or f32 [row][stride],
 * after SwiGLU if asked; the flags of saturated rows. Order:  groups of 32 ascending. Each adds its exact
 * integer sums, scaled, and then its offsets' terms, by fmaf (multiply_tile). */
#if WAVE_RDNA

KERNEL(quant_gemm_int8, STRIP_MAX_THREADS, 1, strip_args) {
    int n_rows = block_rows(a);
    if (n_rows == 0) return;
    struct strip s = find_strip(a);
    int first_tile = block_y() * a->n_tiles, all_tiles = (a->out.n_rows + TILE - 1) / TILE;
    int in_bytes = (n_rows + TILE - 1) / TILE * (int)sizeof(struct int8_k_tile);
    const struct int8_k_tile *in = (const struct int8_k_tile *)a->in + first_tile;
    uint8_t *stage = stage_at(a, 0);
    struct words4 weights[HELD_INT8] = {{{0}}}, input[RDNA_HELD_INPUT] = {{{0}}};
    struct acc sums[RDNA_INT8_TILES];
    UNROLL for (int i = 0; i < RDNA_INT8_TILES; i++) sums[i] = acc_zero();
    for (int k_tile = -1; k_tile * K_TILE < a->n_cols; k_tile++) {
        if (k_tile >= 0) {
            block_sync();
            land_strip(stage, weights, HELD_INT8, s);
            land_bytes(stage, input, RDNA_HELD_INPUT, in_bytes, thread_index(), a->n_threads);
            block_sync();
        }
        if ((k_tile + 1) * K_TILE < a->n_cols) {
            hold_strip(weights, HELD_INT8, s, k_tile + 1);
            hold_bytes(input, RDNA_HELD_INPUT, (const uint8_t *)(in + (size_t)(k_tile + 1) * all_tiles),
                       in_bytes, in_bytes, thread_index(), a->n_threads);
        }
        if (k_tile >= 0 && s.exists)
            multiply_k_tile_int8(s.type, stage + s.slot, s.grid, (const struct int8_k_tile *)stage, n_rows,
                                 sums);
    }
    UNROLL for (int i = 0; i < RDNA_INT8_TILES; i++) {
        if (i * TILE < n_rows) store_strip(a, s, finish_int8(sums[i], n_rows), i * TILE, n_rows);
    }
}

#else

DEVICE void load_k_tiles(const struct strip_args *a, struct turn t, int first_tile, int n_tiles) {
    size_t first = (size_t)t.ahead * ((a->out.n_rows + TILE - 1) / TILE) + first_tile;
    const uint8_t *from = (const uint8_t *)((const struct int8_k_tile *)a->in + first);
    int n_bytes = n_tiles * (int)sizeof(struct int8_k_tile);
    NO_UNROLL for (int i = thread_index() * PIECE; i < n_bytes; i += a->n_threads * PIECE)
        copy_async(t.to + i, from + i, true);
}

DEVICE void multiply_strip(int type, const struct strip_args *a, struct strip s, int first_tile, int n_tiles,
                           struct acc *sums) {
    for (struct turn t = before_turns(a); next_turn(a, &t);) {
        if (t.ahead < t.n_k_tiles) {
            if (s.exists) load_strip(type, s, t.to, t.ahead);
            load_k_tiles(a, t, first_tile, n_tiles);
        }
        copy_commit();
        if (t.k_tile < 0 || !s.exists) continue;
        NO_UNROLL for (int group = 0; group < K_TILE / BLOCK_GROUP; group++) {
            struct int8_group g = decode_int8(type, t.from + s.slot, s.grid, group);
            UNROLL for (int i = 0; i < INT8_MAX_TILES; i++) {
                if (i % INT8_TILE_STEP == 0 && i >= n_tiles) break;
                multiply_tile(block_type(type), &sums[i], magic_sums(), lean_to_a_int8(g.codes), &g,
                              (const struct int8_k_tile *)t.from + i, group);
            }
        }
    }
}

KERNEL(quant_gemm_int8, STRIP_MAX_THREADS, 1, strip_args) {
    int n_rows = block_rows(a);
    if (n_rows == 0) return;
    struct strip s = find_strip(a);
    int first_tile = block_y() * a->n_tiles, n_tiles = (n_rows + TILE - 1) / TILE;
    struct acc sums[INT8_MAX_TILES];
    UNROLL for (int i = 0; i < INT8_MAX_TILES; i++) sums[i] = acc_zero();
    switch (s.type) {
#define MULTIPLY(id, ...)                                                                                    \
    case id:                                                                                                 \
        multiply_strip(id, a, s, first_tile, n_tiles, sums);                                                 \
        break;
        EACH_INTEGER_TYPE(MULTIPLY)
#undef MULTIPLY
    default: break;
    }
    UNROLL for (int i = 0; i < INT8_MAX_TILES; i++) {
        if (i < n_tiles) store_strip(a, s, sums[i], i * TILE, n_rows);
    }
}

#endif
#endif
