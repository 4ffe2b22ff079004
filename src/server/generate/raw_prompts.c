#include "server/generate/raw_prompts.h"

#include <stdio.h>

static idem_status read_text(struct exchange *exchange, struct view text, const char *closing_tag,
                             struct prompt *prompt, idem_error *err) {
    if (!closing_tag || text.size == 0)
        return exchange_tokenize(exchange, text.data, text.size, &prompt->ids, &prompt->n_ids, err);
    struct buffer closed = {0};
    buffer_append(&closed, text.data, text.size);
    buffer_append_text(&closed, closing_tag);
    idem_status status = closed.failed ? FAIL_NO_MEMORY(err, "a prompt")
                                       : exchange_tokenize(exchange, closed.data, closed.size, &prompt->ids,
                                                           &prompt->n_ids, err);
    buffer_free(&closed);
    return status;
}

static idem_status read_prompt(struct exchange *exchange, const json_t *given, const char *name,
                               const char *closing_tag, struct prompt *prompt, idem_error *err) {
    if (json_is_string(given))
        return read_text(exchange, (struct view){json_string_value(given), json_string_length(given)},
                         closing_tag, prompt, err);
    if (!json_is_array(given))
        return FAIL(err, IDEM_ERR_ARGUMENT, "'%s' must be a string or a list of token ids", name);
    prompt->n_ids = json_array_size(given);
    return read_token_ids(given, name, exchange->service->info->n_vocab, &prompt->ids, err);
}

idem_status raw_prompts_read(struct generation *generation, const struct fields *body, const char *key,
                             const char *closing_tag) {
    const json_t *given = field_get(body, key);
    bool several = json_array_size(given) && !json_is_number(json_array_get(given, 0));
    size_t n_prompts = several ? json_array_size(given) : 1;
    if (n_prompts > MAX_JOBS)
        return FAIL(body->err, IDEM_ERR_ARGUMENT, "'%s' must be a list of at most %d prompts", key, MAX_JOBS);
    TRY(generation_add_prompts(generation, n_prompts, body->err));
    for (size_t i = 0; i < n_prompts; i++) {
        char name[32];
        snprintf(name, sizeof name, several ? "%s[%zu]" : "%s", key, i);
        TRY(read_prompt(generation->exchange, several ? json_array_get(given, i) : given, name, closing_tag,
                        &generation->prompts[i], body->err));
        if (generation->prompts[i].n_ids == 0)
            return FAIL(body->err, IDEM_ERR_ARGUMENT, "'%s' is empty: it needs at least one token", name);
    }
    return IDEM_OK;
}
