/* The instructions of one AMD generation, as kernels/wave/amdgcn.h describes them. */
#ifndef IDEM_TESTS_EMULATOR_RDNA_H
#define IDEM_TESTS_EMULATOR_RDNA_H

#include "emulator/lanes.h"

/* RDNA2 */
float emulate_dot_run(const uint32_t a[4], const uint32_t b[4], float sum);
int32_t emulate_dot_run_int8(const uint32_t a[4], const uint32_t b[4], int32_t sum);
void emulate_lent_dots(float c[8], const uint32_t own[4], const uint32_t lent[4], int first);
void emulate_lent_dots_int8(int32_t c[8], const uint32_t own[4], const uint32_t lent[4], int first);

/* RDNA3 and RDNA4 */
void emulate_wmma(float c[8], const uint32_t *a, const uint32_t *b, bool f16);
void emulate_wmma_int8(int32_t c[8], const uint32_t *a, const uint32_t *b);

#endif
