/* The vision tower, a step at a time. All but attention takes the patches in blocks, whose rows stay in a
 * GPU's L2 from one operation to the next. */
#include <stdlib.h>

#include "base/numerics.h"
#include "forward/state.h"

static const double ROPE_BASE = 10000;

struct step {
    struct forward *forward;
    struct backend *backend;
    const struct device_layer *layer;
    struct patch_range all;
    int width;
};

static float *residual_at(const struct step *step, int patch) {
    return (float *)array(step->forward, TOWER_RESIDUAL) + (size_t)patch * step->width;
}

static void *attended_at(const struct step *step, int patch) {
    return (uint8_t *)array(step->forward, TOWER_ATTENDED) +
           patch * activation_row_bytes(step->backend, step->width);
}

/* The block that starts at a patch. It is empty after the last. */
static struct patch_range block_at(const struct step *step, int first) {
    struct patch_range block = step->all;
    block.first = first;
    block.count = MIN(step->all.count - first, step->forward->layout.tower_rows);
    return block;
}

static struct patch_range next_block(const struct step *step, struct patch_range block) {
    return block_at(step, block.first + block.count);
}

static void multiply(const struct step *step, enum layer_matrix name, const void *in, int n_rows, void *out,
                     bool f32_out) {
    backend_mark(step->backend, "tower products");
    step->backend->ops->matmul(step->backend, step->layer->matrices[name], in, n_rows, out, f32_out);
    backend_mark(step->backend, "tower rows");
}

static void add_biased(const struct step *step, float *x, const void *delta, enum layer_vector bias,
                       int n_rows, int width) {
    const struct layer_norm norm = {width, .delta_bias = step->layer->vectors[bias]};
    step->backend->ops->add_layer_norm(step->backend, &norm, x, delta, n_rows, NULL);
}

/* Frequencies and angles are rounded to f32 where transformers rounds them. */
static void send_angles(const struct step *step, int head_size) {
    int n_pairs = head_size / 4, side = MAX(step->all.grid_height, step->all.grid_width);
    float *angles = step->forward->tower_angles;
    for (int pair = 0; pair < n_pairs; pair++) {
        float frequency = 1 / (float)fixed_exp((float)pair / (float)n_pairs * fixed_log(ROPE_BASE));
        for (int coordinate = 0; coordinate < side; coordinate++) {
            double sine, cosine;
            fixed_sincos((float)coordinate * frequency, &sine, &cosine);
            angles[2 * (coordinate * n_pairs + pair)] = (float)cosine;
            angles[2 * (coordinate * n_pairs + pair) + 1] = (float)sine;
        }
    }
    step->backend->ops->upload(step->backend, array(step->forward, TOWER_ROPE), angles,
                               (size_t)side * (size_t)n_pairs * 2 * sizeof *angles);
}

static void embed_patches(const struct step *step, const idem_image *image) {
    const struct backend_ops *ops = step->backend->ops;
    uint8_t *pixels = array(step->forward, TOWER_HEADS);
    void *values = array(step->forward, TOWER_WIDE);
    ops->upload(step->backend, pixels, image->patches, (size_t)step->all.count * PATCH_VALUES);
    for (struct patch_range block = block_at(step, 0); block.count > 0; block = next_block(step, block)) {
        float *x = residual_at(step, block.first);
        ops->unpack_pixels(step->backend, pixels + (size_t)block.first * PATCH_VALUES, block.count, values);
        multiply(step, MIXER_IN, values, block.count, x, true);
        add_biased(step, x, NULL, MIXER_IN_BIAS, block.count, step->width);
        ops->add_places(step->backend, step->layer->vectors[TOWER_PLACES], block, step->width, x);
    }
}

static void run_layer(const struct step *step, const struct tower *tower) {
    const struct backend_ops *ops = step->backend->ops;
    const float *const *vectors = step->layer->vectors;
    void *narrow = array(step->forward, TOWER_NARROW), *wide = array(step->forward, TOWER_WIDE);
    const struct layer_norm first_norm = {step->width, NULL, vectors[MIXER_NORM], vectors[MIXER_NORM_BIAS]};
    const struct layer_norm second_norm = {step->width, vectors[MIXER_OUT_BIAS], vectors[FFN_NORM],
                                           vectors[FFN_NORM_BIAS]};
    const struct tower_layer attention = {tower->shape, vectors[MIXER_IN_BIAS],
                                          array(step->forward, TOWER_ROPE),
                                          array(step->forward, TOWER_HEADS)};
    for (struct patch_range block = block_at(step, 0); block.count > 0; block = next_block(step, block)) {
        ops->add_layer_norm(step->backend, &first_norm, residual_at(step, block.first), NULL, block.count,
                            narrow);
        multiply(step, MIXER_IN, narrow, block.count, wide, false);
        ops->split_heads(step->backend, &attention, wide, block);
    }
    backend_mark(step->backend, "tower attention");
    ops->tower_attention(step->backend, &attention, step->all.count, attended_at(step, 0));
    for (struct patch_range block = block_at(step, 0); block.count > 0; block = next_block(step, block)) {
        float *x = residual_at(step, block.first);
        void *normed = attended_at(step, block.first);
        multiply(step, MIXER_OUT, attended_at(step, block.first), block.count, narrow, false);
        ops->add_layer_norm(step->backend, &second_norm, x, narrow, block.count, normed);
        multiply(step, FFN_IN, normed, block.count, wide, false);
        ops->gelu(step->backend, wide, vectors[FFN_IN_BIAS], block.count, tower->ffn_size, false);
        multiply(step, FFN_OUT, wide, block.count, narrow, false);
        add_biased(step, x, narrow, FFN_OUT_BIAS, block.count, step->width);
    }
}

static void merge_patches(const struct step *step, float *host) {
    const struct backend_ops *ops = step->backend->ops;
    const float *const *vectors = step->layer->vectors;
    const struct layer_norm norm = {step->width, NULL, vectors[FFN_NORM], vectors[FFN_NORM_BIAS]};
    void *narrow = array(step->forward, TOWER_NARROW), *wide = array(step->forward, TOWER_WIDE);
    float *rows = array(step->forward, TOWER_HEADS);
    int hidden_size = step->forward->model->config.hidden_size;
    for (struct patch_range block = block_at(step, 0); block.count > 0; block = next_block(step, block)) {
        float *out = rows + (size_t)block.first / 4 * hidden_size;
        ops->add_layer_norm(step->backend, &norm, residual_at(step, block.first), NULL, block.count, narrow);
        multiply(step, FFN_IN, narrow, block.count / 4, wide, false);
        ops->gelu(step->backend, wide, vectors[FFN_IN_BIAS], block.count / 4, 4 * step->width, true);
        multiply(step, FFN_OUT, wide, block.count / 4, out, true);
        add_biased(step, out, NULL, FFN_OUT_BIAS, block.count / 4, hidden_size);
    }
    backend_mark(step->backend, "tower transfers");
    ops->download(step->backend, host, rows, (size_t)step->all.count / 4 * hidden_size * sizeof *host);
}

void forward_tower_step(struct forward *forward, const idem_image *image, int number, float *rows) {
    const struct tower *tower = forward->model->tower;
    bool is_layer = number > 0 && number <= tower->n_layers;
    const struct step step = {forward, forward->backend,
                              &forward->weights.tower[is_layer ? number - 1 : tower->n_layers],
                              image_patches(image), tower_width(&tower->shape)};
    backend_mark(step.backend, number ? "tower rows" : "tower transfers");
    if (number == 0) {
        send_angles(&step, tower->shape.head_size);
        embed_patches(&step, image);
    } else if (is_layer) {
        run_layer(&step, tower);
    } else {
        merge_patches(&step, rows);
    }
}
