/* An image among the parts of a message, as OpenAI's, Anthropic's and MCP's protocols write it. Only inline
 * data is taken: nothing is ever fetched, and no file is opened. */
#ifndef IDEM_BASE_JSON_IMAGE_PART_H
#define IDEM_BASE_JSON_IMAGE_PART_H

#include <jansson.h>

#include "base/error.h"
#include "base/view.h"

bool is_image_part(const json_t *part);
/* Finds its base64 text, or fails and says what it has instead. */
idem_status image_part_text(const json_t *part, struct view *base64, idem_error *err);
/* The same for a data URL. */
idem_status image_url_text(struct view url, struct view *base64, idem_error *err);

/* Line ends and blanks are passed over. Free *bytes, after a failure too. */
idem_status base64_decode(struct view text, uint8_t **bytes, size_t *n_bytes, idem_error *err);

#endif
