/* Frequencies and angles are rounded to f32 where transformers rounds them: at position 262144 that moves an
 * angle by up to 0.01, and the models were trained with it. */
#include "forward/rope.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "base/numerics.h"

enum { BLOCK_POSITIONS = 256 };

/* The pair, as a real number, that turns n_turns times over the original context. */
static double pair_with_turns(const struct rope_config *config, int n_pairs, double n_turns) {
    return n_pairs * fixed_log(config->original_context / (2 * PI * n_turns)) / fixed_log(config->theta);
}

/* How much of YaRN's slowing a pair takes: none for the fast pairs, all for the slow ones. */
static float yarn_ramp(const struct rope_config *config, int n_pairs, int pair) {
    double low = MAX(floor(pair_with_turns(config, n_pairs, 32)), 0);
    double high = MIN(ceil(pair_with_turns(config, n_pairs, 1)), 2 * n_pairs - 1);
    float ramp = (float)(pair - low) / (high == low ? 0.001f : (float)(high - low));
    return MIN(MAX(ramp, 0), 1);
}

static float frequency(const struct rope_config *config, int n_pairs, int pair) {
    float exponent = (float)pair / (float)n_pairs;
    float period = (float)fixed_exp(exponent * fixed_log(config->theta));
    if (config->yarn_factor == 1) return 1 / period;
    float kept = 1 - yarn_ramp(config, n_pairs, pair);
    return 1 / ((float)config->yarn_factor * period) * (1 - kept) + 1 / period * kept;
}

size_t rope_bytes(const struct model_config *config, int n_rows) {
    return (size_t)n_rows * (size_t)config->attention.rope_size * sizeof(float);
}

idem_status rope_open(struct rope *rope, const struct model_config *config, int n_positions, int n_spare_rows,
                      struct backend *backend, idem_error *err) {
    *rope = (struct rope){.n_pairs = config->attention.rope_size / 2,
                          .n_positions = n_positions,
                          .side_pairs = {config->rope.side_pairs[0], config->rope.side_pairs[1]}};
    assert(rope->n_pairs > 0 && rope->n_pairs <= ROPE_MAX_PAIRS);
    rope->scale = (float)(1 + 0.1 * fixed_log(config->rope.yarn_factor));
    for (int i = 0; i < rope->n_pairs; i++) rope->frequencies[i] = frequency(&config->rope, rope->n_pairs, i);
    rope->block = malloc(rope_bytes(config, BLOCK_POSITIONS));
    if (!rope->block) return FAIL_NO_MEMORY(err, "the rotary table");
    void *table = NULL;
    TRY(backend->ops->alloc(backend, rope_bytes(config, n_positions + n_spare_rows), &table, err));
    rope->table = table;
    return IDEM_OK;
}

void rope_close(struct rope *rope, struct backend *backend) {
    backend->ops->release(backend, rope->table);
    free(rope->block);
}

static void fill_pair(const struct rope *rope, int position, int pair, float *row) {
    double sine, cosine;
    fixed_sincos((float)position * rope->frequencies[pair], &sine, &cosine);
    row[2 * pair] = (float)cosine * rope->scale;
    row[2 * pair + 1] = (float)sine * rope->scale;
}

static void fill_row(const struct rope *rope, int position, float *row) {
    for (int pair = 0; pair < rope->n_pairs; pair++) fill_pair(rope, position, pair, row);
}

void rope_reach(struct rope *rope, struct backend *backend, int end) {
    assert(end <= rope->n_positions);
    size_t row_values = 2 * (size_t)rope->n_pairs;
    while (rope->n_filled < end) {
        int n_rows = MIN(BLOCK_POSITIONS, rope->n_positions - rope->n_filled);
        for (int i = 0; i < n_rows; i++) fill_row(rope, rope->n_filled + i, rope->block + i * row_values);
        backend->ops->upload(backend, rope->table + rope->n_filled * row_values, rope->block,
                             n_rows * row_values * sizeof(float));
        rope->n_filled += n_rows;
    }
}

void rope_copy(struct rope *rope, struct backend *backend, int row, int position, int count) {
    size_t row_values = 2 * (size_t)rope->n_pairs;
    backend->ops->copy(backend, rope->table + row * row_values, rope->table + position * row_values,
                       count * row_values * sizeof(float));
}

static void fill_side(const struct rope *rope, int side, int position, float *row) {
    for (int pair = 1 + side; pair < MIN(3 * rope->side_pairs[side], rope->n_pairs); pair += 3)
        fill_pair(rope, position, pair, row);
}

void rope_write_grid(struct rope *rope, struct backend *backend, int row, struct rope_grid grid) {
    size_t row_values = 2 * (size_t)rope->n_pairs;
    float angles[2 * ROPE_MAX_PAIRS];
    fill_row(rope, grid.origin, angles);
    for (int done = 0; done < grid.count; done += BLOCK_POSITIONS) {
        int n_rows = MIN(BLOCK_POSITIONS, grid.count - done);
        for (int i = 0, token = grid.first + done; i < n_rows; i++, token++) {
            if (i == 0 || token % grid.n_columns == 0)
                fill_side(rope, 0, grid.origin + token / grid.n_columns, angles);
            fill_side(rope, 1, grid.origin + token % grid.n_columns, angles);
            memcpy(rope->block + i * row_values, angles, row_values * sizeof *angles);
        }
        backend->ops->upload(backend, rope->table + (row + done) * row_values, rope->block,
                             n_rows * row_values * sizeof(float));
    }
}
