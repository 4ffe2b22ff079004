/* What OpenAI's completions and chat completions have in common. */
#ifndef IDEM_SERVER_API_OPENAI_OPENAI_H
#define IDEM_SERVER_API_OPENAI_OPENAI_H

#include "server/generate/generation.h"
#include "server/http/body.h"

struct openai_call;

struct openai_dialect {
    const char *id_prefix, *object, *chunk_object;
    /* Reads the route's own fields and the prompts. */
    idem_status (*read)(struct openai_call *call, const struct fields *body);
    /* Writes a choice's text and logprobs, for one piece of a stream or for the whole. */
    void (*write)(const struct openai_call *call, const struct piece *piece, struct buffer *out);
    bool uses_model_sampling; /* by default; otherwise the model's distribution is left as it is */
};

struct openai_call {
    const struct openai_dialect *dialect;
    struct generation generation;
    bool stream, include_usage, logprobs, token_ids;
};

idem_status openai_answer(struct exchange *exchange, const struct openai_dialect *dialect, idem_error *err);
idem_status openai_read_n_top(struct openai_call *call, const struct fields *body, const char *key);
/* Writes all that a piece has of one kind of text. */
void openai_put_text(const struct piece *piece, idem_part_kind kind, const char *key, bool even_if_empty,
                     struct buffer *out);

/* Appends a name for a token that no other byte string has: its text, or "bytes:\xe2\x80" if that is not
 * whole UTF-8 or holds NUL, or "token_id:N" if it has no text. */
void openai_name_token(const idem_model *model, int32_t id, struct buffer *name);

#endif
