/* Opening the CPU back end, and the entries of its table that do no arithmetic. Operations finish before they
 * return, and none can fail. */
#include "backend/cpu/cpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/context.h"
#include "base/clock.h"
#include "base/host_memory.h"

static void close_cpu(struct backend *backend) {
    pool_close(backend->pool);
    free(cpu_of(backend)->scratch);
    free(backend);
}

static struct scratch_size plan_scratch(const struct backend *backend, const struct workload *workload) {
    const struct scratch_size sizes[] = {cpu_matmul_scratch(backend, workload),
                                         cpu_attention_scratch(backend, workload),
                                         cpu_moe_scratch(backend, workload),
                                         cpu_hc_scratch(backend, workload),
                                         cpu_ple_scratch(workload),
                                         cpu_pair_scratch(workload),
                                         cpu_tower_scratch(workload),
                                         cpu_select_scratch(workload),
                                         cpu_sample_scratch(workload)};
    struct scratch_size most = {0};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        most.shared = MAX(most.shared, ROUND_UP(sizes[i].shared, ALLOC_ALIGNMENT));
        most.per_thread = MAX(most.per_thread, ROUND_UP(sizes[i].per_thread, ALLOC_ALIGNMENT));
    }
    return most;
}

static size_t scratch_bytes(const struct backend *backend, const struct workload *workload) {
    struct scratch_size size = plan_scratch(backend, workload);
    return size.shared + (size_t)pool_size(backend->pool) * size.per_thread;
}

static idem_status prepare(struct backend *backend, const struct workload *workload, idem_error *err) {
    struct cpu *cpu = cpu_of(backend);
    void *scratch;
    TRY(cpu_alloc(backend, scratch_bytes(backend, workload), &scratch, err));
    free(cpu->scratch);
    cpu->scratch = scratch;
    cpu->scratch_size = plan_scratch(backend, workload);
    cpu->gdn = workload->gdn;
    cpu->attention = workload->attention;
    cpu->index = workload->index;
    cpu->hc = workload->hc;
    return IDEM_OK;
}

static void release(struct backend *backend, void *device) {
    (void)backend;
    free(device);
}

static void copy(struct backend *backend, void *to, const void *from, size_t n_bytes) {
    (void)backend;
    if (n_bytes) memcpy(to, from, n_bytes);
}

static void fill(struct backend *backend, void *device, uint8_t byte, size_t n_bytes) {
    (void)backend;
    if (n_bytes) memset(device, byte, n_bytes);
}

static idem_status synchronize(struct backend *backend, idem_error *err) {
    (void)backend, (void)err;
    return IDEM_OK;
}

static void set_fence(struct backend *backend, int fence) { (void)backend, (void)fence; }

static idem_status await_fence(struct backend *backend, int fence, idem_error *err) {
    (void)fence;
    return synchronize(backend, err);
}

static void begin_pass(struct backend *backend, const struct batch *batch) { cpu_of(backend)->batch = batch; }

static void mark(struct backend *backend, const char *stage) {
    struct cpu *cpu = cpu_of(backend);
    double now = clock_seconds();
    if (cpu->stage) backend_charge(backend, cpu->stage, now - cpu->stage_start);
    cpu->stage = stage;
    cpu->stage_start = now;
}

static size_t cpu_available_bytes(struct backend *backend) {
    (void)backend;
    return host_available_bytes();
}

/* A large block is mapped afresh and never touched here, so KV pages cost memory only once they are used. */
idem_status cpu_alloc(struct backend *backend, size_t n_bytes, void **device, idem_error *err) {
    (void)backend;
    if (posix_memalign(device, ALLOC_ALIGNMENT, MAX(n_bytes, 1)) == 0) return IDEM_OK;
    *device = NULL;
    return FAIL(err, IDEM_ERR_MEMORY, "out of host memory: cannot take %.1f MiB more",
                (double)n_bytes / (1 << 20));
}

static void multiply_pair(struct backend *backend, const struct product_call calls[2], int n_rows) {
    for (int i = 0; i < 2; i++) backend_multiply(backend, &calls[i], n_rows);
}

static const struct backend_ops OPS = {
    .close = close_cpu,
    .available_bytes = cpu_available_bytes,
    .matrix_bytes = cpu_matrix_bytes,
    .experts_bytes = cpu_experts_bytes,
    .scratch_bytes = scratch_bytes,
    .gdn_state_bytes = cpu_gdn_state_bytes,
    .kv_page_bytes = cpu_kv_page_bytes,
    .tower_heads_bytes = cpu_tower_heads_bytes,
    .prepare = prepare,
    .alloc = cpu_alloc,
    .release = release,
    .matrix_open = cpu_matrix_open,
    .matrix_close = cpu_matrix_close,
    .experts_open = cpu_experts_open,
    .experts_close = cpu_experts_close,
    .upload = copy,
    .download = copy,
    .copy = copy,
    .fill = fill,
    .sync = synchronize,
    .pin = cpu_alloc,
    .unpin = release,
    .queue_upload = copy,
    .queue_download = copy,
    .set_fence = set_fence,
    .await_fence = await_fence,
    .begin_pass = begin_pass,
    .embed = cpu_embed,
    .add_norm = cpu_add_norm,
    .matmul = cpu_matmul,
    .matmul_pair = multiply_pair,
    .matmul_top = cpu_matmul_top,
    .gdn = cpu_gdn,
    .attention = cpu_attention,
    .append_kv = cpu_append_kv,
    .index = cpu_index,
    .select_blocks = cpu_select_blocks,
    .moe = cpu_moe,
    .hc_spread = cpu_hc_spread,
    .hc_add_norm = cpu_hc_add_norm,
    .hc_down = cpu_hc_down,
    .hc_mix = cpu_hc_mix,
    .ple = cpu_ple,
    .pair_rows = cpu_pair_rows,
    .unpack_pixels = cpu_unpack_pixels,
    .add_places = cpu_add_places,
    .add_layer_norm = cpu_add_layer_norm,
    .gelu = cpu_gelu,
    .split_heads = cpu_split_heads,
    .tower_attention = cpu_tower_attention,
    .gather_rows = cpu_gather_rows,
    .sample = cpu_sample,
    .take_saturation = cpu_take_saturation,
    .ignore_saturation = cpu_ignore_saturation,
    .mark = mark,
};

/* As Linux names the processor, or "processor". */
static void read_processor_name(char *name, size_t capacity) {
    snprintf(name, capacity, "processor");
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (!file) return;
    char line[256];
    while (fgets(line, sizeof line, file)) {
        const char *colon = strstr(line, ": ");
        if (!colon || strncmp(line, "model name", strlen("model name")) != 0) continue;
        snprintf(name, capacity, "%.*s", (int)strcspn(colon + 2, "\n"), colon + 2);
        break;
    }
    fclose(file);
}

int cpu_count_kernel_sets(void) {
    int n_sets = 1;
    while (kernel_set(n_sets)) n_sets++;
    return n_sets;
}

const char *cpu_kernel_set_name(int index) { return kernel_set(index)->name; }

void cpu_use_kernel_set(struct backend *backend, int index) {
    cpu_of(backend)->kernels = kernel_set(index);
    snprintf(backend->kernels, sizeof backend->kernels, "%s", cpu_kernel_set_name(index));
}

idem_status cpu_open(const struct backend_options *options, struct backend **out, idem_error *err) {
    *out = NULL;
    idem_math automatic = type_has_integers(options->weights.type) ? IDEM_MATH_INT8 : IDEM_MATH_F32;
    struct cpu *cpu = calloc(1, sizeof *cpu);
    if (!cpu) return FAIL_NO_MEMORY(err, "the CPU back end");
    struct backend *backend = &cpu->base;
    *backend = (struct backend){
        .ops = &OPS,
        .kind = "cpu",
        .math = options->math == IDEM_MATH_AUTO ? automatic : options->math,
        .activation_type = TYPE_F32,
        .default_chunk = 256,
        .default_logit_rows = 96,
    };
    backend->products_a_byte = backend->math == IDEM_MATH_INT8 ? 6 : 3; /* two threads of a Zen 3 */
    char name[96];
    read_processor_name(name, sizeof name);
    snprintf(backend->device, sizeof backend->device, "cpu (%s)", name);
    cpu_use_kernel_set(backend, options->kernels == IDEM_KERNELS_PORTABLE ? 0 : cpu_count_kernel_sets() - 1);
    idem_status status = pool_open(options->n_threads, &backend->pool, err);
    if (status == IDEM_OK)
        *out = backend;
    else
        close_cpu(backend);
    return status;
}

void cpu_describe(idem_device *device) {
    *device =
        (idem_device){.id = "cpu", .total_bytes = host_total_bytes(), .free_bytes = host_available_bytes()};
    read_processor_name(device->name, sizeof device->name);
}
