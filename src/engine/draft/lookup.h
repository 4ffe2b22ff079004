/* Lookup drafts: what followed the longest earlier run of tokens that equals the sequence's end. */
#ifndef IDEM_ENGINE_DRAFT_LOOKUP_H
#define IDEM_ENGINE_DRAFT_LOOKUP_H

#include <stdint.h>

/* Starts zeroed. */
struct lookup {
    int n_seen; /* tokens */
    int next;   /* the position that follows the run */
    int length; /* of the run; 0 if there is none */
    /* Its guesses at recent tokens, verified or not: how many were right, and how many their lengths
     * promised. */
    float n_right, n_promised;
};

/* Catches up with a sequence that has grown. */
void lookup_follow(struct lookup *lookup, const int32_t *ids, int n_ids);
/* The chance that draft number `index` is right if those before it were. */
float lookup_chance(const struct lookup *lookup, int index);
/* Appends drafts to the ids that were last followed. There must be a run. */
void lookup_draft(const struct lookup *lookup, int32_t *ids, int n_drafts);

#endif
