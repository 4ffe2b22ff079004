/* What the path of a GGUF file tells: FOLDER/STEM.gguf, or FOLDER/STEM-00001-of-00003.gguf and its other
 * parts. */
#ifndef IDEM_HUB_GGUF_NAME_H
#define IDEM_HUB_GGUF_NAME_H

#include <limits.h>

#include "hub/listing.h"

#define WORD_BREAKS "-."

struct gguf_name {
    const struct hub_file *file;
    char stem[NAME_MAX + 1];
    const char *part_suffix; /* in the file's path; NULL unless it is split */
    int n_parts;
    /* In `stem`, as "Q4_K_M" or "UD-Q4_K_XL"; the whole stem if it shows none. */
    size_t type_start, type_end;
    bool names_drafter; /* its stem or folder has a word such as "draft" or "DFlash2" */
    bool in_mtp_folder; /* which holds draft layers in some repositories, and whole models in others */
};

/* False unless the file may be a GGUF model, or the first part of one. */
bool gguf_name_parse(const struct hub_file *file, struct gguf_name *name);

/* Does the text start with a type, as "Q4_K_M.gguf" does? */
bool gguf_word_is_type(const char *word);

/* How well a model answers to a tag, in either case. */
enum tag_match { MATCHES_NOT, MATCHES_WORDS, MATCHES_TYPE, MATCHES_STEM, MATCHES_PATH };
enum tag_match gguf_name_match(const struct gguf_name *name, const char *tag);

#endif
