#include "server/generate/prompt_logprobs.h"

#include <stdio.h>

#include "base/encoding.h"

idem_status prompt_logprobs_read(struct generation *generation, const struct fields *body) {
    if (!field_get(body, "prompt_logprobs") || json_is_false(field_get(body, "prompt_logprobs")))
        return IDEM_OK;
    int64_t n_top = 0;
    bool stream = false;
    TRY(field_int(body, "prompt_logprobs", 0, MIN(IDEM_MAX_TOP, generation->exchange->service->info->n_vocab),
                  &n_top));
    TRY(field_bool(body, "stream", &stream));
    if (stream) return n_top ? field_refuse(body, "stream", "false for 'prompt_logprobs'") : IDEM_OK;
    generation->lists_prompt_logprobs = true;
    generation->n_prompt_top = (size_t)n_top;
    generation->request.prompt_logprobs = true;
    generation->request.n_top = MAX(generation->request.n_top, (int32_t)n_top);
    return IDEM_OK;
}

void token_name_append(const idem_model *model, int32_t id, struct buffer *name) {
    size_t n_bytes;
    const char *bytes = idem_token_bytes(model, id, &n_bytes);
    if (n_bytes == 0) {
        buffer_printf(name, "token_id:%d", id);
    } else if (encoding_valid_utf8(bytes, n_bytes) == n_bytes && !memchr(bytes, 0, n_bytes)) {
        buffer_append(name, bytes, n_bytes);
    } else {
        buffer_append_text(name, "bytes:");
        for (size_t i = 0; i < n_bytes; i++) buffer_printf(name, "\\x%02x", (uint8_t)bytes[i]);
    }
}

/* A rank of 0 is one beyond the best tokens, which is not known. */
static void put_entry(struct exchange *exchange, idem_choice entry, size_t rank) {
    struct buffer *out = &exchange->out, name = {0};
    char key[16];
    snprintf(key, sizeof key, "%d", entry.id);
    token_name_append(exchange->service->model, entry.id, &name);
    out->failed |= name.failed;
    json_begin(out, key, '{');
    json_put_float(out, "logprob", entry.logprob);
    if (rank)
        json_put_int(out, "rank", (int64_t)rank);
    else
        json_put_null(out, "rank");
    json_put_bytes(out, "decoded_token", name.data, name.size);
    json_end(out, '}');
    buffer_free(&name);
}

/* As in vLLM, the prompt's own token comes first. */
static void put_position(const struct generation *generation, const struct task *task, size_t position) {
    const idem_choice own = {task->ids[position], task->logprobs[position]};
    const idem_choice *top = task->top ? task->top + position * (size_t)task->request.n_top : NULL;
    size_t n_top = top ? generation->n_prompt_top : 0, own_rank = 0;
    for (size_t i = 0; i < n_top; i++)
        if (top[i].id == own.id) own_rank = i + 1;
    json_begin(&generation->exchange->out, NULL, '{');
    put_entry(generation->exchange, own, own_rank);
    for (size_t i = 0; i < n_top; i++)
        if (top[i].id != own.id) put_entry(generation->exchange, top[i], i + 1);
    json_end(&generation->exchange->out, '}');
}

void prompt_logprobs_put(const struct generation *generation, size_t choice) {
    if (!generation->lists_prompt_logprobs) return;
    const struct task *task = &generation->jobs.list.tasks[choice];
    json_begin(&generation->exchange->out, "prompt_logprobs", '[');
    json_put_null(&generation->exchange->out, NULL);
    for (size_t position = 1; position < task->request.n_prompt; position++) {
        put_position(generation, task, position);
        exchange_spill(generation->exchange);
    }
    json_end(&generation->exchange->out, ']');
}
