#include "support/small_model.h"

#include <stdio.h>
#include <string.h>

#include "base/random.h"
#include "formats/types.h"

enum { ALIGNMENT = 32 };

/* ---- Tensors ---- */

enum place { OUTSIDE = 1, GDN = 2, GATED = 4, QWEN3 = 8, LLAMA = 16 };
enum { ATTENTION = GATED | QWEN3 | LLAMA, ANY_LAYER = GDN | ATTENTION };

static const struct {
    unsigned places;
    const char *gguf, *safetensors;
    size_t n_rows, n_cols;
} TENSORS[] = {
    {OUTSIDE, "token_embd.weight", "embed_tokens.weight", SMALL_VOCAB, 8},
    {OUTSIDE, "output_norm.weight", "norm.weight", 1, 8},
    {ANY_LAYER, "attn_norm.weight", "input_layernorm.weight", 1, 8},
    {ANY_LAYER, "post_attention_norm.weight", "post_attention_layernorm.weight", 1, 8},
    {GDN, "attn_qkv.weight", "linear_attn.in_proj_qkv.weight", 384, 8},
    {GDN, "attn_gate.weight", "linear_attn.in_proj_z.weight", 128, 8},
    {GDN, "ssm_beta.weight", "linear_attn.in_proj_b.weight", 1, 8},
    {GDN, "ssm_alpha.weight", "linear_attn.in_proj_a.weight", 1, 8},
    {GDN, "ssm_conv1d.weight", "linear_attn.conv1d.weight", 384, 4},
    {GDN, "ssm_a", "linear_attn.A_log", 1, 1},
    {GDN, "ssm_dt.bias", "linear_attn.dt_bias", 1, 1},
    {GDN, "ssm_norm.weight", "linear_attn.norm.weight", 1, 128},
    {GDN, "ssm_out.weight", "linear_attn.out_proj.weight", 8, 128},
    {GATED, "attn_q.weight", "self_attn.q_proj.weight", 128, 8},
    {QWEN3 | LLAMA, "attn_q.weight", "self_attn.q_proj.weight", 64, 8},
    {ATTENTION, "attn_k.weight", "self_attn.k_proj.weight", 64, 8},
    {ATTENTION, "attn_v.weight", "self_attn.v_proj.weight", 64, 8},
    {GATED | QWEN3, "attn_q_norm.weight", "self_attn.q_norm.weight", 1, 64},
    {GATED | QWEN3, "attn_k_norm.weight", "self_attn.k_norm.weight", 1, 64},
    {ATTENTION, "attn_output.weight", "self_attn.o_proj.weight", 8, 64},
    {ANY_LAYER, "ffn_gate.weight", "mlp.gate_proj.weight", 32, 8},
    {ANY_LAYER, "ffn_up.weight", "mlp.up_proj.weight", 32, 8},
    {ANY_LAYER, "ffn_down.weight", "mlp.down_proj.weight", 8, 32},
};

static const struct {
    const char *architecture, *model_type;
    uint32_t n_layers;
    enum place layers[2];
} FAMILIES[] = {[SMALL_HYBRID] = {"qwen35", "qwen3_5_text", 2, {GDN, GATED}},
                [SMALL_QWEN3] = {"qwen3", "qwen3", 1, {QWEN3}},
                [SMALL_LLAMA] = {"llama", "llama", 1, {LLAMA}}};

size_t small_tensors(enum small_family family, struct small_tensor tensors[SMALL_MAX_TENSORS]) {
    size_t count = 0;
    for (int layer = -1; layer < (int)FAMILIES[family].n_layers; layer++) {
        char block[16] = "", layers[16] = "";
        if (layer >= 0) snprintf(block, sizeof block, "blk.%d.", (uint8_t)layer);
        if (layer >= 0) snprintf(layers, sizeof layers, "layers.%d.", (uint8_t)layer);
        for (size_t i = 0; i < COUNT_OF(TENSORS); i++) {
            if (!(TENSORS[i].places & (layer < 0 ? OUTSIDE : FAMILIES[family].layers[layer]))) continue;
            struct small_tensor *tensor = &tensors[count++];
            snprintf(tensor->gguf_name, sizeof tensor->gguf_name, "%s%s", block, TENSORS[i].gguf);
            snprintf(tensor->safetensors_name, sizeof tensor->safetensors_name, "model.%s%s", layers,
                     TENSORS[i].safetensors);
            tensor->n_rows = TENSORS[i].n_rows;
            tensor->n_cols = TENSORS[i].n_cols;
            tensor->n_bytes = 2 * tensor->n_rows * tensor->n_cols;
        }
    }
    return count;
}

void small_data(struct buffer *file, size_t n_bytes) {
    for (size_t at = 0; at < n_bytes; at += 8)
        buffer_append(file, &(uint64_t){random_bits(1, at) & 0x3F3F3F3F3F3F3F3F}, MIN(8, n_bytes - at));
}

/* ---- GGUF ---- */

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

void small_key_u32s(struct small_keys *keys, const char *prefix, const char *name, const uint32_t *values,
                    size_t n_values) {
    put_key(keys, prefix, name, GGUF_ARRAY);
    put(&keys->bytes, GGUF_U32, 4);
    put(&keys->bytes, n_values, 8);
    buffer_append(&keys->bytes, values, n_values * sizeof *values);
}

void small_key_texts(struct small_keys *keys, const char *prefix, const char *name, const char *const *texts,
                     size_t n_texts) {
    put_key(keys, prefix, name, GGUF_ARRAY);
    put(&keys->bytes, GGUF_STRING, 4);
    put(&keys->bytes, n_texts, 8);
    for (size_t i = 0; i < n_texts; i++) put_string(&keys->bytes, texts[i]);
}

void small_model_keys(struct small_keys *keys, enum small_family family) {
    const char *prefix = FAMILIES[family].architecture;
    small_key_text(keys, "general", "architecture", prefix);
    small_key_u32(keys, "general", "alignment", ALIGNMENT);
    small_key_texts(keys, "general", "tags", (const char *[]){"very", "small"}, 2);
    small_key_u32(keys, prefix, "block_count", FAMILIES[family].n_layers);
    small_key_u32(keys, prefix, "embedding_length", 8);
    small_key_u32(keys, prefix, "feed_forward_length", 32);
    small_key_u32(keys, prefix, "context_length", 128);
    small_key_u32(keys, prefix, "attention.head_count", 1);
    small_key_u32(keys, prefix, "attention.key_length", 64);
    small_key_f32(keys, prefix, "attention.layer_norm_rms_epsilon", 1e-6f);
    if (family != SMALL_HYBRID) return;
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
        put_string(file, tensors[i].gguf_name);
        put(file, 2, 4);
        put(file, tensors[i].n_cols, 8);
        put(file, tensors[i].n_rows, 8);
        put(file, TYPE_F16, 4);
        put(file, offset, 8);
        offset += ROUND_UP(tensors[i].n_bytes, ALIGNMENT);
    }
    while ((file->size - start) % ALIGNMENT) put(file, 0, 1);
    return offset;
}

/* ---- A directory ---- */

size_t small_safetensors_header(struct buffer *file, const struct small_tensor *tensors, size_t n_tensors) {
    struct buffer header = {0};
    size_t offset = 0;
    buffer_append_text(&header, "{\"__metadata__\":{}");
    for (size_t i = 0; i < n_tensors; offset += tensors[i++].n_bytes)
        buffer_printf(&header, ",\"%s\":{\"dtype\":\"F16\",\"shape\":[%zu,%zu],\"data_offsets\":[%zu,%zu]}",
                      tensors[i].safetensors_name, tensors[i].n_rows, tensors[i].n_cols, offset,
                      offset + tensors[i].n_bytes);
    buffer_append_text(&header, header.size % 2 ? "} " : "}"); /* an odd length, to misalign the data */
    put_string(file, header.data);
    buffer_free(&header);
    return offset;
}

void small_config(struct buffer *file, enum small_family family) {
    buffer_printf(file,
                  "{\"model_type\":\"%s\",\"num_hidden_layers\":%u,\"hidden_size\":8,\"vocab_size\":%d,"
                  "\"intermediate_size\":32,\"num_attention_heads\":1,\"num_key_value_heads\":1,"
                  "\"head_dim\":64,\"tie_word_embeddings\":true%s}",
                  FAMILIES[family].model_type, FAMILIES[family].n_layers, SMALL_VOCAB,
                  family != SMALL_HYBRID
                      ? ""
                      : ",\"linear_num_key_heads\":1,\"linear_num_value_heads\":1,\"layer_types\":"
                        "[\"linear_attention\",\"full_attention\"],\"rope_parameters\":{\"rope_type\":"
                        "\"yarn\",\"factor\":2.5,\"rope_theta\":1e7,\"partial_rotary_factor\":0.25}");
}
