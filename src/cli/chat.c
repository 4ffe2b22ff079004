/* The chat on a terminal. */
#include <stdio.h>
#include <string.h>

#include "cli/reply.h"
#include "cli/terminal.h"

static const char HELP[] =
    "/clear  forget the conversation, but for its system message\n"
    "/exit   leave, as Ctrl-D does\n"
    "/help   print this text\n"
    "Ctrl-C stops a reply. Lines that are pasted together are one message; if the last one\n"
    "has no line end, add to it or press Enter.\n";

/* A signal handler has nowhere else to write. */
static volatile sig_atomic_t interrupted;

static void on_interrupt(int signal_number) { interrupted = signal_number; }

/* It owns the texts of its messages. */
struct conversation {
    idem_message *messages;
    size_t n_messages;
};

/* Takes over the texts, even if it fails. */
static idem_status add_message(struct conversation *conversation, const char *role, char *content,
                               char *reasoning, idem_error *err) {
    idem_message *messages =
        realloc(conversation->messages, (conversation->n_messages + 1) * sizeof *messages);
    if (!messages) {
        free(content);
        free(reasoning);
        return FAIL_NO_MEMORY(err, "the conversation");
    }
    messages[conversation->n_messages++] = (idem_message){role, content, reasoning};
    conversation->messages = messages;
    return IDEM_OK;
}

static void keep_first(struct conversation *conversation, size_t n_messages) {
    while (conversation->n_messages > n_messages) {
        const idem_message *last = &conversation->messages[--conversation->n_messages];
        free((char *)last->content);
        free((char *)last->reasoning);
    }
}

/* A message that cannot be answered is reported and dropped, and the chat goes on. Takes over `line`. */
static idem_status take_turn(const struct speaker *speaker, struct conversation *conversation, char *line,
                             idem_error *err) {
    TRY(add_message(conversation, "user", line, NULL, err));
    /* The first Ctrl-C ends the reply; a second one, if a pass is slow, ends the program. */
    struct sigaction action = {.sa_handler = on_interrupt, .sa_flags = SA_RESETHAND | SA_RESTART}, before;
    interrupted = 0;
    sigaction(SIGINT, &action, &before);
    struct reply reply = {0};
    idem_status status =
        reply_to_messages(speaker, conversation->messages, conversation->n_messages, &reply, err);
    sigaction(SIGINT, &before, NULL);
    /* Given no reasoning, a template would look for it in the answer, and drop all before a </think>. */
    buffer_append_text(&reply.reasoning, "");
    if (status == IDEM_OK)
        return add_message(conversation, "assistant", reply.answer.data, reply.reasoning.data, err);
    buffer_free(&reply.answer);
    buffer_free(&reply.reasoning);
    if (status != IDEM_ERR_CONTEXT && status != IDEM_ERR_ARGUMENT) return status;
    notice("%s%s", err->message, status == IDEM_ERR_CONTEXT ? "; /clear starts afresh" : "");
    keep_first(conversation, conversation->n_messages - 1);
    return IDEM_OK;
}

/* But for white space around it. */
static bool is_just(const char *text, const char *word) {
    text += strspn(text, " \t\n");
    if (strncmp(text, word, strlen(word)) != 0) return false;
    text += strlen(word);
    return !text[strspn(text, " \t\n")];
}

static idem_status converse(const struct speaker *speaker, struct conversation *conversation,
                            idem_error *err) {
    if (speaker->options->system) {
        char *system = strdup(speaker->options->system);
        if (!system) return FAIL_NO_MEMORY(err, "the conversation");
        TRY(add_message(conversation, "system", system, NULL, err));
    }
    size_t n_kept = conversation->n_messages;
    for (struct buffer typed = {0};; buffer_free(&typed)) {
        bool has_ended = !terminal_read(&typed), failed = typed.failed;
        if (has_ended) fputc('\n', stderr);
        if (has_ended || failed || is_just(typed.data, "/exit")) {
            buffer_free(&typed);
            return failed ? FAIL_NO_MEMORY(err, "the message") : IDEM_OK;
        }
        if (is_just(typed.data, "/clear")) {
            keep_first(conversation, n_kept);
        } else if (is_just(typed.data, "/help")) {
            fputs(HELP, stderr);
        } else if (!is_just(typed.data, "")) {
            char *message = typed.data;
            typed = (struct buffer){0};
            TRY(take_turn(speaker, conversation, message, err));
        }
    }
}

idem_status chat(struct speaker speaker, idem_error *err) {
    terminal_prepare();
    speaker.stop = &interrupted;
    notice("Ctrl-C stops a reply, Ctrl-D leaves, and /help lists the commands");
    struct conversation conversation = {0};
    idem_status status = converse(&speaker, &conversation, err);
    keep_first(&conversation, 0);
    free(conversation.messages);
    return status;
}
