/* Choosing the context, the chunk, the number of sequences and the size of the cache to fit a device's
 * memory. */
#ifndef IDEM_ENGINE_PLAN_PLAN_H
#define IDEM_ENGINE_PLAN_PLAN_H

#include "forward/pipeline.h"

/* How much work prompts may add to a pass in which replies are generated. The unit is a row without context.
 */
struct pacing {
    int work;          /* 0 for any */
    double work_a_key; /* of a row, for each token before it */
};

/* The parts of the time of a pass that generates. The unit is the time in which the device reads a byte. */
struct pass_costs {
    double fixed, head;           /* the second is part of the first */
    double experts, expert_share; /* of using them all; and the share of them that one row uses */
    double row, sequence;
    double round;                 /* of having drafts at all, since no pass can be queued ahead of this one */
    double draft_step, draft_row; /* of the draft layer */
};

struct draft_rules {
    idem_draft mode;
    int depth;        /* the most drafts of a job */
    int max_rows;     /* of a tentative span */
    int max_mtp_jobs; /* of a pass; 0 without a draft layer */
    int n_vocab;
    struct pass_costs costs;
};

struct engine_limits {
    struct forward_limits forward; /* of a whole pass; its pages and slots include the cache's */
    int n_host_pages, n_host_slots;
    int pass_rows; /* of a pass that uses the device as well as the chunk allows: the cache's measure of cost
                    */
    bool caches;
    struct pacing pacing;
    struct draft_rules drafts;
    double tower_work; /* multiplications that the vision tower may take between two passes */
};

/* Checks the options, which may be NULL, and opens the device that they name. */
idem_status plan_open_backend(const idem_model *model, const idem_engine_options *options,
                              struct backend **out, idem_error *err);
/* The options are those that opened the back end. */
idem_status plan_make(const idem_model *model, const idem_engine_options *options, struct backend *backend,
                      idem_plan *plan, struct engine_limits *limits, idem_error *err);
/* The same for the devices of devices_open. Sets each rank's slice and limits. */
idem_status plan_pipeline(const idem_model *model, const idem_engine_options *options,
                          struct pipeline *pipeline, idem_plan *plan, struct engine_limits *limits,
                          idem_error *err);

#endif
