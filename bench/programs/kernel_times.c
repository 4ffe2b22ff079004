/* Times single operations of a back end for the scripts of bench/, which run their peers in between.
 *
 *   kernel_times DEVICE KERNELS MATH      KERNELS is auto or portable
 *
 * Each line of standard input is answered by one with the median time in microseconds:
 *
 *   matmul TYPE N K ROWS
 *   gdn KEY_HEADS VALUE_HEADS TOKENS         convolution and gate included
 *   attention HEADS KV_HEADS TOKENS          heads of 256; norms, rope and gate included
 *   select CONTEXT KEPT_BLOCKS QUERIES       the context's last tokens: scores and top-k
 *   moe GATE_UP_TYPE DOWN_TYPE EXPERTS CHOSEN WIDTH FFN_SIZE TOKENS      routing and the sum included
 *   sample VOCAB ROWS TEMPERATURE TOP_K TOP_P N_TOP      of logits with a deviation of 2; 0 is allowed */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "backend/backend.h"
#include "base/random.h"
#include "need.h"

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
    struct index_layer index;
    struct experts *experts;
    float *routes;
    struct sample_batch sample;
    bool has_top;
    int position; /* of the first row */
};

static idem_error err;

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

/* For values that are ranked, where a repeating pool would make ties. */
static void *distinct_buffer(struct trial *t, enum tensor_type type, size_t n_values) {
    size_t n_bytes = type_bytes(type, n_values);
    uint8_t *host = malloc(n_bytes), *device = new_buffer(t, n_bytes);
    need(host, "out of memory");
    type_randomize(type, 2, 1, n_values, host);
    t->backend->ops->upload(t->backend, device, host, n_bytes);
    free(host);
    return device;
}

static void prepare(struct trial *t, struct workload workload, int in_width, int out_width) {
    struct backend *b = t->backend;
    workload.max_rows = t->n_rows;
    workload.max_context = t->position + t->n_rows;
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

static void call_select(struct trial *t) {
    t->backend->ops->select_blocks(t->backend, &t->index, t->in, t->out, NULL, 0);
}

static void call_moe(struct trial *t) {
    t->backend->ops->moe(t->backend, t->experts, t->routes, t->in, t->n_rows, t->out, NULL);
}

/* Free its data. */
static struct tensor random_weights(enum tensor_type type, int n, int k) {
    need(k % type_info(type)->block_values == 0, "K does not suit the type");
    return (struct tensor){type, n, k, random_pool(type, 0.02f),
                           .n_windows = (uint32_t)(POOL_BYTES / 2 / type_info(type)->block_bytes)};
}

static double time_matmul(struct trial *t, enum tensor_type type, int n, int k) {
    struct matrix_spec spec = {.parts = {random_weights(type, n, k)}, .n_parts = 1};
    spec.n_fp8_parts = tensor_suits_fp8(spec.parts);
    prepare(t, (struct workload){.matrices = &spec, .n_matrices = 1}, k, n);
    do {
        need(t->backend->ops->matrix_open(t->backend, &spec, &t->matrices[t->n_matrices++], &err) == IDEM_OK,
             err.message);
    } while (t->n_matrices < MAX_COPIES && (size_t)t->n_matrices * tensor_bytes(spec.parts) < ROTATED_BYTES);
    double seconds = median_seconds(t, call_matmul);
    free((void *)spec.parts[0].data);
    return seconds;
}

static double time_mixer(struct trial *t, void (*call)(struct trial *)) {
    int context = t->position + t->n_rows;
    int32_t *numbers = malloc((size_t)context * sizeof *numbers); /* serve as tokens and as pages */
    need(numbers, "out of memory");
    for (int i = 0; i < context; i++) numbers[i] = i;
    struct span span = {.n_rows = t->n_rows, .position = t->position, .pages = numbers};
    struct batch batch = {t->n_rows, 1, numbers, .spans = &span};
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
    t->attention = (struct attention_layer){vector, vector, 1e-6f, vector, pages, .page_bytes = page_bytes};
    return time_mixer(t, call_attention);
}

static double time_select(struct trial *t, int context, int n_kept) {
    struct backend *b = t->backend;
    need(t->n_rows <= context && n_kept <= QSA_MAX_KEPT, "too many queries or kept blocks");
    t->position = context - t->n_rows;
    /* A list of int32 takes at most the room of twice as many activations. */
    const struct index_shape index = {QSA_HEADS, QSA_HEAD_SIZE, QSA_BLOCK};
    prepare(t, (struct workload){.attention = {24, 2, 256, 64, true, n_kept}, .index = index},
            index_input_width(&index), 2 * n_kept);
    size_t page_values = PAGE_TOKENS / QSA_BLOCK * QSA_HEAD_SIZE;
    t->index.page_bytes = type_bytes(b->activation_type, page_values);
    t->index.keys =
        distinct_buffer(t, b->activation_type, (size_t)CEIL_DIV(context, PAGE_TOKENS) * page_values);
    return time_mixer(t, call_select);
}

static double time_moe(struct trial *t, enum tensor_type in_type, enum tensor_type down_type,
                       struct moe_shape shape) {
    struct backend *b = t->backend;
    need(shape.n_experts <= MAX_EXPERTS && shape.n_chosen <= MIN(shape.n_experts, MAX_CHOSEN_EXPERTS) &&
             shape.width % EXPERT_WIDTH_MULTIPLE == 0 && shape.ffn_size % EXPERT_WIDTH_MULTIPLE == 0,
         "no such shape of experts");
    struct tensor in = random_weights(in_type, shape.ffn_size, shape.width);
    struct tensor down = random_weights(down_type, shape.width, shape.ffn_size);
    struct tensor *gates = malloc(3 * sizeof *gates * MAX_EXPERTS);
    need(gates, "out of memory");
    struct tensor *ups = gates + MAX_EXPERTS, *downs = ups + MAX_EXPERTS;
    for (int e = 0; e < shape.n_experts; e++) {
        gates[e] = ups[e] = in;
        downs[e] = down;
        gates[e].seed = downs[e].seed = (uint64_t)e;
        ups[e].seed = (uint64_t)e + MAX_EXPERTS;
    }
    prepare(t, (struct workload){.moe = shape}, shape.width, shape.width);
    b->ops->fill(b, t->out, 0, (size_t)t->n_rows * activation_row_bytes(b, shape.width));
    t->routes = distinct_buffer(t, TYPE_F32, (size_t)t->n_rows * (size_t)row_stride(shape.n_experts + 1));
    struct experts_spec spec = {shape, gates, ups, downs, tensor_suits_fp8(&in)};
    need(b->ops->experts_open(b, &spec, &t->experts, &err) == IDEM_OK, err.message);
    double seconds = median_seconds(t, call_moe);
    b->ops->experts_close(b, t->experts);
    free(gates);
    free((void *)in.data);
    free((void *)down.data);
    return seconds;
}

/* How often a top_p draw tries again depends on its key, so calls take turns among this many lists. */
enum { N_KEY_SETS = 64 };

static void call_sample(struct trial *t) {
    struct sample_batch batch = t->sample;
    batch.lists += t->turn++ % N_KEY_SETS * batch.n_rows;
    t->backend->ops->sample(t->backend, &batch, t->has_top);
}

static float next_setting(void) {
    const char *word = strtok(NULL, " \n");
    float setting = word ? strtof(word, NULL) : -1;
    need(setting >= 0 && setting <= 1 << 18, "a setting is missing or out of range");
    return setting;
}

static double time_sample(struct trial *t, int n_vocab, int n_rows) {
    struct backend *b = t->backend;
    struct sample_row row = {.draws = true, .temperature = next_setting() / 2, .min_gap = -INFINITY};
    row.top_k = (int)next_setting();
    row.top_p = next_setting();
    row.n_top = (int)next_setting();
    need(row.top_p <= 1 && row.n_top <= MIN(n_vocab, IDEM_MAX_TOP), "a setting is out of range");
    if (row.top_p == 0 || row.temperature == 0) row.top_p = 1;
    if (row.temperature == 0) row.top_k = 0;
    struct workload workload = {
        .max_rows = 1, .max_spans = 1, .max_context = 1, .max_logit_rows = n_rows, .n_vocab = n_vocab};
    need(b->ops->prepare(b, &workload, &err) == IDEM_OK, err.message);
    size_t n_lists = (size_t)n_rows * N_KEY_SETS;
    struct sample_row *lists = malloc(n_lists * sizeof *lists);
    need(lists, "out of memory");
    for (size_t i = 0; i < n_lists; i++) {
        lists[i] = row;
        lists[i].key[0] = (uint32_t)random_bits(0, i);
        lists[i].key[1] = (uint32_t)random_bits(1, i);
    }
    /* The logits have a deviation of 1, for which the temperature was halved. */
    t->sample = (struct sample_batch){
        .logits = distinct_buffer(t, TYPE_F32, (size_t)n_rows * (size_t)row_stride(n_vocab)),
        .lists = new_buffer(t, n_lists * sizeof *lists),
        .summaries = new_buffer(t, (size_t)n_rows * sizeof(struct logit_summary)),
        .drawn = new_buffer(t, (size_t)n_rows * sizeof(int32_t)),
        .n_rows = n_rows,
        .stride = row_stride(n_vocab),
        .n_vocab = n_vocab,
        .n_ids = n_vocab};
    t->has_top = row.n_top > 0;
    b->ops->upload(b, t->sample.lists, lists, n_lists * sizeof *lists);
    free(lists);
    return median_seconds(t, call_sample);
}

static enum tensor_type next_type(void) {
    const char *word = strtok(NULL, " \n");
    uint32_t type = word ? 0 : TYPE_ID_LIMIT;
    while (type < TYPE_ID_LIMIT && !(type_info(type) && strcasecmp(type_info(type)->name, word) == 0)) type++;
    need(type < TYPE_ID_LIMIT, "no such type");
    return type;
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
    bool is_matmul = strcmp(operation, "matmul") == 0, is_moe = strcmp(operation, "moe") == 0;
    enum tensor_type type = is_matmul || is_moe ? next_type() : TYPE_F32,
                     down_type = is_moe ? next_type() : TYPE_F32;
    int first = next_number(), second = next_number();
    if (strcmp(operation, "sample") == 0) return time_sample(t, first, second);
    int width = is_moe ? next_number() : 0, ffn_size = is_moe ? next_number() : 0;
    t->n_rows = next_number();
    if (is_matmul) return time_matmul(t, type, first, second);
    if (is_moe)
        return time_moe(t, type, down_type, (struct moe_shape){first, second, width, ffn_size, false});
    if (strcmp(operation, "select") == 0) return time_select(t, first, second);
    if (strcmp(operation, "gdn") == 0) return time_gdn(t, (struct gdn_shape){first, second, false, false});
    need(strcmp(operation, "attention") == 0, "no such operation");
    return time_attention(t, (struct attention_shape){first, second, 256, 64, true, 0});
}

int main(int argc, char **argv) {
    need(argc == 4, "usage: kernel_times DEVICE KERNELS MATH");
    idem_engine_options options = {.device = argv[1]};
    if (strcmp(argv[2], "portable") == 0) options.kernels = IDEM_KERNELS_PORTABLE;
    while (options.math <= IDEM_MATH_FP8 && strcmp(math_name(options.math), argv[3]) != 0) options.math++;
    struct backend *backend;
    need(backend_open(&options, (struct weight_kind){.type = TYPE_BF16}, &backend, &err) == IDEM_OK,
         err.message);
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
