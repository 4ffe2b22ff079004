#include "model/forward.h"

#include <stdlib.h>

#include "model/device_weights.h"
#include "model/rope.h"

/* The arrays that a pass works in. They share one allocation. */
enum {
    RESIDUAL, /* f32 [rows][hidden] */
    NORMED,   /* [rows][hidden]: a block's input; after a pass, the head's */
    DELTA,    /* [rows][hidden]: a block's output, which the next norm adds to the residual */
    WIDE,     /* a mixer's projections, or the SwiGLU's outputs */
    HEADS,    /* a mixer's heads */
    GATHERED, /* [logit rows][hidden] */
    LOGITS,   /* f32 [logit rows][vocab] */
    N_ARRAYS
};

/* A page holds its tokens' KV for every attention layer, and a slot one sequence's state for every GDN layer,
 * each in one contiguous range, so that it can be copied whole. */
struct layout {
    size_t layer_page_bytes, page_bytes;
    size_t layer_slot_bytes, slot_bytes;
    size_t offsets[N_ARRAYS], array_bytes;
};

struct forward {
    const idem_model *model;
    struct backend *backend;
    struct layout layout;
    struct device_weights weights;
    struct rope rope;
    void *pages, *slots, *arrays; /* device */
};

/* ---- Memory ---- */

static struct layout lay_out(const idem_model *model, const struct backend *backend,
                             const struct forward_limits *limits) {
    const struct model_config *config = &model->config;
    struct layout layout = {0};
    int wide = config->ffn_size, heads = 0;
    for (int i = 0; i < config->n_layers; i++) {
        const struct layer_weights *layer = &model->layers[i];
        wide = MAX(wide, matrix_spec_outputs(&layer->mixer_in));
        heads = MAX(heads, layer->mixer_out.parts[0].n_cols);
        if (layer->kind == MIXER_GDN) {
            layout.layer_slot_bytes = backend->ops->gdn_state_bytes(backend, &config->gdn);
            layout.slot_bytes += layout.layer_slot_bytes;
        } else {
            layout.layer_page_bytes = backend->ops->kv_page_bytes(backend, &config->attention);
            layout.page_bytes += layout.layer_page_bytes;
        }
    }
    size_t n_rows = (size_t)limits->max_rows, n_logit_rows = (size_t)limits->max_logit_rows;
    size_t hidden_bytes = activation_row_bytes(backend, config->hidden_size);
    const size_t sizes[N_ARRAYS] = {
        [RESIDUAL] = n_rows * (size_t)config->hidden_size * sizeof(float),
        [NORMED] = n_rows * hidden_bytes,
        [DELTA] = n_rows * hidden_bytes,
        [WIDE] = n_rows * activation_row_bytes(backend, wide),
        [HEADS] = n_rows * activation_row_bytes(backend, heads),
        [GATHERED] = n_logit_rows * hidden_bytes,
        [LOGITS] = n_logit_rows * (size_t)row_stride(config->n_vocab) * sizeof(float),
    };
    for (int i = 0; i < N_ARRAYS; i++) {
        layout.offsets[i] = layout.array_bytes;
        layout.array_bytes += ROUND_UP(sizes[i], 256);
    }
    return layout;
}

/* Returns the workload's list of matrices, for the caller to free, or NULL if memory ran out. */
static struct matrix_spec *describe_workload(const idem_model *model, const struct forward_limits *limits,
                                             struct workload *workload) {
    struct matrix_spec *matrices = malloc((4 * (size_t)model->config.n_layers + 1) * sizeof *matrices);
    if (!matrices) return NULL;
    int n_matrices = 0;
    for (int i = 0; i < model->config.n_layers; i++) {
        matrices[n_matrices++] = model->layers[i].mixer_in;
        matrices[n_matrices++] = model->layers[i].mixer_out;
        matrices[n_matrices++] = model->layers[i].ffn_in;
        matrices[n_matrices++] = model->layers[i].ffn_out;
    }
    matrices[n_matrices++] = model->head;
    *workload = (struct workload){.max_rows = limits->max_rows,
                                  .max_spans = MIN(limits->max_sequences, limits->max_rows),
                                  .max_context = limits->max_context,
                                  .max_logit_rows = limits->max_logit_rows,
                                  .gdn = model->config.gdn,
                                  .attention = model->config.attention,
                                  .matrices = matrices,
                                  .n_matrices = n_matrices};
    return matrices;
}

idem_status forward_measure(const idem_model *model, const struct backend *backend,
                            const struct forward_limits *limits, struct forward_bytes *bytes,
                            idem_error *err) {
    struct workload workload;
    struct matrix_spec *matrices = describe_workload(model, limits, &workload);
    if (!matrices) return FAIL_NO_MEMORY(err, "the list of matrices");
    struct layout layout = lay_out(model, backend, limits);
    bytes->weights = device_weights_bytes(model, backend);
    bytes->page = layout.page_bytes;
    bytes->slot = layout.slot_bytes;
    bytes->scratch = layout.array_bytes + rope_bytes(&model->config, limits->max_context) +
                     backend->ops->scratch_bytes(backend, &workload);
    free(matrices);
    return IDEM_OK;
}

static idem_status take_memory(struct forward *forward, const struct forward_limits *limits,
                               idem_error *err) {
    struct backend *backend = forward->backend;
    const struct backend_ops *ops = backend->ops;
    const struct layout *layout = &forward->layout;
    struct workload workload;
    struct matrix_spec *matrices = describe_workload(forward->model, limits, &workload);
    if (!matrices) return FAIL_NO_MEMORY(err, "the list of matrices");
    idem_status status = ops->prepare(backend, &workload, err);
    free(matrices);
    TRY(status);
    TRY(ops->alloc(backend, layout->array_bytes, &forward->arrays, err));
    if (layout->page_bytes)
        TRY(ops->alloc(backend, (size_t)limits->n_pages * layout->page_bytes, &forward->pages, err));
    if (layout->slot_bytes)
        TRY(ops->alloc(backend, (size_t)limits->n_slots * layout->slot_bytes, &forward->slots, err));
    TRY(rope_open(&forward->rope, &forward->model->config, limits->max_context, backend, err));
    TRY(device_weights_open(&forward->weights, forward->model, backend, err));
    return ops->sync(backend, err);
}

idem_status forward_open(const idem_model *model, struct backend *backend,
                         const struct forward_limits *limits, struct forward **out, idem_error *err) {
    struct forward *forward = *out = malloc(sizeof *forward);
    if (!forward) return FAIL_NO_MEMORY(err, "the forward pass");
    *forward =
        (struct forward){.model = model, .backend = backend, .layout = lay_out(model, backend, limits)};
    idem_status status = take_memory(forward, limits, err);
    if (status != IDEM_OK) {
        forward_close(forward);
        *out = NULL;
    }
    return status;
}

void forward_close(struct forward *forward) {
    if (!forward) return;
    struct backend *backend = forward->backend;
    device_weights_close(&forward->weights, backend);
    rope_close(&forward->rope, backend);
    backend->ops->release(backend, forward->slots);
    backend->ops->release(backend, forward->pages);
    backend->ops->release(backend, forward->arrays);
    free(forward);
}

struct forward_memory forward_memory(const struct forward *forward) {
    return (struct forward_memory){forward->pages, forward->slots, forward->layout.page_bytes,
                                   forward->layout.slot_bytes};
}

/* ---- The pass ---- */

static void *array(const struct forward *forward, int name) {
    return (uint8_t *)forward->arrays + forward->layout.offsets[name];
}

/* The rows from `first` to the end of a batch. */
struct row_range {
    int first, count;
};

static void *activations(const struct forward *forward, int name, int width, struct row_range rows) {
    return (uint8_t *)array(forward, name) +
           (size_t)rows.first * activation_row_bytes(forward->backend, width);
}

/* Adds the last block's output to the residual, unless there was none, and norms it for the next. */
static void add_norm(struct forward *forward, bool has_delta, const float *weight, struct row_range rows) {
    int width = forward->model->config.hidden_size;
    float *residual = (float *)array(forward, RESIDUAL) + (size_t)rows.first * (size_t)width;
    backend_mark(forward->backend, "norm");
    forward->backend->ops->add_norm(
        forward->backend, residual, has_delta ? activations(forward, DELTA, width, rows) : NULL, weight,
        forward->model->config.epsilon, rows.count, width, activations(forward, NORMED, width, rows));
}

static void multiply(struct forward *forward, const char *stage, const struct matrix *matrix, int in, int out,
                     int n_rows) {
    backend_mark(forward->backend, stage);
    forward->backend->ops->matmul(forward->backend, matrix, array(forward, in), n_rows, array(forward, out),
                                  out == LOGITS);
}

/* The part of a layer in which each row is on its own: from the mixer's heads to the FFN's output. */
static void finish_layer(struct forward *forward, int index, struct row_range rows) {
    struct backend *backend = forward->backend;
    const struct device_layer *layer = &forward->weights.layers[index];
    int width = forward->model->config.hidden_size;
    void *heads = activations(forward, HEADS, forward->model->layers[index].mixer_out.parts[0].n_cols, rows);
    void *normed = activations(forward, NORMED, width, rows),
         *delta = activations(forward, DELTA, width, rows);
    backend_mark(backend, "mixer out");
    backend->ops->matmul(backend, layer->mixer_out, heads, rows.count, delta, false);
    add_norm(forward, true, layer->ffn_norm, rows);
    backend_mark(backend, "ffn in");
    backend->ops->matmul(backend, layer->ffn_in, normed, rows.count, array(forward, WIDE), false);
    backend_mark(backend, "ffn out");
    backend->ops->matmul(backend, layer->ffn_out, array(forward, WIDE), rows.count, delta, false);
}

/* `index` counts the layers of this kind. */
static void mix_gdn(struct forward *forward, const struct device_layer *layer, size_t index, int n_rows) {
    const struct gdn_layer gdn = {
        .conv = layer->conv,
        .decay = layer->decay,
        .dt_bias = layer->dt_bias,
        .norm = layer->gdn_norm,
        .epsilon = forward->model->config.epsilon,
        .states = (uint8_t *)forward->slots + index * forward->layout.layer_slot_bytes,
        .slot_bytes = forward->layout.slot_bytes,
    };
    multiply(forward, "gdn in", layer->mixer_in, NORMED, WIDE, n_rows);
    backend_mark(forward->backend, "gdn");
    forward->backend->ops->gdn(forward->backend, &gdn, array(forward, WIDE), array(forward, HEADS));
}

static void mix_attention(struct forward *forward, const struct device_layer *layer, size_t index,
                          int n_rows) {
    const struct attention_layer attention = {
        .q_norm = layer->q_norm,
        .k_norm = layer->k_norm,
        .epsilon = forward->model->config.epsilon,
        .rope = forward->rope.table,
        .pages = (uint8_t *)forward->pages + index * forward->layout.layer_page_bytes,
        .page_bytes = forward->layout.page_bytes,
    };
    multiply(forward, "attention in", layer->mixer_in, NORMED, WIDE, n_rows);
    backend_mark(forward->backend, "attention");
    forward->backend->ops->attention(forward->backend, &attention, array(forward, WIDE),
                                     array(forward, HEADS));
}

void forward_pass(struct forward *forward, const struct batch *batch, int first_read_row) {
    struct backend *backend = forward->backend;
    const struct device_weights *weights = &forward->weights;
    int n_rows = batch->n_rows;
    struct row_range all = {0, n_rows}, read = {first_read_row, n_rows - first_read_row};
    for (int i = 0; i < batch->n_spans; i++)
        rope_reach(&forward->rope, backend, batch->spans[i].position + batch->spans[i].n_rows);

    backend_mark(backend, "embed");
    backend->ops->begin_pass(backend, batch);
    backend->ops->embed(backend, weights->embedding, array(forward, RESIDUAL));
    size_t n_gdn = 0, n_attention = 0;
    for (int i = 0; i < weights->n_layers; i++) {
        const struct device_layer *layer = &weights->layers[i];
        add_norm(forward, i > 0, layer->mixer_norm, all);
        if (forward->model->layers[i].kind == MIXER_GDN)
            mix_gdn(forward, layer, n_gdn++, n_rows);
        else
            mix_attention(forward, layer, n_attention++, n_rows);
        finish_layer(forward, i, i + 1 < weights->n_layers ? all : read);
    }
    add_norm(forward, true, weights->final_norm, read);
}

static void gather(struct forward *forward, const int *rows, int n_rows) {
    struct backend *backend = forward->backend;
    size_t row_bytes = activation_row_bytes(backend, forward->model->config.hidden_size);
    uint8_t *to = array(forward, GATHERED);
    const uint8_t *from = array(forward, NORMED);
    backend_mark(backend, "gather");
    for (int first = 0, end; first < n_rows; first = end) {
        end = first + 1;
        while (end < n_rows && rows[end] == rows[end - 1] + 1) end++;
        backend->ops->copy(backend, to + first * row_bytes, from + rows[first] * row_bytes,
                           (end - first) * row_bytes);
    }
}

const float *forward_logits(struct forward *forward, const int *rows, int n_rows) {
    gather(forward, rows, n_rows);
    multiply(forward, "head", forward->weights.head, GATHERED, LOGITS, n_rows);
    return array(forward, LOGITS);
}

void forward_hidden(struct forward *forward, const int *rows, int n_rows, void *host) {
    struct backend *backend = forward->backend;
    size_t row_bytes = activation_row_bytes(backend, forward->model->config.hidden_size);
    gather(forward, rows, n_rows);
    backend->ops->download(backend, host, array(forward, GATHERED), (size_t)n_rows * row_bytes);
}
