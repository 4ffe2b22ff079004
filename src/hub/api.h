/* Asking the hub what a repository holds. */
#ifndef IDEM_HUB_API_H
#define IDEM_HUB_API_H

#include "hub/listing.h"
#include "hub/repo.h"

/* Fills an empty listing with the head of the main branch. The caller frees it, after a failure too. */
idem_status api_list(const struct repo *repo, struct listing *listing, idem_error *err);

#endif
