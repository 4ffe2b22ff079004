/* The products of fp8 math, on Hopper. Which kernel multiplies, and which quantizes, decides speed only. */
#ifndef IDEM_BACKEND_GPU_MATMUL_FP8_H
#define IDEM_BACKEND_GPU_MATMUL_FP8_H

#include "args/fp8.h"
#include "backend/gpu/weights/experts.h"

/* ---- fp8_inputs.c. A *twin* is the quantized form of announced activations. ---- */

size_t fp8_rows_bytes(int n_rows, int n_cols);
struct fp8_rows fp8_rows_in(uint8_t *memory, int n_rows, int n_cols);
/* Of one twin, and of the scratch that an input takes which was not announced. */
size_t fp8_plan_twin(const struct gpu *gpu, const struct workload *workload);
void gpu_announce(struct backend *backend, const void *rows, const struct matrix *reader);
/* Passes that start so take the same memory for each twin, and can be replayed. */
void fp8_forget_twins(struct gpu *gpu);
/* For a kernel that is about to write all these rows, and will write their twin if they have one. */
struct fp8_rows fp8_twin_to_write(struct gpu *gpu, const void *rows, int n_rows, int n_cols);
/* The twin, which is made now if it has not been; or else the same in `room`. */
struct fp8_rows fp8_input(struct gpu *gpu, const h16 *in, int n_rows, int n_cols, uint8_t *room);

/* ---- fp8.c ---- */

/* A matrix's fp8 parts. */
void fp8_multiply(struct gpu *gpu, const struct matrix *matrix, const h16 *in, int n_rows, h16 *out);
int fp8_expert_rows(int mean_rows); /* of a tile */
/* The arguments have their routing, which has tiles of that height, and `in`, `twin` and `out`. */
void fp8_multiply_experts(struct gpu *gpu, struct fp8_args args, const struct experts *experts, bool swiglu);

#endif
