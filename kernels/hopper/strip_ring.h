/* Bringing a wave's strip of quantized weights through its own ring in shared memory, a K tile to a slot, and
 * into wgmma's left operand. */
#ifndef IDEM_KERNELS_HOPPER_STRIP_RING_H
#define IDEM_KERNELS_HOPPER_STRIP_RING_H

#include "args/quant_wgmma.h"
#include "hopper/hopper.h"
#include "portable/quant/factors.h"

struct strip {
    const uint8_t *next; /* K tile to ask for */
    struct grid grid;
    uint8_t *ring;
    uint32_t landed; /* the first slot's barrier */
    int type, k_tile_bytes, n_left;
    int slot, parity;
};

DEVICE void fill_slot(const struct wgmma_args *a, struct strip *s, int slot) {
    if (s->n_left > 0 && lane_index() == 0) {
        barrier_expect(s->landed + 8 * slot, s->k_tile_bytes);
        load_bytes_once(shared_address(s->ring + slot * a->slot_bytes), s->next, s->k_tile_bytes,
                        s->landed + 8 * slot);
    }
    s->next += s->k_tile_bytes;
    s->n_left--;
}

DEVICE const uint8_t *current_slot(const struct wgmma_args *a, const struct strip *s) {
    return (const uint8_t *)__builtin_assume_aligned(s->ring + s->slot * a->slot_bytes, PIECE);
}

DEVICE struct words4 *ring_factors(const struct wgmma_args *a, const struct strip *s) {
    return (struct words4 *)(s->ring + a->n_slots * a->slot_bytes);
}

/* Waits for the slot's K tile and works out its factors. Past the strip's end it waits for the phase before,
 * and works on stale bytes, so that its caller needs no branch. */
DEVICE void open_slot(int type, const struct wgmma_args *a, const struct strip *s, bool is_past_end) {
    barrier_wait(s->landed + 8 * s->slot, s->parity ^ is_past_end);
    if (type != BLOCK_H16)
        store_half_factors(type, current_slot(a, s), lane_index() % TILE, lane_index() / TILE,
                           ring_factors(a, s));
}

DEVICE void leave_slot(const struct wgmma_args *a, struct strip *s) {
    wave_sync();
    fill_slot(a, s, s->slot);
    s->parity ^= s->slot + 1 == a->n_slots;
    s->slot = s->slot + 1 == a->n_slots ? 0 : s->slot + 1;
}

/* A lane's share of half a K tile, in registers: codes and factors, or else 16-bit values. */
struct held_half {
    struct quads quads[LANE_QUADS][HALF_GROUPS];
    struct factors factors[LANE_QUADS][HALF_GROUPS];
    uint32_t pairs[LANE_QUADS][HALF_GROUPS][2][2];
};

DEVICE struct held_half hold_half(int type, const struct wgmma_args *a, const struct strip *s, int half) {
    const uint8_t *slot = current_slot(a, s);
    struct held_half held;
    if (half == 0) wave_sync(); /* for the factors */
    UNROLL for (int which = 0; which < LANE_QUADS; which++) {
        int row = quad_row(which), quad = quad_number(which);
        load_half_factors(type, ring_factors(a, s), row, half, held.factors[which]);
        UNROLL for (int i = 0; i < HALF_GROUPS; i++) {
            int group = half * HALF_GROUPS + i;
            if (type == BLOCK_H16)
                decode_pairs(type, slot, s->grid, row, group, quad, held.pairs[which][i]);
            else
                held.quads[which][i] = decode_group(type, slot, s->grid, row, group, quad);
        }
    }
    return held;
}

DEVICE struct frag_a dequantize_step(int type, const struct held_half *held, int step) {
    struct frag_a weights;
    UNROLL for (int which = 0; which < LANE_QUADS; which++) {
        uint32_t pairs[2];
        UNROLL for (int i = 0; i < 2; i++) {
            pairs[i] = type == BLOCK_H16 ? held->pairs[which][step / 2][step % 2][i]
                                         : dequantize_pair(type, held->quads[which][step / 2],
                                                           held->factors[which][step / 2], step % 2, i);
        }
        set_quad(&weights, which, pairs[0], pairs[1]);
    }
    return weights;
}

#endif
