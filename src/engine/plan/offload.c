/* Planning for weights that do not fit the device. Every pass of a prompt brings all that is offloaded across
 * the bus, so a large chunk comes first. The other defaults stay modest, and the weights get the rest. */
#include "base/host_memory.h"
#include "base/size.h"
#include "engine/plan/planner.h"

enum {
    /* Weights that leave no room for these defaults count as not fitting. */
    USEFUL_CONTEXT = 4096,
    USEFUL_CHUNK = 256,
    DENSE_CONTEXT = 32768, /* the KV displaces dense weights, each byte of which every token then waits for */
    DEFAULT_SEQUENCES = 4,
    /* Defaults take these shares of the memory that is spare when their turn comes. */
    CONTEXT_SHARE = 4,
    AFTER_CHUNK_SHARE = 4, /* what the chunk leaves */
    SEQUENCES_SHARE = 4,
    SNAPSHOTS_SHARE = 3,
    UNPINNED_SHARE = 8 /* of the host's free memory: the system cannot take pinned pages back */
};

size_t planner_host_room(size_t shared_bytes) {
    size_t host_bytes = host_available_bytes();
    host_bytes -= host_bytes / UNPINNED_SHARE;
    return host_bytes - MIN(host_bytes, shared_bytes);
}

static idem_status settle(struct planner *planner, struct bytes *bytes) {
    TRY(planner_measure(planner, planner->sizes, bytes));
    planner->n_bytes = total_bytes(bytes);
    return IDEM_OK;
}

idem_status planner_place(struct planner *planner, size_t budget) {
    struct bytes bytes;
    TRY(settle(planner, &bytes));
    size_t others = planner->n_bytes - bytes.parts.weights;
    struct offload_bytes room = {budget - MIN(budget, others),
                                 planner->host_room - MIN(planner->host_room, bytes.mapped)};
    TRY(placement_choose(planner->model, planner->backend, room, &planner->placement, planner->err));
    return settle(planner, &bytes);
}

struct sizes planner_useful_sizes(const struct planner *planner, const idem_engine_options *options) {
    struct sizes useful = planner->sizes;
    if (!options->context)
        useful.context = MAX(useful.context, MIN(USEFUL_CONTEXT, planner->model->config.max_context));
    if (!options->chunk) useful.chunk = USEFUL_CHUNK;
    return useful;
}

idem_status planner_start_offload(struct planner *planner, const idem_engine_options *options,
                                  size_t available) {
    struct planner useful = *planner;
    useful.sizes = planner_useful_sizes(planner, options);
    struct bytes bytes;
    TRY(settle(&useful, &bytes));
    if (useful.n_bytes <= available) return IDEM_OK;
    if (!options->chunk) useful.sizes.chunk = planner->backend->default_chunk;
    TRY(planner_place(&useful, available));
    if (useful.n_bytes > available || useful.placement.n_dense_layers) return planner_place(planner, 0);
    planner->placement = (struct placement){.n_expert_layers = useful.placement.n_expert_layers};
    return IDEM_OK;
}

idem_status planner_grow_offload(struct planner *planner, const idem_engine_options *options, size_t budget) {
    const struct model_config *config = &planner->model->config;
    struct sizes *sizes = &planner->sizes;
    int context = MIN(config->max_context, config->moe.n_experts ? MAX_CONTEXT : DENSE_CONTEXT);
    if (!options->context)
        TRY(planner_grow(planner, &sizes->context, context, PAGE_TOKENS,
                         planner_share(planner, budget, CONTEXT_SHARE)));
    int n_pages = CEIL_DIV(sizes->context, PAGE_TOKENS);
    if (!options->chunk)
        TRY(planner_grow(planner, &sizes->chunk, MIN(planner_default_chunk(planner), n_pages * PAGE_TOKENS),
                         CHUNK_STEP, budget - (budget - planner->n_bytes) / AFTER_CHUNK_SHARE));
    if (!options->no_cache && !options->cache_memory && config->gdn.n_value_heads)
        TRY(planner_grow(planner, &sizes->n_snapshots, MIN_SNAPSHOTS, 1,
                         planner_share(planner, budget, SNAPSHOTS_SHARE)));
    if (!options->max_sequences)
        TRY(planner_grow(planner, &sizes->n_sequences, MIN(DEFAULT_SEQUENCES, n_pages), 1,
                         planner_share(planner, budget, SEQUENCES_SHARE)));
    return planner_place(planner, budget);
}

idem_status planner_blame_host(struct planner *planner, size_t available, struct bytes *bytes) {
    size_t host_room = planner->host_room;
    /* A device that may take nearly all of the host's memory gains nothing by offloading. */
    if (planner->backend->shares_host_memory && host_room < available / UNPINNED_SHARE)
        return settle(planner, bytes);
    planner->host_room = SIZE_MAX;
    TRY(planner_place(planner, available));
    TRY(settle(planner, bytes));
    if (planner->n_bytes > available) return IDEM_OK;
    return FAIL(
        planner->err, IDEM_ERR_MEMORY,
        "too little host memory: %s has %s available, so the weights must be streamed, which takes up "
        "to %s of host memory, and %s can be pinned; use a smaller model or type, or free memory",
        planner->backend->device, size_text(available).text, size_text(bytes->parts.host).text,
        size_text(host_room).text);
}
