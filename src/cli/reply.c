#include "cli/reply.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/json/writer.h"
#include "cli/outcome.h"

struct stream {
    const struct speaker *speaker;
    struct reply *reply;
    idem_decoder *decoder;
    idem_reply_options rules;
    idem_reply *parser;
    size_t n_parts_shown; /* wholly */
    double start_seconds, prefill_seconds;
};

/* Shows what is new in a part, and ends its last line if it is over. */
static void show_part(const struct stream *stream, const idem_part *part, bool is_over) {
    bool is_reasoning = part->kind == IDEM_PART_REASONING;
    struct buffer *shown = is_reasoning ? &stream->reply->reasoning : &stream->reply->answer;
    const char *text = part->text + shown->size;
    size_t n_bytes = part->n_bytes - shown->size;
    if (n_bytes) buffer_append(shown, text, n_bytes);
    if (stream->speaker->options->json) return;
    FILE *file = is_reasoning ? stderr : stdout;
    bool dim = is_reasoning && n_bytes && isatty(STDERR_FILENO);
    if (dim) fputs("\033[2m", stderr);
    fwrite(text, 1, n_bytes, file);
    if (dim) fputs("\033[0m", stderr);
    if (is_over && part->n_bytes && part->text[part->n_bytes - 1] != '\n') fputc('\n', file);
}

/* Without tools, a reply has at most one part of each kind. */
static void show(struct stream *stream, bool ended) {
    for (const idem_part *part; (part = idem_reply_part(stream->parser, stream->n_parts_shown));
         stream->n_parts_shown++) {
        show_part(stream, part, part->complete || ended);
        if (!part->complete) break;
    }
}

static idem_status show_token(struct stream *stream, int32_t id, idem_error *err) {
    size_t n_bytes;
    const char *text = idem_decoder_push(stream->decoder, id, &n_bytes);
    TRY(idem_reply_push(stream->parser, text, n_bytes, err));
    show(stream, false);
    return IDEM_OK;
}

static idem_status show_rest(struct stream *stream, idem_error *err) {
    size_t n_bytes;
    const char *text = idem_decoder_flush(stream->decoder, &n_bytes);
    TRY(idem_reply_push(stream->parser, text, n_bytes, err));
    TRY(idem_reply_end(stream->parser, err));
    show(stream, true);
    bool failed = stream->reply->answer.failed || stream->reply->reasoning.failed;
    return failed ? FAIL_NO_MEMORY(err, "the reply") : IDEM_OK;
}

static idem_status stream_job(struct stream *stream, idem_job *job, idem_error *err) {
    const struct speaker *speaker = stream->speaker;
    const idem_result *result = idem_job_result(job);
    size_t n_shown = result->n_prompt;
    while (!result->finish && !(speaker->stop && *speaker->stop)) {
        TRY(idem_engine_step(speaker->engine, err));
        if (n_shown == result->n_prompt) stream->prefill_seconds = clock_seconds() - stream->start_seconds;
        for (; n_shown < result->n_tokens - (result->finish == IDEM_FINISH_STOP); n_shown++)
            TRY(show_token(stream, result->ids[n_shown], err));
        TRY(flush_output(err));
    }
    return result->finish ? idem_job_wait(job, err) : IDEM_OK;
}

static idem_status print_json(const struct speaker *speaker, const struct settings *settings,
                              const idem_result *result, idem_error *err) {
    struct buffer out = {0};
    json_begin(&out, NULL, '{');
    settings_put(&out, settings, speaker->fingerprint);
    idem_status status = outcome_put(&out, speaker->model, result, settings->request.max_tokens, err);
    json_end(&out, '}');
    if (status == IDEM_OK) status = print_line(&out, err);
    buffer_free(&out);
    return status;
}

/* The first new token comes out of the prompt's last pass, so decoding is timed from there. */
static void report(const struct stream *stream, const idem_result *result) {
    size_t n_generated = result->n_tokens - result->n_prompt;
    size_t n_read = MIN(result->n_read, result->n_prompt) - result->n_cached;
    double decode_seconds = clock_seconds() - stream->start_seconds - stream->prefill_seconds;
    if (result->finish == IDEM_FINISH_LENGTH &&
        n_generated < (size_t)stream->speaker->settings.request.max_tokens)
        notice("the reply stops here: the context of %zu tokens is full", result->n_tokens);
    const idem_part *first = idem_reply_part(stream->parser, 0);
    if (first && !first->complete && result->finish)
        notice("the reply ended inside its reasoning; allow more tokens, or give --think off");
    notice_saturation(result->n_saturated);
    if (n_read == 0) return;
    char reused[48] = "", speed[48] = "", drafts[80] = "";
    if (result->n_cached) snprintf(reused, sizeof reused, "reused %zu tokens, ", result->n_cached);
    if (n_generated > 1)
        snprintf(speed, sizeof speed, " at %.1f tokens/s", (double)(n_generated - 1) / decode_seconds);
    if (result->n_drafted)
        snprintf(drafts, sizeof drafts, ", accepted %zu of %zu drafts", result->n_accepted,
                 result->n_drafted);
    notice("%sread %zu tokens at %.1f tokens/s, generated %zu%s%s", reused, n_read,
           (double)n_read / stream->prefill_seconds, n_generated, speed, drafts);
}

/* Frees the ids. */
static idem_status generate(struct stream *stream, int32_t *ids, size_t n_ids, idem_error *err) {
    const struct speaker *speaker = stream->speaker;
    struct ruled_job ruled = {0};
    struct settings settings = speaker->settings;
    settings.rules.reply = stream->rules;
    stream->rules.plain |= speaker->options->json; /* which prints the text whole */
    settings_set_prompt(&settings, ids, n_ids);
    idem_status status = idem_decoder_open(speaker->model, &stream->decoder, err);
    if (status == IDEM_OK) status = idem_reply_open(speaker->model, &stream->rules, &stream->parser, err);
    if (status == IDEM_OK)
        status = ruled_job_open(&ruled, speaker->engine, speaker->grammars, settings.request, &settings.rules,
                                err);
    if (status != IDEM_OK) goto done;

    stream->start_seconds = clock_seconds();
    status = stream_job(stream, ruled.job, err);
    idem_status shown = show_rest(stream, status == IDEM_OK ? err : NULL);
    if (status == IDEM_OK) status = shown;
    if (status != IDEM_OK) goto done;
    const idem_result *result = idem_job_result(ruled.job);
    status = speaker->options->json ? print_json(speaker, &settings, result, err) : flush_output(err);
    if (status == IDEM_OK) report(stream, result);
    if (status == IDEM_OK && settings.rules.format != IDEM_FORMAT_TEXT &&
        result->finish == IDEM_FINISH_LENGTH)
        status = FAIL(err, IDEM_ERR_CONTEXT,
                      "the answer is cut off, so it may not fit its format; allow more tokens");
done:
    ruled_job_close(&ruled);
    idem_reply_close(stream->parser);
    idem_decoder_close(stream->decoder);
    idem_free(ids);
    return status;
}

idem_status reply_to_text(const struct speaker *speaker, const char *text, size_t n_bytes,
                          struct reply *reply, idem_error *err) {
    struct stream stream = {.speaker = speaker, .reply = reply, .rules.plain = true};
    int32_t *ids;
    size_t n_ids;
    const struct image_list *images = &speaker->settings.images;
    TRY(idem_tokenize(speaker->model, text, n_bytes, &ids, &n_ids, err));
    idem_status status =
        idem_repeat_pads(speaker->model, images_of(images), count_images(images), &ids, &n_ids, err);
    if (status == IDEM_OK) return generate(&stream, ids, n_ids, err);
    idem_free(ids);
    return status;
}

idem_status reply_to_messages(const struct speaker *speaker, const idem_message *messages, size_t n_messages,
                              struct reply *reply, idem_error *err) {
    idem_image_place places[MAX_TEXTS];
    const idem_chat_options options = {.thinking = speaker->options->think,
                                       .images = images_of(&speaker->settings.images),
                                       .image_places = places,
                                       .n_images = count_images(&speaker->settings.images)};
    for (size_t i = 0; i < options.n_images; i++)
        places[i] = (idem_image_place){.message = speaker->options->system != NULL};
    struct stream stream = {.speaker = speaker, .reply = reply};
    int32_t *ids;
    size_t n_ids;
    TRY(idem_chat_encode(speaker->model, messages, n_messages, NULL, &options, &ids, &n_ids,
                         &stream.rules.in_reasoning, err));
    return generate(&stream, ids, n_ids, err);
}
