/* A repository, and the ways to its files. */
#ifndef IDEM_HUB_REPO_H
#define IDEM_HUB_REPO_H

#include "hub/settings.h"

enum { MAX_NAME_PART = 96 }; /* the hub's limit for an owner, and for a repository */

struct repo {
    char id[2 * MAX_NAME_PART + 2];      /* "owner/repo" */
    char folder[2 * MAX_NAME_PART + 16]; /* "models--owner--repo" */
    const char *tag;                     /* NULL if none was given */
    struct hub_settings settings;
    idem_model_options options;
    bool has_fallback; /* the cache has the model, to be used if the hub gives no answer */
    struct http *http; /* NULL while only the cache may be used */
};

#endif
