#include "cli/records.h"

#include <string.h>
#include <sys/stat.h>

#include "base/json/writer.h"
#include "base/wrong_file.h"
#include "cli/cli.h"

enum { MAX_NOTED_FIELDS = 32 };

idem_status records_open(struct records *records, struct input *input, enum layout layout, idem_error *err) {
    *records = (struct records){.input = input, .layout = layout};
    return layout == LAYOUT_LINES ? IDEM_OK : input_read_all(input, err);
}

idem_status records_open_file(struct records *records, struct input *input, const char *path,
                              idem_error *err) {
    *records = (struct records){0};
    enum layout layout;
    TRY(input_open(input, path, err));
    TRY(format_detect_json(input, &layout, err));
    return records_open(records, input, layout, err);
}

void records_close(struct records *records) {
    json_decref(records->json);
    buffer_free(&records->id);
    json_decref(records->noted_fields);
}

/* ---- Finding a record's text ---- */

static void set_text(struct record *record, struct line line, size_t number) {
    record->number = number;
    record->text = line.text;
    if (line.overlong)
        error_set(&record->error, IDEM_ERR_FORMAT, "it is over the limit of %d MiB", INPUT_MAX_BYTES >> 20);
}

static idem_status take_line(struct records *records, bool wait, struct record *record, idem_error *err) {
    struct input *input = records->input;
    for (struct line line; !record->number;) {
        if (input_take_line(input, &line)) {
            line.text = line_trim(line.text);
            if (line.text.size || line.overlong) set_text(record, line, input->line_number);
            continue;
        }
        records->ended = input->ended;
        if (input->ended || (!wait && !input_ready(input, 0))) break;
        input_forget(input);
        TRY(input_read(input, err));
    }
    return IDEM_OK;
}

/* Outside an array, a line that is no record, such as a comment, is one bad record whatever it holds. */
static size_t record_bytes(const struct records *records, struct view rest) {
    if (records->in_array || rest.data[0] == '{' || rest.data[0] == '[') return json_value_bytes(rest);
    return 1 + strcspn(rest.data + 1, "\r\n");
}

/* Moves on through an input that has been read whole, counting the line ends. */
static struct view advance(struct input *input, size_t n_bytes) {
    const char *text = input->text.data;
    for (size_t end = input->start + n_bytes; input->start < end; input->start++)
        input->line_number +=
            text[input->start] == '\n' || (text[input->start] == '\r' && text[input->start + 1] != '\n');
    return (struct view){text + input->start, input->text.size - input->start};
}

/* Takes a record that may span lines. Its number is that of the line where it starts. */
static void take_spanning(struct records *records, struct record *record) {
    struct input *input = records->input;
    struct view rest = advance(input, 0);
    for (;; rest = advance(input, 1)) {
        rest = advance(input, rest.size - line_trim(rest).size);
        bool is_bracket = records->layout == LAYOUT_ARRAY && rest.data[0] == (records->in_array ? ']' : '[');
        if (!is_bracket && rest.data[0] != ',') break;
        records->in_array ^= is_bracket;
    }
    if (rest.size) {
        rest.size = record_bytes(records, rest);
        set_text(record, (struct line){.text = rest}, input->line_number + 1);
        advance(input, rest.size);
    } else if (records->in_array) {
        records->in_array = false;
        record->number = input->line_number + 1;
        error_set(&record->error, IDEM_ERR_FORMAT, "the array has no end, so the input is cut short");
    } else {
        records->ended = true;
    }
}

static idem_status take_text(struct records *records, bool wait, struct record *record, idem_error *err) {
    *record = (struct record){0};
    if (records->layout == LAYOUT_LINES) return take_line(records, wait, record, err);
    take_spanning(records, record);
    return IDEM_OK;
}

size_t records_count(const char *path) {
    struct stat status;
    bool is_stdin = strcmp(path, "-") == 0 || strncmp(path, "/dev/", 5) == 0;
    if (is_stdin || stat(path, &status) != 0 || !S_ISREG(status.st_mode)) return 0;
    struct input input;
    struct records records;
    struct record record;
    idem_error err;
    size_t count = 0;
    if (records_open_file(&records, &input, path, &err) == IDEM_OK)
        while (take_text(&records, true, &record, &err) == IDEM_OK && record.number) count++;
    records_close(&records);
    input_close(&input);
    return count;
}

/* ---- Parsing it ---- */

static void refuse_json(const struct records *records, const struct json_problem *problem,
                        struct record *record) {
    const char *hint =
        records->may_be_text && !records->n_taken ? "; for plain text, give --format text" : "";
    if (!problem->line)
        record->error = problem->error;
    else if (records->layout == LAYOUT_LINES)
        error_set(&record->error, IDEM_ERR_FORMAT, "not a JSON object on one line: %s (column %d)%s",
                  problem->error.message, problem->column, hint);
    else
        error_set(&record->error, IDEM_ERR_FORMAT, "not a JSON object: %s (line %zu)%s",
                  problem->error.message, record->number + (size_t)problem->line - 1, hint);
}

static idem_status keep_id(struct records *records, struct record *record, idem_error *err) {
    const json_t *id = record_field(record, "id");
    buffer_clear(&records->id);
    if (json_is_string(id))
        json_put_bytes(&records->id, NULL, json_string_value(id), json_string_length(id));
    else if (id)
        json_copy_member(&records->id, record->text, record->json, "id");
    if (id) record->id = records->id.data;
    return records->id.failed ? FAIL_NO_MEMORY(err, "a record's id") : IDEM_OK;
}

static idem_status parse(struct records *records, struct record *record, idem_error *err) {
    struct json_problem problem;
    json_decref(records->json);
    /* pandas writes NaN in the columns that a row lacks. */
    records->json = record->json =
        json_read(record->text.data, record->text.size, JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES,
                  JSON_NAN_AS_NULL, &problem);
    if (record->json) return keep_id(records, record, err);
    refuse_json(records, &problem, record);
    /* One error is enough for an array that ends inside a record. */
    if (records->input->start == records->input->text.size) records->in_array = false;
    return IDEM_OK;
}

idem_status records_take(struct records *records, bool wait, struct record *record, idem_error *err) {
    TRY(take_text(records, wait, record, err));
    if (record->number && record->error.status == IDEM_OK) TRY(parse(records, record, err));
    records->n_taken += record->number != 0;
    return IDEM_OK;
}

void records_note_fields(struct records *records, const struct record *record,
                         bool (*is_read)(const char *key), const char *remark) {
    if (!records->noted_fields) records->noted_fields = json_object();
    json_t *noted = records->noted_fields;
    for (void *at = json_object_iter(record->json); at; at = json_object_iter_next(record->json, at)) {
        const char *key = json_object_iter_key(at);
        if (strcmp(key, "id") == 0 || is_read(key) || json_is_null(json_object_iter_value(at))) continue;
        if (json_object_get(noted, key) || json_object_size(noted) == MAX_NOTED_FIELDS) continue;
        json_object_set_new(noted, key, json_true());
        notice("%s, line %zu: the field \"%s\" %s", records->input->name, record->number,
               excerpt_text(key).text, remark);
    }
}
