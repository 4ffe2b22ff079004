/* A fingerprint reads WEIGHTS-TEXT/nNUMERICS/DEVICE/MATH/kv-KV. The logits of a text depend on all but TEXT,
 * which also covers the vision tower. */
#include "engine/fingerprint.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "base/numerics.h"
#include "engine/devices.h"
#include "grammar/xgrammar.h"

static uint64_t hash_text(const idem_model *model, uint64_t tower_hash) {
    /* The code that renders prompts, constrains replies and parses them can change without moving a logit. */
    const char *const versions[] = {IDEM_VERSION, xgrammar_version() ? xgrammar_version() : "no XGrammar"};
    uint64_t hash = model_text_hash(model) ^ tower_hash;
    for (size_t i = 0; i < COUNT_OF(versions); i++)
        hash = XXH3_64bits_withSeed(versions[i], strlen(versions[i]), hash);
    return hash;
}

/* What decides the bits is the kind of device that runs each layer. */
static uint64_t hash_kinds(const struct pipeline *pipeline) {
    uint64_t hash = 0;
    for (const struct rank *rank = pipeline->ranks; rank <= pipeline_last(pipeline); rank++)
        for (int i = 0; i < rank->model.config.n_layers; i++)
            hash = XXH3_64bits_withSeed(rank->backend->kind, strlen(rank->backend->kind), hash);
    return hash;
}

idem_status fingerprint_make(const idem_model *model, const struct pipeline *pipeline,
                             char fingerprint[IDEM_FINGERPRINT_SIZE], idem_error *err) {
    const struct backend *backend = pipeline->ranks[0].backend;
    char kind[sizeof backend->kind];
    memcpy(kind, backend->kind, sizeof kind);
    if (devices_are_mixed(pipeline)) snprintf(kind, sizeof kind, "mixed-%016" PRIx64, hash_kinds(pipeline));
    uint64_t hash, tower_hash;
    TRY(model_hash(model, backend->pool, &hash, err));
    TRY(model_tower_hash(model, backend->pool, &tower_hash, err));
    snprintf(fingerprint, IDEM_FINGERPRINT_SIZE, "%016" PRIx64 "-%016" PRIx64 "/n%d/%s/%s/kv-%s", hash,
             hash_text(model, tower_hash), NUMERICS_VERSION, kind, math_name(backend->math),
             kv_name(backend));
    return IDEM_OK;
}

static idem_status describe(const idem_model *model, const idem_engine_options *options,
                            struct pipeline *pipeline, char *fingerprint, idem_error *err) {
    TRY(devices_open(model, options, pipeline, err));
    if (devices_are_mixed(pipeline)) {
        size_t available[IDEM_MAX_DEVICES];
        devices_available(pipeline, available);
        TRY(devices_split(model, options, available, pipeline, err));
    }
    return fingerprint_make(model, pipeline, fingerprint, err);
}

idem_status idem_fingerprint(const idem_model *model, const idem_engine_options *options,
                             char fingerprint[IDEM_FINGERPRINT_SIZE], idem_error *err) {
    fingerprint[0] = '\0';
    struct pipeline pipeline = {0};
    idem_status status = describe(model, options, &pipeline, fingerprint, err);
    pipeline_close(&pipeline);
    return status;
}
