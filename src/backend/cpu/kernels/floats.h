/* Defines the table that FLOAT_KERNELS names, over the lanes header that was included before. */
#ifndef IDEM_BACKEND_CPU_KERNELS_FLOATS_H
#define IDEM_BACKEND_CPU_KERNELS_FLOATS_H

#include "backend/cpu/kernels/convert.h"
#include "backend/cpu/kernels/product.h"
#include "backend/cpu/kernels/recurrence.h"
#include "backend/cpu/kernels/rowwise.h"
#include "backend/cpu/kernels/softmax.h"

const struct float_kernels FLOAT_KERNELS = {
    .norm = norm,
    .centre = centre,
    .add = add,
    .add_scaled = add_scaled,
    .add_products = add_products,
    .dot = dot,
    .sigmoid = sigmoid,
    .scaled_silu = scaled_silu,
    .gelu = gelu,
    .hc_mix = hc_mix,
    .swiglu = swiglu,
    .gate = apply_gate,
    .log_sum = log_sum,
    .widen = widen,
    .expand = expand,
    .round = round_values,
    .quantize = quantize,
    .product = multiply,
    .gdn = gdn,
    .attend = attend,
    .fold = fold,
};

#endif
