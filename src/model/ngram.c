#include "model/ngram.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/half.h"
#include "formats/quant/fp8.h"

enum { TOKENS_PER_TASK = 8, CACHE_LINE = 64 };

static bool is_prime(int64_t n) {
    for (int64_t divisor = 2; divisor * divisor <= n; divisor++)
        if (n % divisor == 0) return false;
    return n >= 2;
}

int64_t ngram_make_constants(const struct ngram_config *config, int n_vocab, int64_t base, uint64_t seed,
                             struct ngram_table *table) {
    uint64_t limit = (uint64_t)(INT64_MAX / n_vocab / 2);
    for (int i = 0; i < config->size; i++) {
        uint64_t bits = random_mix(seed + (uint64_t)(i + 2) * 0x9E3779B97F4A7C15U);
        table->multipliers[i] = (int64_t)(2 * (bits % limit) + 1);
    }
    int64_t n_rows = 0, prime = base;
    for (int head = 0; head < ngram_heads(config); head++, prime++) {
        while (!is_prime(prime)) prime++;
        table->head_starts[head] = n_rows;
        table->head_rows[head] = prime;
        n_rows += prime;
    }
    return n_rows;
}

void ngram_find_rows(const struct ngram_config *config, const struct ngram_table *table,
                     const int32_t *sequence, int position, int64_t rows[MAX_NGRAM_HEADS]) {
    uint64_t mix = (uint64_t)sequence[position] * (uint64_t)table->multipliers[0];
    bool is_hidden = false;
    for (int back = 1, head = 0; back < config->size; back++) {
        is_hidden = is_hidden || back > position || sequence[position - back] == config->eos;
        int32_t token = is_hidden ? config->eos : sequence[position - back];
        mix ^= (uint64_t)token * (uint64_t)table->multipliers[back];
        for (int i = 0; i < config->heads_per_size; i++, head++)
            rows[head] = table->head_starts[head] + (int64_t)(mix % (uint64_t)table->head_rows[head]);
    }
}

struct ngram_lookup {
    const struct ngram_config *config;
    const struct ngram_table *table;
    const struct batch *batch;
    const int32_t *const *sequences;
    enum tensor_type type;
    uint8_t *out;
};

struct stored_row {
    const uint8_t *bytes;
    size_t n_bytes;
    enum tensor_type type;
};

static struct stored_row locate(const struct ngram_table *table, int64_t row) {
    const struct ngram_shard *shard = table->shards;
    for (int n_left = table->n_shards; n_left > 1; n_left -= n_left / 2)
        if (shard[n_left / 2].first_row <= row) shard += n_left / 2;
    int index = (int)(row - shard->first_row);
    size_t n_bytes = ngram_row_bytes(table, shard);
    const uint8_t *bytes =
        table->is_fp8 ? shard->rows.data + (size_t)index * n_bytes : tensor_row(&shard->rows, index);
    return (struct stored_row){bytes, n_bytes, shard->rows.type};
}

static void locate_token(const struct ngram_lookup *lookup, int batch_row,
                         struct stored_row out[MAX_NGRAM_HEADS]) {
    const struct span *span = span_of_row(lookup->batch, batch_row);
    int64_t rows[MAX_NGRAM_HEADS] = {0};
    ngram_find_rows(lookup->config, lookup->table, lookup->sequences[span - lookup->batch->spans],
                    span->position + batch_row - span->first_row, rows);
    for (int head = 0; head < ngram_heads(lookup->config); head++)
        out[head] = locate(lookup->table, rows[head]);
}

static int end_of_task(const struct ngram_lookup *lookup, int task) {
    return MIN((task + 1) * TOKENS_PER_TASK, lookup->batch->n_rows);
}

static void prefetch_tokens(void *context, int task, int thread) {
    (void)thread;
    const struct ngram_lookup *lookup = context;
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    for (int token = task * TOKENS_PER_TASK; token < end_of_task(lookup, task); token++) {
        struct stored_row rows[MAX_NGRAM_HEADS];
        locate_token(lookup, token, rows);
        for (const struct stored_row *row = rows; row < rows + ngram_heads(lookup->config); row++) {
            size_t lead = (uintptr_t)row->bytes % page_bytes;
            /* Only advice: if it fails, the row is read when it is first touched. */
            madvise((void *)(row->bytes - lead), lead + row->n_bytes, MADV_WILLNEED);
        }
    }
}

void ngram_prefetch(const struct ngram_config *config, const struct ngram_table *table,
                    const struct batch *batch, const int32_t *const *sequences, struct pool *pool) {
    if (table->shards[0].rows.n_windows) return;
    pool_run(pool, prefetch_tokens, &(struct ngram_lookup){config, table, batch, sequences, .out = NULL},
             CEIL_DIV(batch->n_rows, TOKENS_PER_TASK));
}

static void decode_row(const struct ngram_table *table, struct stored_row row, int width, float *values) {
    if (table->is_fp8)
        for (int i = 0; i < width; i++) values[i] = fp8_to_f32(row.bytes[i]) * table->scale;
    else
        type_decode(row.type, row.bytes, (size_t)(width / type_info(row.type)->block_values), values);
}

static void embed_row(const struct ngram_lookup *lookup, struct stored_row row, void *out) {
    int width = lookup->config->row_width;
    float values[MAX_NGRAM_WIDTH];
    decode_row(lookup->table, row, width, lookup->type == TYPE_F32 ? out : values);
    uint16_t *halves = out;
    if (lookup->type == TYPE_BF16)
        for (int i = 0; i < width; i++) halves[i] = bf16_from_f32(values[i]);
    else if (lookup->type == TYPE_F16)
        for (int i = 0; i < width; i++) halves[i] = f16_from_f32_saturated(values[i]);
}

static void embed_tokens(void *context, int task, int thread) {
    (void)thread;
    const struct ngram_lookup *lookup = context;
    int n_heads = ngram_heads(lookup->config);
    size_t out_bytes = type_bytes(lookup->type, (size_t)lookup->config->row_width);
    for (int token = task * TOKENS_PER_TASK; token < end_of_task(lookup, task); token++) {
        struct stored_row rows[MAX_NGRAM_HEADS];
        locate_token(lookup, token, rows);
        for (int head = 0; head < n_heads; head++)
            for (size_t i = 0; i < rows[head].n_bytes; i += CACHE_LINE)
                __builtin_prefetch(rows[head].bytes + i);
        for (int head = 0; head < n_heads; head++)
            embed_row(lookup, rows[head], lookup->out + ((size_t)token * n_heads + head) * out_bytes);
    }
}

void ngram_embed(const struct ngram_config *config, const struct ngram_table *table,
                 const struct batch *batch, const int32_t *const *sequences, struct pool *pool,
                 enum tensor_type type, void *out) {
    pool_run(pool, embed_tokens, &(struct ngram_lookup){config, table, batch, sequences, type, out},
             CEIL_DIV(batch->n_rows, TOKENS_PER_TASK));
}
