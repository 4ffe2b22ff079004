/* Inside the reply parser. Each state has a reader that takes what it can be sure of from the front of the
 * input, and leaves the rest for when there is more. So the parts never depend on how the text was cut. */
#ifndef IDEM_TEXT_CHAT_REPLY_STATE_H
#define IDEM_TEXT_CHAT_REPLY_STATE_H

#include "base/buffer.h"
#include "base/error.h"
#include "text/chat/markdown.h"
#include "text/chat/tag_scanner.h"

enum reply_state {
    AT_START, /* where the model may open its reasoning */
    AT_REASONING,
    IN_REASONING,
    AFTER_REASONING,
    IN_ANSWER,
    IN_CALL, /* between arguments */
    AT_VALUE,
    IN_VALUE,
    IN_JSON_CALL,
    AFTER_CALL
};

struct idem_reply {
    json_t *schemas; /* NULL if no call is looked for */
    enum reply_state state;
    bool skips_newlines; /* those after a think tag belong to it */
    bool ended, cut_off, failed;
    struct markdown markdown; /* of the reasoning or the answer */

    struct buffer input;
    struct view rest;   /* of the input, while it is being read */
    struct buffer held; /* white space that a call may follow, a value to be typed, or a call in JSON */

    /* Some tags can be told from text only by what comes after them, however far. */
    struct lookahead {
        size_t at;         /* in `rest`: how far the search has come */
        size_t n_open;     /* arguments that opened on the way */
        size_t n_calls;    /* that opened on the way, and are still open */
        size_t repeat_at;  /* where a </parameter> would only repeat the one before it */
        bool ends_in_call; /* the last tag that was seen closes a call, and ends the reply */
    } lookahead;
    int n_failed_searches;

    /* The call that is being read. */
    char key[IDEM_MAX_NAME + 1];
    unsigned kinds; /* that its value may have */
    json_t *given;  /* the keys so far */
    struct {
        char name[IDEM_MAX_NAME + 1]; /* empty unless a tag gave it */
        size_t start, depth;          /* `start` is the first brace's place in `held` */
        char quote;                   /* of the string that is open, or 0 */
        bool escaped;
        bool is_unclosed; /* a call in JSON has been read, but not yet its </tool_call> */
    } json;

    idem_part *parts; /* each owns its name and its text, but the last one's text is in `text` */
    size_t n_parts, capacity;
    struct buffer text;
};

static inline struct scanner reply_scanner(const idem_reply *reply) {
    return (struct scanner){reply->rest, reply->ended, reply->schemas, reply->key};
}

static inline idem_part *reply_last_part(const idem_reply *reply) {
    return reply->n_parts ? &reply->parts[reply->n_parts - 1] : NULL;
}

struct view reply_take(idem_reply *reply, size_t n_bytes);
/* The length of the first byte, which starts no tag, and of what follows it up to a byte that may. */
size_t reply_count_plain(const idem_reply *reply, bool stops_at_newline);
void reply_drop_held(idem_reply *reply);
/* Returns false, with the reply marked as failed, if there is no memory. */
bool reply_open_part(idem_reply *reply, idem_part_kind kind, struct view name);
void reply_add_answer(idem_reply *reply, struct view text); /* after what was held back */

/* In reply_calls.c. A reader returns false if it needs more text. */
void call_open(idem_reply *reply, struct opening opening);
bool call_read_between(idem_reply *reply);
bool call_read_value_start(idem_reply *reply);
bool call_read_value(idem_reply *reply);
bool call_read_json(idem_reply *reply);
bool call_read_after(idem_reply *reply);
void call_finish(idem_reply *reply); /* once all the input is read */

#endif
