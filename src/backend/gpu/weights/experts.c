/* Laying routed experts out and sending them to the card. */
#include "backend/gpu/weights/experts.h"

#include <stdlib.h>

#include "args/fp8.h"

static const struct tensor *expert_tensor(const struct experts_spec *spec, int expert, int matrix) {
    return (matrix == EXPERT_GATE ? spec->gate : matrix == EXPERT_UP ? spec->up : spec->down) + expert;
}

struct experts experts_layout(const struct backend *backend, const struct experts_spec *spec) {
    struct experts experts = {.shape = spec->shape,
                              .has_units = backend->math == IDEM_MATH_FP8 && spec->is_fp8_operand,
                              .has_row_scales = tensor_has_row_scales(spec->gate)};
    for (int i = 0; i < EXPERT_MATRICES; i++) {
        const struct tensor *tensor = expert_tensor(spec, 0, i);
        struct packed_part *part = &experts.parts[i];
        part->type = packed_type(tensor);
        part->n_strips = tensor->n_rows / (experts.has_units ? FP8_UNIT_ROWS : TILE);
        part->n_cols = tensor->n_cols;
        part->offset = experts.record_bytes;
        part->strip_bytes = experts.has_units ? (size_t)fp8_unit_bytes(tensor->n_cols / FP8_BLOCK)
                                              : block_strip_bytes(part->type, tensor->n_cols);
        experts.record_bytes += (size_t)part->n_strips * part->strip_bytes;
    }
    return experts;
}

static size_t device_bytes(const struct experts *experts) {
    return (size_t)experts->shape.n_experts * (experts->record_bytes + sizeof(void *));
}

size_t gpu_experts_bytes(const struct backend *backend, const struct experts_spec *spec) {
    struct experts experts = experts_layout(backend, spec);
    return gpu_allocation_bytes(device_bytes(&experts));
}

/* The strips of all records are numbered in the order in which they lie. */
struct strip_place {
    int expert, matrix, strip;
    size_t offset;
};

static int record_strips(const struct experts *experts) {
    return 2 * experts->parts[EXPERT_GATE].n_strips + experts->parts[EXPERT_DOWN].n_strips;
}

static struct strip_place find_strip(const struct experts *experts, int number) {
    struct strip_place place = {number / record_strips(experts), 0, number % record_strips(experts), 0};
    while (place.matrix < EXPERT_DOWN && place.strip >= experts->parts[place.matrix].n_strips)
        place.strip -= experts->parts[place.matrix++].n_strips;
    const struct packed_part *part = &experts->parts[place.matrix];
    place.offset =
        (size_t)place.expert * experts->record_bytes + part->offset + (size_t)place.strip * part->strip_bytes;
    return place;
}

struct packing {
    const struct experts_spec *spec;
    const struct experts *experts;
    struct narrowing *narrowing;
    int first_strip;
    uint8_t *to; /* where that strip goes */
};

static void pack_strip(void *context, int index, int thread) {
    (void)thread;
    struct packing *p = context;
    struct strip_place place = find_strip(p->experts, p->first_strip + index);
    const struct tensor *tensor = expert_tensor(p->spec, place.expert, place.matrix);
    uint8_t *to = p->to + (place.offset - find_strip(p->experts, p->first_strip).offset);
    if (p->experts->has_units)
        gpu_pack_unit(tensor, place.strip, to);
    else
        gpu_pack_strip(p->narrowing, tensor, place.strip, to);
}

void gpu_pack_experts(struct gpu *gpu, const struct experts_spec *spec, struct narrowing *narrowing,
                      uint8_t *to) {
    struct experts experts = experts_layout(&gpu->base, spec);
    struct packing p = {.spec = spec, .experts = &experts, .narrowing = narrowing, .to = to};
    pool_run(gpu->base.pool, pack_strip, &p, spec->shape.n_experts * record_strips(&experts));
}

static idem_status send_records(struct gpu *gpu, const struct experts_spec *spec,
                                const struct experts *experts, idem_error *err) {
    struct narrowing narrowing = gpu_narrowing(gpu);
    struct packing p = {.spec = spec, .experts = experts, .narrowing = &narrowing};
    int n_strips = spec->shape.n_experts * record_strips(experts);
    for (int end = 0; end < n_strips && (p.to = gpu_take_transfer_buffer(gpu)); p.first_strip = end) {
        size_t start = find_strip(experts, p.first_strip).offset;
        while (end < n_strips && find_strip(experts, end + 1).offset - start <= TRANSFER_BYTES) end++;
        pool_run(gpu->base.pool, pack_strip, &p, end - p.first_strip);
        gpu_send_transfer_buffer(gpu, experts->records + start, find_strip(experts, end).offset - start);
    }
    return gpu_end_packing(gpu, &narrowing, err);
}

static idem_status load(struct gpu *gpu, const struct experts_spec *spec, struct experts *experts,
                        idem_error *err) {
    TRY(gpu_check_columns(MAX(spec->shape.width, spec->shape.ffn_size), err));
    TRY(card_alloc(&gpu->card, device_bytes(experts), (void **)&experts->records, err));
    const uint8_t *table[MAX_EXPERTS];
    size_t n_experts = (size_t)spec->shape.n_experts;
    for (size_t i = 0; i < n_experts; i++) table[i] = experts->records + i * experts->record_bytes;
    void *device_table = experts->records + n_experts * experts->record_bytes;
    card_upload(&gpu->card, device_table, table, n_experts * sizeof *table);
    experts->table = device_table;
    return send_records(gpu, spec, experts, err);
}

idem_status gpu_experts_open(struct backend *backend, const struct experts_spec *spec, struct experts **out,
                             idem_error *err) {
    *out = NULL;
    struct experts *experts = malloc(sizeof *experts);
    if (!experts) return FAIL_NO_MEMORY(err, "a layer's experts");
    *experts = experts_layout(backend, spec);
    idem_status status = load(gpu_of(backend), spec, experts, err);
    if (status == IDEM_OK)
        *out = experts;
    else
        gpu_experts_close(backend, experts);
    return status;
}

void gpu_experts_close(struct backend *backend, struct experts *experts) {
    if (experts) card_free(&gpu_of(backend)->card, experts->records);
    free(experts);
}
