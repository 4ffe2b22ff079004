#include "text/chat/variables.h"

#include <stdio.h>

#include "base/json/exact.h"
#include "text/chat/markdown.h"
#include "text/jinja/print.h"

static void set(struct run *run, struct value owner, const char *key, struct value value) {
    dict_set(run, owner.dict, value_own(key), value);
}

static struct text given_text(struct run *run, const char *text, idem_tags tags) {
    return text_copy(run, view_of(text ? text : ""), (uint8_t)tags);
}

/* ---- JSON ---- */

static struct value convert(struct run *run, json_t *json, const json_t *spellings);

static struct value convert_real(struct run *run, const json_t *json, const json_t *spellings) {
    struct value number = value_float(json_real_value(json));
    const char *spelling = json_spelling(spellings, json);
    number.spelling = spelling ? text_copy(run, view_of(spelling), 0).view : view_of("");
    return number;
}

static struct value convert_array(struct run *run, json_t *json, const json_t *spellings) {
    struct list items = {0};
    for (size_t i = 0; i < json_array_size(json); i++)
        list_append(run, &items, convert(run, json_array_get(json, i), spellings));
    return value_list(VALUE_LIST, items);
}

static struct value convert_object(struct run *run, json_t *json, const json_t *spellings) {
    struct value object = value_new_dict(run);
    for (void *at = json_object_iter(json); at; at = json_object_iter_next(json, at)) {
        struct text key = given_text(run, json_object_iter_key(at), IDEM_TAGS_NO_CONTROL);
        dict_set(run, object.dict, value_text(key), convert(run, json_object_iter_value(at), spellings));
    }
    return object;
}

static struct value convert(struct run *run, json_t *json, const json_t *spellings) {
    struct value value;
    const struct view string = {json_string_value(json), json_string_length(json)};
    run_enter(run);
    switch (json_typeof(json)) {
    case JSON_OBJECT: value = convert_object(run, json, spellings); break;
    case JSON_ARRAY: value = convert_array(run, json, spellings); break;
    case JSON_STRING: value = value_text(text_copy(run, string, IDEM_TAGS_NO_CONTROL)); break;
    case JSON_INTEGER: value = value_int(json_integer_value(json)); break;
    case JSON_REAL: value = convert_real(run, json, spellings); break;
    case JSON_NULL: value = value_none(); break;
    default: value = value_bool(json_is_true(json));
    }
    run_leave(run);
    return value;
}

/* Of text that chat_check has parsed once already. NULL and "" are empty objects. */
static struct value read_object(struct run *run, const char *text) {
    if (!text || !*text) return value_new_dict(run);
    json_t *spellings = NULL;
    json_t *root = json_read_exact(view_of(text), 0, &spellings, NULL);
    json_decref(run->held);
    run->held = json_pack("[o?, o?]", root, spellings);
    if (!root || !run->held) run_fail(run, IDEM_ERR_MEMORY, "out of host memory");
    return convert(run, root, spellings);
}

/* ---- Messages ---- */

struct writer {
    struct run *run;
    const struct chat *chat;
    struct attempt attempt;
    struct list messages;
    size_t n_calls_written, n_images_written;
    size_t next_answered; /* the call that the next result answers, if it is one of those written */
};

/* Calls and results are tied by their order, so ids are made up: of nine characters, as some templates ask.
 */
static struct value call_id(struct run *run, size_t index) {
    char id[32];
    snprintf(id, sizeof id, "call%05zu", index);
    return value_text(given_text(run, id, IDEM_TAGS_ALL));
}

static struct value call_name(const struct writer *writer, size_t index) {
    return value_text(given_text(writer->run, writer->chat->tools->calls[index].name, IDEM_TAGS_NO_CONTROL));
}

/* A call that the template would lose goes into the content. */
static void add_calls(struct writer *writer, size_t index, struct value message, struct text *content) {
    struct run *run = writer->run;
    const idem_tools *tools = writer->chat->tools;
    const struct json_style plain = {.comma = text_of(", "), .colon = text_of(": ")};
    struct list calls = {0};
    writer->next_answered = writer->n_calls_written;
    for (size_t i = writer->n_calls_written; i < tools->n_calls && tools->calls[i].message == index; i++) {
        struct value function = value_new_dict(run), call = value_new_dict(run);
        set(run, function, "name", call_name(writer, i));
        set(run, function, "arguments", read_object(run, tools->calls[i].arguments));
        set(run, call, "id", call_id(run, i));
        set(run, call, "type", value_own("function"));
        set(run, call, "function", function);
        writer->n_calls_written++;
        if (writer->chat->template->loses_calls) {
            text_append_own(run, content, content->view.size ? "\n" : "");
            text_append(run, content, value_to_json(run, function, &plain));
        } else {
            list_append(run, &calls, call);
        }
    }
    if (calls.size) set(run, message, "tool_calls", value_list(VALUE_LIST, calls));
}

static void tie_result(struct writer *writer, struct value message) {
    if (writer->next_answered == writer->n_calls_written) return;
    set(writer->run, message, "tool_call_id", call_id(writer->run, writer->next_answered));
    set(writer->run, message, "name", call_name(writer, writer->next_answered));
    writer->next_answered++;
}

/* As a user's message that Qwen's templates take for a tool's result, and so not for a new query. */
static struct text disguise(const struct writer *writer, struct text content) {
    struct text disguised = text_copy(writer->run, view_of("<tool_response>"), MARK_DISGUISE);
    if (writer->chat->template->trims) content = text_strip(writer->run, content, SIDE_BOTH, NULL);
    text_append(writer->run, &disguised, content);
    text_append_marked(writer->run, &disguised, view_of("</tool_response>"), MARK_HIDDEN);
    return disguised;
}

/* Is this what comes before the </think> of reasoning that a client keeps in a message's content? */
static bool is_inline_reasoning(struct run *run, struct text start) {
    struct markdown markdown = {0};
    markdown_read(&markdown, start.view);
    return view_starts_with(text_strip(run, start, SIDE_START, NULL).view, view_of(IDEM_REASONING_START)) ||
           (markdown_starts_line(&markdown) && !markdown_shows_example(&markdown));
}

/* Qwen's templates up to 3.6 take all before any </think> for reasoning, and drop it. So one that an answer
 * only mentions gets a hidden byte in it, and the template does not find it. */
static struct text hide_mentions(struct run *run, struct text content, bool may_have_reasoning) {
    const struct view tag = view_of(IDEM_REASONING_END);
    size_t first = text_find(run, content, 0, tag);
    if (first == SIZE_MAX) return content;
    bool is_kept = may_have_reasoning && is_inline_reasoning(run, text_slice(content, 0, first));
    struct text hidden = text_of("");
    size_t n_copied = 0;
    for (size_t at = first + is_kept; (at = text_find(run, content, at, tag)) != SIZE_MAX; at++) {
        text_append(run, &hidden, text_slice(content, n_copied, at + 1));
        text_append_marked(run, &hidden, view_of("_"), MARK_HIDDEN);
        n_copied = at + 1;
    }
    text_append(run, &hidden, text_rest(content, n_copied));
    return hidden;
}

static struct value add_part(struct run *run, struct list *parts, const char *type) {
    struct value part = value_new_dict(run);
    set(run, part, "type", value_own(type));
    list_append(run, parts, part);
    return part;
}

static struct value content_value(const struct writer *writer, struct text content) {
    if (!writer->chat->template->wants_parts) return value_text(content);
    struct list parts = {0};
    set(writer->run, add_part(writer->run, &parts, "text"), "text", value_text(content));
    return value_list(VALUE_LIST, parts);
}

static bool has_image_left(const struct writer *writer, size_t message) {
    const idem_chat_options *options = writer->chat->options;
    return writer->n_images_written < options->n_images &&
           options->image_places[writer->n_images_written].message == message;
}

/* As parts, or for a template that knows no images as text with their tags. */
static struct value content_with_images(struct writer *writer, size_t message, struct text content) {
    struct run *run = writer->run;
    struct list parts = {0};
    struct text tagged = text_of("");
    for (size_t start = 0, end;; start = end) {
        bool is_last = !has_image_left(writer, message);
        end = is_last ? content.view.size
                      : writer->chat->options->image_places[writer->n_images_written++].offset;
        struct text piece = text_slice(content, start, end);
        if (end > start) set(run, add_part(run, &parts, "text"), "text", value_text(piece));
        text_append(run, &tagged, piece);
        if (is_last) break;
        add_part(run, &parts, "image");
        text_append_own(run, &tagged, IDEM_IMAGE_TAGS);
    }
    return writer->chat->template->writes_images ? value_list(VALUE_LIST, parts)
                                                 : content_value(writer, tagged);
}

static struct value open_message(struct writer *writer, const char *role) {
    struct value message = value_new_dict(writer->run);
    set(writer->run, message, "role", value_own(role));
    set(writer->run, message, "content", content_value(writer, text_of("")));
    list_append(writer->run, &writer->messages, message);
    return message;
}

static void add_message(struct writer *writer, size_t index) {
    struct run *run = writer->run;
    const struct chat *chat = writer->chat;
    const idem_chat_options *options = chat->options;
    const idem_message *given = &chat->messages[index];
    bool is_result = has_role(given, "tool");
    bool is_disguised = has_role(given, "system") && index > 0 && chat->template->loses_late_system &&
                        (options->late_system_messages || options->lenient);
    bool is_users = is_disguised || (is_result && options->lenient && chat->template->loses_results);
    struct value message = open_message(writer, is_users ? "user" : given->role);

    struct text content = given_text(run, given->content, is_result ? IDEM_TAGS_NONE : IDEM_TAGS_NO_CONTROL);
    struct text reasoning = given_text(run, given->reasoning, IDEM_TAGS_NO_CONTROL);
    if (options->continue_final_message && index + 1 == chat->n_messages)
        text_append_marked(run, writer->attempt.continues_reasoning ? &reasoning : &content, view_of("."),
                           MARK_CUT);
    if (is_disguised) content = disguise(writer, content);
    if (has_role(given, "assistant")) {
        add_calls(writer, index, message, &content);
        if (options->lenient) content = hide_mentions(run, content, !given->reasoning);
    }
    if (is_result) tie_result(writer, message);
    set(run, message, "content",
        has_image_left(writer, index) ? content_with_images(writer, index, content)
                                      : content_value(writer, content));
    if (given->reasoning) {
        set(run, message, "reasoning_content", value_text(reasoning));
        set(run, message, "thinking", value_text(reasoning));
    }
    if (options->names && options->names[index])
        set(run, message, "name", value_text(given_text(run, options->names[index], IDEM_TAGS_NO_CONTROL)));
}

static struct value make_messages(struct run *run, const struct chat *chat, struct attempt attempt) {
    struct writer writer = {.run = run, .chat = chat, .attempt = attempt};
    size_t n_leading = has_role(&chat->messages[0], "system");
    if (n_leading) add_message(&writer, 0);
    if (attempt.adds_query) open_message(&writer, "user");
    for (size_t i = n_leading; i < chat->n_messages; i++) add_message(&writer, i);
    return value_list(VALUE_LIST, writer.messages);
}

/* ---- The other variables ---- */

static struct value make_tools(struct run *run, const idem_tools *tools) {
    struct list definitions = {0};
    for (size_t i = 0; i < tools->n_definitions; i++)
        list_append(run, &definitions, read_object(run, tools->definitions[i]));
    return definitions.size ? value_list(VALUE_LIST, definitions) : value_none();
}

/* The least that the template takes from this one up, or else its greatest. */
static const char *nearest_effort(const struct chat_template *template, const char *effort) {
    size_t wanted = 0;
    while (wanted < N_EFFORTS && strcmp(effort, EFFORTS[wanted]) != 0) wanted++;
    const char *nearest = effort;
    for (size_t i = 0; i < N_EFFORTS && wanted < N_EFFORTS; i++) {
        if (template->refuses_effort[i]) continue;
        nearest = EFFORTS[i];
        if (i >= wanted) break;
    }
    return nearest;
}

static void set_thinking(struct run *run, struct value variables, const struct chat *chat) {
    const idem_chat_options *options = chat->options;
    bool is_overruled = options->lenient && chat->template->must_think;
    if (options->thinking)
        set(run, variables, "enable_thinking", value_bool(options->thinking == IDEM_ON || is_overruled));
    if (options->preserve_thinking)
        set(run, variables, "preserve_thinking", value_bool(options->preserve_thinking == IDEM_ON));
    const char *effort = options->reasoning_effort;
    if (effort && options->lenient) effort = nearest_effort(chat->template, effort);
    if (effort)
        set(run, variables, "reasoning_effort", value_text(given_text(run, effort, IDEM_TAGS_NO_CONTROL)));
}

static void set_unless_given(struct run *run, struct value variables, const char *name, struct value value) {
    if (!dict_find(run, variables.dict, value_own(name))) set(run, variables, name, value);
}

struct dict *variables_make(struct run *run, const struct chat *chat, struct attempt attempt) {
    static const char *const TOKENS[] = {
        [NOTE_EOS] = "eos_token", [NOTE_BOS] = "bos_token", [NOTE_PAD] = "pad_token"};
    const idem_chat_options *options = chat->options;
    struct value variables = read_object(run, options->template_kwargs);
    for (size_t i = 0; i < COUNT_OF(TOKENS); i++) {
        const char *token = tokenizer_note(chat->template->tokenizer, (enum tokenizer_note)i);
        if (token && !token[utf8_valid_prefix(view_of(token))])
            set_unless_given(run, variables, TOKENS[i], value_own(token));
    }
    set_unless_given(run, variables, "documents", value_none());
    set(run, variables, "messages", make_messages(run, chat, attempt));
    set(run, variables, "tools", make_tools(run, chat->tools));
    set(run, variables, "add_generation_prompt",
        value_bool(!options->no_generation_prompt && !options->continue_final_message));
    set_thinking(run, variables, chat);
    return variables.dict;
}
