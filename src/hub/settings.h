/* What the environment says about the hub. The variables and their order are huggingface_hub's. */
#ifndef IDEM_HUB_SETTINGS_H
#define IDEM_HUB_SETTINGS_H

#include <limits.h>

#include "base/error.h"

struct hub_settings {
    char cache[PATH_MAX];
    char endpoint[1024]; /* http(s), with no slash at the end */
    char token[4096];    /* printable ASCII; empty if there is none */
    int timeout_seconds; /* of silence */
    bool offline;
};

idem_status hub_settings_read(struct hub_settings *settings, idem_error *err);

#endif
