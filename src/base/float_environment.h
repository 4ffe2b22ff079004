/* Results are defined with rounding to nearest and with subnormals, but a program may have set otherwise, or
 * loaded a library that did. So a public call that computes sets the default floating-point environment, and
 * gives the caller's back with fesetenv. Threads that it starts meanwhile inherit the default. */
#ifndef IDEM_BASE_FLOAT_ENVIRONMENT_H
#define IDEM_BASE_FLOAT_ENVIRONMENT_H

#include <fenv.h>

/* Returns the environment that the thread had. */
static inline fenv_t float_environment_reset(void) {
    fenv_t earlier;
    fegetenv(&earlier);
    fesetenv(FE_DFL_ENV);
    return earlier;
}

#endif
