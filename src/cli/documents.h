/* What `score` reads, as sequences of tokens: one for each JSON record, or the pieces of a plain text. */
#ifndef IDEM_CLI_DOCUMENTS_H
#define IDEM_CLI_DOCUMENTS_H

#include "cli/images.h"
#include "cli/records.h"

struct documents {
    const idem_model *model;
    struct input *input;
    bool plain; /* it is one text, and has no records */
    bool ended;
    size_t n_taken;
    struct records records;
    struct buffer record_ids; /* of the last record taken */
    struct image_list images; /* the same */
    int32_t *ids;             /* of the whole plain text */
    size_t n_ids, window;
};

/* Its pointers are valid until the next is taken. */
struct document {
    size_t number;  /* of its line or piece, from 1; 0 if there was no document */
    const char *id; /* the record's "id" as JSON, or NULL */
    const int32_t *ids;
    size_t n_ids;
    idem_image *const *images;
    size_t n_images;
    size_t n_prompt;  /* ids before the completion; 0 if there is none */
    idem_error error; /* if it is bad */
};

/* Reads enough to settle the format, and all of anything but JSON Lines. Close them after a failure too. */
idem_status documents_open(struct documents *documents, struct input *input, const idem_model *model,
                           const struct options *options, idem_error *err);
void documents_close(struct documents *documents);

/* There is no document after the last one, or when it has not arrived and `wait` is false. A bad document is
 * not a failure of this call. */
idem_status documents_take(struct documents *documents, bool wait, struct document *document,
                           idem_error *err);
/* Says on standard error which document failed, and why. */
void documents_report(const struct documents *documents, size_t number, const idem_error *error);

#endif
