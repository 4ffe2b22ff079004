/* Sampling, as both back ends do it: what is asked of a row of logits, and what comes back.
 *
 * A draw adjusts the logits, and drops the tokens that its mask forbids. The others rank by logit, ties to
 * the lower id, and weigh exp((logit - best) / temperature). Each filter keeps the head of that ranking:
 * top_k its first tokens, top_p the fewest of those that hold that share of their weight, and min_gap those
 * that lie close enough to the best. Among the tokens that all three keep, the largest score wins, ties to
 * the lower id:
 *
 *   score = logit + temperature * -ln(-ln(1 - noise_unit(key, id)))
 *
 * That is the Gumbel-max rule, under which a token wins in proportion to its weight.
 *
 * Nothing is sorted for top_p. A token is kept if the tokens above it weigh less than that share. If the
 * winner is not, then neither is any token below it, and the winner among those above it is tried: on average
 * 1 + ln(1 / top_p) tries. */
#ifndef IDEM_KERNELS_ARGS_SAMPLE_H
#define IDEM_KERNELS_ARGS_SAMPLE_H

#include <stdbool.h>

#include "args/anywhere.h"
#include "args/batch.h"

enum { SUMMARY_MAX_TOP = 64, SUMMARY_MAX_TARGETS = 8 };

#define LARGEST_LOGIT 3.40282347e38f /* of f32; a forbidden token has -infinity instead */

/* A change to one token's logit. */
struct adjustment {
    int32_t id;
    float bias;       /* -infinity forbids the token */
    float repetition; /* 1 for none */
    float penalty;
    float original; /* the back end's own: the logit, while it is replaced */
};

/* The lists of a call start with one of these for each row. Offsets count bytes from the start of the lists.
 */
struct sample_row {
    int32_t targets[SUMMARY_MAX_TARGETS], n_targets; /* the tokens whose logits are wanted */
    int32_t n_top;
    int32_t draws; /* without it, the fields below are not read */
    uint32_t key[2];
    float temperature;    /* 0, which takes the best token and has no filters, or from 1e-20 to 1e20 */
    int32_t top_k;        /* 0 keeps all */
    float top_p;          /* from 1e-20 to 1, which keeps all */
    float min_gap;        /* the least logit - best that is kept: temperature * ln(min_p), or -infinity */
    uint32_t mask_offset; /* of a bit for each id, set if it is allowed; 0 for no mask */
    uint32_t adjustments_offset;
    int32_t n_adjustments; /* in rising order of id, each once */
};

/* One row, reduced. Its logits are those before any adjustment, and a token's logprob is
 * (logit - max) - log(sum). */
struct logit_summary {
    float max, sum;   /* sum of exp(logit - max), in a fixed order; NaN if any logit is not finite */
    int32_t drawn_id; /* 0 if the sum is NaN */
    float drawn_logit;
    float target_logits[SUMMARY_MAX_TARGETS];
    int32_t top_ids[SUMMARY_MAX_TOP]; /* the first n_top: best first, ties (and -0 with +0) to the lower id */
    float top_logits[SUMMARY_MAX_TOP];
};

/* One call. All pointers are device pointers. */
struct sample_batch {
    float *logits; /* [n_rows][stride]; adjusted in place, and put back */
    struct sample_row *lists;
    struct logit_summary *summaries; /* [n_rows] */
    int32_t *drawn;                  /* [n_rows]: drawn_id again, as `embed` reads tokens */
    int32_t n_rows, stride, n_vocab;
    int32_t n_ids; /* the ids from here on are padding, and are never drawn */
};

ANYWHERE struct adjustment *adjustments_of(const struct sample_batch *batch, const struct sample_row *row) {
    return (struct adjustment *)((uint8_t *)batch->lists + row->adjustments_offset);
}

ANYWHERE const uint32_t *mask_of(const struct sample_batch *batch, const struct sample_row *row) {
    return row->mask_offset ? (const uint32_t *)((const uint8_t *)batch->lists + row->mask_offset) : 0;
}

ANYWHERE float adjusted(float logit, const struct adjustment *adjustment) {
    if (adjustment->bias < -LARGEST_LOGIT) return adjustment->bias;
    logit += adjustment->bias;
    logit = logit > 0 ? logit / adjustment->repetition : logit * adjustment->repetition;
    logit -= adjustment->penalty;
    if (logit > LARGEST_LOGIT) return LARGEST_LOGIT;
    return logit < -LARGEST_LOGIT ? -LARGEST_LOGIT : logit;
}

/* 32 random bits for a token. The multipliers are those of Chris Wellons's hash triple32. */
ANYWHERE uint32_t noise_bits(uint32_t first_key, uint32_t second_key, int id) {
    uint32_t x = first_key + (uint32_t)id;
    x = (x ^ x >> 17) * 0xED5AD4BBU;
    x = (x ^ x >> 11 ^ second_key) * 0xAC4C1B51U;
    x = (x ^ x >> 15) * 0x31848BABU;
    return x ^ x >> 14;
}

/* Those bits as a number in (0, 1). Small ones win, and f32 is finest there. */
ANYWHERE float noise_unit(uint32_t bits) {
    float unit = ((float)bits + 0.5f) * 2.32830644e-10f;
    return unit < 0.99999994f ? unit : 0.99999994f;
}

/* A place in the ranking, just above the token that would have this logit and id. */
struct cut {
    float logit;
    int32_t id;
};

/* Without branches, which would go either way at random. */
ANYWHERE bool is_above(float logit, int id, struct cut cut) {
    return (logit > cut.logit) | ((logit == cut.logit) & (id < cut.id));
}

/* Keeps every allowed token that lies within min_gap of the best. */
ANYWHERE struct cut cut_by_gap(float best, float min_gap) {
    struct cut cut = {best + min_gap, INT32_MAX};
    if (cut.logit < -LARGEST_LOGIT) cut.logit = -LARGEST_LOGIT;
    return cut;
}

ANYWHERE struct cut higher_cut(struct cut a, struct cut b) { return is_above(a.logit, a.id, b) ? a : b; }

/* A rank is an integer that orders tokens as the ranking does, higher being better. It is never 0. */
enum { RANK_ID_BITS = 24, RANK_LAST_ID = (1 << RANK_ID_BITS) - 1, RANK_BITS = 32 + RANK_ID_BITS };

ANYWHERE uint64_t rank_of_bits(uint32_t logit_bits, int id) {
    uint32_t order = logit_bits >> 31 ? 0U - logit_bits : logit_bits + 0x80000000U; /* -0 equals +0 */
    return (uint64_t)order << RANK_ID_BITS | (uint32_t)(RANK_LAST_ID - id);
}
ANYWHERE uint32_t ranked_bits(uint64_t rank) {
    uint32_t order = (uint32_t)(rank >> RANK_ID_BITS);
    return order >> 31 ? order - 0x80000000U : 0U - order;
}
ANYWHERE int ranked_id(uint64_t rank) { return RANK_LAST_ID - (int)(rank & RANK_LAST_ID); }

/* ---- The GPU's kernels ---- */

enum {
    GROUP_IDS = 512,    /* consecutive ids, which one wave holds */
    SCAN_WAVES = 4,     /* of a block of scan_logits */
    MAX_ROW_WAVES = 32, /* of a block that finishes a row; it has a thread for each group */
    MAX_GPU_VOCAB = MAX_ROW_WAVES * WAVE * GROUP_IDS,
    RADIX_BITS = 8,
    RADIX_BINS = 1 << RADIX_BITS
};

/* What scan_logits keeps of a group. */
struct group_summary {
    float max, sum; /* as in a logit_summary */
    /* Only for a draw, and of the adjusted logits of allowed tokens. */
    float best;     /* -infinity if none is allowed */
    float weight;   /* of them all, relative to `best`; only with a top_p and no top_k */
    float score;    /* the largest; only without a top_k */
    int32_t winner; /* the token that has it */
};

struct row_shared {
    uint64_t partials[MAX_ROW_WAVES], ranks[SUMMARY_MAX_TOP];
    int32_t bins[RADIX_BINS];
    int32_t n_ranks;
    float drawn_logit;
};

struct sample_args {
    struct sample_batch batch;
    struct group_summary *groups; /* [n_rows][n_groups] */
    int32_t n_groups, n_row_waves;
};

#endif
