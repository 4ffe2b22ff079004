/* What OpenAI's completions and chat completions have in common. */
#ifndef IDEM_SERVER_API_OPENAI_OPENAI_H
#define IDEM_SERVER_API_OPENAI_OPENAI_H

#include "server/generate/prompt_logprobs.h"
#include "server/http/body.h"

struct openai_call;

struct openai_dialect {
    const char *id_prefix, *object, *chunk_object;
    /* Reads the route's own fields and the prompts. */
    idem_status (*read)(struct openai_call *call, const struct fields *body);
    /* Writes a choice's text and logprobs, for one piece of a stream or for the whole. */
    void (*write)(const struct openai_call *call, const struct piece *piece, struct buffer *out);
    bool is_chat; /* it has one prompt, and the model's own sampling by default */
};

struct openai_call {
    const struct openai_dialect *dialect;
    struct generation generation;
    bool stream, include_usage, include_reasoning, logprobs, token_ids;
    size_t n_top; /* of each generated token; the jobs may have more, for the prompt's logprobs */
};

idem_status openai_answer(struct exchange *exchange, const struct openai_dialect *dialect, idem_error *err);
idem_status openai_read_n_top(struct openai_call *call, const struct fields *body, const char *key);
/* Writes all that a piece has of one kind of text. */
void openai_put_text(const struct piece *piece, idem_part_kind kind, const char *key, bool even_if_empty,
                     struct buffer *out);

#endif
