/* The hash of a model: XXH3 of a list of words, which are its settings and the XXH3 of each piece of its
 * weights. The pieces are fixed, so the threads that hash them leave no trace. */
#include <string.h>
#include <xxhash.h>

#include "base/buffer.h"
#include "model/digest_cache.h"
#include "text/tokenizer/digest.h"

enum { PIECE_BYTES = 4 << 20 };

struct hashed_piece {
    const uint8_t *bytes;
    size_t n_bytes;
    size_t word; /* where its hash goes */
};

struct hasher {
    struct buffer words;  /* of uint64_t */
    struct buffer pieces; /* of struct hashed_piece */
};

static void add_word(struct hasher *hasher, uint64_t word) {
    buffer_append(&hasher->words, &word, sizeof word);
}

#define ADD_SETTINGS(hasher, ...)                                                                            \
    add_word(hasher, XXH3_64bits((const double[]){__VA_ARGS__}, sizeof((const double[]){__VA_ARGS__})))

static void add_bytes(struct hasher *hasher, const void *bytes, size_t n_bytes) {
    for (size_t done = 0; done < n_bytes; done += PIECE_BYTES) {
        struct hashed_piece piece = {(const uint8_t *)bytes + done, MIN(n_bytes - done, PIECE_BYTES),
                                     hasher->words.size / sizeof(uint64_t)};
        buffer_append(&hasher->pieces, &piece, sizeof piece);
        add_word(hasher, 0);
    }
}

static void add_vector(struct hasher *hasher, struct vector vector) {
    add_word(hasher, vector.values != NULL);
    add_bytes(hasher, vector.values, (size_t)vector.n_values * sizeof(float));
}

static void add_split(struct hasher *hasher, const struct split_matrix *matrix, int first_row) {
    ADD_SETTINGS(hasher, matrix->layout, matrix->scale_type, matrix->group_rows, matrix->group_cols,
                 matrix->factor, matrix->zero_excess, first_row);
    add_bytes(hasher, matrix->codes.data, matrix->codes.size);
    add_bytes(hasher, matrix->scales.data, matrix->scales.size);
    add_bytes(hasher, matrix->zeros.data, matrix->zeros.size);
}

static void add_tensor(struct hasher *hasher, const struct tensor *tensor) {
    add_word(hasher, tensor->type);
    if (tensor->split) {
        add_split(hasher, tensor->split, tensor->first_row);
        return;
    }
    add_word(hasher, tensor->n_windows);
    add_word(hasher, tensor->seed);
    /* A random tensor follows from its seed; one row shows whether the generator has changed. */
    add_bytes(hasher, tensor_row(tensor, 0),
              tensor->n_windows ? tensor_row_bytes(tensor) : tensor_bytes(tensor));
}

static void add_matrix(struct hasher *hasher, const struct matrix_spec *spec) {
    for (int i = 0; i < spec->n_parts; i++) add_tensor(hasher, &spec->parts[i]);
}

static void add_config(struct hasher *hasher, const struct model_config *config) {
    const struct gdn_shape *gdn = &config->gdn;
    const struct attention_shape *attention = &config->attention;
    const struct rope_config *rope = &config->rope;
    const struct moe_shape *moe = &config->moe;
    const struct ngram_config *ngrams = &config->ngrams;
    ADD_SETTINGS(hasher, config->n_layers, config->hidden_size, config->ffn_size, config->n_vocab,
                 config->epsilon);
    ADD_SETTINGS(hasher, gdn->n_key_heads, gdn->n_value_heads, gdn->tiled, gdn->sigmoid_gate);
    ADD_SETTINGS(hasher, attention->n_heads, attention->n_kv_heads, attention->head_size,
                 attention->rope_size, attention->gated);
    ADD_SETTINGS(hasher, attention->n_kept_blocks, config->index.n_heads, config->index.head_size,
                 config->index.block_tokens);
    ADD_SETTINGS(hasher, rope->theta, rope->yarn_factor, rope->yarn_factor > 1 ? rope->original_context : 0);
    ADD_SETTINGS(hasher, moe->n_experts, moe->n_chosen, moe->ffn_size, moe->softmax_over_all);
    ADD_SETTINGS(hasher, config->hc.n_streams, config->hc.rank, config->hc.ple_taps);
    ADD_SETTINGS(hasher, ngrams->size, ngrams->heads_per_size, ngrams->row_width, ngrams->eos);
}

/* All but the rows, unless those are random. */
static void add_table(struct hasher *hasher, const struct ngram_table *table) {
    add_bytes(hasher, table->multipliers, sizeof table->multipliers);
    add_bytes(hasher, table->head_rows, sizeof table->head_rows);
    add_bytes(hasher, table->head_starts, sizeof table->head_starts);
    ADD_SETTINGS(hasher, table->is_fp8, table->scale, table->shards->rows.type,
                 (double)ngram_table_rows(table));
    if (table->shards->rows.n_windows) add_tensor(hasher, &table->shards->rows);
}

static void add_layer(struct hasher *hasher, const struct layer_weights *layer) {
    const struct experts_spec *experts = &layer->experts;
    add_word(hasher, layer->kind);
    for (int i = 0; i < N_LAYER_VECTORS; i++) add_vector(hasher, layer->vectors[i]);
    for (int i = 0; i < N_LAYER_MATRICES; i++) add_matrix(hasher, &layer->matrices[i]);
    for (int i = 0; experts->gate && i < experts->shape.n_experts; i++) {
        add_tensor(hasher, &experts->gate[i]);
        add_tensor(hasher, &experts->up[i]);
        add_tensor(hasher, &experts->down[i]);
    }
    if (layer->ngrams) add_table(hasher, layer->ngrams);
}

static void hash_piece(void *context, int index, int thread) {
    (void)thread;
    struct hasher *hasher = context;
    const struct hashed_piece *piece = (const struct hashed_piece *)hasher->pieces.data + index;
    ((uint64_t *)hasher->words.data)[piece->word] = XXH3_64bits(piece->bytes, piece->n_bytes);
}

/* Hashes what was added, and frees the hasher. */
static idem_status finish(struct hasher *hasher, const idem_model *model, struct pool *pool, uint64_t *hash,
                          idem_error *err) {
    bool failed = hasher->words.failed || hasher->pieces.failed;
    if (!failed) {
        pool_run(pool, hash_piece, hasher, (int)(hasher->pieces.size / sizeof(struct hashed_piece)));
        *hash = XXH3_64bits(hasher->words.data, hasher->words.size);
    }
    buffer_free(&hasher->words);
    buffer_free(&hasher->pieces);
    return failed ? FAIL_NO_MEMORY(err, "hashing the model") : model_check_files(model, err);
}

/* Nothing else ever reads the whole of a table, which may be larger than the host's memory. */
static idem_status digest_rows(const idem_model *model, const struct ngram_table *table, struct pool *pool,
                               uint64_t *digest, idem_error *err) {
    struct digest_entry entry;
    if (digest_cache_find(model, table, &entry, digest)) return model_check_files(model, err);
    struct hasher hasher = {0};
    for (const struct ngram_shard *shard = table->shards; shard < table->shards + table->n_shards; shard++)
        add_bytes(&hasher, shard->rows.data, ngram_shard_bytes(table, shard));
    TRY(finish(&hasher, model, pool, digest, err));
    digest_cache_keep(&entry, *digest);
    return IDEM_OK;
}

idem_status model_hash(const idem_model *model, struct pool *pool, uint64_t *hash, idem_error *err) {
    struct hasher hasher = {0};
    add_config(&hasher, &model->config);
    add_matrix(&hasher, &model->embedding);
    add_word(&hasher, model->tied);
    if (!model->tied) add_matrix(&hasher, &model->head);
    add_layer(&hasher, &model->final);
    for (int i = 0; i < model->config.n_layers; i++) add_layer(&hasher, &model->layers[i]);
    TRY(finish(&hasher, model, pool, hash, err));

    for (int i = 0; i < model->config.n_layers; i++) {
        const struct ngram_table *table = model->layers[i].ngrams;
        if (!table || table->shards->rows.n_windows) continue;
        uint64_t digest;
        TRY(digest_rows(model, table, pool, &digest, err));
        *hash = XXH3_64bits_withSeed(&digest, sizeof digest, *hash);
    }
    return IDEM_OK;
}

idem_status model_tower_hash(const idem_model *model, struct pool *pool, uint64_t *hash, idem_error *err) {
    const struct tower *tower = model->tower;
    *hash = 0;
    if (!tower) return IDEM_OK;
    struct hasher hasher = {0};
    ADD_SETTINGS(&hasher, tower->shape.n_heads, tower->limits.min_pixels, tower->limits.max_pixels,
                 tower->pad_id, model->config.rope.side_pairs[0], model->config.rope.side_pairs[1]);
    for (int i = 0; i <= tower->n_layers; i++) add_layer(&hasher, &tower->layers[i]);
    return finish(&hasher, model, pool, hash, err);
}

/* ---- Text ---- */

/* NULL counts as empty. */
static void add_text(uint64_t *hash, const char *text) {
    *hash = XXH3_64bits_withSeed(text, text ? strlen(text) : 0, *hash);
}

/* Jinja reads a line's end alike however it was saved. */
static void add_lines(uint64_t *hash, const char *text) {
    while (text && *text) {
        size_t length = strcspn(text, "\r\n");
        bool is_ended = text[length] != '\0';
        *hash = XXH3_64bits_withSeed(text, length, *hash + is_ended);
        text += length + (strncmp(text + length, "\r\n", 2) == 0 ? 2 : is_ended);
    }
}

uint64_t model_text_hash(const idem_model *model) {
    const idem_model_info *info = &model->info;
    const double defaults[] = {info->temperature,
                               info->top_p,
                               info->top_k,
                               info->min_p,
                               info->repetition_penalty,
                               info->presence_penalty,
                               info->frequency_penalty,
                               info->max_context};
    const uint64_t parts[] = {XXH3_64bits(defaults, sizeof defaults), model->decision_head_hash,
                              model->tokenizer ? tokenizer_digest(model->tokenizer) : 0};
    uint64_t hash = XXH3_64bits(parts, sizeof parts);
    for (int32_t id = 0; id < model->config.n_vocab; id++)
        if (model_is_stop_token(model, id)) hash = XXH3_64bits_withSeed(&id, sizeof id, hash);
    add_lines(&hash, info->chat_template);
    add_text(&hash, info->eos_token);
    add_text(&hash, info->bos_token);
    add_text(&hash, info->pad_token);
    add_text(&hash, info->closing_token);
    return hash;
}
