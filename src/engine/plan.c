/* What the caller sets is taken as it is or refused. What it leaves open starts at the least that works and
 * grows into the remaining memory, the context taking what the sequences and the chunk leave, and the cache
 * a share of what even the context leaves. */
#include <stdio.h>

#include "backend/cpu/cpu.h"
#include "base/size.h"
#include "engine/planner.h"

enum {
    ROWS_PER_SEQUENCE = 32, /* by default, prompts of this length can fill a pass */
    MIN_DEFAULT_SEQUENCES = 4,
    MAX_DEFAULT_SEQUENCES = 128,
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
    return backend_open(options, model->weight_type, out, err);
}

/* A pass cannot hold more rows than the pages hold tokens, and every sequence needs a page. */
static struct forward_limits limits_of(const struct planner *planner, struct sizes sizes) {
    int n_pages = CEIL_DIV(sizes.context, PAGE_TOKENS), max_rows = MIN(sizes.chunk, n_pages * PAGE_TOKENS);
    int n_sequences = MIN(sizes.n_sequences, n_pages);
    return (struct forward_limits){.max_rows = max_rows,
                                   .max_logit_rows = MIN(planner->backend->default_logit_rows, max_rows),
                                   .max_context = MIN(sizes.context, planner->model->config.max_context),
                                   .max_sequences = n_sequences,
                                   .n_pages = n_pages + sizes.n_cache_pages,
                                   .n_slots = n_sequences + sizes.n_snapshots,
                                   .placement = planner->placement};
}

idem_status planner_measure(const struct planner *planner, struct sizes sizes, struct bytes *bytes) {
    struct forward_limits limits = limits_of(planner, sizes);
    TRY(forward_measure(planner->model, planner->backend, &limits, &bytes->parts, planner->err));
    bytes->kv = (size_t)(limits.n_pages - sizes.n_cache_pages) * bytes->parts.page;
    bytes->states = (size_t)limits.max_sequences * bytes->parts.slot;
    bytes->cache =
        (size_t)sizes.n_cache_pages * bytes->parts.page + (size_t)sizes.n_snapshots * bytes->parts.slot;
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
        if (total_bytes(&bytes) <= budget) {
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
    return feeds_experts ? GPU_EXPERTS_CHUNK : MIN(planner->backend->default_chunk, MAX_CHUNK);
}

static idem_status grow_defaults(struct planner *planner, const idem_engine_options *options, size_t budget,
                                 bool has_state) {
    struct sizes *sizes = &planner->sizes;
    int max_context = MIN(planner->model->config.max_context, MAX_CONTEXT);
    int chunk = options->chunk ? options->chunk : planner_default_chunk(planner);
    int n_sequences = MIN(MAX(chunk / ROWS_PER_SEQUENCE, MIN_DEFAULT_SEQUENCES), MAX_DEFAULT_SEQUENCES);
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
    bool caches = !options->no_cache && !options->cache_memory, is_gpu = planner->backend->is_gpu;
    if (caches && has_state)
        TRY(planner_grow(planner, &sizes->n_snapshots, MIN_SNAPSHOTS, 1,
                         planner_share(planner, budget, SNAPSHOTS_SHARE)));
    if (!options->context) TRY(planner_grow(planner, &sizes->context, max_context, PAGE_TOKENS, budget));
    int n_pages = CEIL_DIV(sizes->context, PAGE_TOKENS);
    if (caches && has_state)
        TRY(planner_grow(planner, &sizes->n_snapshots,
                         MIN(is_gpu ? MAX_GPU_SNAPSHOTS : MAX_CPU_SNAPSHOTS, n_pages), 1,
                         planner_share(planner, budget, SNAPSHOTS_SHARE)));
    if (caches && is_gpu)
        TRY(planner_grow(planner, &sizes->n_cache_pages, MAX_CACHE_CONTEXTS * n_pages, 1,
                         planner_share(planner, budget, CACHE_PAGES_SHARE)));
    return IDEM_OK;
}

static idem_status refuse(const struct planner *planner, const struct bytes *bytes, size_t available) {
    struct forward_limits limits = limits_of(planner, planner->sizes);
    char driver[64] = "";
    if (planner->backend->driver_bytes)
        snprintf(driver, sizeof driver, " besides %s for the driver",
                 size_text(planner->backend->driver_bytes).text);
    return FAIL(
        planner->err, IDEM_ERR_MEMORY,
        "too little memory on %s: %s needed, %s available%s (weights %s%s, KV %s for a context of %d, "
        "states %s for %d sequence%s, scratch %s for a chunk of %d, cache %s); %s",
        planner->backend->device, size_text(total_bytes(bytes)).text, size_text(available).text, driver,
        size_text(bytes->parts.weights).text,
        placement_streams(planner->placement) ? " even when streamed" : "", size_text(bytes->kv).text,
        planner->sizes.context, size_text(bytes->states).text, limits.max_sequences,
        limits.max_sequences == 1 ? "" : "s", size_text(bytes->parts.scratch).text, limits.max_rows,
        size_text(bytes->cache).text,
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

/* On the CPU the device's memory is the host's, so by default nothing spills. */
static idem_status plan_host(const struct planner *planner, const idem_engine_options *options,
                             const struct forward_bytes *parts, struct engine_limits *limits) {
    if (options->no_cache || !(options->cache_host_memory || planner->backend->is_gpu)) return IDEM_OK;
    idem_device host;
    cpu_describe(&host);
    host.free_bytes -= MIN(host.free_bytes, parts->host);
    if (options->cache_host_memory > host.free_bytes)
        return FAIL(planner->err, IDEM_ERR_MEMORY,
                    "too little host memory: %s asked for the cache, %s available; ask for less",
                    size_text(options->cache_host_memory).text, size_text(host.free_bytes).text);
    size_t on_device =
        (size_t)limits->forward.n_pages * parts->page + (size_t)limits->forward.n_slots * parts->slot;
    uint64_t by_default = MIN(host.free_bytes / HOST_SHARE, MAX_HOST_MULTIPLE * on_device);
    divide(options->cache_host_memory ? options->cache_host_memory : by_default, parts, &limits->n_host_slots,
           &limits->n_host_pages);
    return IDEM_OK;
}

idem_status planner_choose(struct planner *planner, const idem_engine_options *options, size_t available) {
    struct sizes *sizes = &planner->sizes;
    struct bytes bytes;
    *sizes = least_sizes(planner->model, options, planner->backend->default_chunk);
    TRY(planner_measure(planner, *sizes, &bytes));
    if (!options->no_cache)
        divide(options->cache_memory, &bytes.parts, &sizes->n_snapshots, &sizes->n_cache_pages);
    TRY(planner_start_streaming(planner, options, available));
    TRY(planner_measure(planner, *sizes, &bytes));
    planner->n_bytes = total_bytes(&bytes);
    if (planner->n_bytes > available) {
        TRY(planner_blame_host(planner, available, &bytes));
        return refuse(planner, &bytes, available);
    }
    size_t budget = available - (available - planner->n_bytes) / HEADROOM_SHARE;
    if (!placement_streams(planner->placement))
        return grow_defaults(planner, options, budget, bytes.parts.slot > 0);
    return planner_grow_streaming(planner, options, options->gpu_memory ? available : budget);
}

idem_status plan_make(const idem_model *model, const idem_engine_options *options, struct backend *backend,
                      idem_plan *plan, struct engine_limits *limits, idem_error *err) {
    if (!options) options = &DEFAULT_OPTIONS;
    struct planner planner = {model, backend, planner_host_room(), .err = err};
    size_t available = backend->ops->available_bytes(backend);
    struct bytes bytes;
    TRY(planner_choose(&planner, options, available));
    TRY(planner_measure(&planner, planner.sizes, &bytes));
    *limits =
        (struct engine_limits){.forward = limits_of(&planner, planner.sizes), .caches = !options->no_cache};
    /* The larger chunk of experts makes an extra pass no dearer, unless each pass has weights to bring. */
    limits->pass_rows = placement_streams(planner.placement)
                            ? limits->forward.max_rows
                            : MIN(limits->forward.max_rows, backend->default_chunk);
    TRY(plan_host(&planner, options, &bytes.parts, limits));
    *plan = (idem_plan){.context = planner.sizes.context,
                        .chunk = limits->forward.max_rows,
                        .max_sequences = limits->forward.max_sequences,
                        .n_threads = pool_size(backend->pool),
                        .weight_bytes = bytes.parts.weights,
                        .kv_bytes = bytes.kv,
                        .state_bytes = bytes.states,
                        .scratch_bytes = bytes.parts.scratch,
                        .available_bytes = available,
                        .cache_bytes = bytes.cache,
                        .cache_host_bytes = (size_t)limits->n_host_pages * bytes.parts.page +
                                            (size_t)limits->n_host_slots * bytes.parts.slot,
                        .driver_bytes = backend->driver_bytes,
                        .streamed_bytes = bytes.parts.host,
                        .streamed_layers = planner.placement.n_dense_layers,
                        .streamed_expert_layers = planner.placement.n_expert_layers,
                        .cached_experts = planner.placement.n_cached_experts};
    plan->notice = backend->notice;
    snprintf(plan->device, sizeof plan->device, "%s", backend->device);
    snprintf(plan->kernels, sizeof plan->kernels, "%s", backend->kernels);
    snprintf(plan->kv, sizeof plan->kv, "%s", kv_name(backend));
    snprintf(plan->math, sizeof plan->math, "%s", math_name(backend->math));
    return IDEM_OK;
}

idem_status idem_engine_plan(const idem_model *model, const idem_engine_options *options, idem_plan *plan,
                             idem_error *err) {
    struct backend *backend;
    struct engine_limits limits;
    TRY(plan_open_backend(model, options, &backend, err));
    idem_status status = plan_make(model, options, backend, plan, &limits, err);
    backend_close(backend);
    return status;
}
