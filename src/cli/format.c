#include "cli/format.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "base/wrong_file.h"
#include "cli/cli.h"

struct view line_trim(struct view line) {
    for (;;) {
        if (view_starts_with(line, view_of(UTF8_MARK)))
            line = view_slice(line, strlen(UTF8_MARK), line.size);
        else if (line.size && isspace((unsigned char)line.data[0]))
            line = view_slice(line, 1, line.size);
        else
            return line;
    }
}

static struct view after_first_byte(struct view line) { return line_trim(view_slice(line, 1, line.size)); }

/* "[1, 2" and "[{" are JSON, whole or not; "[1] A footnote" and "[Music]" are text. */
static bool opens_json(struct view line) {
    if (line.data[0] != '[') return line.data[0] == '{';
    struct view rest = after_first_byte(line);
    return strspn(rest.data, "0123456789-,[] \t") >= rest.size || strchr("{\"", rest.data[0]);
}

static bool is_record(struct view line) {
    static const char *const KEYS[] = {"\"text\"", "\"prompt\"", "\"ids\"", "\"messages\""};
    if (!opens_json(line)) return false;
    for (size_t i = 0; i < COUNT_OF(KEYS); i++) {
        size_t end = view_find(line, KEYS[i]) + strlen(KEYS[i]);
        if (end < line.size && line.data[end + strspn(line.data + end, " \t")] == ':') return true;
    }
    return false;
}

/* What people put above JSON, though JSON has no such thing. */
static bool is_comment_or_fence(struct view line) {
    static const char *const STARTS[] = {"//", "/*", "#", "```"};
    for (size_t i = 0; i < COUNT_OF(STARTS); i++)
        if (view_starts_with(line, view_of(STARTS[i]))) return true;
    return false;
}

static bool has_extension(const struct input *input, const char *extension) {
    const char *dot = strrchr(input->name, '.');
    return dot && strcasecmp(dot, extension) == 0;
}

/* The next line that is not blank, trimmed. It is empty at the end of the input. */
static idem_status next_line(struct input *input, struct view *text, idem_error *err) {
    for (*text = view_of(""); !text->size;) {
        struct line line;
        if (input_take_line(input, &line))
            *text = line_trim(line.text);
        else if (input->ended)
            break;
        else
            TRY(input_read_more(input, err));
    }
    return IDEM_OK;
}

/* A bracket alone on its line, or an array that starts with a record, is not JSON Lines. */
static idem_status find_json_layout(struct input *input, struct view first, enum layout *layout,
                                    idem_error *err) {
    *layout = LAYOUT_LINES;
    bool is_array = first.data[0] == '[';
    struct view rest = after_first_byte(first);
    if (rest.size && !is_array) return IDEM_OK;
    if (!rest.size) {
        TRY(next_line(input, &rest, err));
        if (rest.size && (is_array || rest.data[0] == '"')) *layout = LAYOUT_OBJECTS;
    }
    if (is_array && rest.size && (rest.data[0] == '{' || rest.data[0] == '[')) *layout = LAYOUT_ARRAY;
    return IDEM_OK;
}

/* Looks for the line where JSON starts. If there is one, the lines before it are bad records. */
static idem_status find_layout(struct input *input, bool is_json, enum layout *layout, idem_error *err) {
    *layout = is_json ? LAYOUT_LINES : LAYOUT_TEXT;
    struct view line;
    TRY(next_line(input, &line, err));
    const struct view start = {input->text.data, input->text.size};
    TRY(refuse_lfs_pointer(input->name, start, err));
    TRY(refuse_binary(input->name, line, err));
    if (is_json) TRY(refuse_web_page(input->name, start, err));
    for (bool in_prose = false; line.size;) {
        if (in_prose ? is_record(line) : opens_json(line)) return find_json_layout(input, line, layout, err);
        in_prose |= !is_json && !is_comment_or_fence(line);
        TRY(next_line(input, &line, err));
    }
    if (!is_json && (has_extension(input, ".csv") || has_extension(input, ".tsv")))
        notice("%s is scored as one text; to score its rows, export them as JSON Lines", input->name);
    return IDEM_OK;
}

idem_status format_detect(struct input *input, enum input_format asked, enum layout *layout,
                          idem_error *err) {
    *layout = asked == FORMAT_JSONL ? LAYOUT_LINES : LAYOUT_TEXT;
    if (asked != FORMAT_AUTO) return IDEM_OK;
    bool is_json =
        has_extension(input, ".json") || has_extension(input, ".jsonl") || has_extension(input, ".ndjson");
    TRY(find_layout(input, is_json, layout, err));
    input_rewind(input);
    return IDEM_OK;
}

idem_status format_detect_json(struct input *input, enum layout *layout, idem_error *err) {
    TRY(find_layout(input, true, layout, err));
    input_rewind(input);
    return IDEM_OK;
}
