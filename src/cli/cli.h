/* The commands, and what they share. A function that returns an exit status has reported its own failure. */
#ifndef IDEM_CLI_CLI_H
#define IDEM_CLI_CLI_H

#include <stdlib.h>

#include "base/buffer.h"
#include "cli/options.h"

enum { EXIT_USAGE = 2 };

int run_main(const struct options *options);
int score_main(const struct options *options);
int verify_main(const struct options *options);
int tokenize_main(const struct options *options);
int serve_main(const struct options *options);
int bench_main(const struct options *options);
int check_main(const struct options *options);
int info_main(const struct options *options);

/* One line on standard error. */
void notice(const char *format, ...) PRINTF_LIKE(1);
/* Draws a line on the terminal of standard error, until the next one, a notice or an answer replaces it. */
void show_status(const char *text);
/* Reports an error, if that is what `status` is, and returns the exit status. */
int exit_status(idem_status status, const idem_error *err);
/* The same after a call whose arguments all came from options: if it refuses them, that is bad usage. */
int exit_status_of_options(idem_status status, const idem_error *err);

/* Opens the model that the options must name. */
idem_status load_model(const struct options *options, idem_model **model, idem_error *err);
/* The same for a command; *model is NULL if they name none. Returns an exit status. */
int open_model(const struct options *options, idem_model **model);
int open_engine(const idem_model *model, const idem_engine_options *options, idem_engine **engine);
/* Of an engine that was opened with these options. */
int take_fingerprint(const idem_model *model, const idem_engine_options *options, const idem_engine *engine,
                     char fingerprint[IDEM_FINGERPRINT_SIZE]);
/* Shows the device's notice, if it has one, once. */
void notice_device(const idem_plan *plan);

/* Tells of tokens at which an activation was clamped to f16's range, if there were any. */
void notice_saturation(size_t n_tokens);

idem_status flush_output(idem_error *err);
/* Writes the buffer and a newline to standard output, flushes it, and empties the buffer. */
idem_status print_line(struct buffer *line, idem_error *err);

/* Sorts at least one value, and interpolates between the two around `fraction` of the way through. */
double quantile(double *values, size_t n_values, double fraction);

#endif
