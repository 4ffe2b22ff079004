/* A block's view of a row of logits that scan_logits has summarized. Lane l of wave w keeps the summary of
 * group l * n_waves + w, and a wave reads again only those of its groups that can matter. Every thread calls
 * each function here, and gets the same result. */
#ifndef IDEM_KERNELS_PORTABLE_ROWWISE_LOGIT_ROW_H
#define IDEM_KERNELS_PORTABLE_ROWWISE_LOGIT_ROW_H

#include "portable/counting.h"
#include "portable/rowwise/logit_groups.h"

struct row_view {
    const float *logits;
    const uint32_t *mask; /* may be NULL */
    int n_ids, n_waves;
    struct group_summary own; /* this thread's */
};

DEVICE struct row_shared *row_shared(void) { return (struct row_shared *)shared_memory(); }

DEVICE int group_of_lane(const struct row_view *view, int lane) {
    return lane * view->n_waves + wave_index();
}

DEVICE struct row_view view_row(const struct sample_args *a, const uint32_t *mask, int n_ids) {
    struct row_view view = {a->batch.logits + (size_t)block_x() * a->batch.stride,
                            mask,
                            n_ids,
                            a->n_row_waves,
                            {-LARGEST_LOGIT, 0, -INFINITY, 0, -INFINITY, 0}};
    int group = group_of_lane(&view, lane_index());
    if (group < a->n_groups) view.own = a->groups[(size_t)block_x() * a->n_groups + group];
    return view;
}

/* `lanes` has a bit for each group that the wave is yet to read. Takes out the lowest, and returns its group.
 */
DEVICE int take_group(const struct row_view *view, uint32_t *lanes) {
    int lane = count_bits(~*lanes & (*lanes - 1));
    *lanes &= *lanes - 1;
    return group_of_lane(view, lane);
}

DEVICE struct lane_logits read_group(const struct row_view *view, int group) {
    struct lane_logits x = load_group(view->logits, group, view->n_ids, -INFINITY);
    if (view->mask) apply_mask(&x, view->mask, group, view->n_ids);
    return x;
}

/* ---- Reductions over the block ---- */

/* Each wave gives a value, and lane w of every wave gets that of wave w, or `filler`. */
DEVICE uint64_t share_waves(const struct row_view *view, uint64_t value, uint64_t filler) {
    uint64_t *partials = row_shared()->partials;
    if (lane_index() == 0) partials[wave_index()] = value;
    block_sync();
    value = lane_index() < view->n_waves ? partials[lane_index()] : filler;
    block_sync();
    return value;
}

DEVICE float share_floats(const struct row_view *view, float value, float filler) {
    return bits_to_float((uint32_t)share_waves(view, float_to_bits(value), float_to_bits(filler)));
}

DEVICE float block_total(const struct row_view *view, float value) {
    return lanes_sum(share_floats(view, lanes_sum(value, WAVE), 0), WAVE);
}

DEVICE float block_max(const struct row_view *view, float value) {
    return lanes_max(share_floats(view, lanes_max(value), -INFINITY));
}

DEVICE uint64_t block_best(const struct row_view *view, uint64_t rank) {
    return lanes_best(share_waves(view, lanes_best(rank), 0));
}

/* ---- The best k tokens ---- */

/* A radix search for the least of the best ranks. It lies among the `span` ranks from `low` on, and n_wanted
 * of the best do. */
struct search {
    uint64_t low, span;
    int shift; /* a bin has 2^shift ranks */
    int n_wanted;
};

DEVICE struct search begin_search(uint64_t low, uint64_t high, int n_wanted) {
    struct search search = {low, high - low + 1, RANK_BITS - RADIX_BITS, n_wanted};
    while (search.shift > 0 && (high - low) >> (search.shift + RADIX_BITS - 2) == 0) search.shift -= 2;
    return search;
}

DEVICE void clear_bins(const struct row_view *view) {
    for (int bin = thread_index(); bin < RADIX_BINS; bin += view->n_waves * WAVE) row_shared()->bins[bin] = 0;
    block_sync();
}

DEVICE void tally(const struct search *search, uint64_t rank) {
    if (rank - search->low < search->span)
        count_up(&row_shared()->bins[(rank - search->low) >> search->shift]);
}

/* After the ranks have been tallied: narrows the search to one bin. Returns whether it is over: the wanted
 * ranks are then all those from `low` on. Each wave walks all the bins, from the top. */
DEVICE bool narrow_search(struct search *search) {
    enum { LANE_BINS = RADIX_BINS / WAVE };
    int counts[LANE_BINS], n_own = 0, top_bin = RADIX_BINS - 1 - lane_index() * LANE_BINS;
    block_sync();
    UNROLL for (int i = 0; i < LANE_BINS; i++) {
        counts[i] = row_shared()->bins[top_bin - i];
        n_own += counts[i];
    }
    block_sync();
    int n_above = lanes_up_to(n_own) - n_own, n_passed = 0, n_in_bin = 0;
    int lane = count_bits(wave_ballot(n_above + n_own < search->n_wanted));
    if (lane == WAVE) return true; /* there are fewer than are wanted */
    UNROLL for (int i = 0; i < LANE_BINS; i++) {
        if (n_passed < i) continue;
        n_in_bin = counts[i];
        if (n_above + n_in_bin >= search->n_wanted) continue;
        n_above += n_in_bin;
        n_passed++;
    }
    search->low += (uint64_t)lane_read((uint32_t)(top_bin - n_passed), lane) << search->shift;
    search->span = (uint64_t)1 << search->shift;
    search->shift -= min_int(search->shift, RADIX_BITS);
    search->n_wanted -= (int)lane_read((uint32_t)n_above, lane);
    return search->n_wanted == (int)lane_read((uint32_t)n_in_bin, lane);
}

/* The cut that keeps the best k allowed tokens, or all if there are no more. The k-th best of the groups' own
 * best bounds it from below, so that for a small k only about k groups are read. */
DEVICE struct cut cut_top_k(const struct row_view *view, float best, int k) {
    uint64_t high = rank_of(best, 0);
    uint64_t own = rank_of(view->own.best, (group_of_lane(view, lane_index()) + 1) * GROUP_IDS - 1);
    struct search search = begin_search(rank_of(-LARGEST_LOGIT, RANK_LAST_ID), high, k);
    do {
        clear_bins(view);
        tally(&search, own);
    } while (!narrow_search(&search));

    search = begin_search(search.low, high, k);
    do {
        clear_bins(view);
        float least = bits_to_float(ranked_bits(search.low));
        for (uint32_t lanes = wave_ballot(view->own.best >= least); lanes;) {
            int group = take_group(view, &lanes);
            struct lane_logits x = read_group(view, group);
            UNROLL for (int e = 0; e < LANE_IDS; e++) {
                if (x.v[e] >= least) tally(&search, rank_of(x.v[e], id_at(group, e)));
            }
        }
    } while (!narrow_search(&search));
    struct cut cut = {bits_to_float(ranked_bits(search.low)), ranked_id(search.low) + 1};
    return cut;
}

#endif
