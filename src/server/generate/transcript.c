#include "server/generate/transcript.h"

#include <stdlib.h>
#include <string.h>

static size_t first_position(const struct transcript *transcript) {
    return transcript->rules->echo ? 0 : transcript->task->request.n_prompt;
}

idem_status transcript_open(struct transcript *transcript, const struct transcript_rules *rules,
                            const idem_model *model, struct task *task, idem_error *err) {
    *transcript = (struct transcript){.rules = rules, .task = task};
    transcript->n_taken = first_position(transcript);
    TRY(idem_reply_open(model, &rules->reply, &transcript->reply, err));
    bool has_text = idem_model_describe(model)->has_tokenizer || rules->n_stops;
    return has_text ? idem_decoder_open(model, &transcript->decoder, err) : IDEM_OK;
}

void transcript_close(struct transcript *transcript) {
    idem_decoder_close(transcript->decoder);
    idem_reply_close(transcript->reply);
    free(transcript->offsets);
}

/* ---- Tokens to text ---- */

static bool is_reasoning(const struct transcript *transcript) {
    const idem_part *first = idem_reply_part(transcript->reply, 0);
    return first && first->kind == IDEM_PART_REASONING && !first->complete;
}

static idem_status grow_offsets(struct transcript *transcript, idem_error *err) {
    size_t n_prompt = transcript->task->request.n_prompt;
    size_t n_offsets = n_prompt + 2 * (MAX(transcript->n_offsets, n_prompt + 8) - n_prompt);
    size_t *offsets = realloc(transcript->offsets, n_offsets * sizeof *offsets);
    if (!offsets) return FAIL_NO_MEMORY(err, "the reply");
    transcript->offsets = offsets;
    transcript->n_offsets = n_offsets;
    return IDEM_OK;
}

static idem_status take_token(struct transcript *transcript, idem_error *err) {
    const struct task *task = transcript->task;
    if (transcript->n_taken >= transcript->n_offsets) TRY(grow_offsets(transcript, err));
    size_t position = transcript->n_taken++, n_bytes;
    int32_t id = position < task->request.n_prompt ? task->request.prompt[position] : task->ids[position];
    transcript->offsets[position] = transcript->n_characters;
    bool is_stop_token = task->seen.finish == IDEM_FINISH_STOP && position + 1 == task->seen.n_tokens;
    if (is_stop_token || !transcript->decoder) return IDEM_OK;
    const char *text = idem_decoder_push(transcript->decoder, id, &n_bytes);
    for (size_t i = 0; i < n_bytes; i++) transcript->n_characters += (text[i] & 0xC0) != 0x80;
    transcript->n_reasoning_tokens += is_reasoning(transcript);
    return idem_reply_push(transcript->reply, text, n_bytes, err);
}

static idem_status end_text(struct transcript *transcript, idem_error *err) {
    size_t n_bytes = 0;
    const char *text = transcript->decoder ? idem_decoder_flush(transcript->decoder, &n_bytes) : "";
    transcript->ending = transcript->task->seen.finish == IDEM_FINISH_STOP ? ENDING_STOP : ENDING_LENGTH;
    TRY(idem_reply_push(transcript->reply, text, n_bytes, err));
    return idem_reply_finish(transcript->reply, transcript->ending == ENDING_LENGTH, err);
}

/* ---- Stopping ---- */

/* The first place in an answer where a stop string starts, or could start with more text. Stop strings are
 * UTF-8, so that place is never inside a character. */
static size_t find_stop(struct transcript *transcript, const idem_part *answer) {
    size_t partial = answer->n_bytes;
    for (size_t at = transcript->settled.offset; at < answer->n_bytes; at++) {
        for (size_t i = 0; i < transcript->rules->n_stops; i++) {
            const struct view *stop = &transcript->rules->stops[i];
            if (memcmp(answer->text + at, stop->data, MIN(stop->size, answer->n_bytes - at)) != 0) continue;
            partial = MIN(partial, at);
            if (stop->size > answer->n_bytes - at) continue;
            transcript->stop = stop;
            return at;
        }
    }
    return answer->complete ? answer->n_bytes : partial;
}

/* A model may end its turn inside a call. Clients must not run that, so the reply counts as cut off. */
static bool has_broken_call(const struct transcript *transcript) {
    for (size_t i = 0; i <= transcript->settled.part; i++) {
        const idem_part *part = idem_reply_part(transcript->reply, i);
        if (part->kind == IDEM_PART_CALL && !part->complete) return true;
    }
    return false;
}

static void settle(struct transcript *transcript) {
    struct place *at = &transcript->settled;
    for (const idem_part *part; (part = idem_reply_part(transcript->reply, at->part));) {
        bool is_call = part->kind == IDEM_PART_CALL;
        at->offset = part->kind == IDEM_PART_ANSWER ? find_stop(transcript, part) : part->n_bytes;
        bool stops = transcript->stop || (is_call && part->complete && transcript->rules->single_call);
        if (stops)
            transcript->ending =
                transcript->stop && transcript->rules->has_format ? ENDING_LENGTH : ENDING_STOP;
        if (stops || !idem_reply_part(transcript->reply, at->part + 1)) {
            if (transcript->ending == ENDING_STOP && !transcript->stop && (is_call || at->n_calls))
                transcript->ending = has_broken_call(transcript) ? ENDING_LENGTH : ENDING_CALLS;
            return;
        }
        *at = (struct place){at->part + 1, 0, at->n_calls + is_call};
    }
}

/* ---- Pieces ---- */

bool piece_next(const struct piece *piece, struct place *at, struct stretch *stretch) {
    while (at->part < piece->to.part || at->offset < piece->to.offset) {
        const idem_part *part = idem_reply_part(piece->reply, at->part);
        bool is_last = at->part == piece->to.part;
        size_t end = is_last ? piece->to.offset : part->n_bytes;
        *stretch = (struct stretch){part, *at, {part->text + at->offset, end - at->offset}};
        *at = is_last ? piece->to
                      : (struct place){at->part + 1, 0, at->n_calls + (part->kind == IDEM_PART_CALL)};
        if (stretch->text.size) return true;
    }
    return false;
}

bool transcript_can_advance(const struct transcript *transcript) {
    const struct task_progress *seen = &transcript->task->seen;
    return !transcript->ending && (transcript->n_taken < seen->n_tokens || seen->finish);
}

static struct piece piece_from(const struct transcript *transcript, size_t first, struct place from) {
    return (struct piece){.task = transcript->task,
                          .first = first,
                          .end = transcript->n_taken,
                          .offsets = transcript->offsets,
                          .reply = transcript->reply,
                          .from = from,
                          .to = transcript->settled,
                          .ending = transcript->ending};
}

idem_status transcript_advance(struct transcript *transcript, struct piece *piece, idem_error *err) {
    struct task *task = transcript->task;
    size_t first = transcript->n_taken;
    const struct place from = transcript->settled;
    if (first < task->request.n_prompt) {
        while (transcript->n_taken < task->request.n_prompt) TRY(take_token(transcript, err));
        const idem_part *echoed = idem_reply_part(transcript->reply, 0);
        transcript->settled.offset = echoed ? echoed->n_bytes : 0;
    } else if (first < task->seen.n_tokens) {
        TRY(take_token(transcript, err));
    }
    if (task->seen.finish && transcript->n_taken == task->seen.n_tokens) TRY(end_text(transcript, err));
    settle(transcript);
    task->unwanted = transcript->ending != ENDING_NONE;
    *piece = piece_from(transcript, first, from);
    return IDEM_OK;
}

struct piece transcript_whole(const struct transcript *transcript) {
    struct piece piece = piece_from(transcript, first_position(transcript), (struct place){0});
    piece.opens = true;
    return piece;
}
