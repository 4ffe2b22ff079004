/* The one request for text that every protocol is translated to: fill it in, then run it. */
#ifndef IDEM_SERVER_GENERATE_GENERATION_H
#define IDEM_SERVER_GENERATE_GENERATION_H

#include "server/engine/jobs.h"
#include "server/generate/constraints.h"
#include "server/generate/conversation.h"
#include "server/generate/transcript.h"

struct prompt {
    int32_t *ids;
    size_t n_ids;
};

struct generation {
    /* The request. Choice i is draw i % n_draws for prompt i / n_draws. */
    struct exchange *exchange;
    struct prompt *prompts; /* owned, with their ids */
    size_t n_prompts, n_draws;
    idem_request request; /* all but the prompt and the choice; its logit_bias and stop_token_ids are owned */
    bool lists_prompt_logprobs;
    size_t n_prompt_top;
    struct constraints constraints;
    struct transcript_rules rules;
    struct conversation conversation; /* of a chat */

    char id[33];        /* random, in hexadecimal */
    int64_t created;    /* Unix seconds */
    idem_tools tools;   /* that a chat's reply may call */
    uint64_t chat_hash; /* of a chat's prompt and seed */
    struct jobs jobs;
    struct transcript *transcripts;
    size_t n_choices;
};

struct usage {
    size_t n_prompt, n_cached;       /* each prompt counts once */
    size_t n_generated, n_reasoning; /* the second is part of the first */
};

typedef idem_status piece_handler(void *user, const struct piece *piece, idem_error *err);

/* Starts with one draw, a fresh seed and no limit on the length. Close it after a failure too. */
idem_status generation_open(struct generation *generation, struct exchange *exchange, idem_error *err);
/* Makes n_prompts empty prompts. */
idem_status generation_add_prompts(struct generation *generation, size_t n_prompts, idem_error *err);
/* Renders the conversation as the only prompt, and has the parts of the reply told apart. */
idem_status generation_add_chat(struct generation *generation, idem_error *err);
/* In place of running it: writes {"token_ids"} for a chat, or else a list of those. */
idem_status generation_write_prompts(const struct generation *generation);
/* Runs every choice to its end. Unless it is NULL, on_piece gets an empty piece that opens each choice, in
 * order; then each token's piece; and an empty one whenever it has had none for KEEP_ALIVE_SECONDS. */
idem_status generation_run(struct generation *generation, piece_handler *on_piece, void *user,
                           idem_error *err);
struct piece generation_whole(const struct generation *generation, size_t index);
struct usage generation_usage(const struct generation *generation);
/* Writes `id`, `model`, `system_fingerprint` and `seed` to the exchange's `out`. */
void generation_put_identity(const struct generation *generation, const char *id_prefix);
/* Writes an id for a call. It follows from the prompt and the seed, so that equal requests get equal replies.
 */
void generation_put_call_id(const struct generation *generation, const char *key, const char *prefix,
                            size_t choice, size_t call);
void generation_close(struct generation *generation);

#endif
