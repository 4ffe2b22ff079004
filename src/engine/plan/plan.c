/* What the caller sets is taken as it is or refused. What it leaves open starts at the least that works and
 * grows into the remaining memory, the context taking what the sequences and the chunk leave, and the cache
 * a share of what even the context leaves. */
#include <stdio.h>
#include <string.h>

#include "base/host_memory.h"
#include "base/size.h"
#include "engine/plan/planner.h"

enum {
    /* By default, prompts of this length can fill a pass. */
    CPU_ROWS_PER_SEQUENCE = 32,
    GPU_ROWS_PER_SEQUENCE = 16,
    MIN_DEFAULT_SEQUENCES = 4,
    MAX_DEFAULT_SEQUENCES = 256,
    AMPLE_CONTEXT = 131072,    /* on a GPU, more sequences come before a longer context than this */
    GPU_EXPERTS_CHUNK = 16384, /* an expert meets only one row in 32 to 50 */
    /* Defaults take these shares of the memory that is spare when their turn comes. */
    HEADROOM_SHARE = 32, /* left to the other users of the device */
    CONTEXT_SHARE = 4,
    SEQUENCES_SHARE = 8,
    CHUNK_SHARE = 2,
    SNAPSHOTS_SHARE = 4,
    CACHE_PAGES_SHARE = 3,
    HOST_SHARE = 4,
    /* The default cache. On the CPU it stays small: there it competes with every other program. */
    MAX_CPU_SNAPSHOTS = 32,
    MAX_GPU_SNAPSHOTS = 256,
    MAX_CACHE_CONTEXTS = 3,
    MAX_HOST_MULTIPLE = 2, /* of the device's pages and slots */
    /* Of any cache, on the device or on the host. Eviction looks at every snapshot. */
    MAX_SNAPSHOTS = 4096,
    MAX_CACHE_PAGES = 1 << 20
};

static const idem_engine_options DEFAULT_OPTIONS = {0};

static idem_status check_range(const char *name, int32_t value, int32_t max, idem_error *err) {
    if (value >= 0 && value <= max) return IDEM_OK;
    return FAIL(err, IDEM_ERR_ARGUMENT, "%s is %d, but must be between 1 and %d (or 0 for the default)", name,
                value, max);
}

idem_status plan_open_backend(const idem_model *model, const idem_engine_options *options,
                              struct backend **out, idem_error *err) {
    *out = NULL;
    if (!options) options = &DEFAULT_OPTIONS;
    TRY(check_range("the context", options->context, MAX_CONTEXT, err));
    TRY(check_range("the chunk", options->chunk, MAX_CHUNK, err));
    TRY(check_range("the number of sequences", options->max_sequences, MAX_SEQUENCES, err));
    TRY(check_range("the number of threads", options->n_threads, POOL_MAX_THREADS, err));
    TRY(check_range("the depth of drafts", options->draft_depth, IDEM_MAX_DRAFTS, err));
    if ((unsigned)options->draft > IDEM_DRAFT_MTP)
        return FAIL(err, IDEM_ERR_ARGUMENT, "the source of drafts is not one of its enum's values");
    if ((unsigned)options->vision > IDEM_OFF) return FAIL(err, IDEM_ERR_ARGUMENT, "vision is no idem_switch");
    if (options->math == IDEM_MATH_FP8 && !model->suits_fp8)
        return FAIL(
            err, IDEM_ERR_UNSUPPORTED,
            "fp8 math needs FP8 or float weights whose sides are multiples of 128, and this model has none");
    TRY(backend_open(options, model->weight_kind, out, err));
    const struct model_config *config = &model->config;
    idem_status status = backend_check_shapes(*out, &config->attention, &config->index, &config->hc, err);
    if (status != IDEM_OK) {
        backend_close(*out);
        *out = NULL;
    }
    return status;
}

/* A pass cannot hold more rows than the pages hold tokens, and every sequence needs a page. */
struct forward_limits planner_limits(const struct planner *planner, struct sizes sizes) {
    int n_pages = CEIL_DIV(sizes.context, PAGE_TOKENS), max_rows = MIN(sizes.chunk, n_pages * PAGE_TOKENS);
    int n_sequences = MIN(sizes.n_sequences, n_pages), n_all_pages = n_pages + sizes.n_cache_pages;
    int max_pass_rows = MIN(max_rows * planner->pieces.max_count, planner->pieces.max_pass_rows);
    return (struct forward_limits){.max_rows = max_rows,
                                   .max_logit_rows = MIN(planner->backend->default_logit_rows, max_rows),
                                   .max_context = MIN(sizes.context, planner->model->config.max_context),
                                   .max_sequences = n_sequences,
                                   .n_pages = n_all_pages,
                                   .n_slots = n_sequences + sizes.n_snapshots,
                                   .placement = planner->placement,
                                   .n_mapped_pages =
                                       sizes.page_limit ? MAX(n_all_pages - sizes.page_limit, 0) : 0,
                                   .max_pass_rows = MIN(max_pass_rows, n_pages * PAGE_TOKENS)};
}

idem_status planner_measure(const struct planner *planner, struct sizes sizes, struct bytes *bytes) {
    struct forward_limits limits = planner_limits(planner, sizes);
    TRY(forward_measure(planner->model, planner->backend, &limits, &bytes->parts, planner->err));
    int n_cache_pages = MAX(sizes.n_cache_pages - limits.n_mapped_pages, 0);
    bytes->kv = (size_t)(limits.n_pages - limits.n_mapped_pages - n_cache_pages) * bytes->parts.page;
    bytes->mapped = (size_t)limits.n_mapped_pages * bytes->parts.page;
    bytes->states = (size_t)limits.max_sequences * bytes->parts.slot;
    bytes->cache = (size_t)n_cache_pages * bytes->parts.page + (size_t)sizes.n_snapshots * bytes->parts.slot;
    return IDEM_OK;
}

/* Snapshots get half of a cache's budget, and pages the rest. */
static void divide(uint64_t budget, const struct forward_bytes *parts, int *n_snapshots, int *n_pages) {
    *n_snapshots = parts->slot ? (int)MIN(budget / 2 / parts->slot, MAX_SNAPSHOTS) : 0;
    budget -= (uint64_t)*n_snapshots * parts->slot;
    *n_pages = parts->page ? (int)MIN(budget / parts->page, MAX_CACHE_PAGES) : 0;
}

idem_status planner_grow(struct planner *planner, int *size, int wanted, int step, size_t budget) {
    int fits = *size, too_big = wanted + 1;
    for (*size = wanted; *size > fits; *size = (fits + (too_big - fits) / 2) / step * step) {
        struct bytes bytes;
        TRY(planner_measure(planner, planner->sizes, &bytes));
        bool host_holds =
            bytes.mapped <= planner->mapped_room && bytes.mapped + bytes.parts.host <= planner->host_room;
        if (total_bytes(&bytes) <= budget && host_holds) {
            fits = *size;
            planner->n_bytes = total_bytes(&bytes);
        } else {
            too_big = *size;
        }
    }
    *size = fits;
    return IDEM_OK;
}

size_t planner_share(const struct planner *planner, size_t budget, size_t n_shares) {
    return planner->n_bytes + (budget - planner->n_bytes) / n_shares;
}

int planner_default_chunk(const struct planner *planner) {
    bool feeds_experts = planner->backend->is_gpu && planner->model->config.moe.n_experts;
    int chunk = feeds_experts ? GPU_EXPERTS_CHUNK : MIN(planner->backend->default_chunk, MAX_CHUNK);
    return chunk / MAX(planner->pieces.chunk_share, 1);
}

/* Raises the sequences into half of the memory that an ample context would leave. */
static idem_status grow_crowd(struct planner *planner, int context, int n_sequences, size_t budget) {
    struct sizes ample = planner->sizes;
    struct bytes bytes;
    ample.context = MAX(ample.context, context);
    TRY(planner_measure(planner, ample, &bytes));
    size_t spare = budget - MIN(budget, total_bytes(&bytes));
    return planner_grow(planner, &planner->sizes.n_sequences,
                        MIN(n_sequences, CEIL_DIV(planner->sizes.context, PAGE_TOKENS)), 1,
                        planner->n_bytes + spare / 2);
}

static idem_status grow_defaults(struct planner *planner, const idem_engine_options *options, size_t budget,
                                 bool has_state) {
    struct sizes *sizes = &planner->sizes;
    int max_context = MIN(planner->model->config.max_context, MAX_CONTEXT);
    int chunk = options->chunk ? options->chunk : planner_default_chunk(planner);
    int pass_rows = chunk * MAX(planner->pieces.max_count, 1);
    bool is_gpu = planner->backend->is_gpu;
    int rows_per_sequence = is_gpu ? GPU_ROWS_PER_SEQUENCE : CPU_ROWS_PER_SEQUENCE;
    int n_sequences = MIN(MAX(pass_rows / rows_per_sequence, MIN_DEFAULT_SEQUENCES), MAX_DEFAULT_SEQUENCES);
    /* The context caps the other two, so it must have its first share before they can be measured. */
    if (!options->context)
        TRY(planner_grow(planner, &sizes->context, max_context, PAGE_TOKENS,
                         planner_share(planner, budget, CONTEXT_SHARE)));
    if (!options->max_sequences)
        TRY(planner_grow(planner, &sizes->n_sequences,
                         MIN(n_sequences, CEIL_DIV(sizes->context, PAGE_TOKENS)), 1,
                         planner_share(planner, budget, SEQUENCES_SHARE)));
    if (!options->chunk)
        TRY(planner_grow(planner, &sizes->chunk, MIN(chunk, ROUND_UP(sizes->context, PAGE_TOKENS)),
                         CHUNK_STEP, planner_share(planner, budget, options->context ? 1 : CHUNK_SHARE)));
    if (!options->max_sequences && is_gpu)
        TRY(grow_crowd(planner, options->context ? options->context : MIN(max_context, AMPLE_CONTEXT),
                       n_sequences, budget));
    bool caches = !options->no_cache && !options->cache_memory;
    if (caches && has_state)
        TRY(planner_grow(planner, &sizes->n_snapshots, MIN_SNAPSHOTS, 1,
                         planner_share(planner, budget, SNAPSHOTS_SHARE)));
    if (!options->context) TRY(planner_grow(planner, &sizes->context, max_context, PAGE_TOKENS, budget));
    int n_pages = CEIL_DIV(sizes->context, PAGE_TOKENS);
    if (caches && has_state)
        TRY(planner_grow(planner, &sizes->n_snapshots,
                         MIN(is_gpu ? MAX_GPU_SNAPSHOTS : MAX_CPU_SNAPSHOTS, n_pages), 1,
                         planner_share(planner, budget, SNAPSHOTS_SHARE)));
    int n_cache_pages =
        MIN(MAX_CACHE_CONTEXTS * n_pages, sizes->page_limit ? sizes->page_limit - n_pages : INT32_MAX);
    if (caches && is_gpu)
        TRY(planner_grow(planner, &sizes->n_cache_pages, n_cache_pages, 1,
                         planner_share(planner, budget, CACHE_PAGES_SHARE)));
    return IDEM_OK;
}

static idem_status refuse(const struct planner *planner, const struct bytes *bytes, size_t available) {
    struct forward_limits limits = planner_limits(planner, planner->sizes);
    char driver[64] = "";
    if (planner->backend->driver_bytes)
        snprintf(driver, sizeof driver, " besides %s for the driver",
                 size_text(planner->backend->driver_bytes).text);
    return FAIL(
        planner->err, IDEM_ERR_MEMORY,
        "too little memory on %s: %s needed, %s available%s (weights %s%s, KV %s for a context of %d%s, "
        "states %s for %d sequence%s, scratch %s for a chunk of %d, cache %s); %s",
        planner->backend->device, size_text(total_bytes(bytes)).text, size_text(available).text, driver,
        size_text(bytes->parts.weights).text,
        placement_offloads(planner->placement) ? " even when streamed" : "", size_text(bytes->kv).text,
        planner->sizes.context, bytes->mapped ? " with the rest in host memory" : "",
        size_text(bytes->states).text, limits.max_sequences, limits.max_sequences == 1 ? "" : "s",
        size_text(bytes->parts.scratch).text, limits.max_rows, size_text(bytes->cache).text,
        bytes->parts.weights < available
            ? "lower the context, the chunk, the number of sequences or the cache's memory"
            : "use a smaller model or type, or another device");
}

/* Until the context has grown, it must at least have room for a chunk and sequences that were asked for. */
static struct sizes least_sizes(const idem_model *model, const idem_engine_options *options,
                                int default_chunk) {
    struct sizes sizes = {.context = options->context,
                          .chunk = options->chunk ? options->chunk : MIN(CHUNK_STEP, default_chunk),
                          .n_sequences = options->max_sequences ? options->max_sequences : 1};
    int needed = ROUND_UP(MAX(sizes.chunk, sizes.n_sequences * PAGE_TOKENS), PAGE_TOKENS);
    if (!sizes.context) sizes.context = MIN(needed, model->config.max_context);
    return sizes;
}

static idem_status check_fit(struct planner *planner, size_t available, struct bytes *bytes) {
    TRY(planner_measure(planner, planner->sizes, bytes));
    planner->n_bytes = total_bytes(bytes);
    if (bytes->mapped > planner->mapped_room)
        return FAIL(planner->err, IDEM_ERR_MEMORY,
                    "too little host memory: %s of the KV for a context of %d would be there, and %s can be "
                    "pinned; lower the context, keep more of the KV on the device, or use an int8 KV",
                    size_text(bytes->mapped).text, planner->sizes.context,
                    size_text(planner->mapped_room).text);
    if (planner->n_bytes <= available) return IDEM_OK;
    TRY(planner_blame_host(planner, available, bytes));
    return refuse(planner, bytes, available);
}

static size_t without_headroom(const struct planner *planner, size_t available) {
    return available - (available - MIN(available, planner->n_bytes)) / HEADROOM_SHARE;
}

idem_status planner_choose(struct planner *planner, const idem_engine_options *options, size_t available) {
    struct sizes *sizes = &planner->sizes;
    struct bytes bytes;
    *sizes = least_sizes(planner->model, options, planner->backend->default_chunk);
    TRY(planner_measure(planner, *sizes, &bytes));
    if (!options->no_cache)
        divide(options->cache_memory, &bytes.parts, &sizes->n_snapshots, &sizes->n_cache_pages);
    TRY(planner_limit_pages(planner, options, available));
    TRY(planner_start_offload(planner, options, available));
    TRY(check_fit(planner, available, &bytes));
    size_t budget = without_headroom(planner, available);
    bool overflows = sizes->page_limit && !options->kv_memory;
    if (!overflows && !placement_offloads(planner->placement))
        return grow_defaults(planner, options, budget, bytes.parts.slot > 0);
    if (options->gpu_memory) budget = available;
    return (overflows ? planner_grow_overflowing : planner_grow_offload)(planner, options, budget);
}

idem_status planner_confirm(struct planner *planner, const idem_engine_options *options, size_t available) {
    struct bytes bytes;
    bool has_headroom = placement_offloads(planner->placement) && !options->gpu_memory;
    TRY(planner_place(planner, has_headroom ? MIN(planner->n_bytes, available) : available));
    return check_fit(planner, available, &bytes);
}

/* Where the device's memory is the host's, by default nothing spills. Nor do pages if some are mapped: idle
 * ones end up among those. `parts` are those of all devices together, and so is `shared_bytes`. */
static idem_status plan_host(const struct planner *planner, const idem_engine_options *options,
                             struct forward_bytes parts, size_t shared_bytes, struct engine_limits *limits) {
    bool spills = planner->backend->is_gpu && !shared_bytes;
    if (options->no_cache || !(options->cache_host_memory || spills)) return IDEM_OK;
    size_t host_bytes = host_available_bytes();
    host_bytes -=
        MIN(host_bytes, shared_bytes + parts.host + (size_t)limits->forward.n_mapped_pages * parts.page);
    if (options->cache_host_memory > host_bytes)
        return FAIL(planner->err, IDEM_ERR_MEMORY,
                    "too little host memory: %s asked for the cache, %s available; ask for less",
                    size_text(options->cache_host_memory).text, size_text(host_bytes).text);
    size_t on_device =
        (size_t)limits->forward.n_pages * parts.page + (size_t)limits->forward.n_slots * parts.slot;
    uint64_t by_default = MIN(host_bytes / HOST_SHARE, MAX_HOST_MULTIPLE * on_device);
    if (limits->forward.n_mapped_pages) parts.page = 0;
    divide(options->cache_host_memory ? options->cache_host_memory : by_default, &parts,
           &limits->n_host_slots, &limits->n_host_pages);
    return IDEM_OK;
}

static idem_status add_device(const struct planner *planner, size_t available, idem_plan *plan,
                              struct forward_bytes *parts) {
    const struct backend *backend = planner->backend;
    struct bytes bytes;
    TRY(planner_measure(planner, planner->sizes, &bytes));
    parts->page += bytes.parts.page;
    parts->slot += bytes.parts.slot;
    parts->host += bytes.parts.host;
    plan->weight_bytes += bytes.parts.weights;
    plan->kv_bytes += bytes.kv;
    plan->state_bytes += bytes.states;
    plan->scratch_bytes += bytes.parts.scratch;
    plan->available_bytes += available;
    plan->cache_bytes += bytes.cache;
    bool is_new = true;
    for (int i = 0; i < plan->n_devices; i++) is_new &= strcmp(plan->shares[i].device, backend->device) != 0;
    if (is_new) plan->driver_bytes += backend->driver_bytes;
    plan->streamed_bytes += bytes.parts.host;
    plan->streamed_layers += planner->placement.n_dense_layers;
    if (planner->placement.n_expert_layers) {
        int n_cached = planner->placement.n_cached_experts;
        plan->cached_experts = plan->streamed_expert_layers ? MIN(plan->cached_experts, n_cached) : n_cached;
    }
    plan->streamed_expert_layers += planner->placement.n_expert_layers;
    plan->kv_host_bytes += bytes.mapped;
    if (backend->notice) plan->notice = backend->notice;

    idem_share *share = &plan->shares[plan->n_devices];
    plan->split[plan->n_devices++] = planner->model->config.n_layers;
    *share = (idem_share){
        .total_bytes = total_bytes(&bytes), .available_bytes = available, .streamed_bytes = bytes.parts.host};
    snprintf(share->device, sizeof share->device, "%s", backend->device);
    snprintf(share->kernels, sizeof share->kernels, "%s", backend->kernels);
    bool is_other = *plan->kernels && strcmp(plan->kernels, backend->kernels) != 0;
    snprintf(plan->kernels, sizeof plan->kernels, "%s", is_other ? "mixed" : backend->kernels);
    return IDEM_OK;
}

static const char *draft_name(const struct draft_rules *rules) {
    if (rules->mode == IDEM_DRAFT_OFF) return "off";
    if (rules->mode == IDEM_DRAFT_MTP) return "mtp";
    return rules->max_mtp_jobs ? "lookup+mtp" : "lookup";
}

idem_status planner_conclude(const struct planner *planners, const size_t *available, int n_devices,
                             const idem_engine_options *options, idem_plan *plan,
                             struct engine_limits *limits) {
    const struct backend *backend = planners->backend;
    *limits = (struct engine_limits){.forward = planner_limits(planners, planners->sizes),
                                     .caches = !options->no_cache,
                                     .pacing = planner_pace(planners, n_devices),
                                     .drafts = planner_draft_rules(planners, n_devices, options),
                                     .tower_work = planner_tower_work(planners, n_devices)};
    int piece_rows = limits->forward.max_rows;
    limits->forward.max_rows = MAX(piece_rows, limits->forward.max_pass_rows);
    *plan = (idem_plan){.context = planners->sizes.context,
                        .chunk = limits->forward.max_rows,
                        .max_sequences = limits->forward.max_sequences,
                        .n_threads = pool_size(backend->pool),
                        .draft_depth = limits->drafts.depth,
                        .vision = planners->model->tower != NULL,
                        .piece_rows = piece_rows};
    struct forward_bytes parts = {0};
    for (int i = 0; i < n_devices; i++) TRY(add_device(&planners[i], available[i], plan, &parts));
    /* The larger chunk of experts makes an extra pass no dearer, unless each pass has weights to bring. */
    limits->pass_rows = plan->streamed_bytes ? piece_rows : MIN(plan->chunk, backend->default_chunk);
    size_t shared_bytes = 0;
    for (int i = 0; i < n_devices; i++)
        shared_bytes += planner_shared_bytes(planners[i].backend, plan->shares[i].total_bytes);
    TRY(plan_host(planners, options, parts, shared_bytes, limits));
    plan->cache_host_bytes =
        (size_t)limits->n_host_pages * parts.page + (size_t)limits->n_host_slots * parts.slot;
    snprintf(plan->device, sizeof plan->device, "%s", n_devices > 1 ? options->device : backend->device);
    snprintf(plan->draft, sizeof plan->draft, "%s", draft_name(&limits->drafts));
    snprintf(plan->kv, sizeof plan->kv, "%s", kv_name(backend));
    snprintf(plan->math, sizeof plan->math, "%s", math_name(backend->math));
    return IDEM_OK;
}

idem_status plan_make(const idem_model *model, const idem_engine_options *options, struct backend *backend,
                      idem_plan *plan, struct engine_limits *limits, idem_error *err) {
    if (!options) options = &DEFAULT_OPTIONS;
    size_t available = backend->ops->available_bytes(backend);
    size_t shared_bytes = planner_shared_bytes(backend, available);
    struct planner planner = {model, backend, planner_host_room(shared_bytes), .err = err};
    TRY(planner_choose(&planner, options, available));
    return planner_conclude(&planner, &available, 1, options, plan, limits);
}
