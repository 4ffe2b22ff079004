/* Where a job stops to take a snapshot of its recurrent state.
 *
 * A state is valid only where a span ended, and a sequence has one span in a pass, so each point costs a job
 * that runs alone one more pass. Points are therefore kept apart by shares of a pass. But a GPU can leave a
 * state at the start of a page within a span. Such a waypoint stands in for a point just after it. */
#ifndef IDEM_ENGINE_CACHE_SNAPSHOTS_H
#define IDEM_ENGINE_CACHE_SNAPSHOTS_H

#include "engine/job.h"

/* Which prefixes go to the disk; all 0 without one. They end with a page. */
struct save_rules {
    int min_gain; /* tokens that one must lie beyond the last, or beyond what memory has if it is fetched */
    int stride;   /* the longest gap between two states */
    int max_end;
};

struct snapshot_rules {
    int32_t turn_tag; /* the token that starts a turn in the chat template, or -1 */
    int min_gain;     /* tokens that a likely fork must lie beyond the last snapshot */
    int min_gap;      /* the same for any other turn, which must also lie as far from the prompt's end */
    int stride;       /* a span that ends this far beyond the last snapshot leaves one, at no extra pass */
    bool has_waypoints;
    struct save_rules saves;
};

struct snapshot_rules snapshot_rules_make(const idem_model *model, int pass_rows);
/* Sets the job's second_turn, which follows the system's, and its last_turn, which the next prompt of a chat
 * may render in another way. */
void snapshot_find_turns(const struct snapshot_rules *rules, idem_job *job);
/* A running job's first point after its position and up to `end`, or 0 if there is none. It lists the
 * waypoints before that, which stand for other points. */
int snapshot_next(const struct snapshot_rules *rules, idem_job *job, int end);
/* Is this the job's second turn or its fork, or near or past the end of its prompt? */
bool snapshot_is_likely(const idem_job *job, int position);

/* Would the job's prefix up to this end of a page be worth its room on disk? */
bool snapshot_may_be_saved(const struct save_rules *rules, const idem_job *job, int position);
/* For a hybrid: the next point for the disk, as snapshot_next gives the others. */
int snapshot_next_saved(const struct save_rules *rules, const idem_job *job, int end);
/* Does a job whose span ends at `position` stop there to save? */
bool snapshot_is_saved(const struct save_rules *rules, const idem_job *job, int position);

#endif
