#include "cli/outcome.h"

#include "base/json/writer.h"

idem_status outcome_decode(const idem_model *model, const idem_result *result, struct buffer *text,
                           idem_error *err) {
    idem_decoder *decoder;
    TRY(idem_decoder_open(model, &decoder, err));
    size_t end = result->n_tokens - (result->finish == IDEM_FINISH_STOP), n_bytes;
    for (size_t i = result->n_prompt; i < end; i++) {
        const char *bytes = idem_decoder_push(decoder, result->ids[i], &n_bytes);
        buffer_append(text, bytes, n_bytes);
    }
    const char *bytes = idem_decoder_flush(decoder, &n_bytes);
    buffer_append(text, bytes, n_bytes);
    idem_decoder_close(decoder);
    return text->failed ? FAIL_NO_MEMORY(err, "the reply") : IDEM_OK;
}

const char *outcome_finish_reason(const idem_result *result, int32_t max_tokens) {
    if (result->finish == IDEM_FINISH_STOP) return "stop";
    return result->n_tokens - result->n_prompt == (size_t)max_tokens ? "length" : "context";
}

idem_status outcome_put(struct buffer *out, const idem_model *model, const idem_result *result,
                        int32_t max_tokens, idem_error *err) {
    size_t n_generated = result->n_tokens - result->n_prompt;
    json_put_ints(out, "ids", result->ids + result->n_prompt, n_generated);
    json_put_floats(out, "logprobs", result->logprobs + result->n_prompt, n_generated);
    json_put_text(out, "finish_reason", outcome_finish_reason(result, max_tokens));
    if (result->n_saturated) json_put_int(out, "saturated_tokens", (int64_t)result->n_saturated);
    if (!idem_model_describe(model)->has_tokenizer) return IDEM_OK;
    struct buffer text = {0};
    idem_status status = outcome_decode(model, result, &text, err);
    json_put_bytes(out, "text", text.data, text.size);
    buffer_free(&text);
    return status;
}
