/* The 8-bit float E4M3: a sign, 4 bits of exponent with a bias of 7, and 3 of fraction. Its greatest value is
 * 448; it has a NaN and no infinity. No back end multiplies it, so it is not a tensor_type. */
#ifndef IDEM_FORMATS_QUANT_FP8_H
#define IDEM_FORMATS_QUANT_FP8_H

#include <math.h>

#include "base/half.h"

#define FP8_NAME "F8_E4M3" /* in safetensors and in GGUF */

/* The code's bits, moved up by 7, are those of an f16 that is 256 times smaller. */
static inline float fp8_to_f32(uint8_t code) {
    if ((code & 0x7F) == 0x7F) return NAN;
    return 256 * f16_to_f32((uint16_t)((code & 0x80) << 8 | (code & 0x7F) << 7));
}

#endif
