/* The AMD cards that idem has kernels for.
 *
 * A driver loads only a code object that names its card exactly, but the targets of one generation run the
 * same instructions: the code for gfx1030, gfx1102 and gfx1200 is what LLVM makes for its generic target of
 * that generation, with every member's workarounds and the smallest register file. So one object is compiled
 * and embedded for each generation, and the card's name is written into a copy. */
#ifndef IDEM_BACKEND_GPU_DEVICE_RADEON_H
#define IDEM_BACKEND_GPU_DEVICE_RADEON_H

#include "base/common.h"

#define RADEON_NAMES "gfx1030 to 1032, gfx1100 to 1103, gfx1150, gfx1151, gfx1200 and gfx1201"

struct radeon {
    char name[8];
    int rdna;        /* 2, 3 (3.5 too) or 4 */
    uint8_t machine; /* EF_AMDGPU_MACH, the low byte of an ELF header's flags */
};

const struct radeon *radeon_named(const char *name); /* NULL if it is not one of RADEON_NAMES */
/* The target that a code object is for, or NULL. It reads the ELF header only. */
const struct radeon *radeon_of_object(const void *object);
/* Makes a code object one for `target`. False, with nothing changed, unless it is of the same generation. */
bool radeon_retarget(void *object, size_t n_bytes, const struct radeon *target);

#endif
