#include "backend/gpu/device/radeon.h"

#include <elf.h>
#include <stdio.h>
#include <string.h>

static const struct radeon RADEONS[] = {
    {"gfx1030", 2, 0x36}, {"gfx1031", 2, 0x37}, {"gfx1032", 2, 0x38}, {"gfx1100", 3, 0x41},
    {"gfx1101", 3, 0x46}, {"gfx1102", 3, 0x47}, {"gfx1103", 3, 0x44}, {"gfx1150", 3, 0x43},
    {"gfx1151", 3, 0x4A}, {"gfx1200", 4, 0x48}, {"gfx1201", 4, 0x4E},
};

enum { MACHINE_OFFSET = offsetof(Elf64_Ehdr, e_flags), NAME_LENGTH = sizeof RADEONS[0].name - 1 };

const struct radeon *radeon_named(const char *name) {
    for (size_t i = 0; i < COUNT_OF(RADEONS); i++)
        if (strcmp(RADEONS[i].name, name) == 0) return &RADEONS[i];
    return NULL;
}

const struct radeon *radeon_of_object(const void *object) {
    Elf64_Ehdr header;
    memcpy(&header, object, sizeof header);
    if (memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_machine != EM_AMDGPU) return NULL;
    for (size_t i = 0; i < COUNT_OF(RADEONS); i++)
        if (RADEONS[i].machine == (uint8_t)header.e_flags) return &RADEONS[i];
    return NULL;
}

/* An object names its target twice: in its header, and in its metadata note. */
bool radeon_retarget(void *object, size_t n_bytes, const struct radeon *target) {
    const struct radeon *old = n_bytes >= sizeof(Elf64_Ehdr) ? radeon_of_object(object) : NULL;
    if (!old || old->rdna != target->rdna) return false;
    char triple[32];
    size_t length = (size_t)snprintf(triple, sizeof triple, "amdgcn-amd-amdhsa--%s", old->name);
    uint8_t *in_note = memmem(object, n_bytes, triple, length);
    if (!in_note) return false;
    memcpy(in_note + length - NAME_LENGTH, target->name, NAME_LENGTH);
    ((uint8_t *)object)[MACHINE_OFFSET] = target->machine;
    return true;
}
