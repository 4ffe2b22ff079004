/* Shaping a launch of the product for few rows (kernels/portable/quant/gemv.c). It decides speed only. */
#ifndef IDEM_BACKEND_GPU_MATMUL_GEMV_H
#define IDEM_BACKEND_GPU_MATMUL_GEMV_H

#include "args/gemv.h"
#include "backend/gpu/weights/experts.h"

/* These add jobs to arguments that started as zeros, and that must have room for them. */

/* The parts of a packed matrix whose bits are set in `parts`, or all of a dense one. Returns the last job. */
struct gemv_job *gemv_add_matrix(struct gemv_args *args, const struct matrix *matrix, unsigned parts,
                                 const h16 *in, struct product_out out);
/* A SwiGLU of the experts' gate and up, or their down-projection. `args` has the routing and the table. */
void gemv_add_experts(struct gemv_args *args, const struct experts *experts, enum gemv_form form,
                      const h16 *in, struct product_out out);

/* The height of the kernel's tile for groups of up to n_rows. */
int gemv_tile_rows(const struct gpu *gpu, int n_rows);
/* Do the jobs' strips fit a block's shared memory? Those of one plain product always do. */
bool gemv_fits(const struct gpu *gpu, struct gemv_args *args, int n_rows);
/* No job has a group of more than n_rows. */
void gemv_launch(struct gpu *gpu, struct gemv_args *args, int n_rows);

#endif
