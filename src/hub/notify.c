#include "hub/notify.h"

#include <stdarg.h>
#include <stdio.h>

void hub_notify(const idem_model_options *options, const char *format, ...) {
    if (!options->on_notice) return;
    idem_error line;
    char text[2 * sizeof line.message];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    error_set(&line, IDEM_OK, "%s", text); /* makes it one line that is safe to print */
    options->on_notice(options->user, line.message);
}
