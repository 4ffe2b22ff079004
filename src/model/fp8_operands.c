/* Which weights fp8 math multiplies in 8 bits: the mixers' large projections and the feed-forward blocks. In
 * a model that has FP8 weights only those do, so asking for fp8 math gives the bits that `auto` gives. */
#include "model/load/load.h"

enum { GDN_LARGE_PARTS = 2 }; /* its b and a follow */

struct marker {
    bool has_fp8_weights, has_marked;
};

static bool may_mark(const struct marker *marker, const struct tensor *tensor) {
    return (tensor->type == TYPE_FP8) == marker->has_fp8_weights && tensor_suits_fp8(tensor);
}

static bool is_alike(const struct marker *marker, const struct tensor *tensor, const struct tensor *first) {
    return may_mark(marker, tensor) && tensor_has_row_scales(tensor) == tensor_has_row_scales(first);
}

static void mark_matrix(struct marker *marker, struct matrix_spec *spec, int most_parts) {
    int n_parts = 0;
    while (n_parts < MIN(spec->n_parts, most_parts) && is_alike(marker, &spec->parts[n_parts], spec->parts))
        n_parts++;
    spec->n_fp8_parts = spec->swiglu && n_parts < 2 ? 0 : n_parts;
    marker->has_marked |= spec->n_fp8_parts > 0;
}

static void mark_experts(struct marker *marker, struct experts_spec *spec) {
    spec->is_fp8_operand = spec->shape.n_experts > 0;
    for (int i = 0; i < spec->shape.n_experts; i++)
        spec->is_fp8_operand &= is_alike(marker, &spec->gate[i], spec->gate) &&
                                is_alike(marker, &spec->up[i], spec->gate) &&
                                is_alike(marker, &spec->down[i], spec->gate);
    marker->has_marked |= spec->is_fp8_operand;
}

static void mark_layer(struct marker *marker, struct layer_weights *layer) {
    mark_matrix(marker, &layer->matrices[MIXER_IN],
                layer->kind == MIXER_GDN ? GDN_LARGE_PARTS : MATRIX_MAX_PARTS);
    mark_matrix(marker, &layer->matrices[MIXER_OUT], 1);
    mark_matrix(marker, &layer->matrices[FFN_IN], 2);
    mark_matrix(marker, &layer->matrices[FFN_OUT], 1);
    mark_experts(marker, &layer->experts);
}

void model_mark_fp8_operands(const struct loader *loader) {
    idem_model *model = loader->model;
    struct marker marker = {.has_fp8_weights = loader->type_bytes[TYPE_FP8] > 0};
    for (int i = 0; i < model->config.n_layers; i++) mark_layer(&marker, &model->layers[i]);
    model->suits_fp8 = marker.has_marked;
    model->weight_kind.prefers_fp8 = marker.has_marked && marker.has_fp8_weights;
    struct draft_weights *draft = (struct draft_weights *)model->draft;
    if (!draft) return;
    mark_layer(&marker, &draft->layer);
    draft->ends.matrices[DRAFT_KV].n_fp8_parts = MAX(draft->layer.matrices[MIXER_IN].n_fp8_parts - 1, 0);
}
