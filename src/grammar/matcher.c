/* Keeps one reply within its grammar. The reasoning is followed here, on the engine's thread. The masks of
 * what comes after it are computed by a worker, which starts as soon as a token is known. */
#include <stdlib.h>

#include "base/clock.h"
#include "grammar/grammar.h"
#include "grammar/worker.h"

/* A step of the engine waits this long for a mask. A usual one takes under 0.1 ms, and the first in a state
 * 50 ms. */
#define PATIENCE_SECONDS 0.002

/* The worker's state. It may outlive everything else. */
struct follower {
    struct xgrammar_grammar *compiled;
    struct xgrammar_matcher *matcher;
    struct buffer text; /* since the reasoning */
    size_t n_accepted, n_checked;

    uint32_t *bits;
    size_t n_words;
    bool may_end;
    idem_error error;

    pthread_mutex_t lock;        /* held while `grammar` is in use */
    const idem_grammar *grammar; /* NULL once the matcher is closed */
};

enum phase { AT_START, IN_REASONING, BEING_FORCED, IN_ANSWER };

struct idem_matcher {
    const idem_grammar *grammar;
    const struct lexicon *lexicon;
    bool may_open_reasoning, ignores_eos;
    struct buffer stop_ids; /* of int32_t: the request's own */

    enum phase phase;
    bool has_reasoned;
    size_t n_taken;            /* of the generated tokens */
    size_t n_reasoning_tokens; /* so far */
    size_t n_matched;          /* bytes of the tag that ends the reasoning */
    struct token_list forced;  /* what is left of it */

    struct worker *worker; /* NULL if the answer is free */
    struct follower *follower;
    bool has_started; /* the worker, on the mask after n_taken tokens */
    double start_seconds;
    idem_error error;
};

/* ---- On the worker's thread ---- */

static bool has_something_to_check(const struct follower *follower, const idem_grammar *grammar) {
    size_t start = follower->n_checked - MIN(follower->n_checked, strlen(CALL_END) - 1);
    struct view fresh = {follower->text.data + start, follower->text.size - start};
    bool may_start_with_tag = follower->text.data[strspn(follower->text.data, " \t\r\n")] == '<';
    return grammar->options.format == IDEM_FORMAT_JSON ||
           (may_start_with_tag && grammar_rules_bytes(grammar)) ||
           (grammar->tools && view_find(fresh, CALL_END) < fresh.size);
}

static idem_status follow(struct follower *follower, idem_error *err) {
    const struct buffer *text = &follower->text;
    if (text->failed) return FAIL_NO_MEMORY(err, "the reply");
    if (!follower->matcher) TRY(xgrammar_matcher_open(follower->compiled, &follower->matcher, err));
    TRY(xgrammar_accept(follower->matcher, text->data + follower->n_accepted,
                        text->size - follower->n_accepted, err));
    follower->n_accepted = text->size;
    TRY(xgrammar_fill(follower->matcher, follower->bits, follower->n_words, &follower->may_end, err));
    if (!follower->may_end) return IDEM_OK;
    idem_status status = IDEM_OK;
    pthread_mutex_lock(&follower->lock);
    if (follower->grammar && has_something_to_check(follower, follower->grammar))
        status = grammar_check_reply(follower->grammar, (struct view){text->data, text->size}, err);
    pthread_mutex_unlock(&follower->lock);
    follower->n_checked = text->size;
    return status;
}

static void work(void *state) {
    struct follower *follower = state;
    follow(follower, &follower->error);
}

static void release_follower(void *state) {
    struct follower *follower = state;
    xgrammar_matcher_close(follower->matcher);
    xgrammar_grammar_close(follower->compiled);
    buffer_free(&follower->text);
    free(follower->bits);
    free(follower);
}

/* ---- Following the tokens ---- */

static void force(idem_matcher *matcher, struct token_list tokens) {
    matcher->forced = tokens;
    matcher->phase = tokens.n_ids ? BEING_FORCED : IN_ANSWER;
}

static void enter_reasoning(idem_matcher *matcher) {
    const idem_grammar_options *options = &matcher->grammar->options;
    matcher->phase = IN_REASONING;
    matcher->has_reasoned = true;
    if (options->limits_reasoning && matcher->n_reasoning_tokens >= (size_t)options->max_reasoning_tokens)
        force(matcher, matcher->lexicon->ending);
}

static void take_token(idem_matcher *matcher, int32_t id) {
    size_t n_bytes;
    const char *text = idem_token_bytes(matcher->grammar->compiler->model, id, &n_bytes);
    if (matcher->phase == BEING_FORCED) {
        force(matcher, (struct token_list){matcher->forced.ids + 1, matcher->forced.n_ids - 1});
    } else if (matcher->phase == IN_REASONING) {
        matcher->n_reasoning_tokens++;
        match_reasoning_end(text, n_bytes, &matcher->n_matched);
        if (matcher->n_matched < strlen(IDEM_REASONING_END))
            enter_reasoning(matcher);
        else
            force(matcher, matcher->worker ? matcher->lexicon->gap : (struct token_list){0});
    } else if (matcher->phase == AT_START && id == matcher->lexicon->reasoning_start) {
        enter_reasoning(matcher);
    } else {
        matcher->phase = IN_ANSWER;
        if (matcher->worker) buffer_append(&matcher->follower->text, text, n_bytes);
    }
}

/* The worker is idle whenever there is a new token, since the engine has been given its mask. */
static void on_mask_due(void *user, const int32_t *generated, size_t n_generated) {
    idem_matcher *matcher = user;
    matcher->has_started &= matcher->n_taken == n_generated;
    for (; matcher->n_taken < n_generated; matcher->n_taken++)
        take_token(matcher, generated[matcher->n_taken]);
    if (matcher->has_started || !matcher->worker || matcher->phase == IN_REASONING ||
        matcher->phase == BEING_FORCED)
        return;
    matcher->has_started = true;
    matcher->start_seconds = clock_seconds();
    worker_start(matcher->worker, &matcher->error);
}

/* ---- Masks ---- */

static void set_bit(idem_mask *mask, int32_t id, bool is_allowed) {
    if ((size_t)id / 32 >= mask->n_words) return;
    uint32_t bit = 1U << id % 32;
    mask->bits[id / 32] = is_allowed ? mask->bits[id / 32] | bit : mask->bits[id / 32] & ~bit;
}

static void set_bits(idem_mask *mask, const struct buffer *ids, bool are_allowed) {
    for (size_t i = 0; i < ids->size / sizeof(int32_t); i++)
        set_bit(mask, ((const int32_t *)ids->data)[i], are_allowed);
}

static bool allows_nothing(const idem_mask *mask) {
    for (size_t i = 0; i < mask->n_words; i++)
        if (mask->bits[i]) return false;
    return true;
}

/* The reply must not end here, and the answer must not start inside a token. */
static void mask_reasoning(const idem_matcher *matcher, idem_mask *mask) {
    const struct overrun *overruns = (const struct overrun *)matcher->lexicon->overruns.data;
    mask->kind = IDEM_MASK_BITS;
    memset(mask->bits, 0xFF, mask->n_words * sizeof *mask->bits);
    set_bits(mask, &matcher->lexicon->stop_ids, false);
    set_bits(mask, &matcher->stop_ids, false);
    for (size_t i = 0; i < matcher->lexicon->overruns.size / sizeof *overruns; i++)
        if (overruns[i].n_matched == matcher->n_matched) set_bit(mask, overruns[i].id, false);
}

/* The reply's reader drops line breaks after the reasoning, and a repeat of its closing tag. What is left
 * might not match. */
static idem_status mask_answer_start(const idem_matcher *matcher, idem_mask *mask, idem_error *err) {
    if (matcher->grammar->options.reply.plain) return IDEM_OK;
    set_bit(mask, matcher->lexicon->reasoning_end, false);
    if (!matcher->has_reasoned) return IDEM_OK;
    set_bits(mask, &matcher->lexicon->line_breaks, false);
    if (matcher->follower->may_end || !allows_nothing(mask)) return IDEM_OK;
    return FAIL(err, IDEM_ERR_ARGUMENT,
                "the format starts with a line break, which cannot follow reasoning; turn thinking off");
}

static idem_status mask_answer(idem_matcher *matcher, idem_mask *mask, idem_error *err) {
    const struct follower *follower = matcher->follower;
    bool is_done;
    TRY(error_pass_on(&matcher->error, err));
    TRY(worker_wait(matcher->worker, matcher->start_seconds + PATIENCE_SECONDS, &is_done, err));
    mask->kind = is_done ? IDEM_MASK_BITS : IDEM_MASK_NOT_READY;
    if (!is_done) return IDEM_OK;
    TRY(error_pass_on(&follower->error, err));
    if (mask->n_words != follower->n_words)
        return FAIL(err, IDEM_ERR_ARGUMENT, "the grammar is for another model");
    memcpy(mask->bits, follower->bits, mask->n_words * sizeof *mask->bits);
    if (follower->text.size == 0) TRY(mask_answer_start(matcher, mask, err));
    set_bits(mask, &matcher->stop_ids, follower->may_end);
    if (follower->may_end && (!matcher->ignores_eos || allows_nothing(mask)))
        set_bits(mask, &matcher->lexicon->stop_ids, true);
    if (matcher->phase == AT_START && matcher->may_open_reasoning)
        set_bit(mask, matcher->lexicon->reasoning_start, true);
    return IDEM_OK;
}

static idem_status on_mask(void *user, const int32_t *generated, size_t n_generated, idem_mask *mask,
                           idem_error *err) {
    idem_matcher *matcher = user;
    if (n_generated < matcher->n_taken) return FAIL(err, IDEM_ERR_ARGUMENT, "a matcher serves one job only");
    on_mask_due(matcher, generated, n_generated);
    if (matcher->phase == BEING_FORCED) {
        mask->kind = IDEM_MASK_TOKEN;
        mask->token = matcher->forced.ids[0];
    } else if (matcher->worker && matcher->phase == IN_REASONING) {
        mask_reasoning(matcher, mask);
    } else if (matcher->worker) {
        return mask_answer(matcher, mask, err);
    }
    return IDEM_OK;
}

/* ---- Opening ---- */

/* A template turns thinking off by ending the prompt with empty reasoning. */
static bool ends_in_closed_reasoning(const idem_model *model, const idem_request *request) {
    size_t n_matched = 0;
    for (size_t i = request->n_prompt - MIN(request->n_prompt, 4); i < request->n_prompt; i++) {
        size_t n_bytes;
        const char *text = idem_token_bytes(model, request->prompt[i], &n_bytes);
        match_reasoning_end(text, n_bytes, &n_matched);
    }
    return n_matched == strlen(IDEM_REASONING_END);
}

static idem_status open_worker(idem_matcher *matcher, idem_error *err) {
    struct follower *follower = malloc(sizeof *follower);
    if (!follower) return FAIL_NO_MEMORY(err, "the grammar");
    size_t n_words = CEIL_DIV((size_t)idem_model_describe(matcher->grammar->compiler->model)->n_vocab, 32);
    *follower = (struct follower){.bits = malloc(n_words * sizeof *follower->bits),
                                  .n_words = n_words,
                                  .lock = PTHREAD_MUTEX_INITIALIZER,
                                  .grammar = matcher->grammar};
    buffer_append_text(&follower->text, "");
    TRY(worker_open(work, release_follower, follower, &matcher->worker, err));
    matcher->follower = follower;
    if (!follower->bits || matcher->stop_ids.failed) return FAIL_NO_MEMORY(err, "the grammar");
    return xgrammar_grammar_share(matcher->grammar->compiled, &follower->compiled, err);
}

static idem_status attach(idem_matcher *matcher, idem_request *request, idem_error *err) {
    const idem_grammar *grammar = matcher->grammar;
    const idem_reply_options *reply = &grammar->options.reply;
    if (!grammar->compiled && !grammar->options.limits_reasoning) return IDEM_OK;
    if (request->on_mask) return FAIL(err, IDEM_ERR_ARGUMENT, "the request has a mask hook already");
    matcher->phase = reply->plain || (reply->tools && reply->tools->must_call) ? IN_ANSWER : AT_START;
    if (matcher->phase == AT_START && reply->in_reasoning) enter_reasoning(matcher);
    matcher->may_open_reasoning = !ends_in_closed_reasoning(grammar->compiler->model, request);
    buffer_append(&matcher->stop_ids, request->stop_token_ids, request->n_stop_token_ids * sizeof(int32_t));
    if (grammar->compiled) {
        TRY(open_worker(matcher, err));
        matcher->ignores_eos = request->ignore_eos;
        request->ignore_eos = false;
    }
    request->on_mask = on_mask;
    request->on_mask_due = on_mask_due;
    request->mask_user = matcher;
    return IDEM_OK;
}

idem_status idem_matcher_open(const idem_grammar *grammar, idem_request *request, idem_matcher **out,
                              idem_error *err) {
    *out = malloc(sizeof **out);
    if (!*out) return FAIL_NO_MEMORY(err, "the grammar");
    **out = (idem_matcher){.grammar = grammar, .lexicon = &grammar->compiler->lexicon};
    idem_status status = attach(*out, request, err);
    if (status != IDEM_OK) {
        idem_matcher_close(*out);
        *out = NULL;
    }
    return status;
}

void idem_matcher_close(idem_matcher *matcher) {
    if (!matcher) return;
    if (matcher->follower) {
        pthread_mutex_lock(&matcher->follower->lock);
        matcher->follower->grammar = NULL;
        pthread_mutex_unlock(&matcher->follower->lock);
    }
    worker_close(matcher->worker);
    buffer_free(&matcher->stop_ids);
    free(matcher);
}
