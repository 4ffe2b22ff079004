/* The table of operations that a device provides, over which the forward pass is written once.
 *
 * Memory. Pointers named "device" come from `alloc`. The host may offset them but never dereference them.
 * Activations are rows of backend.activation_type, row_stride(width) values apart; the values between rows
 * are undefined and are never read.
 *
 * Order. Operations run in the order of their calls, perhaps after the call returns. They return nothing: the
 * first failure is kept, later operations do nothing, and `sync` reports it.
 *
 * The promise. A row's result may depend on its own input, the earlier rows of its sequence and the weights.
 * It may not depend on n_rows, on other rows, on where earlier passes ended, or on the thread count. */
#ifndef IDEM_BACKEND_BACKEND_H
#define IDEM_BACKEND_BACKEND_H

#include "args/sample.h"
#include "args/tower.h"
#include "backend/shapes.h"
#include "base/error.h"
#include "base/pool.h"
#include "formats/tensor.h"

enum {
    WIDTH_MULTIPLE = 8,   /* of every matrix's n_cols, and of a SwiGLU's outputs */
    MAX_TIMINGS = 48,     /* named stages in a profile */
    MAX_CHUNK = 32768,    /* rows in one pass */
    MAX_SEQUENCES = 1024, /* spans in one pass */
    MAX_TOP_ROWS = 128,
    N_READOUT_FENCES = 2,
    SPILL_FENCE = N_READOUT_FENCES,
    N_FENCES = SPILL_FENCE + 1,
    /* Of one span: how many, and the rows that each must leave on either side. */
    MAX_SPAN_SNAPSHOTS = 3,
    SNAPSHOT_MARGIN = 16,
    MAX_CONTEXT = 1 << 24 /* positions must be exact in f32 */
};

_Static_assert(SUMMARY_MAX_TOP == IDEM_MAX_TOP, "the public header cannot include the kernels'");

static inline size_t kv_page_values(const struct attention_shape *shape) {
    return (size_t)shape->n_kv_heads * 2 * PAGE_TOKENS * (size_t)shape->head_size;
}
static inline size_t kv_int8_page_bytes(const struct attention_shape *shape) {
    return kv_page_values(shape) / KV_INT8_GROUP * (KV_INT8_GROUP + sizeof(uint16_t));
}

static inline int row_stride(int width) { return ROUND_UP(width, WIDTH_MULTIPLE); }

static inline size_t mask_words(int n_vocab) { return CEIL_DIV((size_t)n_vocab, 32); }

struct placed_images;

/* A slot that is to get a sequence's state as it is before a position. */
struct span_snapshot {
    int position, slot;
};

/* Consecutive rows of one sequence. Spans tile a batch in order, and a sequence has at most one. */
struct span {
    int first_row, n_rows; /* n_rows >= 1 */
    int position;          /* of its first row; at 0 a sequence starts afresh, whatever its memory held */
    int slot;              /* its GDN state */
    const int32_t *pages;  /* host: the KV page of each PAGE_TOKENS positions, up to its last row */
    int rope_offset;       /* position p turns by row p + rope_offset of the rotary table */
    /* It has at most MAX_TENTATIVE_ROWS, and they can be taken back: the sequence's next span may start at
     * any of them. But not before a multiple of backend.state_period that this span's end has reached. */
    bool is_tentative;
    const struct placed_images *images; /* of its sequence, or NULL; only the forward pass reads them */
    /* Ascending multiples of backend.state_period, if it has one. Only gdn and pair_rows write them. */
    struct span_snapshot snapshots[MAX_SPAN_SNAPSHOTS];
    int n_snapshots;
};

struct batch {
    int n_rows, n_spans;
    const int32_t *tokens; /* host [n_rows]; may be NULL if `embed` is given others */
    const struct span *spans;
    bool is_draft; /* it meets no offloaded layer */
};

static inline const struct span *span_of_row(const struct batch *batch, int row) {
    const struct span *span = batch->spans;
    for (int n_left = batch->n_spans; n_left > 1; n_left -= n_left / 2)
        if (span[n_left / 2].first_row <= row) span += n_left / 2;
    return span;
}

/* Tensors with one n_cols, perhaps of different types, that multiply the same input. */
struct matrix_spec {
    struct tensor parts[MATRIX_MAX_PARTS];
    int n_parts;
    /* If set there are two parts of one height, and the output is silu(parts[0] x) * (parts[1] x), computed
     * from the f32 sums. Otherwise it is the parts' outputs end to end. */
    bool swiglu;
    bool is_hc_gate; /* it has one part, and serves hc_mix instead of matmul */
    /* The first parts, which fp8 math multiplies in 8 bits: of a SwiGLU both or none. They are alike in
     * tensor_has_row_scales, and their outputs are never f32. */
    int n_fp8_parts;
};

static inline int matrix_spec_outputs(const struct matrix_spec *spec) {
    int n_outputs = 0;
    for (int i = 0; i < (spec->swiglu ? 1 : spec->n_parts); i++) n_outputs += spec->parts[i].n_rows;
    return n_outputs;
}

struct matrix; /* a matrix_spec on a device, in the form that its back end likes */

/* One layer's routed experts. Each array is [n_experts], and its tensors have one type. */
struct experts_spec {
    struct moe_shape shape;
    const struct tensor *gate, *up; /* [ffn_size][width] */
    const struct tensor *down;      /* [width][ffn_size] */
    bool is_fp8_operand;            /* as a matrix's n_fp8_parts, for all of them */
};

/* out[row] = matrix in[row], as `matmul` takes them. */
struct product_call {
    const struct matrix *matrix;
    const void *in;
    void *out;
    bool f32_out;
};

struct experts; /* an experts_spec on a device */

/* A layer with weights that stay in host memory, and are brought to the device for each use. */
struct offload_spec {
    const struct matrix_spec *matrix_specs;  /* [n_matrices]; those without parts are left out */
    int n_matrices;                          /* 0 if they are not offloaded */
    const struct experts_spec *experts_spec; /* NULL if they are not offloaded */
    int n_cached;                            /* of the experts, kept on the device too */
    /* Where streaming_open leaves what it opens. */
    struct matrix **matrices;
    struct experts **experts;
};

struct offload_bytes {
    size_t device, host;
};

/* The most that the operations will be asked for, so that their scratch can be planned. */
struct workload {
    int max_rows, max_spans;     /* of a batch */
    int max_context;             /* positions of one sequence */
    int max_logit_rows, n_vocab; /* of one `sample` */
    struct gdn_shape gdn;
    struct attention_shape attention;
    struct index_shape index;
    const struct matrix_spec *matrices; /* every matrix that will be multiplied; read during the call only */
    int n_matrices;
    struct moe_shape moe;
    struct hc_shape hc;
    int paired_width;   /* of the hidden rows that pair_rows takes */
    int max_tower_rows; /* of one operation of the vision tower, but for its attention; 0 without one */
    int n_pages;        /* of KV: no span names a higher one */
    int n_mapped_pages; /* the last of them, which are in host memory; GPUs only */
};

static inline int workload_product_rows(const struct workload *workload) {
    return MAX(MAX(workload->max_rows, workload->max_logit_rows), workload->max_tower_rows);
}

/* All pointers are device pointers. */
struct gdn_layer {
    const float *conv;    /* [GDN_CONV_TAPS][gdn_conv_width]; the last tap meets the current token */
    const float *decay;   /* [n_value_heads]: -exp(A_log) */
    const float *dt_bias; /* [n_value_heads] */
    const float *norm;    /* [GDN_HEAD_SIZE] */
    float epsilon;
    /* Slot s keeps gdn_state_bytes at states + s * slot_bytes, in a layout of the back end's own. */
    void *states;
    size_t slot_bytes;
};

struct attention_layer {
    const float *q_norm, *k_norm; /* [head_size], or both NULL for no norm */
    float epsilon;
    const float *rope; /* [position][rope_size / 2][2]: cosine, sine */
    /* Page p keeps kv_page_bytes at pages + p * page_bytes, in a layout of the back end's own. */
    void *pages;
    size_t page_bytes;
    /* Sparse attention: what select_blocks left. A row with more than n_kept_blocks whole blocks sees only
     * those that are listed, and the tokens after its last whole block. NULL if dense. */
    const int32_t *selected;
    void *mapped_pages;   /* as `pages`, but from the first of the workload's mapped pages on */
    bool hides_first_key; /* from the rows that select no blocks; none may be at position 0 */
};

struct index_layer {
    const float *q_norm, *k_norm; /* [head_size] */
    float epsilon;
    const float *rope; /* the attention's */
    /* Page p keeps its blocks' keys at keys + p * page_bytes: activations [index_page_blocks]
     * [head_size]. Those of blocks that are not yet whole are stale. */
    void *keys;
    size_t page_bytes;
    /* Slot s keeps its last raw keys at states + s * slot_bytes: activations [index_kept_keys][head_size]. */
    void *states;
    size_t slot_bytes;
    void *mapped_keys; /* as `keys`, but from the first of the workload's mapped pages on */
};

/* The hashed n-gram embedding's way into the streams. */
struct ple_layer {
    const float *key_norm, *query_norm, *conv_norm; /* [n_streams * width] */
    const float *conv; /* [ple_taps][n_streams * width]; the last tap meets the current token */
    float epsilon;
    /* Slot s keeps the convolution's last inputs at states + s * slot_bytes: activations [ple_kept_rows]
     * [n_streams * width], position p in row p % ple_kept_rows. */
    void *states;
    size_t slot_bytes;
};

/* The draft layer's way in. */
struct pair_layer {
    const float *token_norm, *hidden_norm; /* [width], and [n_streams * width] */
    float epsilon;
    int width, n_streams;
    /* Slot s keeps its last hidden rows, normed, at states + s * slot_bytes: activations [DRAFT_KEPT_ROWS]
     * [n_streams * width]. NULL pairs each row with its own row of `hidden` instead. */
    void *states;
    size_t slot_bytes;
};

struct layer_norm {
    int width;
    const float *delta_bias; /* may be NULL if there is no delta */
    const float *weight, *bias;
};

/* The vision tower's attention. */
struct tower_layer {
    struct tower_shape shape;
    const float *bias; /* of q, k and v */
    const float *rope; /* [coordinate][head_size / 4][2]: cosine, sine */
    void *heads;       /* tower_heads_bytes, in a layout of the back end's own */
};

/* Pinned host memory with a device address. */
struct mapping {
    uint8_t *device, *host;
    size_t n_bytes;
};

struct backend;

struct offload_counts {
    uint64_t n_expert_uses, n_expert_hits, n_streamed_bytes;
};

/* What settles `auto` math. */
struct weight_kind {
    enum tensor_type type; /* holds most of the model's bytes, n-gram tables aside */
    bool prefers_fp8;      /* it has FP8 weights that fp8 math would multiply */
};

/* What a back end is opened with. */
struct backend_options {
    idem_math math;
    idem_kernels kernels;
    int n_threads;
    size_t memory_bytes; /* that a GPU may use; 0 for what is free */
    struct weight_kind weights;
};

struct backend_ops {
    void (*close)(struct backend *backend);

    /* Planning: device bytes, without taking any. The sizes of states and pages are multiples of 256. */
    size_t (*available_bytes)(struct backend *backend);
    size_t (*matrix_bytes)(const struct backend *backend, const struct matrix_spec *spec);
    size_t (*experts_bytes)(const struct backend *backend, const struct experts_spec *spec);
    size_t (*scratch_bytes)(const struct backend *backend, const struct workload *workload);
    size_t (*gdn_state_bytes)(const struct backend *backend, const struct gdn_shape *shape);
    size_t (*kv_page_bytes)(const struct backend *backend, const struct attention_shape *shape);
    size_t (*tower_heads_bytes)(const struct backend *backend, const struct tower_shape *shape,
                                int n_patches);

    /* Takes the scratch for a workload, replacing any earlier one. Precedes every operation on rows. */
    idem_status (*prepare)(struct backend *backend, const struct workload *workload, idem_error *err);
    /* Undefined contents, aligned to 256 bytes. */
    idem_status (*alloc)(struct backend *backend, size_t n_bytes, void **device, idem_error *err);
    void (*release)(struct backend *backend, void *device); /* accepts NULL */
    /* The tensors' data must outlive the matrix. */
    idem_status (*matrix_open)(struct backend *backend, const struct matrix_spec *spec, struct matrix **out,
                               idem_error *err);
    void (*matrix_close)(struct backend *backend, struct matrix *matrix); /* accepts NULL */
    /* The spec's arrays and the tensors' data must outlive the experts. */
    idem_status (*experts_open)(struct backend *backend, const struct experts_spec *spec,
                                struct experts **out, idem_error *err);
    void (*experts_close)(struct backend *backend, struct experts *experts); /* accepts NULL */

    /* Offloading; NULL on a device whose memory is the host's. A back end has one list of offloaded layers,
     * and owns their matrices and experts. Close it after a failure too. */
    struct offload_bytes (*offload_bytes)(const struct backend *backend, const struct offload_spec *specs,
                                          int n_layers);
    idem_status (*offload_open)(struct backend *backend, const struct offload_spec *specs, int n_layers,
                                idem_error *err);
    void (*offload_close)(struct backend *backend);
    /* Every pass enters and leaves each of them in turn, and uses its weights only in between. */
    void (*enter_layer)(struct backend *backend);
    void (*leave_layer)(struct backend *backend);
    struct offload_counts (*count_offload)(struct backend *backend); /* as of the last wait for the device */

    /* Transfers. Both are done with the host memory when they return. */
    void (*upload)(struct backend *backend, void *device, const void *host, size_t n_bytes);
    void (*download)(struct backend *backend, void *host, const void *device, size_t n_bytes);
    void (*copy)(struct backend *backend, void *to, const void *from, size_t n_bytes); /* no overlap */
    void (*fill)(struct backend *backend, void *device, uint8_t byte, size_t n_bytes);
    /* GPUs only. How much of `n_wanted` the system would let `map` have. It may find out by trying. */
    size_t (*mappable_bytes)(struct backend *backend, size_t n_wanted);
    /* GPUs only. Mapped memory serves as the workload's mapped pages and for move_mapped, and nothing else.
     * Unmap it after a failure too. */
    idem_status (*map)(struct backend *backend, size_t n_bytes, struct mapping *out, idem_error *err);
    void (*unmap)(struct backend *backend, struct mapping *mapping);
    /* Copies or exchanges two ranges, either of which may be mapped. All is in multiples of 16 bytes. */
    void (*move_mapped)(struct backend *backend, void *to, void *from, size_t n_bytes, bool exchanges);
    /* Waits for all earlier operations. */
    idem_status (*sync)(struct backend *backend, idem_error *err);

    /* Work that does not hold up the host. A queued transfer uses its host memory, which comes from `pin`,
     * until the next `sync`, or until a fence that was set after it has been awaited. */
    idem_status (*pin)(struct backend *backend, size_t n_bytes, void **host, idem_error *err);
    void (*unpin)(struct backend *backend, void *host); /* accepts NULL */
    void (*queue_upload)(struct backend *backend, void *device, const void *pinned, size_t n_bytes);
    void (*queue_download)(struct backend *backend, void *pinned, const void *device, size_t n_bytes);
    /* Starts all earlier operations, and puts one of the N_FENCES after them. */
    void (*set_fence)(struct backend *backend, int fence);
    /* As `sync`, but only for the operations before the fence as it was last set. */
    idem_status (*await_fence)(struct backend *backend, int fence, idem_error *err);

    /* Sets the batch of the calls that follow and take no n_rows. It must stay valid for them. */
    void (*begin_pass)(struct backend *backend, const struct batch *batch);
    /* x[row] = table[tokens[row]]. x is f32 [n_rows][n_cols]; the table has one part. `tokens` is on the
     * device, or NULL for those of the batch. */
    void (*embed)(struct backend *backend, const struct matrix *table, const int32_t *tokens, float *x);
    /* x += delta, unless that is NULL; then out = x / sqrt(mean(x^2) + epsilon) * weight.
     * x is f32 [n_rows][width]; delta and out are activations. */
    void (*add_norm)(struct backend *backend, float *x, const void *delta, const float *weight, float epsilon,
                     int n_rows, int width, void *out);
    /* out[row] = matrix in[row]. `in` is activations; so is `out`, or f32 at the same stride if f32_out. */
    void (*matmul)(struct backend *backend, const struct matrix *matrix, const void *in, int n_rows,
                   void *out, bool f32_out);
    /* Optional, and it moves no bit. The activations that are next written at `rows` stay as they are until
     * `reader` has multiplied them, so their writer may prepare them for it. If they are a SwiGLU's, nothing
     * else reads them. Whoever announces a place must announce every write there that a matrix reads. */
    void (*announce)(struct backend *backend, const void *rows, const struct matrix *reader);
    /* Two products of as many rows, neither of which reads the other's results. A GPU runs short ones at
     * once. */
    void (*matmul_pair)(struct backend *backend, const struct product_call calls[2], int n_rows);
    /* As matmul in f32, for at most MAX_TOP_ROWS rows and the first n_outputs of a matrix of one part. They
     * are all its outputs, or a multiple of 16. */
    void (*matmul_top)(struct backend *backend, const struct matrix *matrix, int n_outputs, const void *in,
                       int n_rows, float *out);
    /* From projections (gdn_input_width) to the gated, normed heads (gdn_output_width): convolution, delta
     * rule and gate. Advances each span's state. */
    void (*gdn)(struct backend *backend, const struct gdn_layer *layer, const void *in, void *out);
    /* From projections (attention_input_width) to the gated heads (attention_output_width): q and k norms,
     * rope, appending to the pages, causal softmax attention and the sigmoid gate. */
    void (*attention)(struct backend *backend, const struct attention_layer *layer, const void *in,
                      void *out);
    /* Only what `attention` appends to the pages. A row of `in` is k, then v. */
    void (*append_kv)(struct backend *backend, const struct attention_layer *layer, const void *in);
    /* Norms and rotates the queries of `in` (index_input_width) in place, and appends the key of each block
     * that the pass completes. If a row of `in` is not finite, its queries become NaN. */
    void (*index)(struct backend *backend, const struct index_layer *layer, void *in);
    /* For each row with more than n_kept_blocks whole blocks, lists the best of them in rising order, ties to
     * the lower block, in selected [n_rows][n_kept_blocks]. Other rows of it are left alone. `queries` is
     * what `index` left. A score is the f32 sum over the heads, ascending from +0, of max(0, query . key), in
     * which a NaN counts as 0; the model's constant factor is left out. A row whose first query value is NaN
     * gets QSA_SPOILT first in its list, which makes its attention NaN. Unless NULL, f32 scores
     * [n_rows][score_stride] gets those rows' scores too. */
    void (*select_blocks)(struct backend *backend, const struct index_layer *layer, const void *queries,
                          int32_t *selected, float *scores, int score_stride);
    /* out = the sum over a row's chosen experts, best first, of weight * expert(in), plus sigmoid(g) * out,
     * where `out` enters as the shared expert's result, or `shared`, unless NULL, is the product that makes
     * it. routes is f32 [n_rows][row_stride(n_experts + 1)]: the router's logits, then g. Ties (and -0 with
     * +0) go to the lower expert; a logit that is not finite makes the row NaN. */
    void (*moe)(struct backend *backend, const struct experts *experts, const float *routes, const void *in,
                int n_rows, void *out, const struct product_call *shared);

    /* Hyper-connections. `streams` is f32 [n_rows][n_streams * width], `normed` is activations of that width,
     * and `low` is f32 [n_rows][row_stride(hc_low_width)], the down-projection of `normed`. */
    /* Every stream becomes x, f32 [n_rows][width]. */
    void (*hc_spread)(struct backend *backend, const float *x, int n_rows, float *streams);
    /* Stream s += 2 sigmoid(low[rank + s] / n_streams) * delta, unless delta is NULL; then, unless `normed`
     * is NULL, each stream is normed as add_norm does, by its own part of the weight. */
    void (*hc_add_norm)(struct backend *backend, float *streams, const void *delta, const float *low,
                        const float *weight, float epsilon, int n_rows, void *normed);
    /* low = down normed, as matmul gives it in f32, but for the order of its sums. */
    void (*hc_down)(struct backend *backend, const struct matrix *down, const void *normed, int n_rows,
                    float *low);
    /* out = the mean over the streams of sigmoid(up silu(low[:rank] / n_streams)) * normed. */
    void (*hc_mix)(struct backend *backend, const struct matrix *up, const float *low, const void *normed,
                   int n_rows, void *out);
    /* Adds the pass's n-gram embeddings to the streams. A row of `in` is a key for each stream, then one
     * value: (n_streams + 1) * width activations, which it overwrites. Advances each span's state. */
    void (*ple)(struct backend *backend, const struct ple_layer *layer, void *in, float *streams);

    /* out[row][stream] = the normed embedding, then that stream of the hidden row before, which is normed
     * over all its streams, and is zeros at position 0. `embeddings` is f32. `hidden` is f32 if it has
     * several streams, and otherwise activations; it is NULL for spans of one row that leave their slots
     * alone. */
    void (*pair_rows)(struct backend *backend, const struct pair_layer *layer, const float *embeddings,
                      const void *hidden, void *out);

    /* The vision tower, which runs between passes. */
    /* out = (2 * pixels - 255) / 256, as activations [n_rows][PATCH_VALUES]. */
    void (*unpack_pixels)(struct backend *backend, const uint8_t *pixels, int n_rows, void *out);
    /* x += the table [PLACES_SIDE][PLACES_SIDE][width], stretched bilinearly over the grid. x is f32, and
     * starts at the range's first patch. */
    void (*add_places)(struct backend *backend, const float *table, struct patch_range range, int width,
                       float *x);
    /* x += delta + delta_bias; then, unless `out` is NULL, out = (x - mean) / sqrt(variance + TOWER_EPSILON)
     * * weight + bias. x is f32; delta, which may be NULL, and out are activations. */
    void (*add_layer_norm)(struct backend *backend, const struct layer_norm *norm, float *x,
                           const void *delta, int n_rows, void *out);
    /* rows = gelu(rows + bias), with erf if it is exact, and otherwise with tanh. */
    void (*gelu)(struct backend *backend, void *rows, const float *bias, int n_rows, int width,
                 bool is_exact);
    /* Adds the bias to rows of q, k and v, turns q and k, and keeps them in the layer's heads. Value i pairs
     * with i + head_size / 2, and the first half of the pairs turns by the patch's y, the second by its x.
     * The range starts at a multiple of TOWER_TILE, and ends at one or at the last patch. */
    void (*split_heads)(struct backend *backend, const struct tower_layer *layer, const void *in,
                        struct patch_range range);
    /* Softmax attention of each patch over all, into activations [n_patches][tower_width]. */
    void (*tower_attention)(struct backend *backend, const struct tower_layer *layer, int n_patches,
                            void *out);

    /* to[i] = from[rows[i]], or is left alone if rows[i] is negative. Both are activations; `rows` is on the
     * device. */
    void (*gather_rows)(struct backend *backend, const void *from, const int32_t *rows, int n_rows, int width,
                        void *to);
    /* Reduces rows of logits to summaries, and draws tokens, as args/sample.h defines. `has_top` says whether
     * any row has an n_top, which is at most n_vocab. */
    void (*sample)(struct backend *backend, const struct sample_batch *batch, bool has_top);

    /* Only if backend_saturates. Sets host flags[row] to 1 for each of the first n_rows in which an
     * activation saturated since the last call, and to 0 for the others. The flags are there after the next
     * wait; unless they are pinned, the call itself may wait. Products with f32_out never count. */
    void (*take_saturation)(struct backend *backend, int n_rows, uint8_t *flags);
    /* While this is set, no activation counts. */
    void (*ignore_saturation)(struct backend *backend, bool ignores);

    /* While profiling: charges the work from here to the next mark to `stage`, a string literal, or to none
     * if that is NULL. The times reach backend.stages by the next `sync`. Call it through backend_mark. */
    void (*mark)(struct backend *backend, const char *stage);
};

/* The head of each back end's own struct. */
struct backend {
    const struct backend_ops *ops;
    struct pool *pool; /* host threads; callers may use them between operations */
    bool is_gpu, is_emulated;
    bool shares_host_memory; /* a GPU whose memory comes out of the host's */
    bool has_inexact_sums;   /* its 16-bit products can be a few bits off even on small integers */
    bool has_packed_math;    /* in bf16, so narrow codes have the values that quant/types.h gives for that */
    /* It saturates, though nobody asked for f16: what would be clamped fails instead. */
    bool refuses_clamping;
    char device[128];                  /* for people */
    char architecture[24], driver[48]; /* of a GPU: "gfx1100", "HIP 6.3.42134" */
    const char *notice;                /* static text that whoever uses this device should see, or NULL */
    char kernels[32];
    /* What decides the bits besides the math mode, as "cuda-sm90-hopper". Kernel sets that give the same bits
     * share it. */
    char kind[48];
    idem_math math;                   /* never auto */
    enum tensor_type activation_type; /* F32, F16 or BF16; also the type of the KV, unless: */
    bool int8_kv;
    int default_chunk;        /* rows per pass that use the device well */
    int default_logit_rows;   /* the same for the output head */
    int products_a_byte;      /* about how many it multiplies in the time that it reads a byte of weights */
    int state_period;         /* positions after which a GDN state changes for good, drafts or not; or 0 */
    size_t driver_bytes;      /* what available_bytes leaves to a GPU's driver */
    size_t n_clamped_weights; /* of those opened so far, to the range of f16 */

    bool profiling;
    idem_stage stages[MAX_TIMINGS];
    int n_stages;
};

/* Checks the options, and opens the device that they name. */
idem_status backend_open(const idem_engine_options *options, struct weight_kind weights, struct backend **out,
                         idem_error *err);
void backend_close(struct backend *backend); /* accepts NULL */

/* Fails, naming the size, if the device's kernels cannot take a model of these shapes. The CPU's take all. */
idem_status backend_check_shapes(const struct backend *backend, const struct attention_shape *attention,
                                 const struct index_shape *index, const struct hc_shape *hc, idem_error *err);

const char *math_name(idem_math math);
const char *kv_name(const struct backend *backend);

static inline size_t activation_row_bytes(const struct backend *backend, int width) {
    return type_bytes(backend->activation_type, (size_t)row_stride(width));
}

/* Are activations clamped to f16's range? On RDNA2 they are in int8 math too. */
static inline int backend_fp8_parts(const struct backend *backend, const struct matrix_spec *spec) {
    return backend->math == IDEM_MATH_FP8 ? spec->n_fp8_parts : 0;
}

static inline void backend_announce(struct backend *backend, const void *rows, const struct matrix *reader) {
    if (backend->ops->announce) backend->ops->announce(backend, rows, reader);
}

static inline bool backend_saturates(const struct backend *backend) {
    return backend->math == IDEM_MATH_F16 || backend->activation_type == TYPE_F16;
}

static inline void backend_multiply(struct backend *backend, const struct product_call *call, int n_rows) {
    backend->ops->matmul(backend, call->matrix, call->in, n_rows, call->out, call->f32_out);
}

static inline void backend_mark(struct backend *backend, const char *stage) {
    if (backend->profiling) backend->ops->mark(backend, stage);
}

void timings_add(idem_stage stages[MAX_TIMINGS], int *n_stages, idem_stage more);
/* For back ends: adds one call of `seconds` to a stage of the profile. */
void backend_charge(struct backend *backend, const char *stage, double seconds);

#endif
