/* What config.json says about quantized weights. Each matrix's own tensors give its format, since files mix
 * formats and their lists of exceptions can be wrong. So this holds only what the tensors cannot show. */
#ifndef IDEM_MODEL_LOAD_QUANTIZATION_H
#define IDEM_MODEL_LOAD_QUANTIZATION_H

#include "base/error.h"

struct config_fields;

/* Of tensors named qweight. */
enum packing { PACKING_UNSTATED, PACKING_GPTQ, PACKING_GPTQ_V2, PACKING_AWQ };

/* Refuses by name the variants that idem does not run. It leaves *packing alone if the object states none. */
idem_status read_quantization(const struct config_fields *config, enum packing *packing);

#endif
