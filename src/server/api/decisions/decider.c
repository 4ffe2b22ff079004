#include "server/api/decisions/decider.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/file_map.h"
#include "server/http/body.h"

#define EXPORT_NAME "open_jev_export.json"
#define MARK "The-question." /* stands for the question while the template is rendered */

static idem_status keep_frame(struct decider *decider, const char *prefix, size_t prefix_bytes,
                              const char *suffix, idem_error *err) {
    decider->prefix = strndup(prefix, prefix_bytes);
    decider->suffix = strdup(suffix);
    return decider->prefix && decider->suffix ? IDEM_OK : FAIL_NO_MEMORY(err, "the chat template");
}

/* ---- With a trained head ---- */

static idem_status read_head(struct decider *decider, const struct fields *file, size_t hidden_size) {
    const json_t *weights = field_get(file, "head_weight"), *bias = field_get(file, "head_bias");
    decider->weights = malloc(hidden_size * sizeof *decider->weights);
    if (!decider->weights) return FAIL_NO_MEMORY(file->err, "the decision head");
    for (size_t i = 0; i < hidden_size; i++) {
        if (json_array_size(weights) != hidden_size || !json_is_number(json_array_get(weights, i)))
            return FAIL(file->err, IDEM_ERR_FORMAT,
                        "'head_weight' must be a list of %zu numbers, as the model's hidden size",
                        hidden_size);
        decider->weights[i] = json_number_value(json_array_get(weights, i));
    }
    if (!json_is_number(bias)) return field_refuse(file, "head_bias", "a number");
    decider->n_weights = hidden_size;
    decider->bias = json_number_value(bias);
    return IDEM_OK;
}

static idem_status read_export(struct decider *decider, const struct fields *file, size_t hidden_size) {
    TRY(read_head(decider, file, hidden_size));
    decider->temperature = json_number_value(field_get(file, "temperature"));
    if (!(decider->temperature > 0)) return field_refuse(file, "temperature", "a number above 0");
    int64_t max_length = INT32_MAX;
    TRY(field_int(file, "max_length", 1, INT32_MAX, &max_length));
    decider->max_length = (size_t)max_length;
    const char *prefix = NULL, *suffix = NULL;
    TRY(field_text(file, "chat_prefix", &prefix));
    TRY(field_text(file, "chat_suffix", &suffix));
    if (!prefix || !suffix) return field_refuse(file, prefix ? "chat_suffix" : "chat_prefix", "a string");
    return keep_frame(decider, prefix, strlen(prefix), suffix, file->err);
}

static idem_status open_export(struct decider *decider, const char *path, size_t hidden_size,
                               idem_error *err) {
    struct file_map map;
    TRY(file_map_open(path, &map, err));
    idem_error cause;
    struct fields file = {NULL, "", &cause};
    json_t *spellings = NULL;
    idem_status status =
        body_parse("the file", (const char *)map.data, map.size, &file.object, &spellings, &cause);
    json_decref(spellings);
    if (status == IDEM_OK) status = read_export(decider, &file, hidden_size);
    json_decref(file.object);
    file_map_close(&map);
    return status == IDEM_OK ? IDEM_OK : FAIL(err, IDEM_ERR_FORMAT, "%s: %s", path, cause.message);
}

/* ---- Without one ---- */

static idem_status find_first_token(const idem_model *model, const char *word, int32_t *id, idem_error *err) {
    int32_t *ids;
    size_t n_ids;
    TRY(idem_tokenize(model, word, strlen(word), &ids, &n_ids, err));
    *id = ids[0];
    idem_free(ids);
    return IDEM_OK;
}

/* Questions start and end with a letter or a full stop, so no template's trimming touches them. */
static idem_status use_chat_template(struct decider *decider, const idem_model *model, idem_error *err) {
    decider->temperature = 1;
    decider->max_length = INT32_MAX;
    TRY(find_first_token(model, "Yes", &decider->yes_no[0], err));
    TRY(find_first_token(model, "No", &decider->yes_no[1], err));
    char *text;
    bool in_reasoning;
    TRY(idem_chat_render(model, &(idem_message){"user", MARK, NULL}, 1,
                         &(idem_chat_options){.thinking = IDEM_OFF, .lenient = true}, &text, &in_reasoning,
                         err));
    const char *mark = strstr(text, MARK);
    struct buffer suffix = {0};
    if (mark)
        buffer_printf(&suffix, "%s%s", mark + strlen(MARK),
                      in_reasoning ? "\n" IDEM_REASONING_END "\n\n" : "");
    idem_status status =
        !mark           ? FAIL(err, IDEM_ERR_UNSUPPORTED, "the chat template does not write a user's message")
        : suffix.failed ? FAIL_NO_MEMORY(err, "the chat template")
                        : keep_frame(decider, text, (size_t)(mark - text), suffix.data, err);
    buffer_free(&suffix);
    idem_free(text);
    return status;
}

/* ---- Either ---- */

static idem_status read_decider(struct decider *decider, const idem_model *model, idem_error *err) {
    const idem_model_info *info = idem_model_describe(model);
    struct buffer path = {0};
    if (info->path && path_is_directory(info->path)) {
        buffer_printf(&path, "%s/" EXPORT_NAME, info->path);
    } else if (info->path) {
        const char *slash = strrchr(info->path, '/');
        buffer_printf(&path, "%.*s" EXPORT_NAME, slash ? (int)(slash + 1 - info->path) : 0, info->path);
    }
    idem_status status = path.failed ? FAIL_NO_MEMORY(err, "a path") : IDEM_OK;
    if (path.size && path_exists(path.data))
        status = open_export(decider, path.data, (size_t)info->hidden_size, err);
    else
        use_chat_template(decider, model, &decider->unusable);
    buffer_free(&path);
    return status;
}

idem_status decider_open(const idem_model *model, struct decider **out, idem_error *err) {
    *out = calloc(1, sizeof **out);
    if (!*out) return FAIL_NO_MEMORY(err, "the decision head");
    idem_status status = read_decider(*out, model, err);
    if (status != IDEM_OK) {
        decider_close(*out);
        *out = NULL;
    }
    return status;
}

void decider_close(struct decider *decider) {
    if (!decider) return;
    free(decider->prefix);
    free(decider->suffix);
    free(decider->weights);
    free(decider);
}

idem_request decider_request(const struct decider *decider) {
    if (decider->n_weights) return (idem_request){.last_hidden = true};
    return (idem_request){.last_ids = decider->yes_no, .n_last_ids = COUNT_OF(decider->yes_no)};
}

double decider_score(const struct decider *decider, const float *last) {
    if (!decider->n_weights) return (double)last[0] - last[1];
    double sum = 0;
    for (size_t i = 0; i < decider->n_weights; i++) sum += decider->weights[i] * last[i];
    return (sum + decider->bias) / decider->temperature;
}
