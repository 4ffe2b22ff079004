/* Planning for a KV that does not fit the device. Pages in host memory cross the bus only once a context has
 * grown into them, and an offloaded dense layer crosses it for every token, so pages give way first. Experts
 * are cheaper to stream than either. */
#include "engine/plan/planner.h"

enum {
    SHORT_CONTEXT = 4096, /* stays on the device, if that takes at most a share of the spare memory */
    SHORT_CONTEXT_SHARE = 4,
    BESIDE_EXPERTS_SHARE = 2 /* of what the least weights leave: a larger KV gives way even to experts */
};

static idem_status should_overflow(const struct planner *planner, const idem_engine_options *options,
                                   size_t available, bool *overflows) {
    struct planner offload = *planner;
    struct sizes sizes = planner_useful_sizes(planner, options);
    struct bytes whole, least;
    TRY(planner_measure(planner, sizes, &whole));
    sizes.page_limit = 1;
    TRY(planner_measure(planner, sizes, &least));
    /* The scratch that pages are fetched into costs as much as one layer's. */
    *overflows = total_bytes(&whole) > available && total_bytes(&least) < total_bytes(&whole);
    if (!*overflows || !planner->model->config.moe.n_experts) return IDEM_OK;
    TRY(planner_place(&offload, 0));
    size_t spare = available - MIN(available, offload.n_bytes - whole.kv);
    bool host_holds = least.mapped <= planner->host_room;
    *overflows = whole.kv > (host_holds ? spare / BESIDE_EXPERTS_SHARE : spare);
    return IDEM_OK;
}

/* Asks for no more than the KV could come to, since the back end may have to try it. */
static void find_mapped_room(struct planner *planner, const idem_engine_options *options, size_t page_bytes) {
    struct backend *backend = planner->backend;
    int context = options->context ? options->context : planner->model->config.max_context;
    size_t n_pages = (size_t)CEIL_DIV(context, PAGE_TOKENS) + (size_t)planner->sizes.n_cache_pages;
    size_t n_wanted = MIN(n_pages * page_bytes, planner->host_room);
    size_t n_devices = (size_t)MAX(planner->pieces.n_devices, 1);
    size_t n_mappable = backend->ops->mappable_bytes(backend, n_wanted * n_devices) / n_devices;
    if (n_mappable < n_wanted) planner->mapped_room = n_mappable;
}

idem_status planner_limit_pages(struct planner *planner, const idem_engine_options *options,
                                size_t available) {
    struct bytes bytes;
    TRY(planner_measure(planner, planner->sizes, &bytes));
    planner->mapped_room = planner->host_room;
    if (!planner->backend->is_gpu || !bytes.parts.page) return IDEM_OK;
    if (options->kv_memory) {
        find_mapped_room(planner, options, bytes.parts.page);
        planner->sizes.page_limit = (int)MIN(MAX(options->kv_memory / bytes.parts.page, 1), INT32_MAX);
        return IDEM_OK;
    }
    bool overflows = false;
    if (options->context) TRY(should_overflow(planner, options, available, &overflows));
    if (!overflows) return IDEM_OK;
    find_mapped_room(planner, options, bytes.parts.page);
    /* Where the host is short too, the device keeps the rest. */
    size_t n_pages =
        (bytes.kv + bytes.cache - (size_t)planner->sizes.n_snapshots * bytes.parts.slot) / bytes.parts.page;
    planner->sizes.page_limit = (int)(n_pages - MIN(n_pages - 1, planner->mapped_room / bytes.parts.page));
    return IDEM_OK;
}

idem_status planner_grow_overflowing(struct planner *planner, const idem_engine_options *options,
                                     size_t budget) {
    struct sizes *sizes = &planner->sizes;
    int most = CEIL_DIV(sizes->context, PAGE_TOKENS) + sizes->n_cache_pages - 1;
    TRY(planner_grow(planner, &sizes->page_limit, MIN(most, SHORT_CONTEXT / PAGE_TOKENS), 1,
                     planner_share(planner, budget, SHORT_CONTEXT_SHARE)));
    TRY(planner_grow_offload(planner, options, budget));
    return planner_grow(planner, &sizes->page_limit, most, 1, budget);
}
