/* Messages about a file that is not what it should be. */
#ifndef IDEM_BASE_WRONG_FILE_H
#define IDEM_BASE_WRONG_FILE_H

#include "base/error.h"
#include "base/view.h"

/* Each of these looks at the start of `content`, and fails if it is what the name says. */
idem_status refuse_lfs_pointer(const char *name, struct view content, idem_error *err);
idem_status refuse_web_page(const char *name, struct view content, idem_error *err);
idem_status refuse_binary(const char *name, struct view content, idem_error *err); /* of decoded text */

struct excerpt {
    char text[136];
};

/* Bytes from a file made fit for a message: cut short, and with all but printable ASCII as \xNN.
 * Pass `excerpt(...).text` straight to FAIL. */
struct excerpt excerpt(const char *bytes, size_t n_bytes);

static inline struct excerpt excerpt_text(const char *text) { return excerpt(text, strlen(text)); }

/* Enough of a file's start for a person to tell what it is. */
static inline struct excerpt excerpt_start(struct view content) {
    return excerpt(content.data, MIN(content.size, 32));
}

#endif
