/* Launching the index of sparse attention, the choice of blocks, and attention over them. */
#include "args/qsa.h"

#include "backend/gpu/internal.h"

_Static_assert(SCORE_PAGES *QSA_PAGE_BLOCKS *QSA_HEAD_SIZE * sizeof(h16) <= SCORE_SHARED_BYTES,
               "keys and queries");

enum {
    PAGE_SCORE_BYTES = (QSA_PAGE_BLOCKS + 1) * sizeof(float), /* of one row: the scores and their maximum */
    /* Rows are scored in rounds that fit this, or a chunk at a time if that takes more. */
    ROUND_BYTES = 512 << 20,
    SPLIT_BLOCKS_A_PROCESSOR = 4 /* with fewer, attention is split by segment */
};

int gpu_dense_rows(const struct gpu *gpu, const struct span *span) {
    if (!gpu->attention.n_kept_blocks) return span->n_rows;
    int first_sparse = (gpu->attention.n_kept_blocks + 1) * QSA_BLOCK - 1;
    return MIN(span->n_rows, MAX(first_sparse - span->position, 0));
}

/* Short segments let the emulator's small tests cross several. */

static int count_segments(const struct gpu *gpu, const struct attention_shape *shape) {
    return CEIL_DIV(shape->n_kept_blocks * QSA_BLOCK, gpu->set.sparse_segment_keys);
}

static int most_split_rows(const struct gpu *gpu, const struct attention_shape *shape) {
    return SPLIT_BLOCKS_A_PROCESSOR * gpu->card.n_processors / shape->n_kv_heads;
}

size_t gpu_plan_sparse(const struct gpu *gpu, const struct workload *workload, struct capacity *c) {
    const struct attention_shape *shape = &workload->attention;
    if (!shape->n_kept_blocks) return 0;
    size_t row_bytes = (size_t)CEIL_DIV(workload->max_context, PAGE_TOKENS) * PAGE_SCORE_BYTES;
    c->score_bytes = MIN((size_t)workload->max_rows * row_bytes, MAX(GDN_CHUNK * row_bytes, ROUND_BYTES));
    int n_split = MIN(workload->max_rows, most_split_rows(gpu, shape)) * count_segments(gpu, shape);
    size_t n_results = (size_t)MAX(workload->max_rows, n_split) * (size_t)shape->n_heads;
    return MAX(c->score_bytes, n_results * SPARSE_WAVES * SPARSE_PARTIAL * sizeof(float));
}

void gpu_index(struct backend *backend, const struct index_layer *layer, void *in) {
    struct gpu *gpu = gpu_of(backend);
    struct index_args args = {gpu->pass.batch,
                              in,
                              layer->q_norm,
                              layer->k_norm,
                              layer->rope,
                              gpu_page_memory(gpu, layer->keys, layer->mapped_keys, layer->page_bytes),
                              layer->states,
                              layer->slot_bytes,
                              gpu->index.n_heads,
                              gpu->index.head_size,
                              gpu->attention.rope_size,
                              layer->epsilon};
    struct launch launch = {KERNEL_index_rows, CEIL_DIV(args.batch.n_rows, INDEX_THREADS / WAVE),
                            .threads = INDEX_THREADS};
    card_launch(&gpu->card, launch, &args, sizeof args);
}

/* Some of the pass's chunks, which are scored together. */
struct round {
    int first_chunk, end_chunk, first_row, end_row;
    int n_tokens; /* the most that one of its rows sees */
};

static struct round next_round(const struct gpu *gpu, struct round last) {
    struct round round = {last.end_chunk, last.end_chunk, last.end_row, last.end_row, 0};
    while (round.end_chunk < gpu->pass.n_chunks) {
        const struct chunk_info *chunk = &gpu->pass.host_chunks[round.end_chunk];
        int end = MIN(chunk->position + GDN_CHUNK, chunk->span.position + chunk->span.n_rows);
        int end_row = chunk->span.first_row + end - chunk->span.position, n_tokens = MAX(round.n_tokens, end);
        size_t row_bytes = (size_t)CEIL_DIV(n_tokens, PAGE_TOKENS) * PAGE_SCORE_BYTES;
        if (round.n_tokens && (size_t)(end_row - round.first_row) * row_bytes > gpu->capacity.score_bytes)
            break;
        round = (struct round){round.first_chunk, round.end_chunk + 1, round.first_row, end_row, n_tokens};
    }
    return round;
}

static void copy_scores(struct gpu *gpu, const struct select_args *args, int end_row, float *scores,
                        int stride) {
    const struct span_info *span = gpu->pass.host_spans;
    for (int row = args->first_row; row < end_row; row++) {
        while (row >= span->first_row + span->n_rows) span++;
        int n_blocks = (span->position + row - span->first_row + 1) / QSA_BLOCK;
        if (n_blocks <= args->n_kept) continue;
        gpu->base.ops->copy(&gpu->base, scores + (size_t)row * (size_t)stride,
                            args->scores +
                                (size_t)(row - args->first_row) * (size_t)args->n_pages * QSA_PAGE_BLOCKS,
                            (size_t)n_blocks * sizeof *scores);
    }
}

struct scorer {
    enum kernel kernel;
    int n_pages; /* of a block */
};

static struct scorer choose_scorer(const struct index_shape *shape) {
    if (shape->head_size != QSA_HEAD_SIZE) return (struct scorer){KERNEL_score_by_head_256, SCORE_WAVES};
    if (shape->n_heads != QSA_HEADS) return (struct scorer){KERNEL_score_by_head_128, SCORE_WAVES};
    return (struct scorer){KERNEL_score_blocks, SCORE_PAGES};
}

void gpu_select_blocks(struct backend *backend, const struct index_layer *layer, const void *queries,
                       int32_t *selected, float *scores, int score_stride) {
    struct gpu *gpu = gpu_of(backend);
    struct select_args args = {.batch = gpu->pass.batch,
                               .queries = queries,
                               .keys = layer->keys,
                               .page_bytes = layer->page_bytes,
                               .scores = (float *)(gpu->scratch + gpu->capacity.gathered_bytes),
                               .selected = selected,
                               .n_heads = gpu->index.n_heads,
                               .head_size = gpu->index.head_size,
                               .n_kept = gpu->attention.n_kept_blocks};
    struct scorer scorer = choose_scorer(&gpu->index);
    gpu_gather_keys(gpu, layer, &args);
    for (struct round round = {0}; round.end_chunk < gpu->pass.n_chunks;) {
        round = next_round(gpu, round);
        if (round.n_tokens / QSA_BLOCK <= args.n_kept) continue;
        int n_rows = round.end_row - round.first_row;
        args.first_chunk = round.first_chunk;
        args.first_row = round.first_row;
        args.n_pages = CEIL_DIV(round.n_tokens, PAGE_TOKENS);
        args.maxima = args.scores + (size_t)n_rows * (size_t)args.n_pages * QSA_PAGE_BLOCKS;
        backend_mark(backend, "qsa scores");
        struct launch score = {scorer.kernel, CEIL_DIV(args.n_pages, scorer.n_pages),
                               round.end_chunk - round.first_chunk, SCORE_THREADS,
                               .shared_bytes = SCORE_SHARED_BYTES};
        card_launch(&gpu->card, score, &args, sizeof args);
        backend_mark(backend, "qsa top-k");
        struct launch select = {KERNEL_select_blocks, n_rows, .threads = SELECT_THREADS,
                                .shared_bytes = sizeof(struct select_shared)};
        card_launch(&gpu->card, select, &args, sizeof args);
        if (scores) copy_scores(gpu, &args, round.end_row, scores, score_stride);
    }
}

void gpu_attend_sparsely(struct gpu *gpu, const struct attention_args *dense, const int32_t *selected) {
    const struct attention_shape *shape = &gpu->attention;
    int n_rows = dense->batch.n_rows, n_segments = count_segments(gpu, shape), n_tokens = 0;
    for (int i = 0; i < gpu->pass.n_spans; i++)
        n_tokens = MAX(n_tokens, gpu->pass.host_spans[i].position + gpu->pass.host_spans[i].n_rows);
    if (n_tokens / QSA_BLOCK <= shape->n_kept_blocks) return;
    struct sparse_args args = {*dense, selected, shape->n_kept_blocks, n_segments,
                               .split = n_segments > 1 && n_rows <= most_split_rows(gpu, shape)};
    args.attention.segment_keys = gpu->set.sparse_segment_keys;
    struct launch attend = {KERNEL_sparse_attention, n_rows,
                            shape->n_kv_heads * (args.split ? n_segments : 1), SPARSE_THREADS,
                            .shared_bytes = gpu->set.sparse_shared_bytes};
    card_launch(&gpu->card, attend, &args, sizeof args);
    struct launch fold = {KERNEL_sparse_fold, n_rows, shape->n_heads, .threads = SPARSE_HEAD_SIZE,
                          .shared_bytes = SPARSE_HEAD_SIZE * sizeof(h16)};
    if (args.split) card_launch(&gpu->card, fold, &args, sizeof args);
}
