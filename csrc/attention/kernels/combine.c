// Merges the partial results of splits, and normalizes them into the output and the lse.
#include "attention/kernel.h"
#include "simd/convert.h"

#include <tgmath.h>

// At least float64.
typedef __typeof__((real)0 + 0.0) wide_real;

// With wide terms, a row whose maximum exceeds this is recomputed. In float64, another
// score may have overflowed between its terms.
#define MAX_RELIABLE_SCORE (FX_BITS == 32 ? FX_MAX_FLOAT32_WIDE_SCORE : 0x1p1000)

// Whether each output either comes from a non-finite value, or is too small to overflow in a merge.
static bool is_partial_in_range(const real *partial, const fx_problem *problem) {
    const bool has_nonfinite_values =
        partial[fx_get_partial_length(problem) + FX_HAS_NONFINITE_VALUES];
    int out_of_range = 0;
    for (int i = 0; i < problem->value_size; i++)
        out_of_range |=
            !(fabs(partial[i]) < REAL_MAX / 2 || (has_nonfinite_values && !isfinite(partial[i])));
    return !out_of_range;
}

static void merge(const fx_work_tile *tile, void *partials, const void *other_partials) {
    const fx_problem *problem = tile->problem;
    const int length = fx_get_partial_length(problem), lanes = v_lanes();
    for (int row = 0; row < tile->row_count; row++) {
        real *own = (real *)partials + row * length;
        const real *other = (const real *)other_partials + row * length;
        const wide_real max_difference =
            ((wide_real)own[length + FX_ROW_MAX] - other[length + FX_ROW_MAX]) *
            problem->deferred_scale;
        const real rescale_factor = (real)exp(-fabs(max_difference));
        const real own_factor = max_difference < 0 ? rescale_factor : 1;
        const real other_factor = max_difference < 0 ? 1 : rescale_factor;
        const bool has_nonfinite_values =
            own[length + FX_HAS_NONFINITE_VALUES] || other[length + FX_HAS_NONFINITE_VALUES];
        const bool is_in_range = !has_nonfinite_values || (is_partial_in_range(own, problem) &&
                                                           is_partial_in_range(other, problem));
        for (int i = 0; i < problem->value_size; i += lanes) {
            const int count = (int)fx_min(lanes, problem->value_size - i);
            const vec x = v_load_partial(own + i, count), y = v_load_partial(other + i, count);
            vec sum = v_mul_add(y, v_set(other_factor), v_mul(x, v_set(own_factor)));
            // A factor of 0 would turn an infinite value into NaN.
            if (has_nonfinite_values) sum = v_select(v_equal(sum, sum), sum, v_add(x, y));
            v_store_partial(own + i, sum, count);
        }
        own[length + FX_HAS_NONFINITE_VALUES] = has_nonfinite_values && is_in_range;
        if (max_difference < 0) own[length + FX_ROW_MAX] = other[length + FX_ROW_MAX];
        own[length + FX_ROW_SUM] =
            own[length + FX_ROW_SUM] * own_factor + other[length + FX_ROW_SUM] * other_factor;
    }
}

// Returns `checksum`, made NaN in the lanes whose quotient is not finite. A reciprocal's extra
// rounding is lost in a 16-bit result.
FX_INLINE vec store_quotients(fx_type type, char *to, const real *from, vec divisor, vec reciprocal,
                              int count, vec checksum) {
    vec x = v_load_partial(from, count);
    x = fx_get_type_size(type) == 2 ? v_mul(x, reciprocal) : v_div(x, divisor);
    v_store_as(type, to, x, count);
    return v_mul_add(x, v_zero(), checksum);
}

// Both of these return whether the row is finite.
FX_INLINE bool write_contiguous_row(fx_type type, char *to, const real *from, real row_sum,
                                    int size) {
    const int lanes = v_lanes(), type_size = fx_get_type_size(type);
    const vec divisor = v_set(row_sum), reciprocal = v_set(1 / row_sum);
    vec checksum = v_zero();
    ptrdiff_t i = 0;
    for (; i + lanes <= size; i += lanes)
        checksum = store_quotients(type, to + i * type_size, from + i, divisor, reciprocal, lanes,
                                   checksum);
    if (i < size)
        checksum = store_quotients(type, to + i * type_size, from + i, divisor, reciprocal,
                                   size - (int)i, checksum);
    return !v_any(v_test_bits(checksum, v_set_bits(~REAL_SIGN_BIT)));
}

FX_NOINLINE bool write_strided_row(const fx_layout *out, char *to, const real *from, real row_sum,
                                   int size) {
    const bool uses_reciprocal = FX_BITS == 32 && fx_get_type_size(out->type) == 2;
    bool is_finite = true;
    for (int i = 0; i < size; i++) {
        const real x = uses_reciprocal ? from[i] * (1 / row_sum) : from[i] / row_sum;
        store_real(out->type, to + i * out->column, x);
        is_finite &= isfinite(x) != 0;
    }
    return is_finite;
}

// Writes log(exp(row_max) * row_sum + exp(sink)), whole or as row_max and a remainder.
static void write_lse(const fx_work_tile *tile, ptrdiff_t offset, wide_real row_max,
                      wide_real row_sum, wide_real sink) {
    wide_real log_sum = row_sum == 0 ? 0 : log(row_sum);
    if (row_sum == 0) row_max = sink;
    else if (isnan(row_sum)) row_max = row_sum;
    else if (sink != -INFINITY) {
        const wide_real excess = sink - row_max - log_sum;
        if (excess > 0) row_max = sink, log_sum = 0;
        log_sum += log1p(exp(-fabs(excess)));
    }
    const fx_sequence *sequence = tile->sequence;
    if (sequence->row_max) *(double *)(sequence->row_max + offset) = (double)row_max;
    else log_sum += row_max;
    if (tile->problem->lse.type == FX_FLOAT64)
        *(double *)(sequence->lse + offset) = (double)log_sum;
    else *(float *)(sequence->lse + offset) = (float)log_sum;
}

// Adds the sinks to the divisors, and writes the pending rows' lse.
static void finish_denominators(const fx_work_tile *tile, const real *partials,
                                const bool *is_pending, real *divisors) {
    const fx_problem *problem = tile->problem;
    const double *sinks = problem->params->sinks;
    const int length = fx_get_partial_length(problem);
    fx_row_cursor cursor = fx_seek_row(tile, 0);
    for (int row = 0; row < tile->row_count; row++, fx_advance_row(&cursor), partials += length) {
        const wide_real row_max = partials[length + FX_ROW_MAX] * problem->deferred_scale;
        const wide_real row_sum = partials[length + FX_ROW_SUM];
        if (sinks && row_sum != 0)
            divisors[row] = (real)(divisors[row] + exp(sinks[cursor.head] - row_max));
        if (tile->sequence->lse && is_pending[row])
            write_lse(tile, fx_get_row_offset(&problem->lse, &cursor), row_max, row_sum,
                      sinks ? sinks[cursor.head] : -INFINITY);
    }
}

FX_INLINE void write_rows(fx_type type, const fx_work_tile *tile, const real *partials,
                          const real *divisors, fx_pending_rows *pending) {
    const fx_layout out = tile->problem->out;
    const int length = fx_get_partial_length(tile->problem), size = tile->problem->value_size;
    const bool is_contiguous = out.type == type && out.column == fx_get_type_size(type);
    char *base = tile->sequence->out;
    pending->any_pending = pending->any_value_failure = false;
    fx_row_cursor cursor = fx_seek_row(tile, 0);
    for (int row = 0, row_count = tile->row_count; row < row_count;
         row++, fx_advance_row(&cursor), partials += length) {
        if (!pending->is_pending[row]) continue;
        char *to = base + fx_get_row_offset(&out, &cursor);
        const bool is_finite =
            FX_UNLIKELY(!is_contiguous)
                ? write_strided_row(&tile->problem->out, to, partials, divisors[row], size)
                : write_contiguous_row(type, to, partials, divisors[row], size);
        pending->is_pending[row] =
            !(is_finite || partials[length + FX_HAS_NONFINITE_VALUES]) || !isfinite(divisors[row]);
        if (FX_UNLIKELY(pending->is_pending[row])) {
            pending->any_pending = true;
            pending->any_value_failure |= isfinite(divisors[row]) != 0;
        }
    }
}

static void write_output(const fx_work_tile *tile, const void *partials, fx_pending_rows *pending) {
    const fx_problem *problem = tile->problem;
    const int length = fx_get_partial_length(problem);
    const bool checks_magnitude = problem->has_wide_terms && !tile->allows_infinite_scores;
    real divisors[FX_MAX_TILE_ROWS];
    for (int row = 0; row < tile->row_count; row++) {
        const real *end = (const real *)partials + (row + 1) * length;
        const real row_max = end[FX_ROW_MAX], row_sum = end[FX_ROW_SUM];
        // A row that sees no key has an accumulator of 0.
        divisors[row] = row_sum == 0 ? 1 : row_sum;
        if (checks_magnitude && row_sum != 0 && fabs(row_max) > MAX_RELIABLE_SCORE)
            divisors[row] = NAN;
    }
    if (problem->params->sinks || tile->sequence->lse)
        finish_denominators(tile, partials, pending->is_pending, divisors);
    fx_type vector_type = is_vector_type(problem->out.type) ? problem->out.type : REAL_TYPE;
    DISPATCH_VECTOR_TYPE(vector_type, write_rows, tile, partials, divisors, pending);
}

const fx_combine_kernel FX_SYMBOL(combine) = {merge, write_output};
