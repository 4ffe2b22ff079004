/* The public text calls, which find a model's tokenizer or say that it has none. */
#include "model/model.h"
#include "text/chat/chat.h"
#include "text/chat/reply.h"
#include "text/tokenizer/decoder.h"

static idem_status need_tokenizer(const idem_model *model, idem_error *err) {
    if (model->tokenizer) return IDEM_OK;
    return FAIL(err, IDEM_ERR_UNSUPPORTED,
                "%s: the model has no tokenizer (a tokenizer.json, or tokenizer keys in a GGUF file), "
                "so it takes and gives only token ids",
                model->info.name);
}

idem_status idem_tokenize(const idem_model *model, const char *text, size_t n_bytes, int32_t **ids,
                          size_t *n_ids, idem_error *err) {
    *ids = NULL;
    *n_ids = 0;
    TRY(need_tokenizer(model, err));
    return tokenizer_encode(model->tokenizer, text, n_bytes, ids, n_ids, err);
}

const char *idem_token_bytes(const idem_model *model, int32_t id, size_t *n_bytes) {
    *n_bytes = 0;
    return model->tokenizer ? tokenizer_token_bytes(model->tokenizer, id, n_bytes) : "";
}

idem_status idem_decoder_open(const idem_model *model, idem_decoder **out, idem_error *err) {
    *out = NULL;
    TRY(need_tokenizer(model, err));
    return decoder_open(model->tokenizer, out, err);
}

idem_status idem_chat_describe(const idem_model *model, idem_chat_info *info, idem_error *err) {
    *info = (idem_chat_info){0};
    char *text;
    TRY(idem_chat_render(model, &(idem_message){"user", "?", NULL}, 1, NULL, &text, NULL, err));
    idem_free(text);
    enum chat_style style = tokenizer_chat_style(model->tokenizer);
    if (style != CHAT_STYLE_SMOLLM2)
        info->calls = style == CHAT_STYLE_QWEN3 ? IDEM_CALLS_JSON : IDEM_CALLS_XML;
    return IDEM_OK;
}

idem_status idem_chat_render(const idem_model *model, const idem_message *messages, size_t n_messages,
                             const idem_chat_options *options, char **text, bool *in_reasoning,
                             idem_error *err) {
    return idem_chat_render_with_tools(model, messages, n_messages, NULL, options, text, in_reasoning, err);
}

idem_status idem_chat_render_with_tools(const idem_model *model, const idem_message *messages,
                                        size_t n_messages, const idem_tools *tools,
                                        const idem_chat_options *options, char **text, bool *in_reasoning,
                                        idem_error *err) {
    *text = NULL;
    if (in_reasoning) *in_reasoning = false;
    TRY(need_tokenizer(model, err));
    enum chat_style style = tokenizer_chat_style(model->tokenizer);
    if (style == CHAT_STYLE_NONE || style == CHAT_STYLE_UNKNOWN)
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "%s: %s; write the prompt out and send it raw (idem run --raw)", model->info.name,
                    style == CHAT_STYLE_NONE
                        ? "the model has no chat template"
                        : "the chat template is not that of Qwen3, Qwen3.5, Qwen3.6, Qwen3.8 or SmolLM2");
    const idem_chat_options defaults = {0};
    const idem_tools none = {0};
    return chat_render(style, messages, n_messages, tools ? tools : &none, options ? options : &defaults,
                       text, in_reasoning, err);
}

idem_status idem_reply_open(const idem_model *model, const idem_reply_options *options, idem_reply **out,
                            idem_error *err) {
    const idem_reply_options defaults = {0};
    return reply_open(model->tokenizer ? tokenizer_chat_style(model->tokenizer) : CHAT_STYLE_NONE,
                      options ? options : &defaults, out, err);
}
