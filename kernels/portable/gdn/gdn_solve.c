/* The part of a Gated DeltaNet chunk that needs no state: T, P and the decays (see gdn.h).
 * Block (some value heads of one key head, chunk); wave i takes row i of the tiles. Decays are kept as
 * logarithms to base 2.
 *
 * Repeated keys make A nearly all ones, and its inverse would not survive 16-bit operands. So the diagonal
 * tiles are inverted in f32, and the products that give the other tiles take each operand in two 16-bit
 * parts. */
#define WAVE_RECOMPUTES
#include "portable/gdn/gdn.h"

enum { PART_STRIDE = GDN_CHUNK + SHARED_PAD, OWN = GDN_CHUNK / WAVE };

/* ln(1 + e^x). Weak decays add up over thousands of tokens, so small results need their relative precision.
 */
DEVICE float softplus(float x) {
    if (x > 20) return x;
    float y = fast_exp2(x * LOG2_E);
    if (y < 0.03125f) return y * fmaf(y, fmaf(y, fmaf(y, -0.25f, 1.0f / 3), -0.5f), 1);
    return fast_log2(1 + y) * LN_2;
}

/* b and a of this lane's two positions, as they were given. */
struct raw_gates {
    h16 b[OWN], a[OWN];
    float decay, dt_bias;
};

DEVICE struct raw_gates load_gates(const struct gdn_args *a, struct chunk_info chunk, int head) {
    struct span_info span = chunk.span;
    struct raw_gates raw;
    UNROLL for (int i = 0; i < OWN; i++) {
        int position = min_int(chunk.position + OWN * lane_index() + i, span.position + span.n_rows - 1);
        const h16 *kept = gdn_ring_row(a, span.slot, position);
        const h16 *given = gdn_input_row(a, span, position) + a->n_value_heads * GDN_HEAD_SIZE;
        const h16 *gates = (position < span.position ? kept : given) + gdn_n_heads(a) * GDN_HEAD_SIZE + head;
        raw.b[i] = gates[0];
        raw.a[i] = gates[a->n_value_heads];
    }
    raw.decay = a->decay[head];
    raw.dt_bias = a->dt_bias[head];
    return raw;
}

/* Sets beta and G. Past the end of the span, beta and g are zero.
 * Order: each lane adds its two g; those sums are scanned by doubling; a lane adds its own to what precedes.
 */
DEVICE void sum_gates(struct raw_gates raw, int n_valid, struct gdn_gates *gates) {
    float *sum = gates->sum, *beta = gates->beta;
    int first = OWN * lane_index();
    float g[OWN];
    UNROLL for (int i = 0; i < OWN; i++) {
        g[i] = first + i < n_valid ? raw.decay * softplus(widen(raw.a[i]) + raw.dt_bias) * LOG2_E : 0;
        /* This forgets everything already; more would only cost the running sum its precision. */
        if (g[i] < -64) g[i] = -64;
        beta[first + i] = first + i < n_valid ? sigmoid(widen(raw.b[i])) : 0;
    }
    float total = g[0] + g[1];
    UNROLL for (int step = 1; step < WAVE; step *= 2) {
        float earlier = lane_read_float(total, (lane_index() - step) & (WAVE - 1));
        if (lane_index() >= step) total += earlier;
    }
    float before = lane_read_float(total, (lane_index() - 1) & (WAVE - 1));
    sum[first] = (lane_index() ? before : 0) + g[0];
    sum[first + 1] = total;
    wave_sync();
}

DEVICE void store_decays(struct gdn_decays *decays, const float *sum) {
    UNROLL for (int n = 0; n < OWN; n++) {
        int i = n * WAVE + lane_index();
        decays->from_start[i] = fast_exp2(sum[i]);
        decays->to_end[i] = fast_exp2(sum[GDN_CHUNK - 1] - sum[i]);
    }
}

DEVICE void store_tile(h16 *matrix, int row, int col, struct acc tile) {
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        int i = row * TILE + slot_row(slot);
        store_slot_swizzled(matrix + i * PANEL, col * TILE, panel_swizzle(i), tile, slot);
    }
}

/* Forward substitution on the wave's diagonal tile of I + A. Both halves of the wave take a column for each
 * lane; one then stores the first parts, and the other the second. */
DEVICE void invert_diagonal(struct gdn_solve_shared *s, int wave) {
    int col = lane_index() % TILE, part = lane_index() / TILE;
    float t[TILE];
    UNROLL for (int i = 0; i < TILE; i++) t[i] = i == col ? 1 : 0;
    UNROLL for (int m = 0; m < TILE; m++) {
        UNROLL for (int i = (m + 1) / 4 * 4; i < TILE; i += 4) {
            struct floats4 four = *(const struct floats4 *)&s->work.diagonals[wave][m][i];
            UNROLL for (int e = 0; e < 4; e++) {
                if (i + e > m) t[i + e] = fmaf(four.v[e], t[m], t[i + e]);
            }
        }
    }
    UNROLL for (int i = 0; i < TILE; i++) {
        s->work.parts[part][wave * TILE + i][wave * TILE + col] =
            narrow(part ? t[i] - widen(narrow(t[i])) : t[i]);
    }
}

/* Stores the wave's row of P, and leaves its row of -A, with the diagonal tile inverted, in shared memory. */
DEVICE void decay_dots(struct gdn_solve_shared *s, int wave, const struct gdn_gates *gates,
                       const struct acc *kk, const struct acc *qk, h16 *p) {
    const float *sum = gates->sum, *beta = gates->beta;
    UNROLL for (int col = 0; col < CHUNK_TILES; col++) {
        struct acc minus_a = acc_zero(), rest = acc_zero(), tile = acc_zero();
        if (col <= wave) {
            UNROLL for (int e = 0; e < ACC_SIZE; e++) {
                int i = wave * TILE + acc_row(e), j = col * TILE + acc_col(e);
                float decay = fast_exp2(sum[i] - sum[j]);
                tile.v[e] = j <= i ? qk[col].v[e] * decay : 0;
                minus_a.v[e] = -beta[i] * (kk[col].v[e] * decay);
                rest.v[e] = minus_a.v[e] - widen(narrow(minus_a.v[e]));
            }
        }
        /* Not in the loop above, where each load of a gate would wait for the store before it. */
        if (col == wave) {
            UNROLL for (int e = 0; e < ACC_SIZE; e++) s->work.diagonals[wave][acc_col(e)][acc_row(e)] =
                minus_a.v[e];
        }
        store_tile(p, wave, col, tile);
        UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
            if (col >= wave) break;
            store_slot(&s->work.parts[0][wave * TILE + slot_row(slot)][col * TILE], minus_a, slot, false);
            store_slot(&s->work.parts[1][wave * TILE + slot_row(slot)][col * TILE], rest, slot, false);
        }
    }
    wave_sync();
    invert_diagonal(s, wave);
}

/* sum += x times the shared tile (row, col), leaving out only the product of the two second parts. x may be a
 * diagonal tile. */
DEVICE void add_product(struct acc *sum, struct acc x, const struct gdn_solve_shared *s, int row, int col) {
    struct frag_b first = load_b_transposed(&s->work.parts[0][row * TILE][col * TILE], PART_STRIDE);
    acc_step_masked(sum, acc_to_a(x),
                    load_b_transposed(&s->work.parts[1][row * TILE][col * TILE], PART_STRIDE));
    acc_step_masked(sum, acc_rest_to_a(x), first);
    acc_step_masked(sum, acc_to_a(x), first);
}

/* With X the inverse of I + A, from the diagonal leftwards: X[i][j] = (sum over m > j of X[i][m] (-A)[m][j])
 * X[j][j]. */
DEVICE void solve_row(const struct gdn_solve_shared *s, int wave, const float *beta, h16 *t) {
    struct acc sums[CHUNK_TILES];
    UNROLL for (int j = 0; j < CHUNK_TILES; j++) sums[j] = acc_zero();
    UNROLL for (int j = CHUNK_TILES - 1; j >= 0; j--) {
        struct acc x = acc_zero(), rest = acc_zero();
        if (j == wave) {
            UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
                load_slot(&x, &s->work.parts[0][j * TILE + slot_row(slot)][j * TILE], slot);
                load_slot(&rest, &s->work.parts[1][j * TILE + slot_row(slot)][j * TILE], slot);
            }
            UNROLL for (int e = 0; e < ACC_SIZE; e++) x.v[e] += rest.v[e];
        } else if (j < wave) {
            add_product(&x, sums[j], s, j, j);
        }
        if (j <= wave) {
            UNROLL for (int left = 0; left < j; left++) add_product(&sums[left], x, s, j, left);
            x = scale_columns(x, beta + j * TILE);
        }
        store_tile(t, wave, j, x);
    }
}

/* The n-th value head that reads a key head. */
DEVICE int value_head(const struct gdn_args *a, int key_head, int n) {
    return a->tiled ? n * a->n_key_heads + key_head : key_head * (a->n_value_heads / a->n_key_heads) + n;
}

/* From one of those to the next. */
DEVICE int head_step(const struct gdn_args *a) { return a->tiled ? a->n_key_heads : 1; }

DEVICE void solve_heads(const struct gdn_args *a, struct gdn_solve_shared *s, int wave, int first_mix) {
    struct acc qk[CHUNK_TILES], kk[CHUNK_TILES];
    UNROLL for (int j = 0; j < CHUNK_TILES; j++) qk[j] = kk[j] = acc_zero();
    UNROLL for (int d = 0; d < GDN_HEAD_SIZE; d += TILE) {
        struct frag_a q = load_a(&s->qk[0][wave * TILE][d], HEAD_STRIDE),
                      k = load_a(&s->qk[1][wave * TILE][d], HEAD_STRIDE);
        UNROLL for (int j = 0; j < CHUNK_TILES; j++) {
            if (j > wave) break;
            struct frag_b keys = load_b(&s->qk[1][j * TILE][d], HEAD_STRIDE);
            acc_step(&qk[j], q, keys);
            acc_step(&kk[j], k, keys);
        }
    }
    NO_UNROLL for (int n = 0; n < a->heads_a_block; n++) {
        struct gdn_mix *mix = &a->mix[first_mix + n * head_step(a)];
        wave = afresh(wave);
        block_sync(); /* the work area held q and k, or the last head's tiles */
        decay_dots(s, wave, &s->gates[n], kk, qk, mix->matrices[MATRIX_P]);
        block_sync();
        wave = afresh(wave);
        solve_row(s, wave, s->gates[n].beta, mix->matrices[MATRIX_T]);
    }
}

KERNEL(gdn_solve, GDN_THREADS, 4, gdn_args) {
    struct gdn_solve_shared *s = (struct gdn_solve_shared *)shared_memory();
    int key_head = block_x() % a->n_key_heads, first = block_x() / a->n_key_heads * a->heads_a_block;
    /* Wave w of every block runs on the same scheduler, so the longer rows move from block to block. */
    int wave = uniform((wave_index() + block_x() + block_y()) % CHUNK_TILES);
    struct chunk_info chunk = a->batch.chunks[a->first_chunk + block_y()];
    int first_head = value_head(a, key_head, first), first_mix = block_y() * a->n_value_heads + first_head;
    load_head(s->qk[0][0], gdn_head(a, block_y(), key_head));
    load_head(s->qk[1][0], gdn_head(a, block_y(), a->n_key_heads + key_head));
    copy_commit();
    /* Meanwhile wave n sums the gates of head n. Spare waves repeat the last, so that no load is behind a
     * branch. */
    int own = min_int(wave, a->heads_a_block - 1) * head_step(a);
    int n_valid = chunk.span.position + chunk.span.n_rows - chunk.position;
    sum_gates(load_gates(a, chunk, first_head + own), n_valid, &s->gates[wave]);
    if (wave < a->heads_a_block) store_decays(&a->mix[first_mix + own].decays, s->gates[wave].sum);
    copy_wait(0);
    block_sync();
    solve_heads(a, s, wave, first_mix);
}
