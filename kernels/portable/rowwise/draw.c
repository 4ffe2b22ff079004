/* The kernels that finish sampling (see args/sample.h), a block for each row. */
#include "portable/rowwise/logit_row.h"

/* The weight of the tokens above a cut.
 * Order: a lane adds its terms group by group, in rising order of id; then block_total. */
DEVICE float weight_above(const struct row_view *view, struct cut cut, float best, float steepness) {
    float weight = 0;
    for (uint32_t lanes = wave_ballot(view->own.best >= cut.logit); lanes;) {
        int group = take_group(view, &lanes);
        struct lane_logits x = read_group(view, group);
        UNROLL for (int e = 0; e < LANE_IDS; e++) {
            float term = weight_of(x.v[e], best, steepness);
            if (is_above(x.v[e], id_at(group, e), cut)) weight += term;
        }
    }
    return block_total(view, weight);
}

/* The token with the largest score above a cut. If the groups have winners, a group is read only when its
 * winner is below the cut and beats all the winners that are above it. */
DEVICE int winner_above(const struct row_view *view, struct cut cut, struct noise noise, bool has_winners) {
    bool is_open = view->own.best >= cut.logit;
    uint64_t leader = 0;
    if (has_winners) {
        int id = view->own.winner;
        uint64_t own = rank_of(view->own.score, id);
        leader = block_best(view, is_open && is_above(view->logits[id], id, cut) ? own : 0);
        is_open = is_open && own > leader;
    }
    for (uint32_t lanes = wave_ballot(is_open); lanes;) {
        int group = take_group(view, &lanes);
        struct lane_logits x = read_group(view, group);
        UNROLL for (int e = 0; e < LANE_IDS; e++) {
            int id = id_at(group, e);
            if (!is_above(x.v[e], id, cut)) continue;
            uint64_t rank = rank_of(score_of(noise, x.v[e], id), id);
            if (rank > leader) leader = rank;
        }
    }
    return ranked_id(block_best(view, leader));
}

DEVICE int choose_token(const struct row_view *view, const struct sample_row *row) {
    int top_k = row->top_k;
    float top_p = row->top_p, min_gap = row->min_gap;
    struct noise noise = noise_of(row);
    if (!top_k && top_p == 1 && min_gap < -LARGEST_LOGIT)
        return ranked_id(block_best(view, rank_of(view->own.score, view->own.winner)));

    float best = block_max(view, view->own.best), steepness = LOG2_E / noise.temperature, total = 0;
    if (best < -LARGEST_LOGIT) return 0;
    struct cut cut = cut_by_gap(best, min_gap);
    if (top_k) {
        struct cut first_k = cut_top_k(view, best, top_k);
        if (top_p < 1) total = weight_above(view, first_k, best, steepness);
        cut = higher_cut(cut, first_k);
    } else if (top_p < 1) {
        total = block_total(view, view->own.weight * weight_of(view->own.best, best, steepness));
    }
    /* The cut rises with every try, and nothing lies above the best token. */
    for (;;) {
        cut.id = winner_above(view, cut, noise, !top_k);
        if (top_p == 1) return cut.id;
        cut.logit = view->logits[cut.id];
        if (weight_above(view, cut, best, steepness) < top_p * total) return cut.id;
    }
}

/* Puts back the logits that scan_logits adjusted, and returns that of one token. Only thread 0 gets it. */
DEVICE float restore_logits(const struct sample_args *a, const struct sample_row *row, int id) {
    float *logits = a->batch.logits + (size_t)block_x() * a->batch.stride;
    if (!row->n_adjustments) return logits[id];
    if (thread_index() == 0) row_shared()->drawn_logit = logits[id];
    block_sync();
    const struct adjustment *adjustments = adjustments_of(&a->batch, row);
    for (int i = thread_index(); i < row->n_adjustments; i += a->n_row_waves * WAVE) {
        logits[adjustments[i].id] = adjustments[i].original;
        if (adjustments[i].id == id) row_shared()->drawn_logit = adjustments[i].original;
    }
    block_sync();
    return row_shared()->drawn_logit;
}

/* draw_tokens: a row's log-sum-exp, and its draw.
 * Grid:   x = row; n_row_waves waves.
 * Reads:  the summaries of the row's groups, and the logits of those groups that can matter.
 * Writes: max, sum, drawn_id and drawn_logit of the row's summary; `drawn`; the logits that were adjusted.
 * Order:  each group's sum is scaled to the row's max; then block_total. */
KERNEL(draw_tokens, MAX_ROW_WAVES *WAVE, 1, sample_args) {
    const struct sample_row *row = &a->batch.lists[block_x()];
    struct logit_summary *summary = &a->batch.summaries[block_x()];
    struct row_view view = view_row(a, mask_of(&a->batch, row), a->batch.n_ids);
    float max = block_max(&view, view.own.max);
    float sum = block_total(&view, view.own.sum * weight_of(view.own.max, max, LOG2_E));
    int id = 0;
    float logit = 0;
    if (row->draws) {
        if (sum < INFINITY) id = choose_token(&view, row);
        logit = restore_logits(a, row, id);
    }
    if (thread_index() != 0) return;
    summary->max = max;
    summary->sum = sum;
    summary->drawn_id = id;
    summary->drawn_logit = logit;
    a->batch.drawn[block_x()] = id;
}

/* list_top: a row's n_top best tokens, in order. It follows draw_tokens, with the same grid. */
KERNEL(list_top, MAX_ROW_WAVES *WAVE, 1, sample_args) {
    struct logit_summary *summary = &a->batch.summaries[block_x()];
    struct row_shared *shared = row_shared();
    int n_top = a->batch.lists[block_x()].n_top;
    if (!n_top || !(summary->sum < INFINITY)) return;
    struct row_view view = view_row(a, 0, a->batch.n_vocab);
    if (group_of_lane(&view, lane_index()) < a->n_groups) view.own.best = view.own.max;
    if (thread_index() == 0) shared->n_ranks = 0;
    struct cut cut = cut_top_k(&view, summary->max, n_top);
    for (uint32_t lanes = wave_ballot(view.own.best >= cut.logit); lanes;) {
        int group = take_group(&view, &lanes);
        struct lane_logits x = read_group(&view, group);
        UNROLL for (int e = 0; e < LANE_IDS; e++) {
            int id = id_at(group, e);
            if (is_above(x.v[e], id, cut)) shared->ranks[count_up(&shared->n_ranks)] = rank_of(x.v[e], id);
        }
    }
    block_sync();
    for (int i = thread_index(); i < n_top; i += view.n_waves * WAVE) {
        int place = 0, id = ranked_id(shared->ranks[i]);
        for (int other = 0; other < n_top; other++) place += shared->ranks[other] > shared->ranks[i];
        summary->top_ids[place] = id;
        summary->top_logits[place] = view.logits[id];
    }
}
