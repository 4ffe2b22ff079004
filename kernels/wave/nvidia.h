/* The matrix step in NVIDIA's layout. With g = lane / 4 and c = lane % 4, a word holds columns 2c and 2c + 1
 * of row g of an 8 x 8 quarter. An A fragment and an accumulator list their quarters down and then across; a
 * B fragment lists them across and then down. */
#ifndef IDEM_KERNELS_WAVE_NVIDIA_H
#define IDEM_KERNELS_WAVE_NVIDIA_H

enum {
    ACC_SIZE = 8, /* elements of a tile in one lane */
    ACC_SLOTS = 2 /* rows that they come from */
};

struct acc {
    float v[ACC_SIZE];
};
struct frag_a {
    uint32_t r[4];
};
/* An A operand in as few registers as it can have. */
#define lean_a frag_a
struct frag_b {
    uint32_t r[4];
};

DEVICE struct words4 run_at(const void *place) { return *(const struct words4 *)place; }

DEVICE int acc_slot(int element) { return element / 2 % 2; }
DEVICE int slot_row(int slot) { return lane_index() / 4 + 8 * slot; }
DEVICE int acc_row(int element) { return slot_row(acc_slot(element)); }
DEVICE int acc_col(int element) { return element / 4 * 8 + lane_index() % 4 * 2 + element % 2; }

/* Over the lanes that hold one row, in an order that is the same for every row. */
DEVICE float row_sum(float value) { return lanes_sum(value, 4); }
DEVICE float row_max(float value) {
    value = fmaxf(value, lane_read_float(value, lane_index() ^ 2));
    return fmaxf(value, lane_read_float(value, lane_index() ^ 1));
}

DEVICE struct acc acc_zero(void) {
    struct acc zero = {{0}};
    return zero;
}

/* See rdna.h. */
DEVICE void settle(struct acc *acc) { (void)acc; }
DEVICE void pace(int n) { (void)n; }

DEVICE void acc_step(struct acc *acc, struct frag_a a, struct frag_b b) { ptx_mma(acc->v, a.r, b.r); }

DEVICE void acc_step_masked(struct acc *acc, struct frag_a a, struct frag_b b) { acc_step(acc, a, b); }

/* The byte offset of this lane's row in a tile, for quarters listed down first or across first. */
DEVICE int quarter_row(int stride, bool down_first) {
    int lane = lane_index(), first = lane & 8, second = (lane & 16) / 2;
    return ((lane & 7) + (down_first ? first : second)) * stride * 2 + (down_first ? second : first) * 2;
}

/* Tiles are in shared memory, with rows aligned to 16 bytes. Element (i, k) is tile[i * stride + k], or
 * tile[k * stride + i] in the transposed forms. */
DEVICE struct frag_a load_a(const h16 *tile, int stride) {
    struct frag_a a;
    ptx_ldmatrix(a.r, tile, quarter_row(stride, true), false);
    return a;
}
DEVICE struct frag_b load_b(const h16 *tile, int stride) {
    struct frag_b b;
    ptx_ldmatrix(b.r, tile, quarter_row(stride, false), false);
    return b;
}
/* Two steps of only 8 rows, and one of those steps, which leaves the accumulator's last 8 columns alone. */
DEVICE struct frag_b load_b_narrow(const h16 *tile, int stride) {
    struct frag_b b;
    ptx_ldmatrix(b.r, tile, lane_index() % 8 * stride * 2 + lane_index() / 8 * 16, false);
    return b;
}
DEVICE void acc_step_narrow(struct acc *acc, struct frag_a a, struct frag_b b, int step) {
    ptx_mma_narrow(acc->v, a.r, b.r + 2 * step);
}
/* The tile at column k of 16 rows of 64, each of whose runs of 8 lies at its number XOR row % 8. */
DEVICE struct frag_a load_a_swizzled(const h16 *rows, int k) {
    struct frag_a a;
    ptx_ldmatrix(a.r, rows, quarter_row(64, true) ^ (lane_index() & 7) * 16 ^ 2 * k, false);
    return a;
}
DEVICE struct frag_b load_b_swizzled(const h16 *rows, int k) {
    struct frag_b b;
    ptx_ldmatrix(b.r, rows, quarter_row(64, false) ^ (lane_index() & 7) * 16 ^ 2 * k, false);
    return b;
}
DEVICE struct frag_b load_b_transposed(const h16 *tile, int stride) {
    struct frag_b b;
    ptx_ldmatrix(b.r, tile, quarter_row(stride, true), true);
    return b;
}
DEVICE struct acc widen_quarters(const uint32_t r[4]) {
    struct acc acc;
    UNROLL for (int i = 0; i < 4; i++) {
        acc.v[2 * i] = unpack_low(r[i]);
        acc.v[2 * i + 1] = unpack_high(r[i]);
    }
    return acc;
}
DEVICE struct acc load_acc_transposed(const h16 *tile, int stride) {
    uint32_t r[4];
    ptx_ldmatrix(r, tile, quarter_row(stride, false), true);
    return widen_quarters(r);
}

/* Rounds an accumulator into an operand, its columns becoming k. */
DEVICE struct frag_a acc_to_a(struct acc acc) {
    struct frag_a a;
    UNROLL for (int i = 0; i < 4; i++) a.r[i] = pack_pair(acc.v[2 * i], acc.v[2 * i + 1]);
    return a;
}
/* What that rounding leaves out. */
DEVICE struct frag_a acc_rest_to_a(struct acc acc) {
    struct acc rounded = widen_quarters(acc_to_a(acc).r);
    UNROLL for (int e = 0; e < ACC_SIZE; e++) acc.v[e] -= rounded.v[e];
    return acc_to_a(acc);
}
DEVICE struct frag_b acc_to_b(struct acc acc) {
    struct frag_a a = acc_to_a(acc);
    struct frag_b b = {{a.r[0], a.r[2], a.r[1], a.r[3]}};
    return b;
}

/* Moves this lane's elements of one row. `row` is its column 0, aligned to four values. */
DEVICE void store_slot(h16 *row, struct acc acc, int slot, bool saturate) {
    UNROLL for (int e = 2 * slot; e < ACC_SIZE; e += 4) {
        *(uint32_t *)(row + acc_col(e)) =
            saturate ? pack_pair_saturated(acc.v[e], acc.v[e + 1]) : pack_pair(acc.v[e], acc.v[e + 1]);
    }
}
/* The same, column c going to row[(first_col + c) ^ swizzle]; the swizzle is a multiple of 8. */
DEVICE void store_slot_swizzled(h16 *row, int first_col, int swizzle, struct acc acc, int slot) {
    UNROLL for (int e = 2 * slot; e < ACC_SIZE; e += 4) {
        *(uint32_t *)(row + ((first_col + acc_col(e)) ^ swizzle)) = pack_pair(acc.v[e], acc.v[e + 1]);
    }
}
DEVICE void load_slot(struct acc *acc, const h16 *row, int slot) {
    UNROLL for (int e = 2 * slot; e < ACC_SIZE; e += 4) {
        uint32_t word = *(const uint32_t *)(row + acc_col(e));
        acc->v[e] = unpack_low(word);
        acc->v[e + 1] = unpack_high(word);
    }
}

/* An A operand made in registers. Quad q of a step is its k = 2q, 2q + 1, 2q + 8 and 2q + 9, and a lane
 * supplies one quad of each of its accumulator's rows. */
DEVICE int quad_row(int which) { return slot_row(which); }
DEVICE int quad_number(int which) {
    (void)which;
    return lane_index() % 4;
}
/* Where value k of a step comes when its quads are listed in order. */
DEVICE int quad_place(int k) { return k % 8 / 2 * 4 + k / 8 * 2 + k % 2; }
DEVICE struct frag_a lean_to_a(struct lean_a lean) { return lean; }
DEVICE struct frag_a lean_to_a_int8(struct lean_a lean) { return lean; }

DEVICE void set_quad(struct frag_a *a, int slot, uint32_t first_pair, uint32_t second_pair) {
    a->r[slot] = first_pair;
    a->r[slot + 2] = second_pair;
}

/* int8 operands hold two steps. A quad is a word, and in memory a step is its four quads in order. */
struct acc_int {
    int32_t v[ACC_SIZE];
};

DEVICE void set_quad_int8(struct frag_a *a, int slot, int step, uint32_t quad) {
    a->r[2 * step + slot] = quad;
}

DEVICE struct frag_b load_b_int8(const uint8_t *tile, int stride) {
    return load_b((const h16 *)tile, stride / 2);
}

/* Takes one of the two steps, or both if `step` is negative. */
DEVICE void acc_step_int8(struct acc_int *acc, struct frag_a a, struct frag_b b, int step) {
    ptx_mma_int8(acc->v, a.r, b.r, step);
}

/* 16 floats, one for each column, are kept in an order that lets a lane load its own at once. The result has
 * in each element the float of that element's column. */
DEVICE int column_place(int col) { return col % 8 / 2 * 4 + col / 8 * 2 + col % 2; }

DEVICE struct acc load_columns(const float *columns) {
    struct floats4 own = ((const struct floats4 *)columns)[lane_index() % 4];
    struct acc acc;
    UNROLL for (int e = 0; e < ACC_SIZE; e++) acc.v[e] = own.v[e / 4 * 2 + e % 2];
    return acc;
}

struct floats2 {
    alignas(8) float v[2];
};

/* The same in f32. Only the first n_cols, a multiple of 8, are stored. */
DEVICE void store_slot_f32(float *row, struct acc acc, int slot, int n_cols) {
    UNROLL for (int e = 2 * slot; e < ACC_SIZE; e += 4) {
        struct floats2 pair = {{acc.v[e], acc.v[e + 1]}};
        if (e / 4 * 8 < n_cols) *(struct floats2 *)(row + acc_col(e)) = pair;
    }
}

/* One row's 16 floats in the order of column_place. */
DEVICE void store_columns(float *columns, struct acc acc, int slot) {
    struct floats4 own = {{acc.v[2 * slot], acc.v[2 * slot + 1], acc.v[2 * slot + 4], acc.v[2 * slot + 5]}};
    ((struct floats4 *)columns)[lane_index() % 4] = own;
}

#endif
