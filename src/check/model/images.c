/* The promise with images: however passes cut them, and whatever has been cached, a request gets its cold
 * answer, and one with another image of the same size shares nothing of it. */
#include <math.h>

#include "check/harness/expect.h"
#include "check/model/script.h"
#include "check/suites.h"
#include "model/model.h"

enum { FIRST, OTHER_FIRST, SECOND, N_IMAGES };
enum { BOTH, WITH_OTHER, LONGER, MOVED, N_LINES };
enum { N_LEADING = 5, N_GENERATED = 4 };

struct images_case {
    const idem_model *model; /* or NULL, and then: */
    const struct tiny_model *tiny;
    idem_engine_options options;
    bool is_emulated;
};

static void close_model(void *model) { idem_model_close(model); }

/* Text, an image, text, an image, and text. */
static struct line *add_line(struct script *script, idem_image *first, idem_image *second, int n_leading,
                             int n_trailing) {
    const int counts[] = {n_leading, first->info.n_tokens, 2, second->info.n_tokens, n_trailing};
    idem_image **images = trial_host(script->trial, 2, sizeof(idem_image *));
    int n_tokens = n_leading + counts[1] + 2 + counts[3] + n_trailing;
    int32_t *ids = trial_host(script->trial, (size_t)n_tokens, sizeof *ids);
    int32_t pad = script->model->info.image_pad_id;
    size_t n_ids = 0;
    for (size_t part = 0; part < COUNT_OF(counts); part++)
        for (int i = 0; i < counts[part]; i++, n_ids++)
            ids[n_ids] = part % 2 ? pad : (int32_t)(random_bits(1, n_ids) % (uint64_t)pad);
    images[0] = first;
    images[1] = second;
    idem_request request = {ids,
                            n_ids,
                            .max_tokens = N_GENERATED,
                            .ignore_eos = true,
                            .images = images,
                            .n_images = 2,
                            .temperature = 1,
                            .prompt_logprobs = true};
    struct line *line = script_add(script, request, false);
    line_record(script, line);
    return line;
}

static void expect_encoded(struct script *script, uint64_t n_wanted) {
    uint64_t n_encoded = idem_engine_statistics(script->engine).n_encoded_images;
    if (n_encoded != n_wanted)
        trial_fail(script->trial, "%llu images were encoded, not %llu", (unsigned long long)n_encoded,
                   (unsigned long long)n_wanted);
}

static void play_cached(struct script *script, idem_engine_options options) {
    struct line *lines = script->lines;
    options.no_cache = false;
    options.chunk = 0;
    script_use(script, &options);
    line_start(script, &lines[BOTH]);
    line_start(script, &lines[WITH_OTHER]);
    line_finish(script, &lines[BOTH]);
    if (line_finish(script, &lines[WITH_OTHER]) > N_LEADING)
        trial_fail(script->trial, "two images shared their tokens");
    line_start(script, &lines[LONGER]);
    line_start(script, &lines[MOVED]);
    line_finish(script, &lines[LONGER]);
    line_finish(script, &lines[MOVED]);
    expect_encoded(script, N_IMAGES);
    lines[MOVED].request.cache_salt = "another";
    line_start(script, &lines[MOVED]);
    line_finish(script, &lines[MOVED]);
    expect_encoded(script, N_IMAGES + 2);
}

static void play(struct trial *trial, const void *parameters) {
    const struct images_case *c = parameters;
    const idem_model *model = c->model;
    if (!model) {
        idem_model *own = tiny_model_open(trial, c->tiny, c->options.math);
        trial_hold(trial, own, close_model);
        model = own;
    }
    int width = c->is_emulated ? 100 : 350, height = c->is_emulated ? 60 : 190;
    idem_image *images[N_IMAGES] = {image_of_noise(trial, model, width, height),
                                    image_of_noise(trial, model, width, height),
                                    image_of_noise(trial, model, 50, 110)};
    idem_engine_options options = c->options;
    options.context =
        N_LINES * ROUND_UP(images[FIRST]->info.n_tokens + images[SECOND]->info.n_tokens + 32, PAGE_TOKENS);
    options.chunk = options.context;
    options.max_sequences = N_LINES;
    options.vision = IDEM_ON;
    options.no_cache = true;
    struct script *script = script_open(trial, model, N_LINES);
    script_use(script, &options);
    const struct line *both = add_line(script, images[FIRST], images[SECOND], N_LEADING, 1);
    if (add_line(script, images[OTHER_FIRST], images[SECOND], N_LEADING, 1)->digest == both->digest)
        trial_fail(trial, "two images gave the same answer");
    add_line(script, images[FIRST], images[SECOND], N_LEADING, 9);
    add_line(script, images[SECOND], images[FIRST], 0, 0);
    for (options.chunk = 7; options.chunk < (c->is_emulated ? 8 : 100); options.chunk += 43) {
        script_use(script, &options);
        for (int i = 0; i < N_LINES; i++) line_start(script, &script->lines[i]);
        for (int i = 0; i < N_LINES; i++) line_finish(script, &script->lines[i]);
    }
    play_cached(script, options);
}

/* The logprobs of the text after an image. */
static const float *score(struct trial *trial, const idem_model *model, idem_image *image,
                          idem_engine_options options, int n_trailing) {
    options.no_cache = true;
    options.context = 2 * image->info.n_tokens + n_trailing + PAGE_TOKENS;
    struct script *script = script_open(trial, model, 1);
    script_use(script, &options);
    struct line *line = add_line(script, image, image, 1, n_trailing);
    idem_error err;
    line_start(script, line);
    trial_require(trial, idem_job_wait(line->job, &err), &err);
    return idem_job_result(line->job)->logprobs + line->request.n_prompt - n_trailing;
}

static void compare_with_cpu(struct trial *trial, const void *parameters) {
    enum { N_TRAILING = 8 };
    const struct images_case *c = parameters;
    idem_model *model = tiny_model_open(trial, c->tiny, IDEM_MATH_BF16);
    trial_hold(trial, model, close_model);
    idem_image *image = image_of_noise(trial, model, c->is_emulated ? 160 : 400, c->is_emulated ? 128 : 300);
    const float *want =
        score(trial, model, image, (idem_engine_options){"cpu", .math = IDEM_MATH_F32}, N_TRAILING);
    const float *got = score(trial, model, image, c->options, N_TRAILING);
    double tolerance =
        64 * math_roundoff(c->options.math == IDEM_MATH_INT8 ? IDEM_MATH_BF16 : c->options.math);
    for (int i = 0; i < N_TRAILING; i++) {
        double error = fabs((double)got[i] - want[i]);
        if (!(error <= tolerance))
            trial_fail(trial, "logprob %d after an image is %g, and %g on the CPU", i, got[i], want[i]);
        trial->worst_error = fmax(trial->worst_error, error);
        trial->worst_share = fmax(trial->worst_share, error / tolerance);
        trial->n_measured++;
    }
}

void check_images(struct harness *harness, const idem_model *model, const idem_engine_options *options,
                  struct device_traits traits) {
    struct images_case c = {model, NULL, *options, traits.is_emulated};
    if (model && model->tower) trial_run(harness, play, &c, "promise/model/images");
    for (int i = 0; !model && i < N_TINY_SHAPES; i++) {
        c.tiny = &TINY_MODELS[i];
        if (c.tiny->has_tower) trial_run(harness, play, &c, "promise/%s/images", c.tiny->name);
    }
    c.tiny = TINY_MODELS;
    if (!model && traits.is_gpu) trial_run(harness, compare_with_cpu, &c, "promise/tiny/images-near-cpu-f32");
}
