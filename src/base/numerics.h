/* Transcendental functions with the same bits on every host, which libm does not promise. They use only
 * IEEE additions, multiplications and divisions, and are accurate to a few units in the last place. */
#ifndef IDEM_BASE_NUMERICS_H
#define IDEM_BASE_NUMERICS_H

/* Part of the fingerprint. Raise it with any change that moves a bit of any result, on any back end. */
#define NUMERICS_VERSION 2

#define PI 3.141592653589793

double fixed_exp(double x);
double fixed_log(double x);
void fixed_sincos(double angle, double *sine, double *cosine); /* |angle| < 2^27 radians */

#endif
