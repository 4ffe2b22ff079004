/* Generating one reply and showing it as it comes: the answer on standard output, reasoning on standard
 * error. */
#ifndef IDEM_CLI_REPLY_H
#define IDEM_CLI_REPLY_H

#include <signal.h>

#include "cli/cli.h"
#include "cli/settings.h"

struct speaker {
    const struct options *options;
    const idem_model *model;
    idem_engine *engine;
    idem_grammar_compiler *grammars;
    struct settings settings;                /* all but how the reply is read */
    char fingerprint[IDEM_FINGERPRINT_SIZE]; /* only for JSON */
    const volatile sig_atomic_t *stop;       /* unless NULL, a reply ends early once this is set */
};

/* Zero it before, and free its buffers after. */
struct reply {
    struct buffer answer, reasoning;
};

idem_status reply_to_text(const struct speaker *speaker, const char *text, size_t n_bytes,
                          struct reply *reply, idem_error *err);
/* The speaker's images stand at the start of the first user's message. */
idem_status reply_to_messages(const struct speaker *speaker, const idem_message *messages, size_t n_messages,
                              struct reply *reply, idem_error *err);

/* Talks on the terminal until the end of input. */
idem_status chat(struct speaker speaker, idem_error *err);

#endif
