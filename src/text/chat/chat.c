#include "text/chat/chat.h"

#include <utf8proc.h>

#include "text/chat/tools.h"

#define SMOLLM2_SYSTEM "You are a helpful AI assistant named SmolLM, trained by Hugging Face"

static bool contains(struct view text, const char *needle) { return view_find(text, needle) < text.size; }

/* Each generation's template also holds the marks of the ones before it, so the newest is tried first. */
enum chat_style chat_style_of(struct view template_text) {
    if (template_text.size == 0) return CHAT_STYLE_NONE;
    if (contains(template_text, "reasoning_effort")) return CHAT_STYLE_QWEN38;
    if (contains(template_text, "preserve_thinking")) return CHAT_STYLE_QWEN36;
    if (contains(template_text, "enable_thinking is true")) return CHAT_STYLE_QWEN35_SMALL;
    if (contains(template_text, "<function=")) return CHAT_STYLE_QWEN35;
    if (contains(template_text, "last_query_index") && contains(template_text, "enable_thinking is false"))
        return CHAT_STYLE_QWEN3;
    if (contains(template_text, SMOLLM2_SYSTEM "<|im_end|>")) return CHAT_STYLE_SMOLLM2;
    return CHAT_STYLE_UNKNOWN;
}

/* ---- Python's string methods, which the templates call ---- */

static bool is_newline(int32_t code) { return code == '\n'; }

static bool is_space(int32_t code) {
    if ((code >= '\t' && code <= '\r') || (code >= 0x1C && code <= 0x1F) || code == 0x85) return true;
    utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL ||
           category == UTF8PROC_CATEGORY_ZP;
}

static struct view strip_start(struct view text, bool (*is_stripped)(int32_t)) {
    size_t start = 0;
    for (size_t at = 0; at < text.size && is_stripped(utf8_next(text, &at));) start = at;
    return view_slice(text, start, text.size);
}

static struct view strip(struct view text, bool (*is_stripped)(int32_t)) {
    while (text.size > 0) {
        size_t last = utf8_start(text, text.size - 1), at = last;
        if (!is_stripped(utf8_next(text, &at))) break;
        text.size = last;
    }
    return strip_start(text, is_stripped);
}

/* All of the text if `separator` is not in it. */
static struct view after_last(struct view text, const char *separator) {
    for (size_t at; (at = view_find(text, separator)) < text.size;)
        text = view_slice(text, at + strlen(separator), text.size);
    return text;
}

static bool is_wrapped(struct view text, struct view opening, struct view closing) {
    return text.size >= opening.size + closing.size &&
           view_equal(view_slice(text, 0, opening.size), opening) &&
           view_equal(view_slice(text, text.size - closing.size, text.size), closing);
}

/* ---- Checking a conversation ---- */

struct chat {
    enum chat_style style;
    const idem_message *messages;
    size_t n_messages;
    const idem_tools *tools;
    size_t n_calls_written;
    size_t last_query; /* the last user message that is not a tool's result; n_messages if there is none */
    bool thinking, preserve_thinking, late_system_messages;
    const char *effort_line; /* opens the system turn; may be empty */
    struct buffer out;
};

/* Qwen3.5 and later trim what they are given, and are strict about its order. */
static bool follows_qwen35(const struct chat *chat) {
    return chat->style != CHAT_STYLE_SMOLLM2 && chat->style != CHAT_STYLE_QWEN3;
}

static bool has_role(const struct chat *chat, size_t i, const char *role) {
    return i < chat->n_messages && strcmp(chat->messages[i].role, role) == 0;
}

static struct view content_of(const struct chat *chat, size_t i) {
    struct view content = view_of(chat->messages[i].content ? chat->messages[i].content : "");
    return follows_qwen35(chat) ? strip(content, is_space) : content;
}

static idem_status check_field(const char *text, size_t i, const char *name, idem_error *err) {
    size_t n_valid = text ? utf8_valid_prefix(view_of(text)) : 0;
    if (text && text[n_valid])
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "messages[%zu].%s is not valid UTF-8 at byte offset %zu; convert it to UTF-8", i, name,
                    n_valid);
    return IDEM_OK;
}

static idem_status check_message(const struct chat *chat, size_t i, idem_error *err) {
    const idem_message *message = &chat->messages[i];
    if (!message->role) return FAIL(err, IDEM_ERR_ARGUMENT, "messages[%zu] has no role", i);
    TRY(check_field(message->role, i, "role", err));
    TRY(check_field(message->content, i, "content", err));
    TRY(check_field(message->reasoning, i, "reasoning", err));
    bool system = has_role(chat, i, "system"), tool = has_role(chat, i, "tool");
    if (!system && !tool && !has_role(chat, i, "user") && !has_role(chat, i, "assistant"))
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "messages[%zu] has the role '%s'; use system, user, assistant or tool", i, message->role);
    if (follows_qwen35(chat) && system && i > 0 && !chat->late_system_messages)
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "messages[%zu] is a system message; this model takes one only in first place", i);
    if (follows_qwen35(chat) && tool && i == 0)
        return FAIL(err, IDEM_ERR_ARGUMENT, "messages[0] is a tool's result; start with a user message");
    return IDEM_OK;
}

static idem_status check_messages(struct chat *chat, idem_error *err) {
    if (chat->n_messages == 0) return FAIL(err, IDEM_ERR_ARGUMENT, "the conversation has no messages");
    chat->last_query = chat->n_messages;
    for (size_t i = 0; i < chat->n_messages; i++) {
        TRY(check_message(chat, i, err));
        if (has_role(chat, i, "user") &&
            !is_wrapped(content_of(chat, i), view_of("<tool_response>"), view_of("</tool_response>")))
            chat->last_query = i;
    }
    if (follows_qwen35(chat) && chat->last_query == chat->n_messages)
        return FAIL(err, IDEM_ERR_ARGUMENT, "the conversation has no user query; add a user message");
    return IDEM_OK;
}

static idem_status check_tools(const struct chat *chat, idem_error *err) {
    const idem_tool_call *calls = chat->tools->calls;
    for (size_t i = 0; i < chat->tools->n_calls; i++) {
        if (!has_role(chat, calls[i].message, "assistant"))
            return FAIL(err, IDEM_ERR_ARGUMENT,
                        "call %zu belongs to messages[%zu], which is no assistant message", i,
                        calls[i].message);
        if (i > 0 && calls[i].message < calls[i - 1].message)
            return FAIL(err, IDEM_ERR_ARGUMENT,
                        "call %zu belongs to an earlier message than the one before it", i);
    }
    json_t *schemas;
    TRY(tools_read_schemas(chat->style, chat->tools, &schemas, err));
    json_decref(schemas);
    return IDEM_OK;
}

static idem_status choose_effort(struct chat *chat, const char *effort, idem_error *err) {
    if (!effort || strcmp(effort, "xhigh") == 0)
        chat->effort_line = "Reasoning effort is set to xhigh. Please think carefully through the task, "
                            "validate key assumptions, consider plausible alternatives, and prioritize "
                            "correctness, consistency, and clarity in the final answer.";
    else if (strcmp(effort, "low") == 0)
        chat->effort_line = "Reasoning effort is set to low. Keep your thinking brief and focused, moving "
                            "directly to the conclusion without unnecessary elaboration.";
    else if (strcmp(effort, "medium") != 0)
        return FAIL(err, IDEM_ERR_ARGUMENT, "the reasoning effort is '%s'; use low, medium or xhigh", effort);
    return IDEM_OK;
}

static bool resolve(idem_switch setting, bool by_default) {
    return setting == IDEM_DEFAULT ? by_default : setting == IDEM_ON;
}

/* As in the templates, an option that the model does not have is ignored. */
static idem_status apply_options(struct chat *chat, const idem_chat_options *options, idem_error *err) {
    bool qwen38 = chat->style == CHAT_STYLE_QWEN38;
    chat->thinking = resolve(options->thinking, chat->style != CHAT_STYLE_QWEN35_SMALL);
    chat->preserve_thinking =
        (qwen38 || chat->style == CHAT_STYLE_QWEN36) && resolve(options->preserve_thinking, qwen38);
    chat->effort_line = "";
    return qwen38 && chat->thinking ? choose_effort(chat, options->reasoning_effort, err) : IDEM_OK;
}

/* ---- Writing turns ---- */

static void write_text(struct chat *chat, const char *text) { buffer_append_text(&chat->out, text); }

static void write_span(struct chat *chat, struct view text) {
    buffer_append(&chat->out, text.data, text.size);
}

static void open_turn(struct chat *chat, const char *role) {
    buffer_printf(&chat->out, "<|im_start|>%s\n", role);
}

static void close_turn(struct chat *chat) { write_text(chat, "<|im_end|>\n"); }

static void write_turn(struct chat *chat, const char *role, struct view content) {
    open_turn(chat, role);
    write_span(chat, content);
    close_turn(chat);
}

static void write_reasoning(struct chat *chat, struct view reasoning) {
    write_text(chat, "<think>\n");
    write_span(chat, reasoning);
    write_text(chat, "\n</think>\n\n");
}

/* Its parts have a blank line between them. Qwen3 puts the tools last, and counts an empty message as a part.
 */
static idem_status write_qwen_system(struct chat *chat, idem_error *err) {
    bool given = has_role(chat, 0, "system"), has_tools = chat->tools->n_definitions > 0;
    struct view content = given ? content_of(chat, 0) : view_of("");
    bool is_empty = !*chat->effort_line && !has_tools && content.size == 0;
    if (is_empty && (!given || chat->style == CHAT_STYLE_QWEN38)) return IDEM_OK;
    struct view before = follows_qwen35(chat) ? view_of(chat->effort_line) : content;
    struct view after = follows_qwen35(chat) ? content : view_of("");
    open_turn(chat, "system");
    write_span(chat, before);
    if (has_tools && (follows_qwen35(chat) ? before.size > 0 : given)) write_text(chat, "\n\n");
    TRY(tools_write_definitions(&chat->out, chat->style, chat->tools, err));
    if (after.size && (before.size || has_tools)) write_text(chat, "\n\n");
    write_span(chat, after);
    close_turn(chat);
    return IDEM_OK;
}

static idem_status write_calls(struct chat *chat, size_t i, bool has_content, idem_error *err) {
    const idem_tools *tools = chat->tools;
    const char *gap = !has_content ? "" : follows_qwen35(chat) ? "\n\n" : "\n";
    for (; chat->n_calls_written < tools->n_calls && tools->calls[chat->n_calls_written].message == i;
         gap = "\n") {
        write_text(chat, gap);
        TRY(tools_write_call(&chat->out, chat->style, tools, chat->n_calls_written++, err));
    }
    return IDEM_OK;
}

static idem_status write_qwen_assistant(struct chat *chat, size_t i, idem_error *err) {
    const char *given = chat->messages[i].reasoning;
    struct view content = content_of(chat, i), reasoning = view_of(given ? given : "");
    if (!given && chat->style != CHAT_STYLE_QWEN38 && contains(content, "</think>")) {
        struct view before = view_slice(content, 0, view_find(content, "</think>"));
        reasoning = strip(after_last(before, "<think>"), is_newline);
        content = strip_start(after_last(content, "</think>"), is_newline);
    }
    bool has_content = strip(content, is_space).size > 0 || (content.size > 0 && !follows_qwen35(chat));
    bool kept = i > chat->last_query || chat->preserve_thinking;
    open_turn(chat, "assistant");
    if (kept && follows_qwen35(chat)) {
        write_reasoning(chat, strip(reasoning, is_space));
    } else if (kept && (reasoning.size > 0 || i + 1 == chat->n_messages)) {
        write_reasoning(chat, strip(reasoning, is_newline));
        content = strip_start(content, is_newline);
    }
    write_span(chat, content);
    TRY(write_calls(chat, i, has_content, err));
    close_turn(chat);
    return IDEM_OK;
}

/* A run of results shares one user turn. */
static void write_qwen_tool_result(struct chat *chat, size_t i) {
    if (i > 0 && has_role(chat, i - 1, "tool"))
        write_text(chat, "\n");
    else
        open_turn(chat, "user");
    write_text(chat, "<tool_response>\n");
    write_span(chat, content_of(chat, i));
    write_text(chat, "\n</tool_response>");
    if (!has_role(chat, i + 1, "tool")) close_turn(chat);
}

static idem_status write_qwen(struct chat *chat, idem_error *err) {
    TRY(write_qwen_system(chat, err));
    for (size_t i = has_role(chat, 0, "system") ? 1 : 0; i < chat->n_messages; i++) {
        if (has_role(chat, i, "assistant"))
            TRY(write_qwen_assistant(chat, i, err));
        else if (has_role(chat, i, "tool"))
            write_qwen_tool_result(chat, i);
        else
            write_turn(chat, chat->messages[i].role, content_of(chat, i));
    }
    return IDEM_OK;
}

static void write_smollm2(struct chat *chat) {
    if (!has_role(chat, 0, "system")) write_turn(chat, "system", view_of(SMOLLM2_SYSTEM));
    for (size_t i = 0; i < chat->n_messages; i++)
        write_turn(chat, chat->messages[i].role, content_of(chat, i));
}

/* Returns whether the reply starts inside its reasoning. Qwen3 writes its own <think>. */
static bool open_reply(struct chat *chat) {
    open_turn(chat, "assistant");
    bool thinks = chat->thinking && !chat->tools->must_call;
    bool in_reasoning = thinks && follows_qwen35(chat);
    if (in_reasoning)
        write_text(chat, "<think>\n");
    else if (!thinks && chat->style != CHAT_STYLE_SMOLLM2)
        write_reasoning(chat, view_of(""));
    tools_write_opening(&chat->out, chat->style, chat->tools);
    return in_reasoning;
}

idem_status chat_render(enum chat_style style, const idem_message *messages, size_t n_messages,
                        const idem_tools *tools, const idem_chat_options *options, char **text,
                        bool *in_reasoning, idem_error *err) {
    struct chat chat = {.style = style,
                        .messages = messages,
                        .n_messages = n_messages,
                        .tools = tools,
                        .late_system_messages = options->late_system_messages};
    TRY(check_messages(&chat, err));
    TRY(check_tools(&chat, err));
    TRY(apply_options(&chat, options, err));
    idem_status status = IDEM_OK;
    if (style == CHAT_STYLE_SMOLLM2)
        write_smollm2(&chat);
    else
        status = write_qwen(&chat, err);
    bool opened_reasoning = !options->no_generation_prompt && open_reply(&chat);
    if (status == IDEM_OK && chat.out.failed) status = FAIL_NO_MEMORY(err, "the conversation");
    if (status != IDEM_OK) {
        buffer_free(&chat.out);
        return status;
    }
    *text = chat.out.data;
    if (in_reasoning) *in_reasoning = opened_reasoning;
    return IDEM_OK;
}
