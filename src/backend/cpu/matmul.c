/* Matrix products. A task takes panels of outputs for a band of rows, through all the columns: a sum is never
 * split among threads. It starts at zero and adds the slabs of SLAB_COLS columns in order.
 *
 * In f16 and bf16 math the weights and the inputs are rounded to that type and then take the f32 product. In
 * int8 math quantized weights take the int8 product, and float weights the f32 one. fp8 math is bf16
 * math, but that its operands take the f32 product with their 8-bit values: a stand-in for a card's, whose
 * sums are less exact. */
#include <string.h>

#include "backend/cpu/context.h"
#include "formats/quant/fp8.h"

enum {
    FEW_ROWS = 2 * TILE_ROWS, /* up to here a product waits for memory */
    TASKS_PER_THREAD = 8      /* with few rows: long streams of weights, yet an even share */
};

struct matmul {
    struct cpu *cpu;
    const struct matrix_spec *spec; /* with `bands`, the first one's */
    const struct band *bands;       /* NULL if n_rows rows all meet `spec` */
    const float *in;
    void
        *converted; /* the inputs, once they are rounded or quantized. In fp8 math each row is there twice. */
    float *out;
    int n_rows, n_bands, tiles_per_band, n_panels, panels_per_task;
    bool notes_saturation;
};

struct panel {
    const struct tensor *part;
    int first_output, n_outputs; /* of the part */
    int first_row, n_rows;
    bool takes_fp8;
};

struct workspace {
    float sums[2][BAND_ROWS * PANEL_OUTPUTS]; /* the second is for the `up` of a SwiGLU */
    /* Rows are a cache line apart from a power of two, so that they do not compete for the same sets. */
    float weights[PANEL_OUTPUTS][SLAB_COLS + CACHE_LINE / sizeof(float)];
};

static bool takes_int8(const struct backend *backend, const struct tensor *part) {
    return backend->math == IDEM_MATH_INT8 && type_has_integers(part->type);
}

static bool has_int8_part(const struct backend *backend, const struct matrix_spec *spec) {
    for (int i = 0; i < spec->n_parts; i++)
        if (takes_int8(backend, &spec->parts[i])) return true;
    return false;
}

static size_t input_stride(const struct backend *backend, int n_cols) {
    return (size_t)n_cols * (backend->math == IDEM_MATH_FP8 ? 2 : 1);
}

size_t converted_bytes(const struct backend *backend, int n_rows, int n_cols) {
    if (backend->math == IDEM_MATH_INT8)
        return input_row_start(ROUND_UP(n_rows, INPUT_TILE_ROWS), n_cols) * sizeof(struct input_chunk);
    return rounding_of(backend) == TYPE_F32 ? 0
                                            : (size_t)n_rows * input_stride(backend, n_cols) * sizeof(float);
}

struct scratch_size cpu_matmul_scratch(const struct backend *backend, const struct workload *workload) {
    struct scratch_size size = {.per_thread = sizeof(struct workspace)};
    for (int i = 0; i < workload->n_matrices; i++) {
        size_t n_bytes =
            converted_bytes(backend, workload_product_rows(workload), workload->matrices[i].parts[0].n_cols);
        size.shared = MAX(size.shared, n_bytes);
    }
    return size;
}

static struct band band_of(const struct matmul *job, int index) {
    if (job->bands) return job->bands[index];
    return (struct band){job->spec, index * BAND_ROWS, MIN(BAND_ROWS, job->n_rows - index * BAND_ROWS)};
}

static void round_row(const struct matmul *job, int row) {
    int n_cols = job->spec->parts[0].n_cols;
    const float *in = job->in + (size_t)row * n_cols;
    if (job->notes_saturation) note_saturation(job->cpu, row, in, n_cols);
    float *rounded = (float *)job->converted + (size_t)row * input_stride(&job->cpu->base, n_cols);
    job->cpu->kernels->floats->round(rounding_of(&job->cpu->base), in, n_cols, rounded);
    if (backend_fp8_parts(&job->cpu->base, job->spec))
        fp8_round_input(memcpy(rounded + n_cols, rounded, (size_t)n_cols * sizeof *rounded), n_cols);
}

static void quantize_tile(const struct matmul *job, struct band band, int first_row) {
    int n_cols = job->spec->parts[0].n_cols;
    for (int row = first_row; row < first_row + INPUT_TILE_ROWS; row++) {
        struct input_chunk *chunks = (struct input_chunk *)job->converted + input_row_start(row, n_cols);
        if (row < band.first_row + band.n_rows) {
            job->cpu->kernels->floats->quantize(job->in + (size_t)row * n_cols, n_cols, chunks);
        } else if (band.n_rows >= MIN_PACKED_ROWS) {
            /* The results of these rows are dropped, but stale bytes could be subnormals, which are slow. */
            for (int i = 0; i * CHUNK_COLS < n_cols; i++)
                memset(&chunks[i * INPUT_TILE_ROWS], 0, sizeof *chunks);
        }
    }
}

static void convert_tile(void *context, int index, int thread) {
    (void)thread;
    const struct matmul *job = context;
    struct band band = band_of(job, index / job->tiles_per_band);
    int first = band.first_row + index % job->tiles_per_band * INPUT_TILE_ROWS,
        end = band.first_row + band.n_rows;
    if (first >= end) return;
    if (job->cpu->base.math == IDEM_MATH_INT8)
        quantize_tile(job, band, first);
    else
        for (int row = first; row < MIN(first + INPUT_TILE_ROWS, end); row++) round_row(job, row);
}

/* Replaces the product's weights by their f32 values. */
static void decode_weights(const struct cpu *cpu, enum tensor_type rounding, struct product *product,
                           struct workspace *space) {
    const struct float_kernels *floats = cpu->kernels->floats;
    for (int i = 0; i < product->n_outputs; i++) {
        const uint8_t *stored = product->weights + (size_t)i * product->weight_row_bytes;
        prefetch(stored + TILE_OUTPUTS * product->weight_row_bytes,
                 type_bytes(product->type, (size_t)product->n_cols));
        if (!type_has_integers(product->type)) {
            floats->widen(product->type, stored, product->n_cols, space->weights[i]);
        } else {
            struct format format = format_of(product->type);
            struct weight_chunk chunks[SLAB_CHUNKS];
            cpu->kernels->unpack(&format, stored, product->n_cols, chunks);
            floats->expand(&format, chunks, product->n_cols, space->weights[i]);
        }
        if (rounding != TYPE_F32 && rounding != product->type)
            floats->round(rounding, space->weights[i], product->n_cols, space->weights[i]);
    }
    product->type = TYPE_F32;
    product->weights = (const uint8_t *)space->weights;
    product->weight_row_bytes = sizeof space->weights[0];
}

/* Many rows share a decoded panel. Few rows read the weights in their stored order, and in place if they can.
 */
static void multiply_floats(const struct matmul *job, const struct panel *panel, struct workspace *space,
                            float *sums) {
    const struct tensor *part = panel->part;
    enum tensor_type rounding = panel->takes_fp8 ? TYPE_F32 : rounding_of(&job->cpu->base);
    size_t stride = input_stride(&job->cpu->base, part->n_cols);
    const float *in = job->in + (size_t)panel->first_row * stride + (panel->takes_fp8 ? part->n_cols : 0);
    bool few_rows = panel->n_rows <= FEW_ROWS;
    bool in_place = few_rows && type_is_float(part->type) && (rounding == TYPE_F32 || rounding == part->type);
    int step = few_rows ? TILE_OUTPUTS : PANEL_OUTPUTS;
    for (int output = 0; output < panel->n_outputs; output += step) {
        for (int col = 0; col < part->n_cols; col += SLAB_COLS) {
            struct product product = {
                .type = part->type,
                .weights =
                    tensor_row(part, panel->first_output + output) + type_bytes(part->type, (size_t)col),
                .weight_row_bytes = tensor_row_bytes(part),
                .in = in + col,
                .in_stride = stride,
                .n_outputs = MIN(step, panel->n_outputs - output),
                .n_rows = panel->n_rows,
                .n_cols = MIN(SLAB_COLS, part->n_cols - col),
                .sums = sums + output,
            };
            if (!in_place) decode_weights(job->cpu, rounding, &product, space);
            job->cpu->kernels->floats->product(&product);
        }
    }
}

static void multiply_int8(const struct matmul *job, const struct panel *panel, float *sums) {
    job->cpu->kernels->int8_product(&(struct int8_product){
        .format = format_of(panel->part->type),
        .weights = tensor_row(panel->part, panel->first_output),
        .in = (const struct input_chunk *)job->converted +
              input_row_start(panel->first_row, panel->part->n_cols),
        .n_outputs = panel->n_outputs,
        .n_rows = panel->n_rows,
        .n_cols = panel->part->n_cols,
        .sums = sums,
    });
}

static int count_panels(const struct tensor *part) { return CEIL_DIV(part->n_rows, PANEL_OUTPUTS); }

static void run_panel(const struct matmul *job, int index, struct band band, struct workspace *space) {
    struct panel panel = {.part = band.spec->parts, .first_row = band.first_row, .n_rows = band.n_rows};
    int part_start = 0;
    for (; index >= count_panels(panel.part); panel.part++) {
        index -= count_panels(panel.part);
        part_start += panel.part->n_rows;
    }
    panel.takes_fp8 = panel.part - band.spec->parts < backend_fp8_parts(&job->cpu->base, band.spec);
    panel.first_output = index * PANEL_OUTPUTS;
    panel.n_outputs = MIN(PANEL_OUTPUTS, panel.part->n_rows - panel.first_output);

    for (int i = 0; i < (job->spec->swiglu ? 2 : 1); i++, panel.part++) {
        memset(space->sums[i], 0,
               ROUND_UP((size_t)panel.n_rows, INPUT_TILE_ROWS) * PANEL_OUTPUTS * sizeof(float));
        if (takes_int8(&job->cpu->base, panel.part))
            multiply_int8(job, &panel, space->sums[i]);
        else
            multiply_floats(job, &panel, space, space->sums[i]);
    }

    size_t stride = (size_t)row_stride(matrix_spec_outputs(job->spec));
    for (int row = 0; row < panel.n_rows; row++) {
        const float *sums = space->sums[0] + row * PANEL_OUTPUTS, *up = space->sums[1] + row * PANEL_OUTPUTS;
        float *out = job->out + (panel.first_row + row) * stride + part_start + panel.first_output;
        if (job->spec->swiglu)
            job->cpu->kernels->floats->swiglu(sums, up, panel.n_outputs, out);
        else
            memcpy(out, sums, (size_t)panel.n_outputs * sizeof *out);
    }
}

static void run_task(void *context, int index, int thread) {
    const struct matmul *job = context;
    int tasks_per_band = CEIL_DIV(job->n_panels, job->panels_per_task),
        first = index % tasks_per_band * job->panels_per_task;
    for (int panel = first; panel < MIN(first + job->panels_per_task, job->n_panels); panel++)
        run_panel(job, panel, band_of(job, index / tasks_per_band), thread_scratch(job->cpu, thread));
}

static void run(struct matmul *job) {
    const struct backend *backend = &job->cpu->base;
    const struct matrix_spec *spec = job->spec;
    int most_rows = 0;
    for (int i = 0; i < job->n_bands; i++) most_rows = MAX(most_rows, band_of(job, i).n_rows);
    job->tiles_per_band = CEIL_DIV(most_rows, INPUT_TILE_ROWS);
    if (rounding_of(backend) != TYPE_F32 || has_int8_part(backend, spec))
        pool_run(backend->pool, convert_tile, job, job->n_bands * job->tiles_per_band);
    if (rounding_of(backend) != TYPE_F32) job->in = job->converted;

    for (int i = 0; i < (spec->swiglu ? 1 : spec->n_parts); i++)
        job->n_panels += count_panels(&spec->parts[i]);
    int even_share = job->n_panels * job->n_bands / (TASKS_PER_THREAD * pool_size(backend->pool));
    bool waits_for_memory = job->n_rows <= FEW_ROWS * job->n_bands;
    job->panels_per_task = waits_for_memory ? MAX(1, even_share) : 1;
    pool_run(backend->pool, run_task, job, CEIL_DIV(job->n_panels, job->panels_per_task) * job->n_bands);
}

void cpu_matmul(struct backend *backend, const struct matrix *matrix, const void *in, int n_rows, void *out,
                bool f32_out) {
    run(&(struct matmul){.cpu = cpu_of(backend),
                         .spec = &matrix->spec,
                         .in = in,
                         .converted = cpu_of(backend)->scratch,
                         .out = out,
                         .n_rows = n_rows,
                         .n_bands = CEIL_DIV(n_rows, BAND_ROWS),
                         .notes_saturation = !f32_out});
}

void cpu_matmul_top(struct backend *backend, const struct matrix *matrix, int n_outputs, const void *in,
                    int n_rows, float *out) {
    struct matrix top = *matrix;
    top.spec.parts[0].n_rows = n_outputs;
    cpu_matmul(backend, &top, in, n_rows, out, true);
}

void multiply_bands(struct cpu *cpu, const struct band *bands, int n_bands, const float *in, void *converted,
                    float *out) {
    if (!n_bands) return;
    struct matmul job = {cpu, bands->spec, bands, in, converted, out, .n_bands = n_bands};
    for (int i = 0; i < n_bands; i++) job.n_rows += bands[i].n_rows;
    run(&job);
}
