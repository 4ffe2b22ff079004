/* Tools in a prompt: their definitions, and the calls of earlier turns. */
#ifndef IDEM_TEXT_CHAT_TOOLS_H
#define IDEM_TEXT_CHAT_TOOLS_H

#include <jansson.h>

#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/unicode.h"

enum call_format {
    CALLS_NONE,
    CALLS_IN_JSON, /* Qwen3 */
    CALLS_IN_TAGS  /* Qwen3.5 and later */
};

enum call_format call_format_of(enum chat_style style);
/* May this byte be part of the name of a tool or of an argument? */
bool is_name_byte(char byte);
bool is_tool_name(const json_t *name);

/* Checks all but the calls, and gives an object from each tool's name to the schema of its arguments, which
 * is null if it has none. Release it with json_decref. */
idem_status tools_read_schemas(enum chat_style style, const idem_tools *tools, json_t **schemas,
                               idem_error *err);
/* The part of the system turn that offers the tools. */
idem_status tools_write_definitions(struct buffer *out, enum chat_style style, const idem_tools *tools,
                                    idem_error *err);
idem_status tools_write_call(struct buffer *out, enum chat_style style, const idem_tools *tools, size_t index,
                             idem_error *err);
/* The start of a call that the reply must make, if there is one. */
void tools_write_opening(struct buffer *out, enum chat_style style, const idem_tools *tools);

#endif
