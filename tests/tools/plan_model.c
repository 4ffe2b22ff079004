/* plan_model MODEL DEVICE: plans a model without reading its weights, which `idem info` does for the
 * fingerprint. Prints its parameters, the bytes of weights in the plan, and the context. */
#include <inttypes.h>
#include <stdio.h>

#include "idem.h"

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    idem_model *model;
    idem_plan plan;
    idem_error err;
    idem_status status = idem_model_open(argv[1], NULL, &model, &err);
    if (status == IDEM_OK)
        status = idem_engine_plan(model, &(idem_engine_options){.device = argv[2]}, &plan, &err);
    if (status == IDEM_OK)
        printf("%" PRIu64 " %" PRIu64 " %" PRId32 "\n", idem_model_describe(model)->n_parameters,
               plan.weight_bytes, plan.context);
    else
        fprintf(stderr, "%s\n", err.message);
    idem_model_close(model);
    return status != IDEM_OK;
}
