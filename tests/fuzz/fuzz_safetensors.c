/* A Hugging Face directory with its configuration, shards and an adapter: one part for each of FILES. A part
 * may hold the first bytes of the data; the rest is zeros. */
#include <stdio.h>

#include "support/small_model.h"
#include "use.h"

enum { CONFIG, WEIGHTS, DATA, GENERATION, INDEX, SHARD_A, SHARD_B, ADAPTER_CONFIG, ADAPTER_WEIGHTS, N_FILES };
enum { DATA_BYTES = 1 << 19, LENGTH_BYTES = 8 };

static const char *const FILES[N_FILES] = {"config.json",
                                           "model.safetensors",
                                           NULL,
                                           "generation_config.json",
                                           "model.safetensors.index.json",
                                           "a.safetensors",
                                           "b.safetensors",
                                           "adapter_config.json",
                                           "adapter_model.safetensors"};

/* A header alone gets its length and data. Anything else is the whole file. */
static void write_safetensors(const char *name, struct view part, struct view data) {
    if (!part.size || part.data[0] != '{') {
        fuzz_write(name, part, 0);
        return;
    }
    struct buffer file = {0};
    buffer_append(&file, &(uint64_t){part.size}, LENGTH_BYTES);
    buffer_append(&file, part.data, part.size);
    buffer_append(&file, data.data, data.size);
    fuzz_write(name, (struct view){file.data, file.size}, DATA_BYTES);
    buffer_free(&file);
}

bool fuzz_one(struct view input) {
    struct view parts[N_FILES];
    for (int i = 0; i < N_FILES; i++) parts[i] = fuzz_part(&input);
    for (int i = 0; i < N_FILES; i++) {
        if (i == DATA) continue;
        if (strstr(FILES[i], ".json"))
            fuzz_write(FILES[i], parts[i], 0);
        else
            write_safetensors(FILES[i], parts[i], parts[DATA]);
    }
    return use_model("", parts[ADAPTER_CONFIG].size || parts[ADAPTER_WEIGHTS].size);
}

static void put_header(struct buffer *part, const struct small_tensor *tensors, size_t n_tensors) {
    struct buffer file = {0};
    small_safetensors_header(&file, tensors, n_tensors);
    buffer_append_text(part, file.data + LENGTH_BYTES);
    buffer_free(&file);
}

static void seed(struct buffer parts[N_FILES]) {
    struct buffer input = {0};
    int n_parts = N_FILES;
    while (!parts[n_parts - 1].size) n_parts--;
    for (int i = 0; i < n_parts; i++) {
        if (i) buffer_append_text(&input, FUZZ_SEPARATOR);
        buffer_append(&input, parts[i].data, parts[i].size);
        buffer_free(&parts[i]);
    }
    fuzz_seed((struct view){input.data, input.size});
    buffer_free(&input);
}

static void put_model(struct buffer parts[N_FILES], enum small_family family, bool sharded) {
    struct small_tensor tensors[SMALL_MAX_TENSORS];
    size_t n_tensors = small_tensors(family, SMALL_SAFETENSORS, tensors),
           n_first = sharded ? n_tensors / 2 : n_tensors;
    small_config(&parts[CONFIG], family);
    put_header(&parts[sharded ? SHARD_A : WEIGHTS], tensors, n_first);
    if (!sharded) return;
    put_header(&parts[SHARD_B], tensors + n_first, n_tensors - n_first);
    for (size_t i = 0; i < n_tensors; i++)
        buffer_printf(&parts[INDEX], "%s\"%s\":\"%s\"", i ? "," : "{\"weight_map\":{", tensors[i].name,
                      FILES[i < n_first ? SHARD_A : SHARD_B]);
    buffer_append_text(&parts[INDEX], "}}");
}

static void put_adapter(struct buffer parts[N_FILES]) {
    struct small_tensor factors[] = {{.n_stacked = 1, .n_rows = 2, .n_cols = 8, .n_bytes = 32},
                                     {.n_stacked = 1, .n_rows = 32, .n_cols = 2, .n_bytes = 128}};
    for (int i = 0; i < 2; i++)
        snprintf(factors[i].name, sizeof factors[i].name,
                 "base_model.model.model.layers.0.mlp.up_proj.lora_%c.weight", 'A' + i);
    put_header(&parts[ADAPTER_WEIGHTS], factors, COUNT_OF(factors));
    buffer_append_text(&parts[ADAPTER_CONFIG],
                       "{\"peft_type\":\"LORA\",\"r\":1,\"lora_alpha\":4,\"use_rslora\":false,"
                       "\"rank_pattern\":{\"up_pro.\":2},\"init_lora_weights\":\"gaussian\"}");
}

/* ---- Quantized checkpoints: a Llama of one layer, whose rows are whole blocks ---- */

struct entry {
    const char *name, *type;
    int n_rows, n_cols, value_bytes; /* with no rows, a vector */
};

#define UP "model.layers.0.mlp.up_proj."

static const struct checkpoint {
    const char *quantization;
    struct entry up[4]; /* the first gets the data */
} CHECKPOINTS[] = {
    {"\"quant_method\":\"fp8\",\"fmt\":\"e4m3\",\"weight_block_size\":[128,128]",
     {{UP "weight_scale_inv", "F32", 1, 1, 4}, {UP "weight", "F8_E4M3", 32, 128, 1}}},
    {"\"quant_method\":\"compressed-tensors\",\"format\":\"pack-quantized\","
     "\"config_groups\":{\"a\":{\"weights\":{\"num_bits\":4,\"group_size\":32}}}",
     {{UP "weight_scale", "BF16", 32, 4, 2},
      {UP "weight_packed", "I32", 32, 16, 4},
      {UP "weight_zero_point", "I32", 4, 4, 4}}},
    {"\"quant_algo\":\"NVFP4\"",
     {{UP "weight_scale_2", "F32", 0, 1, 4},
      {UP "weight_scale", "F8_E4M3", 32, 8, 1},
      {UP "weight", "U8", 32, 64, 1}}},
    {"\"quant_method\":\"gptq\",\"bits\":4,\"dynamic\":{\"a\":{\"bits\":16}}",
     {{UP "scales", "F16", 1, 32, 2},
      {UP "qweight", "I32", 16, 32, 4},
      {UP "qzeros", "I32", 1, 4, 4},
      {UP "g_idx", "I32", 0, 128, 4}}},
    {"\"quant_method\":\"auto-round\",\"packing_format\":\"auto_round:auto_awq\"",
     {{UP "scales", "F16", 2, 32, 2}, {UP "qweight", "I32", 128, 4, 4}, {UP "qzeros", "I32", 2, 4, 4}}},
};

static const struct entry FLOATS[] = {
    {"model.embed_tokens.weight", "BF16", 32, 128, 2},
    {"model.norm.weight", "BF16", 0, 128, 2},
    {"model.layers.0.input_layernorm.weight", "BF16", 0, 128, 2},
    {"model.layers.0.post_attention_layernorm.weight", "BF16", 0, 128, 2},
    {"model.layers.0.self_attn.q_proj.weight", "BF16", 64, 128, 2},
    {"model.layers.0.self_attn.k_proj.weight", "BF16", 64, 128, 2},
    {"model.layers.0.self_attn.v_proj.weight", "BF16", 64, 128, 2},
    {"model.layers.0.self_attn.o_proj.weight", "BF16", 128, 64, 2},
    {"model.layers.0.mlp.gate_proj.weight", "BF16", 32, 128, 2},
    {"model.layers.0.mlp.down_proj.weight", "BF16", 128, 32, 2},
};

static void put_entries(struct buffer *header, const struct entry *entries, size_t n_entries, int *offset) {
    for (const struct entry *e = entries; e < entries + n_entries && e->name; e++) {
        int end = *offset + MAX(e->n_rows, 1) * e->n_cols * e->value_bytes;
        buffer_printf(header, "%s\"%s\":{\"dtype\":\"%s\",\"shape\":[", *offset ? "," : "{", e->name,
                      e->type);
        if (e->n_rows) buffer_printf(header, "%d,", e->n_rows);
        buffer_printf(header, "%d],\"data_offsets\":[%d,%d]}", e->n_cols, *offset, end);
        *offset = end;
    }
}

static void put_checkpoint(struct buffer parts[N_FILES], const struct checkpoint *checkpoint) {
    buffer_printf(&parts[CONFIG],
                  "{\"model_type\":\"llama\",\"hidden_size\":128,\"intermediate_size\":32,\"vocab_size\":32,"
                  "\"num_hidden_layers\":1,\"num_attention_heads\":1,\"head_dim\":64,\"rms_norm_eps\":1e-6,"
                  "\"max_position_embeddings\":64,\"tie_word_embeddings\":true,\"quantization_config\":{%s}}",
                  checkpoint->quantization);
    int offset = 0;
    put_entries(&parts[WEIGHTS], checkpoint->up, COUNT_OF(checkpoint->up), &offset);
    put_entries(&parts[WEIGHTS], FLOATS, COUNT_OF(FLOATS), &offset);
    buffer_append_text(&parts[WEIGHTS], "}");
    buffer_append_text(&parts[DATA], "<<<<<<<<"); /* a small scale in every type */
}

void fuzz_seeds(void) {
    struct buffer parts[N_FILES] = {0};
    put_model(parts, SMALL_HYBRID, false);
    buffer_append_text(&parts[GENERATION],
                       "{\"temperature\":0.7,\"top_p\":0.9,\"top_k\":2,\"eos_token_id\":[2,3]}");
    seed(parts);
    put_model(parts, SMALL_QWEN3, true);
    seed(parts);
    put_model(parts, SMALL_LLAMA, false);
    put_adapter(parts);
    seed(parts);
    put_model(parts, SMALL_MOE, false);
    seed(parts);
    put_model(parts, SMALL_NEXT, false);
    buffer_append(&parts[DATA], SMALL_NGRAM_CONSTANTS, sizeof SMALL_NGRAM_CONSTANTS);
    seed(parts);
    for (size_t i = 0; i < COUNT_OF(CHECKPOINTS); i++) {
        put_checkpoint(parts, &CHECKPOINTS[i]);
        seed(parts);
    }
}
