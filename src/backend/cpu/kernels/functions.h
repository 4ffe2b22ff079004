/* Exponentials and their kin over lanes, within a few units in the last place. Each keeps a NaN a NaN. */
#ifndef IDEM_BACKEND_CPU_KERNELS_FUNCTIONS_H
#define IDEM_BACKEND_CPU_KERNELS_FUNCTIONS_H

/* Horner's rule, highest power first. */
INLINE vec vec_polynomial(vec x, const float *coefficients, int n) {
    vec y = vec_splat(coefficients[0]);
    UNROLL
    for (int i = 1; i < n; i++) y = vec_fma(y, x, vec_splat(coefficients[i]));
    return y;
}

INLINE vec vec_negate(vec x) { return vec_sub(vec_splat(0), x); }

/* 2^n e^r, with n the integer nearest x / ln 2 and Taylor's series for e^r. It is exactly 1 at 0, exactly 0
 * below -87.7 and infinite above 88.4. */
INLINE vec vec_exp(vec x) {
    static const float SERIES[] = {1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    const vec shift = vec_splat(0x1.8p23f + 127); /* the sum's low bits are n + 127, from 0 to 255 */
    x = vec_min(vec_splat(89), vec_max(vec_splat(-88), x));
    vec shifted = vec_fma(x, vec_splat(0x1.715476p0f), shift), n = vec_sub(shifted, shift);
    vec r = vec_fma(n, vec_splat(0x1.05c61p-29f), vec_fma(n, vec_splat(-0x1.62e43p-1f), x));
    return vec_mul(vec_polynomial(r, SERIES, COUNT_OF(SERIES)), vec_low_bits_to_exponent(shifted));
}

INLINE vec vec_over_one_plus_exp(vec numerator, vec x) {
    return vec_div(numerator, vec_add(vec_splat(1), vec_exp(x)));
}

INLINE vec vec_sigmoid(vec x) { return vec_over_one_plus_exp(vec_splat(1), vec_negate(x)); }
INLINE vec vec_silu(vec x) { return vec_over_one_plus_exp(x, vec_negate(x)); }

/* max(x, 0) + ln(1 + t), with t = e^-|x|. The logarithm is the series of 2 atanh(z), z = t / (2 + t) <= 1/3.
 */
INLINE vec vec_softplus(vec x) {
    static const float SERIES[] = {2.0f / 15, 2.0f / 13, 2.0f / 11, 2.0f / 9,
                                   2.0f / 7,  2.0f / 5,  2.0f / 3,  2};
    vec t = vec_exp(vec_min(x, vec_negate(x))), z = vec_div(t, vec_add(vec_splat(2), t));
    return vec_fma(z, vec_polynomial(vec_mul(z, z), SERIES, COUNT_OF(SERIES)), vec_max(vec_splat(0), x));
}

/* x / 2 * (1 + tanh(u)) is x * sigmoid(2 u). */
INLINE vec vec_gelu_tanh(vec x) {
    vec slope = vec_fma(vec_mul(x, x), vec_splat(-0.0713548163f), vec_splat(-1.59576912f));
    return vec_over_one_plus_exp(x, vec_mul(x, slope));
}

/* max(x, 0) - |x| / 2 * erfc(|x| / sqrt(2)), with Abramowitz and Stegun's 7.1.26, which is within 1.5e-7. */
INLINE vec vec_gelu_erf(vec x) {
    static const float SERIES[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0};
    vec z = vec_mul(vec_max(vec_negate(x), x), vec_splat(0.707106781f));
    vec t = vec_div(vec_splat(1), vec_fma(z, vec_splat(0.3275911f), vec_splat(1)));
    vec tail = vec_mul(vec_polynomial(t, SERIES, COUNT_OF(SERIES)), vec_exp(vec_negate(vec_mul(z, z))));
    return vec_fma(vec_mul(z, vec_splat(-0.707106781f)), tail, vec_max(vec_splat(0), x));
}

INLINE float vec_greatest(vec a) {
    float lanes[LANES];
    vec_store(lanes, a);
    for (int i = 1; i < LANES; i++) lanes[0] = MAX(lanes[i], lanes[0]);
    return lanes[0];
}

#endif
