/* A run is followed for as long as it stays right, and only then is the sequence searched again. That reads
 * four bytes for each token, where attention reads thousands, so there is no index. */
#include "engine/draft/lookup.h"

#include "base/common.h"

enum {
    MIN_LENGTH = 2,
    AMPLE_LENGTH = 32, /* ends a search */
    EVEN_LENGTH = 3    /* of a run that is taken to go on half of the time */
};

static const float FADE = 0.95f, MAX_CHANCE = 0.98f;

static float promise(int length) { return (float)length / (float)(length + EVEN_LENGTH); }

/* Of equal runs, the latest. */
static void search(struct lookup *lookup, const int32_t *ids, int n_ids) {
    lookup->length = 0;
    for (int next = n_ids - 1; next >= MIN_LENGTH && lookup->length < AMPLE_LENGTH; next--) {
        if (ids[next - 1] != ids[n_ids - 1]) continue;
        int length = 1;
        while (length < MIN(next, AMPLE_LENGTH) && ids[next - 1 - length] == ids[n_ids - 1 - length])
            length++;
        if (length < MIN_LENGTH || length <= lookup->length) continue;
        lookup->next = next;
        lookup->length = length;
    }
}

void lookup_follow(struct lookup *lookup, const int32_t *ids, int n_ids) {
    if (lookup->n_seen == n_ids) return;
    for (int position = lookup->n_seen; position < n_ids && lookup->length; position++) {
        bool is_right = ids[position] == ids[lookup->next];
        lookup->n_right = FADE * lookup->n_right + (float)is_right;
        lookup->n_promised = FADE * lookup->n_promised + promise(lookup->length);
        lookup->length = is_right ? lookup->length + 1 : 0;
        lookup->next++;
    }
    lookup->n_seen = n_ids;
    if (!lookup->length) search(lookup, ids, n_ids);
}

float lookup_chance(const struct lookup *lookup, int index) {
    if (!lookup->length) return 0;
    float trust = (lookup->n_right + 1) / (lookup->n_promised + 1);
    return MIN(trust * promise(lookup->length + index), MAX_CHANCE);
}

/* A run that ends close by goes on into the drafts themselves. */
void lookup_draft(const struct lookup *lookup, int32_t *ids, int n_drafts) {
    for (int i = 0; i < n_drafts; i++) ids[lookup->n_seen + i] = ids[lookup->next + i];
}
