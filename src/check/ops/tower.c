/* Checks of the vision tower's operations. */
#include <math.h>

#include "check/harness/bounds.h"
#include "check/suites.h"

/* ---- Pixels and places ---- */

struct placing {
    struct patch_range range;
    struct rows before, table;
    const uint8_t *pixels;
};

static void judge_pixels(const void *context, int row, float *scratch, struct verdict *verdict) {
    const struct placing *p = context;
    (void)scratch;
    for (int i = 0; i < PATCH_VALUES; i++)
        verdict_add_exact(verdict, row, i, (p->pixels[row * PATCH_VALUES + i] - 127.5) / 128);
}

/* Each entry of the table weighs in by a triangle around it. */
static void judge_place(const void *context, int row, float *scratch, struct verdict *verdict) {
    const struct placing *p = context;
    (void)scratch;
    double y = (PLACES_SIDE - 1.0) * patch_y(p->range, p->range.first + row) / (p->range.grid_height - 1);
    double x = (PLACES_SIDE - 1.0) * patch_x(p->range, p->range.first + row) / (p->range.grid_width - 1);
    for (int col = 0; col < p->before.width; col++) {
        double want = rows_at(&p->before, row, col);
        for (int i = (int)y; i < MIN((int)y + 2, PLACES_SIDE); i++)
            for (int j = (int)x; j < MIN((int)x + 2, PLACES_SIDE); j++)
                want += (1 - fabs(i - y)) * (1 - fabs(j - x)) * rows_at(&p->table, i * PLACES_SIDE + j, col);
        verdict_add(verdict, row, col, want, 16 * rounding_error(TYPE_F32, 4));
    }
}

static void embed_patches(struct trial *trial, const void *parameters) {
    enum { N_ROWS = 76, WIDTH = 72, N_BYTES = N_ROWS * PATCH_VALUES };
    struct backend *backend = trial->backend;
    (void)parameters;
    trial_prepare(trial, (struct workload){.max_tower_rows = 2 * TOWER_TILE});
    uint8_t *pixels = trial_host(trial, N_BYTES, 1), *on_device = trial_device(trial, N_BYTES, NAN_BYTE);
    for (int i = 0; i < N_BYTES; i++) pixels[i] = (uint8_t)trial_key(trial);
    struct placing p = {{10, 14, TOWER_TILE, N_ROWS},
                        rows_input(trial, TYPE_F32, N_ROWS, WIDTH, NULL, NULL),
                        rows_input(trial, TYPE_F32, PLACES_SIDE * PLACES_SIDE, WIDTH, NULL, NULL),
                        pixels};
    struct rows values = rows_open(trial, backend->activation_type, N_ROWS, PATCH_VALUES, GUARD_BYTE);
    backend->ops->upload(backend, on_device, pixels, N_BYTES);
    backend->ops->unpack_pixels(backend, on_device, N_ROWS, values.device);
    expect_near(trial, "pixels", &values, (struct judging){judge_pixels, &p, N_ROWS, 0});
    struct rows x = rows_open(trial, TYPE_F32, N_ROWS, WIDTH, GUARD_BYTE);
    rows_copy(trial, &x, &p.before);
    backend->ops->add_places(backend, device_floats(&p.table), p.range, WIDTH, device_floats(&x));
    expect_near(trial, "places", &x, (struct judging){judge_place, &p, N_ROWS, 0});
}

/* ---- The norm and the GELUs ---- */

struct rowwise {
    struct rows before, delta, delta_bias, weight, bias, x;
    bool is_exact;
};

/* Rows far from zero show a variance that is not of the centred values. */
static void shift_some(const void *context, int row, int width, float *values) {
    (void)context;
    for (int i = 0; i < width; i++) values[i] = 3 * values[i] + (row % 3 ? 0.0f : 300.0f);
}

static void judge_sum(const void *context, int row, float *scratch, struct verdict *verdict) {
    const struct rowwise *r = context;
    (void)scratch;
    for (int i = 0; i < r->x.width; i++)
        verdict_add_exact(verdict, row, i,
                          (rows_at(&r->before, row, i) + rows_at(&r->delta, row, i)) +
                              host_floats(&r->delta_bias)[i]);
}

static void judge_norm(const void *context, int row, float *x, struct verdict *verdict) {
    const struct rowwise *r = context;
    int width = r->x.width;
    double mean = 0, variance = 0;
    rows_read(&r->x, row, 0, width, x);
    for (int i = 0; i < width; i++) mean += (double)x[i] / width;
    for (int i = 0; i < width; i++) variance += (x[i] - mean) * (x[i] - mean) / width;
    for (int i = 0; i < width; i++) {
        double factor = host_floats(&r->weight)[i] / sqrt(variance + TOWER_EPSILON);
        double size = (fabs((double)x[i]) + fabs(mean) + 1) * fabs(factor) + 1;
        verdict_add(verdict, row, i, (x[i] - mean) * factor + host_floats(&r->bias)[i],
                    (sqrt(width) + 8) * rounding_error(TYPE_F32, size));
    }
}

static void judge_gelu(const void *context, int row, float *scratch, struct verdict *verdict) {
    const struct rowwise *r = context;
    (void)scratch;
    for (int i = 0; i < r->delta.width; i++) {
        double x = rows_at(&r->delta, row, i) + host_floats(&r->bias)[i];
        double step = r->is_exact ? erf(x / sqrt(2)) : tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x));
        verdict_add(verdict, row, i, x / 2 * (1 + step), function_error(x));
    }
}

static void take_rows(struct trial *trial, const void *parameters) {
    struct backend *backend = trial->backend;
    int width = *(const int *)parameters, n_rows = 21;
    trial_prepare(trial, (struct workload){.max_tower_rows = TOWER_TILE});
    struct rowwise r = {rows_input(trial, TYPE_F32, n_rows, width, shift_some, NULL),
                        rows_input(trial, backend->activation_type, n_rows, width, shift_some, NULL),
                        rows_uniform(trial, width, -1, 1),
                        rows_uniform(trial, width, -2, 2),
                        rows_uniform(trial, width, -1, 1),
                        .x = rows_open(trial, TYPE_F32, n_rows, width, GUARD_BYTE)};
    const struct layer_norm norm = {width, device_floats(&r.delta_bias), device_floats(&r.weight),
                                    device_floats(&r.bias)};
    struct rows out = rows_open(trial, backend->activation_type, n_rows, width, GUARD_BYTE);
    rows_copy(trial, &r.x, &r.before);
    backend->ops->add_layer_norm(backend, &norm, device_floats(&r.x), r.delta.device, n_rows, out.device);
    expect_near(trial, "x", &r.x, (struct judging){judge_sum, &r, n_rows, 0});
    expect_near(trial, "the norm", &out, (struct judging){judge_norm, &r, n_rows, (size_t)width});
    for (int is_exact = 0; is_exact < 2; is_exact++) {
        r.is_exact = is_exact;
        rows_copy(trial, &out, &r.delta);
        backend->ops->gelu(backend, out.device, device_floats(&r.bias), n_rows, width, is_exact);
        expect_near(trial, is_exact ? "the exact GELU" : "the GELU", &out,
                    (struct judging){judge_gelu, &r, n_rows, 0});
    }
}

/* ---- Attention ---- */

struct attending {
    const struct backend *backend;
    struct tower_shape shape;
    struct patch_range all;
    struct rows in, bias, rope;
    const float *heads; /* [patch][q, k, v][head][head_size], biased and turned */
    int query_step;     /* between the patches that are judged */
};

/* Keys grow along the image, so that a row's maximum keeps rising. */
static void grow_keys(const void *context, int row, int width, float *values) {
    const struct attending *a = context;
    for (int i = width / 3; i < 2 * width / 3; i++)
        values[i] *= 0.5f + 5.0f * (float)row / (float)a->all.count;
}

static void turn_patch(const struct attending *a, int patch, float *row) {
    int size = a->shape.head_size, half = size / 2;
    rows_read(&a->in, patch, 0, a->in.width, row);
    for (int i = 0; i < a->in.width; i++) row[i] += host_floats(&a->bias)[i];
    for (float *head = row; head < row + 2 * tower_width(&a->shape); head += size) {
        for (int i = 0; i < half; i++) {
            int coordinate = i < half / 2 ? patch_y(a->all, patch) : patch_x(a->all, patch);
            const float *turn = host_floats(&a->rope) + coordinate * half + i % (half / 2) * 2;
            double x = head[i], y = head[i + half];
            head[i] = (float)(x * turn[0] - y * turn[1]);
            head[i + half] = (float)(x * turn[1] + y * turn[0]);
        }
    }
}

/* Rounding q and k moves a score as a random walk does, and so each weight by that share of itself. */
static void judge_attention(const void *context, int index, float *weights, struct verdict *verdict) {
    const struct attending *a = context;
    int size = a->shape.head_size, width = tower_width(&a->shape), head = index % a->shape.n_heads;
    int patch = a->all.count - 1 - index / a->shape.n_heads * a->query_step;
    const float *first = a->heads + head * size, *query = first + (size_t)patch * 3 * width;
    double max = -INFINITY, sum = 0, spread = 0;
    for (int key = 0; key < a->all.count; key++) {
        double score = 0, squares = 0;
        for (int i = 0; i < size; i++) {
            double term = query[i] * first[((size_t)key * 3 + 1) * width + i] / sqrt(size);
            score += term;
            squares += term * term;
        }
        weights[key] = (float)score;
        max = fmax(max, score);
        spread = fmax(spread, sqrt(squares));
    }
    for (int key = 0; key < a->all.count; key++) {
        weights[key] = (float)exp(weights[key] - max);
        sum += weights[key];
    }
    for (int i = 0; i < size; i++) {
        double want = 0, magnitude = 0;
        for (int key = 0; key < a->all.count; key++) {
            double term = weights[key] / sum * first[((size_t)key * 3 + 2) * width + i];
            want += term;
            magnitude += fabs(term);
        }
        verdict_add(verdict, patch, head * size + i, want,
                    mixer_roundoff(a->backend) * (2 + 2 * spread) * (magnitude + fabs(want) + 0.1));
    }
}

static void attend_grid(struct trial *trial, struct tower_shape shape, int height, int width) {
    enum { BLOCK_ROWS = 2 * TOWER_TILE, MAX_JUDGED = 150 };
    const struct holding *mark = trial->holdings;
    struct backend *backend = trial->backend;
    int n_patches = height * width, n_cols = 3 * tower_width(&shape);
    struct attending a = {
        backend, shape, {height, width, 0, n_patches}, .query_step = CEIL_DIV(n_patches, MAX_JUDGED)};
    a.in = rows_input(trial, backend->activation_type, n_patches, n_cols, grow_keys, &a);
    a.bias = rows_uniform(trial, n_cols, -1, 1);
    a.rope = rows_uniform(trial, ROUND_UP(MAX(height, width) * shape.head_size / 2, WIDTH_MULTIPLE), -1, 1);
    float *heads = trial_host(trial, (size_t)n_patches * (size_t)n_cols, sizeof *heads);
    for (int patch = 0; patch < n_patches; patch++) turn_patch(&a, patch, heads + (size_t)patch * n_cols);
    a.heads = heads;
    const struct tower_layer layer = {
        shape, device_floats(&a.bias), device_floats(&a.rope),
        trial_device(trial, backend->ops->tower_heads_bytes(backend, &shape, n_patches), GUARD_BYTE)};
    trial_prepare(trial, (struct workload){.max_tower_rows = BLOCK_ROWS});
    for (int first = 0; first < n_patches; first += BLOCK_ROWS)
        backend->ops->split_heads(
            backend, &layer, a.in.device + (size_t)first * a.in.row_bytes,
            (struct patch_range){height, width, first, MIN(n_patches - first, BLOCK_ROWS)});
    struct rows out = rows_open(trial, backend->activation_type, n_patches, n_cols / 3, GUARD_BYTE);
    backend->ops->tower_attention(backend, &layer, n_patches, out.device);
    int n_shares = CEIL_DIV(n_patches, a.query_step) * shape.n_heads;
    expect_near(trial, "out", &out, (struct judging){judge_attention, &a, n_shares, (size_t)n_patches});
    trial_release(trial, mark);
}

static void attend(struct trial *trial, const void *parameters) {
    const struct tower_shape shape = {trial->full ? 5 : 2, *(const int *)parameters};
    attend_grid(trial, shape, 2, 2);
    attend_grid(trial, shape, 8, 8);
    attend_grid(trial, shape, 14, 22);
    if (trial->full) attend_grid(trial, shape, 68, 122);
}

void check_tower(struct harness *harness) {
    static const int WIDTHS[] = {72, 1152, 4304}, HEAD_SIZES[] = {8, 64, 72};
    trial_run(harness, embed_patches, NULL, "tower/patches");
    for (size_t i = 0; i < COUNT_OF(WIDTHS); i++)
        trial_run(harness, take_rows, &WIDTHS[i], "tower/rows-%d", WIDTHS[i]);
    for (size_t i = 0; i < COUNT_OF(HEAD_SIZES); i++)
        trial_run(harness, attend, &HEAD_SIZES[i], "tower/heads-of-%d", HEAD_SIZES[i]);
}
