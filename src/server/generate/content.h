/* The content of messages, in any protocol. Each call adds to a conversation's last turn. A value that should
 * be a string and is not is added as JSON, and one that is absent or null adds nothing. */
#ifndef IDEM_SERVER_GENERATE_CONTENT_H
#define IDEM_SERVER_GENERATE_CONTENT_H

#include "server/generate/conversation.h"

/* Empty unless the value is a string. */
static inline struct view view_of_string(const json_t *value) {
    return json_is_string(value) ? (struct view){json_string_value(value), json_string_length(value)}
                                 : view_of("");
}

/* A NUL becomes U+FFFD. */
void append_without_nul(struct buffer *out, struct view text);

void content_add_text(struct conversation *conversation, struct view text);
void content_add_value(struct conversation *conversation, json_t *value);
void content_add_reasoning(struct conversation *conversation, json_t *value);
/* A field that is a string, a part, or a list of those. */
void content_add_field(struct conversation *conversation, const struct fields *fields, const char *key);
void content_add_item(struct conversation *conversation, const struct fields *fields, const char *key,
                      size_t index);
/* Text as it is, and an image if the model sees it. Other media as a note that they were left out. Anything
 * else as JSON. */
void content_add_part(struct conversation *conversation, const struct fields *part);

#endif
