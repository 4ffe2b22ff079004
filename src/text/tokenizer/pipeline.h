/* Recognizes the steps that a tokenizer.json describes. */
#ifndef IDEM_TEXT_TOKENIZER_PIPELINE_H
#define IDEM_TEXT_TOKENIZER_PIPELINE_H

#include <jansson.h>

#include "text/tokenizer/vocabulary.h"

/* Empty for NULL, and for anything but a string. */
static inline struct view view_of_json(const json_t *value) {
    return json_is_string(value) ? (struct view){json_string_value(value), json_string_length(value)}
                                 : view_of("");
}

/* Sets the source's `split` and `nfc`, or names the step that is not supported. */
idem_status pipeline_read(const json_t *root, struct tokenizer_source *source, idem_error *err);

#endif
