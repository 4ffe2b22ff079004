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
}
