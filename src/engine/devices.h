/* The devices that an engine's options name, and the layers that each gets. */
#ifndef IDEM_ENGINE_DEVICES_H
#define IDEM_ENGINE_DEVICES_H

#include "forward/pipeline.h"

/* Gives a zeroed pipeline a rank with an open back end for each device. Close it after a failure too. */
idem_status devices_open(const idem_model *model, const idem_engine_options *options,
                         struct pipeline *pipeline, idem_error *err);
/* Do they differ in the bits that they give? */
bool devices_are_mixed(const struct pipeline *pipeline);
/* What each rank may take. A device that is named several times is shared evenly. */
void devices_available(const struct pipeline *pipeline, size_t available[IDEM_MAX_DEVICES]);
/* Sets each rank's slice: as the options say, or so that the fullest device is as empty as can be. */
idem_status devices_split(const idem_model *model, const idem_engine_options *options,
                          const size_t available[IDEM_MAX_DEVICES], struct pipeline *pipeline,
                          idem_error *err);

#endif
