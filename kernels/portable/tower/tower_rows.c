/* The vision tower's steps that take each patch alone. */
#include "args/tower.h"
#include "portable/values.h"

/* unpack_pixels: out = (2 * byte - 255) / 256, which both 16-bit types hold exactly.
 * Grid:   x = TOWER_THREADS runs. */
KERNEL(unpack_pixels, TOWER_THREADS, 4, pixels_args) {
    int64_t first = ((int64_t)block_x() * TOWER_THREADS + thread_index()) * RUN;
    if (first >= a->n_values) return;
    struct words4 run;
    UNROLL for (int i = 0; i < 4; i++) {
        const uint8_t *pair = a->pixels + first + 2 * i;
        run.w[i] = pack_pair((float)(2 * pair[0] - 255) / 256, (float)(2 * pair[1] - 255) / 256);
    }
    *(struct words4 *)(a->out + first) = run;
}

/* add_places: x += the table of places, interpolated at the patch.
 * Grid:   x = patch of the range.
 * Order:  one fmaf for each corner, in raster order. */
KERNEL(add_places, TOWER_THREADS, 4, places_args) {
    int patch = a->range.first + block_x();
    struct between y = place_between(patch_y(a->range, patch), a->range.grid_height);
    struct between x = place_between(patch_x(a->range, patch), a->range.grid_width);
    float *row = a->x + block_x() * a->width;
    NO_UNROLL for (int col = thread_index() * RUN; col < a->width; col += TOWER_THREADS * RUN) {
        struct run sum = load_run_f32(row + col);
        UNROLL for (int corner = 0; corner < 4; corner++) {
            int place = (corner / 2 ? y.upper : y.lower) * PLACES_SIDE + (corner % 2 ? x.upper : x.lower);
            float share = (corner / 2 ? y.share : 1 - y.share) * (corner % 2 ? x.share : 1 - x.share);
            struct run entry = load_run_f32(a->table + place * a->width + col);
            UNROLL for (int i = 0; i < RUN; i++) sum.v[i] = fmaf(share, entry.v[i], sum.v[i]);
        }
        store_run_f32(row + col, sum);
    }
}

DEVICE struct run add_runs(struct run a, struct run b) {
    UNROLL for (int i = 0; i < RUN; i++) a.v[i] += b.v[i];
    return a;
}

DEVICE struct run centre(struct run run, float mean) {
    UNROLL for (int i = 0; i < RUN; i++) run.v[i] -= mean;
    return run;
}

/* add_layer_norm: x += delta + delta_bias; out = (x - mean) / sqrt(variance + epsilon) * weight + bias.
 * Grid:   a wave for each row.
 * Reads:  delta, delta_bias and `out` may be NULL; a delta has its bias.
 * Order:  lane l adds runs l, l + 32, ... ascending; then lanes_sum. The variance is of the centred values.
 */
KERNEL(add_layer_norm, TOWER_THREADS, 4, layer_norm_args) {
    int row = block_x() * (TOWER_THREADS / WAVE) + wave_index();
    if (row >= a->n_rows) return;
    size_t start = (size_t)row * a->width;
    float sum = 0, squares = 0, *x = a->x + start;
    for (int col = lane_index() * RUN; col < a->width; col += WAVE * RUN) {
        struct run run = load_run_f32(x + col);
        if (a->delta) run = add_runs(run, load_run(a->delta + start + col));
        if (a->delta_bias) {
            run = add_runs(run, load_run_f32(a->delta_bias + col));
            store_run_f32(x + col, run);
        }
        UNROLL for (int i = 0; i < RUN; i++) sum += run.v[i];
    }
    if (!a->out) return;
    float mean = lanes_sum(sum, WAVE) / (float)a->width;
    for (int col = lane_index() * RUN; col < a->width; col += WAVE * RUN)
        squares = add_squares(squares, centre(load_run_f32(x + col), mean));
    squares = lanes_sum(squares, WAVE);
    for (int col = lane_index() * RUN; col < a->width; col += WAVE * RUN) {
        struct run run =
            normalize(centre(load_run_f32(x + col), mean), squares, a->width, TOWER_EPSILON, a->weight + col);
        store_run(a->out + start + col, add_runs(run, load_run_f32(a->bias + col)), a->saturated + row);
    }
}

/* x / 2 * (1 + tanh(u)) is x * sigmoid(2 u). */
DEVICE float gelu_tanh(float x) { return x * sigmoid(x * fmaf(x * x, 0.0713548163f, 1.59576912f)); }

/* With erfc from Abramowitz and Stegun, 7.1.26, which is within 1.5e-7. */
DEVICE float gelu_erf(float x) {
    float z = fabsf(x) * 0.707106781f, t = fast_rcp(fmaf(z, 0.3275911f, 1));
    float series = fmaf(t, 1.061405429f, -1.453152027f);
    series = fmaf(series, t, 1.421413741f);
    series = fmaf(series, t, -0.284496736f);
    series = fmaf(series, t, 0.254829592f);
    return fmaf(-0.5f * fabsf(x), series * t * fast_exp2(z * z * -LOG2_E), fmaxf(x, 0));
}

/* gelu: rows = gelu(rows + bias), by erf if it is exact, and otherwise by tanh.
 * Grid:   x = row. */
KERNEL(gelu, TOWER_THREADS, 4, gelu_args) {
    h16 *row = a->rows + (size_t)block_x() * a->width;
    for (int col = thread_index() * RUN; col < a->width; col += TOWER_THREADS * RUN) {
        struct run run = add_runs(load_run(row + col), load_run_f32(a->bias + col));
        if (a->is_exact) {
            UNROLL for (int i = 0; i < RUN; i++) run.v[i] = gelu_erf(run.v[i]);
        } else {
            UNROLL for (int i = 0; i < RUN; i++) run.v[i] = gelu_tanh(run.v[i]);
        }
        store_run(row + col, run, a->saturated + block_x());
    }
}

enum { QUERY, KEY, VALUE, N_KINDS };

DEVICE h16 *part_place(const struct tower_heads_args *a, int kind, int patch, int dim) {
    bool is_panel = kind == VALUE || (kind == KEY && a->turns_keys);
    return (h16 *)shared_memory() + kind * TOWER_PART +
           (is_panel ? panel_place(dim, patch) : patch * TOWER_HEAD + dim);
}

/* Takes values `dim` and `dim + 1` of a patch's head, and their partners in the second half. */
DEVICE void split_pairs(const struct tower_heads_args *a, int row, int dim) {
    int half = a->head_size / 2, quarter = half / 2, width = a->n_heads * a->head_size;
    int patch = a->range.first + row;
    int coordinate = dim < quarter ? patch_y(a->range, patch) : patch_x(a->range, patch);
    struct floats4 turns = *(const struct floats4 *)(a->rope + 2 * (coordinate * quarter + dim % quarter));
    float largest = 0;
    UNROLL for (int kind = 0; kind < N_KINDS; kind++) {
        int col = kind * width + block_y() * a->head_size + dim;
        const h16 *in = a->in + (size_t)row * N_KINDS * width + col;
        uint32_t firsts = *(const uint32_t *)in, seconds = *(const uint32_t *)(in + half);
        UNROLL for (int i = 0; i < 2; i++) {
            float x = (i ? unpack_high(firsts) : unpack_low(firsts)) + a->bias[col + i];
            float y = (i ? unpack_high(seconds) : unpack_low(seconds)) + a->bias[col + half + i];
            float cosine = turns.v[2 * i], sine = turns.v[2 * i + 1];
            float first = kind == VALUE ? x : fmaf(-y, sine, x * cosine);
            float second = kind == VALUE ? y : fmaf(x, sine, y * cosine);
            *part_place(a, kind, row % TOWER_TILE, dim + i) = narrow(first);
            *part_place(a, kind, row % TOWER_TILE, dim + half + i) = narrow(second);
            largest = fmaxf(largest, fmaxf(fabsf(first), fabsf(second)));
        }
    }
    note_saturation(a->saturated + row, largest);
}

/* split_heads: adds the bias to q, k and v, turns q and k, and lays them out as args/tower.h says.
 * Grid:   x = tile of the range, which starts at a whole tile; y = head.
 * Reads:  in: h16 [count][q, k, v][head][head_size]; rope: [coordinate][head_size / 4][cosine, sine]. */
KERNEL(split_heads, TOWER_THREADS, 4, tower_heads_args) {
    enum { N_RUNS = N_KINDS * TOWER_PART / RUN };
    struct words4 *runs = (struct words4 *)shared_memory(), zeros = {{0}};
    for (int i = thread_index(); i < N_RUNS; i += TOWER_THREADS) runs[i] = zeros;
    block_sync();
    int first_row = block_x() * TOWER_TILE, n_rows = min_int(a->range.count - first_row, TOWER_TILE);
    if (thread_index() < N_KINDS * TOWER_TILE) {
        int kind = thread_index() / TOWER_TILE, patch = thread_index() % TOWER_TILE;
        float extra = kind != KEY ? 1.0f : patch < n_rows ? 0.0f : (float)TOWER_MASKED;
        *part_place(a, kind, patch, TOWER_EXTRA) = narrow(extra);
    }
    int n_pairs = a->head_size / 4;
    for (int i = thread_index(); i < n_rows * n_pairs; i += TOWER_THREADS)
        split_pairs(a, first_row + i / n_pairs, i % n_pairs * 2);
    block_sync();
    int n_tiles = (a->range.grid_height * a->range.grid_width + TOWER_TILE - 1) / TOWER_TILE;
    size_t tile = (size_t)block_y() * n_tiles + a->range.first / TOWER_TILE + block_x();
    for (int i = thread_index(); i < N_RUNS; i += TOWER_THREADS)
        ((struct words4 *)a->heads)[tile * N_RUNS + i] = run_at(runs + i);
}
