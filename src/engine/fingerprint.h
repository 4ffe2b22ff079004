#ifndef IDEM_ENGINE_FINGERPRINT_H
#define IDEM_ENGINE_FINGERPRINT_H

#include "forward/pipeline.h"

/* As idem_fingerprint, for devices that are open. If they are of different kinds, they must have their
 * slices. */
idem_status fingerprint_make(const idem_model *model, const struct pipeline *pipeline,
                             char fingerprint[IDEM_FINGERPRINT_SIZE], idem_error *err);

#endif
