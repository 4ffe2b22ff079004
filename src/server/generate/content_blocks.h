/* What Anthropic's messages and OpenAI's responses have in common: one reply, as a list of blocks, each of
 * which a stream opens, extends and closes. */
#ifndef IDEM_SERVER_GENERATE_CONTENT_BLOCKS_H
#define IDEM_SERVER_GENERATE_CONTENT_BLOCKS_H

#include "server/generate/generation.h"

/* A part of the reply that has some text. */
struct block {
    size_t index;
    const idem_part *part;
    struct view text; /* so far */
    size_t call;      /* how many calls come before it */
};

struct block_call;

/* All but `write_whole` send events. */
struct block_dialect {
    void (*start)(struct block_call *call);
    void (*open)(struct block_call *call, const struct block *block);
    void (*extend)(struct block_call *call, const struct block *block, struct view more);
    void (*close)(struct block_call *call, const struct block *block);
    void (*keep_alive)(struct block_call *call);
    /* It leaves the last event open, to be sent once the request is counted: a client may hang up on it. */
    void (*finish)(struct block_call *call);
    void (*write_whole)(struct block_call *call);
};

struct block_call {
    const struct block_dialect *dialect;
    struct generation generation;
    bool started; /* is a stream under way? */

    size_t n_blocks;     /* opened */
    struct stretch last; /* of the open block */
    double sent_seconds; /* the clock at the last event */
};

/* Runs the generation, which has been filled in, and streams or writes its reply as `stream` says. */
idem_status blocks_answer(struct block_call *call, const struct fields *body);
/* Once the reply has ended, calls `write` for each block. */
void blocks_write_all(struct block_call *call,
                      void (*write)(struct block_call *call, const struct block *block));

/* Starts an event's object in the exchange's `out`, with its `type`. */
struct buffer *blocks_begin_event(struct block_call *call, const char *type);
void blocks_send_event(struct block_call *call);

#endif
