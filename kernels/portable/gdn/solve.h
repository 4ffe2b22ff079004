/* Solving a chunk of Gated DeltaNet for T, P and the decays (see gdn.h), a tile or a row of tiles in a wave.
 * Decays are kept as logarithms to base 2.
 *
 * Repeated keys make A nearly all ones, and its inverse would not survive 16-bit operands. So the diagonal
 * tiles are inverted in f32, and the products that give the other tiles take each operand in two 16-bit
 * parts. */
#ifndef IDEM_KERNELS_PORTABLE_GDN_SOLVE_H
#define IDEM_KERNELS_PORTABLE_GDN_SOLVE_H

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
        bool is_kept = position < span.position;
        const h16 *b = is_kept ? kept_gates(a, span.slot, head) + position - chunk.position
                               : given_gates(a, span, position, head);
        raw.b[i] = b[0];
        raw.a[i] = b[is_kept ? GDN_CHUNK : a->n_value_heads];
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

/* Forward substitution on a diagonal tile of I + A, which decay_tile has just left. Both halves of the wave
 * take a column for each lane; one then stores the first parts, and the other the second. */
DEVICE void invert_diagonal(struct gdn_solve_work *work, int row) {
    wave_sync();
    int col = lane_index() % TILE, part = lane_index() / TILE;
    float t[TILE];
    UNROLL for (int i = 0; i < TILE; i++) t[i] = i == col ? 1 : 0;
    UNROLL for (int m = 0; m < TILE; m++) {
        UNROLL for (int i = (m + 1) / 4 * 4; i < TILE; i += 4) {
            struct floats4 four = *(const struct floats4 *)&work->diagonals[row][m][i];
            UNROLL for (int e = 0; e < 4; e++) {
                if (i + e > m) t[i + e] = fmaf(four.v[e], t[m], t[i + e]);
            }
        }
    }
    UNROLL for (int i = 0; i < TILE; i++) {
        work->parts[part][row * TILE + i][row * TILE + col] =
            narrow(part ? t[i] - widen(narrow(t[i])) : t[i]);
    }
}

/* From k k' and q k', stores a tile of P, and leaves that of -A in `work`. Above the diagonal P is zero. */
DEVICE void decay_tile(struct gdn_solve_work *work, int row, int col, const struct gdn_gates *gates,
                       struct acc kk, struct acc qk, h16 *p) {
    const float *sum = gates->sum, *beta = gates->beta;
    struct acc minus_a = acc_zero(), rest = acc_zero(), tile = acc_zero();
    if (col <= row) {
        UNROLL for (int e = 0; e < ACC_SIZE; e++) {
            int i = row * TILE + acc_row(e), j = col * TILE + acc_col(e);
            float decay = fast_exp2(sum[i] - sum[j]);
            tile.v[e] = j <= i ? qk.v[e] * decay : 0;
            minus_a.v[e] = -beta[i] * (kk.v[e] * decay);
            rest.v[e] = minus_a.v[e] - widen(narrow(minus_a.v[e]));
        }
    }
    /* Not in the loop above, where each load of a gate would wait for the store before it. */
    if (col == row) {
        UNROLL for (int e = 0; e < ACC_SIZE; e++) {
            work->diagonals[row][acc_col(e)][acc_row(e)] = minus_a.v[e];
        }
    }
    store_tile(p, row, col, tile);
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        if (col >= row) break;
        store_slot(&work->parts[0][row * TILE + slot_row(slot)][col * TILE], minus_a, slot, false);
        store_slot(&work->parts[1][row * TILE + slot_row(slot)][col * TILE], rest, slot, false);
    }
}

/* sum += x times the shared tile (row, col), leaving out only the product of the two second parts. x may be a
 * diagonal tile. */
DEVICE void add_product(struct acc *sum, struct acc x, const struct gdn_solve_work *work, int row, int col) {
    struct frag_b first = load_b_transposed(&work->parts[0][row * TILE][col * TILE], PART_STRIDE);
    acc_step_masked(sum, acc_to_a(x),
                    load_b_transposed(&work->parts[1][row * TILE][col * TILE], PART_STRIDE));
    acc_step_masked(sum, acc_rest_to_a(x), first);
    acc_step_masked(sum, acc_to_a(x), first);
}

/* With X the inverse of I + A, from the diagonal leftwards: X[i][j] = (sum over m > j of X[i][m] (-A)[m][j])
 * X[j][j]. */
DEVICE void solve_row(const struct gdn_solve_work *work, int row, const float *beta, h16 *t) {
    struct acc sums[CHUNK_TILES];
    UNROLL for (int j = 0; j < CHUNK_TILES; j++) sums[j] = acc_zero();
    UNROLL for (int j = CHUNK_TILES - 1; j >= 0; j--) {
        struct acc x = acc_zero(), rest = acc_zero();
        if (j == row) {
            UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
                load_slot(&x, &work->parts[0][j * TILE + slot_row(slot)][j * TILE], slot);
                load_slot(&rest, &work->parts[1][j * TILE + slot_row(slot)][j * TILE], slot);
            }
            UNROLL for (int e = 0; e < ACC_SIZE; e++) x.v[e] += rest.v[e];
        } else if (j < row) {
            add_product(&x, sums[j], work, j, j);
        }
        if (j <= row) {
            UNROLL for (int left = 0; left < j; left++) add_product(&sums[left], x, work, j, left);
            x = scale_columns(x, beta + j * TILE);
        }
        store_tile(t, row, j, x);
    }
}

#endif
