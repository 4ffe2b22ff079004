/* Times single operations of a back end for bench/operations.py, which runs their peers in between.
 *
 *   kernel_times DEVICE KERNELS MATH      KERNELS is auto or portable
 *
 * Each line of standard input is answered by one with the median time in microseconds:
 *
 *   matmul TYPE N K ROWS
 *   gdn KEY_HEADS VALUE_HEADS TOKENS         convolution and gate included
 *   attention HEADS KV_HEADS TOKENS          heads of 256; norms, rope and gate included */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "backend/backend.h"

enum {
    POOL_BYTES = 4 << 20,      /* of random blocks, from which all inputs are drawn */
    ROTATED_BYTES = 256 << 20, /* a product cycles through this much of weights, so that none is in L2 */
    MAX_COPIES = 32,
    MAX_BUFFERS = 8,
    SAMPLES = 7
};

struct trial {
    struct backend *backend;
    struct matrix *matrices[MAX_COPIES];
    void *buffers[MAX_BUFFERS];
    int n_matrices, n_buffers, n_rows, turn;
    void *in, *out;
    struct gdn_layer gdn;
    struct attention_layer attention;
};

static idem_error err;

static void need(bool ok, const char *message) {
    if (ok) return;
    fprintf(stderr, "kernel_times: %s\n", message);
    exit(1);
}

static uint8_t *random_pool(enum tensor_type type, float scale) {
    uint8_t *pool = malloc(POOL_BYTES);
    need(pool, "out of memory");
    type_randomize(type, 1, scale, POOL_BYTES / (size_t)type_info(type)->block_bytes, pool);
    return pool;
}

static void *new_buffer(struct trial *t, size_t n_bytes) {
    need(t->backend->ops->alloc(t->backend, n_bytes, &t->buffers[t->n_buffers], &err) == IDEM_OK,
         err.message);
    return t->buffers[t->n_buffers++];
}

static void *random_buffer(struct trial *t, enum tensor_type type, size_t n_bytes) {
    uint8_t *pool = random_pool(type, 1), *device = new_buffer(t, n_bytes);
    for (size_t done = 0; done < n_bytes; done += POOL_BYTES)
        t->backend->ops->upload(t->backend, device + done, pool, MIN(n_bytes - done, POOL_BYTES));
    free(pool);
    return device;
}

static void prepare(struct trial *t, struct workload workload, int in_width, int out_width) {
    struct backend *b = t->backend;
    workload.max_rows = workload.max_context = t->n_rows;
    workload.max_spans = workload.max_logit_rows = 1;
    need(b->ops->prepare(b, &workload, &err) == IDEM_OK, err.message);
    t->in = random_buffer(t, b->activation_type, (size_t)t->n_rows * activation_row_bytes(b, in_width));
    t->out = new_buffer(t, (size_t)t->n_rows * activation_row_bytes(b, out_width));
}

static double time_calls(struct trial *t, void (*call)(struct trial *), int n_calls) {
    struct backend *b = t->backend;
    b->n_stages = 0;
    call(t); /* keeps the device busy while the host gets ahead */
    b->ops->mark(b, "calls");
    for (int i = 0; i < n_calls; i++) call(t);
    b->ops->mark(b, NULL);
    need(b->ops->sync(b, &err) == IDEM_OK, err.message);
    return b->stages[0].seconds / n_calls;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Each sample is about 2 ms of calls in a row. */
static double median_seconds(struct trial *t, void (*call)(struct trial *)) {
    double samples[SAMPLES], first = time_calls(t, call, 2);
    for (int i = 0; i < SAMPLES; i++) samples[i] = time_calls(t, call, 2 + (int)(2e-3 / MAX(first, 1e-5)));
    qsort(samples, SAMPLES, sizeof samples[0], by_value);
    return samples[SAMPLES / 2];
}

static void call_matmul(struct trial *t) {
    t->backend->ops->matmul(t->backend, t->matrices[t->turn++ % t->n_matrices], t->in, t->n_rows, t->out,
                            false);
}

static void call_gdn(struct trial *t) { t->backend->ops->gdn(t->backend, &t->gdn, t->in, t->out); }

static void call_attention(struct trial *t) {
    t->backend->ops->attention(t->backend, &t->attention, t->in, t->out);
}

static double time_matmul(struct trial *t, const char *type_name, int n, int k) {
    uint32_t type = 0;
    while (type < TYPE_ID_LIMIT && !(type_info(type) && strcasecmp(type_info(type)->name, type_name) == 0))
        type++;
    need(type < TYPE_ID_LIMIT && k % type_info(type)->block_values == 0,
         "no such type, or K does not suit it");
    uint8_t *pool = random_pool(type, 0.02f);
    struct matrix_spec spec = {.parts = {{.type = type, .n_rows = n, .n_cols = k, .data = pool}},
                               .n_parts = 1};
    spec.parts[0].n_windows = (uint32_t)(POOL_BYTES / 2 / type_info(type)->block_bytes);
    prepare(t, (struct workload){.matrices = &spec, .n_matrices = 1}, k, n);
    do {
        need(t->backend->ops->matrix_open(t->backend, &spec, &t->matrices[t->n_matrices++], &err) == IDEM_OK,
             err.message);
    } while (t->n_matrices < MAX_COPIES && (size_t)t->n_matrices * tensor_bytes(spec.parts) < ROTATED_BYTES);
    double seconds = median_seconds(t, call_matmul);
    free(pool);
    return seconds;
}

static double time_mixer(struct trial *t, void (*call)(struct trial *)) {
    int32_t *numbers = malloc((size_t)t->n_rows * sizeof *numbers); /* serve as tokens and as pages */
    need(numbers, "out of memory");
    for (int i = 0; i < t->n_rows; i++) numbers[i] = i;
    struct span span = {.n_rows = t->n_rows, .pages = numbers};
    struct batch batch = {t->n_rows, 1, numbers, &span};
    t->backend->ops->begin_pass(t->backend, &batch);
    double seconds = median_seconds(t, call);
    free(numbers);
    return seconds;
}

static double time_gdn(struct trial *t, struct gdn_shape shape) {
    struct backend *b = t->backend;
    prepare(t, (struct workload){.gdn = shape}, gdn_input_width(&shape), gdn_output_width(&shape));
    float *vector =
        random_buffer(t, TYPE_F32, (size_t)GDN_CONV_TAPS * (size_t)gdn_conv_width(&shape) * sizeof(float));
    float *decay = new_buffer(t, (size_t)shape.n_value_heads * sizeof(float));
    b->ops->fill(b, decay, 0xBD, (size_t)shape.n_value_heads * sizeof(float)); /* about -0.09 */
    size_t state_bytes = b->ops->gdn_state_bytes(b, &shape);
    t->gdn =
        (struct gdn_layer){vector, decay, vector, vector, 1e-6f, new_buffer(t, state_bytes), state_bytes};
    return time_mixer(t, call_gdn);
}

static double time_attention(struct trial *t, struct attention_shape shape) {
    struct backend *b = t->backend;
    prepare(t, (struct workload){.attention = shape}, attention_input_width(&shape),
            attention_output_width(&shape));
    size_t n_floats = (size_t)t->n_rows * (size_t)shape.rope_size + (size_t)shape.head_size;
    float *vector = random_buffer(t, TYPE_F32, n_floats * sizeof(float));
    size_t page_bytes = b->ops->kv_page_bytes(b, &shape);
    void *pages = new_buffer(t, (size_t)CEIL_DIV(t->n_rows, PAGE_TOKENS) * page_bytes);
    t->attention = (struct attention_layer){vector, vector, 1e-6f, vector, pages, page_bytes, NULL};
    return time_mixer(t, call_attention);
}

static int next_number(void) {
    const char *word = strtok(NULL, " \n");
    long number = word ? strtol(word, NULL, 10) : 0;
    need(number > 0 && number <= 1 << 18, "a size is missing or out of range");
    return (int)number;
}

static double answer(struct trial *t, char *line) {
    const char *operation = strtok(line, " \n");
    need(operation, "an empty line");
    const char *type = strcmp(operation, "matmul") == 0 ? strtok(NULL, " \n") : NULL;
    int first = next_number(), second = next_number();
    t->n_rows = next_number();
    if (type) return time_matmul(t, type, first, second);
    if (strcmp(operation, "gdn") == 0) return time_gdn(t, (struct gdn_shape){first, second, false, false});
    need(strcmp(operation, "attention") == 0, "no such operation");
    return time_attention(t, (struct attention_shape){first, second, 256, 64, true, 0});
}

int main(int argc, char **argv) {
    need(argc == 4, "usage: kernel_times DEVICE KERNELS MATH");
    idem_engine_options options = {.device = argv[1]};
    if (strcmp(argv[2], "portable") == 0) options.kernels = IDEM_KERNELS_PORTABLE;
    while (options.math <= IDEM_MATH_INT8 && strcmp(math_name(options.math), argv[3]) != 0) options.math++;
    struct backend *backend;
    need(backend_open(&options, TYPE_BF16, &backend, &err) == IDEM_OK, err.message);
    for (char line[256]; fgets(line, sizeof line, stdin);) {
        struct trial t = {.backend = backend};
        printf("%.2f\n", 1e6 * answer(&t, line));
        fflush(stdout);
        for (int i = 0; i < t.n_matrices; i++) backend->ops->matrix_close(backend, t.matrices[i]);
        for (int i = 0; i < t.n_buffers; i++) backend->ops->release(backend, t.buffers[i]);
    }
    backend_close(backend);
    return 0;
}
