/* Dividing attention into blocks, and launching it (kernels/portable/attention/attention.h). */
#include <math.h>

#include "backend/gpu/matmul/fp8.h"

enum {
    SPLIT_PARTIALS = 32768, /* room for the partial results of spans that are split by segment */
    SPLIT_ITEMS = 16384
};

static int group_size(const struct attention_shape *shape) {
    return shape->n_heads ? shape->n_heads / shape->n_kv_heads : 0;
}

size_t gpu_plan_attention(const struct gpu *gpu, const struct workload *workload, struct capacity *c) {
    const struct attention_shape *shape = &workload->attention;
    int64_t n_queries = (int64_t)workload->max_rows * group_size(shape);
    int64_t n_segments = CEIL_DIV(workload->max_context, gpu->set.segment_keys);
    int64_t n_tiles = n_queries / ATTENTION_QUERIES + workload->max_spans;
    c->n_spare_partials = (int)MIN(n_queries * (n_segments - 1), SPLIT_PARTIALS);
    c->n_items = (int)(2 * n_tiles + MIN(n_tiles * (n_segments - 1), SPLIT_ITEMS));
    size_t n_partials =
        n_segments > 1 ? (size_t)(n_queries + (int64_t)workload->max_spans * (TILE - 1) + c->n_spare_partials)
                       : 0;
    return n_partials * (size_t)shape->n_kv_heads * (size_t)(shape->head_size + PARTIAL_EXTRA) *
           sizeof(float);
}

struct lister {
    struct attention_item *items;
    int n_items, n_partials;
    int spare_items, spare_partials; /* left for splitting */
    bool card_is_short;              /* whole items alone would leave processors idle */
};

/* Lists a tile of queries that see n_segments, split by segment where that is faster and there is room. */
static void list_tile(struct lister *l, struct attention_item item, int n_segments) {
    int64_t more_partials = (int64_t)(n_segments - 1) * item.n_queries;
    bool split = n_segments > 1 && (l->card_is_short || item.n_queries <= TILE) &&
                 more_partials <= l->spare_partials && n_segments - 1 <= l->spare_items;
    if (split) {
        l->spare_partials -= (int)more_partials;
        l->spare_items -= n_segments - 1;
    }
    for (int segment = 0; segment < (split ? n_segments : 1); segment++) {
        item.segment = split ? segment : -1;
        item.first_partial = l->n_partials;
        if (n_segments > 1) l->n_partials += split ? item.n_queries : ROUND_UP(item.n_queries, TILE);
        l->items[l->n_items++] = item;
    }
}

void gpu_list_attention(struct gpu *gpu, const struct batch *batch, struct attention_item *items) {
    int group = group_size(&gpu->attention), n_tiles = 0;
    for (int i = 0; i < batch->n_spans; i++)
        n_tiles += CEIL_DIV(gpu_dense_rows(gpu, &batch->spans[i]) * group, ATTENTION_QUERIES);
    struct lister lister = {
        .items = items,
        .spare_items = gpu->capacity.n_items - 2 * n_tiles,
        .spare_partials = gpu->capacity.n_spare_partials,
        .card_is_short = n_tiles * gpu->attention.n_kv_heads < gpu->card.n_processors,
    };
    /* Last tile first: it sees the most keys, and the short ones then fill the card's gaps. */
    for (int i = batch->n_spans - 1; i >= 0; i--) {
        const struct span *span = &batch->spans[i];
        for (int end = gpu_dense_rows(gpu, span) * group, first; end > 0; end = first) {
            first = (end - 1) / ATTENTION_QUERIES * ATTENTION_QUERIES;
            int n_keys = span->position + (end - 1) / group + 1;
            list_tile(&lister, (struct attention_item){i, first, end - first, 0, 0},
                      CEIL_DIV(n_keys, gpu->set.segment_keys));
        }
    }
    struct pass *pass = &gpu->pass;
    pass->n_items = lister.n_items;
    pass->n_fold_items = pass->max_fold_queries = 0;
    for (int i = 0; i < pass->n_items; i++) {
        if (items[i].segment != 0) continue;
        items[pass->n_items + pass->n_fold_items++] = items[i];
        pass->max_fold_queries = MAX(pass->max_fold_queries, items[i].n_queries);
    }
}

/* Prepares the queries and appends the keys and values. Returns the arguments with which to attend. */
static struct attention_args prepare(struct gpu *gpu, const struct attention_shape *shape,
                                     const struct attention_layer *layer, const void *in, void *out) {
    const struct pass *pass = &gpu->pass;
    int size = shape->head_size;
    struct attention_args args = {
        .batch = pass->batch,
        .items = pass->items,
        .in = in,
        .out = out,
        .q_norm = layer->q_norm,
        .k_norm = layer->k_norm,
        .rope = layer->rope,
        .pages = layer->pages,
        .page_bytes = layer->page_bytes,
        .partials = (float *)(gpu->scratch + gpu->capacity.gathered_bytes),
        .n_heads = shape->n_heads,
        .n_kv_heads = shape->n_kv_heads,
        .head_size = size,
        .rope_size = shape->rope_size,
        .gated = shape->gated,
        .in_stride = row_stride(attention_input_width(shape)),
        .segment_keys = gpu->set.segment_keys,
        .epsilon = layer->epsilon,
        .scale = 1.44269504f / sqrtf((float)size),
        .first_key = layer->hides_first_key,
    };
    const struct attention_args in_place = args;
    gpu_redirect_attention(gpu, &args);
    int n_runs = CEIL_DIV(shape->n_heads + 2 * shape->n_kv_heads, PREPARE_HEADS) * size / 8;
    card_launch(&gpu->card,
                (struct launch){KERNEL_attention_prepare, pass->batch.n_rows,
                                CEIL_DIV(n_runs, PREPARE_THREADS), .threads = PREPARE_THREADS},
                &args, sizeof args);
    gpu_gather_pages(gpu, layer);
    return pass->gather.reads_in_place ? in_place : args;
}

void gpu_append_kv(struct backend *backend, const struct attention_layer *layer, const void *in) {
    struct attention_shape without_queries = gpu_of(backend)->attention;
    without_queries.n_heads = 0;
    prepare(gpu_of(backend), &without_queries, layer, in, NULL);
}

void gpu_attention(struct backend *backend, const struct attention_layer *layer, const void *in, void *out) {
    struct gpu *gpu = gpu_of(backend);
    const struct pass *pass = &gpu->pass;
    const struct attention_shape *shape = &gpu->attention;
    int size = shape->head_size;
    struct attention_args args = prepare(gpu, shape, layer, in, out);
    if (size % FP8_BLOCK == 0)
        args.twin = fp8_twin_to_write(gpu, out, pass->batch.n_rows, attention_output_width(shape));
    backend_mark(backend, "attention keys");
    struct launch attend = gpu->set.attention(size, pass->gather.reads_in_place);
    attend.grid_x = pass->n_items * shape->n_kv_heads;
    card_launch(&gpu->card, attend, &args, sizeof args);
    args.items += pass->n_items;
    card_launch(&gpu->card,
                (struct launch){KERNEL_attention_fold, pass->max_fold_queries * shape->n_kv_heads,
                                pass->n_fold_items, .threads = size, .shared_bytes = size * (int)sizeof(h16)},
                &args, sizeof args);
    if (shape->n_kept_blocks) gpu_attend_sparsely(gpu, &args, layer->selected);
}
