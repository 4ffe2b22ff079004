#include "model/load/quantization.h"

#include <string.h>

#include "formats/diagnose.h"
#include "model/load/config_fields.h"

#define WHAT_RUNS                                                                                            \
    "idem runs FP8, NVFP4 and 4-bit integers, from Qwen, compressed-tensors, ModelOpt, GPTQ, AWQ or "        \
    "AutoRound"

static idem_status refuse(const struct config_fields *fields, const char *key, const char *value) {
    return FAIL(fields->err, IDEM_ERR_UNSUPPORTED,
                "%s: quantization with %s '%s' is not supported; " WHAT_RUNS, fields->path, key,
                excerpt_text(value).text);
}

/* The field, if it is there, must be one of `choices`, which end with NULL. */
static idem_status check_choice(const struct config_fields *fields, const char *key,
                                const char *const *choices) {
    const char *value = NULL;
    TRY(config_text(fields, key, &value));
    for (; value && *choices; choices++)
        if (!strcasecmp(value, *choices)) return IDEM_OK;
    return value ? refuse(fields, key, value) : IDEM_OK;
}

#define CHECK_CHOICE(fields, key, ...) check_choice(fields, key, (const char *const[]){__VA_ARGS__, NULL})

static bool has_text(const struct config_fields *fields, const char *key, const char *text) {
    const char *value = json_string_value(config_get(fields, key));
    return value && !strcasecmp(value, text);
}

static idem_status refuse_number(const struct config_fields *fields, const char *key, double value) {
    char text[32];
    snprintf(text, sizeof text, "%g", value);
    return refuse(fields, key, text);
}

/* Of a group or a block. The loader finds it from the number of scales, so it must be a power of two. */
static idem_status check_side(const struct config_fields *fields, const char *key, const json_t *value) {
    int64_t side;
    if (!json_is_number(value)) return IDEM_OK;
    if (json_whole_number(value, -1, INT32_MAX, &side) && (side <= 0 || !(side & (side - 1)))) return IDEM_OK;
    return refuse_number(fields, key, json_number_value(value));
}

static idem_status check_sides(const struct config_fields *fields, const char *key) {
    const json_t *value = config_get(fields, key);
    for (size_t i = 0; i < json_array_size(value); i++)
        TRY(check_side(fields, key, json_array_get(value, i)));
    return check_side(fields, key, value);
}

static bool is_set(const json_t *value) {
    return json_is_true(value) || json_string_length(value) || json_array_size(value) ||
           json_object_size(value);
}

/* Rotated weights look like any others, but need their inputs rotated too. Each package has its own keys. */
static idem_status check_rotations(const struct config_fields *fields) {
    static const char *const WORDS[] = {"rotat", "hadamard", "spinquant", "quarot", "transform_"};
    json_t *value;
    const char *key;
    json_object_foreach((json_t *)fields->object, key, value) {
        for (size_t i = 0; i < COUNT_OF(WORDS); i++)
            if (strstr(key, WORDS[i]) && is_set(value))
                return config_refuse_feature(fields, excerpt_text(key).text,
                                             "weights that are stored after a rotation");
    }
    return IDEM_OK;
}

/* GPTQModel's files have the names of Qwen's, but their scales divide. */
static idem_status check_fp8(const struct config_fields *fields) {
    TRY(CHECK_CHOICE(fields, "fmt", "e4m3"));
    if (config_get(fields, "weight_scale_semantics"))
        return config_refuse_feature(fields, "weight_scale_semantics",
                                     "GPTQModel's FP8, whose scales divide");
    return check_sides(fields, "weight_block_size");
}

/* ---- compressed-tensors and ModelOpt ---- */

static idem_status check_format(const struct config_fields *fields) {
    return CHECK_CHOICE(fields, "format", "float-quantized", "naive-quantized", "pack-quantized",
                        "nvfp4-pack-quantized", "mixed-precision", "dense");
}

static idem_status check_group(const struct config_fields *group) {
    struct config_fields weights = {.path = group->path, .err = group->err};
    TRY(check_format(group));
    TRY(config_object(group, "weights", &weights));
    if (!weights.object) return IDEM_OK;
    double n_bits = 4;
    TRY(config_number(&weights, "num_bits", &n_bits));
    if (n_bits != 4 && !(n_bits == 8 && has_text(&weights, "type", "float")))
        return refuse_number(
            group, has_text(&weights, "type", "float") ? "floats of num_bits" : "integers of num_bits",
            n_bits);
    TRY(check_sides(&weights, "group_size"));
    return check_sides(&weights, "block_structure");
}

static idem_status check_groups(const struct config_fields *fields) {
    json_t *groups = (json_t *)config_get(fields, "config_groups"), *group;
    const char *name;
    json_object_foreach(groups, name, group) {
        TRY(check_group(&(struct config_fields){group, fields->path, fields->err}));
    }
    return IDEM_OK;
}

static idem_status check_compressed_tensors(const struct config_fields *fields) {
    struct config_fields sparsity = {.path = fields->path, .err = fields->err};
    TRY(config_object(fields, "sparsity_config", &sparsity));
    TRY(CHECK_CHOICE(&sparsity, "format", "dense"));
    TRY(check_format(fields));
    TRY(CHECK_CHOICE(fields, "quantization_status", "compressed"));
    return check_groups(fields);
}

static idem_status check_modelopt(const struct config_fields *fields) {
    TRY(CHECK_CHOICE(fields, "quant_algo", "FP8", "FP8_PB_WO", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4",
                     "W4A16_NVFP4", "W4A8_NVFP4_FP8", "MIXED_PRECISION"));
    return check_groups(fields);
}

/* ---- GPTQ, AWQ and AutoRound ---- */

/* A module of 16 bits or more is not quantized. */
static idem_status check_integers(const struct config_fields *fields, bool is_module) {
    double n_bits = 4;
    TRY(config_number(fields, "w_bit", &n_bits));
    TRY(config_number(fields, "bits", &n_bits));
    if (is_module && n_bits >= 16) return IDEM_OK;
    if (n_bits != 4) return refuse_number(fields, "bits", n_bits);
    TRY(CHECK_CHOICE(fields, "data_type", "int", "int_sym", "int_asym"));
    TRY(CHECK_CHOICE(fields, "pack_dtype", "int32"));
    return check_sides(fields, "group_size");
}

/* `key` names the settings of single modules. */
static idem_status check_modules(const struct config_fields *fields, const char *key) {
    json_t *modules = (json_t *)config_get(fields, key), *module;
    const char *name;
    json_object_foreach(modules, name, module) {
        TRY(check_integers(&(struct config_fields){module, fields->path, fields->err}, true));
    }
    return check_integers(fields, false);
}

static idem_status read_gptq(const struct config_fields *fields, enum packing *packing) {
    TRY(CHECK_CHOICE(fields, "checkpoint_format", "gptq", "gptq_v2"));
    TRY(CHECK_CHOICE(fields, "format", "gptq", "gptq_v2"));
    bool is_v2 = has_text(fields, "checkpoint_format", "gptq_v2") || has_text(fields, "format", "gptq_v2");
    *packing = is_v2 ? PACKING_GPTQ_V2 : PACKING_GPTQ;
    return check_modules(fields, "dynamic");
}

static idem_status read_awq(const struct config_fields *fields, enum packing *packing) {
    TRY(CHECK_CHOICE(fields, "version", "gemm"));
    TRY(CHECK_CHOICE(fields, "format", "gemm"));
    *packing = PACKING_AWQ;
    return check_modules(fields, "dynamic");
}

static idem_status read_auto_round(const struct config_fields *fields, enum packing *packing) {
    static const struct {
        const char *name;
        enum packing packing;
    } FORMATS[] = {{"auto_round:auto_gptq", PACKING_GPTQ},
                   {"auto_round:gptq", PACKING_GPTQ},
                   {"auto_round", PACKING_GPTQ_V2},
                   {"auto_round:gptqmodel", PACKING_GPTQ_V2},
                   {"auto_round:auto_awq", PACKING_AWQ}};
    const char *format = FORMATS[0].name;
    TRY(config_text(fields, "backend", &format)); /* its name in older files */
    TRY(config_text(fields, "packing_format", &format));
    for (size_t i = 0; i < COUNT_OF(FORMATS); i++) {
        if (strcmp(format, FORMATS[i].name) != 0) continue;
        *packing = FORMATS[i].packing;
        return check_modules(fields, "extra_config");
    }
    return refuse(fields, "packing_format", format);
}

idem_status read_quantization(const struct config_fields *config, enum packing *packing) {
    struct config_fields fields = {.path = config->path, .err = config->err};
    if (config_get(config, "quantization")) return refuse(config, "quant_method", "MLX");
    TRY(config_object(config, "quantization_config", &fields));
    if (!fields.object) return IDEM_OK;
    const char *method = config_get(&fields, "quant_algo") ? "modelopt" : "(none)";
    TRY(config_text(&fields, "quant_method", &method));
    TRY(check_rotations(&fields));
    if (!strcmp(method, "fp8")) return check_fp8(&fields);
    if (!strcmp(method, "compressed-tensors")) return check_compressed_tensors(&fields);
    if (!strcmp(method, "modelopt") || !strcmp(method, "modelopt_fp4")) return check_modelopt(&fields);
    if (!strcmp(method, "gptq")) return read_gptq(&fields, packing);
    if (!strcmp(method, "awq")) return read_awq(&fields, packing);
    if (!strcmp(method, "auto-round")) return read_auto_round(&fields, packing);
    return refuse(&fields, "quant_method", method);
}
