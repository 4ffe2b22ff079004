/* What the files of the CPU back end share. The operations here divide work among threads; kernels/ does the
 * arithmetic. */
#ifndef IDEM_BACKEND_CPU_CONTEXT_H
#define IDEM_BACKEND_CPU_CONTEXT_H

#include "backend/cpu/kernels/sets.h"

enum { ALLOC_ALIGNMENT = 256, BAND_ROWS = 256 };

/* Operations run one at a time, so they all use the same scratch. */
struct scratch_size {
    size_t shared, per_thread;
};

struct cpu {
    struct backend base;
    const struct kernel_set *kernels;
    struct gdn_shape gdn;
    struct attention_shape attention;
    struct index_shape index;
    struct hc_shape hc;
    const struct batch *batch;
    uint8_t *scratch; /* the shared part, then each thread's */
    struct scratch_size scratch_size;
    const char *stage; /* being profiled */
    double stage_start;
    bool ignores_saturation;
    uint8_t saturated[MAX_CHUNK]; /* by row, since the last take_saturation */
};

struct matrix {
    struct matrix_spec spec;      /* every part has its rows end to end */
    void *made[MATRIX_MAX_PARTS]; /* the rows of random parts */
};

static inline struct cpu *cpu_of(struct backend *backend) { return (struct cpu *)backend; }

static inline void *thread_scratch(const struct cpu *cpu, int thread) {
    return cpu->scratch + cpu->scratch_size.shared + (size_t)thread * cpu->scratch_size.per_thread;
}

/* Cuts arrays from the shared scratch. Without a base it only counts their bytes. */
struct carver {
    uint8_t *base;
    size_t n_bytes;
};

static inline void *carve(struct carver *carver, size_t n_bytes) {
    void *start = carver->base ? carver->base + carver->n_bytes : NULL;
    carver->n_bytes += ROUND_UP(n_bytes, ALLOC_ALIGNMENT);
    return start;
}

/* The type that products round to: F32 for none. */
static inline enum tensor_type rounding_of(const struct backend *backend) {
    if (backend->math == IDEM_MATH_FP8) return TYPE_BF16;
    return backend->math == IDEM_MATH_F16 ? TYPE_F16 : backend->math == IDEM_MATH_BF16 ? TYPE_BF16 : TYPE_F32;
}

/* The blocks of sparse attention that are whole once the token at `position` is there. */
static inline int whole_blocks(const struct cpu *cpu, int position) {
    return (position + 1) / cpu->index.block_tokens;
}
static inline int first_sparse_position(const struct cpu *cpu) {
    return (cpu->attention.n_kept_blocks + 1) * cpu->index.block_tokens - 1;
}

/* matrix.c */
size_t cpu_matrix_bytes(const struct backend *backend, const struct matrix_spec *spec);
idem_status cpu_matrix_open(struct backend *backend, const struct matrix_spec *spec, struct matrix **out,
                            idem_error *err);
void cpu_matrix_close(struct backend *backend, struct matrix *matrix);

/* matmul.c */
struct scratch_size cpu_matmul_scratch(const struct backend *backend, const struct workload *workload);
void cpu_matmul(struct backend *backend, const struct matrix *matrix, const void *in, int n_rows, void *out,
                bool f32_out);
void cpu_matmul_top(struct backend *backend, const struct matrix *matrix, int n_outputs, const void *in,
                    int n_rows, float *out);
/* Up to BAND_ROWS rows that meet one matrix. The first is a multiple of INPUT_TILE_ROWS. */
struct band {
    const struct matrix_spec *spec;
    int first_row, n_rows;
};
/* The most that a product needs for the rounded or quantized copy of its inputs. */
size_t converted_bytes(const struct backend *backend, int n_rows, int n_cols);
/* As cpu_matmul, with a matrix for each band. They have one shape and one type. Notes no saturation. */
void multiply_bands(struct cpu *cpu, const struct band *bands, int n_bands, const float *in, void *converted,
                    float *out);

/* experts.c */
size_t cpu_experts_bytes(const struct backend *backend, const struct experts_spec *spec);
idem_status cpu_experts_open(struct backend *backend, const struct experts_spec *spec, struct experts **out,
                             idem_error *err);
void cpu_experts_close(struct backend *backend, struct experts *experts);
struct scratch_size cpu_moe_scratch(const struct backend *backend, const struct workload *workload);
void cpu_moe(struct backend *backend, const struct experts *experts, const float *routes, const void *in,
             int n_rows, void *out, const struct product_call *shared);

/* hc.c */
struct scratch_size cpu_hc_scratch(const struct backend *backend, const struct workload *workload);
void cpu_hc_spread(struct backend *backend, const float *x, int n_rows, float *streams);
void cpu_hc_add_norm(struct backend *backend, float *streams, const void *delta, const float *low,
                     const float *weight, float epsilon, int n_rows, void *normed);
void cpu_hc_down(struct backend *backend, const struct matrix *down, const void *normed, int n_rows,
                 float *low);
void cpu_hc_mix(struct backend *backend, const struct matrix *up, const float *low, const void *normed,
                int n_rows, void *out);

/* ple.c */
struct scratch_size cpu_ple_scratch(const struct workload *workload);
void cpu_ple(struct backend *backend, const struct ple_layer *layer, void *in, float *streams);

/* pair_rows.c */
struct scratch_size cpu_pair_scratch(const struct workload *workload);
void cpu_pair_rows(struct backend *backend, const struct pair_layer *layer, const float *embeddings,
                   const void *hidden, void *out);

/* tower.c */
struct scratch_size cpu_tower_scratch(const struct workload *workload);
size_t cpu_tower_heads_bytes(const struct backend *backend, const struct tower_shape *shape, int n_patches);
void cpu_unpack_pixels(struct backend *backend, const uint8_t *pixels, int n_rows, void *out);
void cpu_add_places(struct backend *backend, const float *table, struct patch_range range, int width,
                    float *x);
void cpu_add_layer_norm(struct backend *backend, const struct layer_norm *norm, float *x, const void *delta,
                        int n_rows, void *out);
void cpu_gelu(struct backend *backend, void *rows, const float *bias, int n_rows, int width, bool is_exact);
void cpu_split_heads(struct backend *backend, const struct tower_layer *layer, const void *in,
                     struct patch_range range);
void cpu_tower_attention(struct backend *backend, const struct tower_layer *layer, int n_patches, void *out);

/* indexer.c */
struct scratch_size cpu_select_scratch(const struct workload *workload);
void cpu_index(struct backend *backend, const struct index_layer *layer, void *in);
void cpu_select_blocks(struct backend *backend, const struct index_layer *layer, const void *queries,
                       int32_t *selected, float *scores, int score_stride);

/* cpu.c */
idem_status cpu_alloc(struct backend *backend, size_t n_bytes, void **device, idem_error *err);

/* rowwise.c */
/* In f16 math, flags the row if one of its values will be clamped when it enters a product. */
void note_saturation(struct cpu *cpu, int row, const float *values, int width);
void cpu_take_saturation(struct backend *backend, int n_rows, uint8_t *flags);
void cpu_ignore_saturation(struct backend *backend, bool ignores);
void cpu_embed(struct backend *backend, const struct matrix *table, const int32_t *tokens, float *x);
void cpu_add_norm(struct backend *backend, float *x, const void *delta, const float *weight, float epsilon,
                  int n_rows, int width, void *out);
void cpu_gather_rows(struct backend *backend, const void *from, const int32_t *rows, int n_rows, int width,
                     void *to);

/* sample.c */
/* Sets a summary's max, sum and best tokens. */
void summarize_logits(const struct cpu *cpu, const float *logits, int n_logits, int n_top,
                      struct logit_summary *summary);
struct scratch_size cpu_sample_scratch(const struct workload *workload);
void cpu_sample(struct backend *backend, const struct sample_batch *batch, bool has_top);

/* gdn.c */
size_t cpu_gdn_state_bytes(const struct backend *backend, const struct gdn_shape *shape);
void cpu_gdn(struct backend *backend, const struct gdn_layer *layer, const void *in, void *out);

/* attention.c */
void turn_head(const float *rope, int rope_size, int rope_row, float *head);
size_t cpu_kv_page_bytes(const struct backend *backend, const struct attention_shape *shape);
struct scratch_size cpu_attention_scratch(const struct backend *backend, const struct workload *workload);
void cpu_append_kv(struct backend *backend, const struct attention_layer *layer, const void *in);
void cpu_attention(struct backend *backend, const struct attention_layer *layer, const void *in, void *out);

#endif
