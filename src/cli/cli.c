#include "cli/cli.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/size.h"
#include "cli/progress.h"

static bool shows_status;

static void clear_status(void) {
    if (shows_status) fputs("\r\033[K", stderr);
    shows_status = false;
}

void show_status(const char *text) {
    fprintf(stderr, "\r%s\033[K", text);
    shows_status = true;
}

void notice(const char *format, ...) {
    clear_status();
    va_list args;
    va_start(args, format);
    fputs("idem: ", stderr);
    vfprintf(stderr, format, args);
    fputc('\n', stderr);
    va_end(args);
}

int exit_status(idem_status status, const idem_error *err) {
    if (status == IDEM_OK) return EXIT_SUCCESS;
    notice("%s", err->message);
    return EXIT_FAILURE;
}

int exit_status_of_options(idem_status status, const idem_error *err) {
    int code = exit_status(status, err);
    return status == IDEM_ERR_ARGUMENT ? EXIT_USAGE : code;
}

idem_status load_model(const struct options *options, idem_model **model, idem_error *err) {
    struct progress progress = {0};
    const idem_model_options model_options = {.yarn_factor = options->yarn,
                                              .lora = options->lora,
                                              .chat_template = options->chat_template,
                                              .mtp = options->mtp,
                                              .no_mtp = !options_may_use_mtp(options),
                                              .mmproj = options->mmproj,
                                              .no_vision = options->no_vision,
                                              .max_image_tokens = options->image_tokens,
                                              .on_download = progress_update,
                                              .on_notice = progress_notice,
                                              .user = &progress};
    if (options->shape) return idem_model_open_random(options->shape, &model_options, model, err);
    idem_status status = idem_model_open(options->model, &model_options, model, err);
    progress_end(&progress);
    return status;
}

int open_model(const struct options *options, idem_model **model) {
    *model = NULL;
    if (!options->model && !options->shape) return EXIT_SUCCESS;
    idem_error err;
    idem_status status = load_model(options, model, &err);
    if (status == IDEM_OK && options->engine.draft == IDEM_DRAFT_AUTO &&
        idem_model_describe(*model)->mtp_problem)
        notice("going on without the draft layer: %s", idem_model_describe(*model)->mtp_problem);
    if (status == IDEM_OK && options->engine.vision == IDEM_DEFAULT &&
        idem_model_describe(*model)->vision_problem)
        notice("going on without the vision tower: %s", idem_model_describe(*model)->vision_problem);
    if (!options->shape) return exit_status(status, &err);
    if (status == IDEM_OK) notice("the weights of %s are random: its output means nothing", options->shape);
    return exit_status_of_options(status, &err);
}

int open_engine(const idem_model *model, const idem_engine_options *options, idem_engine **engine) {
    idem_error err;
    idem_status status = idem_engine_open(model, options, engine, &err);
    if (status != IDEM_OK) return exit_status_of_options(status, &err);
    const idem_plan *plan = idem_engine_describe(*engine);
    notice_device(plan);
    if (options->vision == IDEM_DEFAULT && !plan->vision && idem_model_describe(model)->vision_bytes)
        notice(
            "the vision tower is left out, as it would take the place of weights or KV; --vision loads it");
    return EXIT_SUCCESS;
}

int take_fingerprint(const idem_model *model, const idem_engine_options *options, const idem_engine *engine,
                     char fingerprint[IDEM_FINGERPRINT_SIZE]) {
    idem_engine_options planned = *options;
    memcpy(planned.split, idem_engine_describe(engine)->split, sizeof planned.split);
    idem_error err;
    return exit_status(idem_fingerprint(model, &planned, fingerprint, &err), &err);
}

void notice_device(const idem_plan *plan) {
    static const char *shown;
    if (plan->notice && plan->notice != shown) notice("%s", shown = plan->notice);
    if (plan->n_clamped_weights)
        notice("%llu weight%s beyond the range of f16 and clamped, as this card has no bf16, so the results "
               "may be poor",
               (unsigned long long)plan->n_clamped_weights, plan->n_clamped_weights == 1 ? " is" : "s are");
    if (plan->streamed_bytes)
        notice("the weights do not all fit on %s: %s are streamed from host memory", plan->device,
               size_text(plan->streamed_bytes).text);
}

void notice_saturation(size_t n_tokens) {
    if (n_tokens)
        notice(
            "activations went beyond the range of f16 at %zu token%s and were clamped, so the results may be "
            "poor; use --math bf16 if the device has it",
            n_tokens, n_tokens == 1 ? "" : "s");
}

idem_status flush_output(idem_error *err) {
    if (fflush(stdout) == 0 && !ferror(stdout)) return IDEM_OK;
    return FAIL(err, IDEM_ERR_IO, "cannot write to standard output: %s", strerror(errno));
}

idem_status print_line(struct buffer *line, idem_error *err) {
    buffer_append_text(line, "\n");
    if (line->failed) return FAIL_NO_MEMORY(err, "the output");
    if (shows_status && isatty(STDOUT_FILENO)) clear_status();
    fwrite(line->data, 1, line->size, stdout);
    buffer_clear(line);
    return flush_output(err);
}

static int compare_doubles(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

double quantile(double *values, size_t n_values, double fraction) {
    qsort(values, n_values, sizeof *values, compare_doubles);
    double place = fraction * (double)(n_values - 1);
    size_t below = (size_t)place, above = MIN(below + 1, n_values - 1);
    return values[below] + (place - (double)below) * (values[above] - values[below]);
}
