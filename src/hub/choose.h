/* Choosing, among a repository's files, those that make up one model. */
#ifndef IDEM_HUB_CHOOSE_H
#define IDEM_HUB_CHOOSE_H

#include "hub/listing.h"

enum { MAX_CHOSEN_FILES = 1024 };

struct choice {
    const struct hub_file *files[MAX_CHOSEN_FILES]; /* into the listing, in the order to fetch them */
    size_t n_files;
    bool is_gguf;                 /* files[0] is the one to open; otherwise the snapshot directory is */
    const struct hub_file *index; /* if not NULL, it names more files: see choose_shards */
};

/* Without a tag: the safetensors model, or else the only GGUF model, or else the one tagged Q8_0. */
idem_status choose_model(const struct listing *listing, const char *repo_id, const char *tag,
                         struct choice *choice, idem_error *err);
/* Is a cached model whole without this file? Such a file is fetched only so that the loader can refuse the
 * model: 0.1.0 left it out, and users may move it away. */
bool is_spare_file(const struct hub_file *file);
/* Adds the files that the index names, given the path of a copy of it. */
idem_status choose_shards(const struct listing *listing, const char *repo_id, const char *index_path,
                          struct choice *choice, idem_error *err);

#endif
