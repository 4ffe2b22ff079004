#include "backend/gpu/kernel_set.h"

#include "args/gemv.h"
#include "args/qsa.h"
#include "args/tower.h"
#include "backend/gpu/weights/experts.h"

#define PORTABLE_TOWER                                                                                       \
    {                                                                                                        \
        KERNEL_tower_attention, .threads = TOWER_THREADS,                                                    \
                                .shared_bytes = TOWER_STAGES * TOWER_STAGE_VALUES * sizeof(h16)              \
    }

/* ---- NVIDIA, from sm_80 ---- */

static const struct gemm_tile NVIDIA_TILES[] = {
    {KERNEL_gemm_narrow, GEMM_NARROW},
    {KERNEL_gemm_medium, GEMM_MEDIUM},
    {KERNEL_gemm_wide, GEMM_WIDE},
};

static struct launch nvidia_attention(int head_size, bool reads_int8) {
    static const enum kernel KERNELS[2][3] = {
        {KERNEL_attention_64, KERNEL_attention_128, KERNEL_attention_256},
        {KERNEL_attention_int8_64, KERNEL_attention_int8_128, KERNEL_attention_int8_256},
    };
    int n_values = ATTENTION_STAGES * 2 * ATTENTION_KEYS * (head_size + SHARED_PAD);
    return (struct launch){KERNELS[reads_int8][head_size / 128], .threads = ATTENTION_THREADS,
                           .shared_bytes = n_values * (int)sizeof(h16)};
}

/* clang-format off */
#define NVIDIA_COMMON                                 \
    .has_bf16 = true,                                 \
    .has_packed_bf16 = true,                          \
    .gemv_min_rows = 8,                               \
    .gemv_stages = GEMV_STAGES,                       \
    .gemv_deep_stages = GEMV_DEEP_STAGES,             \
    .shares_factors = true,                           \
    .int8_stages = {2, 3},                            \
    .int8_tiles = INT8_MAX_TILES,                     \
    .grouped_stages = {2, 3},                         \
    .grouped_rows = GROUPED_MAX_ROWS,                 \
    .segment_keys = 1024,                             \
    .sparse_segment_keys = 512,                       \
    .sparse_shared_bytes = sizeof(struct sparse_shared)
/* clang-format on */

static const struct kernel_set NVIDIA = {
    NVIDIA_COMMON,
    .name = "portable",
    .products_a_byte = 48,
    .gemm = gpu_portable_gemm,
    .gemm_tiles = NVIDIA_TILES,
    .expert_rows = gpu_grouped_rows,
    .expert_row_step = GROUPED_ROW_STEP,
    .multiply_experts = gpu_portable_grouped,
    .gdn_scan = {KERNEL_gdn_scan, .threads = GDN_THREADS, .shared_bytes = sizeof(struct gdn_scan_shared)},
    .attention = nvidia_attention,
    .tower_attention = PORTABLE_TOWER,
};

/* ---- Hopper ---- */

static struct launch hopper_attention(int head_size, bool reads_int8) {
    if (head_size != 256) return nvidia_attention(head_size, reads_int8);
    return (struct launch){reads_int8 ? NO_KERNEL : KERNEL_hopper_attention,
                           .threads = HOPPER_ATTENTION_THREADS, .shared_bytes = HOPPER_ATTENTION_SHARED_BYTES,
                           .cluster_size = 1};
}

static const struct kernel_set HOPPER = {
    NVIDIA_COMMON,
    .name = "hopper",
    .uses_pdl = true,
    .has_fp8 = true,
    .products_a_byte = 128,
    .gemm = gpu_hopper_gemm,
    .quant_gemm = gpu_hopper_quant_gemm,
    .quant_gemm_rows = 1536, /* it wins at 1024 rows, and dequantizing into scratch at 4096 */
    .expert_rows = gpu_hopper_grouped_rows,
    .expert_row_step = TILE,
    .multiply_experts = gpu_hopper_grouped,
    .gdn_scan = {KERNEL_hopper_gdn_scan, .threads = HOPPER_SCAN_THREADS,
                 .shared_bytes = sizeof(struct hopper_scan_shared) + alignof(struct hopper_scan_shared),
                 .cluster_size = GDN_HEAD_SIZE / GDN_SCAN_COLS},
    .scan_gates = true,
    .has_mix = true,
    .attention = hopper_attention,
    .tower_attention = {KERNEL_hopper_tower_attention, .threads = HOPPER_TOWER_GROUPS * 4 * WAVE,
                        .shared_bytes = HOPPER_TOWER_SHARED_BYTES, .cluster_size = 1},
    .turns_tower_keys = true,
};

/* ---- Radeon ---- */

static const struct gemm_tile RDNA_TILES[] = {
    {KERNEL_gemm_narrow, RDNA_GEMM_NARROW},
    {KERNEL_gemm_medium, RDNA_GEMM_MEDIUM},
    {KERNEL_gemm_wide, RDNA_GEMM_WIDE},
};

/* One stage, whose values are transposed. */
static struct launch rdna_attention(int head_size, bool reads_int8) {
    struct launch launch = nvidia_attention(head_size, reads_int8);
    int n_values = ATTENTION_KEYS * (head_size + SHARED_PAD) + head_size * (ATTENTION_KEYS + SHARED_PAD);
    launch.shared_bytes = n_values * (int)sizeof(h16);
    return launch;
}

static const char AMD_NOTICE[] =
    "the AMD kernels have been verified in emulation only and have not run on a card; "
    "`idem check` tests them on yours";

/* clang-format off */
#define RDNA_COMMON                                                       \
    .name = "portable",                                                   \
    .products_a_byte = 24,                                                \
    .notice = AMD_NOTICE,                                                 \
    .gemm = gpu_portable_gemm,                                            \
    .gemm_tiles = RDNA_TILES,                                             \
    .gemv_min_rows = TILE,                                                \
    .gemv_stages = RDNA_GEMV_STAGES,                                      \
    .gemv_deep_stages = RDNA_GEMV_STAGES,                                 \
    .int8_stages = {1, 1},                                                \
    .int8_tiles = RDNA_INT8_TILES,                                        \
    .int8_held_pieces = RDNA_HELD_INPUT,                                  \
    .grouped_stages = {1, 1},                                             \
    .grouped_rows = RDNA_GROUPED_ROWS,                                    \
    .expert_rows = gpu_grouped_rows,                                      \
    .expert_row_step = GROUPED_ROW_STEP,                                  \
    .multiply_experts = gpu_portable_grouped,                             \
    .gdn_scan = {KERNEL_gdn_scan, .threads = GDN_THREADS,             \
                 .shared_bytes = sizeof(struct rdna_scan_shared)},        \
    .attention = rdna_attention,                                          \
    .tower_attention = PORTABLE_TOWER,                                    \
    .segment_keys = 1024,                                                 \
    .sparse_segment_keys = 512,                                           \
    .sparse_shared_bytes = sizeof(struct rdna_sparse_shared)
/* clang-format on */

/* RDNA2's dot instructions do twice the work in int8. */
static const struct kernel_set RDNA2 = {RDNA_COMMON, .prefers_int8 = true, .has_inexact_sums = true};
static const struct kernel_set RDNA3 = {RDNA_COMMON, .has_bf16 = true, .has_inexact_sums = true};
static const struct kernel_set RDNA4 = {RDNA_COMMON, .has_bf16 = true};

static const struct kernel_set *find_table(const struct card *card, idem_kernels choice) {
    if (card->rdna) return card->rdna == 2 ? &RDNA2 : card->rdna == 3 ? &RDNA3 : &RDNA4;
    return card->major == 9 && card->minor == 0 && choice == IDEM_KERNELS_AUTO ? &HOPPER : &NVIDIA;
}

struct kernel_set kernel_set_for(const struct card *card, idem_kernels choice) {
    struct kernel_set set = *find_table(card, choice);
    if (!card->driver.is_emulator) return set;
    /* An emulated card is a kind of device of its own. Its short segments let small tests cross several. */
    set.segment_keys = 128;
    set.sparse_segment_keys = 32;
    set.has_inexact_sums = false;
    return set;
}
