/* The types that a random model's weights take: those of the published files of its shape. */
#ifndef IDEM_MODEL_LOAD_RANDOM_TYPES_H
#define IDEM_MODEL_LOAD_RANDOM_TYPES_H

#include "model/load/load.h"

/* As named after a shape. The two differ in Q4_K_M only. */
struct type_mix {
    enum tensor_type type, fine_type;
};

enum tensor_type random_weight_type(const idem_model *model, struct type_mix mix, struct weight weight);

#endif
