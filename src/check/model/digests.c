/* Checks that the tiny shapes give the bits that are pinned for this numerics version, so that a fingerprint
 * keeps its meaning from one build to the next. scripts/pin_digests.py writes the table. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "base/numerics.h"
#include "check/model/script.h"
#include "check/suites.h"
#include "model/model.h"

enum {
    PROMPT_TOKENS = 131,       /* two GDN chunks, and past the emulator's first attention segment */
    LONG_PROMPT_TOKENS = 2200, /* on a card: past its first segment, and wide enough for every tiling */
    REPLY_TOKENS = 3,
    LONG_REPLY_TOKENS = 70
};

static const struct pinned_digest {
    const char *key; /* "kind/math/shape:type" */
    int numerics_version;
    uint64_t logits, reply;
} PINNED[] = {
#include "check/model/digests.inc"
    {0}};

struct digest_case {
    const struct tiny_model *tiny;
    const char *type;
    const idem_engine_options *options;
    const char *key;
    bool is_card, has_image;
};

static const struct pinned_digest *find_pinned(const char *key) {
    for (const struct pinned_digest *pinned = PINNED; pinned->key; pinned++)
        if (strcmp(pinned->key, key) == 0) return pinned;
    return NULL;
}

static void close_model(void *model) { idem_model_close(model); }

/* One seeded request. Its prompt's logits do not depend on the sampler, and its reply does. */
static struct pinned_digest measure(struct trial *trial, const struct digest_case *c) {
    char shape[32];
    snprintf(shape, sizeof shape, "%s:%s", c->tiny->shape, c->type);
    idem_model *model;
    idem_error err;
    trial_require(trial, idem_model_open_random(shape, NULL, &model, &err), &err);
    trial_hold(trial, model, close_model);

    size_t n_prompt = c->is_card ? LONG_PROMPT_TOKENS : PROMPT_TOKENS;
    int32_t *ids = trial_host(trial, n_prompt, sizeof *ids);
    for (size_t i = 0; i < n_prompt; i++)
        ids[i] = (int32_t)(random_bits(1, i) % (uint64_t)model->info.n_vocab);
    idem_request request = {
        .prompt = ids,
        .n_prompt = n_prompt,
        .max_tokens = c->is_card ? LONG_REPLY_TOKENS : REPLY_TOKENS,
        .prompt_logprobs = true,
        .temperature = 1.25F,
        .top_p = 0.95F,
        .seed = 1,
        .ignore_eos = true,
    };
    trial->seed = 1; /* it follows the name, which has a prefix while other modes are sampled */
    idem_image *image = c->has_image ? image_of_noise(trial, model, 300, c->is_card ? 400 : 90) : NULL;
    if (image) {
        request.n_prompt = n_prompt = (size_t)image->info.n_tokens + 2;
        for (size_t i = 0; i < n_prompt; i++) ids[i] = i % (n_prompt - 1) ? model->info.image_pad_id : 1;
        request.images = &image;
        request.n_images = 1;
    }
    idem_engine_options options = *c->options;
    options.no_cache = true;
    options.kv = IDEM_KV_AUTO;
    options.context = (int32_t)n_prompt + request.max_tokens;
    options.max_sequences = 1;
    struct script *script = script_open(trial, model, 1);
    script_use(script, &options);
    struct line *line = script_add(script, request, true);
    line->n_hashed_positions = n_prompt;
    line_record(script, line);
    return (struct pinned_digest){c->key, NUMERICS_VERSION, line->logits_hash, line->digest};
}

static void compare_with_pinned(struct trial *trial, const void *parameters) {
    struct pinned_digest found = measure(trial, parameters);
    char text[192];
    snprintf(text, sizeof text, "[%s n%d %016" PRIx64 " %016" PRIx64 "]", found.key, found.numerics_version,
             found.logits, found.reply);
    const struct pinned_digest *pinned = find_pinned(found.key);
    if (!pinned) {
        char reason[256];
        snprintf(reason, sizeof reason, "no digest is pinned for this kind of device %s", text);
        trial_skip(trial, reason);
    }
    if (pinned->numerics_version != NUMERICS_VERSION)
        trial_fail(trial, "the pinned digest is of numerics version %d: run scripts/pin_digests.py %s",
                   pinned->numerics_version, text);
    if (pinned->logits != found.logits || pinned->reply != found.reply)
        trial_fail(trial,
                   "the %s moved under the same fingerprint. If that is meant, raise NUMERICS_VERSION in "
                   "src/base/numerics.h and run scripts/pin_digests.py %s",
                   pinned->logits != found.logits ? "logits" : "seeded reply", text);
    trial->n_identical += 2;
}

void check_digests(struct harness *harness, const idem_engine_options *options, const char *kind,
                   bool is_card) {
    for (int i = 0; i < N_TINY_SHAPES; i++) {
        const struct tiny_model *tiny = &TINY_MODELS[i];
        const char *types[] = {"bf16", options->math == IDEM_MATH_FP8 ? "fp8" : tiny->quantized};
        if (options->math == IDEM_MATH_FP8 && tiny->budget) continue; /* its experts are too narrow for FP8 */
        /* int8 math leaves float weights to the 16-bit kernels, which another mode pins. */
        for (size_t t = options->math == IDEM_MATH_INT8; t < COUNT_OF(types); t++) {
            char key[128];
            snprintf(key, sizeof key, "%s/%s/%s:%s", kind, math_name(options->math), tiny->shape, types[t]);
            struct digest_case c = {tiny, types[t], options, key, is_card, false};
            trial_run(harness, compare_with_pinned, &c, "digest/%s:%s", tiny->shape, types[t]);
        }
    }
    if (options->math == IDEM_MATH_INT8 || options->math == IDEM_MATH_FP8) return;
    char key[128];
    for (enum tensor_type type = GGUF_TYPE_LIMIT; type < TYPE_ID_LIMIT; type++) {
        const char *name = type_info(type)->name;
        snprintf(key, sizeof key, "%s/%s/tiny:%s", kind, math_name(options->math), name);
        struct digest_case c = {TINY_MODELS, name, options, key, is_card, false};
        trial_run(harness, compare_with_pinned, &c, "digest/tiny:%s", name);
    }
    snprintf(key, sizeof key, "%s/%s/tiny:image", kind, math_name(options->math));
    struct digest_case c = {TINY_MODELS, "bf16", options, key, is_card, true};
    trial_run(harness, compare_with_pinned, &c, "digest/tiny:image");
}
