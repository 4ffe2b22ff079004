/* Choosing a GGUF model's side file, among those of its repository or its folder. */
#ifndef IDEM_HUB_SIDES_H
#define IDEM_HUB_SIDES_H

#include "hub/hub.h"
#include "hub/listing.h"

/* NULL if there is none. A repository's side files all go with its models. In a folder with several models,
 * one must have the model's name. */
const struct hub_file *choose_side(const struct listing *listing, const char *model_path, enum side_file kind,
                                   bool is_repository);

#endif
