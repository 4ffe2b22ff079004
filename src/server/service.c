#include "server/service.h"

#include <stdlib.h>
#include <time.h>

#include "server/api/decisions/decider.h"
#include "server/images/shelf.h"

static idem_status fill_service(struct service *service, idem_error *err) {
    const idem_model *model = service->model;
    for (size_t i = 0; i < MAX_API_KEYS; i++)
        TRY(idem_grammar_compiler_open(model, &service->grammars[i], err));
    service->shelf = shelf_open();
    if (!service->shelf) return FAIL_NO_MEMORY(err, "the server");
    return decider_open(model, &service->decider, err);
}

idem_status service_open(idem_model *model, struct service **out, idem_error *err) {
    struct service *service = *out = malloc(sizeof *service);
    if (!service) {
        idem_model_close(model);
        return FAIL_NO_MEMORY(err, "the server");
    }
    *service = (struct service){.model = model, .info = idem_model_describe(model), .start_time = time(NULL)};
    idem_status status = fill_service(service, err);
    if (status != IDEM_OK) {
        service_close(service);
        *out = NULL;
    }
    return status;
}

void service_close(struct service *service) {
    if (!service) return;
    for (size_t i = 0; i < MAX_API_KEYS; i++) idem_grammar_compiler_close(service->grammars[i]);
    shelf_close(service->shelf);
    decider_close(service->decider);
    idem_model_close((idem_model *)service->model);
    free(service);
}
