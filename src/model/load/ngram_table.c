/* Finds an n-gram table and its constants among a model's tensors, and checks that no row can be out of
 * bounds. */
#include "model/load/stored.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define TABLE_STEM "ple.ple_embedding.ngram_embedding."

static idem_status check_raw_bytes(const struct stored_tensor *stored, uint64_t n_bytes, idem_error *err) {
    if (stored->n_raw_bytes == n_bytes) return IDEM_OK;
    return FAIL(err, IDEM_ERR_FORMAT,
                "%s: tensor '%s' has %" PRIu64 " bytes, but its shape needs %" PRIu64 "; the file is damaged",
                stored->path, stored->name, stored->n_raw_bytes, n_bytes);
}

static idem_status read_integers(const struct weight_reader *reader, int layer, const char *stem,
                                 int n_values, int64_t *values, idem_error *err) {
    char name[NAME_BYTES];
    struct stored_tensor *stored = find_stored(reader, layer, stem, name);
    if (!stored) return refuse_missing(reader, name, err);
    if (!stored->raw || strcmp(stored->type_name, "I64") != 0)
        return FAIL(err, IDEM_ERR_FORMAT, "%s: tensor '%s' must be I64: any other type has lost its digits",
                    stored->path, stored->name);
    TRY(check_shape(stored, 1, 1, n_values, err));
    TRY(check_raw_bytes(stored, (uint64_t)n_values * sizeof *values, err));
    memcpy(values, stored->raw, (size_t)n_values * sizeof *values);
    stored->taken = true;
    return IDEM_OK;
}

static idem_status read_constants(const struct weight_reader *reader, int layer, struct ngram_table *table,
                                  idem_error *err) {
    const struct ngram_config *config = &reader->loader->model->config.ngrams;
    TRY(read_integers(reader, layer, "ple.ple_embedding.layer_multipliers", config->size, table->multipliers,
                      err));
    TRY(read_integers(reader, layer, "ple.ple_embedding.ngram_heads_vocab_sizes", ngram_heads(config),
                      table->head_rows, err));
    return read_integers(reader, layer, "ple.ple_embedding.ngram_heads_offsets", ngram_heads(config),
                         table->head_starts, err);
}

/* GGUF leaves out a scale of 1. */
static idem_status read_table_scale(const struct weight_reader *reader, int layer, float *scale,
                                    idem_error *err) {
    char name[NAME_BYTES];
    bool is_gguf = reader->format == FORMAT_GGUF;
    struct stored_tensor *stored = is_gguf ? find_stored(reader, -1, GGUF_TABLE_STEM "scale", name)
                                           : find_stored(reader, layer, TABLE_STEM "weight_scale", name);
    *scale = 1;
    if (stored) return read_scale(stored, 1, 0, scale, err);
    return is_gguf ? IDEM_OK : refuse_missing(reader, name, err);
}

/* A table that is whole counts as one shard. */
static struct stored_tensor *find_shard(const struct weight_reader *reader, int layer, int index,
                                        char name[NAME_BYTES]) {
    if (reader->format == FORMAT_GGUF)
        return index ? NULL : find_stored(reader, -1, GGUF_TABLE_STEM "weight", name);
    struct stored_tensor *whole = find_stored(reader, layer, TABLE_STEM "weight", name);
    if (whole) return index ? NULL : whole;
    char stem[STEM_BYTES];
    snprintf(stem, sizeof stem, TABLE_STEM "shard_%d.weight", index);
    return find_stored(reader, layer, stem, name);
}

static idem_status add_shard(struct stored_tensor *stored, int row_width, struct ngram_table *table,
                             idem_error *err) {
    bool is_fp8 = stored_is_fp8(stored);
    if (!stored->data && !is_fp8) return refuse_type(stored, err);
    uint64_t n_rows = stored->n_dims >= 2 ? stored->dims[stored->n_dims - 2] : 1;
    if (n_rows > INT32_MAX)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: tensor '%s' has %" PRIu64 " rows; idem takes at most %d",
                    stored->path, stored->name, n_rows, INT32_MAX);
    TRY(check_shape(stored, 1, (int)n_rows, row_width, err));
    if (is_fp8) TRY(check_raw_bytes(stored, n_rows * (uint64_t)row_width, err));
    struct tensor rows = {is_fp8 ? TYPE_F32 : stored->type, (int)n_rows, row_width,
                          .data = is_fp8 ? stored->raw : stored->data};
    if (table->n_shards && (is_fp8 != table->is_fp8 || rows.type != table->shards->rows.type))
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "%s: tensor '%s' has another type than the table's first shard", stored->path,
                    stored->name);
    table->is_fp8 = is_fp8;
    table->shards[table->n_shards] =
        (struct ngram_shard){rows, table->n_shards ? ngram_table_rows(table) : 0};
    table->n_shards++;
    stored->taken = true;
    return IDEM_OK;
}

static idem_status read_shards(const struct weight_reader *reader, int layer, struct ngram_table *table,
                               idem_error *err) {
    char name[NAME_BYTES];
    int n_shards = 0;
    while (find_shard(reader, layer, n_shards, name)) n_shards++;
    if (!n_shards) return refuse_missing(reader, name, err);
    table->shards = model_alloc(reader->loader->model, (size_t)n_shards * sizeof *table->shards);
    if (!table->shards) return FAIL_NO_MEMORY(err, "the n-gram table's shards");
    for (int i = 0; i < n_shards; i++)
        TRY(add_shard(find_shard(reader, layer, i, name), reader->loader->model->config.ngrams.row_width,
                      table, err));
    return table->is_fp8 ? read_table_scale(reader, layer, &table->scale, err) : IDEM_OK;
}

static idem_status check_constants(const struct weight_reader *reader, const struct ngram_table *table,
                                   idem_error *err) {
    const struct model_config *config = &reader->loader->model->config;
    /* Past that, the reference's signed arithmetic would wrap. */
    int64_t greatest = INT64_MAX / MAX(config->n_vocab - 1, 1), n_rows = ngram_table_rows(table);
    for (int i = 0; i < config->ngrams.size; i++)
        if (table->multipliers[i] < 0 || table->multipliers[i] > greatest)
            return FAIL(err, IDEM_ERR_FORMAT,
                        "%s: n-gram multiplier %d is %" PRId64 "; it must be from 0 to %" PRId64,
                        reader->source, i, table->multipliers[i], greatest);
    for (int head = 0; head < ngram_heads(&config->ngrams); head++) {
        int64_t start = table->head_starts[head], count = table->head_rows[head];
        if (count < 1 || start < 0 || count > n_rows - start)
            return FAIL(err, IDEM_ERR_FORMAT,
                        "%s: n-gram head %d takes %" PRId64 " rows from row %" PRId64
                        ", but the table has %" PRId64 " in %d shard%s",
                        reader->source, head, count, start, n_rows, table->n_shards,
                        table->n_shards == 1 ? "" : "s");
    }
    return IDEM_OK;
}

idem_status read_table(void *context, int layer, struct ngram_table *table, idem_error *err) {
    const struct weight_reader *reader = context;
    if (reader->format == FORMAT_SAFETENSORS) TRY(read_constants(reader, layer, table, err));
    TRY(read_shards(reader, layer, table, err));
    return check_constants(reader, table, err);
}
