#include "cli/documents.h"

#include <string.h>

#include "base/json/reader.h"
#include "cli/cli.h"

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

void documents_close(struct documents *documents) { free(documents->ids); }

/* ---- Records ---- */

static idem_status read_ids(struct documents *documents, const json_t *array, idem_error *err) {
    if (!json_is_array(array)) return FAIL(err, IDEM_ERR_FORMAT, "\"ids\" must be an array of token ids");
    size_t n_ids = json_array_size(array);
    documents->ids = malloc(MAX(n_ids, 1) * sizeof *documents->ids);
    if (!documents->ids) return FAIL_NO_MEMORY(err, "the token ids");
    for (size_t i = 0; i < n_ids; i++) {
        const json_t *item = json_array_get(array, i);
        if (json_is_object(item))
            return FAIL(err, IDEM_ERR_FORMAT,
                        "found an array of objects: put each on a line of its own, as `jq -c '.[]'` does");
        double id = json_number_value(item);
        if (!json_is_number(item) || !(id >= INT32_MIN && id <= INT32_MAX) || id != (int32_t)id)
            return FAIL(err, IDEM_ERR_FORMAT,
                        "ids[%zu] is not a token id: it must be a whole number below %d", i,
                        idem_model_describe(documents->model)->n_vocab);
        documents->ids[i] = (int32_t)id;
    }
    documents->n_ids = n_ids;
    return IDEM_OK;
}

/* Tables written as JSON put null in the columns that a row lacks. */
static const json_t *field(const json_t *record, const char *key) {
    const json_t *value = json_object_get(record, key);
    return json_is_null(value) ? NULL : value;
}

static idem_status read_record(struct documents *documents, const json_t *record, idem_error *err) {
    if (json_is_array(record)) return read_ids(documents, record, err);
    const json_t *ids = field(record, "ids");
    const char *key = field(record, "text") || ids ? "text" : "prompt";
    const json_t *text = field(record, key);
    if (ids && text) return FAIL(err, IDEM_ERR_FORMAT, "found both \"text\" and \"ids\": give one of them");
    if (ids) return read_ids(documents, ids, err);
    if (!text) return FAIL(err, IDEM_ERR_FORMAT, "found no \"text\", \"prompt\" or \"ids\" field");
    if (!json_is_string(text)) return FAIL(err, IDEM_ERR_FORMAT, "\"%s\" must be a string", key);
    return idem_tokenize(documents->model, json_string_value(text), json_string_length(text), &documents->ids,
                         &documents->n_ids, err);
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

static void read_document(struct documents *documents, struct line text, size_t number,
                          struct document *document) {
    free(documents->ids);
    documents->ids = NULL;
    documents->n_ids = 0;
    document->number = number;
    if (text.overlong) {
        error_set(&document->error, IDEM_ERR_FORMAT, "it is over the limit of %d MiB", INPUT_MAX_BYTES >> 20);
        return;
    }
    /* pandas writes NaN in the columns that a row lacks. */
    struct json_problem problem;
    json_t *record =
        json_read(text.bytes, text.size, JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, "null", &problem);
    if (record)
        read_record(documents, record, &document->error);
    else
        refuse_json(documents, &problem, document);
    json_decref(record);
    document->ids = documents->ids;
    document->n_ids = documents->n_ids;
}

static idem_status take_line(struct documents *documents, bool wait, struct document *document,
                             idem_error *err) {
    struct input *input = documents->input;
    for (struct line line; !document->number;) {
        if (input_take_line(input, &line)) {
            line = line_trim(line);
            if (line.size || line.overlong) read_document(documents, line, input->line_number, document);
            continue;
        }
        documents->ended = input->ended;
        if (input->ended || (!wait && !input_ready(input, 0))) break;
        input_forget(input);
        TRY(input_read(input, err));
    }
    return IDEM_OK;
}

/* Where the value at the start of `text` ends, or should have. */
static size_t value_bytes(struct line text) {
    size_t depth = 0, at = 0;
    while (at < text.size) {
        char c = text.bytes[at];
        if (at && !depth && c && strchr(",]\r\n", c)) break;
        at = c == '"' ? json_string_end(text.bytes, text.size, at) : at + 1;
        depth += c == '{' || c == '[';
        if (depth && (c == '}' || c == ']') && --depth == 0) break;
    }
    return at;
}

/* Moves on through an input that has been read whole, counting the line ends. */
static struct line advance(struct input *input, size_t n_bytes) {
    const char *text = input->text.data;
    for (size_t end = input->start + n_bytes; input->start < end; input->start++)
        input->line_number +=
            text[input->start] == '\n' || (text[input->start] == '\r' && text[input->start + 1] != '\n');
    return (struct line){.bytes = text + input->start, .size = input->text.size - input->start};
}

/* Takes a record that may span lines. Its number is that of the line where it starts. */
static void take_spanning(struct documents *documents, struct document *document) {
    struct input *input = documents->input;
    struct line rest = advance(input, 0);
    for (;; rest = advance(input, 1)) {
        rest = advance(input, rest.size - line_trim(rest).size);
        bool is_bracket =
            documents->layout == LAYOUT_ARRAY && rest.bytes[0] == (documents->in_array ? ']' : '[');
        if (!is_bracket && rest.bytes[0] != ',') break;
        documents->in_array ^= is_bracket;
    }
    if (rest.size) {
        rest.size = value_bytes(rest);
        read_document(documents, rest, input->line_number + 1, document);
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
