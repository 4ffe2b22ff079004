/* Where a request's images lie in its prompt, and what stands for them in the cache. */
#ifndef IDEM_ENGINE_IMAGES_PLACING_H
#define IDEM_ENGINE_IMAGES_PLACING_H

#include "engine/job.h"

/* For a new job, whose keys are still its ids. job_destroy cleans up after a failure. */
idem_status place_images(idem_job *job, const idem_model *model, const idem_request *request,
                         idem_error *err);

/* Where a span that could end at `end` must end, since an image's rows are not ready. */
int images_cut(const idem_job *job, int end);

#endif
