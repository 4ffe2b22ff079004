/* Gathering KV pages (kernels/args/kv_gather.h). Attention reads 16-bit pages on the card. If a pass's pages
 * are int8, or some are in host memory, attention reads copies in the scratch, made one layer at a time. */
#include "args/qsa.h"
#include "backend/gpu/internal.h"

enum { KEY_PART_BYTES = QSA_PAGE_BLOCKS * QSA_HEAD_SIZE * sizeof(h16) }; /* a page of keys is one or two */

_Static_assert(KEY_PART_BYTES == GATHER_THREADS * 16, "gather_keys gives a thread 16 bytes");
_Static_assert(GATHER_BLOCKS *QSA_BLOCK *SPARSE_HEAD_SIZE == GATHER_THREADS * 32,
               "gather_blocks gives a thread four runs");

static size_t gathered_page_bytes(const struct attention_shape *shape) {
    return kv_page_values(shape) * sizeof(h16);
}

size_t gpu_kv_page_bytes(const struct backend *backend, const struct attention_shape *shape) {
    return backend->int8_kv ? kv_int8_page_bytes(shape) : gathered_page_bytes(shape);
}

size_t gpu_plan_gather(const struct gpu *gpu, const struct workload *workload, struct capacity *c) {
    c->n_pages = workload->n_pages;
    c->n_pages_on_card = workload->n_pages - workload->n_mapped_pages;
    if (!gpu->base.int8_kv && !workload->n_mapped_pages) return 0;
    size_t n_listed = (size_t)workload->max_spans * (size_t)CEIL_DIV(workload->max_context, PAGE_TOKENS);
    size_t n_live = MIN(n_listed, (size_t)workload->n_pages);
    c->gathered_bytes = n_live * gathered_page_bytes(&workload->attention);
    return (n_listed + (size_t)workload->max_rows) * sizeof(int32_t) + n_live * sizeof(struct live_page);
}

static int count_pages(const struct span *span) {
    return CEIL_DIV(span->position + span->n_rows, PAGE_TOKENS);
}

static bool meets_mapped_page(const struct gpu *gpu, const struct batch *batch) {
    if (gpu->capacity.n_pages_on_card == gpu->capacity.n_pages) return false;
    for (const struct span *span = batch->spans; span < batch->spans + batch->n_spans; span++)
        for (int i = 0; i < count_pages(span); i++)
            if (span->pages[i] >= gpu->capacity.n_pages_on_card) return true;
    return false;
}

/* Do the span's rows together select fewer blocks than its old pages hold? Then only those are fetched. */
static bool fetches_by_row(const struct gpu *gpu, const struct span *span) {
    return gpu_dense_rows(gpu, span) == 0 &&
           span->n_rows * gpu->attention.n_kept_blocks < span->position / QSA_BLOCK;
}

/* The portable dense kernel can dequantize int8 itself. That pays if only one block reads each page. */
static bool reads_in_place(const struct gpu *gpu, const struct batch *batch) {
    const struct attention_shape *shape = &gpu->attention;
    if (gpu->pass.gather.meets_mapped || shape->n_kept_blocks ||
        !gpu->set.attention(shape->head_size, true).kernel)
        return false;
    for (const struct span *span = batch->spans; span < batch->spans + batch->n_spans; span++)
        if (span->n_rows * (shape->n_heads / shape->n_kv_heads) > ATTENTION_QUERIES) return false;
    return true;
}

/* The page's index in `live`. A page that spans share is listed once. */
static int32_t list_page(struct kv_gather *gather, struct live_page *live, int32_t page) {
    int32_t index = gather->numbers[page]; /* may be left over from an earlier pass */
    bool is_listed = index < gather->n_live && live[index].page == page;
    if (is_listed) return index;
    index = gather->n_live++;
    gather->numbers[page] = index;
    live[index] = (struct live_page){.page = page};
    return index;
}

/* Lists the span's pages in `live`, and writes their indices there, which number the scratch's pages. */
static void list_pages(struct gpu *gpu, const struct span *span, struct live_page *live, int32_t *numbers) {
    struct kv_gather *gather = &gpu->pass.gather;
    bool skips_old = gather->reads_in_place || fetches_by_row(gpu, span);
    for (int i = 0; i < count_pages(span); i++) {
        numbers[i] = list_page(gather, live, span->pages[i]);
        int n_old = span->position - i * PAGE_TOKENS;
        if (skips_old && n_old >= PAGE_TOKENS) continue;
        live[numbers[i]].n_old = (int16_t)MIN(MAX(n_old, 0), PAGE_TOKENS);
        live[numbers[i]].n_tokens = (int16_t)MIN(n_old + span->n_rows, PAGE_TOKENS);
    }
}

void *gpu_list_gather(struct gpu *gpu, const struct batch *batch, void *lists) {
    struct kv_gather *gather = &gpu->pass.gather;
    *gather = (struct kv_gather){.numbers = gather->numbers};
    if (!gpu->capacity.gathered_bytes) return lists;
    gather->meets_mapped = meets_mapped_page(gpu, batch);
    if (!gpu->base.int8_kv && !gather->meets_mapped) return lists;
    gather->reads_in_place = reads_in_place(gpu, batch);
    int32_t *rows = lists;
    int n_listed = 0;
    for (const struct span *span = batch->spans; span < batch->spans + batch->n_spans; span++) {
        n_listed += count_pages(span);
        for (int i = 0; i < span->n_rows && fetches_by_row(gpu, span); i++)
            rows[gather->n_rows++] = span->first_row + i;
    }
    int32_t *numbers = rows + gather->n_rows;
    struct live_page *live = (struct live_page *)(numbers + n_listed);
    for (int i = 0; i < batch->n_spans; i++)
        list_pages(gpu, &batch->spans[i], live, numbers + gpu->pass.host_spans[i].first_page);
    gather->rows = pass_on_card(&gpu->pass, rows);
    gather->pages = pass_on_card(&gpu->pass, numbers);
    gather->live = pass_on_card(&gpu->pass, live);
    return live + gather->n_live;
}

void gpu_redirect_attention(const struct gpu *gpu, struct attention_args *args) {
    if (!gpu->pass.gather.n_live) return;
    args->batch.pages = gpu->pass.gather.pages;
    args->pages = gpu->scratch;
    args->page_bytes = gathered_page_bytes(&gpu->attention);
}

static struct gather_args arguments(const struct gpu *gpu, void *pages, void *mapped, size_t page_bytes) {
    struct gather_args args = {
        .batch = gpu->pass.batch,
        .stored = gpu_page_memory(gpu, pages, mapped, page_bytes),
        .live = gpu->pass.gather.live,
        .gathered = (h16 *)gpu->scratch,
        .rows = gpu->pass.gather.rows,
        .n_parts = 2 * gpu->attention.n_kv_heads,
        .head_size = gpu->attention.head_size,
        .is_int8 = gpu->base.int8_kv,
        .n_kept = gpu->attention.n_kept_blocks,
    };
    args.batch.pages = gpu->pass.gather.pages;
    return args;
}

void gpu_gather_pages(struct gpu *gpu, const struct attention_layer *layer) {
    const struct kv_gather *gather = &gpu->pass.gather;
    if (!gather->n_live) return;
    struct gather_args args = arguments(gpu, layer->pages, layer->mapped_pages, layer->page_bytes);
    args.selected = layer->selected;
    backend_mark(&gpu->base, "kv gather");
    struct launch pages = {KERNEL_gather_pages, gather->n_live, args.n_parts, .threads = GATHER_THREADS};
    card_launch(&gpu->card, pages, &args, sizeof args);
    struct launch blocks = {KERNEL_gather_blocks, gather->n_rows,
                            CEIL_DIV(args.n_kept, GATHER_BLOCKS) * args.n_parts, .threads = GATHER_THREADS};
    if (layer->selected) card_launch(&gpu->card, blocks, &args, sizeof args);
}

void gpu_gather_keys(struct gpu *gpu, const struct index_layer *layer, struct select_args *select) {
    if (!gpu->pass.gather.meets_mapped) return;
    struct gather_args args = arguments(gpu, layer->keys, layer->mapped_keys, layer->page_bytes);
    args.n_parts = gpu->index.head_size / QSA_HEAD_SIZE;
    backend_mark(&gpu->base, "kv gather");
    struct launch launch = {KERNEL_gather_keys, gpu->pass.gather.n_live, args.n_parts,
                            .threads = GATHER_THREADS};
    card_launch(&gpu->card, launch, &args, sizeof args);
    select->batch = args.batch;
    select->keys = gpu->scratch;
    select->page_bytes = (size_t)args.n_parts * KEY_PART_BYTES;
}

struct page_memory gpu_page_memory(const struct gpu *gpu, void *pages, void *mapped, size_t page_bytes) {
    return (struct page_memory){pages, mapped, page_bytes,
                                .n_on_card = mapped ? gpu->capacity.n_pages_on_card : INT32_MAX};
}
