#include "cli/record.h"

#include "base/json/writer.h"

/* A record has exactly one of these. */
static const char *const FIRST_PARTS[] = {"text", "prompt", "ids"};

bool record_reads_field(const char *key) {
    for (size_t i = 0; i < COUNT_OF(FIRST_PARTS); i++)
        if (strcmp(key, FIRST_PARTS[i]) == 0) return true;
    return strcmp(key, "completion") == 0 || strcmp(key, "id") == 0;
}

/* Tables written as JSON put null in the columns that a row lacks. */
static const json_t *field(const json_t *json, const char *key) {
    const json_t *value = json_object_get(json, key);
    return json_is_null(value) ? NULL : value;
}

static idem_status append_ids(struct record *record, const idem_model *model, const char *key,
                              const json_t *array, idem_error *err) {
    if (!json_is_array(array)) return FAIL(err, IDEM_ERR_FORMAT, "\"%s\" must be an array of token ids", key);
    for (size_t i = 0; i < json_array_size(array); i++) {
        const json_t *item = json_array_get(array, i);
        double number = json_number_value(item);
        if (!json_is_number(item) || !(number >= INT32_MIN && number <= INT32_MAX) ||
            number != (int32_t)number)
            return FAIL(err, IDEM_ERR_FORMAT, "%s[%zu] is not a token id: it must be a whole number below %d",
                        key, i, idem_model_describe(model)->n_vocab);
        int32_t id = (int32_t)number;
        buffer_append(&record->ids, &id, sizeof id);
    }
    return IDEM_OK;
}

static idem_status append_text(struct record *record, const idem_model *model, const char *key,
                               const json_t *text, idem_error *err) {
    if (!json_is_string(text)) return FAIL(err, IDEM_ERR_FORMAT, "\"%s\" must be a string", key);
    int32_t *ids;
    size_t n_ids;
    TRY(idem_tokenize(model, json_string_value(text), json_string_length(text), &ids, &n_ids, err));
    buffer_append(&record->ids, ids, n_ids * sizeof *ids);
    idem_free(ids);
    return IDEM_OK;
}

static idem_status read_first_part(struct record *record, const idem_model *model, const json_t *json,
                                   idem_error *err) {
    const char *key = NULL;
    for (size_t i = 0; i < COUNT_OF(FIRST_PARTS); i++) {
        if (!field(json, FIRST_PARTS[i])) continue;
        if (key)
            return FAIL(err, IDEM_ERR_FORMAT, "found both \"%s\" and \"%s\": give one of them", key,
                        FIRST_PARTS[i]);
        key = FIRST_PARTS[i];
    }
    if (!key) return FAIL(err, IDEM_ERR_FORMAT, "found no \"text\", \"prompt\" or \"ids\" field");
    if (strcmp(key, "ids") == 0) return append_ids(record, model, key, field(json, key), err);
    return append_text(record, model, key, field(json, key), err);
}

/* The completion is tokenized apart, so that the prompt keeps the tokens from which a reply would go on. */
static idem_status read_completion(struct record *record, const idem_model *model, const json_t *completion,
                                   idem_error *err) {
    record->n_prompt = record->ids.size / sizeof(int32_t);
    if (record->n_prompt == 0)
        return FAIL(err, IDEM_ERR_FORMAT,
                    "the prompt is empty, so the completion's first token has no logprob");
    if (json_is_array(completion)) return append_ids(record, model, "completion", completion, err);
    return append_text(record, model, "completion", completion, err);
}

static void keep_id(struct record *record, json_t *json, struct view text) {
    const json_t *id = field(json, "id");
    if (json_is_string(id))
        json_put_bytes(&record->id, NULL, json_string_value(id), json_string_length(id));
    else if (id)
        json_copy_member(&record->id, text, json, "id");
}

idem_status record_read(struct record *record, const idem_model *model, json_t *json, struct view text,
                        idem_error *err) {
    if (json_is_object(json_array_get(json, 0)))
        return FAIL(err, IDEM_ERR_FORMAT,
                    "found an array of objects: put each on a line of its own, as `jq -c '.[]'` does");
    if (json_is_array(json)) {
        TRY(append_ids(record, model, "ids", json, err));
    } else {
        keep_id(record, json, text);
        TRY(read_first_part(record, model, json, err));
        const json_t *completion = field(json, "completion");
        if (completion) TRY(read_completion(record, model, completion, err));
    }
    return record->ids.failed || record->id.failed ? FAIL_NO_MEMORY(err, "the record") : IDEM_OK;
}

void record_clear(struct record *record) {
    buffer_clear(&record->ids);
    buffer_clear(&record->id);
    record->n_prompt = 0;
}

void record_free(struct record *record) {
    buffer_free(&record->ids);
    buffer_free(&record->id);
}
