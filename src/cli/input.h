/* Text from a file or standard input, as text_decode gives it: whoever uses it refuses bad UTF-8. */
#ifndef IDEM_CLI_INPUT_H
#define IDEM_CLI_INPUT_H

#include "base/encoding.h"
#include "base/error.h"

enum { INPUT_MAX_BYTES = 256 << 20 }; /* of a line, or of an input that is read whole */

struct input {
    const char *name;
    int fd;
    bool ended;
    const char *charset; /* as in struct text_source */
    struct buffer raw;   /* read, not yet decoded */
    struct buffer text;  /* decoded */
    size_t start;        /* of the next line in `text` */
    size_t n_searched;   /* bytes from there that hold no line end */
    bool after_cr;
    bool overlong;      /* the next line is over the limit, and its start has been dropped */
    size_t line_number; /* of the last line taken, from 1 */
};

struct line {
    struct view text;
    bool overlong; /* it is over the limit, and `text` may be only its end */
};

/* A path that is NULL or "-" is standard input. Close it after a failure too. */
idem_status input_open(struct input *input, const char *path, idem_error *err);
void input_close(struct input *input);

/* Would input_read return without waiting, or does that come about within the time? */
bool input_ready(const struct input *input, int milliseconds);
/* Adds what there is to `text`, waiting if there is nothing, or sets `ended`. */
idem_status input_read(struct input *input, idem_error *err);
/* The same for one who keeps all of the text, which must then stay within the limit. */
idem_status input_read_more(struct input *input, idem_error *err);
idem_status input_read_all(struct input *input, idem_error *err);
/* Turns CRLF into LF if every line of `text` ends so, as when Windows saved it. Returns whether it did. */
bool input_unify_line_ends(struct input *input);

/* Takes the next line of `text`, if it is all there, without its LF, CRLF or CR. Valid until the next call.
 */
bool input_take_line(struct input *input, struct line *line);
/* Drops the lines taken so far from `text`. Until then, input_rewind brings them back. */
void input_forget(struct input *input);
void input_rewind(struct input *input);

#endif
