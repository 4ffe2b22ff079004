/* Which of a model's extras, the vision tower and the draft layer, are loaded. By default one is left out if
 * it alone would send weights or KV to the host, cut the context short, or not fit. */
#include "engine/devices.h"
#include "engine/plan/planner.h"

enum { AMPLE_CONTEXT = 32768 };

struct extras {
    bool tower, draft;
};

struct planning {
    const idem_model *model;
    const idem_engine_options *options;
    struct pipeline *pipeline;
    idem_plan *plan;
    struct engine_limits *limits;
};

static idem_status plan_with(const struct planning *planning, struct extras extras, idem_error *err) {
    idem_model model = *planning->model;
    if (!extras.draft) model.draft = NULL;
    if (!extras.tower) {
        model.tower = NULL;
        model.info.max_image_tokens = 0;
    }
    return plan_devices(&model, planning->options, planning->pipeline, planning->plan, planning->limits, err);
}

static idem_status refuse_mtp(const idem_model *model, idem_error *err) {
    if (model->info.mtp_problem)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "the draft (MTP) layer cannot be used: %s",
                    model->info.mtp_problem);
    return FAIL(err, IDEM_ERR_UNSUPPORTED,
                "%s has no draft (MTP) layer; name its mtp file, or use lookup drafts", model->info.name);
}

static bool displaces(const idem_plan *with, const idem_plan *without) {
    return (with->streamed_expert_layers && !without->streamed_expert_layers) ||
           (with->streamed_layers && !without->streamed_layers) ||
           (with->kv_host_bytes && !without->kv_host_bytes) ||
           with->context < MIN(without->context, AMPLE_CONTEXT);
}

static bool is_harmless(const struct planning *planning, struct extras extras, const idem_plan *without) {
    return plan_with(planning, extras, NULL) == IDEM_OK && !displaces(planning->plan, without);
}

idem_status plan_pipeline(const idem_model *model, const idem_engine_options *options,
                          struct pipeline *pipeline, idem_plan *plan, struct engine_limits *limits,
                          idem_error *err) {
    const struct planning planning = {model, options, pipeline, plan, limits};
    idem_draft draft = options ? options->draft : IDEM_DRAFT_AUTO;
    idem_switch vision = options ? options->vision : IDEM_DEFAULT;
    struct extras chosen = {vision == IDEM_ON, draft == IDEM_DRAFT_MTP};
    if (chosen.tower) TRY(model_need_tower(model, err));
    if (chosen.draft && !model->draft) return refuse_mtp(model, err);
    const struct extras wanted = {model->tower && vision != IDEM_OFF,
                                  model->draft && (draft == IDEM_DRAFT_AUTO || chosen.draft)};
    if (wanted.tower == chosen.tower && wanted.draft == chosen.draft)
        return plan_with(&planning, chosen, err);
    const idem_plan ideal = {.context =
                                 options && options->context ? options->context : model->config.max_context};
    if (is_harmless(&planning, wanted, &ideal)) return IDEM_OK;
    TRY(plan_with(&planning, chosen, err));
    const idem_plan plain = *plan;
    chosen.tower = wanted.tower && is_harmless(&planning, (struct extras){true, chosen.draft}, &plain);
    chosen.draft = wanted.draft && is_harmless(&planning, (struct extras){chosen.tower, true}, &plain);
    return plan_with(&planning, chosen, err);
}

idem_status idem_engine_plan(const idem_model *model, const idem_engine_options *options, idem_plan *plan,
                             idem_error *err) {
    struct pipeline pipeline = {0};
    struct engine_limits limits;
    idem_status status = devices_open(model, options, &pipeline, err);
    if (status == IDEM_OK) status = plan_pipeline(model, options, &pipeline, plan, &limits, err);
    pipeline_close(&pipeline);
    return status;
}
