#include "cli/input.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"

idem_status input_open(struct input *input, const char *path, idem_error *err) {
    *input = (struct input){.name = "standard input", .fd = STDIN_FILENO};
    if (path && strcmp(path, "-") != 0) {
        input->name = path;
        input->fd = open(path, O_RDONLY | O_CLOEXEC);
        if (input->fd < 0) return FAIL(err, IDEM_ERR_IO, "%s: %s", path, strerror(errno));
    }
    if (isatty(input->fd)) notice("reading from the terminal; Ctrl-D ends the input");
    buffer_append_text(&input->text, "");
    return input->text.failed ? FAIL_NO_MEMORY(err, "the input") : IDEM_OK;
}

void input_close(struct input *input) {
    if (input->fd > STDIN_FILENO) close(input->fd);
    buffer_free(&input->raw);
    buffer_free(&input->text);
}

bool input_ready(const struct input *input, int milliseconds) {
    struct pollfd request = {.fd = input->fd, .events = POLLIN};
    return poll(&request, 1, milliseconds) > 0;
}

static void drop_front(struct buffer *buffer, size_t n_bytes) {
    if (n_bytes == 0) return;
    buffer->size -= n_bytes;
    memmove(buffer->data, buffer->data + n_bytes, buffer->size + 1);
}

static idem_status decode(struct input *input, idem_error *err) {
    struct buffer *raw = &input->raw;
    if (raw->failed) return FAIL_NO_MEMORY(err, "the input");
    struct text_source source = {input->name, {raw->data, raw->size}, !input->ended, input->charset};
    TRY(text_decode(&source, &input->text, err));
    input->charset = source.charset;
    drop_front(raw, raw->size - source.bytes.size);
    return IDEM_OK;
}

idem_status input_read(struct input *input, idem_error *err) {
    char bytes[1 << 16];
    ssize_t n_bytes;
    /* The other end of a pipe may have made it non-blocking. */
    while ((n_bytes = read(input->fd, bytes, sizeof bytes)) < 0 && (errno == EINTR || errno == EAGAIN))
        input_ready(input, -1);
    if (n_bytes < 0) return FAIL(err, IDEM_ERR_IO, "%s: %s", input->name, strerror(errno));
    input->ended = n_bytes == 0;
    buffer_append(&input->raw, bytes, (size_t)n_bytes);
    return decode(input, err);
}

idem_status input_read_more(struct input *input, idem_error *err) {
    TRY(input_read(input, err));
    if (input->text.size <= INPUT_MAX_BYTES) return IDEM_OK;
    return FAIL(err, IDEM_ERR_ARGUMENT, "%s: the text is over the limit of %d MiB; split it", input->name,
                INPUT_MAX_BYTES >> 20);
}

idem_status input_read_all(struct input *input, idem_error *err) {
    while (!input->ended) TRY(input_read_more(input, err));
    return IDEM_OK;
}

bool input_unify_line_ends(struct input *input) {
    char *text = input->text.data;
    size_t size = input->text.size, n_kept = 0;
    if (!memchr(text, '\n', size)) return false;
    for (size_t i = 0; i < size; i++)
        if (text[i] == '\n' && (i == 0 || text[i - 1] != '\r')) return false;
    for (size_t i = 0; i < size; i++)
        if (text[i] != '\r' || text[i + 1] != '\n') text[n_kept++] = text[i];
    text[n_kept] = '\0';
    input->text.size = n_kept;
    return true;
}

bool input_take_line(struct input *input, struct line *line) {
    struct buffer *text = &input->text;
    if (input->after_cr && input->start < text->size) {
        input->start += text->data[input->start] == '\n';
        input->after_cr = false;
    }
    size_t end = input->start + input->n_searched;
    while (end < text->size && text->data[end] != '\n' && text->data[end] != '\r') end++;
    input->n_searched = end - input->start;
    input->overlong |= input->n_searched > INPUT_MAX_BYTES;
    if (end == text->size && !input->ended && input->overlong) {
        text->size = input->start;
        text->data[text->size] = '\0';
        input->n_searched = 0;
        return false;
    }
    if (end == text->size && !input->overlong && (!input->ended || end == input->start)) return false;
    *line = (struct line){{text->data + input->start, end - input->start}, input->overlong};
    input->overlong = false;
    input->after_cr = text->data[end] == '\r';
    input->start = MIN(end + 1, text->size);
    input->n_searched = 0;
    input->line_number++;
    return true;
}

void input_forget(struct input *input) {
    drop_front(&input->text, input->start);
    input->start = 0;
}

void input_rewind(struct input *input) {
    input->start = input->n_searched = input->line_number = 0;
    input->after_cr = false;
}
