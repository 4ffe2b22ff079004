/* The public text calls, which find a model's tokenizer or say that it has none. */
#include "base/float_environment.h"
#include "model/model.h"
#include "text/chat/prompt.h"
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

idem_status idem_tokenize_pieces(const idem_model *model, const idem_text_piece *pieces, size_t n_pieces,
                                 int32_t **ids, size_t *n_ids, idem_error *err) {
    *ids = NULL;
    *n_ids = 0;
    TRY(need_tokenizer(model, err));
    for (size_t i = 0; i < n_pieces; i++)
        if ((unsigned)pieces[i].tags > IDEM_TAGS_NONE)
            return FAIL(err, IDEM_ERR_ARGUMENT, "the tags of piece %zu are no idem_tags", i);
    struct prompt joined = {0};
    for (size_t i = 0; i < n_pieces; i++)
        prompt_add(&joined, (struct view){pieces[i].text, pieces[i].n_bytes}, pieces[i].tags);
    idem_status status = prompt_encode(&joined, model->tokenizer, ids, n_ids, err);
    prompt_free(&joined);
    return status;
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

/* ---- Chat ---- */

static idem_status need_template(const idem_model *model, idem_error *err) {
    TRY(need_tokenizer(model, err));
    const idem_error *unusable = &model->chat->unusable;
    if (unusable->status == IDEM_OK) return IDEM_OK;
    return FAIL(err, unusable->status,
                "%s: %s; give one with --chat-template, or write the prompt out (idem run --raw)",
                model->info.name, unusable->message);
}

idem_status idem_chat_describe(const idem_model *model, idem_chat_info *info, idem_error *err) {
    *info = (idem_chat_info){0};
    TRY(need_template(model, err));
    info->calls = model->chat->dialect;
    return IDEM_OK;
}

static idem_status render(const idem_model *model, const idem_message *messages, size_t n_messages,
                          const idem_tools *tools, const idem_chat_options *options, struct prompt *prompt,
                          idem_error *err) {
    TRY(need_template(model, err));
    const idem_chat_options defaults = {0};
    const idem_tools none = {0};
    const struct chat chat = {model->chat, messages, n_messages, tools ? tools : &none,
                              options ? options : &defaults};
    const fenv_t callers = float_environment_reset();
    idem_status status = prompt_render(&chat, prompt, err);
    fesetenv(&callers);
    return status;
}

idem_status idem_chat_encode(const idem_model *model, const idem_message *messages, size_t n_messages,
                             const idem_tools *tools, const idem_chat_options *options, int32_t **ids,
                             size_t *n_ids, bool *in_reasoning, idem_error *err) {
    *ids = NULL;
    *n_ids = 0;
    struct prompt prompt = {0};
    idem_status status = render(model, messages, n_messages, tools, options, &prompt, err);
    if (status == IDEM_OK) status = prompt_encode(&prompt, model->tokenizer, ids, n_ids, err);
    if (status == IDEM_OK && options)
        status = idem_repeat_pads(model, options->images, options->n_images, ids, n_ids, err);
    if (status != IDEM_OK) {
        idem_free(*ids);
        *ids = NULL;
        *n_ids = 0;
    }
    if (in_reasoning) *in_reasoning = status == IDEM_OK && prompt.in_reasoning;
    prompt_free(&prompt);
    return status;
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
    struct prompt prompt = {0};
    idem_status status = render(model, messages, n_messages, tools, options, &prompt, err);
    *text = prompt.text.data;
    if (in_reasoning) *in_reasoning = prompt.in_reasoning;
    buffer_free(&prompt.marks);
    return status;
}

idem_status idem_reply_open(const idem_model *model, const idem_reply_options *options, idem_reply **out,
                            idem_error *err) {
    const idem_reply_options defaults = {0};
    return reply_open(model->chat ? model->chat->dialect : IDEM_CALLS_NONE, options ? options : &defaults,
                      out, err);
}
