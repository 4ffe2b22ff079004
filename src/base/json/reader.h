/* Parsing JSON from files, in bounded memory and as Python writes it. */
#ifndef IDEM_BASE_JSON_READER_H
#define IDEM_BASE_JSON_READER_H

#include <jansson.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/view.h"

/* Keys count too, and an object or an array counts as four more, since memory follows that sum. */
enum { JSON_READ_MAX_VALUES = 20 * 1000 * 1000 };

struct json_problem {
    idem_error error; /* the cause alone */
    int line, column; /* from 1; 0 if the cause has no place */
    bool cut_short;
};

/* The JSON that is read in place of Python's NaN, and of its Infinity of either sign. */
struct json_stand_ins {
    const char *nan, *infinity;
};

/* A NaN is a value that is missing, as in pandas. An infinity is meant, and is out of every field's range. */
#define JSON_NAN_AS_NULL ((struct json_stand_ins){"null", "1e308"})

/* As json_loadb. Every number is read as a real, since real files have integers beyond 64 bits. */
json_t *json_read(const char *text, size_t n_bytes, size_t flags, struct json_stand_ins stand_ins,
                  struct json_problem *problem);

/* Where the value at the start of `text` ends, or should have ended if it is broken. */
size_t json_value_bytes(struct view text);
void json_copy_compact(struct buffer *out, struct view text); /* appends JSON without its blanks */
/* Appends the value of a key that `object` has, as `text` spells it but without blanks, so that a number
 * keeps all its digits. `object` was read from `text` with JSON_REJECT_DUPLICATES. */
void json_copy_member(struct buffer *out, struct view text, json_t *object, const char *key);

#endif
