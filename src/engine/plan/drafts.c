/* What drafts cost on the planned devices: the bytes that a pass reads, and its products and waits as so many
 * more bytes. */
#include "engine/plan/planner.h"

_Static_assert(IDEM_MAX_DRAFTS + 1 == MAX_TENTATIVE_ROWS, "a tentative span is a token and its drafts");

enum {
    DEFAULT_MTP_DEPTH = 3,
    BUS_SLOWDOWN = 30,     /* of reading host memory from a card */
    LIKELY_HEAD_SHARE = 4, /* that a step of drafting takes */
    /* A GPU's waits, from an H200. */
    LAYER_WAIT = 32 << 20,
    ROUND_WAIT = 256 << 20,
    DRAFT_STEP_WAIT = 96 << 20
};

static double spec_bytes(const struct matrix_spec *spec) {
    double n_bytes = 0;
    for (int i = 0; i < spec->n_parts; i++) n_bytes += (double)tensor_bytes(&spec->parts[i]);
    return n_bytes;
}

static double dense_bytes(const struct layer_weights *layer) {
    double n_bytes = 0;
    for (int i = 0; i < N_LAYER_MATRICES; i++) n_bytes += spec_bytes(&layer->matrices[i]);
    return n_bytes;
}

static double expert_bytes(const struct experts_spec *experts) {
    if (!experts->gate) return 0;
    size_t one = tensor_bytes(experts->gate) + tensor_bytes(experts->up) + tensor_bytes(experts->down);
    return (double)one * experts->shape.n_experts;
}

static void add_layers(struct pass_costs *costs, const struct planner *planner) {
    const idem_model *model = planner->model;
    const struct backend *backend = planner->backend;
    struct placement placement = planner->placement;
    double miss_rate = 1 - (double)placement.n_cached_experts / MAX(model->config.moe.n_experts, 1);
    for (int i = 0; i < model->config.n_layers; i++) {
        const struct layer_weights *layer = &model->layers[i];
        costs->fixed +=
            dense_bytes(layer) * (layer_is_among(model, i, placement.n_dense_layers) ? BUS_SLOWDOWN : 1);
        costs->fixed += backend->is_gpu ? LAYER_WAIT : 0;
        costs->experts +=
            expert_bytes(&layer->experts) *
            (layer_is_among(model, i, placement.n_expert_layers) ? 1 + miss_rate * BUS_SLOWDOWN : 1);
        costs->row += planner_row_products(layer) / backend->products_a_byte;
        if (layer->kind == MIXER_GDN)
            costs->sequence += (double)backend->ops->gdn_state_bytes(backend, &model->config.gdn);
    }
}

static void add_head(struct pass_costs *costs, const struct planner *planner) {
    const idem_model *model = planner->model;
    const struct backend *backend = planner->backend;
    double head_row = (double)model->config.n_vocab * model->config.hidden_size / backend->products_a_byte;
    costs->head = spec_bytes(&model->head);
    costs->fixed += costs->head;
    costs->row += head_row;
    costs->round = backend->is_gpu ? ROUND_WAIT : 0;
    const struct draft_weights *draft = model->draft;
    if (!draft) return;
    costs->draft_step = dense_bytes(&draft->layer) + dense_bytes(&draft->ends) +
                        costs->head / LIKELY_HEAD_SHARE + (backend->is_gpu ? DRAFT_STEP_WAIT : 0);
    costs->draft_row = expert_bytes(&draft->layer.experts) * costs->expert_share +
                       head_row / LIKELY_HEAD_SHARE +
                       planner_row_products(&draft->layer) / backend->products_a_byte;
}

struct draft_rules planner_draft_rules(const struct planner *planners, int n_devices,
                                       const idem_engine_options *options) {
    const struct planner *last = &planners[n_devices - 1];
    const struct model_config *config = &last->model->config;
    const struct forward_limits limits = planner_limits(last, last->sizes);
    struct draft_rules rules = {
        .mode = options->draft,
        .depth = options->draft == IDEM_DRAFT_MTP ? DEFAULT_MTP_DEPTH : IDEM_MAX_DRAFTS,
        .max_rows = MIN(limits.max_rows, MAX_TENTATIVE_ROWS),
        .max_mtp_jobs = last->model->draft ? max_drafting(&limits) : 0,
        .n_vocab = config->n_vocab,
        .costs.expert_share = (double)config->moe.n_chosen / MAX(config->moe.n_experts, 1),
    };
    if (options->draft_depth) rules.depth = options->draft_depth;
    if (options->draft == IDEM_DRAFT_OFF) rules.depth = 0;
    for (int i = 0; i < n_devices; i++) add_layers(&rules.costs, &planners[i]);
    add_head(&rules.costs, last);
    return rules;
}
