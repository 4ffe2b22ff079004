#ifndef IDEM_CLI_BATCH_H
#define IDEM_CLI_BATCH_H

#include "cli/records.h"
#include "cli/reply.h"

/* Answers each record, with the speaker's settings as its defaults. Returns an exit status. */
int batch_run(const struct speaker *speaker, struct records *records);

/* Reads the prompt and the settings of one record. `ids` is a buffer of int32_t. */
idem_status batch_read(const struct speaker *speaker, const struct record *record, struct settings *settings,
                       struct buffer *ids, idem_error *err);

#endif
