/* The indexer of sparse attention: block keys, scores and the choice of blocks.
 *
 * A block's raw keys are added in order and the sum multiplied by 1 / block_tokens. A head's score is the f32
 * product of matmul.c, with the keys as weights, and rounds them and the queries as that does. */
#include <math.h>
#include <string.h>

#include "backend/cpu/context.h"
#include "base/half.h"

enum {
    MAX_PAGE_BLOCKS = PAGE_TOKENS / QSA_BLOCK,
    TILE_QUERIES = 12, /* rows that pass over a page of keys together */
    ROUND_TILES = 8,   /* whose scores are kept at once */
    TASK_BLOCKS = 32 * MAX_PAGE_BLOCKS,
    DIGIT_BITS = 8
};

_Static_assert((int)MAX_PAGE_BLOCKS <= (int)PANEL_OUTPUTS, "a page of keys is one panel");

static float *block_key(const struct index_shape *shape, const struct index_layer *layer,
                        const struct span *span, int block) {
    int page_blocks = index_page_blocks(shape);
    void *page = (uint8_t *)layer->keys + (size_t)span->pages[block / page_blocks] * layer->page_bytes;
    return (float *)page + block % page_blocks * shape->head_size;
}

/* ---- Queries and keys ---- */

struct indexing {
    const struct cpu *cpu;
    const struct index_shape *shape;
    const struct index_layer *layer;
    float *in;
};

static float *kept_key(const struct indexing *job, const struct span *span, int position) {
    void *slot = (uint8_t *)job->layer->states + (size_t)span->slot * job->layer->slot_bytes;
    return (float *)slot + position % index_kept_keys(job->shape) * job->shape->head_size;
}

static float *input_row(const struct indexing *job, int row) {
    return job->in + (size_t)row * index_input_width(job->shape);
}

static const float *raw_key(const struct indexing *job, const struct span *span, int position) {
    if (position < span->position) return kept_key(job, span, position);
    return input_row(job, span->first_row + position - span->position) + index_query_width(job->shape);
}

static void norm_and_turn(const struct indexing *job, const float *norm, int rope_row, float *head) {
    job->cpu->kernels->floats->norm(head, norm, job->layer->epsilon, job->shape->head_size, head);
    turn_head(job->layer->rope, job->cpu->attention.rope_size, rope_row, head);
}

static void close_block(const struct indexing *job, const struct span *span, int block) {
    int size = job->shape->head_size, n_tokens = job->shape->block_tokens, first = block * n_tokens;
    float *key = block_key(job->shape, job->layer, span, block);
    memcpy(key, raw_key(job, span, first), (size_t)size * sizeof *key);
    for (int i = 1; i < n_tokens; i++)
        job->cpu->kernels->floats->add(key, raw_key(job, span, first + i), size);
    for (int i = 0; i < size; i++) key[i] *= 1.0f / (float)n_tokens;
    norm_and_turn(job, job->layer->k_norm, first + span->rope_offset, key);
}

static void index_row(void *context, int row, int thread) {
    (void)thread;
    const struct indexing *job = context;
    const struct index_shape *shape = job->shape;
    const struct span *span = span_of_row(job->cpu->batch, row);
    int position = span->position + row - span->first_row;
    float *queries = input_row(job, row);
    bool is_finite = true;
    for (int i = 0; i < index_input_width(shape); i++) is_finite &= isfinite(queries[i]) != 0;
    for (int i = 0; !is_finite && i < index_query_width(shape); i++) queries[i] = NAN;
    for (int head = 0; head < shape->n_heads; head++)
        norm_and_turn(job, job->layer->q_norm, position + span->rope_offset,
                      queries + head * shape->head_size);
    if ((position + 1) % shape->block_tokens == 0) close_block(job, span, position / shape->block_tokens);
}

void cpu_index(struct backend *backend, const struct index_layer *layer, void *in) {
    const struct cpu *cpu = cpu_of(backend);
    const struct batch *batch = cpu->batch;
    struct indexing job = {cpu, &cpu->index, layer, in};
    pool_run(backend->pool, index_row, &job, batch->n_rows);
    for (const struct span *span = batch->spans; span < batch->spans + batch->n_spans; span++) {
        int end = span->position + span->n_rows;
        for (int position = MAX(end - index_kept_keys(&cpu->index), span->position); position < end;
             position++)
            memcpy(kept_key(&job, span, position), raw_key(&job, span, position),
                   (size_t)cpu->index.head_size * sizeof(float));
    }
}

/* ---- Scores and selection ---- */

/* Consecutive rows of one span, which all must choose. */
struct tile {
    const struct span *span;
    int first_row, n_rows, position;
};

struct selection {
    const struct cpu *cpu;
    const struct index_layer *layer;
    const float *queries;
    int32_t *selected;
    float *scores_out; /* may be NULL */
    size_t score_stride;
    struct tile tiles[ROUND_TILES];
    int n_tiles,
        max_blocks; /* of this round, whose scores are [tile][TILE_QUERIES][max_blocks] in the scratch */
};

/* One thread's. */
struct index_workspace {
    float *queries; /* [TILE_QUERIES][n_heads][head_size] */
    float *keys;    /* [MAX_PAGE_BLOCKS][head_size] */
    float *sums;    /* [TILE_QUERIES][n_heads][PANEL_OUTPUTS] */
};

static size_t workspace_bytes(const struct index_shape *shape) {
    int n_values = TILE_QUERIES * index_query_width(shape) + MAX_PAGE_BLOCKS * shape->head_size +
                   TILE_QUERIES * shape->n_heads * PANEL_OUTPUTS;
    return (size_t)n_values * sizeof(float);
}

static struct index_workspace workspace_at(const struct index_shape *shape, float *queries) {
    float *keys = queries + TILE_QUERIES * index_query_width(shape);
    return (struct index_workspace){queries, keys, keys + MAX_PAGE_BLOCKS * shape->head_size};
}

struct scratch_size cpu_select_scratch(const struct workload *workload) {
    if (!workload->attention.n_kept_blocks) return (struct scratch_size){0};
    size_t max_blocks = (size_t)(workload->max_context / workload->index.block_tokens);
    return (struct scratch_size){max_blocks * ROUND_TILES * TILE_QUERIES * sizeof(float),
                                 workspace_bytes(&workload->index)};
}

static float *scores_of(const struct selection *job, int tile, int row) {
    return (float *)(void *)job->cpu->scratch + (size_t)(tile * TILE_QUERIES + row) * job->max_blocks;
}

/* Returns the values as products take them, in `rounded` if they have to change. */
static const float *round_for_product(const struct cpu *cpu, const float *values, int width, float *rounded) {
    if (rounding_of(&cpu->base) == TYPE_F32) return values;
    cpu->kernels->floats->round(rounding_of(&cpu->base), values, width, rounded);
    return rounded;
}

static void score_page(const struct selection *job, int index, int first_block, int n_blocks,
                       const struct index_workspace *space) {
    const struct index_shape *shape = &job->cpu->index;
    const struct tile *tile = &job->tiles[index];
    const float *keys = round_for_product(job->cpu, block_key(shape, job->layer, tile->span, first_block),
                                          n_blocks * shape->head_size, space->keys);
    memset(space->sums, 0, (size_t)tile->n_rows * shape->n_heads * PANEL_OUTPUTS * sizeof(float));
    job->cpu->kernels->floats->product(&(struct product){
        .type = TYPE_F32,
        .weights = (const uint8_t *)keys,
        .weight_row_bytes = (size_t)shape->head_size * sizeof(float),
        .in = space->queries,
        .in_stride = shape->head_size,
        .n_outputs = n_blocks,
        .n_rows = tile->n_rows * shape->n_heads,
        .n_cols = shape->head_size,
        .sums = space->sums,
    });
    const float *sums = space->sums;
    for (int row = 0; row < tile->n_rows; row++) {
        float scores[MAX_PAGE_BLOCKS] = {0};
        for (int head = 0; head < shape->n_heads; head++, sums += PANEL_OUTPUTS)
            for (int i = 0; i < MAX_PAGE_BLOCKS; i++) scores[i] += MAX(sums[i], 0);
        memcpy(scores_of(job, index, row) + first_block, scores, (size_t)n_blocks * sizeof *scores);
    }
}

/* Every row of a tile is scored as far as the last one sees. */
static void score_tile(void *context, int task, int thread) {
    const struct selection *job = context;
    const struct index_shape *shape = &job->cpu->index;
    int index = task % job->n_tiles, first = task / job->n_tiles * TASK_BLOCKS;
    const struct tile *tile = &job->tiles[index];
    int end = MIN(first + TASK_BLOCKS, whole_blocks(job->cpu, tile->position + tile->n_rows - 1));
    struct index_workspace space = workspace_at(shape, thread_scratch(job->cpu, thread));
    int width = index_query_width(shape), page_blocks = index_page_blocks(shape);
    for (int row = 0; first < end && row < tile->n_rows; row++) {
        float *copy = space.queries + row * width;
        memcpy(copy, job->queries + (size_t)(tile->first_row + row) * index_input_width(shape),
               (size_t)width * sizeof *copy);
        round_for_product(job->cpu, copy, width, copy);
    }
    for (int block = first; block < end; block += page_blocks)
        score_page(job, index, block, MIN(page_blocks, end - block), &space);
}

/* Scores are +0 or more, so their bits sort as they do. This finds those of the last score that is kept, a
 * digit at a time, and so how many of its equals are. */
static void keep_best(const float *scores, int n_scores, int n_kept, int32_t *kept) {
    uint32_t least = 0, known = 0, digits = (1U << DIGIT_BITS) - 1;
    int n_equal = n_kept;
    for (int shift = 32 - DIGIT_BITS; shift >= 0; known |= digits << shift, shift -= DIGIT_BITS) {
        int counts[1 << DIGIT_BITS] = {0};
        for (int i = 0; i < n_scores; i++)
            if ((f32_to_bits(scores[i]) & known) == least) counts[f32_to_bits(scores[i]) >> shift & digits]++;
        uint32_t digit = digits;
        for (; digit > 0 && counts[digit] < n_equal; digit--) n_equal -= counts[digit];
        least |= digit << shift;
    }
    for (int i = 0; i < n_scores; i++) {
        uint32_t bits = f32_to_bits(scores[i]);
        if (bits > least || (bits == least && n_equal-- > 0)) *kept++ = i;
    }
}

static void select_row(void *context, int task, int thread) {
    (void)thread;
    const struct selection *job = context;
    int index = task / TILE_QUERIES, in_tile = task % TILE_QUERIES,
        n_kept = job->cpu->attention.n_kept_blocks;
    const struct tile *tile = &job->tiles[index];
    if (in_tile >= tile->n_rows) return;
    size_t row = (size_t)tile->first_row + (size_t)in_tile;
    int n_blocks = whole_blocks(job->cpu, tile->position + in_tile);
    const float *scores = scores_of(job, index, in_tile);
    keep_best(scores, n_blocks, n_kept, job->selected + row * n_kept);
    if (isnan(job->queries[row * index_input_width(&job->cpu->index)]))
        job->selected[row * n_kept] = QSA_SPOILT;
    if (job->scores_out)
        memcpy(job->scores_out + row * job->score_stride, scores, (size_t)n_blocks * sizeof *scores);
}

static void run_round(struct selection *job) {
    struct pool *pool = job->cpu->base.pool;
    if (!job->n_tiles) return;
    pool_run(pool, score_tile, job, job->n_tiles * CEIL_DIV(job->max_blocks, TASK_BLOCKS));
    pool_run(pool, select_row, job, job->n_tiles * TILE_QUERIES);
    job->n_tiles = job->max_blocks = 0;
}

void cpu_select_blocks(struct backend *backend, const struct index_layer *layer, const void *queries,
                       int32_t *selected, float *scores, int score_stride) {
    const struct cpu *cpu = cpu_of(backend);
    struct selection job = {cpu, layer, queries, selected, scores, (size_t)score_stride, .n_tiles = 0};
    for (const struct span *span = cpu->batch->spans; span < cpu->batch->spans + cpu->batch->n_spans;
         span++) {
        int n_dense = MAX(first_sparse_position(cpu) - span->position, 0);
        for (int done = n_dense; done < span->n_rows; done += TILE_QUERIES) {
            int n_rows = MIN(TILE_QUERIES, span->n_rows - done), position = span->position + done;
            job.tiles[job.n_tiles++] = (struct tile){span, span->first_row + done, n_rows, position};
            job.max_blocks = MAX(job.max_blocks, whole_blocks(cpu, position + n_rows - 1));
            if (job.n_tiles == ROUND_TILES) run_round(&job);
        }
    }
    run_round(&job);
}
