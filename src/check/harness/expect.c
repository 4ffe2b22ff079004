#include "check/harness/expect.h"

#include <math.h>
#include <string.h>

/* Large outputs are compared through a host buffer of this size, which spares touching fresh pages. */
enum { PIECE_BYTES = 16 << 20 };

double unit_roundoff(enum tensor_type type) {
    return type == TYPE_BF16 ? 0x1p-8 : type == TYPE_F16 ? 0x1p-11 : 0x1p-24;
}

double rounding_error(enum tensor_type type, double value) {
    return fmax(unit_roundoff(type) * fabs(value), type == TYPE_F16 ? 0x1p-25 : 0x1p-126);
}

enum tensor_type operand_type(const struct backend *backend) {
    if (backend->math == IDEM_MATH_F16) return TYPE_F16;
    return backend->math == IDEM_MATH_BF16 || backend->math == IDEM_MATH_FP8 ? TYPE_BF16
                                                                             : backend->activation_type;
}

/* With 16-bit activations, rounding them outweighs all else. In f32 the sums do: they have up to a few
 * thousand terms, whose errors add as a random walk to some 32 roundings. */
double mixer_roundoff(const struct backend *backend) {
    return fmax(unit_roundoff(backend->activation_type), 32 * unit_roundoff(TYPE_F32));
}

struct miss {
    int row, column;
    double got, want, tolerance;
};

struct verdict {
    const struct rows *out;
    size_t n_values, n_misses;
    double worst_error, worst_share;
    struct miss first;
};

static void add_misses(struct verdict *verdict, const struct miss *miss, size_t n_misses) {
    const struct miss *first = &verdict->first;
    if (!verdict->n_misses || miss->row < first->row ||
        (miss->row == first->row && miss->column < first->column))
        verdict->first = *miss;
    verdict->n_misses += n_misses;
}

static void add(struct verdict *verdict, int row, int column, double want, double tolerance,
                double rounding) {
    double got = rows_at(verdict->out, row, column), error = fabs(got - want);
    verdict->n_values++;
    if (!(error <= tolerance + rounding))
        add_misses(verdict, &(struct miss){row, column, got, want, tolerance + rounding}, 1);
    if (error > verdict->worst_error) verdict->worst_error = error;
    /* Some output always uses up its rounding, so only the rest says how near a failure is. */
    double rest = error - rounding;
    if (rest > verdict->worst_share * tolerance) verdict->worst_share = rest / tolerance;
}

void verdict_add(struct verdict *verdict, int row, int column, double want, double tolerance) {
    add(verdict, row, column, want, tolerance, rounding_error(verdict->out->type, fabs(want) + tolerance));
}

void verdict_add_exact(struct verdict *verdict, int row, int column, double want) {
    add(verdict, row, column, round_to_type(verdict->out->type, (float)want), 0, 0);
}

struct court {
    struct judging judging;
    const struct rows *out;
    struct verdict *verdicts; /* [share] */
    float *scratch;           /* [thread][n_scratch] */
};

static void judge_share(void *context, int index, int thread) {
    const struct court *court = context;
    struct verdict verdict = {.out = court->out};
    float *scratch = court->scratch + (size_t)thread * court->judging.n_scratch;
    court->judging.judge(court->judging.context, index, scratch, &verdict);
    court->verdicts[index] = verdict;
}

/* A search of every row for its first bad column. */
struct search {
    const struct rows *got, *want; /* without `want`, bad means not finite */
    int *columns;                  /* [row]: the width if none is bad */
};

static int first_not_finite(const struct rows *rows, int row) {
    float values[256];
    for (int start = 0; start < rows->width; start += (int)COUNT_OF(values)) {
        int n_values = MIN((int)COUNT_OF(values), rows->width - start);
        rows_read(rows, row, start, n_values, values);
        for (int i = 0; i < n_values; i++)
            if (!isfinite(values[i])) return start + i;
    }
    return rows->width;
}

static int first_different(const struct rows *got, const struct rows *want, int row) {
    const uint8_t *a = got->host + (size_t)row * got->row_bytes,
                  *b = want->host + (size_t)row * got->row_bytes;
    if (memcmp(a, b, type_bytes(got->type, (size_t)got->width)) == 0) return got->width;
    size_t byte = 0;
    while (a[byte] == b[byte]) byte++;
    return (int)(byte / type_bytes(got->type, 1));
}

static void search_row(void *context, int row, int thread) {
    const struct search *search = context;
    (void)thread;
    search->columns[row] =
        search->want ? first_different(search->got, search->want, row) : first_not_finite(search->got, row);
}

static bool find_bad(struct trial *trial, const struct rows *got, const struct rows *want, int *row,
                     int *column) {
    struct search search = {got, want, trial_host(trial, (size_t)got->n_rows, sizeof(int))};
    pool_run(trial->backend->pool, search_row, &search, got->n_rows);
    for (*row = 0; *row < got->n_rows; ++*row) {
        *column = search.columns[*row];
        if (*column < got->width) return true;
    }
    return false;
}

void expect_near(struct trial *trial, const char *what, struct rows *out, struct judging judging) {
    struct pool *pool = trial->backend->pool;
    rows_fetch(trial, out);
    const struct holding *mark = trial->holdings;
    struct court court = {.judging = judging, .out = out};
    court.verdicts = trial_host(trial, (size_t)judging.n_shares, sizeof *court.verdicts);
    court.scratch = trial_host(trial, (size_t)pool_size(pool) * judging.n_scratch, sizeof(float));
    pool_run(pool, judge_share, &court, judging.n_shares);

    struct verdict total = {0};
    for (const struct verdict *v = court.verdicts; v < court.verdicts + judging.n_shares; v++) {
        if (v->n_misses) add_misses(&total, &v->first, v->n_misses);
        total.n_values += v->n_values;
        trial->worst_error = fmax(trial->worst_error, v->worst_error);
        trial->worst_share = fmax(trial->worst_share, v->worst_share);
    }
    const struct miss *miss = &total.first;
    if (total.n_misses)
        trial_fail(trial, "%s: row %d, column %d is %.9g, not %.9g within %.2g (%zu of %zu values are off)",
                   what, miss->row, miss->column, miss->got, miss->want, miss->tolerance, total.n_misses,
                   total.n_values);
    int row, column;
    if (find_bad(trial, out, NULL, &row, &column))
        trial_fail(trial, "%s: row %d, column %d is %g", what, row, column, rows_at(out, row, column));
    trial->n_measured += total.n_values;
    trial_release(trial, mark);
}

void expect_same(struct trial *trial, const char *what, const struct rows *got, const struct rows *want,
                 int first_row) {
    const struct holding *mark = trial->holdings;
    int piece_rows = MIN(got->n_rows, (int)CEIL_DIV(PIECE_BYTES, got->row_bytes));
    uint8_t *host = trial_host(trial, (size_t)piece_rows, got->row_bytes);
    for (int start = 0; start < got->n_rows; start += piece_rows) {
        struct rows piece = rows_slice(got, start, MIN(piece_rows, got->n_rows - start));
        struct rows wanted = rows_slice(want, first_row + start, piece.n_rows);
        piece.host = host;
        rows_fetch(trial, &piece);
        int row, column;
        if (find_bad(trial, &piece, &wanted, &row, &column))
            trial_fail(trial, "%s: the bits moved: row %d, column %d is %.9g, and was %.9g", what,
                       first_row + start + row, column, rows_at(&piece, row, column),
                       rows_at(&wanted, row, column));
    }
    trial->n_identical += (size_t)got->n_rows * (size_t)got->width;
    trial_release(trial, mark);
}

void expect_spoilt(struct trial *trial, const char *what, struct rows *got, const struct rows *want,
                   int first_row) {
    rows_fetch(trial, got);
    for (int row = 0; row < got->n_rows; row++) {
        bool spoilt = row >= first_row && row_is_spoilt(row);
        int column = spoilt ? 0 : first_different(got, want, row);
        while (spoilt && column < got->width && isnan(rows_at(got, row, column))) column++;
        if (column < got->width)
            trial_fail(trial, "%s: %s row %d, column %d is %.9g, not %.9g", what, spoilt ? "spoilt" : "sound",
                       row, column, rows_at(got, row, column), spoilt ? NAN : rows_at(want, row, column));
        if (!spoilt) trial->n_identical += (size_t)got->width;
    }
}
