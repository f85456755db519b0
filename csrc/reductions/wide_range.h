// Weighted logsumexp of one row, for rows whose terms overflow or underflow in the vector kernel.
//
// Scalar double arithmetic, with each term's binary exponent held in an int. The terms are scaled
// by the largest |b| exp(a), where the vector kernel scales them by the largest exp(a).
#pragma once

#include "tile.h"

// The vector kernel takes |b| < 2^MAX_WEIGHT_EXPONENT, so that a sum of 2^63 terms is finite.
enum { MAX_WEIGHT_EXPONENT = FX_BITS == 32 ? 48 : 480 };

// Turns x into NaN where |weight| >= 2^MAX_WEIGHT_EXPONENT, which selects the scalar path.
FX_INLINE vec flag_large_weights(vec x, vec weight) {
    const real_bits exponent = 2 * REAL_EXPONENT_BIAS + 1 - MAX_WEIGHT_EXPONENT;
    return v_mul_add(v_mul(weight, v_set_bits(exponent << REAL_MANTISSA_BITS)), v_zero(), x);
}

// Underflow changes a term by at most 2^MAX_WEIGHT_EXPONENT times the smallest subnormal. From this
// |sum| up, all those changes together are below an eighth of its ULP.
FX_INLINE real compute_min_accurate_sum(int64_t row_length) {
    const double min_normal = FX_BITS == 32 ? 0x1p-126 : 0x1p-1022;
    return (real)row_length * (real)ldexp(min_normal, MAX_WEIGHT_EXPONENT + 4);
}

// ln(2) = LN2_DOUBLE + LN2_DOUBLE_ERROR
static const double LN2_DOUBLE = 0x1.62e42fefa39efp-1, LN2_DOUBLE_ERROR = 0x1.abc9e3b39803fp-56;

typedef struct {
    double logit, weight;
} weighted_term;

FX_INLINE weighted_term load_term(const reduction_tile *tile, int64_t row, int64_t index) {
    const fx_reduction_plan *plan = tile->plan;
#define LOAD(operand)                                                                              \
    load_real(plan->types[operand],                                                                \
              tile->data[operand] + row * plan->kept->strides[operand] +                           \
                  (plan->reduced_count == 1                                                        \
                       ? index * plan->reduced->strides[operand]                                   \
                       : compute_offset(index, plan->reduced, plan->reduced_count, operand)))
    return (weighted_term){LOAD(FX_INPUT), LOAD(FX_WEIGHTS)};
#undef LOAD
}

// Knuth's two-sum: returns a + b, and adds its rounding error to `error`.
FX_INLINE double add_compensated(double a, double b, double *error) {
    double sum = a + b, from_b = sum - a;
    *error += (a - (sum - from_b)) + (b - from_b);
    return sum;
}

// Finds the finite term of largest magnitude, to within a factor of 2, as its logit and its
// weight's exponent. Returns the sum of the terms that are infinite or NaN, or 0 if there are none.
static double find_largest_term(const reduction_tile *tile, int64_t row, double *logit,
                                int *exponent) {
    double nonfinite_sum = 0;
    *logit = -INFINITY, *exponent = 0;
    for (int64_t i = 0; i < tile->plan->row_length && !isnan(nonfinite_sum); i++) {
        weighted_term term = load_term(tile, row, i);
        if (term.weight == 0) continue;
        if (!isfinite(term.logit)) nonfinite_sum += term.weight * (term.logit < 0 ? 0 : term.logit);
        else if (!isfinite(term.weight)) nonfinite_sum += term.weight;
        else if (term.logit - *logit > (*exponent - ilogb(term.weight)) * LN2_DOUBLE)
            *logit = term.logit, *exponent = ilogb(term.weight);
    }
    return nonfinite_sum;
}

// The row's sum over exp(logit) 2^exponent. `error` receives its rounding error.
static double sum_scaled_terms(const reduction_tile *tile, int64_t row, double logit, int exponent,
                               double *error) {
    const double min_difference = -4096; // no ratio of weights compensates for a lower one
    double sum = 0, sum_error = 0;
    for (int64_t i = 0; i < tile->plan->row_length; i++) {
        weighted_term term = load_term(tile, row, i);
        double low = 0, difference = add_compensated(term.logit, -logit, &low);
        if (term.weight == 0 || !(difference > min_difference)) continue;
        double power = rint(difference / LN2_DOUBLE);
        double remainder = fma(power, -LN2_DOUBLE, difference) + (low - power * LN2_DOUBLE_ERROR);
        int weight_exponent;
        double mantissa = frexp(term.weight, &weight_exponent) * exp(remainder);
        double scaled = ldexp(mantissa, (int)power + weight_exponent - exponent);
        sum = add_compensated(sum, scaled, &sum_error);
    }
    *error = 0;
    return add_compensated(sum, sum_error, error);
}

FX_NOINLINE void compute_wide_range_row(const reduction_tile *tile, int64_t row, real *result,
                                        real *sign) {
    int exponent;
    double logit, sum = find_largest_term(tile, row, &logit, &exponent), log_sum = fabs(sum), error;
    if (sum == 0) {
        sum = sum_scaled_terms(tile, row, logit, exponent, &error);
        log_sum = sum == 0 ? -INFINITY
                           : fma(exponent, LN2_DOUBLE, logit) +
                                 (log(fabs(sum)) + (error / sum + exponent * LN2_DOUBLE_ERROR));
    }
    *result = sum < 0 && !tile->data[FX_SIGNS] ? NAN : (real)log_sum;
    *sign = sum < 0 ? -1 : sum > 0 ? 1 : (real)sum;
}
