/* The JSON records of an input, one at a time: JSON Lines, an array, or records that span lines. */
#ifndef IDEM_CLI_RECORDS_H
#define IDEM_CLI_RECORDS_H

#include "cli/format.h"
#include "cli/record.h"

struct records {
    struct input *input;
    enum layout layout;
    bool may_be_text; /* the command could read it as plain text */
    bool in_array;    /* between the brackets of LAYOUT_ARRAY */
    bool ended;
    size_t n_taken;
    json_t *json;         /* of the last one taken */
    struct buffer id;     /* the same */
    json_t *noted_fields; /* its keys are the fields that a notice has named */
};

/* Reads all of anything but JSON Lines. Close them after a failure too. */
idem_status records_open(struct records *records, struct input *input, enum layout layout, idem_error *err);
void records_close(struct records *records);

/* There is no record after the last one, or when it has not arrived and `wait` is false. A bad record is not
 * a failure of this call. */
idem_status records_take(struct records *records, bool wait, struct record *record, idem_error *err);
/* Names each field that `is_read` denies, where it first appears, since it may be misspelled. */
void records_note_fields(struct records *records, const struct record *record,
                         bool (*is_read)(const char *key), const char *remark);

/* For a command that takes nothing but records: opens the input, and settles its layout. */
idem_status records_open_file(struct records *records, struct input *input, const char *path,
                              idem_error *err);
/* How many there will be, from a reading of its own; 0 if the input can be read only once. */
size_t records_count(const char *path);

#endif
