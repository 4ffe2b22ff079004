/* The conversation that every chat protocol is translated to. It is tidied as it is built, so that it keeps
 * its prefix from one request to the next.
 *
 * An agent sends its history again with every turn, so one refusal would end its work for good. Whatever a
 * history holds is therefore taken: as text, as JSON, or as a note of what the model cannot read. */
#ifndef IDEM_SERVER_GENERATE_CONVERSATION_H
#define IDEM_SERVER_GENERATE_CONVERSATION_H

#include "server/generate/tools.h"
#include "server/images/album.h"

enum role { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL };

struct turn {
    enum role role;
    struct buffer content, reasoning, name;
    size_t call;                 /* that a result answers; SIZE_MAX if it is not known */
    size_t first_image;          /* in the album */
    struct buffer image_offsets; /* size_t: where in the content each of its images stands */
};

/* Zero it but for the exchange. It copies what it is given. Free it after a failure too. */
struct conversation {
    struct exchange *exchange;
    struct toolset tools;
    idem_chat_options options;
    struct buffer kwargs; /* the text of options.template_kwargs */
    bool continues; /* the last turn, if it is the assistant's text, is the start of a reply without reasoning
                     */

    struct buffer turns, calls; /* of struct turn and of idem_tool_call */
    json_t *call_places;        /* from an id to the place of the last call that had it */
    const char *gap;            /* before more text in this turn; may be NULL */
    bool has_history;           /* a turn of the assistant or of a tool */
    idem_error
        unreadable; /* unless its status is IDEM_OK, the last turn has a part that the model cannot read */
    idem_error bad_image; /* the same, if it is the user's and has an image that cannot be decoded */
    idem_error failure;   /* of the whole request */
    struct album album;
    struct buffer images; /* idem_image *: the album's in the order of the prompt, once that is encoded */
};

static inline size_t conversation_count_turns(const struct conversation *conversation) {
    return conversation->turns.size / sizeof(struct turn);
}

static inline size_t conversation_count_calls(const struct conversation *conversation) {
    return conversation->calls.size / sizeof(idem_tool_call);
}

static inline struct turn *conversation_last_turn(const struct conversation *conversation) {
    return (struct turn *)conversation->turns.data + conversation_count_turns(conversation) - 1;
}

static inline bool conversation_ends_with(const struct conversation *conversation, enum role role) {
    return conversation_count_turns(conversation) && conversation_last_turn(conversation)->role == role;
}

/* Reads `role`, in which `developer` is another word for `system`, and `function` for `tool`. */
idem_status conversation_read_role(const struct fields *message, bool may_be_tool, enum role *role);
/* Leading system turns become one. */
idem_status conversation_open_turn(struct conversation *conversation, enum role role, idem_error *err);
/* Opens an assistant's turn, unless the last one is such. */
idem_status conversation_enter_reply(struct conversation *conversation, idem_error *err);
/* Opens the turn of a tool's result. The id is a string, or else there is none. */
idem_status conversation_open_result(struct conversation *conversation, const json_t *id, idem_error *err);
/* To the last turn. The arguments are an object, its JSON text, or anything else, as is the id. */
idem_status conversation_add_call(struct conversation *conversation, const json_t *id, struct view name,
                                  json_t *arguments, idem_error *err);

/* Is the last turn the start of the reply? */
bool conversation_is_continued(const struct conversation *conversation);
/* Gives the tokens of the prompt, and whether the reply starts inside its reasoning. Free *ids. */
idem_status conversation_encode(struct conversation *conversation, int32_t **ids, size_t *n_ids,
                                bool *in_reasoning, idem_error *err);
void conversation_free(struct conversation *conversation);

#endif
