/* What the checks of whole models share: the tiny models, and scripts of requests that are first answered
 * cold and alone, and must then get the same answers in any company. */
#ifndef IDEM_CHECK_MODEL_SCRIPT_H
#define IDEM_CHECK_MODEL_SCRIPT_H

#include "check/harness/trial.h"

struct tiny_model {
    const char *name, *shape;
    const char *quantized; /* its type in int8 math */
    bool has_experts, has_tower;
    int budget; /* of sparse attention, in tokens; 0 if dense */
};

enum { N_TINY_SHAPES = 4 }; /* the first of TINY_MODELS, which are the shapes as they stand */
extern const struct tiny_model TINY_MODELS[];
/* Those that the size of the checks calls for. */
/* Of the operands of its products. */
double math_roundoff(idem_math math);
int count_tiny_models(const struct harness *harness);
/* The caller closes it. */
idem_model *tiny_model_open(struct trial *trial, const struct tiny_model *tiny, idem_math math);

/* The trial owns it. */
idem_image *image_of_noise(struct trial *trial, const idem_model *model, int width, int height);

struct line {
    idem_request request;
    size_t n_hashed_positions; /* only the logits of earlier positions reach logits_hash; 0 for all */
    /* The cold answer. */
    int32_t *ids;
    size_t n_tokens;
    uint64_t digest;
    /* While it is played. */
    idem_job *job;
    uint64_t logits_hash;
    size_t row_bytes;
};

struct script {
    struct trial *trial;
    const idem_model *model;
    idem_engine *engine; /* one at a time, since a large model fits only once */
    struct line *lines;
    int n_lines;
};

/* The trial owns the script, and its engine and jobs. */
struct script *script_open(struct trial *trial, const idem_model *model, int max_lines);
/* Replaces the engine, cancelling its jobs. */
void script_use(struct script *script, const idem_engine_options *options);
void script_step(struct script *script);

/* Adds a line with a copy of the request's prompt. If `hashes_logits`, whole rows are part of its answer. */
struct line *script_add(struct script *script, idem_request request, bool hashes_logits);
/* Runs a line alone, on an engine without a cache, and records the answer. */
void line_record(struct script *script, struct line *line);
void line_start(struct script *script, struct line *line);
/* Waits for the answer, compares it and closes the job. Returns the tokens that came from the cache. */
size_t line_finish(struct script *script, struct line *line);
void line_cancel(struct line *line);

#endif
