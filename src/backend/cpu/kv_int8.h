/* KV pages in int8, as backend.h defines it. */
#ifndef IDEM_BACKEND_CPU_KV_INT8_H
#define IDEM_BACKEND_CPU_KV_INT8_H

#include "backend/backend.h"

/* One KV head's part of a page. */
struct int8_page {
    int8_t *codes;
    int head_size;
    int key_run; /* tokens whose keys are transposed together: PAGE_TOKENS or QSA_BLOCK */
};

void int8_page_put(struct int8_page page, int token, const float *key, const float *value);
/* Writes the run that starts at `token` to a page in the layout of struct segment, from to_token on. */
void int8_page_widen(struct int8_page page, int token, float *to, int to_token);

#endif
