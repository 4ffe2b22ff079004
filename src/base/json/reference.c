#include "base/json/reference.h"

#include <ctype.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/view.h"

enum { MAX_POINTER_BYTES = 1024 };

/* Undoes the escapes of a URI and of a JSON pointer, in place. */
static void unescape(char *name) {
    char *out = name;
    for (const char *at = name; *at; out++) {
        if (at[0] == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            *out = (char)strtol((const char[]){at[1], at[2], '\0'}, NULL, 16);
            at += 3;
        } else if (at[0] == '~' && (at[1] == '0' || at[1] == '1')) {
            *out = at[1] == '0' ? '~' : '/';
            at += 2;
        } else {
            *out = *at++;
        }
    }
    *out = '\0';
}

json_t *schema_referent(json_t *root, const json_t *schema) {
    const json_t *reference = json_object_get(schema, "$ref");
    const struct view given = {json_string_value(reference), json_string_length(reference)};
    if (given.size == 0 || given.size > MAX_POINTER_BYTES || given.data[0] != '#') return NULL;
    if (given.size == 1) return root;
    if (given.data[1] != '/') return NULL;
    char pointer[MAX_POINTER_BYTES + 1];
    memcpy(pointer, given.data, given.size + 1);
    json_t *found = root;
    for (char *rest = pointer + 2; found && rest;) {
        char *name = strsep(&rest, "/"), *end;
        unescape(name);
        size_t index = strtoul(name, &end, 10);
        found = json_is_array(found) && *name && !*end ? json_array_get(found, index)
                                                       : json_object_get(found, name);
    }
    return found;
}
