#include "engine/cache/snapshots.h"

#include "engine/cache/tree.h"
#include "text/chat/template.h"

enum {
    TAIL_TOKENS = 32, /* prompts often differ in no more than this many last tokens */
    MIN_STRIDE = 1024,
    TURN_THINNING = 4 /* turns lie at least this share of their distance from the prompt's end apart */
};

/* With passes of 4096 rows, the gain is about what the shortest pass costs. */
struct snapshot_rules snapshot_rules_make(const idem_model *model, int pass_rows) {
    return (struct snapshot_rules){.turn_tag = model->chat ? model->chat->turn_token : -1,
                                   .min_gain = MAX(pass_rows / 32, 8),
                                   .min_gap = MAX(pass_rows / 8, 32),
                                   .stride = MAX(pass_rows / 2, MIN_STRIDE)};
}

void snapshot_find_turns(const struct snapshot_rules *rules, idem_job *job) {
    for (int position = 1; position < (int)job->result.n_prompt; position++) {
        if (job->ids[position] != rules->turn_tag) continue;
        if (!job->place.second_turn) job->place.second_turn = position;
        job->place.last_turn = position;
    }
}

/* The last page boundary before the tail and the one token that a scoring job reads again. On a boundary the
 * cut splits neither a page nor a chunk of the recurrence. */
static int tail_point(const idem_job *job) {
    return MAX((int)job->result.n_prompt - TAIL_TOKENS - 1, 0) / PAGE_TOKENS * PAGE_TOKENS;
}

/* Positions after `start` and up to `end`, and the snapshot before them. */
struct stretch {
    int start, end, last_snapshot;
};

static int next_turn(const struct snapshot_rules *rules, const idem_job *job, struct stretch stretch) {
    int tail = tail_point(job);
    for (int position = stretch.start + 1; position <= MIN(stretch.end, tail - rules->min_gap); position++) {
        if (job->ids[position] != rules->turn_tag) continue;
        int gain = position - stretch.last_snapshot, rest = tail - position;
        if (gain >= MAX(rules->min_gap, rest / TURN_THINNING)) return position;
    }
    return 0;
}

static int next_wanted(const idem_job *job, int end) {
    for (const struct node *node = job->place.cursor; node != job->place.leaf;) {
        node = tree_child(node, job->keys);
        if (node->end > end) break;
        if (node->n_wanted && !node->blocks[STATE_BLOCK] && node->end > job->position) return node->end;
    }
    return 0;
}

static int earlier(int point, int other) { return !point || (other && other < point) ? other : point; }

/* Of those that no job waits for. */
static int next_point(const struct snapshot_rules *rules, const idem_job *job, struct stretch stretch) {
    const struct place *place = &job->place;
    int point = next_turn(rules, job, stretch), tail = tail_point(job);
    bool tail_is_covered = stretch.last_snapshot >= (int)job->result.n_prompt - TAIL_TOKENS - PAGE_TOKENS;
    if (!tail_is_covered && tail > stretch.start && tail <= stretch.end) point = earlier(point, tail);
    const int likely[] = {place->fork, place->second_turn, place->last_turn};
    for (size_t i = 0; i < COUNT_OF(likely); i++)
        if (likely[i] > stretch.start && likely[i] <= stretch.end &&
            likely[i] - stretch.last_snapshot >= rules->min_gain)
            point = earlier(point, likely[i]);
    return point;
}

/* A point for which there can be no waypoint is passed over if another waypoint lies just before it. */
int snapshot_next(const struct snapshot_rules *rules, idem_job *job, int end) {
    struct place *place = &job->place;
    int wanted = next_wanted(job, end), least = job->position + SNAPSHOT_MARGIN;
    struct stretch rest = {job->position, wanted ? wanted : end, place->last_snapshot};
    place->n_waypoints = 0;
    for (int point; (point = next_point(rules, job, rest)); rest.start = point) {
        int position = MIN(point, rest.end - SNAPSHOT_MARGIN) / PAGE_TOKENS * PAGE_TOKENS;
        bool fits = rules->has_waypoints && position >= least && point < rest.end;
        if (point == rest.end || (!fits && !place->n_waypoints)) return point;
        if (!fits) continue;
        if (place->n_waypoints == MAX_SPAN_SNAPSHOTS) return point;
        place->waypoints[place->n_waypoints++] =
            (struct waypoint){position, snapshot_is_likely(job, point), NULL};
        rest.last_snapshot = position;
        least = position + PAGE_TOKENS;
    }
    return wanted;
}

bool snapshot_is_likely(const idem_job *job, int position) {
    return position == job->place.second_turn || position == job->place.fork || position >= tail_point(job);
}

/* ---- For the disk ---- */

/* The disk has no logprobs, so a job that scores its prompt could not use what it saved. */
bool snapshot_may_be_saved(const struct save_rules *rules, const idem_job *job, int position) {
    return position <= rules->max_end && position - job->place.last_saved >= MAX(rules->min_gain, 1) &&
           !job->request.prompt_logprobs;
}

/* They lie at the ends of the pages before the likeliest points. */
int snapshot_next_saved(const struct save_rules *rules, const idem_job *job, int end) {
    if (!rules->max_end) return 0;
    const struct place *place = &job->place;
    int stride_end = ROUND_UP(MAX(place->last_saved + rules->stride, job->position + 1), PAGE_TOKENS);
    const int likely[] = {next_wanted(job, end + PAGE_TOKENS - 1), place->fork, place->second_turn,
                          tail_point(job), stride_end};
    int point = 0;
    for (size_t i = 0; i < COUNT_OF(likely); i++) {
        int position = likely[i] / PAGE_TOKENS * PAGE_TOKENS;
        if (position > job->position && position <= end && snapshot_may_be_saved(rules, job, position))
            point = earlier(point, position);
    }
    return point;
}

/* A pass that follows another is not cut, so a stride counts without being a point. */
bool snapshot_is_saved(const struct save_rules *rules, const idem_job *job, int position) {
    if (position % PAGE_TOKENS || !snapshot_may_be_saved(rules, job, position)) return false;
    return position == job->place.save_point || position - job->place.last_saved >= rules->stride;
}
