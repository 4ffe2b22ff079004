/* Opening a card as a back end, and the operations that only pass through to it. */
#include "backend/gpu/gpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/gpu/device/images.h"
#include "backend/gpu/matmul/fp8.h"
#include "backend/gpu/weights/offload.h"

/* The driver rounds each allocation up to 2 MiB, and takes memory of its own as kernels first run. */
static const size_t DRIVER_RESERVE_BYTES = (size_t)384 << 20;
/* A context is made before anything can be measured, so a budget allows for it by the card's size. Most of it
 * is a stack of 1 KiB for each thread that can be resident. */
static const size_t CONTEXT_BYTES = (size_t)192 << 20, CONTEXT_BYTES_A_PROCESSOR = (size_t)3 << 20;

static const char PTX_NOTICE[] =
    "this build has no machine code for the card, so the driver compiles the kernels when they first run, "
    "which can take a minute; it keeps the result for later starts";

static void gpu_close(struct backend *backend) {
    struct gpu *gpu = gpu_of(backend);
    gpu_release_workload(gpu);
    gpu_release_transfer_buffers(gpu);
    gpu_release_fences(gpu);
    gpu_release_marks(gpu);
    card_close(&gpu->card);
    pool_close(backend->pool);
    free(gpu);
}

static size_t gpu_available_bytes(struct backend *backend) {
    struct gpu *gpu = gpu_of(backend);
    size_t free_bytes, total_bytes;
    card_measure(&gpu->card, &free_bytes, &total_bytes);
    free_bytes -= MIN(free_bytes, DRIVER_RESERVE_BYTES);
    return gpu->budget ? MIN(gpu->budget - MIN(gpu->budget, backend->driver_bytes), free_bytes) : free_bytes;
}

static idem_status gpu_alloc(struct backend *backend, size_t n_bytes, void **device, idem_error *err) {
    return card_alloc(&gpu_of(backend)->card, n_bytes, device, err);
}

static void gpu_release(struct backend *backend, void *device) { card_free(&gpu_of(backend)->card, device); }

static void gpu_copy(struct backend *backend, void *to, const void *from, size_t n_bytes) {
    struct card *card = &gpu_of(backend)->card;
    if (n_bytes && card_ready(card))
        card_ok(card, card->driver.copy(to, from, n_bytes, card->stream), "copying within it");
}

static void gpu_fill(struct backend *backend, void *device, uint8_t byte, size_t n_bytes) {
    card_fill(&gpu_of(backend)->card, device, byte, n_bytes);
}

static void gpu_take_saturation(struct backend *backend, int n_rows, uint8_t *flags) {
    struct gpu *gpu = gpu_of(backend);
    card_queue_download(&gpu->card, flags, gpu->saturated, (size_t)n_rows);
    card_fill(&gpu->card, gpu->saturated, 0, (size_t)n_rows);
}

static void gpu_ignore_saturation(struct backend *backend, bool ignores) {
    struct gpu *gpu = gpu_of(backend);
    gpu->saturated = gpu->flags + (ignores ? gpu->capacity.n_rows : 0);
    gpu->pass.batch.saturated = gpu->saturated;
}

static idem_status gpu_sync(struct backend *backend, idem_error *err) {
    struct gpu *gpu = gpu_of(backend);
    gpu_queue_totals(gpu, AT_SYNC);
    gpu_collect_marks(gpu);
    TRY(card_sync(&gpu->card, err));
    gpu_take_totals(gpu, AT_SYNC);
    return IDEM_OK;
}

static const struct backend_ops GPU_OPS = {
    .close = gpu_close,
    .available_bytes = gpu_available_bytes,
    .matrix_bytes = gpu_matrix_bytes,
    .experts_bytes = gpu_experts_bytes,
    .scratch_bytes = gpu_scratch_bytes,
    .gdn_state_bytes = gpu_gdn_state_bytes,
    .kv_page_bytes = gpu_kv_page_bytes,
    .tower_heads_bytes = gpu_tower_heads_bytes,
    .prepare = gpu_prepare,
    .alloc = gpu_alloc,
    .release = gpu_release,
    .matrix_open = gpu_matrix_open,
    .matrix_close = gpu_matrix_close,
    .experts_open = gpu_experts_open,
    .experts_close = gpu_experts_close,
    .offload_bytes = gpu_offload_bytes,
    .offload_open = gpu_offload_open,
    .offload_close = gpu_offload_close,
    .enter_layer = gpu_enter_layer,
    .leave_layer = gpu_leave_layer,
    .count_offload = gpu_count_offload,
    .upload = gpu_upload,
    .download = gpu_download,
    .copy = gpu_copy,
    .fill = gpu_fill,
    .mappable_bytes = gpu_mappable_bytes,
    .map = gpu_map,
    .unmap = gpu_unmap,
    .move_mapped = gpu_move_mapped,
    .sync = gpu_sync,
    .pin = gpu_pin,
    .unpin = gpu_unpin,
    .queue_upload = gpu_queue_upload,
    .queue_download = gpu_queue_download,
    .set_fence = gpu_set_fence,
    .await_fence = gpu_await_fence,
    .begin_pass = gpu_begin_pass,
    .embed = gpu_embed,
    .add_norm = gpu_add_norm,
    .matmul = gpu_matmul,
    .announce = gpu_announce,
    .matmul_pair = gpu_matmul_pair,
    .matmul_top = gpu_matmul_top,
    .gdn = gpu_gdn,
    .attention = gpu_attention,
    .append_kv = gpu_append_kv,
    .index = gpu_index,
    .select_blocks = gpu_select_blocks,
    .moe = gpu_moe,
    .hc_spread = gpu_hc_spread,
    .hc_add_norm = gpu_hc_add_norm,
    .hc_down = gpu_hc_down,
    .hc_mix = gpu_hc_mix,
    .ple = gpu_ple,
    .pair_rows = gpu_pair_rows,
    .unpack_pixels = gpu_unpack_pixels,
    .add_places = gpu_add_places,
    .add_layer_norm = gpu_add_layer_norm,
    .gelu = gpu_gelu,
    .split_heads = gpu_split_heads,
    .tower_attention = gpu_tower_attention,
    .gather_rows = gpu_gather_rows,
    .sample = gpu_sample,
    .take_saturation = gpu_take_saturation,
    .ignore_saturation = gpu_ignore_saturation,
    .mark = gpu_mark,
};

/* Only bf16 has the range for every model's activations. */
static idem_math resolve_math(const struct kernel_set *set, idem_math math, struct weight_kind weights) {
    if (math != IDEM_MATH_AUTO) return math;
    if (set->has_fp8 && weights.prefers_fp8) return IDEM_MATH_FP8;
    if (set->prefers_int8 && type_has_integers(weights.type)) return IDEM_MATH_INT8;
    return set->has_bf16 ? IDEM_MATH_BF16 : IDEM_MATH_F16;
}

static void describe(struct gpu *gpu, const struct backend_options *options) {
    struct backend *b = &gpu->base;
    struct card *card = &gpu->card;
    const struct kernel_set *set = &gpu->set;
    b->ops = &GPU_OPS;
    b->is_gpu = true;
    b->is_emulated = card->driver.is_emulator;
    b->math = resolve_math(set, options->math, options->weights);
    b->activation_type = b->math == IDEM_MATH_F16 || !set->has_bf16 ? TYPE_F16 : TYPE_BF16;
    b->refuses_clamping = backend_saturates(b) && options->math != IDEM_MATH_F16;
    b->has_packed_math = set->has_packed_bf16 && b->activation_type == TYPE_BF16;
    b->default_chunk = 4096;
    b->default_logit_rows = 256;
    b->products_a_byte = set->products_a_byte;
    b->state_period = GDN_CHUNK;
    card->uses_pdl = set->uses_pdl;
    gpu->budget = options->memory_bytes;
    b->driver_bytes = DRIVER_RESERVE_BYTES;
    if (gpu->budget)
        b->driver_bytes += CONTEXT_BYTES + (size_t)card->n_processors * CONTEXT_BYTES_A_PROCESSOR;
    snprintf(b->device, sizeof b->device, "%s (%s)", card->id, card->name);
    snprintf(b->architecture, sizeof b->architecture, "%s", card->architecture);
    driver_describe(&card->driver, b->driver, sizeof b->driver);
    b->has_inexact_sums = set->has_inexact_sums;
    bool compiles = !card->rdna && !b->is_emulated && !cuda_image_is_native(card->major);
    b->notice = compiles ? PTX_NOTICE : set->notice;
    snprintf(b->kernels, sizeof b->kernels, "%s", set->name);
    snprintf(b->kind, sizeof b->kind, "%s-%s-%s",
             b->is_emulated ? "emulated" : VENDOR_NAMES[card->driver.vendor].device, card->architecture,
             set->name);
}

static idem_status start(struct gpu *gpu, struct gpu_id id, const struct backend_options *options,
                         idem_error *err) {
    TRY(card_open(&gpu->card, id.vendor, id.index, err));
    TRY(card_check_usable(&gpu->card, err));
    gpu->set = kernel_set_for(&gpu->card, options->kernels);
    bool has_bf16 = gpu->set.has_bf16;
    if (options->math == IDEM_MATH_F32)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "f32 math runs only on the CPU; on %s use f16%s or int8",
                    gpu->card.id, has_bf16 ? ", bf16" : "");
    if (options->math == IDEM_MATH_BF16 && !has_bf16)
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "%s is %s, which has no bf16 instructions; use f16 or int8 math", gpu->card.id,
                    gpu->card.architecture);
    if (options->math == IDEM_MATH_FP8 && !gpu->set.has_fp8)
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "fp8 math needs the kernels of an H100 or H200, and %s has the portable ones; "
                    "FP8 weights also run in the other modes",
                    gpu->card.id);
    describe(gpu, options);
    TRY(pool_open(options->n_threads, &gpu->base.pool, err));
    TRY(card_start(&gpu->card, gpu->base.activation_type, err));
    gpu->base.shares_host_memory = gpu->card.shares_host_memory;
    return IDEM_OK;
}

idem_status gpu_open(struct gpu_id id, const struct backend_options *options, struct backend **out,
                     idem_error *err) {
    struct gpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu) return FAIL_NO_MEMORY(err, "the GPU back end");
    idem_status status = start(gpu, id, options, err);
    if (status != IDEM_OK) {
        gpu_close(&gpu->base);
        return status;
    }
    *out = &gpu->base;
    return IDEM_OK;
}

struct gpu_id gpu_first_usable(void) {
    struct card card;
    for (enum vendor vendor = 0; vendor < N_VENDORS; vendor++)
        for (int index = 0; card_open(&card, vendor, index, NULL) == IDEM_OK; index++)
            if (card_check_usable(&card, NULL) == IDEM_OK) return (struct gpu_id){vendor, index};
    return (struct gpu_id){.index = -1};
}

static void list_card(struct card *card, idem_device *device) {
    *device = (idem_device){0};
    snprintf(device->id, sizeof device->id, "%s", card->id);
    snprintf(device->name, sizeof device->name, "%s", card->name);
    idem_error problem;
    size_t free_bytes = 0, total_bytes = 0;
    if (card_enter(card, &problem) == IDEM_OK) card_measure(card, &free_bytes, &total_bytes);
    if (card->failure.status != IDEM_OK || card_check_usable(card, &problem) != IDEM_OK)
        snprintf(device->problem, sizeof device->problem, "%.*s", (int)sizeof device->problem - 1,
                 problem.message);
    device->free_bytes = free_bytes;
    device->total_bytes = total_bytes;
    card_close(card);
}

size_t gpu_list(idem_device *devices, size_t capacity) {
    struct card card;
    size_t count = 0;
    for (enum vendor vendor = 0; vendor < N_VENDORS; vendor++)
        for (int index = 0; count < capacity && card_open(&card, vendor, index, NULL) == IDEM_OK; index++)
            list_card(&card, &devices[count++]);
    return count;
}
