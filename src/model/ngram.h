/* The table of hashed n-gram embeddings (PLE). It stays on the host, in its mapped files: a token reads a few
 * short rows of it, which follow from the token ids alone. */
#ifndef IDEM_MODEL_NGRAM_H
#define IDEM_MODEL_NGRAM_H

#include "backend/backend.h"

enum { MAX_NGRAM_SIZE = 8, MAX_NGRAM_HEADS = 64, MAX_NGRAM_WIDTH = 4096, MAX_PLE_TAPS = 8 };

struct ngram_config {
    int size;           /* of the longest n-gram; 0 in a model without a table */
    int heads_per_size; /* rows that a token reads for each size from 2 up */
    int row_width;
    int32_t eos; /* hides the tokens before it, and stands for those before the first */
};

static inline int ngram_heads(const struct ngram_config *config) {
    return (config->size - 1) * config->heads_per_size;
}
/* Of a token's embedding: its rows, end to end. */
static inline int ngram_width(const struct ngram_config *config) {
    return ngram_heads(config) * config->row_width;
}

struct ngram_shard {
    struct tensor rows; /* of an FP8 table: a byte a value, whatever its type says */
    int64_t first_row;
};

struct ngram_table {
    int64_t multipliers[MAX_NGRAM_SIZE];
    int64_t head_rows[MAX_NGRAM_HEADS], head_starts[MAX_NGRAM_HEADS];
    struct ngram_shard *shards;
    int n_shards;
    bool is_fp8; /* E4M3, times `scale` */
    float scale;
};

static inline int64_t ngram_table_rows(const struct ngram_table *table) {
    const struct ngram_shard *last = &table->shards[table->n_shards - 1];
    return last->first_row + last->rows.n_rows;
}
static inline size_t ngram_row_bytes(const struct ngram_table *table, const struct ngram_shard *shard) {
    return table->is_fp8 ? (size_t)shard->rows.n_cols : tensor_row_bytes(&shard->rows);
}
static inline size_t ngram_shard_bytes(const struct ngram_table *table, const struct ngram_shard *shard) {
    return (size_t)shard->rows.n_rows * ngram_row_bytes(table, shard);
}

/* The multipliers and heads that the model's makers derive for its first table. The heads' numbers of rows
 * are the primes from `base` up, and it returns their sum. */
int64_t ngram_make_constants(const struct ngram_config *config, int n_vocab, int64_t base, uint64_t seed,
                             struct ngram_table *table);
/* The row of each head for the token at `position` of a sequence. */
void ngram_find_rows(const struct ngram_config *config, const struct ngram_table *table,
                     const int32_t *sequence, int position, int64_t rows[MAX_NGRAM_HEADS]);

/* `sequences` has the tokens of each span's sequence, from position 0 on. */

/* Has the system start reading the batch's rows from the disk, all at once, and does not wait for them. */
void ngram_prefetch(const struct ngram_config *config, const struct ngram_table *table,
                    const struct batch *batch, const int32_t *const *sequences, struct pool *pool);
/* Writes the batch's embeddings as host activations [n_rows][ngram_width] of a float type. */
void ngram_embed(const struct ngram_config *config, const struct ngram_table *table,
                 const struct batch *batch, const int32_t *const *sequences, struct pool *pool,
                 enum tensor_type type, void *out);

#endif
