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

struct engine_limits {
    struct forward_limits forward; /* of a whole pass; its pages and slots include the cache's */
    int n_host_pages, n_host_slots;
    int pass_rows; /* of a pass that uses the device as well as the chunk allows: the cache's measure of cost
                    */
    bool caches;
    struct pacing pacing;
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
