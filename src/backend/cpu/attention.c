/* Attention over paged keys and values: f32, or int8 that is widened a segment at a time.
 *
 * A head is normed, then turned: (x, y) becomes (fmaf(-y, sin, x * cos), fmaf(x, sin, y * cos)). A query is
 * then multiplied by 1 / sqrtf(head_size). Keys fall in segments on absolute multiples of SEGMENT_KEYS. A
 * row's first segment starts its total, the others are folded into it in order, and the result is (value /
 * sum) * sigmoid(gate).
 *
 * A batch of many rows has a task for each block of rows and KV head, which folds as it goes. A batch of few
 * has a task for each segment too, and folds afterwards. The arithmetic is the same.
 *
 * A row that sees only selected blocks takes their keys and its tail as if they were a sequence of their own.
 * Each segment is then copied together first, so a model with sparse attention keeps its keys in runs of
 * QSA_BLOCK tokens, of which a block is one or more: [run][head_size][QSA_BLOCK]. */
#include <math.h>
#include <string.h>

#include "backend/cpu/context.h"
#include "backend/cpu/kv_int8.h"

enum { BLOCK_ROWS = 12, MAX_SPLIT_ROWS = 4, MAX_HEAD_SIZE = 256 };

/* Consecutive rows of one span. */
struct block {
    const int32_t *pages;
    int first_row, n_rows, position, rope_offset;
    int n_keys;              /* that the first row sees */
    const int32_t *selected; /* of its only row; NULL if its rows see all */
    bool is_spoilt;
};

/* Of queries in the order [row][head of the group]. */
struct results {
    struct partial *partials;
    float *values;
};

struct attention {
    const struct cpu *cpu;
    const struct attention_shape *shape;
    const struct attention_layer *layer;
    const float *in;
    float *out;
    const struct block *blocks;
    int n_blocks, group;
    size_t head_bytes; /* of a page */
    int n_segments;    /* of the longest sequence, if the segments are tasks */
    uint8_t *segments; /* their results: [block][KV head][segment] */
};

struct workspace {
    float *queries, *scores;
    struct results total, next;
    float *gathered; /* sparse attention and int8: the pages of a segment */
};

static size_t results_bytes(int n_queries, int head_size) {
    return ROUND_UP((size_t)n_queries * (head_size * sizeof(float) + sizeof(struct partial)), CACHE_LINE);
}

static struct results results_at(void *memory, int n_queries, int head_size) {
    float *values = memory;
    return (struct results){(struct partial *)(values + n_queries * head_size), values};
}

static size_t blocks_bytes(int n_blocks) { return ROUND_UP(n_blocks * sizeof(struct block), CACHE_LINE); }

struct scratch_size cpu_attention_scratch(const struct backend *backend, const struct workload *workload) {
    const struct attention_shape *shape = &workload->attention;
    if (shape->n_kv_heads == 0) return (struct scratch_size){0};
    int group = shape->n_heads / shape->n_kv_heads, n_queries = BLOCK_ROWS * group;
    size_t n_splits =
        (size_t)MAX_SPLIT_ROWS * shape->n_kv_heads * CEIL_DIV(workload->max_context, SEGMENT_KEYS);
    return (struct scratch_size){
        .shared = blocks_bytes(workload->max_rows) + n_splits * results_bytes(group, shape->head_size),
        .per_thread = (size_t)n_queries * (shape->head_size + SEGMENT_KEYS) * sizeof(float) +
                      2 * results_bytes(n_queries, shape->head_size) +
                      (shape->n_kept_blocks || backend->int8_kv
                           ? 2 * (size_t)SEGMENT_KEYS * shape->head_size * sizeof(float)
                           : 0),
    };
}

static struct workspace workspace_of(const struct attention *job, int thread) {
    int n_queries = BLOCK_ROWS * job->group, head_size = job->shape->head_size;
    float *queries = thread_scratch(job->cpu, thread), *scores = queries + n_queries * head_size;
    uint8_t *results = (uint8_t *)(scores + n_queries * SEGMENT_KEYS);
    size_t n_bytes = results_bytes(n_queries, head_size);
    return (struct workspace){queries, scores, results_at(results, n_queries, head_size),
                              results_at(results + n_bytes, n_queries, head_size),
                              (float *)(results + 2 * n_bytes)};
}

size_t cpu_kv_page_bytes(const struct backend *backend, const struct attention_shape *shape) {
    return backend->int8_kv ? kv_int8_page_bytes(shape) : kv_page_values(shape) * sizeof(float);
}

/* In the layout of struct segment, if attention is dense and the KV is f32. */
static float *page_of(const struct attention *job, const struct block *block, int position, int kv_head) {
    uint8_t *page =
        (uint8_t *)job->layer->pages + (size_t)block->pages[position / PAGE_TOKENS] * job->layer->page_bytes;
    return (void *)(page + (size_t)kv_head * job->head_bytes);
}

static int key_run(const struct attention *job) {
    return job->shape->n_kept_blocks ? QSA_BLOCK : PAGE_TOKENS;
}

static struct int8_page as_int8(const struct attention *job, void *page) {
    return (struct int8_page){page, job->shape->head_size, key_run(job)};
}

static const float *input_row(const struct attention *job, int row) {
    return job->in + (size_t)row * attention_input_width(job->shape);
}

static const float *input_query(const struct attention *job, int row, int head) {
    return input_row(job, row) + head * job->shape->head_size * (job->shape->gated ? 2 : 1);
}

void turn_head(const float *rope, int rope_size, int rope_row, float *head) {
    int half = rope_size / 2;
    rope += (size_t)rope_row * rope_size;
    for (int i = 0; i < half; i++) {
        float x = head[i], y = head[i + half], cosine = rope[2 * i], sine = rope[2 * i + 1];
        head[i] = fmaf(-y, sine, x * cosine);
        head[i + half] = fmaf(x, sine, y * cosine);
    }
}

static void norm_and_turn(const struct attention *job, const float *in, const float *norm, int rope_row,
                          float *out) {
    int head_size = job->shape->head_size;
    if (norm)
        job->cpu->kernels->floats->norm(in, norm, job->layer->epsilon, head_size, out);
    else
        memcpy(out, in, (size_t)head_size * sizeof *out);
    turn_head(job->layer->rope, job->shape->rope_size, rope_row, out);
}

static void append_block(void *context, int index, int thread) {
    (void)thread;
    const struct attention *job = context;
    const struct attention_shape *shape = job->shape;
    const struct block *block = &job->blocks[index % job->n_blocks];
    int kv_head = index / job->n_blocks, head_size = shape->head_size;
    for (int i = 0; i < block->n_rows; i++) {
        const float *in =
            input_row(job, block->first_row + i) + attention_query_width(shape) + kv_head * head_size;
        int position = block->position + i, token = position % PAGE_TOKENS;
        float key[MAX_HEAD_SIZE], *page = page_of(job, block, position, kv_head);
        norm_and_turn(job, in, job->layer->k_norm, position + block->rope_offset, key);
        if (job->cpu->base.int8_kv) {
            int8_page_put(as_int8(job, page), token, key, in + shape->n_kv_heads * head_size);
            continue;
        }
        int run = key_run(job);
        float *column = page + (token - token % run) * head_size + token % run;
        for (int j = 0; j < head_size; j++) column[j * run] = key[j];
        memcpy(page + (PAGE_TOKENS + token) * head_size, in + shape->n_kv_heads * head_size,
               (size_t)head_size * sizeof *in);
    }
}

static void load_queries(const struct attention *job, const struct block *block, int kv_head,
                         float *queries) {
    int head_size = job->shape->head_size;
    float scale = 1 / sqrtf((float)head_size);
    for (int i = 0; i < block->n_rows * job->group; i++, queries += head_size) {
        int row = i / job->group, head = kv_head * job->group + i % job->group;
        norm_and_turn(job, input_query(job, block->first_row + row, head), job->layer->q_norm,
                      block->position + block->rope_offset + row, queries);
        for (int j = 0; j < head_size; j++) queries[j] *= scale;
    }
}

/* Every row of a block reaches the same segments, because no block crosses the start of one. */
static int count_segments(const struct block *block) { return CEIL_DIV(block->n_keys, SEGMENT_KEYS); }

/* The position of a key among those that the rows see. */
static int position_of_key(const struct attention *job, const struct block *block, int key) {
    if (!block->selected) return key;
    int block_tokens = job->cpu->index.block_tokens, place = key / block_tokens;
    int number =
        place < job->shape->n_kept_blocks ? block->selected[place] : whole_blocks(job->cpu, block->position);
    return number * block_tokens + key % block_tokens;
}

/* Copies the runs that hold n_keys keys to a page in the layout of struct segment. */
static void gather_page(const struct attention *job, const struct block *block, int kv_head, int first_key,
                        int n_keys, float *to) {
    int head_size = job->shape->head_size;
    const float *keys[PAGE_TOKENS / QSA_BLOCK];
    int n_blocks = CEIL_DIV(n_keys, QSA_BLOCK);
    for (int i = 0; i < n_blocks; i++) {
        int position = position_of_key(job, block, first_key + i * QSA_BLOCK);
        keys[i] = page_of(job, block, position, kv_head) + position % PAGE_TOKENS * head_size;
        prefetch((const uint8_t *)keys[i], QSA_BLOCK * (size_t)head_size * sizeof(float));
        memcpy(to + (PAGE_TOKENS + i * QSA_BLOCK) * head_size, keys[i] + PAGE_TOKENS * head_size,
               QSA_BLOCK * (size_t)head_size * sizeof(float));
    }
    for (int j = 0; j < head_size; j++)
        for (int i = 0; i < n_blocks; i++)
            memcpy(to + j * PAGE_TOKENS + i * QSA_BLOCK, keys[i] + j * QSA_BLOCK, QSA_BLOCK * sizeof(float));
}

/* The same from int8. */
static void widen_page(const struct attention *job, const struct block *block, int kv_head, int first_key,
                       int n_keys, float *to) {
    for (int key = 0; key < n_keys; key += key_run(job)) {
        int position = position_of_key(job, block, first_key + key);
        int8_page_widen(as_int8(job, page_of(job, block, position, kv_head)), position % PAGE_TOKENS, to,
                        key);
    }
}

static void attend_segment(const struct attention *job, const struct block *block, int kv_head, int index,
                           const struct workspace *space, struct results results) {
    int first_key = index * SEGMENT_KEYS;
    struct segment segment = {
        .queries = space->queries,
        .n_rows = block->n_rows,
        .group = job->group,
        .head_size = job->shape->head_size,
        .n_keys = MIN(block->n_keys - first_key, SEGMENT_KEYS),
        .hides_first = index == 0 && job->layer->hides_first_key && !block->selected,
        .scores = space->scores,
        .partials = results.partials,
        .values = results.values,
    };
    int n_keys = MIN(block->n_keys + block->n_rows - 1 - first_key, SEGMENT_KEYS);
    for (int key = 0; key < n_keys; key += PAGE_TOKENS) {
        float *page;
        bool is_int8 = job->cpu->base.int8_kv;
        if (job->shape->n_kept_blocks || is_int8) {
            page = space->gathered + 2 * key * job->shape->head_size;
            (is_int8 ? widen_page : gather_page)(job, block, kv_head, first_key + key,
                                                 MIN(n_keys - key, PAGE_TOKENS), page);
        } else {
            page = page_of(job, block, first_key + key, kv_head);
        }
        segment.pages[key / PAGE_TOKENS] = page;
    }
    job->cpu->kernels->floats->attend(&segment);
}

static void fold_results(const struct attention *job, const struct block *block, struct results total,
                         struct results next) {
    int head_size = job->shape->head_size;
    for (int i = 0; i < block->n_rows * job->group; i++)
        job->cpu->kernels->floats->fold(&total.partials[i], total.values + i * head_size, &next.partials[i],
                                        next.values + i * head_size, head_size);
}

static void store_results(const struct attention *job, const struct block *block, int kv_head,
                          struct results total) {
    int head_size = job->shape->head_size;
    for (int i = 0; i < block->n_rows * job->group; i++) {
        int row = block->first_row + i / job->group, head = kv_head * job->group + i % job->group;
        float *out = job->out + (size_t)row * attention_output_width(job->shape) + head * head_size;
        float sum = block->is_spoilt ? NAN : total.partials[i].sum;
        for (int j = 0; j < head_size; j++) out[j] = total.values[i * head_size + j] / sum;
        if (job->shape->gated)
            job->cpu->kernels->floats->gate(out, input_query(job, row, head) + head_size, head_size);
    }
}

/* Late blocks, which take longest, go first. */
static void attend_block(void *context, int index, int thread) {
    const struct attention *job = context;
    const struct block *block = &job->blocks[job->n_blocks - 1 - index % job->n_blocks];
    int kv_head = index / job->n_blocks;
    struct workspace space = workspace_of(job, thread);
    load_queries(job, block, kv_head, space.queries);
    attend_segment(job, block, kv_head, 0, &space, space.total);
    for (int segment = 1; segment < count_segments(block); segment++) {
        attend_segment(job, block, kv_head, segment, &space, space.next);
        fold_results(job, block, space.total, space.next);
    }
    store_results(job, block, kv_head, space.total);
}

static struct results split_results(const struct attention *job, int index) {
    int head_size = job->shape->head_size;
    return results_at(job->segments + index * results_bytes(job->group, head_size), job->group, head_size);
}

static void attend_split(void *context, int index, int thread) {
    const struct attention *job = context;
    int segment = index % job->n_segments, kv_head = index / job->n_segments % job->shape->n_kv_heads;
    const struct block *block = &job->blocks[index / job->n_segments / job->shape->n_kv_heads];
    if (segment >= count_segments(block)) return;
    struct workspace space = workspace_of(job, thread);
    load_queries(job, block, kv_head, space.queries);
    attend_segment(job, block, kv_head, segment, &space, split_results(job, index));
}

static void fold_splits(void *context, int index, int thread) {
    (void)thread;
    const struct attention *job = context;
    const struct block *block = &job->blocks[index / job->shape->n_kv_heads];
    struct results total = split_results(job, index * job->n_segments);
    for (int segment = 1; segment < count_segments(block); segment++)
        fold_results(job, block, total, split_results(job, index * job->n_segments + segment));
    store_results(job, block, index % job->shape->n_kv_heads, total);
}

/* The block that starts after `done` rows of a span. A spoilt row takes the first blocks, to no purpose. */
static struct block cut_block(const struct attention *job, const struct span *span, int done, int max_rows) {
    int position = span->position + done, n_kept = job->shape->n_kept_blocks;
    struct block block = {span->pages, span->first_row + done, 1,
                          position,    span->rope_offset,      .n_keys = position + 1};
    int n_dense = job->layer->selected ? first_sparse_position(job->cpu) - position : max_rows;
    if (n_dense > 0) {
        int to_segment_end = SEGMENT_KEYS - position % SEGMENT_KEYS;
        block.n_rows = MIN(MIN(max_rows, n_dense), MIN(to_segment_end, span->n_rows - done));
        return block;
    }
    const int32_t *selected = job->layer->selected + (size_t)block.first_row * n_kept;
    int block_tokens = job->cpu->index.block_tokens;
    block.n_keys = n_kept * block_tokens + (position + 1) % block_tokens;
    block.is_spoilt = selected[0] == QSA_SPOILT;
    block.selected = block.is_spoilt ? NULL : selected;
    return block;
}

static int cut_blocks(const struct attention *job, int max_rows, struct block *blocks) {
    const struct batch *batch = job->cpu->batch;
    int n_blocks = 0;
    for (const struct span *span = batch->spans; span < batch->spans + batch->n_spans; span++)
        for (int done = 0; done < span->n_rows; done += blocks[n_blocks++].n_rows)
            blocks[n_blocks] = cut_block(job, span, done, max_rows);
    return n_blocks;
}

/* Cuts the batch into blocks, and appends their keys and values. */
static struct attention append(const struct cpu *cpu, const struct attention_shape *shape,
                               const struct attention_layer *layer, const void *in, int block_rows) {
    struct block *blocks = (void *)cpu->scratch;
    struct attention job = {cpu, shape, layer, in, NULL, blocks, .group = shape->n_heads / shape->n_kv_heads};
    job.head_bytes = cpu_kv_page_bytes(&cpu->base, shape) / (size_t)shape->n_kv_heads;
    job.n_blocks = cut_blocks(&job, block_rows, blocks);
    pool_run(cpu->base.pool, append_block, &job, job.n_blocks * shape->n_kv_heads);
    return job;
}

void cpu_append_kv(struct backend *backend, const struct attention_layer *layer, const void *in) {
    struct attention_shape without_queries = cpu_of(backend)->attention;
    without_queries.n_heads = 0;
    append(cpu_of(backend), &without_queries, layer, in, BLOCK_ROWS);
}

void cpu_attention(struct backend *backend, const struct attention_layer *layer, const void *in, void *out) {
    const struct cpu *cpu = cpu_of(backend);
    bool split = cpu->batch->n_rows <= MAX_SPLIT_ROWS;
    struct attention job = append(cpu, &cpu->attention, layer, in, split ? 1 : BLOCK_ROWS);
    job.out = out;
    int n_tasks = job.n_blocks * job.shape->n_kv_heads;
    if (!split) {
        pool_run(backend->pool, attend_block, &job, n_tasks);
        return;
    }
    job.segments = cpu->scratch + blocks_bytes(job.n_blocks);
    for (int i = 0; i < job.n_blocks; i++)
        job.n_segments = MAX(job.n_segments, count_segments(&job.blocks[i]));
    pool_run(backend->pool, attend_split, &job, n_tasks * job.n_segments);
    pool_run(backend->pool, fold_splits, &job, n_tasks);
}
