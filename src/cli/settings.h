/* All that decides a reply besides its prompt and the fingerprint: from the options, from a record, and as
 * the fields of an answer, which read back to the same settings. */
#ifndef IDEM_CLI_SETTINGS_H
#define IDEM_CLI_SETTINGS_H

#include "cli/images.h"
#include "cli/options.h"

extern const char *const SETTINGS_FIELDS[]; /* those that are read, then NULL */

struct settings {
    idem_request request; /* without a prompt, until settings_set_prompt */
    idem_grammar_options rules;
    /* What those point to, where it came from a record. */
    struct buffer stop_ids, biases, format;
    struct image_list images;
};

/* They borrow from the options, and have no schema yet. */
struct settings settings_of_options(const struct options *options, const idem_model_info *info);
/* Changes those that the record has, in a copy of settings that own nothing. Free them after a failure too.
 */
idem_status settings_update(struct settings *settings, const struct record *record, const idem_model *model,
                            idem_error *err);
void settings_free(struct settings *settings);

/* Points the request at these ids, and at the images. */
void settings_set_prompt(struct settings *settings, const int32_t *ids, size_t n_ids);

/* Adds the fingerprint, the settings and the prompt to an open object. */
void settings_put(struct buffer *out, const struct settings *settings, const char *fingerprint);

/* A job, and what keeps it within its rules. A zeroed one can be closed. */
struct ruled_job {
    idem_job *job;
    idem_grammar *grammar;
    idem_matcher *matcher;
};

/* Close it after a failure too, and before what the rules point to is freed. */
idem_status ruled_job_open(struct ruled_job *ruled, idem_engine *engine, idem_grammar_compiler *grammars,
                           idem_request request, const idem_grammar_options *rules, idem_error *err);
void ruled_job_close(struct ruled_job *ruled);

#endif
