/* One JSON record of the input of `score`. */
#ifndef IDEM_CLI_RECORD_H
#define IDEM_CLI_RECORD_H

#include "base/json/reader.h"

/* A zeroed or cleared one is empty. */
struct record {
    struct buffer ids; /* int32_t: those of the text or prompt, then those of the completion */
    size_t n_prompt;   /* ids before the completion; 0 if the record has no completion */
    struct buffer id;  /* its "id" field as JSON; empty if it has none */
};

/* Fills an empty record. `json` was parsed from `text`. The id is kept even if the record is bad. */
idem_status record_read(struct record *record, const idem_model *model, json_t *json, struct view text,
                        idem_error *err);
void record_clear(struct record *record);
void record_free(struct record *record);

bool record_reads_field(const char *key);

#endif
