/* Reduces a row of logits to its log-sum-exp and its best tokens, a block for each row.
 * Thread t owns the groups of four logits numbered t, t + 1024, ... */
#include "args/rowwise.h"
#include "portable/values.h"

enum { SUMMARY_WAVES = SUMMARY_THREADS / WAVE, SUMMARY_STEP = 4 * SUMMARY_THREADS };

/* Larger for a larger logit, then for a lower id; never 0. Adding zero makes -0 equal to +0. */
DEVICE uint64_t rank_of(float logit, int id) {
    uint32_t bits = float_to_bits(logit + 0.0f);
    return (uint64_t)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~(uint32_t)id;
}

DEVICE int ranked_id(uint64_t rank) { return (int)~(uint32_t)rank; }

DEVICE uint64_t wave_best(uint64_t rank) {
    UNROLL for (int step = WAVE / 2; step > 0; step /= 2) {
        int lane = lane_index() ^ step;
        uint64_t other = (uint64_t)lane_read((uint32_t)(rank >> 32), lane) << 32;
        other |= lane_read((uint32_t)rank, lane);
        if (other > rank) rank = other;
    }
    return rank;
}

DEVICE uint64_t block_best(uint64_t rank) {
    uint64_t *partials = (uint64_t *)shared_memory();
    rank = wave_best(rank);
    if (lane_index() == 0) partials[wave_index()] = rank;
    block_sync();
    rank = partials[lane_index()];
    block_sync();
    return wave_best(rank);
}

/* The best rank below `limit` among the logits that `owner` owns, searched by the whole block. */
DEVICE uint64_t next_best(const float *logits, int n_vocab, int owner, uint64_t limit) {
    uint64_t best = 0;
    int first = thread_index() / 4 * SUMMARY_STEP + 4 * owner + thread_index() % 4;
    for (int i = first; i < n_vocab; i += SUMMARY_THREADS / 4 * SUMMARY_STEP) {
        uint64_t rank = rank_of(logits[i], i);
        if (rank < limit && rank > best) best = rank;
    }
    return block_best(best);
}

/* Order: each thread adds exp(logit - max) over its logits ascending; then block_sum. */
KERNEL(summarize, SUMMARY_THREADS, 1, summarize_args) {
    const float *logits = a->logits + (size_t)block_x() * a->stride;
    struct logit_summary *summary = &a->summaries[block_x()];
    uint64_t own = 0;
    for (int i = 4 * thread_index(); i < a->n_vocab; i += SUMMARY_STEP) {
        struct floats4 four = *(const struct floats4 *)(logits + i);
        UNROLL for (int e = 0; e < 4; e++) {
            uint64_t rank = rank_of(four.v[e], i + e);
            if (i + e < a->n_vocab && rank > own) own = rank;
        }
    }
    uint64_t best = block_best(own);
    float max = logits[ranked_id(best)], sum = 0;
    for (int i = 4 * thread_index(); i < a->n_vocab; i += SUMMARY_STEP) {
        struct floats4 four = *(const struct floats4 *)(logits + i);
        UNROLL for (int e = 0; e < 4; e++) {
            /* The product with zero turns an infinity of either sign into NaN. */
            if (i + e < a->n_vocab) sum += fmaf(four.v[e], 0, fast_exp2((four.v[e] - max) * LOG2_E));
        }
    }
    sum = block_sum(sum, (float *)((uint64_t *)shared_memory() + SUMMARY_WAVES), SUMMARY_WAVES);
    if (thread_index() == 0) {
        int target = a->targets[block_x()];
        summary->max = max;
        summary->sum = sum;
        summary->target_logit = target < 0 ? 0 : logits[target];
    }
    for (int place = 0; place < a->n_top; place++) {
        int id = ranked_id(best), owner = id / 4 % SUMMARY_THREADS;
        if (thread_index() == 0) {
            summary->top_ids[place] = id;
            summary->top_logits[place] = logits[id];
        }
        if (place + 1 == a->n_top) break;
        uint64_t next = next_best(logits, a->n_vocab, owner, best);
        if (thread_index() == owner) own = next;
        best = block_best(own);
    }
}
