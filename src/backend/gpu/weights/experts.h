/* Routed experts on a card, and the grouped product that multiplies them.
 *
 * An expert is one *record*: the strips (kernels/args/quant.h) of its gate, up and down matrices, end to end.
 * In fp8 math its strips may be units (kernels/args/fp8.h).
 * Kernels find records through a table of pointers. */
#ifndef IDEM_BACKEND_GPU_WEIGHTS_EXPERTS_H
#define IDEM_BACKEND_GPU_WEIGHTS_EXPERTS_H

#include "args/grouped.h"
#include "backend/gpu/weights/matrix.h"

enum { EXPERT_GATE, EXPERT_UP, EXPERT_DOWN, EXPERT_MATRICES };

struct packed_part {
    int type, n_strips, n_cols;
    size_t offset, strip_bytes;
};

struct experts {
    struct moe_shape shape;
    struct packed_part parts[EXPERT_MATRICES];
    size_t record_bytes;
    bool has_units, has_row_scales;
    uint8_t *records;            /* on the card, with the table after them; NULL if they are offloaded */
    const uint8_t *const *table; /* [n_experts] */
};

/* experts.c */
struct experts experts_layout(const struct backend *backend,
                              const struct experts_spec *spec); /* all but the pointers */
/* Writes every record in host memory, with all threads. */
void gpu_pack_experts(struct gpu *gpu, const struct experts_spec *spec, struct narrowing *narrowing,
                      uint8_t *to);
size_t gpu_experts_bytes(const struct backend *backend, const struct experts_spec *spec);
idem_status gpu_experts_open(struct backend *backend, const struct experts_spec *spec, struct experts **out,
                             idem_error *err);
void gpu_experts_close(struct backend *backend, struct experts *experts);

/* ops/moe.c */
size_t gpu_plan_moe(const struct gpu *gpu, const struct workload *workload); /* scratch bytes */
void gpu_moe(struct backend *backend, const struct experts *experts, const float *routes, const void *in,
             int n_rows, void *out, const struct product_call *shared);

/* matmul/grouped.c. A wave's two strips come from `first` and `second`, which may be one. */
/* Puts a part's rings and codebook at `start` in shared memory, and returns where they end. Part 0 comes
 * first. */
int gpu_place_part(struct grouped_args *args, int index, const struct packed_part *from, int ring_bytes,
                   int start);
/* The height of the tiles for groups of up to n_rows: a multiple of GROUPED_ROW_STEP. */
int gpu_grouped_rows(const struct gpu *gpu, const struct packed_part *first, const struct packed_part *second,
                     int n_rows);
/* Completes the arguments with their parts and stages, and launches them. */
void gpu_portable_grouped(struct gpu *gpu, struct grouped_args args, const struct packed_part *first,
                          const struct packed_part *second);

/* matmul/grouped_hopper.c: the same for experts, with tiles of any multiple of TILE up to
 * HOPPER_GROUPED_ROWS. */
int gpu_hopper_grouped_rows(const struct gpu *gpu, const struct packed_part *first,
                            const struct packed_part *second, int n_rows);
void gpu_hopper_grouped(struct gpu *gpu, struct grouped_args args, const struct packed_part *first,
                        const struct packed_part *second);

/* matmul/int8.c: the same in int8 math, for any number of rows. Two parts make a SwiGLU. `scratch` holds
 * gpu_int8_input_bytes for all the routing's tiles, each of at least INT8_TILE_STEP * TILE rows. */
int gpu_int8_expert_rows(const struct gpu *gpu, const struct packed_part *first,
                         const struct packed_part *second, int n_rows);
void gpu_int8_experts(struct gpu *gpu, struct grouped_args given, const struct packed_part *first,
                      const struct packed_part *second, void *scratch);

#endif
