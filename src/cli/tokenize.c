/* idem tokenize */
#include "base/json/writer.h"
#include "cli/cli.h"
#include "cli/input.h"

static idem_status tokenize(const idem_model *model, struct input *input, idem_error *err) {
    TRY(input_read_all(input, err));
    int32_t *ids;
    size_t n_ids;
    idem_error cause;
    if (idem_tokenize(model, input->text.data, input->text.size, &ids, &n_ids, &cause) != IDEM_OK)
        return FAIL(err, cause.status, "%s: %s", input->name, cause.message);
    struct buffer out = {0};
    json_put_ints(&out, NULL, ids, n_ids);
    idem_status status = print_line(&out, err);
    buffer_free(&out);
    idem_free(ids);
    return status;
}

int tokenize_main(const struct options *options) {
    struct input input;
    idem_model *model = NULL;
    idem_error err;
    int code = exit_status(input_open(&input, options->operand, &err), &err);
    if (code == EXIT_SUCCESS) code = open_model(options, &model);
    if (code == EXIT_SUCCESS) code = exit_status(tokenize(model, &input, &err), &err);
    idem_model_close(model);
    input_close(&input);
    return code;
}
