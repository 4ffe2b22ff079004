/* Each state has a reader that takes what it can be sure of from the front of the input, and leaves the rest
 * for when there is more. So the parts never depend on how the text was cut. */
#include "text/chat/reply.h"

#include <stdlib.h>

#include "base/json/python.h"
#include "text/chat/schema.h"
#include "text/chat/tag_scanner.h"
#include "text/chat/tools.h"

enum state {
    AT_START, /* where the model may open its reasoning */
    IN_REASONING,
    IN_ANSWER,
    AT_VALUE,
    IN_VALUE,
    IN_JSON_CALL,
    AFTER_CALL
};

struct idem_reply {
    enum call_format format; /* CALLS_NONE if there are no tools */
    json_t *schemas;
    enum state state;
    bool skips_newlines; /* those after a think tag belong to it */
    bool ended, failed;

    struct buffer input;
    struct view rest;   /* of the input, while it is being read */
    struct buffer held; /* white space that a call may follow, a value to be typed, or a call in JSON */
    unsigned kinds;     /* that the value may have */
    struct {
        size_t start, depth; /* `start` is the first brace's place in `held` */
        bool in_string, escaped;
    } json;

    idem_part *parts; /* each owns its name and its text, but the last one's text is in `text` */
    size_t n_parts, capacity;
    struct buffer text;
};

static struct view held_text(const idem_reply *reply) {
    return (struct view){reply->held.data, reply->held.size};
}

static void drop_held(idem_reply *reply) {
    reply->failed |= reply->held.failed;
    buffer_clear(&reply->held);
}

static struct view take(idem_reply *reply, size_t n_bytes) {
    struct view taken = view_slice(reply->rest, 0, n_bytes);
    reply->rest = view_slice(reply->rest, n_bytes, reply->rest.size);
    return taken;
}

/* The first byte, which starts no tag, and what follows it up to a byte that may. */
static struct view take_plain(idem_reply *reply, bool stops_at_newline) {
    const char *bytes = reply->rest.data;
    size_t n_bytes = 1;
    while (n_bytes < reply->rest.size && bytes[n_bytes] != '<' &&
           !(stops_at_newline && bytes[n_bytes] == '\n'))
        n_bytes++;
    return take(reply, n_bytes);
}

static bool must_wait(const idem_reply *reply, const struct scanner *scanner) {
    return scanner->match == MATCH_MAYBE && !reply->ended;
}

/* ---- Parts ---- */

static idem_part *last_part(const idem_reply *reply) {
    return reply->n_parts ? &reply->parts[reply->n_parts - 1] : NULL;
}

static void publish(idem_reply *reply) {
    idem_part *part = last_part(reply);
    reply->failed |= reply->text.failed || reply->held.failed || reply->input.failed;
    if (!part) return;
    part->text = reply->text.data;
    part->n_bytes = reply->text.size;
}

/* Returns false, with the reply marked as failed, if there is no memory. */
static bool open_part(idem_reply *reply, idem_part_kind kind, struct view name) {
    publish(reply);
    if (reply->n_parts == reply->capacity) {
        size_t capacity = MAX(2 * reply->capacity, 4);
        idem_part *parts = realloc(reply->parts, capacity * sizeof *parts);
        if (parts) reply->parts = parts, reply->capacity = capacity;
    }
    char *copy = reply->n_parts < reply->capacity ? strndup(name.data, name.size) : NULL;
    reply->failed |= !copy;
    if (!copy) return false;
    if (reply->n_parts) last_part(reply)->complete = true;
    reply->parts[reply->n_parts++] = (idem_part){.kind = kind, .name = copy};
    reply->text = (struct buffer){0};
    buffer_append_text(&reply->text, "");
    return true;
}

static bool is_in_part(const idem_reply *reply, idem_part_kind kind) {
    return reply->n_parts && last_part(reply)->kind == kind;
}

/* Adds what was held back, and then the text. */
static void add_answer(idem_reply *reply, struct view text) {
    if (reply->held.size + text.size == 0) return;
    if (!is_in_part(reply, IDEM_PART_ANSWER) && !open_part(reply, IDEM_PART_ANSWER, view_of(""))) return;
    buffer_append(&reply->text, reply->held.data, reply->held.size);
    buffer_append(&reply->text, text.data, text.size);
    drop_held(reply);
}

/* ---- Calls in tags ---- */

static void close_call(idem_reply *reply) {
    last_part(reply)->complete = true;
    last_part(reply)->n_whole_bytes = reply->text.size - 1;
    reply->state = AFTER_CALL;
}

/* Starts the next argument, or with an empty key ends the call. */
static void go_on_with_call(idem_reply *reply, struct view key) {
    if (key.size == 0) {
        buffer_append_text(&reply->text, "}");
        close_call(reply);
        return;
    }
    last_part(reply)->n_whole_bytes = reply->text.size;
    char name[IDEM_MAX_NAME + 1] = "";
    memcpy(name, key.data, key.size);
    reply->kinds = schema_kinds(json_object_get(reply->schemas, last_part(reply)->name), name);
    buffer_append_text(&reply->text, reply->text.size > 1 ? ", \"" : "\"");
    python_json_escape(&reply->text, key.data, key.size);
    buffer_append_text(&reply->text, reply->kinds == KIND_STRING ? "\": \"" : "\": ");
    reply->state = AT_VALUE;
}

/* A value that is cut off stays an open string, so that nobody takes the call for a whole one. */
static void end_value(idem_reply *reply, bool is_whole) {
    struct view json = is_whole ? schema_read_value(reply->kinds, held_text(reply)) : view_of("");
    if (json.size) {
        buffer_append(&reply->text, json.data, json.size);
    } else {
        if (reply->kinds != KIND_STRING) buffer_append_text(&reply->text, "\"");
        python_json_escape(&reply->text, reply->held.data, reply->held.size);
        if (is_whole) buffer_append_text(&reply->text, "\"");
    }
    drop_held(reply);
}

static bool read_value_start(idem_reply *reply) {
    take(reply, reply->rest.data[0] == '\n');
    reply->state = IN_VALUE;
    return true;
}

/* The format has no escapes. A closing tag counts only if the call goes on properly after it. */
static bool read_value(idem_reply *reply) {
    struct scanner scanner = scanner_of(reply->rest);
    scan_newline(&scanner);
    scan_text(&scanner, "</parameter>");
    bool has_tag = scanner.match == MATCH_YES;
    struct view key = scan_next_key(&scanner);
    if (must_wait(reply, &scanner)) return false;
    if (has_tag && scanner.match == MATCH_MAYBE) { /* the reply ends between two arguments */
        take(reply, reply->rest.size);
        end_value(reply, true);
        last_part(reply)->n_whole_bytes = reply->text.size;
        reply->state = AFTER_CALL;
        return true;
    }
    if (scanner.match == MATCH_YES) {
        take(reply, scanner.at);
        end_value(reply, true);
        go_on_with_call(reply, key);
        return true;
    }
    struct view text = take_plain(reply, true);
    if (reply->kinds == KIND_STRING)
        python_json_escape(&reply->text, text.data, text.size);
    else
        buffer_append(&reply->held, text.data, text.size);
    return true;
}

static bool read_call_end(idem_reply *reply) {
    struct scanner scanner = scanner_of(reply->rest);
    scan_gap(&scanner);
    scan_text(&scanner, "</tool_call>");
    if (must_wait(reply, &scanner)) return false;
    if (scanner.match != MATCH_NO) take(reply, scanner.at);
    reply->state = IN_ANSWER;
    return true;
}

/* ---- Calls in JSON ---- */

static void end_json_call(idem_reply *reply) {
    struct view text = view_slice(held_text(reply), reply->json.start, reply->held.size);
    json_t *call = json_loadb(text.data, text.size, JSON_ALLOW_NUL, NULL);
    json_t *name = json_object_get(call, "name"), *arguments = json_object_get(call, "arguments");
    if (!is_tool_name(name) || !json_is_object(arguments)) {
        add_answer(reply, view_of(""));
        reply->state = IN_ANSWER;
    } else if (open_part(reply, IDEM_PART_CALL, view_of(json_string_value(name)))) {
        python_json_append(&reply->text, arguments, KEYS_AS_GIVEN);
        drop_held(reply);
        close_call(reply);
    }
    json_decref(call);
}

static bool read_json_call(idem_reply *reply) {
    char byte = *take(reply, 1).data;
    buffer_append(&reply->held, &byte, 1);
    if (reply->json.in_string) {
        reply->json.in_string = reply->json.escaped || byte != '"';
        reply->json.escaped = !reply->json.escaped && byte == '\\';
    } else {
        reply->json.in_string = byte == '"';
        reply->json.depth += byte == '{';
        if (byte == '}' && --reply->json.depth == 0) end_json_call(reply);
    }
    return true;
}

/* ---- Reasoning and answer ---- */

static void open_reasoning(idem_reply *reply) {
    open_part(reply, IDEM_PART_REASONING, view_of(""));
    reply->state = IN_REASONING;
}

static bool read_start(idem_reply *reply) {
    struct scanner scanner = scanner_of(reply->rest);
    scan_text(&scanner, "<think>");
    if (must_wait(reply, &scanner)) return false;
    reply->state = IN_ANSWER;
    if (scanner.match != MATCH_YES) return true;
    take(reply, scanner.at);
    open_reasoning(reply);
    reply->skips_newlines = true;
    return true;
}

static bool read_reasoning(idem_reply *reply) {
    struct scanner scanner = scanner_of(reply->rest);
    scan_text(&scanner, "</think>");
    if (must_wait(reply, &scanner)) return false;
    if (scanner.match == MATCH_YES) {
        take(reply, scanner.at);
        last_part(reply)->complete = true;
        reply->state = IN_ANSWER;
        reply->skips_newlines = true;
    } else {
        struct view text = take_plain(reply, false);
        buffer_append(&reply->text, text.data, text.size);
    }
    return true;
}

static void take_answer(idem_reply *reply) {
    struct view text = take_plain(reply, false);
    size_t n_firm = text.size;
    while (reply->format != CALLS_NONE && n_firm && is_blank(text.data[n_firm - 1])) n_firm--;
    if (n_firm) add_answer(reply, view_slice(text, 0, n_firm));
    buffer_append(&reply->held, text.data + n_firm, text.size - n_firm);
}

/* What only looks like the start of a call stays in the answer. */
static bool read_answer(idem_reply *reply) {
    struct scanner scanner = scanner_of(reply->rest);
    struct view name = view_of(""), key = name;
    if (reply->format == CALLS_NONE) scanner.match = MATCH_NO;
    scan_text(&scanner, "<tool_call>");
    if (reply->format == CALLS_IN_JSON) {
        scan_gap(&scanner);
        scan_text(&scanner, "{");
    } else {
        name = scan_named_tag(&scanner, "<function=");
        key = scan_next_key(&scanner);
    }
    if (must_wait(reply, &scanner)) return false;
    if (scanner.match != MATCH_YES) {
        take_answer(reply);
    } else if (reply->format == CALLS_IN_JSON) {
        buffer_append(&reply->held, take(reply, scanner.at).data, scanner.at);
        reply->json.start = reply->held.size - 1;
        reply->json.depth = 1;
        reply->state = IN_JSON_CALL;
    } else if (open_part(reply, IDEM_PART_CALL, name)) {
        take(reply, scanner.at);
        drop_held(reply);
        buffer_append_text(&reply->text, "{");
        go_on_with_call(reply, key);
    }
    return true;
}

/* ---- The whole ---- */

/* Returns false if it needs more text. */
static bool read_some(idem_reply *reply) {
    static bool (*const READERS[])(idem_reply *) = {
        [AT_START] = read_start,       [IN_REASONING] = read_reasoning, [IN_ANSWER] = read_answer,
        [AT_VALUE] = read_value_start, [IN_VALUE] = read_value,         [IN_JSON_CALL] = read_json_call,
        [AFTER_CALL] = read_call_end};
    reply->skips_newlines &= reply->rest.data[0] == '\n';
    if (!reply->skips_newlines) return READERS[reply->state](reply);
    take(reply, 1);
    return true;
}

static void read_input(idem_reply *reply) {
    publish(reply);
    reply->rest = (struct view){reply->input.data, reply->input.size};
    while (reply->rest.size && !reply->failed && read_some(reply)) publish(reply);
    if (reply->rest.size) memmove(reply->input.data, reply->rest.data, reply->rest.size);
    reply->input.size = reply->rest.size;
}

static idem_status status_of(idem_reply *reply, idem_error *err) {
    publish(reply);
    return reply->failed ? FAIL_NO_MEMORY(err, "the reply") : IDEM_OK;
}

idem_status idem_reply_push(idem_reply *reply, const char *text, size_t n_bytes, idem_error *err) {
    if (reply->ended) return FAIL(err, IDEM_ERR_ARGUMENT, "the reply has ended, and takes no more text");
    buffer_append(&reply->input, text, n_bytes);
    read_input(reply);
    return status_of(reply, err);
}

idem_status idem_reply_end(idem_reply *reply, idem_error *err) {
    if (reply->ended) return status_of(reply, err);
    reply->ended = true;
    read_input(reply);
    if (reply->state == AT_VALUE || reply->state == IN_VALUE)
        end_value(reply, false);
    else if (reply->state == IN_JSON_CALL || !is_in_part(reply, IDEM_PART_CALL))
        add_answer(reply, view_of(""));
    if (is_in_part(reply, IDEM_PART_ANSWER)) last_part(reply)->complete = true;
    return status_of(reply, err);
}

const idem_part *idem_reply_part(const idem_reply *reply, size_t index) {
    return index < reply->n_parts && !reply->failed ? &reply->parts[index] : NULL;
}

static idem_status start(idem_reply *reply, enum chat_style style, const idem_reply_options *options,
                         idem_error *err) {
    buffer_append_text(&reply->held, "");
    reply->state = options->plain ? IN_ANSWER : AT_START;
    if (options->in_reasoning && !options->plain) open_reasoning(reply);
    if (options->tools && !options->plain) {
        TRY(tools_read_schemas(style, options->tools, &reply->schemas, err));
        if (options->tools->n_definitions) reply->format = call_format_of(style);
        tools_write_opening(&reply->input, style, options->tools);
    }
    return idem_reply_push(reply, "", 0, err);
}

idem_status reply_open(enum chat_style style, const idem_reply_options *options, idem_reply **out,
                       idem_error *err) {
    *out = calloc(1, sizeof **out);
    if (!*out) return FAIL_NO_MEMORY(err, "the reply");
    idem_status status = start(*out, style, options, err);
    if (status != IDEM_OK) {
        idem_reply_close(*out);
        *out = NULL;
    }
    return status;
}

void idem_reply_close(idem_reply *reply) {
    if (!reply) return;
    for (size_t i = 0; i < reply->n_parts; i++) {
        free((char *)reply->parts[i].name);
        if (i + 1 < reply->n_parts) free((char *)reply->parts[i].text);
    }
    free(reply->parts);
    json_decref(reply->schemas);
    buffer_free(&reply->input);
    buffer_free(&reply->held);
    buffer_free(&reply->text);
    free(reply);
}
