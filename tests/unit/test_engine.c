/* Jobs through the public API, on the CPU, without the cache. */
#include "unit.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/job.h"
#include "text/tokenizer/tokenizer.h"

enum { N_VOCAB = 1000, MAX_PROMPT = 400 };

static idem_engine *open_engine(const idem_model *model, int context, int chunk, int max_sequences) {
    const idem_engine_options options = {.device = "cpu",
                                         .context = context,
                                         .chunk = chunk,
                                         .max_sequences = max_sequences,
                                         .n_threads = 1,
                                         .no_cache = true};
    idem_engine *engine;
    assert_int_equal(idem_engine_open(model, &options, &engine, NULL), IDEM_OK);
    return engine;
}

/* Without a prompt in the request, it gets a random one that lacks token 0. */
static idem_job *submit(idem_engine *engine, idem_request request) {
    int32_t prompt[MAX_PROMPT];
    for (size_t i = 0; i < request.n_prompt; i++)
        prompt[i] = 1 + (int32_t)(random_bits(request.seed, i) % 999);
    if (!request.prompt) request.prompt = prompt;
    idem_job *job;
    assert_int_equal(idem_job_open(engine, &request, &job, NULL), IDEM_OK);
    return job;
}

static void assert_same_as_alone(const idem_job *job, idem_engine *idle, idem_request request) {
    idem_job *alone = submit(idle, request);
    assert_int_equal(idem_job_wait(alone, NULL), IDEM_OK);
    const idem_result *a = idem_job_result(job), *b = idem_job_result(alone);
    assert_int_equal(a->finish, b->finish);
    assert_int_equal(a->n_tokens, b->n_tokens);
    assert_memory_equal(a->ids, b->ids, a->n_tokens * sizeof *a->ids);
    assert_memory_equal(a->logprobs, b->logprobs, a->n_tokens * sizeof *a->logprobs);
    assert_memory_equal(a->top, b->top, a->n_tokens * (size_t)request.n_top * sizeof *a->top);
    idem_job_close(alone);
}

static idem_request random_request(uint64_t seed) {
    return (idem_request){.n_prompt = 1 + random_bits(seed, 1001) % 90,
                          .max_tokens = (int32_t)(random_bits(seed, 1002) % 8),
                          .prompt_logprobs = seed % 2,
                          .n_top = (int32_t)(seed % 3),
                          .temperature = seed % 5 ? 1 : 0,
                          .top_k = seed % 4 ? 20 : 0,
                          .seed = seed};
}

static void crowded_jobs_with_cancels_equal_solitary_ones(void **state) {
    enum { N_JOBS = 24 };
    const int sizes[][3] = {{256, 50, 3}, {128, 200, 2}, {512, 2, 8}}; /* context, chunk, sequences */
    idem_engine *idle = open_engine(*state, 0, 0, 1);
    for (size_t size = 0; size < COUNT_OF(sizes); size++) {
        idem_engine *engine = open_engine(*state, sizes[size][0], sizes[size][1], sizes[size][2]);
        idem_job *jobs[N_JOBS] = {0};
        for (uint64_t step = 0; step < N_JOBS || idem_engine_busy(engine); step++) {
            assert_in_range(step, 0, 2000);
            if (step < N_JOBS) jobs[step] = submit(engine, random_request(100 * size + step));
            assert_int_equal(idem_engine_step(engine, NULL), IDEM_OK);
            if (step % 3 || step >= N_JOBS) continue;
            size_t victim = random_bits(size, step) % (step + 1);
            idem_job_close(jobs[victim]);
            jobs[victim] = NULL;
        }
        for (size_t i = 0; i < N_JOBS; i++) {
            if (jobs[i]) assert_same_as_alone(jobs[i], idle, random_request(100 * size + i));
            idem_job_close(jobs[i]);
        }
        /* Every page came back, or this would wait for ever. */
        idem_job *whole = submit(engine, (idem_request){.n_prompt = 1, .max_tokens = INT32_MAX});
        assert_int_equal(idem_engine_step(engine, NULL), IDEM_OK);
        assert_int_equal(idem_job_result(whole)->n_read, 1);
        idem_job_close(whole);
        assert_false(idem_engine_busy(engine));
        idem_engine_close(engine);
    }
    idem_engine_close(idle);
}

static idem_request pausable_request(uint64_t seed) {
    idem_request request = random_request(seed);
    request.max_tokens += 6;
    request.frequency_penalty = 1;
    return request;
}

static void paused_jobs_stand_still_and_then_equal_solitary_ones(void **state) {
    enum { N_JOBS = 6, N_STEPS = 40 };
    idem_engine *idle = open_engine(*state, 0, 0, 1);
    for (int caches = 0; caches < 2; caches++) {
        const idem_engine_options options = {.device = "cpu",
                                             .context = 512,
                                             .chunk = 48,
                                             .max_sequences = 3,
                                             .n_threads = 1,
                                             .no_cache = !caches};
        idem_engine *engine;
        assert_int_equal(idem_engine_open(*state, &options, &engine, NULL), IDEM_OK);
        idem_job *jobs[N_JOBS];
        for (size_t i = 0; i < N_JOBS; i++) jobs[i] = submit(engine, pausable_request(i));
        for (uint64_t step = 0; step < N_STEPS; step++) {
            idem_job *paused = jobs[random_bits(1, step) % N_JOBS];
            idem_job_resume(jobs[random_bits(2, step) % N_JOBS]);
            idem_job_resume(jobs[random_bits(3, step) % N_JOBS]);
            idem_job_pause(paused);
            assert_false(idem_job_is_queued(paused));
            size_t n_read = idem_job_result(paused)->n_read;
            assert_int_equal(idem_engine_step(engine, NULL), IDEM_OK);
            assert_int_equal(idem_job_result(paused)->n_read, n_read);
        }
        assert_true(idem_engine_statistics(engine).n_preemptions > 0);
        idem_job *unfinished = submit(engine, pausable_request(N_JOBS));
        assert_true(idem_job_is_queued(unfinished));
        idem_job_pause(unfinished);
        for (size_t i = 0; i < N_JOBS; i++) {
            assert_int_equal(idem_job_wait(jobs[i], NULL), IDEM_OK);
            assert_same_as_alone(jobs[i], idle, pausable_request(i));
            idem_job_close(jobs[i]);
        }
        assert_false(idem_engine_busy(engine));
        idem_job_close(unfinished);
        assert_int_equal(idem_engine_statistics(engine).n_waiting, 0);
        idem_engine_close(engine);
    }
    idem_engine_close(idle);
}

static void a_long_prompt_holds_nobody_up(void **state) {
    idem_engine *engine = open_engine(*state, 1024, 16, 3);
    idem_job *talker = submit(engine, (idem_request){.n_prompt = 1, .max_tokens = 50, .ignore_eos = true});
    idem_job *reader = submit(engine, (idem_request){.n_prompt = 400});
    idem_job *brief = submit(engine, (idem_request){.n_prompt = 10});
    for (size_t step = 1; step <= 4; step++) {
        assert_int_equal(idem_engine_step(engine, NULL), IDEM_OK);
        assert_int_equal(idem_job_result(talker)->n_tokens, 1 + step);
    }
    assert_int_equal(idem_job_result(brief)->finish, IDEM_FINISH_LENGTH);
    assert_int_equal(idem_job_result(reader)->n_read, 4 * 16 - 4 - 10); /* every pass was full */
    idem_job_close(talker);
    idem_job_close(reader);
    idem_job_close(brief);
    idem_engine_close(engine);
}

static void a_nan_fails_only_its_own_job(void **state) {
    idem_model poisoned = *(idem_model *)*state;
    struct tensor *table = &poisoned.embedding.parts[0];
    size_t row_bytes = tensor_row_bytes(table);
    uint8_t *rows = malloc(tensor_bytes(table));
    assert_non_null(rows);
    for (int id = 0; id < N_VOCAB; id++) memcpy(rows + id * row_bytes, tensor_row(table, id), row_bytes);
    memset(rows, 0xFF, row_bytes);
    table->data = rows;
    table->n_windows = 0;

    idem_engine *engine = open_engine(&poisoned, 128, 64, 2), *idle = open_engine(*state, 0, 0, 1);
    const int32_t prompt[] = {5, 6, 7, 0, 8, 9, 10, 11};
    const idem_request sound = {.n_prompt = 4, .max_tokens = 3, .prompt_logprobs = true};
    idem_job *bad = submit(engine, (idem_request){.prompt = prompt, .n_prompt = 8, .prompt_logprobs = true});
    idem_job *beside = submit(engine, sound), *after = submit(engine, sound); /* in the failed job's memory */
    idem_error err;
    assert_int_equal(idem_job_wait(bad, &err), IDEM_ERR_NOT_FINITE);
    assert_non_null(strstr(err.message, "position 4 "));
    assert_int_equal(idem_job_wait(after, NULL), IDEM_OK);
    assert_same_as_alone(beside, idle, sound);
    assert_same_as_alone(after, idle, sound);
    idem_job_close(bad);
    idem_job_close(beside);
    idem_job_close(after);
    idem_engine_close(engine);
    idem_engine_close(idle);
    free(rows);
}

/* Works out from the logits what the engine should report. */
struct witness {
    int n_ids;
    const idem_request *request;
    size_t next_position;
    int counts[N_VOCAB];
    int32_t ids[32];
    double logprobs[32];
};

/* Keeps the best top_k, and of those the fewest that hold top_p, and takes the largest score among them. */
static int32_t draw_plainly(const idem_request *request, size_t position, float *logits, int n_ids) {
    int ranked[N_VOCAB], n_ranked = request->top_k ? request->top_k : n_ids;
    double values[N_VOCAB], total = 0, before = 0, best_score = -INFINITY;
    for (int place = 0; place < n_ranked; place++) {
        int best = 0;
        for (int id = 1; id < n_ids; id++)
            if (logits[id] > logits[best]) best = id;
        ranked[place] = best;
        values[place] = (double)logits[best] / request->temperature;
        logits[best] = -INFINITY;
        total += exp(values[place]);
    }
    uint64_t key = random_bits(random_bits(request->seed, request->choice), position);
    int32_t winner = -1;
    for (int place = 0; place < n_ranked && before < total * request->top_p; place++) {
        double unit = noise_unit(noise_bits((uint32_t)key, (uint32_t)(key >> 32), ranked[place]));
        double score = values[place] - log(-log1p(-unit));
        if (score > best_score) winner = ranked[place];
        best_score = MAX(score, best_score);
        before += exp(values[place]);
    }
    return winner;
}

static void watch(void *user, size_t position, const float *logits) {
    struct witness *witness = user;
    assert_int_equal(position, witness->next_position++);
    float biased[N_VOCAB];
    const idem_request *request = witness->request;
    double sum = 0;
    for (int id = 0; id < N_VOCAB; id++) {
        float bias = 0;
        int n_drawn = witness->counts[id];
        for (size_t i = 0; i < request->n_logit_bias; i++)
            if (request->logit_bias[i].id == id) bias = request->logit_bias[i].bias;
        if (n_drawn) bias -= request->presence_penalty + request->frequency_penalty * (float)n_drawn;
        biased[id] = logits[id] + bias;
        sum += exp((double)logits[id]);
    }
    int32_t id = draw_plainly(request, position, biased, witness->n_ids);
    witness->ids[position] = id;
    witness->counts[id]++;
    witness->logprobs[position] = logits[id] - log(sum);
}

static void assert_witnessed(idem_engine *engine, idem_request request, int n_ids) {
    struct witness witness = {n_ids, &request, .next_position = 2};
    request.n_prompt = request.choice = 2;
    request.max_tokens = 30;
    request.temperature = 1.5f;
    request.top_p = 0.9f;
    request.seed = 7;
    request.ignore_eos = true;
    request.on_logits = watch;
    request.user = &witness;
    idem_job *job = submit(engine, request);
    assert_int_equal(idem_job_wait(job, NULL), IDEM_OK);
    assert_int_equal(witness.next_position, 32);
    const idem_result *result = idem_job_result(job);
    for (size_t position = 2; position < 32; position++) {
        assert_int_equal(result->ids[position], witness.ids[position]);
        assert_true(fabs(result->logprobs[position] - witness.logprobs[position]) <= 1e-5);
    }
    idem_job_close(job);
}

static void sampling_skips_padding(void **state) {
    const int n_ids[] = {950, 300}, top_ks[] = {1, 5, 64, 65, 0};
    for (size_t i = 0; i < COUNT_OF(n_ids); i++) {
        idem_model padded = *(idem_model *)*state;
        assert_int_equal(tokenizer_open_bytes(n_ids[i], &padded.tokenizer, NULL), IDEM_OK);
        idem_engine *engine = open_engine(&padded, 64, 0, 1);
        for (size_t k = 0; k < COUNT_OF(top_ks); k++)
            assert_witnessed(engine, (idem_request){.top_k = top_ks[k]}, n_ids[i]);
        idem_engine_close(engine);
        tokenizer_close(padded.tokenizer);
    }
}

static void biases_and_penalties_move_the_draw_and_no_logprob(void **state) {
    idem_bias raised[] = {{900, 9}, {3, 8}, {77, 7}}, lowered[N_VOCAB / 2];
    for (int i = 0; i < N_VOCAB / 2; i++) lowered[i] = (idem_bias){2 * i, i % 3 ? -0.5f : -100};
    idem_request requests[] = {
        {.logit_bias = raised, .n_logit_bias = 3},
        {.logit_bias = raised, .n_logit_bias = 3, .presence_penalty = 1.5f, .frequency_penalty = 0.5f},
        {.logit_bias = lowered, .n_logit_bias = N_VOCAB / 2, .presence_penalty = 2},
        {.frequency_penalty = -2},
    };
    const int top_ks[] = {1, 20, 40, 0};
    idem_engine *engine = open_engine(*state, 64, 0, 1);
    for (size_t i = 0; i < COUNT_OF(requests) * COUNT_OF(top_ks); i++) {
        requests[i % COUNT_OF(requests)].top_k = top_ks[i / COUNT_OF(requests)];
        assert_witnessed(engine, requests[i % COUNT_OF(requests)], N_VOCAB);
    }
    idem_engine_close(engine);
}

static void keep_logits(void *user, size_t position, const float *logits) {
    (void)position;
    memcpy(user, logits, N_VOCAB * sizeof *logits);
}

/* More jobs end in one pass than the head takes at once, and each asks for another number of logits. */
static void the_last_token_gives_its_logits_and_hidden_row(void **state) {
    enum { N_JOBS = 100, WIDTH = 256 };
    const idem_model *model = *state;
    const int32_t ids[IDEM_MAX_LAST_IDS] = {999, 0, 5, 5, 42, 700, 1, 2};
    idem_engine *engine = open_engine(model, N_JOBS * PAGE_TOKENS, 256, N_JOBS);
    idem_job *jobs[N_JOBS];
    for (size_t i = 0; i < N_JOBS; i++)
        jobs[i] = submit(engine, (idem_request){.n_prompt = 2,
                                                .seed = i,
                                                .last_hidden = true,
                                                .last_ids = ids,
                                                .n_last_ids = 1 + i % IDEM_MAX_LAST_IDS});
    assert_null(idem_job_result(jobs[0])->last_hidden);
    assert_null(idem_job_result(jobs[0])->last_logits);
    for (size_t i = 0; i < N_JOBS; i++) {
        float logits[N_VOCAB], weights[WIDTH];
        assert_int_equal(idem_job_wait(jobs[i], NULL), IDEM_OK);
        idem_job *whole = submit(
            engine, (idem_request){
                        .n_prompt = 2, .seed = i, .max_tokens = 1, .on_logits = keep_logits, .user = logits});
        assert_int_equal(idem_job_wait(whole, NULL), IDEM_OK);
        const idem_result *result = idem_job_result(jobs[i]);
        assert_int_equal(result->n_tokens, 2);
        for (size_t k = 0; k <= i % IDEM_MAX_LAST_IDS; k++)
            assert_memory_equal(&result->last_logits[k], &logits[ids[k]], sizeof(float));
        double product = 0;
        tensor_decode_row(&model->head.parts[0], (int)i, weights);
        for (int k = 0; k < WIDTH; k++) product += (double)weights[k] * result->last_hidden[k];
        assert_true(fabs(product - logits[i]) <= 1e-5);
        idem_job_close(whole);
        idem_job_close(jobs[i]);
    }
    idem_engine_close(engine);
}

static void a_job_ends_at_a_stop_token_or_the_context(void **state) {
    idem_model stopping = *(idem_model *)*state;
    idem_engine *engine = open_engine(&stopping, 10, 0, 1);
    idem_job *jobs[4] = {submit(engine, (idem_request){.n_prompt = 4, .max_tokens = 99, .ignore_eos = true})};
    assert_int_equal(idem_job_wait(jobs[0], NULL), IDEM_OK);
    stopping.stop_ids[0] = idem_job_result(jobs[0])->ids[4];
    stopping.n_stop_ids = 1;
    jobs[1] = submit(engine, (idem_request){.n_prompt = 4, .max_tokens = 99});
    jobs[2] = submit(engine, (idem_request){.n_prompt = 4, .max_tokens = 2, .ignore_eos = true});
    jobs[3] = submit(engine, (idem_request){.n_prompt = 10, .max_tokens = 99});
    const size_t lengths[] = {10, 5, 6, 10};
    for (int i = 0; i < 4; i++) {
        assert_int_equal(idem_job_wait(jobs[i], NULL), IDEM_OK);
        assert_int_equal(idem_job_result(jobs[i])->n_tokens, lengths[i]);
        assert_int_equal(idem_job_result(jobs[i])->finish, i == 1 ? IDEM_FINISH_STOP : IDEM_FINISH_LENGTH);
        assert_true(isnan(idem_job_result(jobs[i])->logprobs[3]));
        idem_job_close(jobs[i]);
    }
    idem_engine_close(engine);
}

/* Its arrays move three times, and what they held must come along. */
static void a_job_takes_memory_as_it_generates(void **state) {
    idem_engine *engine = open_engine(*state, 4096, 0, 2);
    idem_job *job =
        submit(engine,
               (idem_request){
                   .n_prompt = 3, .max_tokens = INT32_MAX, .n_top = 2, .temperature = 1, .ignore_eos = true});
    const idem_result *result = idem_job_result(job);
    while (result->n_tokens < 300) {
        assert_in_range(job->capacity, result->n_tokens + 1, 2 * result->n_tokens + PAGE_TOKENS);
        assert_int_equal(idem_engine_step(engine, NULL), IDEM_OK);
    }
    int32_t ids[300];
    memcpy(ids, result->ids, sizeof ids);
    idem_job *scored =
        submit(engine, (idem_request){.prompt = ids, .n_prompt = 300, .prompt_logprobs = true, .n_top = 2});
    assert_int_equal(idem_job_wait(scored, NULL), IDEM_OK);
    assert_memory_equal(idem_job_result(scored)->logprobs + 3, result->logprobs + 3, 297 * sizeof(float));
    assert_memory_equal(idem_job_result(scored)->top + 6, result->top + 6, 297 * 2 * sizeof(idem_choice));
    idem_job_close(scored);
    idem_job_close(job);
    idem_engine_close(engine);
}

/* Their adjustments do not fit the lists of one tile. */
static void jobs_that_bias_every_token_equal_solitary_ones(void **state) {
    idem_bias biases[N_VOCAB];
    for (int id = 0; id < N_VOCAB; id++) biases[id] = (idem_bias){id, random_normal(1, (uint64_t)id)};
    idem_engine *engine = open_engine(*state, 512, 16, 4), *idle = open_engine(*state, 0, 0, 1);
    idem_request request = {
        .n_prompt = 2, .max_tokens = 4, .temperature = 1, .logit_bias = biases, .n_logit_bias = N_VOCAB};
    idem_job *jobs[4];
    for (request.seed = 0; request.seed < COUNT_OF(jobs); request.seed++)
        jobs[request.seed] = submit(engine, request);
    for (request.seed = 0; request.seed < COUNT_OF(jobs); request.seed++) {
        assert_int_equal(idem_job_wait(jobs[request.seed], NULL), IDEM_OK);
        assert_same_as_alone(jobs[request.seed], idle, request);
        idem_job_close(jobs[request.seed]);
    }
    idem_engine_close(engine);
    idem_engine_close(idle);
}

static void bad_requests_are_refused_by_name(void **state) {
    idem_engine *engine = open_engine(*state, 3, 0, 1);
    const int32_t ids[] = {1, N_VOCAB, -1, 2};
    const struct {
        idem_request request;
        const char *message;
    } cases[] = {
        {{ids, .n_prompt = 0}, "empty"},
        {{ids, .n_prompt = 4}, "4 tokens > a context of 3"},
        {{ids, .n_prompt = 2}, "id 1000 at position 1"},
        {{ids + 2, .n_prompt = 1}, "id -1"},
        {{ids, 1, .max_tokens = -1}, "max_tokens"},
        {{ids, 1, .n_top = IDEM_MAX_TOP + 1}, "n_top"},
        {{ids, 1, .temperature = NAN}, "temperature"},
        {{ids, 1, .temperature = INFINITY}, "temperature"},
        {{ids, 1, .top_p = 1.5f}, "top_p"},
        {{ids, 1, .top_k = -1}, "top_k"},
        {{ids, 1, .min_p = 1.5f}, "min_p"},
        {{ids, 1, .min_tokens = -1}, "min_tokens"},
        {{ids, 1, .repetition_penalty = -1}, "repetition_penalty"},
        {{ids, 1, .n_stop_token_ids = 1}, "stop_token_ids is NULL"},
        {{ids, 1, .stop_token_ids = ids, .n_stop_token_ids = 2}, "stop_token_ids: token id 1000"},
        {{ids, 1, .presence_penalty = 2.5f}, "presence_penalty"},
        {{ids, 1, .frequency_penalty = NAN}, "frequency_penalty"},
        {{ids, 1, .n_logit_bias = 1}, "logit_bias is NULL"},
        {{ids, 1, .logit_bias = &(idem_bias){N_VOCAB, 1}, .n_logit_bias = 1}, "logit_bias: token id 1000"},
        {{ids, 1, .logit_bias = &(idem_bias){1, -INFINITY}, .n_logit_bias = 1}, "value of logit_bias"},
        {{ids, 1, .logit_bias = (idem_bias[]){{4, 1}, {2, 1}, {4, 1}}, .n_logit_bias = 3}, "id 4 twice"},
        {{ids, 1, .last_ids = ids, .n_last_ids = IDEM_MAX_LAST_IDS + 1}, "last_ids"},
        {{ids, 1, .last_ids = ids, .n_last_ids = 2}, "last_ids: token id 1000"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        idem_job *job;
        idem_error err;
        assert_int_equal(idem_job_open(engine, &cases[i].request, &job, &err),
                         i == 1 ? IDEM_ERR_CONTEXT : IDEM_ERR_ARGUMENT);
        assert_null(job);
        assert_non_null(strstr(err.message, cases[i].message));
    }
    assert_false(idem_engine_busy(engine));
    idem_engine_close(engine);
}

static int open_model(void **state) {
    idem_model *model;
    idem_status status = idem_model_open_random("tiny", NULL, &model, NULL);
    *state = model;
    return status != IDEM_OK || model->config.n_vocab != N_VOCAB || model->tied;
}

static int close_model(void **state) {
    idem_model_close(*state);
    return 0;
}

static void a_reload_gives_the_new_models_results_or_keeps_the_old(void **state) {
    idem_model *other, *huge;
    assert_int_equal(idem_model_open_random("tiny-moe:q8_0", NULL, &other, NULL), IDEM_OK);
    assert_int_equal(idem_model_open_random("tiny-plain", NULL, &huge, NULL), IDEM_OK);
    huge->head.parts[0].n_rows = huge->embedding.parts[0].n_rows = INT32_MAX; /* a terabyte */
    char device[] = "cpu";
    idem_engine *engine;
    const idem_engine_options options = {.device = device, .context = 256, .n_threads = 1};
    assert_int_equal(idem_engine_open(*state, &options, &engine, NULL), IDEM_OK);
    device[0] = '?';
    const idem_request request = {.n_prompt = 70, .max_tokens = 3};
    const idem_model *const served[] = {*state, other, other, *state};
    const idem_model *const offered[] = {other, huge, *state, other};
    for (size_t i = 0; i < COUNT_OF(served); i++) {
        idem_job *job = submit(engine, request);
        assert_int_equal(idem_engine_reload(engine, offered[i], NULL), IDEM_ERR_ARGUMENT);
        idem_job_pause(job);
        assert_int_equal(idem_engine_reload(engine, offered[i], NULL), IDEM_ERR_ARGUMENT);
        assert_int_equal(idem_job_wait(job, NULL), IDEM_OK);
        assert_int_equal(idem_engine_reload(engine, offered[i], NULL),
                         offered[i] == huge ? IDEM_ERR_MEMORY : IDEM_OK);
        assert_int_equal(idem_engine_statistics(engine).n_generated, 3 * (i + 1));
        idem_engine *cold = open_engine(served[i], 256, 64, 1);
        assert_same_as_alone(job, cold, request);
        idem_engine_close(cold);
        idem_job_close(job);
    }
    idem_engine_close(engine);
    idem_model_close(huge);
    idem_model_close(other);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(crowded_jobs_with_cancels_equal_solitary_ones),
        cmocka_unit_test(paused_jobs_stand_still_and_then_equal_solitary_ones),
        cmocka_unit_test(a_long_prompt_holds_nobody_up),
        cmocka_unit_test(a_nan_fails_only_its_own_job),
        cmocka_unit_test(sampling_skips_padding),
        cmocka_unit_test(biases_and_penalties_move_the_draw_and_no_logprob),
        cmocka_unit_test(the_last_token_gives_its_logits_and_hidden_row),
        cmocka_unit_test(a_job_ends_at_a_stop_token_or_the_context),
        cmocka_unit_test(a_job_takes_memory_as_it_generates),
        cmocka_unit_test(jobs_that_bias_every_token_equal_solitary_ones),
        cmocka_unit_test(bad_requests_are_refused_by_name),
        cmocka_unit_test(a_reload_gives_the_new_models_results_or_keeps_the_old),
    };
    return cmocka_run_group_tests(tests, open_model, close_model);
}
