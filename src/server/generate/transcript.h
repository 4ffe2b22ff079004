/* The text of one task: its tokens decoded, split into reasoning, answer and calls, and cut at a stop string.
 * It depends on the tokens alone, never on when they arrived, so streamed and whole replies are equal. */
#ifndef IDEM_SERVER_GENERATE_TRANSCRIPT_H
#define IDEM_SERVER_GENERATE_TRANSCRIPT_H

#include "base/buffer.h"
#include "base/view.h"
#include "server/engine/runner.h"
#include "server/limits.h"

struct transcript_rules {
    bool echo; /* the text starts with the prompt's */
    idem_reply_options reply;
    bool single_call;             /* it ends after its first call */
    bool has_format;              /* an answer that a stop string cuts short is then not whole */
    struct view stops[MAX_STOPS]; /* looked for in the generated answer */
    size_t n_stops;
};

enum ending { ENDING_NONE, ENDING_STOP, ENDING_LENGTH, ENDING_CALLS /* the model waits for results */ };

/* A byte of a reply. */
struct place {
    size_t part, offset;
    size_t n_calls; /* among the parts before */
};

/* What some tokens add to a transcript, valid until that advances. */
struct piece {
    size_t index; /* of the choice; the transcript leaves it 0 */
    const struct task *task;
    size_t first, end;     /* positions of its tokens */
    const size_t *offsets; /* by position: the characters of text before the token */
    const idem_reply *reply;
    struct place from, to;
    bool opens; /* it is the choice's first */
    enum ending ending;
};

/* The text of a piece in one part. It is never empty, so it opens its part if it starts at 0. */
struct stretch {
    const idem_part *part;
    struct place start;
    struct view text;
};

/* `for (struct place at = piece->from; piece_next(piece, &at, &stretch);)` */
bool piece_next(const struct piece *piece, struct place *at, struct stretch *stretch);

struct transcript {
    const struct transcript_rules *rules;
    struct task *task;
    idem_decoder *decoder; /* NULL if the model has no tokenizer: there is then no text */
    idem_reply *reply;
    size_t *offsets, n_offsets; /* the array grows with the tokens */
    size_t n_taken, n_characters, n_reasoning_tokens;
    struct place settled; /* what comes before it can be no part of a stop string */
    enum ending ending;
    const struct view *stop; /* the string that ended it, if one did */
};

/* Close it after a failure too. */
idem_status transcript_open(struct transcript *transcript, const struct transcript_rules *rules,
                            const idem_model *model, struct task *task, idem_error *err);
void transcript_close(struct transcript *transcript);
bool transcript_can_advance(const struct transcript *transcript);
/* Takes the next token that has been seen, or the whole of an echoed prompt, and gives what that adds. */
idem_status transcript_advance(struct transcript *transcript, struct piece *piece, idem_error *err);
/* All of a transcript that has ended. */
struct piece transcript_whole(const struct transcript *transcript);

#endif
