#include "use.h"

#include <stdlib.h>

#include "model/model.h"
#include "text/tokenizer/decoder.h"

void use_decoder(const struct tokenizer *tokenizer, const int32_t *ids, size_t n_ids, struct buffer *text) {
    idem_decoder *decoder;
    REQUIRE(decoder_open(tokenizer, &decoder, NULL) == IDEM_OK);
    for (size_t i = 0; i <= n_ids; i++) {
        struct view piece;
        piece.data = i < n_ids ? idem_decoder_push(decoder, ids[i], &piece.size)
                               : idem_decoder_flush(decoder, &piece.size);
        REQUIRE(utf8_valid_prefix(piece) == piece.size);
        buffer_append(text, piece.data, piece.size);
    }
    idem_decoder_close(decoder);
}

bool use_tokenizer(const struct tokenizer *tokenizer, int n_vocab, struct view text, struct buffer *decoded) {
    int32_t *ids;
    size_t n_ids;
    idem_error err;
    if (!fuzz_succeeded(tokenizer_encode(tokenizer, text.data, text.size, &ids, &n_ids, &err), &err))
        return false;
    REQUIRE((n_ids == 0) == (text.size == 0));
    for (size_t i = 0; i < n_ids; i++) REQUIRE(ids[i] >= 0 && ids[i] < n_vocab);
    use_decoder(tokenizer, ids, n_ids, decoded);
    free(ids);
    return true;
}

static void use_engine(const idem_model *model) {
    const idem_model_info *info = idem_model_describe(model);
    const idem_engine_options options = {
        .device = "cpu", .context = 64, .chunk = 2, .max_sequences = 1, .n_threads = 1, .no_cache = true};
    const idem_request request = {.prompt = (const int32_t[]){info->n_vocab - 1, 0},
                                  .n_prompt = 2,
                                  .max_tokens = 1,
                                  .prompt_logprobs = true,
                                  .n_top = 1,
                                  .temperature = info->temperature,
                                  .top_p = info->top_p,
                                  .top_k = info->top_k};
    idem_engine *engine;
    idem_job *job = NULL;
    idem_error err;
    if (fuzz_succeeded(idem_engine_open(model, &options, &engine, &err), &err) &&
        fuzz_succeeded(idem_job_open(engine, &request, &job, &err), &err) &&
        fuzz_succeeded(idem_job_wait(job, &err), &err)) {
        const idem_result *result = idem_job_result(job);
        int32_t last = result->ids[result->n_tokens - 1];
        REQUIRE(result->logprobs[1] <= 0 && last >= 0 && last < info->n_vocab);
    }
    idem_job_close(job);
    idem_engine_close(engine);
}

bool use_model(const char *name, bool adapted) {
    const struct fuzz_path folder = fuzz_path(""), path = fuzz_path(name);
    const idem_model_options options = {.lora = adapted ? folder.text : NULL};
    idem_model *model;
    idem_error err;
    if (!fuzz_succeeded(idem_model_open(path.text, &options, &model, &err), &err)) {
        REQUIRE(!model && strstr(err.message, folder.text));
        return false;
    }
    struct buffer decoded = {0};
    if (model->tokenizer)
        use_tokenizer(model->tokenizer, model->config.n_vocab, view_of("aab<|im_end|>b"), &decoded);
    buffer_free(&decoded);
    use_engine(model);
    idem_model_close(model);
    return true;
}
