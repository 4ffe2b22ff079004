/* Very small models, written out by hand in both formats, for tests that damage them. */
#ifndef IDEM_TESTS_SUPPORT_SMALL_MODEL_H
#define IDEM_TESTS_SUPPORT_SMALL_MODEL_H

#include "base/buffer.h"

/* The hybrids have a GDN layer, then an attention layer. The others have one attention layer. */
enum small_family { SMALL_HYBRID, SMALL_QWEN3, SMALL_LLAMA, SMALL_MOE, SMALL_NEXT };
enum small_format { SMALL_GGUF, SMALL_SAFETENSORS };
enum { SMALL_VOCAB = 4, SMALL_MAX_TENSORS = 80 };

struct small_tensor {
    char name[96];
    bool is_i64; /* or else F16 */
    size_t n_stacked, n_rows, n_cols, n_bytes;
};

/* What the data of SMALL_NEXT's safetensors must start with: the constants of its n-gram table. */
extern const int64_t SMALL_NGRAM_CONSTANTS[7];

/* Lists them in the order of their data, and returns how many there are. */
size_t small_tensors(enum small_family family_id, enum small_format format,
                     struct small_tensor tensors[SMALL_MAX_TENSORS]);

/* The keys of a GGUF header as they are stored. A zeroed one is empty. */
struct small_keys {
    struct buffer bytes;
    size_t count;
};

void small_key_u32(struct small_keys *keys, const char *prefix, const char *name, uint32_t value);
void small_key_f32(struct small_keys *keys, const char *prefix, const char *name, float value);
void small_key_text(struct small_keys *keys, const char *prefix, const char *name, const char *text);
void small_key_u32s(struct small_keys *keys, const char *prefix, const char *name, const uint32_t *values,
                    size_t n_values);
void small_key_texts(struct small_keys *keys, const char *prefix, const char *name, const char *const *texts,
                     size_t n_texts);
/* The keys that describe the model. It has no tokenizer. */
void small_model_keys(struct small_keys *keys, enum small_family family_id);

/* These two append a file up to its data, and return the bytes of data that must follow. */
size_t small_gguf_header(struct buffer *file, const struct small_keys *keys,
                         const struct small_tensor *tensors, size_t n_tensors);
size_t small_safetensors_header(struct buffer *file, const struct small_tensor *tensors, size_t n_tensors);
/* Seeded bytes that are finite and below 2 in any float type. */
void small_data(struct buffer *file, size_t n_bytes);

void small_config(struct buffer *file, enum small_family family_id); /* config.json */

#endif
