/* What is particular to the CPU back end. `idem check` tests its operations, and compares the kernel sets'
 * products on ordinary weights. */
#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "backend/cpu/cpu.h"
#include "backend/cpu/kernels/sets.h"
#include "base/half.h"
#include "unit.h"

enum { MAX_ROWS = 9, N_OUTPUTS = 19, OUT_STRIDE = 24, MAX_COLS = 1280, MAX_OUT = MAX_ROWS * OUT_STRIDE };

static struct backend *open_cpu(idem_math math) {
    struct backend *backend;
    assert_int_equal(cpu_open(&(struct backend_options){.math = math, .n_threads = 1}, &backend, NULL),
                     IDEM_OK);
    return backend;
}

static void multiply(struct backend *backend, struct tensor tensor, const float *in, int n_rows, float *out) {
    struct matrix_spec spec = {.parts = {tensor}, .n_parts = 1};
    struct workload workload = {.max_rows = n_rows, .matrices = &spec, .n_matrices = 1};
    struct matrix *matrix;
    assert_int_equal(backend->ops->prepare(backend, &workload, NULL), IDEM_OK);
    assert_int_equal(backend->ops->matrix_open(backend, &spec, &matrix, NULL), IDEM_OK);
    memset(out, 0, MAX_OUT * sizeof *out);
    backend->ops->matmul(backend, matrix, in, n_rows, out, false);
    backend->ops->matrix_close(backend, matrix);
}

/* Every set, with one row and with many, must give the finite results of plain C. */
static void expect_agreement(struct backend *backend, struct tensor tensor, const float *in) {
    float want[MAX_OUT], got[MAX_OUT];
    cpu_use_kernel_set(backend, 0);
    multiply(backend, tensor, in, MAX_ROWS, want);
    for (int i = 0; i < MAX_OUT; i++) assert_true(isfinite(want[i]));
    for (int set = 1; set < cpu_count_kernel_sets(); set++) {
        cpu_use_kernel_set(backend, set);
        for (int n_rows = 1; n_rows <= MAX_ROWS; n_rows += MAX_ROWS - 1) {
            multiply(backend, tensor, in, n_rows, got);
            for (int i = 0; i < n_rows * row_stride(tensor.n_rows); i++)
                if (f32_to_bits(got[i]) != f32_to_bits(want[i]))
                    fail_msg("%s, %s, %s, %d x %d: value %d is %a, not %a", backend->kernels,
                             math_name(backend->math), type_info(tensor.type)->name, n_rows, tensor.n_cols, i,
                             got[i], want[i]);
        }
    }
}

static void fill_normal(uint64_t key, float *values, size_t n) {
    for (size_t i = 0; i < n; i++) values[i] = random_normal(key, i);
}

/* The tensor ends at an unmapped page, or an odd number of bytes before it. Those bytes, and the ones before
 * the tensor, are NaN in every float type. */
static void multiply_at_the_edge(struct backend *backend, uint8_t *start, uint8_t *end, const float *in) {
    static const int WIDTHS[] = {8, 32, 160, 256, 320, 640, 1056, MAX_COLS}, GAPS[] = {0, 301};
    for (enum tensor_type type = 0; type < TYPE_ID_LIMIT; type++) {
        for (size_t i = 0; type_info(type) && i < COUNT_OF(WIDTHS) * COUNT_OF(GAPS); i++) {
            struct tensor tensor = {.type = type, .n_rows = 3, .n_cols = WIDTHS[i / COUNT_OF(GAPS)]};
            if (tensor.n_cols % type_info(type)->block_values) continue;
            uint8_t *data = end - GAPS[i % COUNT_OF(GAPS)] - tensor_bytes(&tensor);
            memset(start, 0xFF, (size_t)(end - start));
            type_randomize(type, i, 0.1f, tensor_bytes(&tensor) / type_info(type)->block_bytes, data);
            tensor.data = data;
            expect_agreement(backend, tensor, in);
        }
    }
}

static void nothing_past_a_tensor_is_read(void **state) {
    (void)state;
    static float in[MAX_ROWS * MAX_COLS];
    fill_normal(1, in, COUNT_OF(in));
    size_t page = (size_t)sysconf(_SC_PAGESIZE), size = ROUND_UP(4 * sizeof(float) * MAX_COLS, page);
    uint8_t *memory = mmap(NULL, size + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(memory != MAP_FAILED && mprotect(memory + size, page, PROT_NONE) == 0);
    for (idem_math math = IDEM_MATH_F32; math <= IDEM_MATH_INT8; math++) {
        struct backend *backend = open_cpu(math);
        multiply_at_the_edge(backend, memory, memory + size, in);
        backend_close(backend);
    }
    munmap(memory, size + page);
}

/* Blocks of one repeated byte hold a type's least and greatest integers in every column. Against inputs of
 * one magnitude they fill the 16-bit sums to their limit. */
static void the_greatest_integer_sums_do_not_wrap(void **state) {
    (void)state;
    static const uint8_t BYTES[] = {0x00, 0xFF, 0x80, 0x7F, 0x77};
    enum { N_COLS = 256 };
    static float in[MAX_ROWS * N_COLS];
    static uint8_t blocks[COUNT_OF(BYTES) * 2 * N_COLS];
    struct backend *backend = open_cpu(IDEM_MATH_INT8);
    for (enum tensor_type type = 0; type < TYPE_ID_LIMIT; type++) {
        const struct type_info *info = type_info(type);
        if (!info || type_is_float(type) || info->d_at < 0) continue;
        assert_true(!info->has_offsets || info->min_q == 0);
        assert_true(format_of(type).chunk_bytes <= MAX_CHUNK_BYTES);
        struct tensor tensor = {.type = type, .n_rows = COUNT_OF(BYTES), .n_cols = N_COLS, .data = blocks};
        for (size_t at = 0; at < tensor_bytes(&tensor); at += (size_t)info->block_bytes) {
            uint16_t one = f16_from_f32(1);
            memset(blocks + at, BYTES[at / tensor_row_bytes(&tensor)], (size_t)info->block_bytes);
            memcpy(blocks + at + info->d_at, &one, sizeof one);
            if (info->has_offsets) memcpy(blocks + at + info->m_at, &one, sizeof one);
            if (type == TYPE_Q6_K)
                memset(blocks + at + 192, 1, 16); /* else the least integers have no scale */
        }
        for (int sign = -1; sign <= 1; sign += 2) {
            for (size_t i = 0; i < COUNT_OF(in); i++) in[i] = (float)sign;
            expect_agreement(backend, tensor, in);
        }
    }
    backend_close(backend);
}

static void expect_one_bad_row(struct backend *backend, struct tensor tensor, float bad) {
    static float in[MAX_ROWS * MAX_COLS];
    float want[MAX_OUT], got[MAX_OUT];
    for (int n_rows = 2; n_rows <= MAX_ROWS; n_rows += MAX_ROWS - 2) {
        fill_normal(2, in, COUNT_OF(in));
        multiply(backend, tensor, in, n_rows, want);
        in[tensor.n_cols - 3] = bad;
        multiply(backend, tensor, in, n_rows, got);
        for (int i = 0; i < N_OUTPUTS; i++) assert_false(isfinite(got[i]));
        assert_memory_equal(got + OUT_STRIDE, want + OUT_STRIDE, (MAX_OUT - OUT_STRIDE) * sizeof *got);
    }
}

static void an_input_that_is_not_finite_spoils_its_own_row_alone(void **state) {
    (void)state;
    static uint8_t blocks[N_OUTPUTS * MAX_COLS];
    struct tensor tensor = {.type = TYPE_Q4_0, .n_rows = N_OUTPUTS, .n_cols = 320, .data = blocks};
    type_randomize(TYPE_Q4_0, 3, 0.1f, N_OUTPUTS * 320 / 32, blocks);
    for (idem_math math = IDEM_MATH_F32; math <= IDEM_MATH_INT8; math++) {
        struct backend *backend = open_cpu(math);
        for (int set = 0; set < cpu_count_kernel_sets(); set++) {
            cpu_use_kernel_set(backend, set);
            expect_one_bad_row(backend, tensor, NAN);
            expect_one_bad_row(backend, tensor, f32_from_bits(UINT32_MAX));
            if (math != IDEM_MATH_F16) expect_one_bad_row(backend, tensor, -INFINITY);
        }
        backend_close(backend);
    }
}

static void f16_inputs_saturate_and_their_rows_are_flagged_once(void **state) {
    (void)state;
    static const float WEIGHTS[8] = {1}, IN[4][8] = {{F16_MAX}, {-1e9f}, {NAN}, {INFINITY}};
    struct tensor tensor = {.type = TYPE_F32, .n_rows = 1, .n_cols = 8, .data = (const uint8_t *)WEIGHTS};
    struct backend *backend = open_cpu(IDEM_MATH_F16);
    float out[MAX_OUT], x[2][8] = {{1}, {0, 1}}, norm[8] = {1, 1e5f};
    uint8_t flags[4];
    multiply(backend, tensor, (const float *)IN, 4, out);
    assert_true(out[0] == F16_MAX && out[8] == -F16_MAX && isnan(out[16]) && out[24] == F16_MAX);
    backend->ops->take_saturation(backend, 4, flags);
    assert_memory_equal(flags, ((uint8_t[]){0, 1, 0, 1}), 4);
    backend->ops->add_norm(backend, (float *)x, NULL, norm, 1e-6f, 2, 8, out);
    backend->ops->take_saturation(backend, 4, flags);
    assert_memory_equal(flags, ((uint8_t[]){0, 1, 0, 0}), 4);
    backend_close(backend);
}

/* Values of every exponent, with many ties. */
static void rounding_is_that_of_half_h(void **state) {
    (void)state;
    enum { N = 1 << 16 };
    static float values[N], got[N];
    for (uint32_t i = 0; i < N; i++)
        values[i] = f32_from_bits(i << 16 | (uint32_t)(random_bits(4, i) & (i % 3 ? 0xF000 : 0xFFFF)));
    for (int set = 0; kernel_set(set); set++) {
        const struct float_kernels *floats = kernel_set(set)->floats;
        floats->round(TYPE_F16, values, N, got);
        for (int i = 0; i < N; i++)
            assert_true(isnan(values[i]) ? isnan(got[i])
                                         : got[i] == f16_to_f32(f16_from_f32_saturated(values[i])));
        floats->round(TYPE_BF16, values, N, got);
        for (int i = 0; i < N; i++)
            assert_true(isnan(values[i]) ? isnan(got[i]) : got[i] == bf16_to_f32(bf16_from_f32(values[i])));
    }
}

/* The exponential is within 1.5 units in the last place, and the sum, the quotient and the product add half
 * a unit each. Below -88.4 the result is 0, not 1e-37. */
static void silu_is_accurate_over_the_whole_range(void **state) {
    (void)state;
    enum { N = 1 << 16 };
    static float x[N], ones[N], want[N], got[N];
    for (int i = 0; i < N; i++) {
        x[i] = i % 8 ? 40 * random_normal(5, (uint64_t)i)
                     : ldexpf(random_normal(5, (uint64_t)i), i / 8 % 240 - 120);
        ones[i] = 1;
    }
    kernel_set(0)->floats->swiglu(x, ones, N, want);
    for (int i = 0; i < N; i++) {
        double exact = x[i] / (1 + exp(-(double)x[i]));
        if (!(fabs(want[i] - exact) <= 3 * 0x1p-23 * fabs(exact) + 1e-36))
            fail_msg("silu(%a) is %a, not %a", x[i], want[i], exact);
    }
    for (int set = 1; kernel_set(set); set++) {
        kernel_set(set)->floats->swiglu(x, ones, N, got);
        assert_memory_equal(got, want, sizeof got);
    }
}

static void available_memory_follows_the_address_space_limit(void **state) {
    (void)state;
    const size_t limit = (size_t)256 << 20;
    struct backend *backend = open_cpu(IDEM_MATH_F32);
    struct rlimit before;
    assert_int_equal(getrlimit(RLIMIT_AS, &before), 0);
    size_t unlimited = backend->ops->available_bytes(backend);
    assert_int_equal(setrlimit(RLIMIT_AS, &(struct rlimit){limit, before.rlim_max}), 0);
    /* A sanitizer has reserved far more than the limit, and would die at its next allocation. */
    void *probe = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    size_t limited = probe == MAP_FAILED ? 0 : backend->ops->available_bytes(backend);
    assert_int_equal(setrlimit(RLIMIT_AS, &before), 0);
    backend_close(backend);
    if (probe == MAP_FAILED) skip();
    munmap(probe, 1);
    assert_true(limited > 0 && limited < limit && limit < unlimited);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nothing_past_a_tensor_is_read),
        cmocka_unit_test(the_greatest_integer_sums_do_not_wrap),
        cmocka_unit_test(an_input_that_is_not_finite_spoils_its_own_row_alone),
        cmocka_unit_test(f16_inputs_saturate_and_their_rows_are_flagged_once),
        cmocka_unit_test(rounding_is_that_of_half_h),
        cmocka_unit_test(silu_is_accurate_over_the_whole_range),
        cmocka_unit_test(available_memory_follows_the_address_space_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
