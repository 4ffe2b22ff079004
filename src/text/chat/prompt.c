#include "text/chat/prompt.h"

#include "text/chat/check.h"
#include "text/chat/tools.h"

#define REPLACEMENT "\xEF\xBF\xBD"

void prompt_add(struct prompt *prompt, struct view text, idem_tags tags) {
    buffer_append(&prompt->text, text.data, text.size);
    buffer_append(&prompt->marks, text.data, text.size);
    if (!prompt->marks.failed)
        memset(prompt->marks.data + prompt->marks.size - text.size, (int)tags, text.size);
}

static bool has_failed(const struct prompt *prompt) { return prompt->text.failed || prompt->marks.failed; }

/* Did the template itself write this word here? */
static bool has_own_word(const struct prompt *prompt, size_t end, const char *word) {
    size_t length = strlen(word);
    if (has_failed(prompt) || end < length || memcmp(prompt->text.data + end - length, word, length) != 0)
        return false;
    for (size_t i = end - length; i < end; i++)
        if (prompt->marks.data[i] != IDEM_TAGS_ALL) return false;
    return true;
}

bool prompt_ends_with(const struct prompt *prompt, const char *tag) {
    size_t end = prompt->text.size;
    while (end && is_blank(prompt->text.data[end - 1])) end--;
    return has_own_word(prompt, end, tag);
}

/* ---- From the template's text ---- */

/* The prompt ends in the head of a user's turn, which becomes that of a system turn. */
static void rename_turn(struct prompt *prompt) {
    enum { MAX_HEAD_TAIL = 32 };
    size_t n_after = 0;
    while (n_after <= MIN(prompt->text.size, MAX_HEAD_TAIL) &&
           !has_own_word(prompt, prompt->text.size - n_after, "user"))
        n_after++;
    if (n_after > MIN(prompt->text.size, MAX_HEAD_TAIL)) return;
    char tail[MAX_HEAD_TAIL];
    const char *marks = prompt->marks.data + prompt->marks.size - n_after;
    for (size_t i = 0; i < n_after; i++)
        if (marks[i] != IDEM_TAGS_ALL) return;
    memcpy(tail, prompt->text.data + prompt->text.size - n_after, n_after);
    prompt->text.size -= n_after + strlen("user");
    prompt->marks.size = prompt->text.size;
    prompt_add(prompt, view_of("system"), IDEM_TAGS_ALL);
    prompt_add(prompt, (struct view){tail, n_after}, IDEM_TAGS_ALL);
}

/* A NUL becomes U+FFFD. So, under `lenient`, does a character that the vocabulary cannot spell. */
static void add_spellable(const struct chat *chat, struct prompt *prompt, struct view text, idem_tags mark) {
    size_t n_added = 0;
    for (size_t at = 0; at < text.size;) {
        uint8_t byte = (uint8_t)text.data[at];
        if (byte && (!chat->options->lenient || tokenizer_has_byte(chat->template->tokenizer, byte))) {
            at++;
            continue;
        }
        at = utf8_start(text, at);
        prompt_add(prompt, view_slice(text, n_added, at), mark);
        prompt_add(prompt, view_of(REPLACEMENT), mark);
        utf8_next(text, &at);
        n_added = at;
    }
    prompt_add(prompt, view_slice(text, n_added, text.size), mark);
}

struct rendering {
    const struct chat *chat;
    struct attempt attempt;
    struct prompt *prompt;
};

static void render(struct run *run, void *user) {
    const struct rendering *rendering = user;
    const struct chat *chat = rendering->chat;
    struct text text =
        jinja_render(run, chat->template->jinja, variables_make(run, chat, rendering->attempt));
    size_t size = text.view.size;
    if (chat->options->continue_final_message) {
        while (size && text_mark(text, size - 1) != MARK_CUT) size--;
        if (size == 0) RUN_WRONG(run, "it does not write the last message, so that cannot be continued");
    }
    prompt_add(rendering->prompt, view_of(""), IDEM_TAGS_ALL);
    for (size_t start = 0, end = 0; start < size; start = end) {
        uint8_t mark = text_mark(text, start);
        while (end < size && text_mark(text, end) == mark) end++;
        if (mark == MARK_DISGUISE && chat->template->names_system) rename_turn(rendering->prompt);
        if (mark <= IDEM_TAGS_NONE)
            add_spellable(chat, rendering->prompt, view_slice(text.view, start, end), mark);
    }
}

static idem_status try_rendering(const struct chat *chat, struct attempt attempt, struct prompt *prompt,
                                 idem_error *err) {
    struct run run = {0};
    idem_error cause;
    idem_status status = run_protect(&run, render, &(struct rendering){chat, attempt, prompt}, &cause);
    prompt->n_steps += run.n_steps;
    prompt->in_reasoning = attempt.continues_reasoning;
    run_free(&run);
    if (status == IDEM_OK) return IDEM_OK;
    return FAIL(err, status, "%s%s",
                status == IDEM_ERR_ARGUMENT ? "the chat template refuses the conversation: "
                                            : TEMPLATE_CANNOT_RUN,
                cause.message);
}

/* A history that was trimmed may lack the query that a template wants first. And the templates that take a
 * tool's result in first place write no head for its turn. */
static idem_status render_history(const struct chat *chat, struct attempt attempt, struct prompt *prompt,
                                  idem_error *err) {
    attempt.adds_query = chat->options->lenient && has_role(&chat->messages[0], "tool");
    idem_status status = try_rendering(chat, attempt, prompt, err);
    if (status != IDEM_ERR_ARGUMENT || !chat->options->lenient || attempt.adds_query) return status;
    attempt.adds_query = true;
    return try_rendering(chat, attempt, prompt, NULL) == IDEM_OK ? IDEM_OK : status;
}

/* ---- The start of the reply ---- */

/* A message with reasoning and no content yet goes on with its reasoning, if the template writes that. */
static idem_status continue_reply(const struct chat *chat, struct prompt *prompt, idem_error *err) {
    const idem_message *last = &chat->messages[chat->n_messages - 1];
    bool is_reasoning = last->reasoning && *last->reasoning && !(last->content && *last->content) &&
                        chat->options->thinking != IDEM_OFF;
    if (is_reasoning &&
        render_history(chat, (struct attempt){.continues_reasoning = true}, prompt, NULL) == IDEM_OK)
        return IDEM_OK;
    return render_history(chat, (struct attempt){0}, prompt, err);
}

static void skip_reasoning(const struct chat_template *template, struct prompt *prompt) {
    bool opens_itself = template->thinks_unprompted && !prompt_ends_with(prompt, IDEM_REASONING_END);
    if (!prompt->in_reasoning && !opens_itself) return;
    if (!prompt->in_reasoning) prompt_add(prompt, view_of(IDEM_REASONING_START), IDEM_TAGS_ALL);
    if (has_own_word(prompt, prompt->text.size, IDEM_REASONING_START))
        prompt_add(prompt, view_of("\n"), IDEM_TAGS_ALL);
    prompt_add(prompt, view_of("\n" IDEM_REASONING_END "\n\n"), IDEM_TAGS_ALL);
    prompt->in_reasoning = false;
}

static idem_status open_reply(const struct chat *chat, struct prompt *prompt, idem_error *err) {
    const idem_chat_options *options = chat->options;
    TRY(render_history(chat, (struct attempt){0}, prompt, err));
    if (options->no_generation_prompt) return IDEM_OK;
    prompt->in_reasoning = prompt_ends_with(prompt, IDEM_REASONING_START);
    bool is_overruled = options->lenient && options->thinking == IDEM_OFF && chat->template->must_think;
    if (chat->tools->must_call || is_overruled) skip_reasoning(chat->template, prompt);
    struct buffer opening = {0};
    tools_write_opening(&opening, chat->template->dialect, chat->tools);
    prompt_add(prompt, (struct view){opening.data, opening.size}, IDEM_TAGS_ALL);
    prompt->text.failed |= opening.failed;
    buffer_free(&opening);
    return IDEM_OK;
}

idem_status prompt_render(const struct chat *chat, struct prompt *prompt, idem_error *err) {
    *prompt = (struct prompt){0};
    TRY(chat_check(chat, err));
    idem_status status = chat->options->continue_final_message ? continue_reply(chat, prompt, err)
                                                               : open_reply(chat, prompt, err);
    if (status == IDEM_OK && has_failed(prompt)) status = FAIL_NO_MEMORY(err, "the prompt");
    if (status != IDEM_OK) prompt_free(prompt);
    return status;
}

idem_status prompt_encode(const struct prompt *prompt, const struct tokenizer *tokenizer, int32_t **ids,
                          size_t *n_ids, idem_error *err) {
    if (has_failed(prompt)) return FAIL_NO_MEMORY(err, "the prompt");
    const struct marked_text text = {{prompt->text.data, prompt->text.size},
                                     (const uint8_t *)prompt->marks.data};
    return tokenizer_encode_marked(tokenizer, text, ids, n_ids, err);
}

void prompt_free(struct prompt *prompt) {
    buffer_free(&prompt->text);
    buffer_free(&prompt->marks);
    *prompt = (struct prompt){0};
}
