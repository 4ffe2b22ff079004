/* The scratch of a workload, and the work lists of each pass. */
#include <stdlib.h>
#include <string.h>

#include "backend/gpu/matmul/fp8.h"
#include "backend/gpu/weights/offload.h"

enum {
    COUNT_BYTES = MAX_EXPERTS * sizeof(int32_t),
    /* With more rows than this, the kernels take longer than the host does to launch them. */
    MAX_REPLAYED_ROWS = 64,
    PDL_GRAPHS_VERSION = 12030 /* the first CUDA driver that can capture programmatic launches */
};

static struct capacity plan(const struct gpu *gpu, const struct workload *workload) {
    struct capacity c = {
        .n_rows = workload_product_rows(workload),
        .n_spans = workload->max_spans,
    };
    gpu_plan_gdn(workload, &c);
    size_t gather_list_bytes = gpu_plan_gather(gpu, workload, &c);
    size_t attention_bytes = c.gathered_bytes + gpu_plan_attention(gpu, workload, &c);
    size_t product_bytes = gpu_plan_products(gpu, workload, c.n_rows);
    c.scratch_bytes = MAX(MAX(c.gdn_bytes, attention_bytes), product_bytes);
    c.scratch_bytes = MAX(c.scratch_bytes, gpu_plan_sample(workload));
    size_t sparse_bytes = c.gathered_bytes + gpu_plan_sparse(gpu, workload, &c);
    c.scratch_bytes = MAX(c.scratch_bytes, MAX(sparse_bytes, gpu_plan_hc(workload)));
    c.twin_bytes = fp8_plan_twin(gpu, workload);
    c.scratch_bytes = MAX(c.scratch_bytes, MAX(gpu_plan_moe(gpu, workload), c.twin_bytes));
    size_t n_pages = (size_t)c.n_spans * (size_t)CEIL_DIV(workload->max_context, PAGE_TOKENS);
    c.list_bytes = (2 * (size_t)c.n_rows + n_pages) * sizeof(int32_t) +
                   (3 + MAX_SPAN_SNAPSHOTS) * (size_t)c.n_spans * sizeof(struct span_info) +
                   2 * (size_t)c.n_chunks * sizeof(struct chunk_info) +
                   (size_t)c.n_items * sizeof(struct attention_item);
    c.list_bytes += gather_list_bytes;
    return c;
}

size_t gpu_scratch_bytes(const struct backend *backend, const struct workload *workload) {
    struct capacity c = plan(const_gpu_of(backend), workload);
    return c.scratch_bytes + N_TWINS * c.twin_bytes + c.list_bytes + 2 * (size_t)c.n_rows + COUNT_BYTES;
}

void gpu_release_workload(struct gpu *gpu) {
    card_free(&gpu->card, gpu->scratch);
    for (int i = 0; i < N_TWINS; i++) {
        card_free(&gpu->card, gpu->twins[i].memory);
        gpu->twins[i] = (struct twin){0};
    }
    card_free(&gpu->card, gpu->flags);
    card_free(&gpu->card, gpu->expert_counts);
    card_free(&gpu->card, gpu->pass.device_lists);
    free(gpu->pass.host_lists);
    free(gpu->pass.gather.numbers);
    free(gpu->pass.snapshot_rows);
    gpu->scratch = gpu->flags = gpu->saturated = NULL;
    gpu->expert_counts = NULL;
    gpu->pass = (struct pass){0};
}

idem_status gpu_prepare(struct backend *backend, const struct workload *workload, idem_error *err) {
    struct gpu *gpu = gpu_of(backend);
    gpu_release_workload(gpu);
    if (workload->n_vocab > MAX_GPU_VOCAB)
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "the vocabulary has %d tokens, and a GPU samples from at most %d; use the CPU",
                    workload->n_vocab, MAX_GPU_VOCAB);
    struct capacity c = gpu->capacity = plan(gpu, workload);
    gpu->gdn = workload->gdn;
    gpu->attention = workload->attention;
    gpu->index = workload->index;
    gpu->hc = workload->hc;
    gpu->pass.host_lists = malloc(MAX(c.list_bytes, 1));
    gpu->pass.gather.numbers = calloc((size_t)MAX(c.n_pages, 1), sizeof(int32_t));
    gpu->pass.snapshot_rows =
        calloc((size_t)MAX(c.n_spans, 1) * MAX_SPAN_SNAPSHOTS, sizeof(struct snapshot_row));
    if (!gpu->pass.host_lists || !gpu->pass.gather.numbers || !gpu->pass.snapshot_rows)
        return FAIL_NO_MEMORY(err, "the GPU's work lists");
    TRY(card_alloc(&gpu->card, c.list_bytes, (void **)&gpu->pass.device_lists, err));
    TRY(card_alloc(&gpu->card, 2 * (size_t)c.n_rows, (void **)&gpu->flags, err));
    gpu->saturated = gpu->flags;
    TRY(card_alloc(&gpu->card, COUNT_BYTES, (void **)&gpu->expert_counts, err));
    TRY(card_alloc(&gpu->card, c.scratch_bytes, (void **)&gpu->scratch, err));
    for (int i = 0; c.twin_bytes && i < N_TWINS; i++)
        TRY(card_alloc(&gpu->card, c.twin_bytes, (void **)&gpu->twins[i].memory, err));
    /* Kernels copy the padding of their scratch along with the rest, which a memory checker would report. */
    card_fill(&gpu->card, gpu->scratch, 0, c.scratch_bytes);
    card_fill(&gpu->card, gpu->saturated, 0, (size_t)c.n_rows);
    card_fill(&gpu->card, gpu->expert_counts, 0, COUNT_BYTES);
    return IDEM_OK;
}

int gpu_list_chunks(struct span_info span, struct chunk_info *chunks) {
    int first = span.position / GDN_CHUNK,
        n_chunks = CEIL_DIV(span.position + span.n_rows, GDN_CHUNK) - first;
    for (int i = 0; i < n_chunks; i++) chunks[i] = (struct chunk_info){span, (first + i) * GDN_CHUNK};
    return n_chunks;
}

static bool is_replayed(const struct gpu *gpu, const struct batch *batch) {
    int version = 0;
    if (gpu->set.uses_pdl && (gpu->card.driver.version(&version) != 0 || version < PDL_GRAPHS_VERSION))
        return false;
    return batch->n_rows <= MIN(MAX_REPLAYED_ROWS, batch->n_spans * GDN_STEP_ROWS);
}

/* The page tables, which grow with the context, follow the other lists. So the addresses in the kernels'
 * arguments stay the same from one decode step to the next, and the step can be replayed. */
void gpu_begin_pass(struct backend *backend, const struct batch *batch) {
    struct gpu *gpu = gpu_of(backend);
    struct pass *pass = &gpu->pass;
    int32_t *tokens = (int32_t *)pass->host_lists, *row_spans = tokens + batch->n_rows;
    struct span_info *spans = (struct span_info *)(row_spans + batch->n_rows);
    struct chunk_info *chunks = (struct chunk_info *)(spans + batch->n_spans);
    if (batch->tokens) memcpy(tokens, batch->tokens, (size_t)batch->n_rows * sizeof *tokens);

    int n_chunks = 0, n_pages = 0;
    pass->n_snapshot_rows = 0;
    for (int i = 0; i < batch->n_spans; i++) {
        const struct span *span = &batch->spans[i];
        spans[i] = (struct span_info){span->first_row,   span->n_rows, span->position, span->slot, n_pages, 0,
                                      span->rope_offset, span->slot};
        for (const struct span_snapshot *at = span->snapshots; at < span->snapshots + span->n_snapshots; at++)
            pass->snapshot_rows[pass->n_snapshot_rows++] =
                (struct snapshot_row){span->first_row + at->position - span->position, *at};
        for (int row = 0; row < span->n_rows; row++) row_spans[span->first_row + row] = i;
        if (gpu->attention.n_kept_blocks) n_chunks += gpu_list_chunks(spans[i], chunks + n_chunks);
        if (gpu->attention.n_heads) n_pages += CEIL_DIV(span->position + span->n_rows, PAGE_TOKENS);
    }
    pass->host_spans = spans;
    pass->n_spans = batch->n_spans;
    struct attention_item *items = gpu_list_gdn(gpu, batch, chunks + n_chunks);
    gpu_list_attention(gpu, batch, items);
    int32_t *pages = (int32_t *)(items + pass->n_items + pass->n_fold_items);
    for (int i = 0; n_pages && i < batch->n_spans; i++)
        memcpy(pages + spans[i].first_page, batch->spans[i].pages,
               (size_t)CEIL_DIV(spans[i].position + spans[i].n_rows, PAGE_TOKENS) * sizeof *pages);

    pass->host_chunks = chunks;
    pass->n_chunks = n_chunks;
    pass->items = pass_on_card(pass, items);
    pass->batch = (struct batch_info){
        .tokens = pass_on_card(pass, tokens),
        .row_spans = pass_on_card(pass, row_spans),
        .spans = pass_on_card(pass, spans),
        .pages = pass_on_card(pass, pages),
        .chunks = pass_on_card(pass, chunks),
        .saturated = gpu->saturated,
        .n_rows = batch->n_rows,
    };
    const uint8_t *end = gpu_list_gather(gpu, batch, pages + n_pages);
    gpu_upload_buffered(gpu, pass->device_lists, pass->host_lists, (size_t)(end - pass->host_lists));
    gpu->card.recorder.is_on = is_replayed(gpu, batch);
    gpu->card.recorder.flush_at = 0;
    fp8_forget_twins(gpu);
    if (batch->tokens) replay_hurry(&gpu->card);
    if (gpu->offload && !batch->is_draft) gpu_begin_offload(gpu, batch->n_rows);
}
