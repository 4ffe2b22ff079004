/* A program's rounding mode, or a library that has turned subnormals off, reaches no result. */
#include "unit.h"

#include <fenv.h>
#include <float.h>
#include <stdlib.h>
#include <string.h>

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

#include "base/buffer.h"
#include "grammar/xgrammar.h"
#include "idem.h"

static const int32_t PROMPT[] = {5, 6, 7, 8, 9};

static void round_upward(void) { fesetround(FE_UPWARD); }

/* As loading a library that was linked with -ffast-math does. */
static void flush_subnormals(void) {
#ifdef __x86_64__
    _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
    _MM_SET_DENORMALS_ZERO_MODE(_MM_DENORMALS_ZERO_ON);
#endif
}

static bool has_subnormals(void) {
    volatile float least = FLT_MIN;
    return least / 2 > 0;
}

static void on_logits(void *user, size_t position, const float *logits) {
    (void)position, (void)logits;
    buffer_printf(user, "%d", has_subnormals());
}

static void generate(idem_engine *engine, idem_request request, struct buffer *out) {
    idem_job *job;
    assert_int_equal(idem_job_open(engine, &request, &job, NULL), IDEM_OK);
    assert_int_equal(idem_job_wait(job, NULL), IDEM_OK);
    const idem_result *result = idem_job_result(job);
    buffer_append(out, result->ids, result->n_tokens * sizeof *result->ids);
    buffer_append(out, result->logprobs, result->n_tokens * sizeof *result->logprobs);
    idem_job_close(job);
}

/* Only one number is allowed, and its nearest double is below it. */
static void generate_number(const idem_model *model, idem_engine *engine, struct buffer *out) {
    const idem_grammar_options options = {
        .format = IDEM_FORMAT_JSON, .text = "{\"enum\": [0.3], \"maximum\": 0.3}", .reply.plain = true};
    idem_request request = {.prompt = PROMPT, .n_prompt = COUNT_OF(PROMPT), .max_tokens = 20};
    idem_grammar_compiler *compiler;
    idem_grammar *grammar;
    idem_matcher *matcher;
    assert_int_equal(idem_grammar_compiler_open(model, &compiler, NULL), IDEM_OK);
    assert_int_equal(idem_grammar_open(compiler, &options, &grammar, NULL), IDEM_OK);
    assert_int_equal(idem_matcher_open(grammar, &request, &matcher, NULL), IDEM_OK);
    generate(engine, request, out);
    idem_matcher_close(matcher);
    idem_grammar_close(grammar);
    idem_grammar_compiler_close(compiler);
}

static void render_number(const idem_model *model, struct buffer *out) {
    const char *definition = "{\"name\": \"f\", \"parameters\": {\"maximum\": 0.3}}";
    const idem_tools tools = {.definitions = &definition, .n_definitions = 1};
    const idem_message message = {.role = "user", .content = "a"};
    char *text;
    assert_int_equal(idem_chat_render_with_tools(model, &message, 1, &tools, NULL, &text, NULL, NULL),
                     IDEM_OK);
    assert_non_null(strstr(text, "\"maximum\": 0.3}"));
    buffer_append_text(out, text);
    idem_free(text);
}

static struct buffer list_results(void) {
    const idem_engine_options options = {.device = "cpu", .context = 128, .n_threads = 2};
    struct buffer out = {0};
    idem_model *model;
    idem_engine *engine;
    char fingerprint[IDEM_FINGERPRINT_SIZE];
    assert_int_equal(idem_model_open_random("tiny:q8_0", NULL, &model, NULL), IDEM_OK);
    assert_int_equal(idem_engine_open(model, &options, &engine, NULL), IDEM_OK);
    assert_int_equal(idem_fingerprint(model, &options, fingerprint, NULL), IDEM_OK);
    buffer_append_text(&out, fingerprint);
    generate(engine,
             (idem_request){.prompt = PROMPT,
                            .n_prompt = COUNT_OF(PROMPT),
                            .max_tokens = 4,
                            .temperature = 1,
                            .prompt_logprobs = true,
                            .on_logits = on_logits,
                            .user = &out},
             &out);
    if (xgrammar_version()) generate_number(model, engine, &out);
    render_number(model, &out);
    idem_engine_close(engine);
    idem_model_close(model);
    return out;
}

static void results_ignore_the_callers_environment_and_leave_it_alone(void **state) {
    (void)state;
    void (*const changes[])(void) = {round_upward, flush_subnormals};
    struct buffer expected = list_results();
    for (size_t i = 0; i < COUNT_OF(changes); i++) {
        changes[i]();
        int rounding = fegetround();
        bool had_subnormals = has_subnormals();
        struct buffer found = list_results();
        assert_int_equal(fegetround(), rounding);
        assert_int_equal(has_subnormals(), had_subnormals);
        fesetenv(FE_DFL_ENV);
        assert_int_equal(found.size, expected.size);
        assert_memory_equal(found.data, expected.data, expected.size);
        buffer_free(&found);
    }
    buffer_free(&expected);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(results_ignore_the_callers_environment_and_leave_it_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
