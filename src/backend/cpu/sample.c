/* Sampling (see args/sample.h), a task for each row. The best logit of each group of ids lets the passes
 * after the first skip most of a peaked row. */
#include <math.h>
#include <string.h>

#include "backend/cpu/context.h"
#include "base/half.h"
#include "base/numerics.h"

static const float LEAST_EXPONENT = -200; /* of a weight, which is then far below any top_p */

/* An insertion sort. Ids ascend and only a greater logit passes another, so ties go to the lower id. */
static void find_top(const float *logits, int n_vocab, int n_top, struct logit_summary *summary) {
    for (int id = 0; id < n_vocab; id++) {
        if (id >= n_top && !(logits[id] > summary->top_logits[n_top - 1])) continue;
        int rank = MIN(id, n_top - 1);
        for (; rank > 0 && logits[id] > summary->top_logits[rank - 1]; rank--) {
            summary->top_ids[rank] = summary->top_ids[rank - 1];
            summary->top_logits[rank] = summary->top_logits[rank - 1];
        }
        summary->top_ids[rank] = id;
        summary->top_logits[rank] = logits[id];
    }
}

void summarize_logits(const struct cpu *cpu, const float *logits, int n_logits, int n_top,
                      struct logit_summary *summary) {
    cpu->kernels->floats->log_sum(logits, n_logits, summary);
    if (n_top > 0) find_top(logits, n_logits, n_top, summary);
}

/* ---- A draw ---- */

struct draw {
    const struct cpu *cpu;
    const struct sample_row *row;
    const float *logits; /* adjusted */
    const uint32_t *mask;
    int n_ids, n_groups;
    float best, *group_bests; /* of the allowed tokens */
};

static float allowed_logit(const struct draw *draw, int id) {
    return !draw->mask || draw->mask[id / 32] >> id % 32 & 1 ? draw->logits[id] : -INFINITY;
}

static int group_end(const struct draw *draw, int group) { return MIN((group + 1) * GROUP_IDS, draw->n_ids); }

/* With -infinity for the tokens that are not allowed. Loops over the whole of it become vector code. */
static void read_group(const struct draw *draw, int group, float logits[GROUP_IDS]) {
    int first = group * GROUP_IDS, count = group_end(draw, group) - first;
    memcpy(logits, draw->logits + first, (size_t)count * sizeof *logits);
    for (int i = 0; draw->mask && i < count; i++) logits[i] = allowed_logit(draw, first + i);
    for (int i = count; i < GROUP_IDS; i++) logits[i] = -INFINITY;
}

static float group_best(const struct draw *draw, int group) {
    float logits[GROUP_IDS], bests[LANES], best = -INFINITY;
    read_group(draw, group, logits);
    memcpy(bests, logits, sizeof bests);
    for (int i = LANES; i < GROUP_IDS; i += LANES)
        for (int lane = 0; lane < LANES; lane++) bests[lane] = MAX(logits[i + lane], bests[lane]);
    for (int lane = 0; lane < LANES; lane++) best = MAX(bests[lane], best);
    return best;
}

static void find_bests(struct draw *draw) {
    draw->best = -INFINITY;
    for (int group = 0; group < draw->n_groups; group++) {
        float best = group_best(draw, group);
        draw->group_bests[group] = best;
        draw->best = MAX(best, draw->best);
    }
}

static uint64_t rank_of(float logit, int id) { return rank_of_bits(f32_to_bits(logit), id); }

/* Counts the ranks that start with the same bits as `prefix`, by their digit at `shift`. They are those of
 * tokens, or one for each group that no token of the group's best logit lies below. */
static void tally(const struct draw *draw, bool of_groups, uint64_t prefix, int shift, float least,
                  int *bins) {
    for (int group = 0; group < draw->n_groups; group++) {
        if (draw->group_bests[group] < least) continue;
        int end = group_end(draw, group);
        for (int id = of_groups ? end - 1 : group * GROUP_IDS; id < end; id++) {
            float logit = of_groups ? draw->group_bests[group] : allowed_logit(draw, id);
            uint64_t digit = (rank_of(logit, id) - prefix) >> shift;
            if (logit >= least && digit < RADIX_BINS) bins[digit]++;
        }
    }
}

/* A radix search for a rank that the best k reach and no other, among logits from `least` on. 0 if there are
 * fewer. */
static uint64_t find_kth(const struct draw *draw, bool of_groups, float least, int k) {
    uint64_t prefix = 0;
    for (int shift = RANK_BITS - RADIX_BITS; shift >= 0; shift -= RADIX_BITS) {
        int bins[RADIX_BINS] = {0}, digit = RADIX_BINS - 1;
        tally(draw, of_groups, prefix, shift, least, bins);
        for (; digit >= 0 && bins[digit] < k; digit--) k -= bins[digit];
        if (digit < 0) return 0;
        prefix += (uint64_t)digit << shift;
        if (bins[digit] == k) break;
    }
    return prefix;
}

/* The cut that keeps the ranks from this one on, and nothing that lies below `least`. */
static struct cut cut_at(uint64_t rank, struct cut least) {
    if (rank <= rank_of(least.logit, RANK_LAST_ID)) return least;
    return higher_cut((struct cut){f32_from_bits(ranked_bits(rank)), ranked_id(rank) + 1}, least);
}

static struct cut cut_top_k(const struct draw *draw, int k) {
    struct cut bound = {-LARGEST_LOGIT, INT32_MAX};
    bound.logit = cut_at(find_kth(draw, true, bound.logit, k), bound).logit;
    return cut_at(find_kth(draw, false, bound.logit, k), bound);
}

/* Order: log_sum over each group; the groups are added ascending in f64. */
static double weight_above(const struct draw *draw, struct cut cut) {
    double weight = 0;
    float best = draw->best, steepness = 1 / draw->row->temperature;
    for (int group = 0; group < draw->n_groups; group++) {
        if (draw->group_bests[group] < cut.logit) continue;
        float values[GROUP_IDS];
        read_group(draw, group, values);
        for (int i = 0; i < GROUP_IDS; i++) {
            float exponent = (values[i] - best) * steepness;
            bool counts = is_above(values[i], group * GROUP_IDS + i, cut) & (exponent > LEAST_EXPONENT);
            values[i] = counts ? exponent : LEAST_EXPONENT;
        }
        struct logit_summary part;
        draw->cpu->kernels->floats->log_sum(values, GROUP_IDS, &part);
        weight += part.sum * fixed_exp(part.max);
    }
    return weight;
}

/* The token with the largest score above a cut. A token's noise is at most -ln(unit), so for a group to beat
 * the leader a token's random bits must be small, and few tokens need their logarithms. */
static int winner_above(const struct draw *draw, struct cut cut) {
    const struct sample_row *row = draw->row;
    double temperature = row->temperature, leading_score = -INFINITY;
    int leader = 0;
    for (int group = 0; group < draw->n_groups; group++) {
        if (draw->group_bests[group] < cut.logit) continue;
        /* Twice the bound, which covers every rounding. */
        double most_bits = temperature
                               ? 0x1p33 * fixed_exp((draw->group_bests[group] - leading_score) / temperature)
                               : 0x1p32;
        uint32_t limit = (uint32_t)MIN(most_bits, UINT32_MAX);
        for (int id = group * GROUP_IDS, end = group_end(draw, group); id < end; id++) {
            uint32_t bits = noise_bits(row->key[0], row->key[1], id);
            if (bits > limit) continue;
            float logit = allowed_logit(draw, id);
            double most_noise = 0.7 * (__builtin_clz(bits | 1) + 2); /* 0.7 > ln 2 */
            if (logit + temperature * most_noise <= leading_score || !is_above(logit, id, cut)) continue;
            double score = logit - temperature * fixed_log(-fixed_log(1.0 - noise_unit(bits)));
            if (score <= leading_score) continue;
            leading_score = score;
            leader = id;
        }
    }
    return leader;
}

static int choose_token(struct draw *draw) {
    const struct sample_row *row = draw->row;
    find_bests(draw);
    if (draw->best < -LARGEST_LOGIT) return 0;
    struct cut cut = cut_by_gap(draw->best, row->temperature == 0 ? 0 : row->min_gap);
    struct cut first_k = row->top_k ? cut_top_k(draw, row->top_k) : cut_by_gap(draw->best, -INFINITY);
    cut = higher_cut(cut, first_k);
    if (row->top_p == 1) return winner_above(draw, cut);
    double kept = row->top_p * weight_above(draw, first_k);
    do {
        cut.id = winner_above(draw, cut);
        cut.logit = draw->logits[cut.id];
    } while (weight_above(draw, cut) >= kept);
    return cut.id;
}

static int draw_token(const struct cpu *cpu, const struct sample_batch *batch, const struct sample_row *row,
                      float *logits, int thread) {
    struct adjustment *adjustments = adjustments_of(batch, row);
    for (int i = 0; i < row->n_adjustments; i++) {
        adjustments[i].original = logits[adjustments[i].id];
        logits[adjustments[i].id] = adjusted(adjustments[i].original, &adjustments[i]);
    }
    struct draw draw = {.cpu = cpu,
                        .row = row,
                        .logits = logits,
                        .mask = mask_of(batch, row),
                        .n_ids = batch->n_ids,
                        .n_groups = CEIL_DIV(batch->n_ids, GROUP_IDS),
                        .group_bests = thread_scratch(cpu, thread)};
    int id = choose_token(&draw);
    for (int i = 0; i < row->n_adjustments; i++) logits[adjustments[i].id] = adjustments[i].original;
    return id;
}

/* ---- The operation ---- */

struct sample {
    const struct cpu *cpu;
    const struct sample_batch *batch;
};

static void sample_row(void *context, int index, int thread) {
    const struct sample *job = context;
    const struct sample_batch *batch = job->batch;
    const struct sample_row *row = &batch->lists[index];
    float *logits = batch->logits + (size_t)index * (size_t)batch->stride;
    struct logit_summary *summary = &batch->summaries[index];
    summarize_logits(job->cpu, logits, batch->n_vocab, row->n_top, summary);
    for (int i = 0; i < row->n_targets; i++) summary->target_logits[i] = logits[row->targets[i]];
    bool draws = row->draws && isfinite(summary->sum);
    summary->drawn_id = draws ? draw_token(job->cpu, batch, row, logits, thread) : 0;
    summary->drawn_logit = logits[summary->drawn_id];
    batch->drawn[index] = summary->drawn_id;
}

struct scratch_size cpu_sample_scratch(const struct workload *workload) {
    return (struct scratch_size){.per_thread =
                                     (size_t)CEIL_DIV(workload->n_vocab, GROUP_IDS) * sizeof(float)};
}

void cpu_sample(struct backend *backend, const struct sample_batch *batch, bool has_top) {
    (void)has_top;
    pool_run(backend->pool, sample_row, &(struct sample){cpu_of(backend), batch}, batch->n_rows);
}
