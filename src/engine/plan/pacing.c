/* How much a prompt may slow the replies beside it. The measure is multiplications: a row's with the weights,
 * and those of its attention, which grow with its position. */
#include "engine/plan/planner.h"

/* Of a default pass. For the 9B on an H100 that is 1280 rows, or about 30 ms, at the start of a prompt, and
 * half as many rows at 100,000 tokens. */
static const double PACED_SHARE = 5.0 / 16;

double planner_row_products(const struct layer_weights *layer) {
    const struct moe_shape *moe = &layer->experts.shape;
    double count = 3.0 * moe->n_chosen * moe->width * moe->ffn_size;
    for (int i = 0; i < N_LAYER_MATRICES; i++)
        for (int part = 0; part < layer->matrices[i].n_parts; part++)
            count += (double)layer->matrices[i].parts[part].n_rows * layer->matrices[i].parts[part].n_cols;
    return count;
}

/* Sparse attention meets a fixed number of keys, but its indexer meets every block. */
static double products_a_key(const struct attention_shape *attention) {
    if (attention->n_kept_blocks) return (double)QSA_HEADS * QSA_HEAD_SIZE / QSA_BLOCK;
    return 2.0 * attention_output_width(attention);
}

struct pacing planner_pace(const struct planner *planners, int n_devices) {
    double with_weights = 0, a_key = 0;
    for (int device = 0; device < n_devices; device++) {
        const idem_model *model = planners[device].model;
        /* A pass brings the offloaded weights across the bus however few rows it has. */
        if (placement_offloads(planners[device].placement)) return (struct pacing){0};
        for (int i = 0; i < model->config.n_layers; i++) {
            with_weights += planner_row_products(&model->layers[i]);
            if (model->layers[i].kind == MIXER_ATTENTION) a_key += products_a_key(&model->config.attention);
        }
    }
    int pass_rows = planner_default_chunk(planners) * MAX(planners->pieces.max_count, 1);
    return (struct pacing){(int)(pass_rows * PACED_SHARE), a_key / with_weights};
}

double planner_tower_work(const struct planner *planners, int n_devices) {
    double a_row = 0;
    for (int device = 0; device < n_devices; device++)
        for (int i = 0; i < planners[device].model->config.n_layers; i++)
            a_row += planner_row_products(&planners[device].model->layers[i]);
    return a_row * planner_default_chunk(planners) * MAX(planners->pieces.max_count, 1) * PACED_SHARE;
}
