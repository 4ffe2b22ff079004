/* A GGUF model in one part or two, with its tokenizer. Each part of the input is three bytes that say how
 * many zeros to append as data, and then the file up to those. */
#include "support/small_model.h"
#include "use.h"

enum { SIZE_BYTES = 3 };

static const char *const NAMES[] = {"m-00001-of-00002.gguf", "m-00002-of-00002.gguf"};

bool fuzz_one(struct view input) {
    for (size_t i = 0; i < COUNT_OF(NAMES); i++) {
        struct view part = fuzz_part(&input);
        uint32_t n_data_bytes = 0;
        size_t n_prefix = MIN(part.size, SIZE_BYTES);
        memcpy(&n_data_bytes, part.data, n_prefix);
        fuzz_write(NAMES[i], view_slice(part, n_prefix, part.size), n_data_bytes);
    }
    return use_model(NAMES[0], false);
}

static void put_part(struct buffer *seed, struct small_keys *keys, const struct small_tensor *tensors,
                     size_t n_tensors) {
    struct buffer header = {0};
    uint32_t n_data_bytes = (uint32_t)small_gguf_header(&header, keys, tensors, n_tensors);
    if (seed->size) buffer_append_text(seed, FUZZ_SEPARATOR);
    buffer_append(seed, &n_data_bytes, SIZE_BYTES);
    buffer_append(seed, header.data, header.size);
    buffer_free(&header);
    buffer_free(&keys->bytes);
    keys->count = 0;
}

static void put_tokenizer(struct small_keys *keys, const char *pre) {
    static const char PREFIX[] = "tokenizer.ggml";
    small_key_text(keys, PREFIX, "model", "gpt2");
    small_key_text(keys, PREFIX, "pre", pre);
    small_key_texts(keys, PREFIX, "tokens", (const char *[]){"a", "b", "ab", "<|im_end|>", "[PAD]"}, 5);
    small_key_u32s(keys, PREFIX, "token_type", (const uint32_t[]){1, 1, 1, 3, 5}, 5);
    small_key_texts(keys, PREFIX, "merges", (const char *[]){"a b"}, 1);
    small_key_u32(keys, PREFIX, "eos_token_id", 3);
    small_key_text(keys, "tokenizer", "chat_template", "<|im_start|> <function=");
}

static void put_optional_keys(struct small_keys *keys) {
    small_key_text(keys, "general", "type", "model");
    small_key_f32(keys, "general.sampling", "temp", 0.7f);
    small_key_f32(keys, "general.sampling", "top_p", 0.9f);
    small_key_u32(keys, "general.sampling", "top_k", 2);
    small_key_f32(keys, "general.sampling", "min_p", 0.1f);
    small_key_f32(keys, "general.sampling", "penalty_repeat", 1.1f);
    small_key_u32(keys, "general.sampling", "penalty_last_n", 0);
    small_key_u32(keys, "qwen35", "pooling_type", 3);
    small_key_f32(keys, "qwen35.rope", "freq_base", 1e7f);
    small_key_text(keys, "qwen35.rope.scaling", "type", "yarn");
    small_key_f32(keys, "qwen35.rope.scaling", "factor", 4);
    small_key_u32(keys, "qwen35.rope.scaling", "original_context_length", 32);
    small_key_u32(keys, "qwen35.ssm", "conv_kernel", 4);
    small_key_u32(keys, "qwen35.ssm", "v_head_reordered", 1);
    small_key_u32s(keys, "qwen35.attention", "recurrent_layers", (const uint32_t[]){1, 0}, 2);
}

static void seed(enum small_family family, const char *pre, uint32_t n_parts) {
    struct small_tensor tensors[SMALL_MAX_TENSORS];
    size_t n_tensors = small_tensors(family, SMALL_GGUF, tensors);
    struct small_keys keys = {0};
    struct buffer input = {0};
    small_model_keys(&keys, family);
    if (pre) put_tokenizer(&keys, pre);
    if (family == SMALL_HYBRID && pre) put_optional_keys(&keys);
    for (uint32_t part = 0; part < n_parts; part++) {
        small_key_u32(&keys, "split", "count", n_parts);
        small_key_u32(&keys, "split", "no", part);
        small_key_u32(&keys, "split", "tensors.count", (uint32_t)n_tensors);
        size_t first = n_tensors * part / n_parts;
        put_part(&input, &keys, tensors + first, n_tensors * (part + 1) / n_parts - first);
    }
    fuzz_seed((struct view){input.data, input.size});
    buffer_free(&input);
}

void fuzz_seeds(void) {
    seed(SMALL_HYBRID, "qwen35", 1);
    seed(SMALL_HYBRID, NULL, 1);
    seed(SMALL_QWEN3, "qwen2", 2);
    seed(SMALL_LLAMA, "smollm", 1);
    seed(SMALL_MOE, NULL, 1);
    seed(SMALL_NEXT, NULL, 1);
}
