/* The calls in a reply. Neither dialect is read strictly, but a call counts as complete only if the model
 * closed it or went on to another. */
#include "base/json/exact.h"
#include "base/json/python.h"
#include "text/chat/near_json.h"
#include "text/chat/reply_state.h"
#include "text/chat/schema.h"
#include "text/chat/tools.h"

static struct view held_text(const idem_reply *reply) {
    return (struct view){reply->held.data, reply->held.size};
}

static void keep_name(char kept[IDEM_MAX_NAME + 1], struct view name) {
    memcpy(kept, name.data, name.size);
    kept[name.size] = '\0';
}

static void leave_call(idem_reply *reply, enum reply_state state) {
    reply->state = state;
    reply->key[0] = '\0';
    reply->markdown = (struct markdown){0};
}

/* The text is a whole object by now. */
static void complete_call(idem_reply *reply) {
    reply_last_part(reply)->complete = true;
    reply_last_part(reply)->n_whole_bytes = reply->text.size - 1;
    leave_call(reply, AFTER_CALL);
}

void call_open(idem_reply *reply, struct opening opening) {
    struct view tags = reply_take(reply, opening.end);
    reply->json.is_unclosed = false;
    if (opening.is_json) {
        buffer_append(&reply->held, tags.data, tags.size);
        keep_name(reply->json.name, opening.name);
        reply->json.start = reply->held.size;
        reply->json.depth = 0;
        reply->json.quote = 0;
        reply->json.escaped = false;
        reply->state = IN_JSON_CALL;
    } else if (reply_open_part(reply, IDEM_PART_CALL, opening.name)) {
        reply_drop_held(reply);
        json_object_clear(reply->given);
        buffer_append_text(&reply->text, "{");
        reply_last_part(reply)->n_whole_bytes = 1;
        reply->state = IN_CALL;
    }
}

/* ---- Between the arguments of a call in XML ---- */

static json_t *own_schema(const idem_reply *reply) {
    return json_object_get(reply->schemas, reply_last_part(reply)->name);
}

static void open_value(idem_reply *reply, struct view key) {
    keep_name(reply->key, key);
    reply->kinds = schema_kinds(own_schema(reply), reply->key);
    reply->failed |= json_object_set_new_nocheck(reply->given, reply->key, json_null()) != 0;
    buffer_append_text(&reply->text, reply->text.size > 1 ? ", \"" : "\"");
    python_json_escape(&reply->text, key.data, key.size);
    buffer_append_text(&reply->text, reply->kinds == KIND_STRING ? "\": \"" : "\": ");
    reply->state = AT_VALUE;
}

static void close_call(idem_reply *reply) {
    buffer_append_text(&reply->text, "}");
    complete_call(reply);
}

/* What is no tag of this call ends it. If more of its arguments come after such text, it stays incomplete. */
static void break_off(idem_reply *reply) {
    struct view stray = view_slice(reply->rest, 0, view_find(reply->rest, CALL_START));
    if (view_find(stray, "<parameter") < stray.size)
        leave_call(reply, IN_ANSWER);
    else
        close_call(reply);
}

static bool is_given(const idem_reply *reply, struct view name) {
    char key[IDEM_MAX_NAME + 1];
    keep_name(key, name);
    return json_object_get(reply->given, key) != NULL;
}

/* After a </function>, a new argument shows that it stood for </parameter>. One that the call already has is
 * part of another call. */
bool call_read_between(idem_reply *reply) {
    const struct scanner scanner = reply_scanner(reply);
    struct tag tag = scan_next_tag(&scanner, 0);
    if (tag.kind == TAG_WAIT) return false;
    if (tag.kind == TAG_REPLY_END) {
        reply->cut_off |= tag.name.size && !view_starts_with(tag.name, view_of("</"));
        reply_take(reply, tag.end);
    } else if (tag.kind == TAG_PARAMETER) {
        reply_take(reply, tag.end);
        open_value(reply, tag.name);
    } else if (is_closing_tag(tag)) {
        struct tag next = tag.kind == TAG_FUNCTION_END ? scan_next_tag(&scanner, tag.end) : tag;
        if (next.kind == TAG_WAIT) return false;
        bool goes_on = next.kind == TAG_PARAMETER && !is_given(reply, next.name);
        reply_take(reply, tag.end);
        if (tag.kind == TAG_CALL_END || (tag.kind == TAG_FUNCTION_END && !goes_on)) close_call(reply);
    } else {
        enum match opens = scan_opening(&scanner, tag.start, true).match;
        if (opens == MATCH_WAIT || (opens == MATCH_NO && !reply->ended)) return false;
        if (opens == MATCH_YES)
            close_call(reply);
        else
            break_off(reply);
    }
    return true;
}

/* ---- A value in XML, which has no escapes ---- */

/* Drops a repeat of the value's opening tag, or else the newline after that. */
bool call_read_value_start(idem_reply *reply) {
    const struct scanner scanner = reply_scanner(reply);
    bool has_newline = reply->rest.data[0] == '\n';
    struct tag tag = scan_tag(&scanner, has_newline);
    if (tag.kind == TAG_WAIT) return false;
    bool is_repeat = tag.kind == TAG_PARAMETER && view_equal(tag.name, view_of(reply->key));
    reply_take(reply, is_repeat ? tag.end : has_newline);
    if (!is_repeat) reply->state = IN_VALUE;
    return true;
}

static void add_to_value(idem_reply *reply, size_t n_bytes) {
    struct view text = reply_take(reply, n_bytes);
    if (reply->kinds == KIND_STRING)
        python_json_escape(&reply->text, text.data, text.size);
    else
        buffer_append(&reply->held, text.data, text.size);
}

/* A value that is cut off stays an open string, so that nobody takes the call for a whole one. */
static void end_value(idem_reply *reply, bool is_whole) {
    bool is_typed = is_whole && reply->kinds != KIND_STRING &&
                    schema_write_value(reply->kinds, held_text(reply), &reply->text);
    if (!is_typed) {
        if (reply->kinds != KIND_STRING) buffer_append_text(&reply->text, "\"");
        python_json_escape(&reply->text, reply->held.data, reply->held.size);
        if (is_whole) buffer_append_text(&reply->text, "\"");
    }
    reply_drop_held(reply);
    if (is_whole) reply_last_part(reply)->n_whole_bytes = reply->text.size;
    reply->state = IN_CALL;
}

/* A </parameter> surely ends the value if the call goes on properly after it, or after a repeat of it. One at
 * the end of a line, with another on the next, is the value's own. */
static enum match closes_value(const struct scanner *scanner, struct tag tag, bool starts_line) {
    struct tag next = scan_next_tag(scanner, tag.end);
    bool is_repeated = next.kind == TAG_PARAMETER_END && (starts_line || next.start == tag.end);
    return scan_sequel(scanner, is_repeated ? next.end : tag.end);
}

/* Is this tag what would follow the value, had the model left out or misspelled its </parameter>? */
static enum match may_close_value(const idem_reply *reply, struct tag tag, bool starts_line) {
    const struct scanner scanner = reply_scanner(reply);
    char key[IDEM_MAX_NAME + 1];
    switch (tag.kind) {
    case TAG_PARAMETER_END:
    case TAG_CALL_END: return starts_line ? MATCH_YES : scan_sequel(&scanner, tag.end);
    case TAG_ODD_PARAMETER_END:
    case TAG_FUNCTION_END: return scan_sequel(&scanner, tag.end);
    case TAG_PARAMETER:
        keep_name(key, tag.name);
        return !is_given(reply, tag.name) && schema_declares(own_schema(reply), key) ? MATCH_YES : MATCH_NO;
    default: return scan_opening(&scanner, tag.start, starts_line).match;
    }
}

/* Does this tag close the value? A </parameter> of an argument that opened on the way is passed over. */
static enum match pass_parameter_end(idem_reply *reply, struct tag tag) {
    const struct scanner scanner = reply_scanner(reply);
    struct lookahead *ahead = &reply->lookahead;
    struct tag next = scan_next_tag(&scanner, tag.end);
    if (next.kind == TAG_WAIT) return MATCH_WAIT;
    if (ahead->at > 0 && ahead->at == ahead->repeat_at) return MATCH_NO;
    if (ahead->n_open == 0)
        return closes_value(&scanner, tag, ahead->at > 0 && reply->rest.data[ahead->at - 1] == '\n');
    ahead->n_open--;
    ahead->repeat_at = next.start;
    return MATCH_NO;
}

/* Does the value's own call end at this tag, and another start? One that opened on the way is passed over. */
static enum match pass_function_end(idem_reply *reply, struct tag tag) {
    const struct scanner scanner = reply_scanner(reply);
    if (reply->lookahead.n_calls == 0) return scan_next_call(&scanner, tag.end);
    reply->lookahead.n_calls--;
    return MATCH_NO;
}

/* Looks for a </parameter> that closes this value, as far as the next call. If there is one, all before it is
 * the value's text, such as an example of a call. */
static enum match find_value_end(idem_reply *reply) {
    const struct scanner scanner = reply_scanner(reply);
    struct lookahead *ahead = &reply->lookahead;
    for (; ahead->at < reply->rest.size; ahead->at++) {
        struct tag tag = scan_tag(&scanner, ahead->at);
        if (tag.kind == TAG_WAIT) return MATCH_WAIT;
        ahead->n_open += tag.kind == TAG_PARAMETER;
        ahead->n_calls += tag.kind == TAG_FUNCTION;
        enum match closes = tag.kind == TAG_PARAMETER_END ? pass_parameter_end(reply, tag) : MATCH_NO;
        if (closes != MATCH_NO) return closes;
        enum match leaves = tag.kind == TAG_FUNCTION_END ? pass_function_end(reply, tag) : MATCH_NO;
        if (leaves != MATCH_NO) return leaves == MATCH_YES ? MATCH_NO : MATCH_WAIT;
    }
    return reply->ended ? MATCH_NO : MATCH_WAIT;
}

static bool settle_doubt(idem_reply *reply) {
    enum { MAX_FAILED_SEARCHES = 64 }; /* each may read all that is left */
    enum match found = reply->n_failed_searches < MAX_FAILED_SEARCHES ? find_value_end(reply) : MATCH_NO;
    if (found == MATCH_WAIT) return false;
    reply->n_failed_searches += found == MATCH_NO;
    size_t end = reply->lookahead.at;
    reply->lookahead = (struct lookahead){0};
    if (found == MATCH_YES)
        add_to_value(reply, end - (reply->rest.data[end - 1] == '\n'));
    else if (reply->cut_off)
        add_to_value(reply, reply->rest.size);
    else
        end_value(reply, true);
    return true;
}

bool call_read_value(idem_reply *reply) {
    const struct scanner scanner = reply_scanner(reply);
    bool starts_line = reply->rest.data[0] == '\n';
    struct tag tag = scan_tag(&scanner, starts_line);
    enum match closes = tag.kind == TAG_PARAMETER_END ? closes_value(&scanner, tag, starts_line) : MATCH_NO;
    if (closes == MATCH_YES) {
        reply_take(reply, tag.end);
        end_value(reply, true);
        return true;
    }
    enum match may_close = closes == MATCH_WAIT ? MATCH_WAIT : may_close_value(reply, tag, starts_line);
    if (may_close == MATCH_YES) return settle_doubt(reply);
    if (may_close == MATCH_NO) add_to_value(reply, reply_count_plain(reply, true));
    return may_close == MATCH_NO;
}

/* ---- A call in JSON, which is passed on once it is whole ---- */

/* A new reference, or NULL. Some models write them as a string, or under the name that definitions use. */
static json_t *arguments_of(const idem_reply *reply, json_t *call, json_t **spellings) {
    json_t *given = json_object_get(call, "arguments");
    if (!given) given = json_object_get(call, "parameters");
    if (json_is_string(given))
        return near_json_read((struct view){json_string_value(given), json_string_length(given)}, spellings);
    if (given && !json_is_null(given)) return json_incref(given);
    const char *name = json_string_value(json_object_get(call, "name"));
    bool has_none =
        json_object_size(call) == (given ? 2 : 1) && name && json_object_get(reply->schemas, name);
    return has_none ? json_object() : NULL;
}

/* What is no call after all stays in the answer. */
static void end_json_call(idem_reply *reply) {
    json_t *spellings = NULL;
    json_t *call =
        near_json_read(view_slice(held_text(reply), reply->json.start, reply->held.size), &spellings);
    json_t *arguments = reply->json.name[0] ? json_incref(call) : arguments_of(reply, call, &spellings);
    const json_t *named = json_object_get(call, "name");
    const char *name = reply->json.name[0]   ? reply->json.name
                       : is_tool_name(named) ? json_string_value(named)
                                             : NULL;
    if (!name || !json_is_object(arguments)) {
        reply_add_answer(reply, view_of(""));
        reply->state = IN_ANSWER;
    } else if (reply_open_part(reply, IDEM_PART_CALL, view_of(name))) {
        python_json_append_exact(&reply->text, arguments, spellings, KEYS_AS_GIVEN);
        reply_drop_held(reply);
        complete_call(reply);
        reply->json.is_unclosed = true;
    }
    json_decref(arguments);
    json_decref(call);
    json_decref(spellings);
}

/* A tag ends it though braces are open. In a string only a </tool_call> does that starts a line. */
bool call_read_json(idem_reply *reply) {
    const struct scanner scanner = reply_scanner(reply);
    char byte = reply->rest.data[0];
    if (byte == (reply->json.quote ? '\n' : '<')) {
        enum tag_kind kind = scan_tag(&scanner, byte == '\n').kind;
        if (kind == TAG_WAIT) return false;
        if (!reply->json.quote || kind == TAG_CALL_END) {
            end_json_call(reply);
            return true;
        }
    }
    buffer_append(&reply->held, reply_take(reply, 1).data, 1);
    if (reply->json.quote) {
        if (byte == reply->json.quote && !reply->json.escaped) reply->json.quote = 0;
        reply->json.escaped = !reply->json.escaped && byte == '\\';
    } else if (byte == '"' || byte == '\'') {
        reply->json.quote = byte;
    } else if (byte == '{') {
        reply->json.depth++;
    } else if (byte == '}' && --reply->json.depth == 0) {
        end_json_call(reply);
    }
    return true;
}

/* ---- After a call ---- */

/* Drops the closing tags, however many and whichever they are. */
bool call_read_after(idem_reply *reply) {
    const struct scanner scanner = reply_scanner(reply);
    struct tag tag = scan_next_tag(&scanner, 0);
    struct tag next = tag.kind == TAG_CALL ? scan_next_tag(&scanner, tag.end) : tag;
    if (next.kind == TAG_WAIT) return false;
    bool is_unclosed = reply->json.is_unclosed;
    if (next.kind == TAG_REPLY_END && (tag.kind != TAG_CALL || next.name.size == 0)) {
        reply_take(reply, next.end);
    } else if (is_closing_tag(tag)) {
        reply_take(reply, tag.end);
        reply->json.is_unclosed = false;
    } else if (is_unclosed && tag.kind == TAG_BRACE) {
        call_open(reply, (struct opening){MATCH_YES, tag.start, view_of(""), .is_json = true});
    } else if (is_unclosed && reply->rest.data[tag.start] == '}') {
        reply_take(reply, tag.start + 1);
    } else {
        reply->state = IN_ANSWER;
    }
    return true;
}

void call_finish(idem_reply *reply) {
    if (reply->state == AT_VALUE || reply->state == IN_VALUE)
        end_value(reply, false);
    else if (reply->state == IN_CALL && !reply->cut_off)
        close_call(reply);
    else if (reply->state == IN_JSON_CALL && !reply->cut_off)
        end_json_call(reply);
}
