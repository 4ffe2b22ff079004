#include "grammar/schema/numbers.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "grammar/regular/regex.h"

enum { MAX_PLACES = 20, MAX_SIGNIFICAND = 1024, MAX_EXPONENT = 9 };

static const char DIGITS[] = "0123456789";

long double number_value(const json_t *number) {
    return json_is_integer(number) ? (long double)json_integer_value(number) : json_real_value(number);
}

bool divisor_read(const json_t *number, struct divisor *out) {
    double value = json_number_value(number);
    for (int exponent = MAX_EXPONENT; exponent >= -MAX_EXPONENT; exponent--) {
        double power = pow(10, abs(exponent));
        double significand = round(exponent < 0 ? value * power : value / power);
        if (significand < 1 || significand > MAX_SIGNIFICAND) continue;
        *out = (struct divisor){(int32_t)significand, exponent};
        if ((exponent < 0 ? significand / power : significand * power) == value) return true;
    }
    return false;
}

/* ---- Bounds ---- */

struct bound {
    const char *keyword;
    const json_t *number; /* NULL if the schema has no such bound */
    int sign;             /* 1 for a lower bound, and -1 for an upper one */
    bool is_exclusive;
};

enum { N_BOUNDS = 4 };

static struct bound read_bound(const json_t *schema, int index) {
    static const char *const KEYWORDS[N_BOUNDS] = {"minimum", "maximum", "exclusiveMinimum",
                                                   "exclusiveMaximum"};
    const json_t *number = json_object_get(schema, KEYWORDS[index]);
    return (struct bound){KEYWORDS[index], json_is_number(number) ? number : NULL, index % 2 ? -1 : 1,
                          index >= 2 || json_is_true(json_object_get(schema, KEYWORDS[index + 2]))};
}

bool number_is_within(const json_t *schema, long double value, const char **broken) {
    for (int i = 0; i < N_BOUNDS; i++) {
        const struct bound bound = read_bound(schema, i);
        long double margin = bound.number ? bound.sign * (value - number_value(bound.number)) : 1;
        *broken = bound.keyword;
        if (margin < 0 || (margin == 0 && bound.is_exclusive)) return false;
    }
    return true;
}

/* The least value that is allowed; or for sign -1, the greatest, negated. An exclusive bound becomes the next
 * double, since a longer decimal would be read back as the bound itself. */
static long double find_least(const struct conjunction *all, int sign, bool only_integers) {
    long double least = -INFINITY;
    for (size_t member = 0; member < all->n_members; member++) {
        for (int i = 0; i < N_BOUNDS; i++) {
            const struct bound bound = read_bound(all->members[member], i);
            if (!bound.number || bound.sign != sign) continue;
            long double value = sign * number_value(bound.number);
            if (only_integers)
                value = bound.is_exclusive ? floorl(value) + 1 : ceill(value);
            else if (bound.is_exclusive)
                value = nextafter((double)value, INFINITY);
            least = MAX(least, value);
        }
    }
    return least;
}

/* ---- Comparing spellings ---- */

struct decimal {
    char whole[24], fraction[MAX_PLACES + 2];
};

/* The shortest spelling that is read back as the value, which is from 0 to 2^63. If that has too many places,
 * a 1 stands for those past MAX_PLACES: no allowed spelling lies between that and the value. */
static struct decimal spell(long double value) {
    char text[128];
    int n_places = 0;
    for (; n_places <= MAX_PLACES; n_places++) {
        snprintf(text, sizeof text, "%.*Lf", n_places, fabsl(value));
        if (value == floorl(value) || strtod(text, NULL) == (double)value) break;
    }
    if (n_places > MAX_PLACES) snprintf(text, sizeof text, "%.60Lf", value);
    struct decimal decimal = {0};
    size_t n_whole = strspn(text, DIGITS);
    memcpy(decimal.whole, text, n_whole);
    const char *fraction =
        text + n_whole + strcspn(text + n_whole, DIGITS); /* the point follows the locale */
    memcpy(decimal.fraction, fraction, (size_t)MIN(n_places, MAX_PLACES));
    if (n_places > MAX_PLACES) decimal.fraction[MAX_PLACES] = '1';
    return decimal;
}

static term pattern(struct terms *terms, const char *text) {
    return regex_term(terms, view_of(text), REGEX_WHOLE);
}

/* A digit above this one and then `after_greater`, or the same digit and then `after_equal`. */
static term compare_digit(struct terms *terms, char digit, term after_greater, term after_equal) {
    term greater = term_then(terms, term_range(terms, digit + 1, '9'), after_greater);
    return term_or(terms, greater, term_then(terms, term_range(terms, digit, digit), after_equal));
}

/* Among well-formed spellings without a sign or an exponent, those above the value, or equal to it. */
static term above(struct terms *terms, long double value, bool or_equal) {
    const struct decimal bound = spell(value);
    term digit = term_range(terms, '0', '9'), point = term_range(terms, '.', '.');
    term any_fraction = term_or(terms, TERM_EMPTY, term_then(terms, point, TERM_ANYTHING));
    term rest = or_equal ? TERM_ANYTHING : term_then(terms, pattern(terms, "0*[1-9]"), TERM_ANYTHING);
    for (size_t i = strlen(bound.fraction); i-- > 0;)
        rest = compare_digit(terms, bound.fraction[i], TERM_ANYTHING, rest);
    rest = rest == TERM_ANYTHING ? any_fraction : term_then(terms, point, rest);
    int32_t n_digits = (int32_t)strlen(bound.whole);
    for (int32_t n_after = 0; n_after < n_digits; n_after++) {
        term same_length = term_then(terms, term_repeat(terms, digit, n_after, n_after), any_fraction);
        rest = compare_digit(terms, bound.whole[n_digits - 1 - n_after], same_length, rest);
    }
    return term_or(terms, rest,
                   term_then(terms, term_repeat(terms, digit, n_digits + 1, n_digits + 1), TERM_ANYTHING));
}

/* Those of `spellings` from low to high, where low is not negative. */
static term between(struct terms *terms, term spellings, long double low, long double high) {
    if (low > high || low > INT64_MAX) return TERM_NOTHING;
    if (low > 0) spellings = term_and(terms, spellings, above(terms, low, true));
    return high > INT64_MAX ? spellings
                            : term_and(terms, spellings, term_not(terms, above(terms, high, false)));
}

/* ---- Multiples ---- */

/* A fraction is a multiple only if it has just as many places as the divisor. */
static term multiples(struct terms *terms, struct divisor divisor) {
    term digit = term_range(terms, '0', '9'), zero = term_range(terms, '0', '0');
    term whole = term_repeat(terms, digit, 1, 15);
    int32_t n_places = MAX(-divisor.exponent, 0), n_zeros = MAX(divisor.exponent, 0);
    int32_t whole_divisor = divisor.significand;
    for (int32_t i = 0; i < n_places; i++) {
        if (whole_divisor % 2 == 0) whole_divisor /= 2;
        if (whole_divisor % 5 == 0) whole_divisor /= 5;
    }
    term integers =
        term_then(terms, term_multiple(terms, whole_divisor), term_repeat(terms, zero, n_zeros, n_zeros));
    integers = term_or(terms, zero, term_and(terms, whole, integers));
    if (n_places == 0) return integers;
    term places =
        term_then(terms, term_range(terms, '.', '.'), term_repeat(terms, digit, n_places, n_places));
    term fractions =
        term_and(terms, term_then(terms, whole, places), term_multiple(terms, divisor.significand));
    return term_or(terms, integers, fractions);
}

term numbers_term(struct terms *terms, const struct conjunction *all, bool only_integers) {
    long double low = find_least(all, 1, only_integers), high = -find_least(all, -1, only_integers);
    term spellings = pattern(terms, only_integers ? "0|[1-9]\\d*" : "(0|[1-9]\\d{0,17})(\\.\\d{1,20})?");
    bool has_divisor = false;
    for (size_t i = 0; i < all->n_members; i++) {
        struct divisor divisor;
        if (!divisor_read(json_object_get(all->members[i], "multipleOf"), &divisor)) continue;
        spellings = term_and(terms, spellings, multiples(terms, divisor));
        has_divisor = true;
    }
    if (only_integers && !has_divisor) {
        low = MAX(low, -INT64_MAX);
        high = MIN(high, INT64_MAX);
    }
    term positive = between(terms, spellings, MAX(low, 0), high);
    term negative = between(terms, spellings, MAX(-high, DBL_TRUE_MIN), -low);
    term numbers = term_or(terms, positive, term_then(terms, term_range(terms, '-', '-'), negative));
    /* An exponent keeps the sign, and nothing else. */
    bool bounds_only_sign =
        (isinf(low) || fabsl(low) <= DBL_TRUE_MIN) && (isinf(high) || fabsl(high) <= DBL_TRUE_MIN);
    if (only_integers || has_divisor || !bounds_only_sign) return numbers;
    return term_then(terms, numbers, pattern(terms, "([eE][+-]?\\d{1,2})?"));
}
