/* Telling what kind of input a command was given. When in doubt it is JSON, whose errors are loud. */
#ifndef IDEM_CLI_FORMAT_H
#define IDEM_CLI_FORMAT_H

#include "cli/input.h"
#include "cli/options.h"

enum layout {
    LAYOUT_TEXT,
    LAYOUT_LINES,   /* JSON Lines */
    LAYOUT_OBJECTS, /* records that span lines, one after another, as jq prints them */
    LAYOUT_ARRAY    /* one array of records */
};

/* Reads as little as settles it, and leaves all of that to be taken again. */
idem_status format_detect(struct input *input, enum input_format asked, enum layout *layout, idem_error *err);
/* The same where it can only be JSON. */
idem_status format_detect_json(struct input *input, enum layout *layout, idem_error *err);

/* Without the white space at its start, or a byte order mark, which joining files leaves there. */
struct view line_trim(struct view line);

#endif
