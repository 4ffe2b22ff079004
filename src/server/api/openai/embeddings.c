/* POST /v1/embeddings: the hidden row of each input's last token, after the final norm, scaled to length 1.
 */
#include <math.h>
#include <openssl/evp.h>
#include <stdlib.h>

#include "server/api/routes.h"
#include "server/generate/raw_prompts.h"

/* vLLM's and llama.cpp's */
static const struct unsupported_field UNSUPPORTED[] = {{"truncate_prompt_tokens", NULL},
                                                       {"embed_dtype", "[\"float32\"]"},
                                                       {"endianness", "[\"native\", \"little\"]"}};
static const char *const NORMALIZING[] = {"normalize", "use_activation"};

struct embedding_options {
    int64_t n_dimensions; /* the first ones are kept, as models trained for that expect */
    bool in_base64, normalizes;
};

static idem_status read_options(const struct fields *body, int32_t hidden_size,
                                struct embedding_options *options) {
    *options = (struct embedding_options){hidden_size, field_is(body, "encoding_format", "base64"), true};
    TRY(fields_refuse_unsupported(body, UNSUPPORTED, COUNT_OF(UNSUPPORTED)));
    if (field_get(body, "encoding_format") && !options->in_base64 &&
        !field_is(body, "encoding_format", "float"))
        return field_refuse(body, "encoding_format", "float or base64");
    int64_t norm = 2;
    TRY(field_int(body, "embd_normalize", -1, 2, &norm));
    if (norm != 2 && norm != -1) return field_refuse(body, "embd_normalize", "2, or -1 for none");
    options->normalizes = norm == 2;
    for (size_t i = 0; i < COUNT_OF(NORMALIZING); i++)
        TRY(field_bool(body, NORMALIZING[i], &options->normalizes));
    return field_int(body, "dimensions", 1, hidden_size, &options->n_dimensions);
}

static idem_status finish_row(float *row, const struct embedding_options *options, size_t index,
                              idem_error *err) {
    double sum = 0;
    for (int64_t i = 0; i < options->n_dimensions; i++) sum += (double)row[i] * row[i];
    if (!isfinite(sum))
        return FAIL(err, IDEM_ERR_NOT_FINITE, "the embedding of input %zu is not finite (NaN or infinity)",
                    index);
    for (int64_t i = 0; i < options->n_dimensions && options->normalizes && sum > 0; i++)
        row[i] = (float)(row[i] / sqrt(sum));
    return IDEM_OK;
}

static void put_base64(struct buffer *out, const float *row, size_t n_values) {
    size_t n_bytes = n_values * sizeof *row;
    unsigned char *text = malloc(4 * CEIL_DIV(n_bytes, 3) + 1);
    out->failed |= !text;
    if (!text) return;
    EVP_EncodeBlock(text, (const unsigned char *)row, (int)n_bytes);
    json_put_text(out, "embedding", (const char *)text);
    free(text);
}

static void write_reply(const struct generation *generation, const struct embedding_options *options) {
    struct exchange *exchange = generation->exchange;
    struct buffer *out = &exchange->out;
    json_begin(out, NULL, '{');
    json_put_text(out, "object", "list");
    json_put_text(out, "model", exchange->service->info->name);
    json_put_text(out, "system_fingerprint", exchange->service->fingerprint);
    jobs_put_saturation(&generation->jobs);
    json_begin(out, "data", '[');
    for (size_t i = 0; i < generation->n_prompts; i++) {
        const float *row = generation->jobs.list.tasks[i].last;
        json_begin(out, NULL, '{');
        json_put_text(out, "object", "embedding");
        json_put_int(out, "index", (int64_t)i);
        if (options->in_base64)
            put_base64(out, row, (size_t)options->n_dimensions);
        else
            json_put_floats(out, "embedding", row, (size_t)options->n_dimensions);
        json_end(out, '}');
        exchange_spill(exchange);
    }
    json_end(out, ']');
    int64_t n_tokens = (int64_t)generation_usage(generation).n_prompt;
    json_begin(out, "usage", '{');
    json_put_int(out, "prompt_tokens", n_tokens);
    json_put_int(out, "total_tokens", n_tokens);
    json_end(out, '}');
    json_end(out, '}');
}

static idem_status answer(struct generation *generation, const struct fields *body) {
    struct embedding_options options;
    generation->request.max_tokens = 0;
    generation->request.last_hidden = true;
    TRY(read_options(body, generation->exchange->service->info->hidden_size, &options));
    TRY(jobs_read_salt(generation->exchange, &generation->request.cache_salt, body->err));
    bool adds_special_tokens = true;
    TRY(field_bool(body, "add_special_tokens", &adds_special_tokens));
    const char *closing_tag = adds_special_tokens ? generation->exchange->service->info->closing_token : NULL;
    TRY(raw_prompts_read(generation, body, "input", closing_tag));
    TRY(generation_run(generation, NULL, NULL, body->err));
    for (size_t i = 0; i < generation->n_prompts; i++)
        TRY(finish_row(generation->jobs.list.tasks[i].last, &options, i, body->err));
    write_reply(generation, &options);
    return IDEM_OK;
}

idem_status route_embeddings(struct exchange *exchange, idem_error *err) {
    struct generation generation;
    idem_status status = generation_open(&generation, exchange, err);
    if (status == IDEM_OK) status = answer(&generation, &(struct fields){exchange->body, "", err});
    generation_close(&generation);
    return status;
}
