/* Prints the model's answer to one message, as it comes. Usage: chat MODEL MESSAGE */
#include <idem.h>
#include <stdio.h>

enum { MAX_TOKENS = 200 };

static idem_status submit(const idem_model *model, idem_engine *engine, const char *text, idem_job **job,
                          idem_error *err) {
    const idem_message message = {.role = "user", .content = text};
    const idem_chat_options options = {.thinking = IDEM_OFF};
    int32_t *ids;
    size_t n_ids;
    idem_status status = idem_chat_encode(model, &message, 1, NULL, &options, &ids, &n_ids, NULL, err);
    if (status != IDEM_OK) return status;
    const idem_request request = {.prompt = ids, .n_prompt = n_ids, .max_tokens = MAX_TOKENS};
    status = idem_job_open(engine, &request, job, err);
    idem_free(ids);
    return status;
}

static idem_status print_answer(idem_engine *engine, idem_job *job, idem_decoder *decoder, idem_error *err) {
    const idem_result *result = idem_job_result(job);
    size_t n_shown = result->n_prompt, n_bytes;
    while (!result->finish) {
        idem_status status = idem_engine_step(engine, err);
        if (status != IDEM_OK) return status;
        /* A stop token has no place in the answer. */
        for (; n_shown < result->n_tokens - (result->finish == IDEM_FINISH_STOP); n_shown++) {
            const char *text = idem_decoder_push(decoder, result->ids[n_shown], &n_bytes);
            fwrite(text, 1, n_bytes, stdout);
        }
        fflush(stdout);
    }
    const char *rest = idem_decoder_flush(decoder, &n_bytes);
    printf("%.*s\n", (int)n_bytes, rest);
    return idem_job_wait(job, err); /* which tells whether the job failed */
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s MODEL MESSAGE\n", argv[0]);
        return 2;
    }
    idem_model *model = NULL;
    idem_engine *engine = NULL;
    idem_decoder *decoder = NULL;
    idem_job *job = NULL;
    idem_error err;
    idem_status status = idem_model_open(argv[1], NULL, &model, &err);
    if (status == IDEM_OK) status = idem_engine_open(model, NULL, &engine, &err);
    if (status == IDEM_OK) status = idem_decoder_open(model, &decoder, &err);
    if (status == IDEM_OK) status = submit(model, engine, argv[2], &job, &err);
    if (status == IDEM_OK) status = print_answer(engine, job, decoder, &err);
    if (status != IDEM_OK) fprintf(stderr, "%s\n", err.message);

    idem_job_close(job);
    idem_decoder_close(decoder);
    idem_engine_close(engine);
    idem_model_close(model);
    return status != IDEM_OK;
}
