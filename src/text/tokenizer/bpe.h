/* Byte-pair merging. */
#ifndef IDEM_TEXT_TOKENIZER_BPE_H
#define IDEM_TEXT_TOKENIZER_BPE_H

#include "base/error.h"

struct merge_table {
    struct merge_slot *slots; /* open addressing by pair, at most half full */
    size_t slot_mask;
    int32_t *results; /* [n_merges]: the token that each rank makes */
    uint32_t n_merges;
};

/* Makes room for `capacity` merges. Free the table even if this fails. */
idem_status merge_table_init(struct merge_table *table, size_t capacity, idem_error *err);
void merge_table_free(struct merge_table *table);
/* Adds the merge of the next rank. A pair that is listed twice takes the later one, as in the reference. */
void merge_table_add(struct merge_table *table, int32_t left, int32_t right, int32_t result);

/* Memory that one thread reuses from piece to piece. A zeroed one is empty; free `words`. */
struct merge_scratch {
    uint32_t *words;
    size_t n_words;
};

/* Joins the adjacent pair of lowest rank, the leftmost of equals, until no pair has one. Works in place on
 * 1 to 2^31 ids. */
idem_status merge_ids(const struct merge_table *table, struct merge_scratch *scratch, int32_t *ids,
                      size_t *n_ids, idem_error *err);

#endif
