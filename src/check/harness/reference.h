/* The operations in f64, written as their definitions. They share no code with any back end, and may use
 * libm: no result is made from them. Besides its value, each gives the scale to which the rounding errors of
 * a sound implementation are proportional. All pointers are host pointers. */
#ifndef IDEM_CHECK_HARNESS_REFERENCE_H
#define IDEM_CHECK_HARNESS_REFERENCE_H

#include "backend/backend.h"

enum { MAX_HEAD_SIZE = 256 };

struct estimate {
    double value, scale;
};

double reference_sigmoid(double x);
double reference_silu(double x);
/* 1 / sqrt(mean(x^2) + epsilon) */
double reference_inverse_rms(const float *x, int n, double epsilon);
/* The scale is the sum of the products' magnitudes. */
struct estimate reference_dot(const float *a, const float *b, int n);
/* Of finite logits. */
double reference_sum_exp(const float *logits, int n_vocab, double max);
/* The id that ranks next after `previous`, or the best one if that is -1. */
int reference_next_best(const float *logits, int n_vocab, int previous);

/* One value head of one sequence. Zeroed, it is at position 0. */
struct gdn_head {
    double state[GDN_HEAD_SIZE][GDN_HEAD_SIZE];      /* [key][value] */
    double earlier[3][GDN_HEAD_SIZE][GDN_CONV_TAPS]; /* the last inputs of q, k and v, oldest first */
};

/* Advances value head `head` over one input row, by the token-serial recurrence. */
void reference_gdn(const struct gdn_shape *shape, const struct gdn_layer *layer, int head, const float *in,
                   struct gdn_head *memory, struct estimate out[GDN_HEAD_SIZE]);

/* One head: the norm, unless `weight` is NULL, and then rope. */
void reference_norm_and_turn(const struct attention_shape *shape, const struct attention_layer *layer,
                             const float *weight, int position, const float *in, double *out);
/* From an input row: the key of a KV head, normed and turned, and then its value. */
void reference_key_value(const struct attention_shape *shape, const struct attention_layer *layer,
                         int kv_head, int position, const float *in, double *key_value);
/* One head of one row. key_values is [position + 1][2][head_size], of the head's own KV head. In
 * sparse attention, layer->selected is the row's own list. */
void reference_attention(const struct attention_shape *shape, const struct attention_layer *layer, int head,
                         int position, const float *in, const double *key_values, struct estimate *out);

#endif
