/* Models of seeded random weights. Matrices are windows on small pools (formats/tensor.h), so that a model of
 * any size opens at once. */
#include "base/buffer.h"
#include "base/numerics.h"
#include "model/load/random_types.h"
#include "model/load/tower.h"
#include "text/tokenizer/tokenizer.h"

#include <math.h>
#include <string.h>
#include <strings.h>

enum {
    POOL_BYTES = 8 << 20,
    SMALL_POOL_BYTES = 512 << 10, /* for the tiny shapes, which tests open often */
    GDN_INTERVAL = 4,
    QWEN35_VOCAB = 248320,
    QWEN35_CONTEXT = 262144,
    PLE_LAYER = 1,
    PLE_TAPS = 4,
    NGRAM_SEED = 1234,
    NGRAM_ROWS_MULTIPLE = 128
};

#define MIX_NAME "Q4_K_M"

/* What Flash-Next adds to a mixture of experts. */
struct next_shape {
    int rank, budget;
    struct ngram_config ngrams;
    int least_head_rows;
};

static const struct next_shape FLASH_NEXT = {320, 2048, {3, 8, 160, 248044}, 20000000};
static const struct next_shape TINY_NEXT = {32, 16, {3, 2, 32, 1}, 1000};

static const struct tower SMALL_TOWER = {{12, 64}, 12, 3072, .limits = QWEN_IMAGE_LIMITS};
static const struct tower MEDIUM_TOWER = {{16, 64}, 24, 4096, .limits = QWEN_IMAGE_LIMITS};
static const struct tower LARGE_TOWER = {{16, 72}, 27, 4304, .limits = QWEN_IMAGE_LIMITS};
static const struct tower TINY_TOWER = {{2, 72}, 2, 88, .limits = {4 * TOKEN_PIXELS, 128 * TOKEN_PIXELS}};
static const struct tower TINY_MOE_TOWER = {{1, 64}, 1, 64, .limits = {4 * TOKEN_PIXELS, 128 * TOKEN_PIXELS}};

struct random_shape {
    const char *name;
    int n_layers, hidden_size, ffn_size, n_heads, n_kv_heads;
    int n_gdn_key_heads, n_gdn_value_heads; /* 0 for a Llama */
    int n_vocab, context;
    bool tied;
    int n_experts, n_chosen; /* each is as large as the shared one */
    const struct next_shape *next;
    const struct tower *tower;
};

static const struct random_shape SHAPES[] = {
    {"0.8b", 24, 1024, 3584, 8, 2, 16, 16, QWEN35_VOCAB, QWEN35_CONTEXT, true, 0, 0, NULL, &SMALL_TOWER},
    {"2b", 24, 2048, 6144, 8, 2, 16, 16, QWEN35_VOCAB, QWEN35_CONTEXT, true, 0, 0, NULL, &MEDIUM_TOWER},
    {"4b", 32, 2560, 9216, 16, 4, 16, 32, QWEN35_VOCAB, QWEN35_CONTEXT, true, 0, 0, NULL, &MEDIUM_TOWER},
    {"9b", 32, 4096, 12288, 16, 4, 16, 32, QWEN35_VOCAB, QWEN35_CONTEXT, false, 0, 0, NULL, &LARGE_TOWER},
    {"27b", 64, 5120, 17408, 24, 4, 16, 48, QWEN35_VOCAB, QWEN35_CONTEXT, false, 0, 0, NULL, &LARGE_TOWER},
    {"35b-a3b", 40, 2048, 512, 16, 2, 16, 32, QWEN35_VOCAB, QWEN35_CONTEXT, false, 256, 8, NULL,
     &LARGE_TOWER},
    {"flash-next", 48, 2560, 640, 24, 2, 16, 48, QWEN35_VOCAB, QWEN35_CONTEXT, false, 512, 10, &FLASH_NEXT,
     &LARGE_TOWER},
    {"tiny", 4, 256, 512, 4, 2, 2, 6, 1000, 8192, false, 0, 0, NULL, &TINY_TOWER},
    {"tiny-plain", 2, 256, 512, 6, 2, 0, 0, 1000, 8192, true, 0, 0, NULL, NULL},
    {"tiny-moe", 2, 256, 256, 2, 1, 1, 2, 1000, 8192, false, 12, 3, NULL, &TINY_MOE_TOWER},
    {"tiny-next", 3, 256, 64, 3, 1, 1, 2, 1000, 8192, false, 12, 3, &TINY_NEXT, &TINY_TOWER},
};

struct random_pool {
    struct tensor tensor;
    float deviation;
    struct random_pool *next;
};

struct weight_generator {
    idem_model *model;
    const struct random_shape *shape;
    struct type_mix mix;
    size_t pool_bytes;
    struct random_pool *pools;
};

/* ---- NAME[:TYPE] ---- */

static bool find_type(const char *name, enum tensor_type *type) {
    for (uint32_t id = 0; id < TYPE_ID_LIMIT; id++) {
        if (!type_info(id) || strcasecmp(type_info(id)->name, name) != 0) continue;
        *type = (enum tensor_type)id;
        return true;
    }
    return false;
}

static idem_status refuse_choice(const char *text, const char *what, struct buffer *choices,
                                 idem_error *err) {
    error_set(err, IDEM_ERR_ARGUMENT, "%s: no such %s; choose from%s", text, what,
              choices->failed ? " those in docs/guide/models.md" : choices->data);
    buffer_free(choices);
    return IDEM_ERR_ARGUMENT;
}

static idem_status parse_shape(const char *text, const struct random_shape **out, idem_error *err) {
    size_t size = strcspn(text, ":");
    for (size_t i = 0; i < COUNT_OF(SHAPES); i++) {
        *out = &SHAPES[i];
        if (strlen(SHAPES[i].name) == size && !strncasecmp(SHAPES[i].name, text, size)) return IDEM_OK;
    }
    struct buffer choices = {0};
    for (size_t i = 0; i < COUNT_OF(SHAPES); i++) buffer_printf(&choices, " %s", SHAPES[i].name);
    return refuse_choice(text, "shape in this version", &choices, err);
}

static idem_status parse_type(const char *text, struct weight_generator *generator, idem_error *err) {
    const char *colon = strchr(text, ':'), *name = colon ? colon + 1 : "BF16";
    if (!strcasecmp(name, MIX_NAME)) {
        generator->mix = (struct type_mix){TYPE_Q4_K, TYPE_Q6_K};
        return IDEM_OK;
    }
    if (find_type(name, &generator->mix.type)) {
        generator->mix.fine_type = generator->mix.type;
        return IDEM_OK;
    }
    struct buffer choices = {0};
    for (uint32_t id = 0; id < TYPE_ID_LIMIT; id++)
        if (type_info(id)) buffer_printf(&choices, " %s", type_info(id)->name);
    buffer_append_text(&choices, " " MIX_NAME);
    return refuse_choice(text, "type", &choices, err);
}

/* ---- Weights ---- */

static uint64_t weight_seed(struct weight weight) {
    return random_bits((uint64_t)weight.role, ((uint64_t)weight.expert << 32) + (uint64_t)weight.layer + 1);
}

/* 1 / sqrt(n_cols) keeps a product's output as large as its input. Random mixers average over the context, so
 * their outputs make all tokens alike. Routers and indexers must see tokens that differ, or they would choose
 * the same for all: there the embedding is large enough to stay in front. */
static float choose_deviation(const struct weight_generator *generator, struct weight weight) {
    const struct model_config *config = &generator->model->config;
    if (weight.role == ROLE_EMBEDDING && config->moe.n_experts) return sqrtf((float)config->n_layers);
    return weight.role == ROLE_NGRAM_TABLE ? 1 : 1 / sqrtf((float)weight.n_cols);
}

static const struct tensor *find_pool(struct weight_generator *generator, struct weight weight) {
    enum tensor_type type = random_weight_type(generator->model, generator->mix, weight);
    float deviation = choose_deviation(generator, weight);
    struct random_pool *pool = generator->pools;
    for (; pool; pool = pool->next)
        if (pool->tensor.type == type && pool->tensor.n_cols == weight.n_cols && pool->deviation == deviation)
            return &pool->tensor;
    const struct type_info *info = type_info(type);
    size_t n_windows = generator->pool_bytes / (size_t)info->block_bytes;
    size_t n_blocks = n_windows - 1 + (size_t)(weight.n_cols / info->block_values);
    uint8_t *blocks = model_alloc(generator->model, n_blocks * (size_t)info->block_bytes);
    pool = model_alloc(generator->model, sizeof *pool);
    if (!blocks || !pool) return NULL;
    type_randomize(type, (uint64_t)weight.n_cols, deviation, n_blocks, blocks);
    *pool = (struct random_pool){
        {.type = type, .n_cols = weight.n_cols, .data = blocks, .n_windows = (uint32_t)n_windows},
        deviation,
        generator->pools};
    generator->pools = pool;
    return &pool->tensor;
}

static idem_status make_matrix(void *context, struct weight weight, struct tensor *out, idem_error *err) {
    const struct tensor *pool = find_pool(context, weight);
    if (!pool) return FAIL_NO_MEMORY(err, "random weights");
    *out = *pool;
    out->n_rows = weight.n_rows;
    out->seed = weight_seed(weight);
    return IDEM_OK;
}

static idem_status make_table(void *context, int layer, struct ngram_table *table, idem_error *err) {
    const struct weight_generator *generator = context;
    const struct model_config *config = &generator->model->config;
    int n_rows = (int)ngram_make_constants(&config->ngrams, config->n_vocab,
                                           generator->shape->next->least_head_rows, NGRAM_SEED, table);
    table->shards = model_alloc(generator->model, sizeof *table->shards);
    if (!table->shards) return FAIL_NO_MEMORY(err, "random weights");
    table->n_shards = 1;
    struct weight weight = {ROLE_NGRAM_TABLE, layer, ROUND_UP(n_rows, NGRAM_ROWS_MULTIPLE),
                            config->ngrams.row_width, 0};
    return make_matrix(context, weight, &table->shards->rows, err);
}

static float vector_value(struct weight weight, uint64_t seed, int index) {
    float normal = random_normal(seed, (uint64_t)index);
    switch (weight.role) {
    case ROLE_GDN_CONV:
    case ROLE_PLE_CONV: return 0.5f * normal;
    case ROLE_GDN_DT_BIAS: return 0.5f * normal - 0.5f;
    /* Across the heads, memories from about a thousand tokens down to less than one. */
    case ROLE_GDN_DECAY:
        return (float)-fixed_exp(-7 + 9 * (index + random_unit(seed, (uint64_t)index)) / weight.n_cols);
    /* These set the deviations of the logits and of the attention scores. */
    case ROLE_FINAL_NORM:
    case ROLE_DRAFT_NORM:
    case ROLE_Q_NORM: return 2 + 0.2f * normal;
    case ROLE_DRAFT_HC_NORM:
    case ROLE_FINAL_HC_NORM: return 4 + 0.4f * normal;
    default: return 1 + 0.1f * normal;
    }
}

static idem_status make_vector(void *context, struct weight weight, float *values, idem_error *err) {
    (void)context;
    (void)err;
    uint64_t seed = weight_seed(weight);
    for (int i = 0; i < weight.n_rows * weight.n_cols; i++) values[i] = vector_value(weight, seed, i);
    return IDEM_OK;
}

static struct weight tower_as_weight(struct tower_weight weight) {
    return (struct weight){ROLE_TOWER, weight.layer, weight.n_rows, weight.n_cols,
                           2 * (int)weight.part + weight.is_bias};
}

static idem_status make_tower_matrix(void *context, struct tower_weight weight, struct tensor *out,
                                     idem_error *err) {
    return make_matrix(context, tower_as_weight(weight), out, err);
}

/* The table of places is large, and so repeats itself. */
static idem_status make_tower_vector(void *context, struct tower_weight weight, float *values,
                                     idem_error *err) {
    (void)context, (void)err;
    enum { PERIOD = 10007 };
    uint64_t seed = weight_seed(tower_as_weight(weight));
    bool is_scale = weight.n_rows == 1 && !weight.is_bias;
    for (int i = 0; i < weight.n_rows * weight.n_cols; i++)
        values[i] =
            i < PERIOD ? (float)is_scale + 0.1f * random_normal(seed, (uint64_t)i) : values[i - PERIOD];
    return IDEM_OK;
}

/* Towers are published in floats. */
static idem_status add_tower(struct loader *loader, struct weight_generator generator, idem_error *err) {
    if (!generator.shape->tower || !loader_wants_own_tower(loader)) return IDEM_OK;
    if (!type_is_float(generator.mix.type)) generator.mix = (struct type_mix){TYPE_BF16, TYPE_BF16};
    generator.pool_bytes = SMALL_POOL_BYTES;
    generator.pools = NULL;
    return model_fill_tower(loader, *generator.shape->tower, "random model",
                            &(struct tower_source){make_tower_matrix, make_tower_vector, &generator}, err);
}

static void configure(const struct random_shape *sizes, struct loader *loader) {
    bool hybrid = sizes->n_gdn_key_heads;
    enum architecture_id id = sizes->next        ? ARCHITECTURE_FLASH_NEXT
                              : sizes->n_experts ? ARCHITECTURE_QWEN35_MOE
                              : hybrid           ? ARCHITECTURE_QWEN35
                                                 : ARCHITECTURE_LLAMA;
    loader->architecture = &ARCHITECTURES[id];
    idem_model *model = loader->model;
    model->tied = sizes->tied;
    struct model_config *config = &model->config;
    *config = (struct model_config){
        .n_layers = sizes->n_layers,
        .hidden_size = sizes->hidden_size,
        .ffn_size = sizes->ffn_size,
        .n_vocab = sizes->n_vocab,
        .max_context = sizes->context,
        .epsilon = 1e-6f,
        .gdn = {.n_key_heads = sizes->n_gdn_key_heads, .n_value_heads = sizes->n_gdn_value_heads},
        .attention = {sizes->n_heads, sizes->n_kv_heads, .head_size = hybrid ? 256 : 64, .rope_size = 64},
        .rope = {.theta = hybrid ? 1e7 : 1e5, .yarn_factor = 1},
    };
    if (sizes->n_experts)
        config->moe = (struct moe_shape){sizes->n_experts, sizes->n_chosen, .ffn_size = sizes->ffn_size};
    if (!sizes->next) return;
    config->gdn.sigmoid_gate = true;
    config->attention.n_kept_blocks = sizes->next->budget / QSA_BLOCK;
    config->index = (struct index_shape){QSA_HEADS, QSA_HEAD_SIZE, QSA_BLOCK};
    config->hc = (struct hc_shape){.rank = sizes->next->rank, .ple_taps = PLE_TAPS, .n_streams = HC_WIDTH};
    config->ngrams = sizes->next->ngrams;
}

idem_status load_random(struct loader *loader, const char *shape, idem_error *err) {
    idem_model *model = loader->model;
    struct weight_generator generator = {.model = model};
    TRY(parse_shape(shape, &generator.shape, err));
    TRY(parse_type(shape, &generator, err));
    const struct random_shape *sizes = generator.shape;
    generator.pool_bytes = sizes->n_vocab == QWEN35_VOCAB ? POOL_BYTES : SMALL_POOL_BYTES;

    configure(sizes, loader);
    TRY(model_add_layers(model, sizes->n_gdn_key_heads ? MIN(GDN_INTERVAL, sizes->n_layers) : 1, err));
    if (sizes->next) TRY(model_add_ngrams(model, shape, PLE_LAYER, err));
    TRY(model_settle_config(loader, shape, err));
    const struct weight_source source = {make_matrix, make_vector, make_table, &generator};
    TRY(model_fill_weights(loader, &source, err));
    if (loader_wants_own_draft(loader)) TRY(model_fill_draft(loader, &source, err));
    struct tokenizer *tokenizer;
    TRY(tokenizer_open_bytes(sizes->n_vocab, &tokenizer, err));
    model_set_tokenizer(model, tokenizer);
    return add_tower(loader, generator, err);
}
