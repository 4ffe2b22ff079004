/* Telling the caller of a delay or a detour that is no failure. */
#ifndef IDEM_HUB_NOTIFY_H
#define IDEM_HUB_NOTIFY_H

#include "base/error.h"

/* Calls options->on_notice, if there is one. */
void hub_notify(const idem_model_options *options, const char *format, ...) PRINTF_LIKE(2);

#endif
