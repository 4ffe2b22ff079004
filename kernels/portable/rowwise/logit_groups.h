/* A wave's view of one group of a row's logits: each lane holds four runs of four ids, in rising order. */
#ifndef IDEM_KERNELS_PORTABLE_ROWWISE_LOGIT_GROUPS_H
#define IDEM_KERNELS_PORTABLE_ROWWISE_LOGIT_GROUPS_H

#include "args/sample.h"
#include "wave/wave.h"

enum { LANE_IDS = GROUP_IDS / WAVE };

struct lane_logits {
    float v[LANE_IDS];
};

DEVICE int id_at(int group, int element) {
    return group * GROUP_IDS + lane_index() * 4 + element / 4 * 4 * WAVE + element % 4;
}

/* Ids from n_ids on get `filler`. The row is padded to whole runs. */
DEVICE struct lane_logits load_group(const float *logits, int group, int n_ids, float filler) {
    struct lane_logits x;
    bool is_whole = (group + 1) * GROUP_IDS <= n_ids;
    UNROLL for (int first = 0; first < LANE_IDS; first += 4) {
        int id = id_at(group, first);
        struct words4 run = run_at(logits + (id < n_ids ? id : 0));
        UNROLL for (int e = 0; e < 4; e++) { x.v[first + e] = bits_to_float(run.w[e]); }
    }
    if (is_whole) return x;
    UNROLL for (int e = 0; e < LANE_IDS; e++) {
        if (id_at(group, e) >= n_ids) x.v[e] = filler;
    }
    return x;
}

/* Gives -infinity to the tokens that the mask forbids. */
DEVICE void apply_mask(struct lane_logits *x, const uint32_t *mask, int group, int n_ids) {
    UNROLL for (int first = 0; first < LANE_IDS; first += 4) {
        int id = id_at(group, first);
        uint32_t bits = mask[id < n_ids ? id / 32 : 0] >> id % 32;
        UNROLL for (int e = 0; e < 4; e++) {
            if (!(bits >> e & 1)) x->v[first + e] = -INFINITY;
        }
    }
}

DEVICE float lanes_max(float value) {
    UNROLL for (int step = WAVE / 2; step > 0; step /= 2) {
        value = fmaxf(value, lane_read_float(value, lane_index() ^ step));
    }
    return value;
}

DEVICE float group_max(const struct lane_logits *x) {
    float max = x->v[0];
    UNROLL for (int e = 1; e < LANE_IDS; e++) { max = fmaxf(max, x->v[e]); }
    return lanes_max(max);
}

DEVICE uint64_t rank_of(float value, int id) { return rank_of_bits(float_to_bits(value), id); }

DEVICE uint64_t lanes_best(uint64_t rank) {
    UNROLL for (int step = WAVE / 2; step > 0; step /= 2) {
        int lane = lane_index() ^ step;
        uint64_t other = (uint64_t)lane_read((uint32_t)(rank >> 32), lane) << 32;
        other |= lane_read((uint32_t)rank, lane);
        if (other > rank) rank = other;
    }
    return rank;
}

/* What a score needs of a sample_row, in registers. */
struct noise {
    uint32_t first_key, second_key;
    float temperature;
};

DEVICE struct noise noise_of(const struct sample_row *row) {
    struct noise noise = {row->key[0], row->key[1], row->temperature};
    return noise;
}

/* The card's logarithm has an absolute error near 1, so small units take the series of -ln(1 - unit). */
DEVICE float score_of(struct noise noise, float logit, int id) {
    float unit = noise_unit(noise_bits(noise.first_key, noise.second_key, id));
    float series = unit * fmaf(unit, fmaf(unit, fmaf(unit, 0.25f, 1.0f / 3), 0.5f), 1);
    float waiting = unit < 1.0f / 32 ? series : fast_log2(1 - unit) * -LN_2;
    return fmaf(fast_log2(waiting), noise.temperature * -LN_2, logit);
}

/* `steepness` is LOG2_E / temperature, and `best` is finite. */
DEVICE float weight_of(float logit, float best, float steepness) {
    return fast_exp2((logit - best) * steepness);
}

#endif
