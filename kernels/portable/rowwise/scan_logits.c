/* The first kernel of sampling (see args/sample.h), which reads every logit once. */
#include "portable/rowwise/logit_groups.h"

/* The index of the first adjustment from this id on. Each round probes WAVE places. */
DEVICE int find_adjustment(const struct adjustment *adjustments, int n_adjustments, int id) {
    int low = 0, count = n_adjustments;
    while (count > 0) {
        int step = (count + WAVE - 1) / WAVE, end = low + count;
        int probe = low + (lane_index() + 1) * step - 1;
        low += step * count_bits(wave_ballot(probe < end && adjustments[probe].id < id));
        count = min_int(step - 1, end - low);
    }
    return low;
}

/* Adjusts the group's logits in memory, and returns whether there were any to adjust. */
DEVICE bool adjust_group(float *logits, struct adjustment *adjustments, int n_adjustments, int group) {
    bool has_adjusted = false;
    int first = find_adjustment(adjustments, n_adjustments, group * GROUP_IDS);
    wave_sync();
    for (int i = first + lane_index(); i < n_adjustments; i += WAVE) {
        int id = adjustments[i].id;
        if (id >= (group + 1) * GROUP_IDS) break;
        float original = logits[id];
        logits[id] = adjusted(original, &adjustments[i]);
        adjustments[i].original = original;
        has_adjusted = true;
    }
    wave_sync();
    return wave_any(has_adjusted);
}

DEVICE void find_winner(const struct lane_logits *x, struct noise noise, int group,
                        struct group_summary *summary) {
    struct lane_logits scores = *x;
    if (noise.temperature != 0) {
        UNROLL for (int e = 0; e < LANE_IDS; e++) { scores.v[e] = score_of(noise, x->v[e], id_at(group, e)); }
    }
    summary->score = noise.temperature != 0 ? group_max(&scores) : summary->best;
    int winner = INT32_MAX;
    UNROLL for (int e = LANE_IDS - 1; e >= 0; e--) {
        if (scores.v[e] == summary->score) winner = id_at(group, e);
    }
    UNROLL for (int step = WAVE / 2; step > 0; step /= 2) {
        winner = min_int(winner, (int)lane_read((uint32_t)winner, lane_index() ^ step));
    }
    summary->winner = winner;
}

DEVICE float group_weight(const struct lane_logits *x, float best, float temperature) {
    float steepness = LOG2_E / temperature, weight = 0;
    UNROLL for (int e = 0; e < LANE_IDS; e++) {
        weight += weight_of(x->v[e], fmaxf(best, -LARGEST_LOGIT), steepness);
    }
    return lanes_sum(weight, WAVE);
}

/* scan_logits: reduces each group of each row to a group_summary.
 * Grid:   x = SCAN_WAVES groups, a wave each; y = row.
 * Writes: the summaries; the logits of the row's targets; the adjusted logits, in place, which draw_tokens
 * puts back. Order:  a lane adds its LANE_IDS terms in rising order of id; then lanes_sum. */
KERNEL(scan_logits, SCAN_WAVES *WAVE, 8, sample_args) {
    const struct sample_batch *batch = &a->batch;
    int group = block_x() * SCAN_WAVES + wave_index();
    if (group >= a->n_groups) return;
    float *logits = batch->logits + (size_t)block_y() * batch->stride;
    const struct sample_row *row = &batch->lists[block_y()];
    struct lane_logits x = load_group(logits, group, batch->n_vocab, -LARGEST_LOGIT);
    /* These loads travel with those of the logits. */
    int target = row->targets[lane_index() % SUMMARY_MAX_TARGETS], n_targets = row->n_targets;
    int draws = row->draws, n_adjustments = row->n_adjustments, top_k = row->top_k;
    float top_p = row->top_p;
    const uint32_t *mask = mask_of(batch, row);
    struct noise noise = noise_of(row);

    struct group_summary summary = {group_max(&x), 0, 0, 0, 0, 0};
    UNROLL for (int e = 0; e < LANE_IDS; e++) {
        /* The product with zero turns an infinity of either sign into NaN. */
        summary.sum += fmaf(x.v[e], 0, weight_of(x.v[e], summary.max, LOG2_E));
    }
    summary.sum = lanes_sum(summary.sum, WAVE);
    if (lane_index() < n_targets && target / GROUP_IDS == group)
        batch->summaries[block_y()].target_logits[lane_index()] = logits[target];

    if (draws) {
        bool is_adjusted =
            n_adjustments && adjust_group(logits, adjustments_of(batch, row), n_adjustments, group);
        bool differs = is_adjusted || (group + 1) * GROUP_IDS > batch->n_ids;
        if (differs) x = load_group(logits, group, batch->n_ids, -INFINITY);
        if (mask) apply_mask(&x, mask, group, batch->n_ids);
        summary.best = differs || mask ? group_max(&x) : summary.max;
        if (!top_k) find_winner(&x, noise, group, &summary);
        if (!top_k && top_p < 1) summary.weight = group_weight(&x, summary.best, noise.temperature);
    }
    if (lane_index() == 0) a->groups[(size_t)block_y() * a->n_groups + group] = summary;
}
