#include "engine/sample/sampler.h"

#include <math.h>
#include <string.h>

#include "base/half.h"
#include "base/numerics.h"
#include "base/random.h"

struct sampler sampler_make(float temperature, float top_p, int top_k, uint64_t seed, uint32_t choice,
                            int n_ids) {
    if (temperature == 0) return (struct sampler){.temperature = 1, .top_p = 1, .top_k = 1};
    return (struct sampler){.temperature = temperature,
                            .top_p = top_p == 0 ? 1 : top_p,
                            .top_k = top_k < n_ids ? top_k : 0,
                            .key = random_bits(seed, choice)};
}

/* ---- Ranking ---- */

static void sift_down(struct candidate *heap, int size, int at) {
    struct candidate moving = heap[at];
    for (int child; (child = 2 * at + 1) < size; at = child) {
        if (child + 1 < size && candidate_outranks(&heap[child + 1], &heap[child])) child++;
        if (!candidate_outranks(&heap[child], &moving)) break;
        heap[at] = heap[child];
    }
    heap[at] = moving;
}

static void make_heap(struct candidate *heap, int size) {
    for (int at = size / 2 - 1; at >= 0; at--) sift_down(heap, size, at);
}

/* Moves the best of a heap to its last place, which then is no longer part of it. */
static void pop(struct candidate *heap, int size) {
    struct candidate best = heap[0];
    heap[0] = heap[size - 1];
    sift_down(heap, size - 1, 0);
    heap[size - 1] = best;
}

/* Returns the best `count` candidates, which end up last in the array, the best of all at its end. */
static struct candidate *select_best(struct candidate *candidates, int n_candidates, int count) {
    make_heap(candidates, n_candidates);
    for (int size = n_candidates; size > n_candidates - count; size--) pop(candidates, size);
    return candidates + n_candidates - count;
}

/* ---- With a top_k ---- */

int32_t sampler_draw_best(const struct sampler *sampler, size_t position, struct candidate *candidates,
                          int n_candidates) {
    int end = MIN(sampler->top_k, n_candidates), first = 0;
    struct candidate *kept = select_best(candidates, n_candidates, end);
    double sum = 0;
    for (int at = end - 1; at >= 0; at--)
        sum += kept[at].weight =
            fixed_exp(((double)kept[at].logit - kept[end - 1].logit) / sampler->temperature);
    if (sampler->top_p < 1) {
        double wanted = sum * sampler->top_p;
        for (first = end, sum = 0; first > 0 && sum < wanted;) sum += kept[--first].weight;
    }
    while (kept[first].weight < sampler->min_p) sum -= kept[first++].weight;
    /* The running sum repeats the additions above, so it ends at `sum`, beyond the threshold. */
    double threshold = random_unit(sampler->key, position) * sum, running = 0;
    for (int at = end - 1; at > first; at--) {
        running += kept[at].weight;
        if (running > threshold) return kept[at].id;
    }
    return kept[first].id;
}

/* Lists a set that holds the best top_k. Whenever it has doubled it is cut back, and the bar rises. */
static int list_best(const float *logits, int n_ids, int top_k, struct candidate *candidates) {
    float bar = -INFINITY;
    int count = 0;
    for (int id = 0; id < n_ids; id++) {
        if (logits[id] <= bar) continue;
        candidates[count++] = (struct candidate){id, logits[id], 0};
        if (count < 2 * top_k) continue;
        memcpy(candidates, select_best(candidates, count, top_k), (size_t)top_k * sizeof *candidates);
        count = top_k;
        bar = candidates[0].logit;
    }
    return count;
}

/* ---- Without one: a few passes over the row, in f32, and no sort. Loops of a fixed length become vector
 * code, which gives the same bits since no sum is reordered. ---- */

enum {
    LANES = 8,
    MIN_EXPONENT =
        -64, /* lighter tokens weigh nothing: all of them together are below any draw's resolution */
    BUCKET_SHIFT = 18, /* 32 buckets for each power of two */
    N_BUCKETS = (-MIN_EXPONENT << (23 - BUCKET_SHIFT)) + 2
};

/* 2^x for x <= 0, within 3e-7 of its value; 0 from about MIN_EXPONENT down. */
static inline float power_of_two(float x) {
    const float rounder = 0x1.8p23f;
    float shifted = x + rounder, r = x - (shifted - rounder);
    float p = 1.5403530e-4f * r + 1.3333558e-3f;
    p = ((((p * r + 9.6181291e-3f) * r + 5.5504109e-2f) * r + 0.24022651f) * r + 0.69314718f) * r + 1;
    uint32_t keep = -(uint32_t)((f32_to_bits(x) & 0x7FFFFFFF) < f32_to_bits(-MIN_EXPONENT));
    return f32_from_bits((f32_to_bits(p) + (f32_to_bits(shifted) << 23)) & keep);
}

static void weigh_row(const float *logits, int n_ids, float temperature, float *weights) {
    int n_padded = ROUND_UP(n_ids, SAMPLER_BLOCK);
    memcpy(weights, logits, (size_t)n_ids * sizeof *weights);
    for (int id = n_ids; id < n_padded; id++) weights[id] = -INFINITY;
    float maxima[LANES], best = logits[0];
    for (int lane = 0; lane < LANES; lane++) maxima[lane] = best;
    for (const float *run = weights; run < weights + n_padded; run += LANES)
        for (int lane = 0; lane < LANES; lane++) maxima[lane] = MAX(run[lane], maxima[lane]);
    for (int lane = 0; lane < LANES; lane++) best = MAX(maxima[lane], best);
    for (float *block = weights; block < weights + n_padded; block += SAMPLER_BLOCK)
        for (int i = 0; i < SAMPLER_BLOCK; i++)
            block[i] = power_of_two((block[i] - best) / temperature * 1.44269504f);
}

static double sum_block(const float *block) {
    double sums[LANES] = {0}, sum = 0;
    for (const float *run = block; run < block + SAMPLER_BLOCK; run += LANES)
        for (int lane = 0; lane < LANES; lane++) sums[lane] += run[lane];
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sum;
}

/* Heavier tokens have earlier buckets. A weight is at most 1. */
static int bucket_of(float weight) {
    return (int)MIN((f32_to_bits(1) - f32_to_bits(weight)) >> BUCKET_SHIFT, N_BUCKETS - 1U);
}

/* Zeroes the weights that top_p leaves out. Only the bucket in which the cut falls is ranked. */
static void cut_row(const float *logits, int n_ids, float top_p, const struct sampler_scratch *scratch) {
    float *weights = scratch->weights;
    double masses[N_BUCKETS] = {0}, wanted = 0;
    for (int id = 0; id < n_ids; id++) masses[bucket_of(weights[id])] += weights[id];
    for (int bucket = 0; bucket < N_BUCKETS; bucket++) wanted += masses[bucket];
    wanted *= top_p;
    int last = 0, count = 0;
    for (; last < N_BUCKETS - 1 && masses[last] < wanted; last++) wanted -= masses[last];
    for (int id = 0; id < n_ids; id++) {
        int bucket = bucket_of(weights[id]);
        if (bucket == last) scratch->candidates[count++] = (struct candidate){id, logits[id], weights[id]};
        weights[id] = f32_from_bits(f32_to_bits(weights[id]) & -(uint32_t)(bucket < last));
    }
    make_heap(scratch->candidates, count);
    for (; count > 0 && wanted > 0; count--) {
        weights[scratch->candidates[0].id] = (float)scratch->candidates[0].weight;
        wanted -= scratch->candidates[0].weight;
        pop(scratch->candidates, count);
    }
}

/* Goes by id: first to the block in which the draw falls, then to the token. */
static int32_t draw_weighted(const float *weights, int n_ids, double unit) {
    double sum = 0, running = 0;
    for (int first = 0; first < n_ids; first += SAMPLER_BLOCK) sum += sum_block(weights + first);
    double threshold = unit * sum;
    int first = 0, chosen = 0;
    for (; first + SAMPLER_BLOCK < n_ids; first += SAMPLER_BLOCK) {
        double next = running + sum_block(weights + first);
        if (next > threshold) break;
        running = next;
    }
    for (int id = first; id < first + SAMPLER_BLOCK && running <= threshold; id++) {
        running += weights[id];
        if (weights[id] > 0) chosen = id;
    }
    return chosen;
}

int32_t sampler_draw_row(const struct sampler *sampler, size_t position, const float *logits, int n_ids,
                         const struct sampler_scratch *scratch) {
    if (sampler->top_k)
        return sampler_draw_best(sampler, position, scratch->candidates,
                                 list_best(logits, n_ids, sampler->top_k, scratch->candidates));
    weigh_row(logits, n_ids, sampler->temperature, scratch->weights);
    if (sampler->top_p < 1) cut_row(logits, n_ids, sampler->top_p, scratch);
    for (int id = 0; id < n_ids && sampler->min_p > 0; id++)
        if (scratch->weights[id] < sampler->min_p) scratch->weights[id] = 0;
    return draw_weighted(scratch->weights, n_ids, random_unit(sampler->key, position));
}
