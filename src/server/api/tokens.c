/* The tokenizer's routes, in the form of vLLM's. */
#include <stdlib.h>

#include "server/api/routes.h"
#include "server/http/body.h"
#include "server/limits.h"

idem_status route_tokenize(struct exchange *exchange, idem_error *err) {
    const struct fields body = {exchange->body, "", err};
    const json_t *text = field_get(&body, "prompt");
    if (!json_is_string(text)) return field_refuse(&body, "prompt", "a string");
    int32_t *ids;
    size_t n_ids;
    TRY(exchange_tokenize(exchange, json_string_value(text), json_string_length(text), &ids, &n_ids, err));
    json_begin(&exchange->out, NULL, '{');
    json_put_int(&exchange->out, "count", (int64_t)n_ids);
    json_put_int(&exchange->out, "max_model_len", (int64_t)exchange->service->context);
    exchange_put_ids(exchange, "tokens", ids, n_ids);
    json_end(&exchange->out, '}');
    idem_free(ids);
    return IDEM_OK;
}

/* A few digits can stand for a long token, so the text is paid for before it is made. */
static idem_status decode(struct exchange *exchange, const int32_t *ids, size_t n_ids, struct buffer *text,
                          idem_error *err) {
    size_t n_bytes, n_in_all = 0;
    for (size_t i = 0; i < n_ids; i++, n_in_all += n_bytes)
        idem_token_bytes(exchange->service->model, ids[i], &n_bytes);
    TRY(exchange_reserve(exchange, BUDGET_BYTES, n_in_all * COST_OF_TOKENIZED_BYTE, err));
    idem_decoder *decoder;
    TRY(idem_decoder_open(exchange->service->model, &decoder, err));
    for (size_t i = 0; i <= n_ids; i++) {
        const char *bytes =
            i < n_ids ? idem_decoder_push(decoder, ids[i], &n_bytes) : idem_decoder_flush(decoder, &n_bytes);
        buffer_append(text, bytes, n_bytes);
    }
    idem_decoder_close(decoder);
    return text->failed ? FAIL_NO_MEMORY(err, "the text") : IDEM_OK;
}

idem_status route_detokenize(struct exchange *exchange, idem_error *err) {
    const json_t *list = json_object_get(exchange->body, "tokens");
    struct buffer text = {0};
    int32_t *ids;
    idem_status status = read_token_ids(list, "tokens", exchange->service->info->n_vocab, &ids, err);
    if (status == IDEM_OK) status = decode(exchange, ids, json_array_size(list), &text, err);
    if (status == IDEM_OK) {
        json_begin(&exchange->out, NULL, '{');
        json_put_bytes(&exchange->out, "prompt", text.data, text.size);
        json_end(&exchange->out, '}');
    }
    buffer_free(&text);
    free(ids);
    return status;
}

static void put_optional(struct buffer *out, const char *key, const char *text) {
    if (text)
        json_put_text(out, key, text);
    else
        json_put_null(out, key);
}

idem_status route_tokenizer_info(struct exchange *exchange, idem_error *err) {
    const idem_model_info *info = exchange->service->info;
    if (!info->has_tokenizer)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: the model has no tokenizer", info->name);
    json_begin(&exchange->out, NULL, '{');
    put_optional(&exchange->out, "eos_token", info->eos_token);
    put_optional(&exchange->out, "bos_token", info->bos_token);
    put_optional(&exchange->out, "pad_token", info->pad_token);
    put_optional(&exchange->out, "chat_template", info->chat_template);
    json_end(&exchange->out, '}');
    return IDEM_OK;
}
