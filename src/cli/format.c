#include "cli/format.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "base/file_kind.h"
#include "cli/cli.h"

struct line line_trim(struct line line) {
    for (;;) {
        size_t skip = line.size >= 3 && memcmp(line.bytes, "\xEF\xBB\xBF", 3) == 0 ? 3
                      : line.size && isspace((unsigned char)line.bytes[0])         ? 1
                                                                                   : 0;
        if (!skip) return line;
        line.bytes += skip;
        line.size -= skip;
    }
}

static struct line after_first_byte(struct line line) {
    return line_trim((struct line){.bytes = line.bytes + 1, .size = line.size - 1});
}

static bool names_a_field(struct line line) {
    static const char *const KEYS[] = {"\"text\"", "\"prompt\"", "\"ids\""};
    for (size_t i = 0; i < COUNT_OF(KEYS); i++) {
        const char *key = memmem(line.bytes, line.size, KEYS[i], strlen(KEYS[i]));
        if (!key) continue;
        const char *after = key + strlen(KEYS[i]);
        if (after[strspn(after, " \t")] == ':') return true;
    }
    return false;
}

static bool closes_record(struct line line) {
    return line.size >= 2 && line.bytes[line.size - 1] == '}' && strchr("\"']", line.bytes[line.size - 2]);
}

/* "[1] A footnote" and "[Music]" are text; "[1, 2" and "[{" are JSON, whole or not. */
static bool opens_json(struct line line) {
    if (line.bytes[0] != '[') return line.bytes[0] == '{' || names_a_field(line) || closes_record(line);
    struct line rest = after_first_byte(line);
    return strspn(rest.bytes, "0123456789-,[] \t") >= rest.size || strchr("{\"", rest.bytes[0]);
}

/* The next line that is not blank, trimmed. It is empty at the end of the input. */
static idem_status next_line(struct input *input, struct line *line, idem_error *err) {
    for (*line = (struct line){0}; !line->size;) {
        if (input_take_line(input, line))
            *line = line_trim(*line);
        else if (input->ended)
            break;
        else
            TRY(input_read_more(input, err));
    }
    return IDEM_OK;
}

static bool has_extension(const struct input *input, const char *one, const char *other) {
    const char *dot = strrchr(input->name, '.');
    return dot && (strcasecmp(dot, one) == 0 || strcasecmp(dot, other) == 0);
}

/* A bracket alone on the first line, or an array that starts with a record, is not JSON Lines. */
static idem_status find_json_layout(struct input *input, struct line first, enum layout *layout,
                                    idem_error *err) {
    *layout = LAYOUT_LINES;
    if (!first.size || (first.bytes[0] != '[' && first.bytes[0] != '{')) return IDEM_OK;
    bool is_array = first.bytes[0] == '[';
    struct line rest = after_first_byte(first);
    if (rest.size && !is_array) return IDEM_OK;
    if (!rest.size) {
        TRY(next_line(input, &rest, err));
        if (rest.size && (is_array || rest.bytes[0] == '"')) *layout = LAYOUT_OBJECTS;
    }
    if (is_array && rest.size && (rest.bytes[0] == '{' || rest.bytes[0] == '[')) *layout = LAYOUT_ARRAY;
    return IDEM_OK;
}

/* The first line decides for JSON, and so does any later one that is a record: the lines before it are bad.
 */
static idem_status find_layout(struct input *input, bool is_json, enum layout *layout, idem_error *err) {
    struct line line;
    TRY(next_line(input, &line, err));
    const struct file_kind *kind = file_kind_of(line.bytes, line.size);
    if (kind && (kind->class == FILE_POINTER || (kind->class == FILE_RESPONSE && is_json)))
        return FAIL(err, IDEM_ERR_FORMAT, "%s: %s", input->name, kind->description);
    if (is_json || (line.size && opens_json(line))) return find_json_layout(input, line, layout, err);
    while (line.size && !(line.bytes[0] == '{' && names_a_field(line))) TRY(next_line(input, &line, err));
    if (line.size) *layout = LAYOUT_LINES;
    if (!line.size && has_extension(input, ".csv", ".tsv"))
        notice("%s is scored as one text; to score its rows, export them as JSON Lines", input->name);
    return IDEM_OK;
}

idem_status format_detect(struct input *input, enum input_format asked, enum layout *layout,
                          idem_error *err) {
    *layout = asked == FORMAT_JSONL ? LAYOUT_LINES : LAYOUT_TEXT;
    if (asked != FORMAT_AUTO) return IDEM_OK;
    TRY(find_layout(input, has_extension(input, ".jsonl", ".ndjson"), layout, err));
    input_rewind(input);
    return IDEM_OK;
}
