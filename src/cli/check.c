/* idem check */
#include <stdio.h>

#include "cli/cli.h"

static void on_result(void *user, const char *name, idem_outcome outcome, const char *detail) {
    static const char *const LABELS[] = {
        [IDEM_CHECK_PASSED] = "ok", [IDEM_CHECK_FAILED] = "FAILED", [IDEM_CHECK_SKIPPED] = "skipped"};
    int *counts = user;
    counts[outcome]++;
    printf("%-8s%s%s%s\n", LABELS[outcome], name, detail && *detail ? ": " : "", detail ? detail : "");
    fflush(stdout);
}

static void on_report(void *user, const char *text) {
    (void)user;
    printf("\n---- To report a result, paste from here to the end ----\n%s", text);
}

int check_main(const struct options *options) {
    idem_model *model;
    int code = open_model(options, &model);
    if (code != EXIT_SUCCESS) return code;
    int counts[IDEM_CHECK_SKIPPED + 1] = {0};
    const idem_check_options check = {.size = options->size,
                                      .only = options->only,
                                      .on_result = on_result,
                                      .on_report = !options->only || options->report ? on_report : NULL,
                                      .user = counts};
    idem_error err;
    idem_status status = idem_check(model, &options->engine, &check, &err);
    idem_model_close(model);
    if (status == IDEM_OK || status == IDEM_ERR_CHECK) {
        printf("%d passed, %d failed, %d skipped\n", counts[IDEM_CHECK_PASSED], counts[IDEM_CHECK_FAILED],
               counts[IDEM_CHECK_SKIPPED]);
        fflush(stdout);
    }
    return exit_status_of_options(status, &err);
}
