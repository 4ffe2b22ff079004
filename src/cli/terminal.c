#include "cli/terminal.h"

#include <editline/readline.h>
#include <errno.h>
#include <locale.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>

/* Nobody types a key this soon after Enter. A long paste may pause for longer, as over a network. */
enum { PASTE_START_MS = 20, PASTE_PAUSE_MS = 100 };

/* What came at once after the line that is being edited. libedit's hook has nowhere else to write. */
static struct buffer pasted;

static bool has_input(int timeout_ms) {
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    return poll(&input, 1, timeout_ms) > 0;
}

static bool read_byte(char *byte) {
    ssize_t n_read;
    do n_read = read(STDIN_FILENO, byte, 1);
    while (n_read < 0 && errno == EINTR);
    return n_read == 1;
}

/* It passes the editor by, so no byte of it is taken for a key. The terminal has turned each CR into LF. */
static void read_paste(void) {
    char byte;
    while (has_input(pasted.size ? PASTE_PAUSE_MS : PASTE_START_MS) && read_byte(&byte))
        if (byte) buffer_append(&pasted, byte == '\r' ? "\n" : &byte, 1);
}

/* As libedit does itself, it skips bytes that are no character. */
static int read_character(FILE *unused) {
    (void)unused;
    mbstate_t state = {0};
    for (char byte; read_byte(&byte);) {
        wchar_t character;
        size_t length = mbrtowc(&character, &byte, 1, &state);
        if (length == (size_t)-1) state = (mbstate_t){0};
        if (length > 1) continue;
        if (character == '\n' || character == '\r') read_paste();
        return (int)character;
    }
    return -1;
}

void terminal_prepare(void) {
    /* libedit drops what is not text in the locale, and containers often have only the ASCII one. */
    if (!setlocale(LC_CTYPE, "") || MB_CUR_MAX == 1) setlocale(LC_CTYPE, "C.UTF-8");
    rl_outstream = stderr;
    rl_getc_function = read_character;
    rl_initialize();
    rl_bind_key('\t', rl_insert); /* and not the completion of file names */
}

static void show(const char *text) {
    for (; *text; text++)
        fputc((unsigned char)*text < ' ' && *text != '\n' && *text != '\t' ? '?' : *text, stderr);
}

/* Returns whether the message goes on: a paste that does not end its last line waits for Enter. */
static bool take_paste(struct buffer *message) {
    bool is_open = pasted.size && pasted.data[pasted.size - 1] != '\n';
    if (pasted.size) {
        show(pasted.data);
        if (is_open) fputc('\n', stderr);
        buffer_append_text(message, "\n");
        buffer_append(message, pasted.data, pasted.size - !is_open);
    }
    message->failed |= pasted.failed;
    buffer_free(&pasted);
    return is_open;
}

bool terminal_read(struct buffer *message) {
    do {
        char *line = readline(message->data ? "... " : "> ");
        if (!line) return false;
        if (line[strspn(line, " \t")]) add_history(line);
        if (message->data && (*line || pasted.size)) buffer_append_text(message, "\n");
        buffer_append_text(message, line);
        free(line);
    } while (take_paste(message));
    return true;
}
