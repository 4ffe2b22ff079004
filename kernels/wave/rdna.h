/* The matrix step in AMD's layouts, and what these cards do in several instructions where NVIDIA has one.
 *
 * With r = lane % 16 and h = lane / 16, a lane holds row r of an accumulator and of an A fragment. WMMA gives
 * a lane a column, so it computes the transpose: our A is its B.
 *
 *           columns of an accumulator    A fragment      B fragment
 *   RDNA4   8h to 8h + 7                 k = 8h to 8h+7  row r, the same k
 *   RDNA3   4h to 4h + 3, and 8 more     all 16 k        all 16 k of the row that gives those columns
 *   RDNA2   as RDNA3                     all 16 k        8 k of a row that its half of the wave needs
 *
 * So on RDNA4 an accumulator is rounded into either operand where it lies. RDNA3 needs the two halves of a
 * wave to hold the same operands. RDNA2 has no matrix instruction: its step, for the kernels that are not
 * products (those use portable/gemm/dots.h), is 64 dot instructions that each read B from another lane. */
#ifndef IDEM_KERNELS_WAVE_RDNA_H
#define IDEM_KERNELS_WAVE_RDNA_H

enum {
    ACC_SIZE = 8,                    /* elements of a tile in one lane */
    ACC_SLOTS = 1,                   /* rows that they come from */
    A_RUNS = WAVE_RDNA == 4 ? 1 : 2, /* of 16 bytes */
    B_RUNS = WAVE_RDNA == 3 ? 2 : 1
};

struct acc {
    float v[ACC_SIZE];
};
struct frag_a {
    uint32_t r[4 * A_RUNS];
};
struct frag_b {
    uint32_t r[4 * B_RUNS];
};
/* An A operand with no value twice: k = 8h to 8h + 7. */
struct lean_a {
    uint32_t r[4];
};
struct words2 {
    alignas(8) uint32_t w[2];
};

/* ---- Copies and bytes ---- */

/* These cards cannot copy to shared memory in the background. A kernel that has to hide the wait keeps what
 * load_or_zeros gives it in registers while it works. */
DEVICE void copy_async(void *shared, const void *global, bool valid) {
    *(struct words4 *)shared = load_or_zeros(global, valid);
}
DEVICE void copy_commit(void) {}
DEVICE void copy_wait(int n_pending) { (void)n_pending; }

DEVICE uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    selector = (selector & 0xFF) | (selector & 0xFF00) << 8;
    return permute_bytes(low, high, (selector | selector << 4) & 0x0F0F0F0F);
}

/* Takes 1 from the bits of each f16 infinity. Clamping the floats instead would lose a NaN. */
DEVICE uint32_t saturate_pair(uint32_t word) {
    return WAVE_F16 ? word - subtract_halves(0x00010001, (word & 0x7FFF7FFF) ^ 0x7C007C00) : word;
}
DEVICE uint32_t pack_pair_saturated(float low, float high) { return saturate_pair(pack_pair(low, high)); }

/* ---- Where things lie ---- */

DEVICE int lane_half(void) { return lane_index() / TILE; }
DEVICE int half_col(int half, int element) {
    return WAVE_RDNA == 4 ? 8 * half + element : element / 4 * 8 + 4 * half + element % 4;
}

DEVICE int acc_slot(int element) { return element / ACC_SIZE; }
DEVICE int slot_row(int slot) { return lane_index() % TILE + slot * TILE; }
DEVICE int acc_row(int element) { return slot_row(acc_slot(element)); }
DEVICE int acc_col(int element) { return half_col(lane_half(), element); }

/* RDNA3 puts the products of its lane r's row into element r / 2 of half r % 2. */
DEVICE int b_row(void) {
    int r = lane_index() % TILE;
    return WAVE_RDNA == 4 ? r : WAVE_RDNA == 3 ? half_col(r % 2, r / 2) : acc_col(r % 8);
}

/* The first k of a fragment's run. */
DEVICE int a_k(int run) { return 8 * (WAVE_RDNA == 4 ? lane_half() : run); }
DEVICE int b_k(int run) { return WAVE_RDNA == 2 ? lane_index() & 8 : a_k(run); }

/* Over the two lanes that hold one row. */
DEVICE float row_sum(float value) { return value + bits_to_float(other_half(float_to_bits(value))); }
DEVICE float row_max(float value) { return fmaxf(value, bits_to_float(other_half(float_to_bits(value)))); }

DEVICE struct acc acc_zero(void) {
    struct acc zero = {{0}};
    return zero;
}

/* Has the sums finished here. Left to itself the compiler puts that off past any branches that follow, and
 * keeps their operands in registers until then. */
DEVICE void settle(struct acc *acc) { UNROLL for (int e = 0; e < ACC_SIZE; e++) PIN(acc->v[e]); }

/* Comes before step n of a long row that each load an operand, where registers are short: it bounds how many
 * of the loads start early. */
DEVICE void pace(int n) {
    if (n % (WAVE_RDNA == 4 ? 8 : 4) == 0) keep_order();
}

DEVICE void acc_step(struct acc *acc, struct frag_a a, struct frag_b b) {
#if WAVE_RDNA == 2
    UNROLL for (int run = 0; run < A_RUNS; run++) amd_lent_dots(acc->v, a.r + 4 * run, b.r, 8 * run);
#else
    amd_wmma(acc->v, b.r, a.r);
#endif
}

/* RDNA3 adds products in adjacent pairs, and where just one of a pair is zero, the sign of that zero can move
 * the sum by a bit. So a mask of zeros would not hide the signs of what it covers. RDNA2 is taken to do the
 * same. */
enum { ZEROS_HAVE_SIGNS = WAVE_RDNA < 4 };

/* A step in which one operand has zeros where the other has values that must leave no trace. Even and odd k
 * then go apart, each paired with +0. */
DEVICE void acc_step_masked(struct acc *acc, struct frag_a a, struct frag_b b) {
    UNROLL for (int odd = 0; odd <= ZEROS_HAVE_SIGNS; odd++) {
        uint32_t keep = !ZEROS_HAVE_SIGNS ? ~0U : odd ? 0xFFFF0000 : 0xFFFF;
        struct frag_a left;
        struct frag_b right;
        UNROLL for (int i = 0; i < 4 * A_RUNS; i++) left.r[i] = a.r[i] & keep;
        UNROLL for (int i = 0; i < 4 * B_RUNS; i++) right.r[i] = b.r[i] & keep;
        acc_step(acc, left, right);
    }
}

/* ---- Operands from memory, as nvidia.h describes them ---- */

DEVICE void load_words(uint32_t r[4], const h16 *from) {
    struct words4 words = run_at(from);
    UNROLL for (int i = 0; i < 4; i++) r[i] = words.w[i];
}

DEVICE struct frag_a load_a(const h16 *tile, int stride) {
    struct frag_a a;
    UNROLL for (int i = 0; i < A_RUNS; i++) load_words(a.r + 4 * i, tile + slot_row(0) * stride + a_k(i));
    return a;
}
DEVICE struct frag_b load_b(const h16 *tile, int stride) {
    struct frag_b b;
    UNROLL for (int i = 0; i < B_RUNS; i++) load_words(b.r + 4 * i, tile + b_row() * stride + b_k(i));
    return b;
}

DEVICE int swizzled_place(int row, int k) { return row * 64 + (k ^ (row & 7) * 8); }

DEVICE struct frag_a load_a_swizzled(const h16 *rows, int k) {
    struct frag_a a;
    UNROLL for (int i = 0; i < A_RUNS; i++)
        load_words(a.r + 4 * i, rows + swizzled_place(slot_row(0), k + a_k(i)));
    return a;
}
DEVICE struct frag_b load_b_swizzled(const h16 *rows, int k) {
    struct frag_b b;
    UNROLL for (int i = 0; i < B_RUNS; i++)
        load_words(b.r + 4 * i, rows + swizzled_place(b_row(), k + b_k(i)));
    return b;
}

/* A load for each value: where that counts, transpose on the way into shared memory instead. */
DEVICE struct frag_b load_b_transposed(const h16 *tile, int stride) {
    struct frag_b b;
    UNROLL for (int i = 0; i < 4 * B_RUNS; i++) {
        const h16 *first = tile + (b_k(i / 4) + i % 4 * 2) * stride + b_row();
        b.r[i] = first[0] | (uint32_t)first[stride] << 16;
    }
    return b;
}
DEVICE struct acc load_acc_transposed(const h16 *tile, int stride) {
    struct acc acc;
    UNROLL for (int e = 0; e < ACC_SIZE; e++) acc.v[e] = unpack_low(tile[acc_col(e) * stride + acc_row(e)]);
    return acc;
}

/* Stores a run of each of 4 rows as 4 columns of 8 rows. */
DEVICE void store_transposed(h16 *to, int stride, const struct words4 runs[4]) {
    UNROLL for (int i = 0; i < 8; i++) {
        struct words2 four;
        UNROLL for (int w = 0; w < 2; w++) {
            four.w[w] = select_bytes(runs[2 * w].w[i / 2], runs[2 * w + 1].w[i / 2], i % 2 ? 0x7632 : 0x5410);
        }
        *(struct words2 *)(to + i * stride) = four;
    }
}

/* `row` is this lane's row of the tile, in any memory. */
DEVICE struct lean_a load_lean_a(const h16 *row) {
    struct lean_a lean;
    load_words(lean.r, row + 8 * lane_half());
    return lean;
}

/* ---- Operands from registers ---- */

/* Makes an operand of words that the halves of the wave hold by turns, `turn` at a time. */
DEVICE struct frag_a join_halves(const uint32_t own[4], int turn) {
    struct frag_a a;
    UNROLL for (int i = 0; i < 4; i++) {
#if WAVE_RDNA == 4
        (void)turn;
        a.r[i] = own[i];
#else
        uint32_t other = other_half(own[i]);
        int place = i / turn * 2 * turn + i % turn;
        a.r[place] = lane_half() ? other : own[i];
        a.r[place + turn] = lane_half() ? own[i] : other;
#endif
    }
    return a;
}

DEVICE struct frag_a lean_to_a(struct lean_a lean) { return join_halves(lean.r, 4); }

DEVICE struct words4 pack_acc(struct acc acc) {
    struct words4 words;
    UNROLL for (int i = 0; i < 4; i++) words.w[i] = pack_pair(acc.v[2 * i], acc.v[2 * i + 1]);
    return words;
}

DEVICE struct frag_a acc_to_a(struct acc acc) {
    struct words4 own = pack_acc(acc);
    return join_halves(own.w, 2);
}
DEVICE struct frag_a acc_rest_to_a(struct acc acc) {
    struct words4 own = pack_acc(acc);
    UNROLL for (int i = 0; i < 4; i++) {
        acc.v[2 * i] -= unpack_low(own.w[i]);
        acc.v[2 * i + 1] -= unpack_high(own.w[i]);
    }
    return acc_to_a(acc);
}
DEVICE struct frag_b acc_to_b(struct acc acc) {
    struct words4 own = pack_acc(acc);
    struct frag_b b;
#if WAVE_RDNA == 4
    UNROLL for (int i = 0; i < 4; i++) b.r[i] = own.w[i];
#else
    uint32_t row[8];
    UNROLL for (int i = 0; i < 8; i++) row[i] =
        lane_read(own.w[i / 4 * 2 + i % 2], b_row() + i / 2 % 2 * TILE);
    UNROLL for (int i = 0; i < 4 * B_RUNS; i++) b.r[i] = b_k(i / 4) ? row[4 + i % 4] : row[i % 4];
#endif
    return b;
}

/* A quad is 4 adjacent k, and a lane supplies two quads of its row. */
DEVICE int quad_row(int which) { return slot_row(which / LANE_QUADS); }
DEVICE int quad_number(int which) { return 2 * lane_half() + which; }

DEVICE void set_quad(struct lean_a *a, int which, uint32_t first_pair, uint32_t second_pair) {
    a->r[2 * which] = first_pair;
    a->r[2 * which + 1] = second_pair;
}
DEVICE int quad_place(int k) { return k; }

/* ---- int8: an operand holds two steps ---- */

struct acc_int {
    int32_t v[ACC_SIZE];
};

DEVICE void set_quad_int8(struct lean_a *a, int which, int step, uint32_t quad) {
    a->r[2 * step + which] = quad;
}
DEVICE struct frag_a lean_to_a_int8(struct lean_a lean) { return join_halves(lean.r, 2); }

DEVICE struct frag_b load_b_int8(const uint8_t *tile, int stride) {
    if (WAVE_RDNA != 4) return load_b((const h16 *)tile, stride / 2);
    struct frag_b b;
    UNROLL for (int step = 0; step < 2; step++) {
        struct words2 words = *(const struct words2 *)(tile + b_row() * stride + step * TILE + b_k(0));
        UNROLL for (int i = 0; i < 2; i++) b.r[2 * step + i] = words.w[i];
    }
    return b;
}

DEVICE void acc_step_int8(struct acc_int *acc, struct frag_a a, struct frag_b b, int step) {
    UNROLL for (int s = 0; s < 2; s++) {
        if (step >= 0 && s != step) continue;
#if WAVE_RDNA == 2
        amd_lent_dots_int8(acc->v, a.r + 4 * s, b.r, 8 * s);
#else
        amd_wmma_int8(acc->v, b.r + 2 * B_RUNS * s, a.r + 2 * A_RUNS * s);
#endif
    }
}

/* ---- Rows of an accumulator, in runs of 4 columns ---- */

DEVICE struct words2 pack_four(const float *four, bool saturate) {
    struct words2 words;
    UNROLL for (int i = 0; i < 2; i++) {
        words.w[i] = pack_pair(four[2 * i], four[2 * i + 1]);
        if (saturate) words.w[i] = saturate_pair(words.w[i]);
    }
    return words;
}

DEVICE void store_slot(h16 *row, struct acc acc, int slot, bool saturate) {
    UNROLL for (int e = slot * ACC_SIZE; e < ACC_SIZE; e += 4) {
        *(struct words2 *)(row + acc_col(e)) = pack_four(acc.v + e, saturate);
    }
}
DEVICE void store_slot_swizzled(h16 *row, int first_col, int swizzle, struct acc acc, int slot) {
    UNROLL for (int e = slot * ACC_SIZE; e < ACC_SIZE; e += 4) {
        *(struct words2 *)(row + ((first_col + acc_col(e)) ^ swizzle)) = pack_four(acc.v + e, false);
    }
}
DEVICE void load_slot(struct acc *acc, const h16 *row, int slot) {
    UNROLL for (int e = slot * ACC_SIZE; e < ACC_SIZE; e += 4) {
        struct words2 words = *(const struct words2 *)(row + acc_col(e));
        UNROLL for (int i = 0; i < 2; i++) {
            acc->v[e + 2 * i] = unpack_low(words.w[i]);
            acc->v[e + 2 * i + 1] = unpack_high(words.w[i]);
        }
    }
}

DEVICE void store_slot_f32(float *row, struct acc acc, int slot, int n_cols) {
    UNROLL for (int e = slot * ACC_SIZE; e < ACC_SIZE; e += 4) {
        struct floats4 four = {{acc.v[e], acc.v[e + 1], acc.v[e + 2], acc.v[e + 3]}};
        if (acc_col(e) < n_cols) *(struct floats4 *)(row + acc_col(e)) = four;
    }
}

DEVICE int column_place(int col) { return col; }

DEVICE struct acc load_columns(const float *columns) {
    struct acc acc;
    UNROLL for (int e = 0; e < ACC_SIZE; e += 4) {
        struct words4 four = run_at(columns + acc_col(e));
        UNROLL for (int i = 0; i < 4; i++) acc.v[e + i] = bits_to_float(four.w[i]);
    }
    return acc;
}

DEVICE void store_columns(float *columns, struct acc acc, int slot) {
    store_slot_f32(columns, acc, slot, TILE);
}

#endif
