#include "text/tokenizer/pipeline.h"

/* As the files spell them. split.c has the forms that run. */
static const char qwen35_pattern[] =
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]+|\\p{N}"
    "| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";
static const char qwen2_pattern[] = "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}"
                                    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";

static bool field_is(const json_t *object, const char *key, const char *text) {
    return view_equal(view_of_json(json_object_get(object, key)), view_of(text));
}

/* Files write a setting that is off as null, false, 0 or "", or leave it out. */
static bool is_off(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    return !value || json_is_null(value) || json_is_false(value) ||
           (json_is_number(value) && json_number_value(value) == 0) ||
           (json_is_string(value) && json_string_length(value) == 0);
}

static idem_status refuse(const struct tokenizer_source *source, const char *field, const json_t *value,
                          const char *supported, idem_error *err) {
    struct view name = view_of_json(json_is_object(value) ? json_object_get(value, "type") : value);
    if (!name.size)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: the %s %s; only %s is supported", source->path, field,
                    json_is_object(value) ? "has no type" : "is missing", supported);
    return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: the %s is '%s'; only %s is supported", source->path, field,
                quote(name).text, supported);
}

static idem_status check_model(const json_t *model, const struct tokenizer_source *source, idem_error *err) {
    static const char *const settings[] = {"byte_fallback", "ignore_merges", "dropout",
                                           "continuing_subword_prefix", "end_of_word_suffix"};
    if (!field_is(model, "type", "BPE")) return refuse(source, "model", model, "BPE", err);
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        if (!is_off(model, settings[i]))
            return FAIL(err, IDEM_ERR_UNSUPPORTED,
                        "%s: model.%s is set; only plain byte-level BPE is supported", source->path,
                        settings[i]);
    return IDEM_OK;
}

/* Both of ByteLevel's switches are on unless the file says otherwise. */
static bool is_byte_level(const json_t *step, bool use_regex) {
    return field_is(step, "type", "ByteLevel") && json_is_false(json_object_get(step, "add_prefix_space")) &&
           json_is_false(json_object_get(step, "use_regex")) != use_regex;
}

static idem_status read_pattern(const json_t *split, struct tokenizer_source *source, idem_error *err) {
    const json_t *pattern = json_object_get(split, "pattern");
    if (field_is(pattern, "Regex", qwen35_pattern))
        source->split = SPLIT_QWEN35;
    else if (field_is(pattern, "Regex", qwen2_pattern))
        source->split = SPLIT_QWEN2;
    else
        return refuse(source, "pre_tokenizer's pattern", json_object_get(pattern, "Regex"),
                      "Qwen3.5's or Qwen2's", err);
    return IDEM_OK;
}

static idem_status read_pre_tokenizer(const json_t *pre, struct tokenizer_source *source, idem_error *err) {
    const json_t *steps = json_object_get(pre, "pretokenizers");
    const json_t *first = json_array_get(steps, 0), *second = json_array_get(steps, 1);
    bool two_steps = field_is(pre, "type", "Sequence") && json_array_size(steps) == 2;
    if (two_steps && field_is(first, "type", "Split") && field_is(first, "behavior", "Isolated") &&
        is_off(first, "invert") && is_byte_level(second, false))
        return read_pattern(first, source, err);
    if (two_steps && field_is(first, "type", "Digits") && !is_off(first, "individual_digits") &&
        is_byte_level(second, true)) {
        source->split = SPLIT_SMOLLM;
        return IDEM_OK;
    }
    return refuse(source, first ? "pre_tokenizer's first step" : "pre_tokenizer", first ? first : pre,
                  "Split then ByteLevel with Qwen's settings, or Digits then ByteLevel with SmolLM2's,", err);
}

/* The post-processor is not read: it can only add tokens around a text, and encoding adds none. */
idem_status pipeline_read(const json_t *root, struct tokenizer_source *source, idem_error *err) {
    TRY(check_model(json_object_get(root, "model"), source, err));
    const json_t *normalizer = json_object_get(root, "normalizer");
    source->nfc = field_is(normalizer, "type", "NFC");
    if (!source->nfc && !is_off(root, "normalizer"))
        return refuse(source, "normalizer", normalizer, "NFC or none", err);
    TRY(read_pre_tokenizer(json_object_get(root, "pre_tokenizer"), source, err));
    const json_t *decoder = json_object_get(root, "decoder");
    if (!field_is(decoder, "type", "ByteLevel") && !is_off(root, "decoder"))
        return refuse(source, "decoder", decoder, "ByteLevel", err);
    return IDEM_OK;
}
