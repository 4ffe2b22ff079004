#include "support/small_model.h"

#include <stdio.h>
#include <string.h>

#include "base/random.h"
#include "formats/quant/types.h"

enum { ALIGNMENT = 32 };

/* ---- Tensors ---- */

/* A layer has the tensors of each part that it is made of. */
enum part {
    OUTSIDE = 1 << 0,
    FINAL_NORM = 1 << 1,
    FINAL_STREAMS = 1 << 2,
    NORMS = 1 << 3,
    HC_WIDTH = 1 << 4,
    NGRAMS = 1 << 5,
    GDN = 1 << 6,
    PLAIN = 1 << 7,
    GATED = 1 << 8,
    HEAD_NORMS = 1 << 9,
    INDEXER = 1 << 10,
    DENSE = 1 << 11,
    EXPERTS = 1 << 12
};

/* Sizes that follow from the family: the hidden size, all the streams, a head, and a head with its gate. */
enum { H = -1, ALL_H = -2, HEAD = -3, GATED_HEAD = -4 };
enum { N_EXPERTS = 3, I64 = -1 };

const int64_t SMALL_NGRAM_CONSTANTS[7] = {3, 5, 7, 3, 5, 0, 3}; /* multipliers, rows and first rows */

#define HYPER(part, gguf, safetensors)                                                                       \
    {part, gguf "_norm.weight", safetensors ".hc_norm.weight", 1, 1, ALL_H},                                 \
        {part, gguf "_down.weight", safetensors ".input_mix_weight_down.weight", 1, 8, ALL_H}, {             \
        part, gguf "_up.weight", safetensors ".input_mix_weight_up.weight", 1, ALL_H, 8                      \
    }

static const struct {
    size_t parts;
    const char *gguf, *safetensors; /* NULL where the format has no such tensor */
    int n_stacked, n_rows, n_cols;  /* n_stacked is I64 for a list of integers */
} TENSORS[] = {
    {NGRAMS, NULL, "ple.ple_embedding.layer_multipliers", I64, 1, 3},
    {NGRAMS, NULL, "ple.ple_embedding.ngram_heads_vocab_sizes", I64, 1, 2},
    {NGRAMS, NULL, "ple.ple_embedding.ngram_heads_offsets", I64, 1, 2},
    {NGRAMS, NULL, "ple.ple_embedding.ngram_embedding.shard_0.weight", 1, 5, 32},
    {NGRAMS, NULL, "ple.ple_embedding.ngram_embedding.shard_1.weight", 1, 3, 32},
    {NGRAMS, "ple_key.weight", "ple.key_proj.weight", 1, ALL_H, 64},
    {NGRAMS, "ple_value.weight", "ple.value_proj.weight", 1, H, 64},
    {NGRAMS, "ple_norm_key.weight", "ple.norm_key.weight", 1, 1, ALL_H},
    {NGRAMS, "ple_norm_query.weight", "ple.norm_query.weight", 1, 1, ALL_H},
    {NGRAMS, "ple_norm_conv.weight", "ple.norm_conv.weight", 1, 1, ALL_H},
    {NGRAMS, "ple_conv1d.weight", "ple.conv1d.weight", 1, ALL_H, 4},
    {OUTSIDE, "token_embd.weight", "embed_tokens.weight", 1, SMALL_VOCAB, H},
    {FINAL_NORM, "output_norm.weight", "norm.weight", 1, 1, H},
    HYPER(FINAL_STREAMS, "output_hc", "hyper_connection_mixer"),
    {FINAL_STREAMS, "per_layer_token_embd.weight", NULL, 1, 8, 32},
    {NORMS, "attn_norm.weight", "input_layernorm.weight", 1, 1, H},
    {NORMS, "post_attention_norm.weight", "post_attention_layernorm.weight", 1, 1, H},
    HYPER(HC_WIDTH, "hc_attn", "attn_hyper_connection"),
    HYPER(HC_WIDTH, "hc_ffn", "mlp_hyper_connection"),
    {HC_WIDTH, "hc_attn_inject.weight", "attn_hyper_connection.block_inject_weight.weight", 1, 4, ALL_H},
    {HC_WIDTH, "hc_ffn_inject.weight", "mlp_hyper_connection.block_inject_weight.weight", 1, 4, ALL_H},
    {GDN, "attn_qkv.weight", "linear_attn.in_proj_qkv.weight", 1, 384, H},
    {GDN, "attn_gate.weight", "linear_attn.in_proj_z.weight", 1, 128, H},
    {GDN, "ssm_beta.weight", "linear_attn.in_proj_b.weight", 1, 1, H},
    {GDN, "ssm_alpha.weight", "linear_attn.in_proj_a.weight", 1, 1, H},
    {GDN, "ssm_conv1d.weight", "linear_attn.conv1d.weight", 1, 384, 4},
    {GDN, "ssm_a", "linear_attn.A_log", 1, 1, 1},
    {GDN, "ssm_dt.bias", "linear_attn.dt_bias", 1, 1, 1},
    {GDN, "ssm_norm.weight", "linear_attn.norm.weight", 1, 1, 128},
    {GDN, "ssm_out.weight", "linear_attn.out_proj.weight", 1, H, 128},
    {GATED, "attn_q.weight", "self_attn.q_proj.weight", 1, GATED_HEAD, H},
    {PLAIN, "attn_q.weight", "self_attn.q_proj.weight", 1, HEAD, H},
    {PLAIN | GATED, "attn_k.weight", "self_attn.k_proj.weight", 1, HEAD, H},
    {PLAIN | GATED, "attn_v.weight", "self_attn.v_proj.weight", 1, HEAD, H},
    {PLAIN | GATED, "attn_output.weight", "self_attn.o_proj.weight", 1, H, HEAD},
    {HEAD_NORMS, "attn_q_norm.weight", "self_attn.q_norm.weight", 1, 1, HEAD},
    {HEAD_NORMS, "attn_k_norm.weight", "self_attn.k_norm.weight", 1, 1, HEAD},
    {INDEXER, "indexer.q_proj.weight", NULL, 1, 512, H},
    {INDEXER, "indexer.k_proj.weight", NULL, 1, 128, H},
    {INDEXER, NULL, "self_attn.indexer.index_qk_proj.weight", 1, 640, H},
    {INDEXER, "indexer.q_norm.weight", "self_attn.indexer.q_layernorm.weight", 1, 1, 128},
    {INDEXER, "indexer.k_norm.weight", "self_attn.indexer.k_layernorm.weight", 1, 1, 128},
    {DENSE, "ffn_gate.weight", "mlp.gate_proj.weight", 1, 32, H},
    {DENSE, "ffn_up.weight", "mlp.up_proj.weight", 1, 32, H},
    {DENSE, "ffn_down.weight", "mlp.down_proj.weight", 1, H, 32},
    {EXPERTS, "ffn_gate_inp.weight", "mlp.gate.weight", 1, N_EXPERTS, H},
    {EXPERTS, "ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight", 1, 1, H},
    {EXPERTS, "ffn_gate_shexp.weight", "mlp.shared_expert.gate_proj.weight", 1, 32, H},
    {EXPERTS, "ffn_up_shexp.weight", "mlp.shared_expert.up_proj.weight", 1, 32, H},
    {EXPERTS, "ffn_down_shexp.weight", "mlp.shared_expert.down_proj.weight", 1, H, 32},
    {EXPERTS, "ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj", N_EXPERTS, 64, H},
    {EXPERTS, "ffn_down_exps.weight", "mlp.experts.down_proj", N_EXPERTS, H, 32},
};

/* The first layer is the only one, or GDN. */
static const struct family {
    const char *architecture, *model_type;
    uint32_t hidden_size, head_size;
    unsigned outside, layers[2];
} FAMILIES[] = {
    [SMALL_HYBRID] = {"qwen35",
                      "qwen3_5_text",
                      8,
                      64,
                      OUTSIDE | FINAL_NORM,
                      {NORMS | GDN | DENSE, NORMS | GATED | HEAD_NORMS | DENSE}},
    [SMALL_QWEN3] = {"qwen3", "qwen3", 8, 64, OUTSIDE | FINAL_NORM, {NORMS | PLAIN | HEAD_NORMS | DENSE}},
    [SMALL_LLAMA] = {"llama", "llama", 8, 64, OUTSIDE | FINAL_NORM, {NORMS | PLAIN | DENSE}},
    [SMALL_MOE] = {"qwen35moe",
                   "qwen3_5_moe_text",
                   32,
                   64,
                   OUTSIDE | FINAL_NORM,
                   {NORMS | GDN | EXPERTS, NORMS | GATED | HEAD_NORMS | EXPERTS}},
    [SMALL_NEXT] = {"qwen4exp",
                    "qwen4_exp_text",
                    32,
                    256,
                    OUTSIDE | FINAL_STREAMS,
                    {HC_WIDTH | NGRAMS | GDN | EXPERTS, HC_WIDTH | GATED | HEAD_NORMS | INDEXER | EXPERTS}},
};

static uint32_t count_layers(const struct family *family) { return family->layers[1] ? 2 : 1; }

static size_t size_in(const struct family *family, int size) {
    switch (size) {
    case H: return family->hidden_size;
    case ALL_H: return 4 * (size_t)family->hidden_size;
    case HEAD: return family->head_size;
    case GATED_HEAD: return 2 * (size_t)family->head_size;
    default: return (size_t)size;
    }
}

size_t small_tensors(enum small_family family_id, enum small_format format,
                     struct small_tensor tensors[SMALL_MAX_TENSORS]) {
    static const char *const PREFIXES[][3] = {
        [SMALL_GGUF] = {"blk.0.", "blk.1.", ""},
        [SMALL_SAFETENSORS] = {"model.layers.0.", "model.layers.1.", "model."}};
    const struct family *family = &FAMILIES[family_id];
    const unsigned places[] = {family->layers[0], family->layers[1], family->outside};
    size_t count = 0;
    for (size_t place = 0; place < COUNT_OF(places); place++) {
        for (size_t i = 0; i < COUNT_OF(TENSORS); i++) {
            const char *name = format == SMALL_GGUF ? TENSORS[i].gguf : TENSORS[i].safetensors;
            if (!name || !(TENSORS[i].parts & places[place])) continue;
            struct small_tensor *tensor = &tensors[count++];
            *tensor = (struct small_tensor){.is_i64 = TENSORS[i].n_stacked == I64,
                                            .n_stacked = (size_t)MAX(TENSORS[i].n_stacked, 1),
                                            .n_rows = size_in(family, TENSORS[i].n_rows),
                                            .n_cols = size_in(family, TENSORS[i].n_cols)};
            snprintf(tensor->name, sizeof tensor->name, "%s%s", PREFIXES[format][place], name);
            tensor->n_bytes = (tensor->is_i64 ? 8 : 2) * tensor->n_stacked * tensor->n_rows * tensor->n_cols;
        }
    }
    return count;
}

void small_data(struct buffer *file, size_t n_bytes) {
    for (size_t at = 0; at < n_bytes; at += 8)
        buffer_append(file, &(uint64_t){random_bits(1, at) & 0x3F3F3F3F3F3F3F3F}, MIN(8, n_bytes - at));
}

/* ---- GGUF ---- */

enum { GGUF_U32 = 4, GGUF_F32 = 6, GGUF_STRING = 8, GGUF_ARRAY = 9, GGUF_I64 = 11 };

static void put(struct buffer *file, uint64_t value, size_t n_bytes) { buffer_append(file, &value, n_bytes); }

static void put_string(struct buffer *file, const char *text) {
    put(file, strlen(text), 8);
    buffer_append_text(file, text);
}

static void put_key(struct small_keys *keys, const char *prefix, const char *name, uint32_t type) {
    put(&keys->bytes, strlen(prefix) + 1 + strlen(name), 8);
    buffer_printf(&keys->bytes, "%s.%s", prefix, name);
    put(&keys->bytes, type, 4);
    keys->count++;
}

void small_key_u32(struct small_keys *keys, const char *prefix, const char *name, uint32_t value) {
    put_key(keys, prefix, name, GGUF_U32);
    put(&keys->bytes, value, 4);
}

void small_key_f32(struct small_keys *keys, const char *prefix, const char *name, float value) {
    put_key(keys, prefix, name, GGUF_F32);
    buffer_append(&keys->bytes, &value, sizeof value);
}

void small_key_text(struct small_keys *keys, const char *prefix, const char *name, const char *text) {
    put_key(keys, prefix, name, GGUF_STRING);
    put_string(&keys->bytes, text);
}

static void put_array(struct small_keys *keys, const char *prefix, const char *name, uint32_t type,
                      size_t count) {
    put_key(keys, prefix, name, GGUF_ARRAY);
    put(&keys->bytes, type, 4);
    put(&keys->bytes, count, 8);
}

static void put_i64s(struct small_keys *keys, const char *prefix, const char *name, const int64_t *values,
                     size_t n_values) {
    put_array(keys, prefix, name, GGUF_I64, n_values);
    buffer_append(&keys->bytes, values, n_values * sizeof *values);
}

void small_key_u32s(struct small_keys *keys, const char *prefix, const char *name, const uint32_t *values,
                    size_t n_values) {
    put_array(keys, prefix, name, GGUF_U32, n_values);
    buffer_append(&keys->bytes, values, n_values * sizeof *values);
}

void small_key_texts(struct small_keys *keys, const char *prefix, const char *name, const char *const *texts,
                     size_t n_texts) {
    put_array(keys, prefix, name, GGUF_STRING, n_texts);
    for (size_t i = 0; i < n_texts; i++) put_string(&keys->bytes, texts[i]);
}

static void put_expert_keys(struct small_keys *keys, const char *prefix) {
    small_key_u32(keys, prefix, "expert_count", N_EXPERTS);
    small_key_u32(keys, prefix, "expert_used_count", 2);
    small_key_u32(keys, prefix, "expert_feed_forward_length", 32);
    small_key_u32(keys, prefix, "expert_shared_feed_forward_length", 32);
    small_key_u32(keys, prefix, "expert_weights_norm", 1);
}

static void put_next_keys(struct small_keys *keys, const char *prefix) {
    small_key_u32(keys, prefix, "hyper_connection.low_rank", 8);
    small_key_u32(keys, prefix, "attention.indexer.top_k", 8);
    small_key_u32s(keys, prefix, "attention.compress_ratios", (const uint32_t[]){0, 4}, 2);
    small_key_u32s(keys, prefix, "ple.layers", (const uint32_t[]){0}, 1);
    small_key_u32(keys, prefix, "ple.ngram_size", 3);
    small_key_u32(keys, prefix, "ple.heads_per_ngram", 1);
    small_key_u32(keys, prefix, "embedding_length_per_layer_input", 32);
    small_key_u32(keys, prefix, "ple.conv_kernel", 4);
    small_key_u32(keys, prefix, "ple.eos_token_id", 1);
    put_i64s(keys, prefix, "ple.layer_multipliers", SMALL_NGRAM_CONSTANTS, 3);
    put_i64s(keys, prefix, "ple.head_vocab_sizes", SMALL_NGRAM_CONSTANTS + 3, 2);
    put_i64s(keys, prefix, "ple.head_offsets", SMALL_NGRAM_CONSTANTS + 5, 2);
}

void small_model_keys(struct small_keys *keys, enum small_family family_id) {
    const struct family *family = &FAMILIES[family_id];
    const char *prefix = family->architecture;
    small_key_text(keys, "general", "architecture", prefix);
    small_key_u32(keys, "general", "alignment", ALIGNMENT);
    small_key_texts(keys, "general", "tags", (const char *[]){"very", "small"}, 2);
    small_key_u32(keys, prefix, "block_count", count_layers(family));
    small_key_u32(keys, prefix, "embedding_length", family->hidden_size);
    small_key_u32(keys, prefix, "feed_forward_length", 32);
    small_key_u32(keys, prefix, "context_length", 128);
    small_key_u32(keys, prefix, "attention.head_count", 1);
    small_key_u32(keys, prefix, "attention.key_length", family->head_size);
    small_key_f32(keys, prefix, "attention.layer_norm_rms_epsilon", 1e-6f);
    if (family->layers[0] & EXPERTS) put_expert_keys(keys, prefix);
    if (family->layers[0] & HC_WIDTH) put_next_keys(keys, prefix);
    if (!(family->layers[0] & GDN)) return;
    small_key_u32s(keys, prefix, "attention.head_count_kv", (const uint32_t[]){0, 1}, 2);
    small_key_u32(keys, prefix, "nextn_predict_layers", 0);
    small_key_u32(keys, prefix, "full_attention_interval", 2);
    small_key_u32(keys, prefix, "rope.dimension_count", 16);
    small_key_u32(keys, prefix, "ssm.group_count", 1);
    small_key_u32(keys, prefix, "ssm.time_step_rank", 1);
    small_key_u32(keys, prefix, "ssm.inner_size", 128);
}

size_t small_gguf_header(struct buffer *file, const struct small_keys *keys,
                         const struct small_tensor *tensors, size_t n_tensors) {
    size_t start = file->size, offset = 0;
    buffer_append_text(file, "GGUF");
    put(file, 3, 4);
    put(file, n_tensors, 8);
    put(file, keys->count, 8);
    buffer_append(file, keys->bytes.data, keys->bytes.size);
    for (size_t i = 0; i < n_tensors; i++) {
        put_string(file, tensors[i].name);
        put(file, 3, 4);
        put(file, tensors[i].n_cols, 8);
        put(file, tensors[i].n_rows, 8);
        put(file, tensors[i].n_stacked, 8);
        put(file, TYPE_F16, 4);
        offset = ROUND_UP(offset, ALIGNMENT);
        put(file, offset, 8);
        offset += tensors[i].n_bytes;
    }
    while ((file->size - start) % ALIGNMENT) put(file, 0, 1);
    return offset;
}

/* ---- A directory ---- */

size_t small_safetensors_header(struct buffer *file, const struct small_tensor *tensors, size_t n_tensors) {
    struct buffer header = {0};
    size_t offset = 0;
    buffer_append_text(&header, "{\"__metadata__\":{}");
    for (size_t i = 0; i < n_tensors; offset += tensors[i++].n_bytes) {
        buffer_printf(&header, ",\"%s\":{\"dtype\":\"%s\",\"shape\":[", tensors[i].name,
                      tensors[i].is_i64 ? "I64" : "F16");
        if (tensors[i].n_stacked > 1) buffer_printf(&header, "%zu,", tensors[i].n_stacked);
        buffer_printf(&header, "%zu,%zu],\"data_offsets\":[%zu,%zu]}", tensors[i].n_rows, tensors[i].n_cols,
                      offset, offset + tensors[i].n_bytes);
    }
    buffer_append_text(&header, header.size % 2 ? "} " : "}"); /* an odd length, to misalign the data */
    put_string(file, header.data);
    buffer_free(&header);
    return offset;
}

void small_config(struct buffer *file, enum small_family family_id) {
    const struct family *family = &FAMILIES[family_id];
    buffer_printf(file,
                  "{\"model_type\":\"%s\",\"num_hidden_layers\":%u,\"hidden_size\":%u,\"vocab_size\":%d,"
                  "\"intermediate_size\":32,\"num_attention_heads\":1,\"num_key_value_heads\":1,"
                  "\"head_dim\":%u,\"tie_word_embeddings\":true",
                  family->model_type, count_layers(family), family->hidden_size, SMALL_VOCAB,
                  family->head_size);
    if (family->layers[0] & GDN)
        buffer_append_text(file,
                           ",\"linear_num_key_heads\":1,\"linear_num_value_heads\":1,\"layer_types\":"
                           "[\"linear_attention\",\"full_attention\"],\"rope_parameters\":{\"rope_type\":"
                           "\"yarn\",\"factor\":2.5,\"rope_theta\":1e7,\"partial_rotary_factor\":0.25}");
    if (family->layers[0] & EXPERTS)
        buffer_printf(file,
                      ",\"num_experts\":%d,\"num_experts_per_tok\":2,\"moe_intermediate_size\":32,"
                      "\"shared_expert_intermediate_size\":32",
                      N_EXPERTS);
    if (family->layers[0] & HC_WIDTH)
        buffer_append_text(file,
                           ",\"hc_lowrank\":8,\"indexer_budget\":8,\"ple_layer_ids\":[1],\"ngram_size\":3,"
                           "\"heads_per_ngram\":1,\"ple_embed_dim\":64,\"eos_token_id\":1");
    buffer_append_text(file, "}");
}
