#include "check/harness/reference.h"

#include <math.h>

double reference_sigmoid(double x) { return 1 / (1 + exp(-x)); }

static double softplus(double x) { return x > 20 ? x : log1p(exp(x)); }

double reference_silu(double x) { return x * reference_sigmoid(x); }

static double dot(const double *a, const double *b, int n) {
    double sum = 0;
    for (int i = 0; i < n; i++) sum += a[i] * b[i];
    return sum;
}

struct estimate reference_dot(const float *a, const float *b, int n) {
    struct estimate sum = {0, 0};
    for (int i = 0; i < n; i++) {
        double product = (double)a[i] * b[i];
        sum.value += product;
        sum.scale += fabs(product);
    }
    return sum;
}

double reference_inverse_rms(const float *x, int n, double epsilon) {
    return 1 / sqrt(reference_dot(x, x, n).value / n + epsilon);
}

double reference_sum_exp(const float *logits, int n_vocab, double max) {
    double sum = 0;
    for (int i = 0; i < n_vocab; i++) sum += exp(logits[i] - max);
    return sum;
}

static bool ranks_before(const float *logits, int a, int b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
}

int reference_next_best(const float *logits, int n_vocab, int previous) {
    int best = -1;
    for (int id = 0; id < n_vocab; id++)
        if ((previous < 0 || ranks_before(logits, previous, id)) &&
            (best < 0 || ranks_before(logits, id, best)))
            best = id;
    return best;
}

/* ---- Gated DeltaNet ---- */

enum { D = GDN_HEAD_SIZE };

static void convolve(const struct gdn_shape *shape, const float *conv, const float *in, int first_channel,
                     double earlier[D][GDN_CONV_TAPS], double out[D]) {
    for (int i = 0; i < D; i++) {
        double sum = 0;
        for (int tap = 0; tap < GDN_CONV_TAPS; tap++) {
            earlier[i][tap] = tap + 1 < GDN_CONV_TAPS ? earlier[i][tap + 1] : in[first_channel + i];
            sum += conv[tap * gdn_conv_width(shape) + first_channel + i] * earlier[i][tap];
        }
        out[i] = reference_silu(sum);
    }
}

static void set_length(double x[D], double length) {
    double factor = length / sqrt(dot(x, x, D) + 1e-6);
    for (int i = 0; i < D; i++) x[i] *= factor;
}

/* Returns the mean square of the new state. */
static double delta_rule(double state[restrict D][D], double decay, double beta, const double q[D],
                         const double k[D], const double v[D], double o[restrict D]) {
    double u[D] = {0}, squares[D] = {0}, total = 0;
    for (int i = 0; i < D; i++)
        for (int j = 0; j < D; j++) u[j] += state[i][j] * k[i];
    for (int j = 0; j < D; j++) u[j] = beta * (v[j] - decay * u[j]);
    for (int i = 0; i < D; i++)
        for (int j = 0; j < D; j++) {
            state[i][j] = decay * state[i][j] + k[i] * u[j];
            o[j] += state[i][j] * q[i];
            squares[j] += state[i][j] * state[i][j];
        }
    for (int j = 0; j < D; j++) total += squares[j];
    return total / (D * D);
}

void reference_gdn(const struct gdn_shape *shape, const struct gdn_layer *layer, int head, const float *in,
                   struct gdn_head *memory, struct estimate out[GDN_HEAD_SIZE]) {
    int n_keys = shape->n_key_heads;
    int key_head = shape->tiled ? head % n_keys : head / (shape->n_value_heads / n_keys);
    const float *z = in + gdn_conv_width(shape), *b = z + gdn_output_width(shape),
                *a = b + shape->n_value_heads;
    double q[D], k[D], v[D], o[D] = {0};
    convolve(shape, layer->conv, in, key_head * D, memory->earlier[0], q);
    convolve(shape, layer->conv, in, (n_keys + key_head) * D, memory->earlier[1], k);
    convolve(shape, layer->conv, in, (2 * n_keys + head) * D, memory->earlier[2], v);
    set_length(q, 1 / sqrt(D));
    set_length(k, 1);
    double decay = exp(layer->decay[head] * softplus((double)a[head] + layer->dt_bias[head]));
    double state_square = delta_rule(memory->state, decay, reference_sigmoid(b[head]), q, k, v, o);

    /* Where q is nearly orthogonal to the state, o is small by cancellation but its error is not, and the
     * norm magnifies that error: by the size of o for a q of random direction, over its true size. */
    double square = dot(o, o, D) / D + layer->epsilon;
    double magnification = sqrt(1 + state_square / D / square);
    for (int j = 0; j < D; j++) {
        double normed = o[j] / sqrt(square), opening = z[head * D + j];
        double gate =
            layer->norm[j] * (shape->sigmoid_gate ? reference_sigmoid(opening) : reference_silu(opening));
        out[j] = (struct estimate){normed * gate, magnification * (1 + fabs(normed)) * fabs(gate)};
    }
}

/* ---- Attention ---- */

void reference_norm_and_turn(const struct attention_shape *shape, const struct attention_layer *layer,
                             const float *weight, int position, const float *in, double *out) {
    int half = shape->rope_size / 2;
    double factor = reference_inverse_rms(in, shape->head_size, layer->epsilon);
    for (int i = 0; i < shape->head_size; i++) out[i] = weight ? in[i] * factor * weight[i] : in[i];
    const float *turns = layer->rope + (size_t)position * (size_t)shape->rope_size;
    for (int i = 0; i < half; i++) {
        double x = out[i], y = out[i + half], cosine = turns[2 * i], sine = turns[2 * i + 1];
        out[i] = x * cosine - y * sine;
        out[i + half] = y * cosine + x * sine;
    }
}

void reference_key_value(const struct attention_shape *shape, const struct attention_layer *layer,
                         int kv_head, int position, const float *in, double *key_value) {
    int size = shape->head_size;
    const float *key = in + attention_query_width(shape) + kv_head * size;
    reference_norm_and_turn(shape, layer, layer->k_norm, position, key, key_value);
    for (int i = 0; i < size; i++) key_value[size + i] = key[shape->n_kv_heads * size + i];
}

void reference_attention(const struct attention_shape *shape, const struct attention_layer *layer, int head,
                         int position, const float *in, const double *key_values, struct estimate *out) {
    int size = shape->head_size;
    const float *query = in + head * size * (shape->gated ? 2 : 1);
    double q[MAX_HEAD_SIZE] = {0}, sums[MAX_HEAD_SIZE] = {0}, squares[MAX_HEAD_SIZE] = {0}, total = 0;
    reference_norm_and_turn(shape, layer, layer->q_norm, position, query, q);
    int n_blocks = (position + 1) / QSA_BLOCK;
    int n_hidden = layer->selected ? MAX(n_blocks - shape->n_kept_blocks, 0) * QSA_BLOCK : 0;
    for (int seen = 0; seen <= position - n_hidden; seen++) {
        bool listed = n_hidden && seen / QSA_BLOCK < shape->n_kept_blocks;
        int s = listed ? layer->selected[seen / QSA_BLOCK] * QSA_BLOCK + seen % QSA_BLOCK : seen + n_hidden;
        const double *key_value = key_values + (size_t)s * 2 * (size_t)size;
        double weight = exp(dot(q, key_value, size) / sqrt(size)); /* f64 has room for scores up to 350 */
        total += weight;
        for (int i = 0; i < size; i++) {
            double term = weight * key_value[size + i];
            sums[i] += term;
            squares[i] += term * term;
        }
    }
    /* The keys' weights err independently, so their errors add in squares. */
    for (int i = 0; i < size; i++) {
        double factor = (shape->gated ? reference_sigmoid(query[size + i]) : 1) / total;
        out[i] = (struct estimate){sums[i] * factor, (sqrt(squares[i]) + fabs(sums[i])) * factor};
    }
}
