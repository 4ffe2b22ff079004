/* Planning for several devices. Each plans its own slice of the model, and all then take the least of each
 * size, since they share the numbers of pages and slots. A device's own chunk is a piece of a pass
 * (pipeline.h).
 */
#include "engine/devices.h"
#include "engine/plan/planner.h"

enum {
    /* The devices idle while the first piece of a pass goes through and the last comes out, so pieces are
     * this much smaller than one device's chunk, and as many more. Offloaded weights cross the bus for every
     * piece, which is then a whole chunk. */
    PIECES_A_DEVICE = 4,
    LEAST_PIECE_SHARE = 16 /* of the default chunk: a piece with fewer rows waits for its weights */
};

struct split {
    struct planner planners[IDEM_MAX_DEVICES];
    size_t available[IDEM_MAX_DEVICES];
    int count;
};

static int piece_of(int chunk, const struct backend *backend, int n_pieces) {
    /* Short pieces let the emulator's small tests have several. */
    int least = backend->is_emulated ? 1 : backend->default_chunk / LEAST_PIECE_SHARE;
    return MIN(chunk, MAX(CEIL_DIV(chunk, n_pieces), least));
}

static idem_status choose_each(struct split *split, idem_engine_options options, int chunk_share) {
    int chunk = options.chunk;
    options.chunk = piece_of(chunk, split->planners[0].backend, split->count * chunk_share);
    for (int i = 0; i < split->count; i++) {
        struct planner *planner = &split->planners[i];
        planner->placement = (struct placement){0};
        planner->pieces = (struct pieces){split->count, chunk_share, split->count * PIECES_A_DEVICE,
                                          chunk ? chunk : MAX_CHUNK};
        TRY(planner_choose(planner, &options, split->available[i]));
    }
    return IDEM_OK;
}

static bool streams(const struct split *split) {
    for (int i = 0; i < split->count; i++)
        if (placement_offloads(split->planners[i].placement)) return true;
    return false;
}

/* A device without pages, or without slots, has no say in how many there are. */
static idem_status agree(struct split *split) {
    struct sizes least = {INT32_MAX, INT32_MAX, INT32_MAX, INT32_MAX, INT32_MAX, 0};
    for (const struct planner *planner = split->planners; planner < split->planners + split->count;
         planner++) {
        const struct sizes *sizes = &planner->sizes;
        struct bytes bytes;
        TRY(planner_measure(planner, *sizes, &bytes));
        least.context = MIN(least.context, sizes->context);
        least.chunk = MIN(least.chunk, sizes->chunk);
        least.n_sequences = MIN(least.n_sequences, sizes->n_sequences);
        if (bytes.parts.slot) least.n_snapshots = MIN(least.n_snapshots, sizes->n_snapshots);
        if (bytes.parts.page) least.n_cache_pages = MIN(least.n_cache_pages, sizes->n_cache_pages);
        if (sizes->page_limit && (!least.page_limit || sizes->page_limit < least.page_limit))
            least.page_limit = sizes->page_limit;
    }
    if (least.n_snapshots == INT32_MAX) least.n_snapshots = 0;
    if (least.n_cache_pages == INT32_MAX) least.n_cache_pages = 0;
    for (int i = 0; i < split->count; i++) split->planners[i].sizes = least;
    return IDEM_OK;
}

static idem_status plan_split(struct split *split, const idem_engine_options *options) {
    TRY(choose_each(split, *options, PIECES_A_DEVICE));
    struct split whole_chunks = *split;
    if (streams(split) && choose_each(&whole_chunks, *options, 1) == IDEM_OK) *split = whole_chunks;
    TRY(agree(split));
    for (int i = 0; i < split->count; i++)
        TRY(planner_confirm(&split->planners[i], options, split->available[i]));
    return IDEM_OK;
}

idem_status plan_devices(const idem_model *model, const idem_engine_options *options,
                         struct pipeline *pipeline, idem_plan *plan, struct engine_limits *limits,
                         idem_error *err) {
    struct split split = {.count = pipeline->n_ranks};
    devices_available(pipeline, split.available);
    TRY(devices_split(model, options, split.available, pipeline, err));
    if (pipeline->n_ranks == 1) {
        TRY(plan_make(model, options, pipeline->ranks[0].backend, plan, limits, err));
        pipeline->ranks[0].limits = limits->forward;
        return IDEM_OK;
    }
    size_t shared_bytes = 0;
    for (int i = 0; i < split.count; i++)
        shared_bytes += planner_shared_bytes(pipeline->ranks[i].backend, split.available[i]);
    size_t host_room = planner_host_room(shared_bytes) / (size_t)model->config.n_layers; /* for each layer */
    for (int i = 0; i < split.count; i++) {
        const struct rank *rank = &pipeline->ranks[i];
        split.planners[i] = (struct planner){&rank->model, rank->backend,
                                             host_room * (size_t)rank->model.config.n_layers, .err = err};
    }
    TRY(plan_split(&split, options));
    for (int i = 0; i < split.count; i++)
        pipeline->ranks[i].limits = planner_limits(&split.planners[i], split.planners[i].sizes);
    return planner_conclude(split.planners, split.available, split.count, options, plan, limits);
}
