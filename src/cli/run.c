/* idem run */
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/random.h"
#include "cli/batch.h"

/* Not a terminal, nor /dev/null, which nohup opens for writing only, nor closed. */
static bool stdin_is_piped(void) {
    struct stat status;
    return fstat(STDIN_FILENO, &status) == 0 && !S_ISCHR(status.st_mode);
}

/* The library would refuse it too, but only once the model is loaded, and by its place among the messages. */
static idem_status check_utf8(const char *name, const char *text, size_t n_bytes, idem_error *err) {
    size_t n_valid = encoding_valid_utf8(text, n_bytes);
    if (n_valid == n_bytes) return IDEM_OK;
    return FAIL(err, IDEM_ERR_ARGUMENT,
                "%s is not valid UTF-8 at byte offset %zu (0x%02X); convert it to UTF-8", name, n_valid,
                (uint8_t)text[n_valid]);
}

/* Piped text comes first and the argument after it, as a question follows the document that it is about. */
static idem_status gather_prompt(const struct options *options, struct input *input, idem_error *err) {
    const char *argument = options->operand && strcmp(options->operand, "-") != 0 ? options->operand : NULL;
    if (!argument || stdin_is_piped()) {
        TRY(input_open(input, NULL, err));
        if (argument && !input_ready(input, 1000))
            notice(
                "waiting for standard input, which goes before the prompt; if there is none, add </dev/null");
        TRY(input_read_all(input, err));
        TRY(check_utf8(input->name, input->text.data, input->text.size, err));
        if (!options->raw) input_unify_line_ends(input);
    }
    struct buffer *text = &input->text;
    if (argument && *argument) {
        TRY(check_utf8("the prompt", argument, strlen(argument), err));
        if (text->size && !options->raw)
            buffer_append_text(text, text->data[text->size - 1] == '\n' ? "\n" : "\n\n");
        buffer_append_text(text, argument);
    }
    if (text->failed) return FAIL_NO_MEMORY(err, "the prompt");
    if (text->size == 0)
        return FAIL(err, IDEM_ERR_ARGUMENT, "the prompt is empty: give one, or pipe text in");
    if (!options->raw && strlen(text->data) < text->size)
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "the prompt has a NUL at byte %zu, so it is not text; only --raw takes it",
                    strlen(text->data));
    return IDEM_OK;
}

static uint64_t fresh_seed(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t nanoseconds = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
    return random_bits(nanoseconds, (uint64_t)getpid()) >> 32; /* short enough to type */
}

static void draw_seed(idem_request *request) {
    request->seed = fresh_seed();
    notice("sampling with --seed %" PRIu64 " --temperature %g --top-p %g --top-k %d", request->seed,
           request->temperature, request->top_p, request->top_k);
}

/* Images and the format are read before the weights are loaded, so that a mistake in them shows at once. */
static idem_status prepare_settings(struct speaker *speaker, struct input *schema, idem_error *err) {
    const struct options *options = speaker->options;
    speaker->settings = settings_of_options(options, idem_model_describe(speaker->model));
    idem_grammar_options *rules = &speaker->settings.rules;
    for (size_t i = 0; i < options->images.count; i++)
        TRY(images_add_file(&speaker->settings.images, speaker->model, options->images.values[i], err));
    TRY(idem_grammar_compiler_open(speaker->model, &speaker->grammars, err));
    if (options->schema) {
        TRY(input_open(schema, options->schema, err));
        TRY(input_read_all(schema, err));
        if (schema->text.size == 0 || strlen(schema->text.data) < schema->text.size)
            return FAIL(err, IDEM_ERR_FORMAT, "%s: a schema must be JSON, and this is %s", schema->name,
                        schema->text.size ? "not text" : "empty");
        rules->format = IDEM_FORMAT_JSON;
        rules->text = schema->text.data;
    }
    idem_grammar *grammar;
    idem_error cause;
    idem_status status = idem_grammar_open(speaker->grammars, rules, &grammar, &cause);
    idem_grammar_close(grammar);
    if (status == IDEM_OK) return IDEM_OK;
    return options->schema ? FAIL(err, status, "%s: %s", schema->name, cause.message)
                           : error_pass_on(&cause, err);
}

static idem_status answer(const struct speaker *speaker, const struct buffer *prompt, idem_error *err) {
    const idem_message messages[] = {{"system", speaker->options->system, NULL},
                                     {"user", prompt->data, NULL}};
    size_t first = speaker->options->system ? 0 : 1;
    struct reply reply = {0};
    idem_status status = speaker->options->raw
                             ? reply_to_text(speaker, prompt->data, prompt->size, &reply, err)
                             : reply_to_messages(speaker, messages + first, 2 - first, &reply, err);
    buffer_free(&reply.answer);
    buffer_free(&reply.reasoning);
    return status;
}

/* Answers the records, or else the prompt, or else chats. */
static int speak(struct speaker *speaker, struct records *records, const struct buffer *prompt) {
    const struct options *options = speaker->options;
    idem_engine_options engine = options->engine;
    if (!records && !engine.max_sequences) engine.max_sequences = 1;
    if (!records && !options->images.count) engine.vision = IDEM_OFF;
    engine.no_cache |= prompt && !engine.cache_dir; /* a single reply has nothing else to reuse */
    int code = open_engine(speaker->model, &engine, &speaker->engine);
    if (code == EXIT_SUCCESS && (records || options->json))
        code = take_fingerprint(speaker->model, &engine, speaker->engine, speaker->fingerprint);
    if (code != EXIT_SUCCESS) return code;
    if (records) return batch_run(speaker, records);
    if (!options->seed.given && speaker->settings.request.temperature > 0)
        draw_seed(&speaker->settings.request);
    idem_error err;
    return exit_status(prompt ? answer(speaker, prompt, &err) : chat(*speaker, &err), &err);
}

int run_main(const struct options *options) {
    bool chats = !options->batch && !options->operand && isatty(STDIN_FILENO);
    bool has_prompt = !options->batch && !chats;
    if (chats && (options->raw || options->json)) {
        notice("--raw and --json need a prompt, or piped text");
        return EXIT_USAGE;
    }
    struct records records = {0};
    struct speaker speaker = {.options = options};
    struct input input = {0}, schema = {0};
    idem_model *model = NULL;
    idem_error err;
    const char *system = options->system ? options->system : "";
    int code = exit_status(check_utf8("--system", system, strlen(system), &err), &err);
    if (code == EXIT_SUCCESS && has_prompt) code = exit_status(gather_prompt(options, &input, &err), &err);
    if (code == EXIT_SUCCESS && options->batch)
        code = exit_status(records_open_file(&records, &input, options->batch, &err), &err);
    if (code == EXIT_SUCCESS) code = open_model(options, &model);
    speaker.model = model;
    if (code == EXIT_SUCCESS && !options->raw && !options->batch)
        code = exit_status(idem_chat_describe(model, &(idem_chat_info){0}, &err), &err);
    if (code == EXIT_SUCCESS) code = exit_status(prepare_settings(&speaker, &schema, &err), &err);
    if (code == EXIT_SUCCESS)
        code = speak(&speaker, options->batch ? &records : NULL, has_prompt ? &input.text : NULL);
    idem_engine_close(speaker.engine);
    idem_grammar_compiler_close(speaker.grammars);
    settings_free(&speaker.settings);
    idem_model_close(model);
    records_close(&records);
    input_close(&schema);
    input_close(&input);
    return code;
}
