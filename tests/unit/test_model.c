/* Random models and the model hash. */
#include "model/model.h"
#include "unit.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static idem_model *open_random(const char *shape, double yarn_factor) {
    idem_model *model;
    idem_error err;
    if (idem_model_open_random(shape, &(idem_model_options){.yarn_factor = yarn_factor}, &model, &err))
        fail_msg("%s", err.message);
    return model;
}

static uint64_t hash_with(const idem_model *model, int n_threads) {
    struct pool *pool;
    uint64_t hash;
    assert_int_equal(pool_open(n_threads, &pool, NULL), IDEM_OK);
    assert_int_equal(model_hash(model, pool, &hash, NULL), IDEM_OK);
    pool_close(pool);
    return hash;
}

static void shapes_have_the_published_parameter_counts(void **state) {
    (void)state;
    static const struct {
        const char *shape;
        uint64_t count, unit;
    } PUBLISHED[] = {{"0.8b", 75239, 10000},
                     {"2B:f32", 188, 10000000},
                     {"4b:F16", 421, 10000000},
                     {"9b:q8_0", 895, 10000000},
                     {"27b:f32", 2690, 10000000},
                     {"35b-a3b:q8_0", 35, 1000000000},
                     {"flash-next:f32", 1769, 100000000}};
    for (size_t i = 0; i < COUNT_OF(PUBLISHED); i++) {
        idem_model *model = open_random(PUBLISHED[i].shape, 0);
        const idem_model_info *info = idem_model_describe(model);
        assert_int_equal((info->n_parameters + PUBLISHED[i].unit / 2) / PUBLISHED[i].unit,
                         PUBLISHED[i].count);
        assert_int_equal(info->n_attention_layers, info->n_layers / 4);
        assert_string_equal(info->name, PUBLISHED[i].shape);
        assert_true(info->random && info->has_tokenizer);
        idem_model_close(model);
    }
}

static void assert_whole_blocks(const struct tensor *tensor) {
    assert_int_equal(tensor->n_cols % type_info(tensor->type)->block_values, 0);
}

static void every_type_makes_both_tiny_shapes(void **state) {
    (void)state;
    for (uint32_t id = 0; id < 2 * TYPE_ID_LIMIT; id++) {
        const struct type_info *type = type_info(id / 2);
        if (!type) continue;
        char shape[32];
        snprintf(shape, sizeof shape, "%s:%s", id % 2 ? "tiny" : "tiny-plain", type->name);
        idem_model *model = open_random(shape, 0);
        assert_int_equal(model->weight_kind.type, id / 2);
        assert_memory_equal(model->info.types, type->name, strlen(type->name));
        assert_whole_blocks(model->layers[0].matrices[MIXER_OUT].parts);
        idem_model_close(model);
    }
}

static void the_mix_follows_llama_quantize(void **state) {
    (void)state;
    idem_model *model = open_random("tiny:q4_k_m", 0);
    assert_int_equal(model->embedding.parts[0].type, TYPE_Q4_K);
    assert_int_equal(model->head.parts[0].type, TYPE_Q6_K);
    for (int i = 0; i < 4; i++) {
        const struct layer_weights *layer = &model->layers[i];
        enum tensor_type expected = i < 2 ? TYPE_Q4_K : TYPE_Q6_K;
        assert_int_equal(layer->matrices[MIXER_IN].parts[layer->kind == MIXER_GDN ? 0 : 2].type, expected);
        assert_int_equal(layer->matrices[FFN_OUT].parts[0].type, expected);
        assert_int_equal(layer->matrices[MIXER_IN].parts[1].type, TYPE_Q4_K);
    }
    idem_model_close(model);
}

/* The published file of that name has about 84 GB, of which 28.8 are the table. */
static void flash_next_has_the_size_of_its_file(void **state) {
    (void)state;
    idem_model *model = open_random("flash-next:iq3_s", 0);
    assert_int_equal(model->info.ngram_bytes, 320001536ULL * 90);
    assert_in_range(model->info.weight_bytes + model->info.ngram_bytes, 83000000000, 85000000000);
    assert_int_equal(model->weight_kind.type, TYPE_IQ3_S);
    idem_model_close(model);
}

static void every_type_makes_both_sparse_shapes(void **state) {
    (void)state;
    for (uint32_t id = 0; id < 2 * TYPE_ID_LIMIT; id++) {
        if (!type_info(id / 2)) continue;
        char shape[32];
        snprintf(shape, sizeof shape, "%s:%s", id % 2 ? "tiny-moe" : "tiny-next", type_info(id / 2)->name);
        idem_model *model = open_random(shape, 0);
        const struct layer_weights *layer = &model->layers[0];
        assert_int_equal(layer->experts.gate->type, id / 2);
        assert_whole_blocks(layer->experts.down);
        for (int i = 0; i < N_LAYER_MATRICES; i++)
            if (layer->matrices[i].n_parts) assert_whole_blocks(layer->matrices[i].parts);
        idem_model_close(model);
    }
}

static void bad_shapes_and_factors_are_named(void **state) {
    (void)state;
    static const struct {
        const char *shape;
        double yarn_factor;
        const char *message;
    } CASES[] = {{"", 0, "empty"},          {"tin", 0, "0.8b 2b"},        {"tiny:", 0, "no such type"},
                 {"tiny:q9", 0, "BF16"},    {":f16", 0, "no such shape"}, {"tiny", 0.5, "at least 1"},
                 {"tiny", NAN, "at least"}, {"tiny", 2049, "limit"},      {"tiny", INFINITY, "limit"}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        idem_model *model;
        idem_error err;
        idem_model_options options = {.yarn_factor = CASES[i].yarn_factor};
        assert_int_equal(idem_model_open_random(CASES[i].shape, &options, &model, &err), IDEM_ERR_ARGUMENT);
        assert_null(model);
        if (!strstr(err.message, CASES[i].message)) fail_msg("case %zu: %s", i, err.message);
    }
}

static void hash_follows_shape_type_and_yarn_but_not_threads(void **state) {
    (void)state;
    idem_model *models[] = {open_random("tiny", 0), open_random("tiny:f16", 0), open_random("tiny-plain", 0),
                            open_random("tiny", 2)};
    assert_int_equal(models[3]->info.max_context, 2 * 8192);
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        assert_int_equal(hash_with(models[i], 1), hash_with(models[i], 3));
        for (size_t j = 0; j < i; j++) assert_int_not_equal(hash_with(models[i], 1), hash_with(models[j], 1));
    }
    for (size_t i = 0; i < COUNT_OF(models); i++) idem_model_close(models[i]);
}

static void hash_covers_every_piece_of_a_large_tensor(void **state) {
    (void)state;
    idem_model *model = open_random("tiny:f32", 0);
    struct tensor *head = &model->head.parts[0];
    *head = (struct tensor){.type = TYPE_F32, .n_rows = 9000, .n_cols = 256};
    size_t n_bytes = tensor_bytes(head), offsets[] = {0, (4 << 20) - 1, 4 << 20, n_bytes - 1};
    uint8_t *bytes = calloc(n_bytes, 1);
    assert_non_null(bytes);
    head->data = bytes;
    for (size_t i = 0; i < COUNT_OF(offsets); i++) {
        uint64_t before = hash_with(model, 1);
        assert_int_equal(hash_with(model, 3), before);
        bytes[offsets[i]] = 1;
        assert_int_not_equal(hash_with(model, 1), before);
    }
    free(bytes);
    idem_model_close(model);
}

static void add_squares(void *user, size_t position, const float *logits) {
    (void)position;
    double *sums = user;
    for (int i = 0; i < 1000; i++) sums[0] += (double)logits[i] * logits[i];
    sums[1] += 1000;
}

static void logits_have_a_healthy_spread(void **state) {
    (void)state;
    static const char *const SHAPES[] = {"tiny", "tiny:q4_k_m", "tiny-plain"};
    for (size_t i = 0; i < COUNT_OF(SHAPES); i++) {
        idem_model *model = open_random(SHAPES[i], 0);
        idem_engine *engine;
        idem_job *job;
        double sums[2] = {0};
        int32_t prompt[] = {5, 900, 31, 31, 444, 0, 999, 260};
        idem_request request = {prompt, COUNT_OF(prompt), .prompt_logprobs = true, .on_logits = add_squares,
                                .user = sums};
        idem_engine_options options = {.device = "cpu", .context = 64};
        assert_int_equal(idem_engine_open(model, &options, &engine, NULL), IDEM_OK);
        assert_int_equal(idem_job_open(engine, &request, &job, NULL), IDEM_OK);
        assert_int_equal(idem_job_wait(job, NULL), IDEM_OK);
        double deviation = sqrt(sums[0] / sums[1]);
        if (!(deviation >= 1 && deviation <= 3)) fail_msg("%s: deviation %g", SHAPES[i], deviation);
        idem_job_close(job);
        idem_engine_close(engine);
        idem_model_close(model);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shapes_have_the_published_parameter_counts),
        cmocka_unit_test(every_type_makes_both_tiny_shapes),
        cmocka_unit_test(the_mix_follows_llama_quantize),
        cmocka_unit_test(flash_next_has_the_size_of_its_file),
        cmocka_unit_test(every_type_makes_both_sparse_shapes),
        cmocka_unit_test(bad_shapes_and_factors_are_named),
        cmocka_unit_test(hash_follows_shape_type_and_yarn_but_not_threads),
        cmocka_unit_test(hash_covers_every_piece_of_a_large_tensor),
        cmocka_unit_test(logits_have_a_healthy_spread),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
