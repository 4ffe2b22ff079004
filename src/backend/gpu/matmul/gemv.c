#include "backend/gpu/matmul/gemv.h"

#include <assert.h>
#include <math.h>

enum {
    PROCESSOR_REGISTERS = 65536,
    /* What a block leaves of its multiprocessor's shared memory, if it can, to the short kernel before it. */
    NEIGHBOUR_BYTES = sizeof(struct gdn_step_shared) + 2048
};

static const struct gemv_kernel {
    enum kernel id;
    int tile_rows, max_strips, registers;
} KERNELS[] = {
    {KERNEL_gemv_8, 8, GEMV_8_STRIPS, 64},
    {KERNEL_gemv_16, 16, GEMV_16_STRIPS, 80},
    {KERNEL_gemv_32, 32, GEMV_32_STRIPS, 96},
};

static const struct gemv_kernel *choose_kernel(const struct gpu *gpu, int n_rows) {
    const struct gemv_kernel *kernel = KERNELS, *last = KERNELS + COUNT_OF(KERNELS) - 1;
    while (kernel < last && kernel->tile_rows < MAX(n_rows, gpu->set.gemv_min_rows)) kernel++;
    return kernel;
}

int gemv_tile_rows(const struct gpu *gpu, int n_rows) { return choose_kernel(gpu, n_rows)->tile_rows; }

/* ---- Listing the jobs ---- */

static struct gemv_job *add_job(struct gemv_args *args, enum gemv_form form, const h16 *in, int n_cols,
                                struct product_out out) {
    assert(args->n_jobs < GEMV_MAX_JOBS);
    struct gemv_job *job = &args->jobs[args->n_jobs++];
    *job = (struct gemv_job){.in = in, .out = out, .form = form, .n_cols = n_cols, .stride = n_cols};
    return job;
}

static struct gemv_weights packed_weights(const struct matrix *matrix, int part) {
    int type = matrix->parts[part].type;
    return (struct gemv_weights){.strips = matrix->data + matrix->parts[part].offset,
                                 .strip_step =
                                     (uint32_t)block_strip_bytes(type, ROUND_UP(matrix->n_cols, BLOCK_GROUP)),
                                 .type = type};
}

static struct gemv_weights dense_weights(const struct matrix *matrix, int first_strip) {
    size_t strip_bytes = block_strip_bytes(BLOCK_H16, matrix->n_cols);
    return (struct gemv_weights){.strips = matrix->data + (size_t)first_strip * strip_bytes,
                                 .strip_step = (uint32_t)strip_bytes * (matrix->swiglu ? 2 : 1),
                                 .type = BLOCK_DENSE};
}

struct gemv_job *gemv_add_matrix(struct gemv_args *args, const struct matrix *matrix, unsigned parts,
                                 const h16 *in, struct product_out out) {
    struct gemv_job *job = NULL;
    if (matrix->swiglu || !matrix->n_parts) {
        job = add_job(args, matrix->swiglu ? GEMV_SWIGLU : GEMV_PLAIN, in, matrix->n_cols, out);
        for (int i = 0; i < job->form; i++)
            job->weights[i] = matrix->n_parts ? packed_weights(matrix, i) : dense_weights(matrix, i);
        return job;
    }
    for (int i = 0; i < matrix->n_parts; i++) {
        if (!(parts >> i & 1)) continue;
        size_t value_bytes = out.is_f32 ? sizeof(float) : sizeof(h16);
        job = add_job(args, GEMV_PLAIN, in, matrix->n_cols, out);
        job->weights[0] = packed_weights(matrix, i);
        job->out.values = (uint8_t *)out.values + (size_t)matrix->parts[i].first_output * value_bytes;
        job->out.n_outputs = matrix->parts[i].n_rows;
    }
    return job;
}

void gemv_add_experts(struct gemv_args *args, const struct experts *experts, enum gemv_form form,
                      const h16 *in, struct product_out out) {
    bool is_swiglu = form == GEMV_SWIGLU;
    struct gemv_job *job =
        add_job(args, form, in, is_swiglu ? experts->shape.width : experts->shape.ffn_size, out);
    job->is_routed = true;
    job->pairs_a_row = is_swiglu ? experts->shape.n_chosen : 1;
    for (int i = 0; i < job->form; i++) {
        const struct packed_part *part = &experts->parts[is_swiglu ? EXPERT_GATE + i : EXPERT_DOWN];
        job->weights[i] = (struct gemv_weights){
            .offset = (uint32_t)part->offset, .strip_step = (uint32_t)part->strip_bytes, .type = part->type};
    }
}

/* ---- Shaping the blocks ---- */

struct shape {
    const struct gemv_kernel *kernel;
    int n_strips, n_stages;
    int n_blocks, n_threads, shared_bytes; /* these follow */
};

static int count_weights(const struct gemv_job *job) { return job->form == GEMV_SWIGLU ? 2 : 1; }

static void size_slots(const struct gpu *gpu, struct gemv_job *job) {
    job->slot_bytes = job->factor_bytes = 0;
    for (int i = 0; i < count_weights(job); i++) {
        int type = job->weights[i].type;
        int n_words = gpu->set.shares_factors ? factor_words(type) : 0;
        int k_tile_bytes =
            type == BLOCK_DENSE ? (int)sizeof(struct h16_k_tile) : (int)block_strip_bytes(type, K_TILE);
        job->slot_bytes = MAX(job->slot_bytes, k_tile_bytes);
        job->factor_bytes = MAX(job->factor_bytes, n_words * GEMV_FACTOR_BYTES);
    }
}

/* A loader's two strips must have one type. */
static int strip_multiple(const struct gemv_job *job) {
    return job->form == GEMV_MIX || job->weights[0].type != job->weights[count_weights(job) - 1].type ? 4 : 2;
}

/* Returns the bytes of shared memory that a block of the job takes. */
static int lay_out_job(struct gemv_job *job, struct shape shape, int input_bytes) {
    int tile_rows = shape.kernel->tile_rows;
    job->n_stages = shape.n_stages;
    job->ring_offset = (int)sizeof(struct gemv_outputs) + input_bytes;
    job->ring_bytes =
        MIN(job->n_stages, CEIL_DIV(job->n_cols, K_TILE)) * job->slot_bytes + 2 * job->factor_bytes;
    job->ring_bytes = MAX(job->ring_bytes, tile_rows * GEMV_SUM_STRIDE * (int)sizeof(float));
    int end = job->ring_offset + ROUND_UP(job->n_strips, 2) * job->ring_bytes;
    for (int i = 0; i < count_weights(job); i++) {
        struct gemv_weights *weights = &job->weights[i];
        bool shares_codebook = i > 0 && weights->type == job->weights[0].type;
        weights->grid_offset = shares_codebook ? job->weights[0].grid_offset : end;
        weights->grid_bytes = shares_codebook ? 0 : block_type(weights->type).grid_bytes;
        end += weights->grid_bytes;
    }
    return end;
}

/* The first job is the largest, and takes the most. One whose weights are several times as wide, as a float
 * part beside quantized ones, takes fewer strips, lest its rings decide how many the others get. */
static int count_strips(const struct gemv_args *args, const struct gemv_job *job, int most) {
    if (job == args->jobs) return most;
    int n_strips = most / MAX(job->slot_bytes / args->jobs[0].slot_bytes, 1), step = strip_multiple(job);
    return MAX(n_strips / step * step, step);
}

static struct shape lay_out(const struct gpu *gpu, struct gemv_args *args, int n_rows, struct shape shape) {
    args->in_rows = n_rows == 1 && shape.kernel->tile_rows < TILE ? 1 : shape.kernel->tile_rows;
    args->in_stages =
        args->in_rows == 1 ? GEMV_DEEP_STAGES : gemv_input_stages(shape.kernel->tile_rows, gpu->card.rdna);
    int input_bytes = args->in_stages * args->in_rows * GEMV_IN_STRIDE * (int)sizeof(h16);
    shape.n_blocks = shape.shared_bytes = shape.n_threads = 0;
    for (struct gemv_job *job = args->jobs; job < args->jobs + args->n_jobs; job++) {
        job->n_strips = count_strips(args, job, shape.n_strips);
        job->n_row_tiles =
            job->is_routed ? args->routing.max_tiles : CEIL_DIV(job->out.n_rows, shape.kernel->tile_rows);
        job->first_block = shape.n_blocks;
        shape.n_blocks += CEIL_DIV(job->out.n_outputs, job->n_strips / job->form * TILE) * job->n_row_tiles;
        shape.n_threads = MAX(shape.n_threads, gemv_waves(job->n_strips) * WAVE);
        int shared_bytes = lay_out_job(job, shape, input_bytes);
        shape.shared_bytes = MAX(shape.shared_bytes, shared_bytes);
    }
    return shape;
}

/* For more blocks than multiprocessors: the time that the busiest takes, in units of one strip's share. */
static double estimate(const struct gpu *gpu, struct shape shape) {
    assert(shape.n_threads > 0 && shape.shared_bytes > 0);
    int n_blocks = CEIL_DIV(shape.n_blocks, gpu->card.n_processors);
    int n_resident = MIN(PROCESSOR_REGISTERS / (shape.n_threads * shape.kernel->registers),
                         gpu->card.shared_bytes / shape.shared_bytes);
    int n_issued_strips = ROUND_UP(shape.n_strips, SCHEDULERS);
    double block = n_issued_strips + shape.kernel->tile_rows / 16.0;
    /* Other blocks hide a block's start and end. */
    return n_blocks * block * (1 + 0.3 / MIN(MAX(n_resident, 1), n_blocks));
}

/* The least blocks that give each multiprocessor at most one, or else those that promise the shortest time.
 * Its kernel is NULL if nothing fits. */
static struct shape choose_strips(const struct gpu *gpu, struct gemv_args *args, int n_rows,
                                  const struct gemv_kernel *kernel) {
    struct shape best = {0}, shape = {kernel, .n_stages = gpu->set.gemv_stages};
    double least = INFINITY;
    for (int i = 0; i < args->n_jobs; i++) size_slots(gpu, &args->jobs[i]);
    int step = strip_multiple(&args->jobs[0]);
    for (shape.n_strips = step; shape.n_strips <= shape.kernel->max_strips; shape.n_strips += step) {
        shape = lay_out(gpu, args, n_rows, shape);
        if (shape.shared_bytes > gpu->card.shared_bytes) break;
        if (shape.n_blocks <= gpu->card.n_processors) return shape;
        double time = estimate(gpu, shape);
        if (time >= least) continue;
        least = time;
        best = shape;
    }
    return best;
}

/* Where tall tiles leave no room for the rings, lower ones do. But the routing has settled its own. */
static struct shape choose_shape(const struct gpu *gpu, struct gemv_args *args, int n_rows) {
    struct shape shape = choose_strips(gpu, args, n_rows, choose_kernel(gpu, n_rows));
    if (shape.kernel || args->jobs[0].is_routed) return shape;
    return choose_strips(gpu, args, n_rows, choose_kernel(gpu, MIN(n_rows, TILE)));
}

/* Four multipliers would share their schedulers with the loaders, whose work on the factors holds them up. */
static struct shape try_three_strips(const struct gpu *gpu, struct gemv_args *args, int n_rows,
                                     struct shape shape) {
    if (shape.n_strips != SCHEDULERS || shape.kernel->tile_rows >= TILE || args->n_jobs > 1 ||
        args->jobs[0].form != GEMV_PLAIN || args->jobs[0].factor_bytes == 0)
        return shape;
    struct shape three = shape;
    three.n_strips = SCHEDULERS - 1;
    return lay_out(gpu, args, n_rows, three).n_blocks <= gpu->card.n_processors ? three : shape;
}

/* A lone block on each multiprocessor may have deeper rings. */
static struct shape spread_out(const struct gpu *gpu, struct gemv_args *args, int n_rows,
                               struct shape shape) {
    int room = gpu->card.shared_bytes - (gpu->set.uses_pdl ? NEIGHBOUR_BYTES : 0);
    shape = try_three_strips(gpu, args, n_rows, shape);
    struct shape other = shape;
    other.n_stages = gpu->set.gemv_deep_stages;
    if (lay_out(gpu, args, n_rows, other).shared_bytes <= room) shape = other;
    shape = lay_out(gpu, args, n_rows, shape);
    /* Blocks that start early go wherever there is room, and would gather on a few multiprocessors. */
    if (gpu->set.uses_pdl) shape.shared_bytes = MAX(shape.shared_bytes, gpu->card.shared_bytes / 2 + 1024);
    return shape;
}

bool gemv_fits(const struct gpu *gpu, struct gemv_args *args, int n_rows) {
    return choose_shape(gpu, args, n_rows).kernel != NULL;
}

void gemv_launch(struct gpu *gpu, struct gemv_args *args, int n_rows) {
    if (args->n_jobs == 0) return;
    struct shape shape = choose_shape(gpu, args, n_rows);
    assert(shape.kernel);
    bool is_spread = shape.n_blocks <= gpu->card.n_processors;
    shape = is_spread ? spread_out(gpu, args, n_rows, shape) : lay_out(gpu, args, n_rows, shape);
    struct launch launch = {shape.kernel->id, shape.n_blocks, .threads = shape.n_threads,
                            .shared_bytes = shape.shared_bytes};
    card_launch(&gpu->card, launch, args, sizeof *args);
}
