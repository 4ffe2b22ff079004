/* Bicubic resizing of bytes: the width first and then the height, each with weights in fixed point. */
#include <math.h>
#include <stdlib.h>

#include "image/raster.h"

enum { MAX_SHIFT = 22, RUN_BYTES = 16 };

struct taps {
    int first, count;
};

/* From n_in samples to n_out. */
struct filter {
    double step, stretch;
    int n_in, max_taps, shift;
    struct taps *taps; /* [n_out] */
    int16_t *weights;  /* [n_out][max_taps], times 2^shift */
};

static double cubic(double x) {
    x = fabs(x);
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

static struct taps weigh(const struct filter *filter, int index, double *weights) {
    double centre = (index + 0.5) * filter->step, reach = 2 * filter->stretch, sum = 0;
    int first = MAX((int)(centre - reach + 0.5), 0);
    int count = MIN((int)(centre + reach + 0.5), filter->n_in) - first;
    for (int i = 0; i < count; i++) {
        weights[i] = cubic((first + i - centre + 0.5) * (1 / filter->stretch));
        sum += weights[i];
    }
    for (int i = 0; i < count; i++) weights[i] /= sum;
    return (struct taps){first, count};
}

/* False if memory ran out. Free it then too. */
static bool make_filter(struct filter *filter, int n_in, int n_out) {
    double step = (double)n_in / n_out, largest = 0;
    *filter =
        (struct filter){step, fmax(step, 1), n_in, (int)ceil(4 * fmax(step, 1)) + 1, .shift = MAX_SHIFT};
    size_t n_weights = (size_t)n_out * (size_t)filter->max_taps;
    double *exact = calloc(n_weights, sizeof *exact);
    filter->taps = malloc((size_t)n_out * sizeof *filter->taps);
    filter->weights = malloc(n_weights * sizeof *filter->weights);
    bool is_made = exact && filter->taps && filter->weights;
    for (int i = 0; is_made && i < n_out; i++)
        filter->taps[i] = weigh(filter, i, exact + (size_t)i * filter->max_taps);
    for (size_t i = 0; is_made && i < n_weights; i++) largest = fmax(largest, exact[i]);
    while (round(ldexp(largest, filter->shift)) > INT16_MAX) filter->shift--;
    for (size_t i = 0; is_made && i < n_weights; i++)
        filter->weights[i] = (int16_t)round(ldexp(exact[i], filter->shift));
    free(exact);
    return is_made;
}

static uint8_t to_byte(int32_t sum, int shift) {
    sum = (sum + (1 << (shift - 1))) >> shift;
    return (uint8_t)MIN(MAX(sum, 0), 255);
}

static void filter_across(const struct filter *filter, const struct raster *in, const struct raster *out) {
    uint8_t *to = out->rgb;
    for (int y = 0; y < out->height; y++) {
        for (int x = 0; x < out->width; x++) {
            const uint8_t *from = in->rgb + ((size_t)y * in->width + filter->taps[x].first) * 3;
            const int16_t *weights = filter->weights + (size_t)x * filter->max_taps;
            int32_t red = 0, green = 0, blue = 0;
            for (int i = 0; i < filter->taps[x].count; i++, from += 3) {
                red += weights[i] * from[0];
                green += weights[i] * from[1];
                blue += weights[i] * from[2];
            }
            *to++ = to_byte(red, filter->shift);
            *to++ = to_byte(green, filter->shift);
            *to++ = to_byte(blue, filter->shift);
        }
    }
}

static void filter_down(const struct filter *filter, const struct raster *in, const struct raster *out) {
    size_t row_bytes = (size_t)out->width * 3;
    int shift = filter->shift;
    for (int y = 0; y < out->height; y++) {
        const int16_t *weights = filter->weights + (size_t)y * filter->max_taps;
        for (size_t at = 0; at < row_bytes; at += RUN_BYTES) {
            const uint8_t *from = in->rgb + filter->taps[y].first * row_bytes + at;
            int32_t sums[RUN_BYTES] = {0};
            for (int i = 0; i < filter->taps[y].count; i++, from += row_bytes)
                for (int j = 0; j < RUN_BYTES; j++) sums[j] += weights[i] * from[j];
            for (int j = 0; j < RUN_BYTES; j++) out->rgb[y * row_bytes + at + j] = to_byte(sums[j], shift);
        }
    }
}

/* At most one side changes. */
static idem_status resize_side(struct raster *raster, int width, int height, idem_error *err) {
    bool is_across = width != raster->width;
    if (!is_across && height == raster->height) return IDEM_OK;
    struct filter filter;
    struct raster resized = {.width = width, .height = height, .rgb = malloc((size_t)width * height * 3)};
    bool has_memory =
        make_filter(&filter, is_across ? raster->width : raster->height, is_across ? width : height) &&
        resized.rgb;
    if (has_memory) (is_across ? filter_across : filter_down)(&filter, raster, &resized);
    free(filter.taps);
    free(filter.weights);
    free(raster->rgb);
    raster->rgb = resized.rgb;
    raster->width = width;
    raster->height = height;
    return has_memory ? IDEM_OK : FAIL_NO_MEMORY(err, "an image");
}

idem_status raster_resize(struct raster *raster, int width, int height, idem_error *err) {
    TRY(resize_side(raster, width, raster->height, err));
    return resize_side(raster, width, height, err);
}
