#include "formats/json_file.h"

#include "base/json/reader.h"
#include "formats/diagnose.h"
#include "formats/text_file.h"

/* Not null, which would pass for "take the default" in a field that is read. */
static const struct json_stand_ins NOT_FINITE = {"[]", "[]"};

static idem_status refuse(const char *path, struct view text, const struct json_problem *problem,
                          idem_error *err) {
    if (!memchr(text.data, '{', text.size))
        return FAIL(err, IDEM_ERR_FORMAT, "%s: not a JSON object (it starts with '%s'); download it again",
                    path, excerpt_start(text).text);
    if (problem->cut_short)
        return FAIL(err, IDEM_ERR_FORMAT, "%s: the file is cut short at line %d; download it again", path,
                    problem->line);
    if (!problem->line) return FAIL(err, problem->error.status, "%s: %s", path, problem->error.message);
    return FAIL(err, IDEM_ERR_FORMAT, "%s: not valid JSON at line %d, column %d: %s", path, problem->line,
                problem->column, excerpt_text(problem->error.message).text);
}

static idem_status check_root(const char *path, const json_t *root, idem_error *err) {
    if (!json_is_object(root))
        return FAIL(err, IDEM_ERR_FORMAT, "%s: holds a JSON array, where an object is needed", path);
    const char *error = json_string_value(json_object_get(root, "error"));
    if (!error || json_object_size(root) > 1) return IDEM_OK;
    return FAIL(err, IDEM_ERR_FORMAT,
                "%s: a server's error message ('%s'), not the file itself; download it again", path,
                excerpt_text(error).text);
}

static idem_status read_object(const char *path, struct buffer *text, json_t **root, idem_error *err) {
    TRY(text_file_read(path, text, err));
    TRY(diagnose_empty(path, text->size, err));
    struct json_problem problem;
    *root = json_read(text->data, text->size, JSON_ALLOW_NUL, NOT_FINITE, &problem);
    return *root ? check_root(path, *root, err)
                 : refuse(path, (struct view){text->data, text->size}, &problem, err);
}

idem_status json_file_read(const char *path, json_t **out, idem_error *err) {
    struct buffer text = {0};
    json_t *root = NULL;
    idem_status status = read_object(path, &text, &root, err);
    buffer_free(&text);
    if (status != IDEM_OK) json_decref(root);
    *out = status == IDEM_OK ? root : NULL;
    return status;
}

bool json_whole_number(const json_t *value, int64_t low, int64_t high, int64_t *out) {
    if (!json_is_number(value)) return false;
    double number = json_number_value(value);
    if (!(number >= (double)low && number <= (double)high) || number != (double)(int64_t)number) return false;
    *out = (int64_t)number;
    return true;
}
