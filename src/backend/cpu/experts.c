/* Routed experts. The rows that chose an expert are copied side by side, and take the ordinary products. As
 * those give a row the same bits in any company, so does this.
 *
 * A chosen expert's weight is exp(logit - the greatest), computed in f64, over the sum of those: of the
 * chosen ones, best first, or else `log_sum`'s of all. A result is one chain of fmaf from zero, over the
 * chosen experts, best first, and then the shared one. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/context.h"
#include "base/numerics.h"

_Static_assert(MAX_CHOSEN_EXPERTS <= IDEM_MAX_TOP, "routes are found as the best tokens are");

struct experts {
    struct moe_shape shape;
    struct matrix *in[MAX_EXPERTS], *out[MAX_EXPERTS];
};

static struct matrix_spec swiglu_of(const struct experts_spec *spec, int expert) {
    return (struct matrix_spec){.parts = {spec->gate[expert], spec->up[expert]},
                                .n_parts = 2,
                                .swiglu = true,
                                .n_fp8_parts = spec->is_fp8_operand ? 2 : 0};
}

static struct matrix_spec down_of(const struct experts_spec *spec, int expert) {
    return (struct matrix_spec){
        .parts = {spec->down[expert]}, .n_parts = 1, .n_fp8_parts = spec->is_fp8_operand};
}

size_t cpu_experts_bytes(const struct backend *backend, const struct experts_spec *spec) {
    struct matrix_spec in = swiglu_of(spec, 0), down = down_of(spec, 0);
    return (size_t)spec->shape.n_experts *
           (cpu_matrix_bytes(backend, &in) + cpu_matrix_bytes(backend, &down));
}

idem_status cpu_experts_open(struct backend *backend, const struct experts_spec *spec, struct experts **out,
                             idem_error *err) {
    struct experts *experts = *out = calloc(1, sizeof *experts);
    if (!experts) return FAIL_NO_MEMORY(err, "the experts");
    experts->shape = spec->shape;
    idem_status status = IDEM_OK;
    for (int i = 0; i < spec->shape.n_experts && status == IDEM_OK; i++) {
        struct matrix_spec in = swiglu_of(spec, i), down = down_of(spec, i);
        status = cpu_matrix_open(backend, &in, &experts->in[i], err);
        if (status == IDEM_OK) status = cpu_matrix_open(backend, &down, &experts->out[i], err);
    }
    if (status != IDEM_OK) {
        cpu_experts_close(backend, experts);
        *out = NULL;
    }
    return status;
}

void cpu_experts_close(struct backend *backend, struct experts *experts) {
    if (!experts) return;
    for (int i = 0; i < experts->shape.n_experts; i++) {
        cpu_matrix_close(backend, experts->in[i]);
        cpu_matrix_close(backend, experts->out[i]);
    }
    free(experts);
}

struct choice {
    int expert, seat; /* a seat is a row of the grouped arrays */
    float weight;
};

/* The shared scratch. */
struct arrays {
    struct choice *choices; /* [n_rows][n_chosen] */
    struct band *bands_in, *bands_out;
    float *rows;   /* [seat][width]: the inputs, and later the results */
    float *hidden; /* [seat][ffn_size] */
    void *converted;
};

static struct arrays carve_arrays(const struct backend *backend, const struct moe_shape *shape, int n_rows,
                                  struct carver *carver) {
    int n_choices = n_rows * shape->n_chosen, n_groups = MIN(n_choices, shape->n_experts);
    int n_seats = n_choices + n_groups * (INPUT_TILE_ROWS - 1);
    size_t n_bands = (size_t)n_groups + (size_t)n_choices / BAND_ROWS;
    struct arrays arrays;
    arrays.choices = carve(carver, (size_t)n_choices * sizeof(struct choice));
    arrays.bands_in = carve(carver, n_bands * sizeof(struct band));
    arrays.bands_out = carve(carver, n_bands * sizeof(struct band));
    arrays.rows = carve(carver, (size_t)n_seats * (size_t)shape->width * sizeof(float));
    arrays.hidden = carve(carver, (size_t)n_seats * (size_t)shape->ffn_size * sizeof(float));
    arrays.converted = carve(carver, converted_bytes(backend, n_seats, MAX(shape->width, shape->ffn_size)));
    return arrays;
}

struct scratch_size cpu_moe_scratch(const struct backend *backend, const struct workload *workload) {
    struct carver counter = {0};
    carve_arrays(backend, &workload->moe, workload->max_rows, &counter);
    return (struct scratch_size){counter.n_bytes, (size_t)workload->moe.width * sizeof(float)};
}

struct moe {
    struct cpu *cpu;
    const struct moe_shape *shape;
    const float *routes, *in;
    float *out;
    struct arrays arrays;
};

static const float *routes_of(const struct moe *job, int row) {
    return job->routes + (size_t)row * row_stride(job->shape->n_experts + 1);
}

static struct choice *choices_of(const struct moe *job, int row) {
    return job->arrays.choices + (size_t)row * job->shape->n_chosen;
}

static void route_row(void *context, int row, int thread) {
    (void)thread;
    const struct moe *job = context;
    const struct moe_shape *shape = job->shape;
    struct logit_summary best = {0};
    summarize_logits(job->cpu, routes_of(job, row), shape->n_experts, shape->n_chosen, &best);
    double powers[MAX_CHOSEN_EXPERTS], sum = 0;
    for (int i = 0; i < shape->n_chosen; i++) {
        powers[i] = isnan(best.sum) ? NAN : fixed_exp((double)best.top_logits[i] - best.max);
        sum += powers[i];
    }
    if (shape->softmax_over_all) sum = best.sum;
    for (int i = 0; i < shape->n_chosen; i++)
        choices_of(job, row)[i] =
            (struct choice){.expert = best.top_ids[i], .weight = (float)(powers[i] / sum)};
}

/* Seats each choice among those of its expert, and returns the number of bands. */
static int group_choices(const struct moe *job, const struct experts *experts, int n_rows) {
    struct choice *choices = job->arrays.choices, *end = choices_of(job, n_rows);
    int counts[MAX_EXPERTS] = {0}, starts[MAX_EXPERTS] = {0}, n_seats = 0, n_bands = 0;
    for (struct choice *choice = choices; choice < end; choice++) choice->seat = counts[choice->expert]++;
    for (int expert = 0; expert < job->shape->n_experts; expert++) {
        starts[expert] = n_seats;
        for (int done = 0; done < counts[expert]; done += BAND_ROWS, n_bands++) {
            int n_in_band = MIN(BAND_ROWS, counts[expert] - done);
            job->arrays.bands_in[n_bands] =
                (struct band){&experts->in[expert]->spec, n_seats + done, n_in_band};
            job->arrays.bands_out[n_bands] =
                (struct band){&experts->out[expert]->spec, n_seats + done, n_in_band};
        }
        n_seats += ROUND_UP(counts[expert], INPUT_TILE_ROWS);
    }
    for (struct choice *choice = choices; choice < end; choice++) choice->seat += starts[choice->expert];
    return n_bands;
}

static void seat_row(void *context, int row, int thread) {
    (void)thread;
    const struct moe *job = context;
    size_t width = (size_t)job->shape->width;
    note_saturation(job->cpu, row, job->in + row * width, job->shape->width);
    for (int i = 0; i < job->shape->n_chosen; i++)
        memcpy(job->arrays.rows + choices_of(job, row)[i].seat * width, job->in + row * width,
               width * sizeof(float));
}

static void combine_row(void *context, int row, int thread) {
    const struct moe *job = context;
    const struct moe_shape *shape = job->shape;
    const struct float_kernels *floats = job->cpu->kernels->floats;
    float *sum = thread_scratch(job->cpu, thread), *out = job->out + (size_t)row * shape->width;
    memset(sum, 0, (size_t)shape->width * sizeof *sum);
    for (int i = 0; i < shape->n_chosen; i++) {
        struct choice choice = choices_of(job, row)[i];
        note_saturation(job->cpu, row, job->arrays.hidden + (size_t)choice.seat * shape->ffn_size,
                        shape->ffn_size);
        floats->add_scaled(sum, job->arrays.rows + (size_t)choice.seat * shape->width, choice.weight,
                           shape->width);
    }
    floats->add_scaled(sum, out, floats->sigmoid(routes_of(job, row)[shape->n_experts]), shape->width);
    memcpy(out, sum, (size_t)shape->width * sizeof *sum);
}

void cpu_moe(struct backend *backend, const struct experts *experts, const float *routes, const void *in,
             int n_rows, void *out, const struct product_call *shared) {
    if (shared) backend_multiply(backend, shared, n_rows);
    struct cpu *cpu = cpu_of(backend);
    struct arrays arrays =
        carve_arrays(backend, &experts->shape, n_rows, &(struct carver){.base = cpu->scratch});
    struct moe job = {cpu, &experts->shape, routes, in, out, arrays};
    pool_run(backend->pool, route_row, &job, n_rows);
    int n_bands = group_choices(&job, experts, n_rows);
    pool_run(backend->pool, seat_row, &job, n_rows);
    multiply_bands(cpu, arrays.bands_in, n_bands, arrays.rows, arrays.converted, arrays.hidden);
    multiply_bands(cpu, arrays.bands_out, n_bands, arrays.hidden, arrays.converted, arrays.rows);
    pool_run(backend->pool, combine_row, &job, n_rows);
}
