/* The public calls that belong to no object. */
#include <stdlib.h>

#include "idem.h"

#ifdef __FAST_MATH__
#error "-ffast-math and -Ofast let the compiler reorder sums, which breaks the promise; build without them"
#endif

const char *idem_version(void) { return IDEM_VERSION; }

void idem_free(void *memory) { free(memory); }
