/* What prompts and replies both need to know of tools. */
#ifndef IDEM_TEXT_CHAT_TOOLS_H
#define IDEM_TEXT_CHAT_TOOLS_H

#include <jansson.h>

#include "base/error.h"
#include "text/tokenizer/unicode.h"

#define CALL_START "<tool_call>"
#define CALL_END "</tool_call>"

/* May this byte be part of the name of a tool or of an argument? */
bool is_name_byte(char byte);
bool is_tool_name(const json_t *name);

/* Messages call it "WHAT INDEX", or "WHAT" if the index is SIZE_MAX. Release *out with json_decref. */
idem_status read_json_object(const char *text, const char *what, size_t index, json_t **out, idem_error *err);

/* Checks all but the calls, and gives an object from each tool's name to the schema of its arguments, which
 * is null if it has none. Release it with json_decref. */
idem_status tools_read_schemas(const idem_tools *tools, json_t **schemas, idem_error *err);
idem_status tools_need_dialect(idem_call_dialect dialect, idem_error *err);
/* The start of a call that the reply must make, if there is one. */
void tools_write_opening(struct buffer *out, idem_call_dialect dialect, const idem_tools *tools);

#endif
