/* What the files of the GPU back end share. */
#ifndef IDEM_BACKEND_GPU_INTERNAL_H
#define IDEM_BACKEND_GPU_INTERNAL_H

#include "args/attention.h"
#include "args/gdn.h"
#include "args/kv_gather.h"
#include "args/rowwise.h"
#include "backend/backend.h"
#include "backend/gpu/kernel_set.h"

/* Sizes that follow from a workload. */
struct capacity {
    int n_rows, n_spans, n_chunks, n_items; /* entries of a pass's lists */
    int n_scratch_chunks;                   /* GDN chunks worked on at once */
    int n_spare_partials;                   /* attention results beyond one for each query */
    int n_pages, n_pages_on_card;
    size_t list_bytes;
    size_t gathered_bytes; /* at the start of the scratch, during attention and the choice of its blocks */
    size_t gdn_head_bytes, gdn_bytes, score_bytes;
    size_t twin_bytes;
    size_t scratch_bytes; /* one operation at a time uses it */
};

/* The pass's pages that attention reads from the scratch: all of them, or none. */
struct kv_gather {
    int32_t *numbers; /* host [n_pages]: where a page was last in `live` */
    int n_live, n_rows;
    bool meets_mapped;
    bool reads_in_place; /* only the new tokens go through the scratch, and attention reads the codes */
    const struct live_page *live; /* on the card, as gather_args has them */
    const int32_t *pages, *rows;
};

/* On the host, each with its copy on the card. */
struct gdn_lists {
    const struct span_info *steps, *long_spans; /* those that is_gdn_step, and the others */
    const struct chunk_info *chunks;            /* of long_spans */
    int n_steps, n_long_spans, n_chunks;
    /* [n_legs][n_long_spans]: the spans cut at their snapshots. Each leg's scan leaves its state in the next
     * snapshot, where the next leg finds it. */
    const struct span_info *legs;
    int n_legs;
};

/* The row of the batch before which a snapshot lies. */
struct snapshot_row {
    int row;
    struct span_snapshot snapshot;
};

/* The current batch as work lists: built on the host in one block, and copied whole to the card. */
struct pass {
    uint8_t *host_lists, *device_lists;
    struct batch_info batch;
    const struct span_info *host_spans;
    const struct chunk_info *host_chunks; /* of sparse attention */
    int n_spans, n_chunks;
    struct gdn_lists gdn;
    const struct attention_item *items; /* on the card; the fold items follow the others */
    int n_items, n_fold_items, max_fold_queries;
    struct kv_gather gather;
    struct snapshot_row *snapshot_rows; /* host [MAX_SPAN_SNAPSHOTS * the most spans] */
    int n_snapshot_rows;
};

/* Where a place in the host's lists will be on the card. */
static inline const void *pass_on_card(const struct pass *pass, const void *host) {
    return pass->device_lists + ((const uint8_t *)host - pass->host_lists);
}

enum { N_TRANSFER_BUFFERS = 2, N_MARKS = 1024, N_TILINGS = 64, TRANSFER_BYTES = 32 << 20 };

/* Pinned memory through which large transfers go: threads work on one half while the other is copied. */
struct transfer_buffers {
    void *host[N_TRANSFER_BUFFERS], *copied[N_TRANSFER_BUFFERS];
    int next;
};

/* How Hopper's product was tiled for the last few shapes. */
struct tiling {
    const struct hopper_kernel *kernel;
    bool weights_are_left;
    int right_rows, n_panels;
    const int *cluster;
};

struct tilings {
    int keys[N_TILINGS][4];
    struct tiling choices[N_TILINGS];
    int n_large_clusters; /* of four blocks, that run at once; 0 until it is needed */
    int next;
};

struct marks {
    void *events[N_MARKS];
    const char *stages[N_MARKS];
    int count;
};

/* See matmul/fp8.h. */
struct twin {
    const void *source;
    int n_cols; /* 0 if no twin is wanted */
    int n_rows; /* 0 until it is made */
    uint8_t *memory;
};

enum { N_TWINS = 2 };

struct gpu {
    struct backend base;
    struct card card;
    struct kernel_set set;
    size_t budget; /* bytes; 0 for all that is free */
    struct gdn_shape gdn;
    struct attention_shape attention;
    struct index_shape index;
    struct hc_shape hc;
    struct capacity capacity;
    struct pass pass;
    uint8_t *scratch;
    struct twin twins[N_TWINS];
    int last_twin; /* that was announced */
    uint8_t *flags,
        *saturated;          /* [2][n_rows], of which the second is ignored; and the one that kernels set */
    int32_t *expert_counts;  /* [MAX_EXPERTS] */
    struct offload *offload; /* NULL if all weights are on the card */
    bool has_mapped_pages;
    struct transfer_buffers transfer;
    void *fences[N_FENCES]; /* events */
    struct tilings tilings;
    struct marks marks;
};

static inline struct gpu *gpu_of(struct backend *backend) { return (struct gpu *)backend; }
static inline const struct gpu *const_gpu_of(const struct backend *backend) {
    return (const struct gpu *)backend;
}

/* device/transfer.c */
/* The next half, TRANSFER_BYTES long, once its last copy is over; NULL after a failure. */
uint8_t *gpu_take_transfer_buffer(struct gpu *gpu);
/* Starts copying that half to the card. */
void gpu_send_transfer_buffer(struct gpu *gpu, void *device, size_t n_bytes);
void gpu_release_transfer_buffers(struct gpu *gpu);
/* An upload that never waits for the kernels before it, as one from pageable memory may. */
void gpu_upload_buffered(struct gpu *gpu, void *device, const void *host, size_t n_bytes);
void gpu_upload(struct backend *backend, void *device, const void *host, size_t n_bytes);
void gpu_download(struct backend *backend, void *host, const void *device, size_t n_bytes);

/* device/fences.c */
idem_status gpu_pin(struct backend *backend, size_t n_bytes, void **host, idem_error *err);
void gpu_unpin(struct backend *backend, void *host);
void gpu_queue_upload(struct backend *backend, void *device, const void *pinned, size_t n_bytes);
void gpu_queue_download(struct backend *backend, void *pinned, const void *device, size_t n_bytes);
void gpu_set_fence(struct backend *backend, int fence);
idem_status gpu_await_fence(struct backend *backend, int fence, idem_error *err);
void gpu_release_fences(struct gpu *gpu);

/* pass.c */
size_t gpu_scratch_bytes(const struct backend *backend, const struct workload *workload);
idem_status gpu_prepare(struct backend *backend, const struct workload *workload, idem_error *err);
void gpu_release_workload(struct gpu *gpu);
/* Writes the chunks that a span reaches into, and returns how many. */
int gpu_list_chunks(struct span_info span, struct chunk_info *chunks);
void gpu_begin_pass(struct backend *backend, const struct batch *batch);

/* ops/rowwise.c */
void gpu_add_norm(struct backend *backend, float *x, const void *delta, const float *weight, float epsilon,
                  int n_rows, int width, void *out);
void gpu_pair_rows(struct backend *backend, const struct pair_layer *layer, const float *embeddings,
                   const void *hidden, void *out);
void gpu_gather_rows(struct backend *backend, const void *from, const int32_t *rows, int n_rows, int width,
                     void *to);

/* ops/sample.c */
size_t gpu_plan_sample(const struct workload *workload);
void gpu_sample(struct backend *backend, const struct sample_batch *batch, bool has_top);

/* ops/gdn.c */
size_t gpu_gdn_state_bytes(const struct backend *backend, const struct gdn_shape *shape);
void gpu_plan_gdn(const struct workload *workload, struct capacity *capacity);
/* Follows the listing of the spans. Returns where its lists end. */
void *gpu_list_gdn(struct gpu *gpu, const struct batch *batch, void *lists);
void gpu_gdn(struct backend *backend, const struct gdn_layer *layer, const void *in, void *out);

/* ops/kv_gather.c */
struct select_args;
size_t gpu_kv_page_bytes(const struct backend *backend, const struct attention_shape *shape);
/* Returns the bytes of its lists. */
size_t gpu_plan_gather(const struct gpu *gpu, const struct workload *workload, struct capacity *capacity);
/* Follows the listing of the spans. Returns where its lists end. */
void *gpu_list_gather(struct gpu *gpu, const struct batch *batch, void *lists);
struct page_memory gpu_page_memory(const struct gpu *gpu, void *pages, void *mapped, size_t page_bytes);
/* These do nothing in a pass that stages nothing. Attention's pages become those of the scratch; then, once
 * it has appended to them, the new tokens are stored and the old ones fetched. */
void gpu_redirect_attention(const struct gpu *gpu, struct attention_args *args);
void gpu_gather_pages(struct gpu *gpu, const struct attention_layer *layer);
void gpu_gather_keys(struct gpu *gpu, const struct index_layer *layer, struct select_args *select);

/* device/mapped.c */
size_t gpu_mappable_bytes(struct backend *backend, size_t n_wanted);
idem_status gpu_map(struct backend *backend, size_t n_bytes, struct mapping *out, idem_error *err);
void gpu_unmap(struct backend *backend, struct mapping *mapping);
void gpu_move_mapped(struct backend *backend, void *to, void *from, size_t n_bytes, bool exchanges);

/* ops/attention.c */
/* Returns the bytes of scratch that it needs. */
size_t gpu_plan_attention(const struct gpu *gpu, const struct workload *workload, struct capacity *capacity);
/* Lists the pass's items, and after them those that attention_fold finishes. Sets the pass's counts. */
void gpu_list_attention(struct gpu *gpu, const struct batch *batch, struct attention_item *items);
void gpu_append_kv(struct backend *backend, const struct attention_layer *layer, const void *in);
void gpu_attention(struct backend *backend, const struct attention_layer *layer, const void *in, void *out);

/* ops/qsa.c */
/* The rows at the start of a span that see every token. */
int gpu_dense_rows(const struct gpu *gpu, const struct span *span);
size_t gpu_plan_sparse(const struct gpu *gpu, const struct workload *workload, struct capacity *capacity);
void gpu_index(struct backend *backend, const struct index_layer *layer, void *in);
void gpu_select_blocks(struct backend *backend, const struct index_layer *layer, const void *queries,
                       int32_t *selected, float *scores, int score_stride);
/* Attends for the other rows, whose queries have been prepared. */
void gpu_attend_sparsely(struct gpu *gpu, const struct attention_args *dense, const int32_t *selected);

/* ops/hc.c */
size_t gpu_plan_hc(const struct workload *workload);
void gpu_hc_spread(struct backend *backend, const float *x, int n_rows, float *streams);
void gpu_hc_add_norm(struct backend *backend, float *streams, const void *delta, const float *low,
                     const float *weight, float epsilon, int n_rows, void *normed);
void gpu_hc_down(struct backend *backend, const struct matrix *down, const void *normed, int n_rows,
                 float *low);
void gpu_hc_mix(struct backend *backend, const struct matrix *up, const float *low, const void *normed,
                int n_rows, void *out);
void gpu_ple(struct backend *backend, const struct ple_layer *layer, void *in, float *streams);

/* ops/tower.c */
size_t gpu_tower_heads_bytes(const struct backend *backend, const struct tower_shape *shape, int n_patches);
void gpu_unpack_pixels(struct backend *backend, const uint8_t *pixels, int n_rows, void *out);
void gpu_add_places(struct backend *backend, const float *table, struct patch_range range, int width,
                    float *x);
void gpu_add_layer_norm(struct backend *backend, const struct layer_norm *norm, float *x, const void *delta,
                        int n_rows, void *out);
void gpu_gelu(struct backend *backend, void *rows, const float *bias, int n_rows, int width, bool is_exact);
void gpu_split_heads(struct backend *backend, const struct tower_layer *layer, const void *in,
                     struct patch_range range);
void gpu_tower_attention(struct backend *backend, const struct tower_layer *layer, int n_patches, void *out);

/* device/timing.c */
void gpu_mark(struct backend *backend, const char *stage);
void gpu_collect_marks(struct gpu *gpu);
void gpu_release_marks(struct gpu *gpu);

#endif
