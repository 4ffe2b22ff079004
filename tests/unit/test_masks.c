/* Masks, stop tokens and the repetition penalty through the public API, on the CPU. */
#include "unit.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/common.h"
#include "idem.h"

enum { N_VOCAB = 1000, N_PROMPT = 5, N_GENERATED = 12 };

static const int32_t PROMPT[N_PROMPT] = {5, 600, 7, 800, 9};

struct fixture {
    idem_model *model;
    idem_engine *engine;
};

static idem_job *submit(void **state, idem_request request) {
    const struct fixture *fixture = *state;
    request.prompt = PROMPT;
    request.n_prompt = N_PROMPT;
    request.max_tokens = N_GENERATED;
    request.ignore_eos = true;
    idem_job *job;
    assert_int_equal(idem_job_open(fixture->engine, &request, &job, NULL), IDEM_OK);
    return job;
}

static const idem_result *finish(idem_job *job) {
    assert_int_equal(idem_job_wait(job, NULL), IDEM_OK);
    return idem_job_result(job);
}

/* Allows the ids that leave the same remainder by 7 as the count so far. Forces the third token, and leaves
 * the fifth free. Before each answer it is not ready `n_delays` times. */
struct rule {
    int n_delays, n_asked, n_announced;
    size_t n_answered;
};

static idem_status follow_rule(void *user, const int32_t *generated, size_t n_generated, idem_mask *mask,
                               idem_error *err) {
    (void)err;
    struct rule *rule = user;
    assert_int_equal(n_generated, rule->n_answered);
    if (n_generated > 2) assert_int_equal(generated[2], 123);
    if (rule->n_asked++ < rule->n_delays) {
        mask->kind = IDEM_MASK_NOT_READY;
        return IDEM_OK;
    }
    rule->n_asked = 0;
    rule->n_answered++;
    if (n_generated == 4) return IDEM_OK;
    mask->kind = n_generated == 2 ? IDEM_MASK_TOKEN : IDEM_MASK_BITS;
    mask->token = 123;
    memset(mask->bits, 0, mask->n_words * sizeof *mask->bits);
    for (size_t id = n_generated % 7; id < N_VOCAB; id += 7) mask->bits[id / 32] |= 1U << id % 32;
    return IDEM_OK;
}

static void a_mask_decides_the_draw_and_no_logprob(void **state) {
    const struct fixture *fixture = *state;
    for (int top_k = 0; top_k < 300; top_k = 5 * top_k + 1) {
        struct rule rule = {0};
        idem_job *job = submit(
            state,
            (idem_request){.temperature = 1, .top_k = top_k, .on_mask = follow_rule, .mask_user = &rule});
        const idem_result *result = finish(job);
        assert_int_equal(rule.n_answered, N_GENERATED);
        for (size_t i = 0; i < N_GENERATED; i++)
            if (i != 2 && i != 4) assert_int_equal(result->ids[N_PROMPT + i] % 7, i % 7);
        idem_job *scored;
        idem_request again = {.prompt = result->ids, .n_prompt = result->n_tokens, .prompt_logprobs = true};
        assert_int_equal(idem_job_open(fixture->engine, &again, &scored, NULL), IDEM_OK);
        assert_memory_equal(finish(scored)->logprobs + N_PROMPT, result->logprobs + N_PROMPT,
                            N_GENERATED * sizeof(float));
        idem_job_close(scored);
        idem_job_close(job);
    }
}

static void a_late_mask_changes_no_result(void **state) {
    struct rule rules[] = {{.n_delays = 0}, {.n_delays = 1}, {.n_delays = 3}};
    idem_job *jobs[COUNT_OF(rules)];
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        jobs[i] =
            submit(state, (idem_request){.temperature = 1, .on_mask = follow_rule, .mask_user = &rules[i]});
    const idem_result *prompt_one = finish(jobs[0]);
    for (size_t i = 1; i < COUNT_OF(rules); i++) {
        const idem_result *late = finish(jobs[i]);
        assert_memory_equal(late->ids, prompt_one->ids, (N_PROMPT + N_GENERATED) * sizeof(int32_t));
        assert_memory_equal(late->logprobs, prompt_one->logprobs, (N_PROMPT + N_GENERATED) * sizeof(float));
    }
    for (size_t i = 0; i < COUNT_OF(rules); i++) idem_job_close(jobs[i]);
}

static void count_due(void *user, const int32_t *generated, size_t n_generated) {
    (void)generated;
    struct rule *rule = user;
    assert_int_equal(n_generated, rule->n_answered);
    rule->n_announced++;
}

static void a_mask_that_is_not_ready_holds_nobody_up(void **state) {
    struct rule rule = {.n_delays = 1000};
    idem_job *late =
        submit(state, (idem_request){.on_mask = follow_rule, .on_mask_due = count_due, .mask_user = &rule});
    idem_job *beside = submit(state, (idem_request){0});
    assert_int_equal(finish(beside)->n_tokens, N_PROMPT + N_GENERATED);
    assert_int_equal(idem_job_result(late)->n_tokens, N_PROMPT);
    assert_in_range(rule.n_asked, N_GENERATED, N_GENERATED + 2);
    assert_int_equal(rule.n_announced, rule.n_asked);
    idem_job_close(beside);
    rule.n_delays = 0;
    assert_int_equal(finish(late)->n_tokens, N_PROMPT + N_GENERATED);
    idem_job_close(late);
}

/* `user` points to the kind to answer with at the fourth token; with NONE the hook itself fails. */
static idem_status go_wrong(void *user, const int32_t *generated, size_t n_generated, idem_mask *mask,
                            idem_error *err) {
    (void)generated;
    if (n_generated < 3) return IDEM_OK;
    mask->kind = *(idem_mask_kind *)user;
    mask->token = N_VOCAB;
    memset(mask->bits, 0, mask->n_words * sizeof *mask->bits);
    mask->bits[N_VOCAB / 32] = ~0U << N_VOCAB % 32;
    if (mask->kind != IDEM_MASK_NONE) return IDEM_OK;
    snprintf(err->message, sizeof err->message, "the grammar broke");
    return IDEM_ERR_FORMAT;
}

static void a_bad_mask_fails_only_its_own_job(void **state) {
    idem_mask_kind kinds[] = {IDEM_MASK_NONE, IDEM_MASK_BITS, IDEM_MASK_TOKEN};
    const char *const messages[] = {"the grammar broke", "allows no token at position 8", "id 1000"};
    idem_job *alone = submit(state, (idem_request){0});
    finish(alone);
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        idem_job *bad = submit(state, (idem_request){.on_mask = go_wrong, .mask_user = &kinds[i]});
        idem_job *beside = submit(state, (idem_request){0});
        idem_error err;
        assert_int_equal(idem_job_wait(bad, &err), i == 0 ? IDEM_ERR_FORMAT : IDEM_ERR_ARGUMENT);
        assert_non_null(strstr(err.message, messages[i]));
        assert_int_equal(idem_job_result(bad)->n_tokens, N_PROMPT + 3);
        assert_memory_equal(finish(beside)->ids, idem_job_result(alone)->ids,
                            (N_PROMPT + N_GENERATED) * sizeof(int32_t));
        idem_job_close(bad);
        idem_job_close(beside);
    }
    idem_job_close(alone);
}

static void stop_tokens_wait_for_min_tokens_unless_they_are_forced(void **state) {
    const int32_t stops[] = {900, 123};
    const idem_bias raised = {123, 100};
    for (int min_tokens = 0; min_tokens < 6; min_tokens += 5) {
        idem_job *job = submit(state, (idem_request){.min_tokens = min_tokens,
                                                     .stop_token_ids = stops,
                                                     .n_stop_token_ids = 2,
                                                     .logit_bias = &raised,
                                                     .n_logit_bias = 1});
        assert_int_equal(finish(job)->finish, IDEM_FINISH_STOP);
        assert_int_equal(idem_job_result(job)->n_tokens, N_PROMPT + min_tokens + 1);
        idem_job_close(job);
    }
    struct rule rule = {0};
    idem_job *forced = submit(state, (idem_request){.min_tokens = 9,
                                                    .stop_token_ids = stops,
                                                    .n_stop_token_ids = 2,
                                                    .on_mask = follow_rule,
                                                    .mask_user = &rule});
    assert_int_equal(finish(forced)->finish, IDEM_FINISH_STOP);
    assert_int_equal(idem_job_result(forced)->n_tokens, N_PROMPT + 3);
    idem_job_close(forced);
}

/* Decodes greedily as transformers' RepetitionPenaltyLogitsProcessor would have it. */
struct repeater {
    float penalty;
    bool is_seen[N_VOCAB];
    int32_t ids[N_PROMPT + N_GENERATED];
};

static void repeat(void *user, size_t position, const float *logits) {
    struct repeater *repeater = user;
    float best = -INFINITY;
    for (int id = 0; id < N_VOCAB; id++) {
        float logit = logits[id];
        if (repeater->is_seen[id]) logit = logit < 0 ? logit * repeater->penalty : logit / repeater->penalty;
        if (logit > best) repeater->ids[position] = id;
        best = MAX(best, logit);
    }
    repeater->is_seen[repeater->ids[position]] = true;
}

static void the_repetition_penalty_counts_the_prompt_and_the_reply(void **state) {
    const float penalties[] = {0.05f, 0.7f, 5};
    for (size_t i = 0; i < COUNT_OF(penalties); i++) {
        struct repeater repeater = {.penalty = penalties[i]};
        for (int k = 0; k < N_PROMPT; k++) repeater.is_seen[PROMPT[k]] = true;
        idem_job *job = submit(
            state,
            (idem_request){.repetition_penalty = penalties[i], .on_logits = repeat, .user = &repeater});
        assert_memory_equal(finish(job)->ids + N_PROMPT, repeater.ids + N_PROMPT,
                            N_GENERATED * sizeof(int32_t));
        idem_job_close(job);
    }
}

static void a_min_p_of_one_leaves_the_best_token(void **state) {
    idem_job *greedy = submit(state, (idem_request){0});
    idem_job *cut = submit(state, (idem_request){.temperature = 2, .min_p = 1});
    assert_memory_equal(finish(cut)->ids, finish(greedy)->ids, (N_PROMPT + N_GENERATED) * sizeof(int32_t));
    idem_job_close(greedy);
    idem_job_close(cut);
}

static int open_engine(void **state) {
    static struct fixture fixture;
    *state = &fixture;
    const idem_engine_options options = {.device = "cpu", .context = 512, .max_sequences = 4, .n_threads = 1};
    if (idem_model_open_random("tiny", NULL, &fixture.model, NULL) != IDEM_OK) return 1;
    return idem_engine_open(fixture.model, &options, &fixture.engine, NULL) != IDEM_OK;
}

static int close_engine(void **state) {
    struct fixture *fixture = *state;
    idem_engine_close(fixture->engine);
    idem_model_close(fixture->model);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_mask_decides_the_draw_and_no_logprob),
        cmocka_unit_test(a_late_mask_changes_no_result),
        cmocka_unit_test(a_mask_that_is_not_ready_holds_nobody_up),
        cmocka_unit_test(a_bad_mask_fails_only_its_own_job),
        cmocka_unit_test(stop_tokens_wait_for_min_tokens_unless_they_are_forced),
        cmocka_unit_test(the_repetition_penalty_counts_the_prompt_and_the_reply),
        cmocka_unit_test(a_min_p_of_one_leaves_the_best_token),
    };
    return cmocka_run_group_tests(tests, open_engine, close_engine);
}
