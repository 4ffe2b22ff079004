#include "cli/documents.h"

#include <string.h>

#include "base/wrong_file.h"
#include "cli/cli.h"

enum { MAX_NOTED_FIELDS = 32 };

static idem_status read_plain(struct documents *documents, idem_error *err) {
    struct input *input = documents->input;
    if (input_unify_line_ends(input)) notice("%s has CRLF line ends, which are scored as LF", input->name);
    idem_error cause;
    if (idem_tokenize(documents->model, input->text.data, input->text.size, &documents->ids,
                      &documents->n_ids, &cause) != IDEM_OK)
        return FAIL(err, cause.status, "%s: %s", input->name, cause.message);
    if (documents->n_ids < 2)
        return FAIL(err, IDEM_ERR_ARGUMENT, "%s: nothing to score: that takes two tokens, and it has %zu",
                    input->name, documents->n_ids);
    if (memchr(input->text.data, '\r', input->text.size))
        notice("%s has carriage returns, which are scored like any other character", input->name);
    if (!documents->window) documents->window = documents->n_ids;
    return IDEM_OK;
}

idem_status documents_open(struct documents *documents, struct input *input, const idem_model *model,
                           const struct options *options, idem_error *err) {
    *documents = (struct documents){.model = model, .input = input, .window = (size_t)options->window};
    TRY(format_detect(input, options->format, &documents->layout, err));
    documents->plain = documents->layout == LAYOUT_TEXT;
    if (documents->plain ? options->top : options->window)
        return FAIL(err, IDEM_ERR_ARGUMENT, "%s: %s; --format says how to read it", input->name,
                    documents->plain ? "--top is for JSON Lines, and this reads as plain text"
                                     : "--window is for plain text, and this reads as JSON Lines");
    if (documents->layout != LAYOUT_LINES) TRY(input_read_all(input, err));
    return documents->plain ? read_plain(documents, err) : IDEM_OK;
}

void documents_close(struct documents *documents) {
    idem_free(documents->ids);
    record_free(&documents->record);
    json_decref(documents->noted_fields);
}

/* ---- Records ---- */

/* Names each field that is left out, where it first appears, since it may be a misnamed completion. */
static void note_other_fields(struct documents *documents, json_t *json, size_t number) {
    if (!documents->noted_fields) documents->noted_fields = json_object();
    json_t *noted = documents->noted_fields;
    for (void *at = json_object_iter(json); at; at = json_object_iter_next(json, at)) {
        const char *key = json_object_iter_key(at);
        if (record_reads_field(key) || json_is_null(json_object_iter_value(at))) continue;
        if (json_object_get(noted, key) || json_object_size(noted) == MAX_NOTED_FIELDS) continue;
        json_object_set_new(noted, key, json_true());
        notice("%s, line %zu: the field \"%s\" is not scored; only \"completion\" follows the prompt",
               documents->input->name, number, excerpt_text(key).text);
    }
}

static void refuse_json(const struct documents *documents, const struct json_problem *problem,
                        struct document *document) {
    const char *hint = documents->n_taken ? "" : "; for plain text, give --format text";
    if (!problem->line)
        document->error = problem->error;
    else if (documents->layout == LAYOUT_LINES)
        error_set(&document->error, IDEM_ERR_FORMAT, "not a JSON object on one line: %s (column %d)%s",
                  problem->error.message, problem->column, hint);
    else
        error_set(&document->error, IDEM_ERR_FORMAT, "not a JSON object: %s (line %zu)%s",
                  problem->error.message, document->number + (size_t)problem->line - 1, hint);
}

static void read_document(struct documents *documents, struct line line, size_t number,
                          struct document *document) {
    document->number = number;
    if (line.overlong) {
        error_set(&document->error, IDEM_ERR_FORMAT, "it is over the limit of %d MiB", INPUT_MAX_BYTES >> 20);
        return;
    }
    /* pandas writes NaN in the columns that a row lacks. */
    struct json_problem problem;
    json_t *json =
        json_read(line.text.data, line.text.size, JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, "null", &problem);
    if (!json) {
        refuse_json(documents, &problem, document);
        return;
    }
    struct record *record = &documents->record;
    record_clear(record);
    if (record_read(record, documents->model, json, line.text, &document->error) == IDEM_OK)
        note_other_fields(documents, json, number);
    json_decref(json);
    document->ids = (const int32_t *)record->ids.data;
    document->n_ids = record->ids.size / sizeof *document->ids;
    document->n_prompt = record->n_prompt;
    if (record->id.size && !record->id.failed) document->id = record->id.data;
}

static idem_status take_line(struct documents *documents, bool wait, struct document *document,
                             idem_error *err) {
    struct input *input = documents->input;
    for (struct line line; !document->number;) {
        if (input_take_line(input, &line)) {
            line.text = line_trim(line.text);
            if (line.text.size || line.overlong) read_document(documents, line, input->line_number, document);
            continue;
        }
        documents->ended = input->ended;
        if (input->ended || (!wait && !input_ready(input, 0))) break;
        input_forget(input);
        TRY(input_read(input, err));
    }
    return IDEM_OK;
}

/* Outside an array, a line that is no record, such as a comment, is one bad document whatever it holds. */
static size_t document_bytes(const struct documents *documents, struct view rest) {
    if (documents->in_array || rest.data[0] == '{' || rest.data[0] == '[') return json_value_bytes(rest);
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
static void take_spanning(struct documents *documents, struct document *document) {
    struct input *input = documents->input;
    struct view rest = advance(input, 0);
    for (;; rest = advance(input, 1)) {
        rest = advance(input, rest.size - line_trim(rest).size);
        bool is_bracket =
            documents->layout == LAYOUT_ARRAY && rest.data[0] == (documents->in_array ? ']' : '[');
        if (!is_bracket && rest.data[0] != ',') break;
        documents->in_array ^= is_bracket;
    }
    if (rest.size) {
        rest.size = document_bytes(documents, rest);
        read_document(documents, (struct line){.text = rest}, input->line_number + 1, document);
        if (!advance(input, rest.size).size && document->error.status != IDEM_OK) documents->in_array = false;
    } else if (documents->in_array) {
        documents->in_array = false;
        document->number = input->line_number + 1;
        error_set(&document->error, IDEM_ERR_FORMAT, "the array has no end, so the input is cut short");
    } else {
        documents->ended = true;
    }
}

static void take_piece(struct documents *documents, struct document *document) {
    size_t first = documents->n_taken * documents->window;
    documents->ended = first >= documents->n_ids;
    if (documents->ended) return;
    document->number = documents->n_taken + 1;
    document->ids = documents->ids + first;
    document->n_ids = MIN(documents->window, documents->n_ids - first);
}

idem_status documents_take(struct documents *documents, bool wait, struct document *document,
                           idem_error *err) {
    *document = (struct document){0};
    if (documents->plain)
        take_piece(documents, document);
    else if (documents->layout == LAYOUT_LINES)
        TRY(take_line(documents, wait, document, err));
    else
        take_spanning(documents, document);
    documents->n_taken += document->number != 0;
    if (documents->ended && documents->n_taken == 0)
        return FAIL(err, IDEM_ERR_ARGUMENT, "%s: nothing to score: it is empty", documents->input->name);
    return IDEM_OK;
}

void documents_report(const struct documents *documents, size_t number, const idem_error *error) {
    const char *name = documents->input->name;
    if (!documents->plain)
        notice("%s, line %zu: %s", name, number, error->message);
    else if (documents->window < documents->n_ids)
        notice("%s, window %zu: %s", name, number, error->message);
    else
        notice("%s: %s%s", name, error->message,
               error->status == IDEM_ERR_CONTEXT ? "; --window N scores it in pieces" : "");
}
