#include "engine/devices.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/plan/plan.h"

enum {
    MAX_NAME = 32,
    /* What a layer is taken to need besides its weights, where the options do not say. */
    TYPICAL_CONTEXT = 32768,
    TYPICAL_SLOTS = 16,
    TYPICAL_ROWS = 1024
};

/* ---- Opening ---- */

static idem_status open_each(const idem_model *model, idem_engine_options options, struct pipeline *pipeline,
                             idem_error *err) {
    const char *list = options.device, *rest = list;
    do {
        char name[MAX_NAME];
        int length = (int)strcspn(rest, ",");
        snprintf(name, sizeof name, "%.*s", length, rest);
        if (pipeline->n_ranks == IDEM_MAX_DEVICES)
            return FAIL(err, IDEM_ERR_ARGUMENT, "'%s' names more than %d devices", list, IDEM_MAX_DEVICES);
        if (length == 0 || length >= MAX_NAME || strcmp(name, "auto") == 0)
            return FAIL(err, IDEM_ERR_ARGUMENT, "'%s' is no list of devices: name each, as in cuda:0,cuda:1",
                        list);
        options.device = name;
        TRY(plan_open_backend(model, &options, &pipeline->ranks[pipeline->n_ranks].backend, err));
        pipeline->n_ranks++;
        rest += length;
    } while (*rest++);
    return IDEM_OK;
}

/* The first whose rows would not suit the rank before it, or NULL. */
static const struct backend *find_misfit(const struct pipeline *pipeline) {
    const struct backend *first = pipeline->ranks[0].backend;
    for (const struct rank *rank = pipeline->ranks + 1; rank <= pipeline_last(pipeline); rank++)
        if (rank->backend->math != first->math || rank->backend->activation_type != first->activation_type)
            return rank->backend;
    return NULL;
}

static bool all_have_bf16(const struct pipeline *pipeline) {
    for (const struct rank *rank = pipeline->ranks; rank <= pipeline_last(pipeline); rank++)
        if (rank->backend->activation_type != TYPE_BF16) return false;
    return true;
}

idem_status devices_open(const idem_model *model, const idem_engine_options *options,
                         struct pipeline *pipeline, idem_error *err) {
    if (!options || !options->device || !strchr(options->device, ',')) {
        pipeline->n_ranks = 1;
        return plan_open_backend(model, options, &pipeline->ranks[0].backend, err);
    }
    idem_engine_options common = *options;
    TRY(open_each(model, common, pipeline, err));
    if (find_misfit(pipeline) && common.math == IDEM_MATH_AUTO) {
        common.math = all_have_bf16(pipeline) ? IDEM_MATH_BF16 : IDEM_MATH_F16;
        pipeline_close(pipeline);
        TRY(open_each(model, common, pipeline, err));
        for (int i = 0; i < pipeline->n_ranks; i++)
            pipeline->ranks[i].backend->refuses_clamping = common.math == IDEM_MATH_F16;
    }
    const struct backend *first = pipeline->ranks[0].backend, *misfit = find_misfit(pipeline);
    if (!misfit) return IDEM_OK;
    if (first->is_gpu != misfit->is_gpu)
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "the CPU cannot share a model with a GPU; a GPU alone streams what does not fit it");
    return FAIL(err, IDEM_ERR_UNSUPPORTED,
                "%s and %s have activations of different types in %s math; use f16", first->device,
                misfit->device, math_name(first->math));
}

bool devices_are_mixed(const struct pipeline *pipeline) {
    for (const struct rank *rank = pipeline->ranks + 1; rank <= pipeline_last(pipeline); rank++)
        if (strcmp(rank->backend->kind, pipeline->ranks[0].backend->kind) != 0) return true;
    return false;
}

void devices_available(const struct pipeline *pipeline, size_t available[IDEM_MAX_DEVICES]) {
    for (int i = 0; i < pipeline->n_ranks; i++) {
        struct backend *backend = pipeline->ranks[i].backend;
        size_t n_sharers = 1;
        for (int other = 0; other < pipeline->n_ranks; other++)
            n_sharers += other != i && strcmp(pipeline->ranks[other].backend->device, backend->device) == 0;
        available[i] = backend->ops->available_bytes(backend) / n_sharers;
    }
}

/* ---- Splitting ---- */

static idem_status check_split(const int32_t *split, int n_devices, int n_layers, idem_error *err) {
    int64_t sum = 0;
    for (int i = 0; i < IDEM_MAX_DEVICES; i++) {
        if (i < n_devices ? split[i] < 1 : split[i] != 0)
            return FAIL(err, IDEM_ERR_ARGUMENT,
                        "the split needs one count of layers, at least 1, for each device, and %d %s named",
                        n_devices, n_devices == 1 ? "is" : "are");
        sum += split[i];
    }
    if (sum == n_layers) return IDEM_OK;
    return FAIL(err, IDEM_ERR_ARGUMENT, "the split has %lld layers, and the model %d", (long long)sum,
                n_layers);
}

/* Of the first so many layers. */
struct prefix {
    double n_bytes;
    /* If the first so many + 1 devices hold them: the least load of the fullest, and where the last starts.
     */
    double loads[IDEM_MAX_DEVICES];
    int starts[IDEM_MAX_DEVICES];
};

/* The embedding counts with the first layer, and the head with the last. */
static idem_status weigh_layers(const idem_model *model, const idem_engine_options *options,
                                const struct backend *backend, struct prefix *prefixes, size_t *scratch_bytes,
                                idem_error *err) {
    int context = options->context ? options->context : MIN(TYPICAL_CONTEXT, model->config.max_context);
    const struct forward_limits limits = {.max_rows = MIN(TYPICAL_ROWS, context),
                                          .max_logit_rows = 1,
                                          .max_context = MIN(context, model->config.max_context),
                                          .max_sequences = 1,
                                          .n_pages = CEIL_DIV(context, PAGE_TOKENS)};
    size_t n_slots = (size_t)(options->max_sequences ? options->max_sequences : TYPICAL_SLOTS);
    for (int i = 0; i < model->config.n_layers; i++) {
        idem_model slice = model_slice(model, i, 1);
        slice.draft = NULL; /* the split can decide bits, and these two must not */
        slice.tower = NULL;
        slice.info.max_image_tokens = 0;
        struct forward_bytes bytes;
        TRY(forward_measure(&slice, backend, &limits, &bytes, err));
        size_t n_bytes = bytes.weights + (size_t)limits.n_pages * bytes.page + n_slots * bytes.slot;
        prefixes[i + 1].n_bytes = prefixes[i].n_bytes + (double)n_bytes;
        *scratch_bytes = MAX(*scratch_bytes, bytes.scratch);
    }
    return IDEM_OK;
}

static void add_device(struct prefix *prefixes, int n_layers, int device, double room) {
    for (int end = device + 1; end <= n_layers; end++) {
        struct prefix *prefix = &prefixes[end];
        prefix->loads[device] = device ? INFINITY : prefix->n_bytes / room;
        for (int start = device; device && start < end; start++) {
            double load =
                fmax(prefixes[start].loads[device - 1], (prefix->n_bytes - prefixes[start].n_bytes) / room);
            if (load >= prefix->loads[device]) continue;
            prefix->loads[device] = load;
            prefix->starts[device] = start;
        }
    }
}

static idem_status choose_split(const idem_model *model, const idem_engine_options *options,
                                const size_t *available, const struct pipeline *pipeline, int32_t *split,
                                idem_error *err) {
    int n_layers = model->config.n_layers;
    struct prefix *prefixes = calloc((size_t)n_layers + 1, sizeof *prefixes);
    if (!prefixes) return FAIL_NO_MEMORY(err, "the layers");
    size_t scratch_bytes = 0;
    idem_status status =
        weigh_layers(model, options, pipeline->ranks[0].backend, prefixes, &scratch_bytes, err);
    for (int i = 0; i < pipeline->n_ranks; i++)
        add_device(prefixes, n_layers, i, (double)(available[i] - MIN(scratch_bytes, available[i] / 2)) + 1);
    for (int i = pipeline->n_ranks - 1, end = n_layers; i >= 0; end -= split[i--])
        split[i] = end - prefixes[end].starts[i];
    free(prefixes);
    return status;
}

idem_status devices_split(const idem_model *model, const idem_engine_options *options,
                          const size_t available[IDEM_MAX_DEVICES], struct pipeline *pipeline,
                          idem_error *err) {
    static const int32_t OPEN[IDEM_MAX_DEVICES] = {0};
    int n_layers = model->config.n_layers;
    if (pipeline->n_ranks > n_layers)
        return FAIL(err, IDEM_ERR_ARGUMENT, "%d devices are named, but the model has only %d layer%s",
                    pipeline->n_ranks, n_layers, n_layers == 1 ? "" : "s");
    int32_t split[IDEM_MAX_DEVICES] = {n_layers};
    if (options && memcmp(options->split, OPEN, sizeof OPEN) != 0)
        TRY(check_split(memcpy(split, options->split, sizeof split), pipeline->n_ranks, n_layers, err));
    else if (options && pipeline->n_ranks > 1)
        TRY(choose_split(model, options, available, pipeline, split, err));
    for (int i = 0, first = 0; i < pipeline->n_ranks; first += split[i++])
        pipeline->ranks[i].model = model_slice(model, first, split[i]);
    return IDEM_OK;
}
