#include "model/load/random_types.h"

static bool fits(enum tensor_type type, struct weight weight) {
    return weight.n_cols % type_info(type)->block_values == 0;
}

static bool is_below_five_bits(enum tensor_type type) {
    return 8 * type_info(type)->block_bytes < 5 * type_info(type)->block_values;
}

/* llama.cpp's Q4_K_M gives more bits to the head, and to the value and down projections of the first and last
 * eighth of the layers and of every third layer between. */
static enum tensor_type mixed_type(const idem_model *model, struct type_mix mix, struct weight weight) {
    int n_layers = model->config.n_layers, past_start = weight.layer - n_layers / 8;
    bool fine = weight.role == (model->tied ? ROLE_EMBEDDING : ROLE_HEAD);
    if (weight.role == ROLE_GDN_QKV || weight.role == ROLE_V || weight.role == ROLE_FFN_DOWN ||
        weight.role == ROLE_EXPERT_DOWN || weight.role == ROLE_SHARED_DOWN)
        fine = past_start < 0 || past_start % 3 == 2 || weight.layer >= 7 * n_layers / 8;
    return fine ? mix.fine_type : mix.type;
}

static bool is_router(enum role role) { return role == ROLE_ROUTER || role == ROLE_SHARED_SHARE; }

static bool is_indexer(enum role role) { return role == ROLE_INDEX_Q || role == ROLE_INDEX_K; }

/* The few rows that Flash-Next's files never quantize. */
static bool is_delicate(enum role role) {
    return is_router(role) || role == ROLE_MIXER_HC_INJECT || role == ROLE_FFN_HC_INJECT ||
           role == ROLE_GDN_A || role == ROLE_GDN_B;
}

/* ISTA-DASLab's GSQ-RCO file of that name changes types from layer to layer. These cycles have its types, and
 * come to its size. */
static enum tensor_type flash_next_iq3_s(struct weight weight) {
    static const enum tensor_type EXPERTS_IN[] = {TYPE_IQ3_S, TYPE_IQ3_XXS, TYPE_IQ3_S, TYPE_IQ4_XS,
                                                  TYPE_IQ3_S, TYPE_IQ2_S,   TYPE_IQ3_S, TYPE_IQ3_XXS};
    static const enum tensor_type OTHERS[] = {TYPE_IQ4_XS, TYPE_Q5_K, TYPE_IQ3_S, TYPE_Q4_K, TYPE_Q6_K};
    enum role role = weight.role;
    if (is_delicate(role) || is_indexer(role) || role >= ROLE_DRAFT_HC_NORM ||
        (role >= ROLE_MIXER_HC_NORM && role <= ROLE_FINAL_HC_UP))
        return TYPE_BF16;
    if (role == ROLE_HEAD) return TYPE_Q6_K;
    if (role == ROLE_EXPERT_DOWN) return weight.layer % 2 ? TYPE_Q2_0 : TYPE_IQ4_NL;
    if (is_routed(role)) return EXPERTS_IN[weight.layer % (int)COUNT_OF(EXPERTS_IN)];
    enum tensor_type type = OTHERS[(weight.layer + 1) % (int)COUNT_OF(OTHERS)];
    return fits(type, weight) ? type : TYPE_IQ4_NL;
}

/* As in Unsloth's files: the name is that of the experts. */
static enum tensor_type flash_next_type(const idem_model *model, struct type_mix mix, struct weight weight) {
    if (weight.role == ROLE_NGRAM_TABLE) return is_below_five_bits(mix.type) ? TYPE_IQ4_NL : TYPE_Q8_0;
    if (mix.type == TYPE_IQ3_S) return flash_next_iq3_s(weight);
    if (is_delicate(weight.role)) return TYPE_F32;
    if (is_indexer(weight.role)) return TYPE_BF16;
    if (!is_routed(weight.role)) return TYPE_Q8_0;
    enum tensor_type type = mixed_type(model, mix, weight);
    if (fits(type, weight)) return type;
    return type == TYPE_Q4_K ? TYPE_Q5_1 : is_below_five_bits(type) ? TYPE_IQ4_NL : TYPE_Q8_0;
}

/* As in Qwen's FP8 files, where Flash-Next has only its routed experts in that type. */
static bool is_in_checkpoint_type(const idem_model *model, enum role role) {
    if (model->config.hc.width || is_routed(role)) return is_routed(role);
    return role >= ROLE_GDN_QKV && role <= ROLE_SHARED_DOWN && !is_delicate(role);
}

enum tensor_type random_weight_type(const idem_model *model, struct type_mix mix, struct weight weight) {
    if (mix.type >= GGUF_TYPE_LIMIT)
        return is_in_checkpoint_type(model, weight.role) && fits(mix.type, weight) ? mix.type : TYPE_BF16;
    if (type_is_float(mix.type)) return mix.type;
    if (model->config.hc.width) return flash_next_type(model, mix, weight);
    if (is_router(weight.role)) return TYPE_F32;
    enum tensor_type type = mixed_type(model, mix, weight);
    /* Rows that are not whole blocks: tiny-plain's attention output, which is 384 wide. */
    return fits(type, weight) ? type : TYPE_Q8_0;
}
