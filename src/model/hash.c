/* The hash of a model: XXH3 of a list of words, which are its settings and the XXH3 of each piece of its
 * weights. The pieces are fixed, so the threads that hash them leave no trace. */
#include "base/buffer.h"
#include "model/model.h"

#include <xxhash.h>

enum {
    PIECE_BYTES = 4 << 20,
    /* Nothing else ever reads the whole of an n-gram table, which may be larger than the host's memory. */
    TABLE_SAMPLE_BYTES = 256 << 20,
    TABLE_PIECE_BYTES = 64 << 10
};

struct piece {
    const uint8_t *bytes;
    size_t n_bytes;
    size_t word; /* where its hash goes */
};

struct hasher {
    struct buffer words;  /* of uint64_t */
    struct buffer pieces; /* of struct piece */
};

static void add_word(struct hasher *hasher, uint64_t word) {
    buffer_append(&hasher->words, &word, sizeof word);
}

static void add_bytes(struct hasher *hasher, const void *bytes, size_t n_bytes) {
    for (size_t done = 0; done < n_bytes; done += PIECE_BYTES) {
        struct piece piece = {(const uint8_t *)bytes + done, MIN(n_bytes - done, PIECE_BYTES),
                              hasher->words.size / sizeof(uint64_t)};
        buffer_append(&hasher->pieces, &piece, sizeof piece);
        add_word(hasher, 0);
    }
}

static void add_vector(struct hasher *hasher, struct vector vector) {
    add_word(hasher, vector.values != NULL);
    add_bytes(hasher, vector.values, (size_t)vector.n_values * sizeof(float));
}

static void add_tensor(struct hasher *hasher, const struct tensor *tensor) {
    add_word(hasher, tensor->type);
    add_word(hasher, tensor->n_windows);
    add_word(hasher, tensor->seed);
    /* A random tensor follows from its seed; one row shows whether the generator has changed. */
    add_bytes(hasher, tensor_row(tensor, 0),
              tensor->n_windows ? tensor_row_bytes(tensor) : tensor_bytes(tensor));
}

static void add_matrix(struct hasher *hasher, const struct matrix_spec *spec) {
    for (int i = 0; i < spec->n_parts; i++) add_tensor(hasher, &spec->parts[i]);
}

/* A large table gives pieces at even steps, from each shard's start. */
static void add_table(struct hasher *hasher, const struct ngram_table *table) {
    add_bytes(hasher, table->multipliers, sizeof table->multipliers);
    add_bytes(hasher, table->head_rows, sizeof table->head_rows);
    add_bytes(hasher, table->head_starts, sizeof table->head_starts);
    if (table->is_fp8) add_bytes(hasher, &table->scale, sizeof table->scale);
    size_t table_bytes = (size_t)ngram_table_rows(table) * ngram_row_bytes(table, table->shards);
    size_t step = CEIL_DIV(table_bytes, TABLE_SAMPLE_BYTES) * TABLE_PIECE_BYTES;
    for (const struct ngram_shard *shard = table->shards; shard < table->shards + table->n_shards; shard++) {
        add_word(hasher, (uint64_t)shard->rows.n_rows);
        if (shard->rows.n_windows) {
            add_tensor(hasher, &shard->rows);
            continue;
        }
        add_word(hasher, shard->rows.type);
        size_t n_bytes = (size_t)shard->rows.n_rows * ngram_row_bytes(table, shard);
        for (size_t start = 0; start < n_bytes; start += step)
            add_bytes(hasher, shard->rows.data + start, MIN(n_bytes - start, TABLE_PIECE_BYTES));
    }
}

static void add_config(struct hasher *hasher, const struct model_config *config) {
    const struct attention_shape *attention = &config->attention;
    const struct rope_config *rope = &config->rope;
    const double settings[] = {config->n_layers,          config->hidden_size,
                               config->ffn_size,          config->n_vocab,
                               config->epsilon,           config->gdn.n_key_heads,
                               config->gdn.n_value_heads, config->gdn.tiled,
                               attention->n_heads,        attention->n_kv_heads,
                               attention->head_size,      attention->rope_size,
                               attention->gated,          rope->theta,
                               rope->yarn_factor,         rope->yarn_factor > 1 ? rope->original_context : 0};
    add_word(hasher, XXH3_64bits(settings, sizeof settings));
    if (!config->moe.n_experts) return;
    const struct moe_shape *moe = &config->moe;
    const struct ngram_config *ngrams = &config->ngrams;
    const int32_t sparse_settings[] = {moe->n_experts,
                                       moe->n_chosen,
                                       moe->ffn_size,
                                       moe->softmax_over_all,
                                       config->gdn.sigmoid_gate,
                                       attention->n_kept_blocks,
                                       config->hc.rank,
                                       config->hc.ple_taps,
                                       ngrams->size,
                                       ngrams->heads_per_size,
                                       ngrams->row_width,
                                       ngrams->eos};
    add_word(hasher, XXH3_64bits(sparse_settings, sizeof sparse_settings));
}

static void add_layer(struct hasher *hasher, const struct layer_weights *layer) {
    const struct experts_spec *experts = &layer->experts;
    add_word(hasher, layer->kind);
    /* A dense layer has no vector after K_NORM. */
    for (int i = 0; i < (experts->gate ? N_LAYER_VECTORS : K_NORM + 1); i++)
        add_vector(hasher, layer->vectors[i]);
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
    const struct piece *piece = (const struct piece *)hasher->pieces.data + index;
    ((uint64_t *)hasher->words.data)[piece->word] = XXH3_64bits(piece->bytes, piece->n_bytes);
}

idem_status model_hash(const idem_model *model, struct pool *pool, uint64_t *hash, idem_error *err) {
    struct hasher hasher = {0};
    add_config(&hasher, &model->config);
    add_matrix(&hasher, &model->embedding);
    add_word(&hasher, model->tied);
    if (!model->tied) add_matrix(&hasher, &model->head);
    add_vector(&hasher, model->final.vectors[MIXER_NORM]);
    add_matrix(&hasher, &model->final.matrices[MIXER_HC_DOWN]);
    add_matrix(&hasher, &model->final.matrices[MIXER_HC_UP]);
    for (int i = 0; i < model->config.n_layers; i++) add_layer(&hasher, &model->layers[i]);

    bool failed = hasher.words.failed || hasher.pieces.failed;
    if (!failed) {
        pool_run(pool, hash_piece, &hasher, (int)(hasher.pieces.size / sizeof(struct piece)));
        *hash = XXH3_64bits(hasher.words.data, hasher.words.size);
    }
    buffer_free(&hasher.words);
    buffer_free(&hasher.pieces);
    return failed ? FAIL_NO_MEMORY(err, "hashing the model") : IDEM_OK;
}
