/* Quantizing the inputs of fp8 math: in the kernel that writes them if that can, and else in one of its own.
 */
#include "backend/gpu/matmul/fp8.h"

static size_t count_lines(int n_rows, int n_cols) {
    return (size_t)ROUND_UP(n_rows, FP8_MANY_ROWS) * (size_t)(n_cols / FP8_BLOCK);
}

size_t fp8_rows_bytes(int n_rows, int n_cols) {
    return count_lines(n_rows, n_cols) * (FP8_BLOCK + sizeof(float));
}

struct fp8_rows fp8_rows_in(uint8_t *memory, int n_rows, int n_cols) {
    float *scales = (float *)(memory + count_lines(n_rows, n_cols) * FP8_BLOCK);
    return (struct fp8_rows){memory, scales, ROUND_UP(n_rows, FP8_MANY_ROWS)};
}

static void quantize(struct gpu *gpu, const h16 *in, int n_rows, int n_cols, struct fp8_rows out) {
    struct quantize_fp8_args args = {in, out, n_rows, n_cols};
    size_t n_runs = (size_t)n_rows * (size_t)n_cols / WIDTH_MULTIPLE;
    struct launch launch = {KERNEL_hopper_quantize_fp8, (int)CEIL_DIV(n_runs, QUANTIZE_FP8_THREADS),
                            .threads = QUANTIZE_FP8_THREADS};
    card_launch(&gpu->card, launch, &args, sizeof args);
}

size_t fp8_plan_twin(const struct gpu *gpu, const struct workload *workload) {
    int widest = 0;
    for (const struct matrix_spec *spec = workload->matrices;
         spec && spec < workload->matrices + workload->n_matrices; spec++)
        if (backend_fp8_parts(&gpu->base, spec)) widest = MAX(widest, spec->parts[0].n_cols);
    return fp8_rows_bytes(workload->max_rows, widest);
}

/* A block's input is still needed when its SwiGLU is written, and no other announcement that long. */
void gpu_announce(struct backend *backend, const void *rows, const struct matrix *reader) {
    struct gpu *gpu = gpu_of(backend);
    if (gpu->twins[gpu->last_twin].source != rows) gpu->last_twin = !gpu->last_twin;
    struct twin *twin = &gpu->twins[gpu->last_twin];
    *twin = (struct twin){rows, reader && reader->fp8.n_outputs ? reader->n_cols : 0, .memory = twin->memory};
}

void fp8_forget_twins(struct gpu *gpu) {
    for (int i = 0; i < N_TWINS; i++) gpu->twins[i].source = NULL;
    gpu->last_twin = 0;
}

static struct twin *find_twin(struct gpu *gpu, const void *rows, int n_cols) {
    for (struct twin *twin = gpu->twins; twin < gpu->twins + N_TWINS; twin++)
        if (twin->source == rows && twin->n_cols == n_cols) return twin;
    return NULL;
}

struct fp8_rows fp8_twin_to_write(struct gpu *gpu, const void *rows, int n_rows, int n_cols) {
    struct twin *twin = find_twin(gpu, rows, n_cols);
    if (!twin) return (struct fp8_rows){0};
    twin->n_rows = n_rows;
    return fp8_rows_in(twin->memory, n_rows, n_cols);
}

struct fp8_rows fp8_input(struct gpu *gpu, const h16 *in, int n_rows, int n_cols, uint8_t *room) {
    struct twin *twin = find_twin(gpu, in, n_cols);
    if (twin && twin->n_rows >= n_rows) return fp8_rows_in(twin->memory, twin->n_rows, n_cols);
    struct fp8_rows rows =
        twin ? fp8_twin_to_write(gpu, in, n_rows, n_cols) : fp8_rows_in(room, n_rows, n_cols);
    quantize(gpu, in, n_rows, n_cols, rows);
    return rows;
}
