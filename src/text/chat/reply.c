/* The parts of a reply, and its reasoning and its answer. */
#include "text/chat/reply.h"

#include <stdlib.h>

#include "text/chat/reply_state.h"
#include "text/chat/tools.h"

/* ---- The input ---- */

struct view reply_take(idem_reply *reply, size_t n_bytes) {
    struct view taken = view_slice(reply->rest, 0, n_bytes);
    reply->rest = view_slice(reply->rest, n_bytes, reply->rest.size);
    return taken;
}

size_t reply_count_plain(const idem_reply *reply, bool stops_at_newline) {
    const char *bytes = reply->rest.data;
    size_t n_bytes = 1;
    while (n_bytes < reply->rest.size && bytes[n_bytes] != '<' &&
           !(stops_at_newline && bytes[n_bytes] == '\n'))
        n_bytes++;
    return n_bytes;
}

void reply_drop_held(idem_reply *reply) {
    reply->failed |= reply->held.failed;
    buffer_clear(&reply->held);
}

/* ---- Parts ---- */

static void publish(idem_reply *reply) {
    idem_part *part = reply_last_part(reply);
    reply->failed |= reply->text.failed || reply->held.failed || reply->input.failed;
    if (!part) return;
    part->text = reply->text.data;
    part->n_bytes = reply->text.size;
}

static bool is_in_part(const idem_reply *reply, idem_part_kind kind) {
    return reply->n_parts && reply_last_part(reply)->kind == kind;
}

static bool make_room_for_part(idem_reply *reply) {
    if (reply->n_parts < reply->capacity) return true;
    size_t capacity = MAX(2 * reply->capacity, 4);
    idem_part *parts = realloc(reply->parts, capacity * sizeof *parts);
    if (!parts) return false;
    reply->parts = parts;
    reply->capacity = capacity;
    return true;
}

bool reply_open_part(idem_reply *reply, idem_part_kind kind, struct view name) {
    publish(reply);
    bool ends_answer = is_in_part(reply, IDEM_PART_ANSWER);
    char *copy = make_room_for_part(reply) ? strndup(name.data, name.size) : NULL;
    reply->failed |= !copy;
    if (!copy) return false;
    if (ends_answer) reply_last_part(reply)->complete = true;
    reply->parts[reply->n_parts++] = (idem_part){.kind = kind, .name = copy};
    reply->text = (struct buffer){0};
    buffer_append_text(&reply->text, "");
    return true;
}

void reply_add_answer(idem_reply *reply, struct view text) {
    if (reply->held.size + text.size == 0) return;
    if (!is_in_part(reply, IDEM_PART_ANSWER) && !reply_open_part(reply, IDEM_PART_ANSWER, view_of("")))
        return;
    buffer_append(&reply->text, reply->held.data, reply->held.size);
    buffer_append(&reply->text, text.data, text.size);
    reply_drop_held(reply);
}

/* ---- Reasoning ---- */

static void open_reasoning(idem_reply *reply) {
    reply_open_part(reply, IDEM_PART_REASONING, view_of(""));
    reply->state = AT_REASONING;
}

static void close_reasoning(idem_reply *reply, enum reply_state state) {
    reply_last_part(reply)->complete = true;
    reply->markdown = (struct markdown){0};
    reply->state = state;
}

static void take_think_tag(idem_reply *reply, struct tag tag) {
    reply_take(reply, tag.end);
    reply->skips_newlines = true;
}

/* At the edges of the reasoning a think tag opens it, or else repeats what has been said. */
static bool read_edge(idem_reply *reply) {
    const struct scanner scanner = reply_scanner(reply);
    struct tag tag = scan_next_tag(&scanner, 0);
    if (tag.kind == TAG_WAIT) return false;
    bool opens = reply->state == AT_START && tag.kind == TAG_THINK;
    if (opens) open_reasoning(reply);
    if (tag.kind == (reply->state == AT_REASONING ? TAG_THINK : TAG_THINK_END))
        take_think_tag(reply, tag);
    else
        reply->state = reply->state == AT_REASONING ? IN_REASONING : IN_ANSWER;
    return true;
}

static struct opening find_opening(const idem_reply *reply) {
    const struct scanner scanner = reply_scanner(reply);
    if (!reply->schemas) return (struct opening){.match = MATCH_NO};
    return scan_opening(&scanner, 0, markdown_starts_line(&reply->markdown));
}

/* A call in the reasoning is only a thought, unless the model never closes its reasoning, and ends its turn
 * with calls from here on. If not, the lookahead is left where the reasoning goes on. */
static enum match calls_end_turn(idem_reply *reply) {
    const struct scanner scanner = reply_scanner(reply);
    struct lookahead *ahead = &reply->lookahead;
    for (; ahead->at < reply->rest.size; ahead->at++) {
        struct tag tag = scan_tag(&scanner, ahead->at);
        if (tag.kind == TAG_WAIT) return MATCH_WAIT;
        if (tag.kind == TAG_THINK_END) return MATCH_NO;
        if (tag.kind != TAG_CALL_END && tag.kind != TAG_FUNCTION_END) continue;
        enum match goes_on = scan_sequel(&scanner, tag.end);
        if (goes_on != MATCH_YES) return goes_on;
        ahead->ends_in_call = scan_next_tag(&scanner, tag.end).kind == TAG_REPLY_END;
    }
    if (!reply->ended) return MATCH_WAIT;
    return ahead->ends_in_call && !reply->cut_off ? MATCH_YES : MATCH_NO;
}

static bool read_reasoning(idem_reply *reply) {
    const struct scanner scanner = reply_scanner(reply);
    struct tag tag = scan_tag(&scanner, 0);
    if (tag.kind == TAG_THINK_END) {
        take_think_tag(reply, tag);
        close_reasoning(reply, AFTER_REASONING);
        return true;
    }
    struct opening opening = find_opening(reply);
    if (tag.kind == TAG_WAIT || opening.match == MATCH_WAIT) return false;
    size_t n_bytes = opening.match == MATCH_YES ? opening.end : reply_count_plain(reply, false);
    if (opening.match == MATCH_YES && !markdown_shows_example(&reply->markdown)) {
        enum match is_meant = calls_end_turn(reply);
        if (is_meant == MATCH_WAIT) return false;
        n_bytes = reply->lookahead.at;
        reply->lookahead = (struct lookahead){0};
        if (is_meant == MATCH_YES) {
            close_reasoning(reply, IN_ANSWER);
            return true;
        }
    }
    struct view text = reply_take(reply, n_bytes);
    markdown_read(&reply->markdown, text);
    buffer_append(&reply->text, text.data, text.size);
    return true;
}

/* ---- The answer ---- */

static void take_answer(idem_reply *reply, size_t n_bytes) {
    struct view text = reply_take(reply, n_bytes);
    markdown_read(&reply->markdown, text);
    size_t n_firm = text.size;
    while (reply->schemas && n_firm && is_blank(text.data[n_firm - 1])) n_firm--;
    if (n_firm) reply_add_answer(reply, view_slice(text, 0, n_firm));
    buffer_append(&reply->held, text.data + n_firm, text.size - n_firm);
}

/* An example of a call stays in the answer, and so does what only looks like the start of one. */
static bool read_answer(idem_reply *reply) {
    struct opening opening = find_opening(reply);
    if (opening.match == MATCH_WAIT) return false;
    if (opening.match == MATCH_NO)
        take_answer(reply, reply_count_plain(reply, false));
    else if (markdown_shows_example(&reply->markdown))
        take_answer(reply, opening.end);
    else
        call_open(reply, opening);
    return true;
}

/* ---- The whole ---- */

/* Returns false if it needs more text. */
static bool read_some(idem_reply *reply) {
    static bool (*const READERS[])(idem_reply *) = {
        [AT_START] = read_edge,        [AT_REASONING] = read_edge,         [IN_REASONING] = read_reasoning,
        [AFTER_REASONING] = read_edge, [IN_ANSWER] = read_answer,          [IN_CALL] = call_read_between,
        [IN_VALUE] = call_read_value,  [AT_VALUE] = call_read_value_start, [IN_JSON_CALL] = call_read_json,
        [AFTER_CALL] = call_read_after};
    reply->skips_newlines &= reply->rest.data[0] == '\n';
    if (!reply->skips_newlines) return READERS[reply->state](reply);
    reply_take(reply, 1);
    return true;
}

static void read_input(idem_reply *reply) {
    publish(reply);
    reply->rest = (struct view){reply->input.data, reply->input.size};
    while (reply->rest.size && !reply->failed && read_some(reply)) publish(reply);
    if (reply->rest.size == reply->input.size) return;
    memmove(reply->input.data, reply->rest.data, reply->rest.size);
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

idem_status idem_reply_finish(idem_reply *reply, bool cut_off, idem_error *err) {
    if (reply->ended) return status_of(reply, err);
    reply->ended = true;
    reply->cut_off = cut_off;
    read_input(reply);
    if (!reply->failed) call_finish(reply);
    if (reply->state == IN_JSON_CALL || !is_in_part(reply, IDEM_PART_CALL))
        reply_add_answer(reply, view_of(""));
    if (is_in_part(reply, IDEM_PART_ANSWER)) reply_last_part(reply)->complete = true;
    return status_of(reply, err);
}

/* Whether it was cut off matters only to text that is still held back. */
idem_status idem_reply_end(idem_reply *reply, idem_error *err) {
    size_t end = reply->input.size, length = strlen(CALL_END);
    while (end && is_blank(reply->input.data[end - 1])) end--;
    bool ends_in_call = end >= length && memcmp(reply->input.data + end - length, CALL_END, length) == 0;
    return idem_reply_finish(reply, !ends_in_call, err);
}

const idem_part *idem_reply_part(const idem_reply *reply, size_t index) {
    return index < reply->n_parts && !reply->failed ? &reply->parts[index] : NULL;
}

static idem_status expect_calls(idem_reply *reply, idem_call_dialect dialect, const idem_tools *tools,
                                idem_error *err) {
    if (!tools->n_definitions && !tools->must_call) return IDEM_OK;
    TRY(tools_read_schemas(tools, &reply->schemas, err));
    TRY(tools_need_dialect(dialect, err));
    reply->given = json_object();
    tools_write_opening(&reply->input, dialect, tools);
    return reply->given ? IDEM_OK : FAIL_NO_MEMORY(err, "the reply");
}

static idem_status start(idem_reply *reply, idem_call_dialect dialect, const idem_reply_options *options,
                         idem_error *err) {
    buffer_append_text(&reply->held, "");
    reply->state = options->plain ? IN_ANSWER : AT_START;
    if (options->in_reasoning && !options->plain) open_reasoning(reply);
    if (options->tools && !options->plain) TRY(expect_calls(reply, dialect, options->tools, err));
    return idem_reply_push(reply, "", 0, err);
}

idem_status reply_open(idem_call_dialect dialect, const idem_reply_options *options, idem_reply **out,
                       idem_error *err) {
    *out = calloc(1, sizeof **out);
    if (!*out) return FAIL_NO_MEMORY(err, "the reply");
    idem_status status = start(*out, dialect, options, err);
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
    json_decref(reply->given);
    buffer_free(&reply->input);
    buffer_free(&reply->held);
    buffer_free(&reply->text);
    free(reply);
}
