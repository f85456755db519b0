// Checks each vector operation against plain C, for one FX_SIMD_HEADER and FX_BITS.
// Prints the lane count and each failed check. Exits with 1 if any check failed.
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "simd/convert.h"

#define FOR_EACH_LANE for (int i = 0; i < v_lanes(); i++)
#define EXPECT(condition) record_check(condition, __LINE__, #condition)

// `expected` is an expression of the lane index i.
#define EXPECT_LANES(vector, expected)                                                             \
    do {                                                                                           \
        real actual[V_MAX_LANES];                                                                  \
        v_store(actual, vector);                                                                   \
        FOR_EACH_LANE                                                                              \
            record_check(is_same(actual[i], expected), __LINE__, #vector);                         \
    } while (0)
#define EXPECT_BITS(vector, expected)                                                              \
    do {                                                                                           \
        real_bits actual[V_MAX_LANES];                                                             \
        v_store((real *)actual, vector);                                                           \
        FOR_EACH_LANE                                                                              \
            record_check(actual[i] == (real_bits)(expected), __LINE__, #vector);                   \
    } while (0)
#define EXPECT_MASK(mask, expected)                                                                \
    EXPECT_LANES(v_select(mask, v_set(1), v_zero()), (expected) ? 1 : 0)

#if FX_BITS == 32
#define REFERENCE_FMA fmaf
#else
#define REFERENCE_FMA fma
#endif

enum { TRIAL_COUNT = 300, MAX_REPORTS = 20, SENTINEL = 0xa5 };

static int failure_count;
static char *guard_page; // inaccessible, after a page that is accessible

static void record_check(bool passed, int line, const char *expression) {
    if (!passed && failure_count++ < MAX_REPORTS) printf("line %d failed: %s\n", line, expression);
}

static real_bits get_bits(real x) {
    real_bits bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

// Distinguishes the signs of zero, but not one NaN from another.
static bool is_same(real a, real b) { return isnan(a) ? isnan(b) : get_bits(a) == get_bits(b); }

static real draw_finite(void) { return (real)ldexp(drand48() - 0.5, (int)(lrand48() % 12)); }

static real draw_value(void) {
    const real tiny = 1 / REAL_MAX; // subnormal
    const real special[] = {0, -0.0, 1, -1, INFINITY, -INFINITY, NAN, REAL_MAX, tiny, -tiny};
    return lrand48() % 3 ? draw_finite() : special[lrand48() % FX_LENGTH(special)];
}

static void check_arithmetic(const real *a, const real *b, const real *c) {
    vec x = v_load(a), y = v_load(b), z = v_load(c);
    EXPECT_LANES(v_zero(), 0);
    EXPECT_LANES(v_set(v_load_scalar(a)), a[0]);
    EXPECT_LANES(v_load_once(a), a[i]);
    for (int distance = 1; v_lanes() % (2 * distance) == 0; distance *= 2)
        EXPECT_LANES(v_swap_lanes(x, distance), a[i ^ distance]);
    EXPECT_LANES(v_add(x, y), a[i] + b[i]);
    EXPECT_LANES(v_sub(x, y), a[i] - b[i]);
    EXPECT_LANES(v_mul(x, y), a[i] * b[i]);
    EXPECT_LANES(v_div(x, y), a[i] / b[i]);
    EXPECT_LANES(v_floor(x), floor(a[i]));
    EXPECT_LANES(v_abs(x), fabs(a[i]));
    EXPECT_LANES(v_clamp(x, -2, 3), a[i] < -2 ? -2 : a[i] > 3 ? 3 : a[i]);
    EXPECT_LANES(v_fma(x, y, z), REFERENCE_FMA(a[i], b[i], c[i]));
    // The product's rounding error, which only a fused operation finds.
    EXPECT_LANES(v_fma(x, y, v_mul(v_mul(x, y), v_set(-1))),
                 REFERENCE_FMA(a[i], b[i], -(a[i] * b[i])));
    EXPECT_LANES(v_mul_add(x, y, z),
                 V_MAX_LANES == 1 ? a[i] * b[i] + c[i] : REFERENCE_FMA(a[i], b[i], c[i]));
    const real coefficients[] = {1, 2, 3};
    EXPECT_LANES(v_polynomial(x, coefficients, 3),
                 REFERENCE_FMA(REFERENCE_FMA(3, a[i], 2), a[i], 1));

    real min[V_MAX_LANES], max[V_MAX_LANES];
    v_store(min, v_min(x, y));
    v_store(max, v_max(x, y));
    FOR_EACH_LANE {
        if (isnan(b[i])) EXPECT(isnan(min[i]) && isnan(max[i]));
        else if (isnan(a[i]))
            EXPECT((isnan(min[i]) || min[i] == b[i]) && (isnan(max[i]) || max[i] == b[i]));
        else EXPECT(min[i] == fmin(a[i], b[i]) && max[i] == fmax(a[i], b[i]));
    }
}

static void check_bits_and_masks(const real *a, const real *b) {
    vec x = v_load(a), y = v_load(b);
    EXPECT_BITS(v_set_bits(get_bits(a[0])), get_bits(a[0]));
    EXPECT_BITS(v_and(x, y), get_bits(a[i]) & get_bits(b[i]));
    EXPECT_BITS(v_or(x, y), get_bits(a[i]) | get_bits(b[i]));
    EXPECT_BITS(v_xor(x, y), get_bits(a[i]) ^ get_bits(b[i]));
    for (int shift = 0; shift < FX_BITS; shift++) {
        EXPECT_BITS(v_shift_left(x, shift), get_bits(a[i]) << shift);
        EXPECT_BITS(v_shift_right(x, shift), get_bits(a[i]) >> shift);
        EXPECT_MASK(v_test_bits(x, v_set_bits((real_bits)1 << shift)), get_bits(a[i]) >> shift & 1);
    }
    EXPECT_MASK(v_less(x, y), a[i] < b[i]);
    EXPECT_MASK(v_equal(x, y), a[i] == b[i]);
    EXPECT_LANES(v_select(v_less(x, y), x, y), a[i] < b[i] ? a[i] : b[i]);
}

#if V_HAS_INTEGER_OPS
// The maximum of each `width` bits. `bias` is the sign bit for a signed comparison, or 0.
static real_bits compute_field_maxima(real a, real b, int width, uint32_t bias) {
    real_bits result = 0, mask = ((uint64_t)1 << width) - 1;
    for (int shift = 0; shift < FX_BITS; shift += width) {
        real_bits x = get_bits(a) >> shift & mask, y = get_bits(b) >> shift & mask;
        result |= ((x ^ bias) > (y ^ bias) ? x : y) << shift;
    }
    return result;
}
#endif

static void check_integer_operations(const real *a, const real *b) {
#if V_HAS_INTEGER_OPS
    vec x = v_load(a), y = v_load(b);
    EXPECT_BITS(v_add_bits(x, y), get_bits(a[i]) + get_bits(b[i]));
    EXPECT_BITS(v_sub_bits(x, y), get_bits(a[i]) - get_bits(b[i]));
    EXPECT_BITS(v_max_uint16(x, y), compute_field_maxima(a[i], b[i], 16, 0));
    EXPECT_BITS(v_max_uint32(x, y), compute_field_maxima(a[i], b[i], 32, 0));
    EXPECT_BITS(v_max_int32(x, y), compute_field_maxima(a[i], b[i], 32, 0x80000000));
#if FX_BITS == 32
    const real_bits table[] = {0x3f800000, 1, 0xffffffff, 0x80000000};
    EXPECT_BITS(v_lookup4(table, x), table[get_bits(a[i]) % 4]);
    real quarters[V_LANES];
    FOR_EACH_LANE
        quarters[i] = (real)(mrand48() % 4000) / 4;
    EXPECT_BITS(v_round_to_int32(v_load(quarters)), lrintf(quarters[i]));
#endif
#endif
}

// Each lane alone must be able to decide the result.
static void check_mask_reductions(void) {
    EXPECT(!v_any(v_less(v_zero(), v_zero())) && v_all_less(v_zero(), v_set(1)));
    FOR_EACH_LANE {
        real values[V_MAX_LANES] = {0};
        values[i] = 1;
        EXPECT(v_any(v_less(v_zero(), v_load(values))));
        EXPECT(!v_all_less(v_load(values), v_set(1)));
        values[i] = NAN;
        EXPECT(!v_all_less(v_load(values), v_set(1)));
    }
}

static void check_horizontal_operations(void) {
    real rows[4][V_MAX_LANES], expected[4] = {0}, sums[4], max = -INFINITY;
    for (int row = 0; row < 4; row++) // integers, whose sum is exact in any order
        FOR_EACH_LANE
            expected[row] += rows[row][i] = floor(draw_finite());
    FOR_EACH_LANE
        max = fmax(max, rows[0][i]);
    EXPECT(v_reduce_sum(v_load(rows[0])) == expected[0]);
    EXPECT(v_reduce_max(v_load(rows[0])) == max);
    EXPECT(v_fold(v_load(rows[0])) == expected[0]);
    v_store_sums(sums, v_load(rows[0]), v_load(rows[1]), v_load(rows[2]), v_load(rows[3]));
    for (int row = 0; row < 4; row++) EXPECT(sums[row] == expected[row]);

    // The reductions give the same bits in every layout only if these two sum in the same order.
    real matrix[V_MAX_LANES * 4];
    for (int row = 0; row < 4; row++)
        FOR_EACH_LANE
            matrix[i * 4 + row] = rows[row][i] = draw_finite();
    v_fold_rows(matrix, 4);
    for (int row = 0; row < 4; row++) EXPECT(v_fold(v_load(rows[row])) == matrix[row]);
}

static void check_permutations(void) {
    const int lanes = v_lanes();
    real matrix[V_MAX_LANES * V_MAX_LANES];
    for (int i = 0; i < lanes * lanes; i++) matrix[i] = i;
#ifdef V_LANES
    EXPECT(lanes == V_LANES);
    vec rows[V_LANES];
    FOR_EACH_LANE
        rows[i] = v_load(matrix + i * lanes);
    v_transpose(rows);
    for (int row = 0; row < lanes; row++) EXPECT_LANES(rows[row], i * lanes + row);
#else
    real transposed[V_MAX_LANES * V_MAX_LANES];
    FOR_EACH_LANE
        v_store_strided(transposed + i, lanes, v_load(matrix + i * lanes));
    for (int row = 0; row < lanes; row++)
        EXPECT_LANES(v_load(transposed + row * lanes), i * lanes + row);
#endif
#ifdef v_permute
    real_bits indices[V_LANES];
    FOR_EACH_LANE
        indices[i] = lrand48();
    EXPECT_LANES(v_permute(v_load(matrix), v_load((real *)indices)), indices[i] % lanes);
#endif
}

static void check_nonzero_bytes(void) {
    uint8_t *bytes = (uint8_t *)guard_page - 32;
    uint32_t expected = (uint32_t)mrand48();
    for (int i = 0; i < 32; i++) bytes[i] = (expected >> i & 1) << lrand48() % 8;
    EXPECT(v_nonzero_bytes(bytes) == expected);
}

static void check_streaming_store(const real *a) {
    real *aligned = (real *)guard_page - v_lanes();
    v_stream(aligned, v_load(a));
    v_stream_fence();
    EXPECT_LANES(v_load(aligned), a[i]);
}

// Every element count, at the end of a page: an access beyond `count` faults.
static void check_partial_access(fx_type type, vec (*load)(fx_type, const void *, int),
                                 void (*store)(fx_type, void *, vec, int)) {
    const int size = fx_get_type_size(type);
    real values[V_MAX_LANES];
    FOR_EACH_LANE
        values[i] = i + 1;
    for (int count = 1; count <= v_lanes(); count++) {
        char *first = guard_page - count * size;
        memset(first - 1, SENTINEL, count * size + 1);
        store(type, first, v_load(values), count);
        EXPECT((uint8_t)first[-1] == SENTINEL);
        for (int i = 0; i < count; i++) EXPECT(load_real(type, first + i * size) == i + 1);
        EXPECT_LANES(load(type, first, count), i < count ? i + 1 : 0);
    }
}

static vec load_partial(fx_type type, const void *from, int count) {
    return v_load_partial(from, count);
}
static void store_partial(fx_type type, void *to, vec x, int count) {
    v_store_partial(to, x, count);
}
static vec load_as(fx_type type, const void *from, int count) {
    return v_load_as(type, from, count);
}
static void store_as(fx_type type, void *to, vec x, int count) { v_store_as(type, to, x, count); }

#if FX_BITS == 32
// The magnitude of a 16-bit encoding. Infinity's encoding gives the next power of two.
static double decode_magnitude(int encoding, int mantissa_bits) {
    const int bias = (1 << (14 - mantissa_bits)) - 1, one = 1 << mantissa_bits;
    const int exponent = encoding >> mantissa_bits, mantissa = encoding % one;
    return ldexp(exponent ? one + mantissa : mantissa,
                 (exponent ? exponent : 1) - bias - mantissa_bits);
}

static void check_rounding(fx_type type, const real *values, const uint16_t *expected) {
    uint16_t actual[V_MAX_LANES];
    if (type == FX_FLOAT16) v_store_f16(actual, v_load(values), v_lanes());
    else v_store_bf16(actual, v_load(values), v_lanes());
    FOR_EACH_LANE
        EXPECT(actual[i] == expected[i]);
#ifdef v_pack_bf16
    if (type != FX_BFLOAT16) return;
    EXPECT_BITS(v_pack_bf16(v_load(values), v_set(1)), 0x3f800000u | expected[i]);
    EXPECT_BITS(v_pack_bf16(v_set(1), v_load(values)), (uint32_t)expected[i] << 16 | 0x3f80);
#endif
}

// Loads every encoding, and stores each finite one and the values around the midpoint above it.
static void check_conversions(fx_type type, int mantissa_bits) {
    const int infinity = 0x7fff >> mantissa_bits << mantissa_bits;
    for (int first = 0; first < 0x10000; first += v_lanes()) {
        uint16_t encodings[V_MAX_LANES], expected[4][V_MAX_LANES] = {0};
        real decoded[V_MAX_LANES], values[4][V_MAX_LANES] = {0};
        FOR_EACH_LANE {
            const int encoding = encodings[i] = (uint16_t)(first + i),
                      magnitude = encoding & 0x7fff;
            const real sign = encoding >> 15 ? -1 : 1;
            decoded[i] = magnitude == infinity ? sign * INFINITY : NAN;
            if (magnitude >= infinity) continue;
            const double low = decode_magnitude(magnitude, mantissa_bits);
            const real midpoint = sign * (low + decode_magnitude(magnitude + 1, mantissa_bits)) / 2;
            values[0][i] = decoded[i] = sign * low, expected[0][i] = encoding;
            values[1][i] = nextafterf(midpoint, 0), expected[1][i] = encoding;
            values[2][i] = midpoint, expected[2][i] = encoding + encoding % 2;
            values[3][i] = nextafterf(midpoint, sign * INFINITY), expected[3][i] = encoding + 1;
        }
        if (type == FX_FLOAT16) EXPECT_LANES(v_load_f16(encodings, v_lanes()), decoded[i]);
        else EXPECT_LANES(v_load_bf16(encodings, v_lanes()), decoded[i]);
        for (int j = 0; j < 4; j++) check_rounding(type, values[j], expected[j]);
    }
    // Rounding must not carry a NaN's payload into infinity or zero.
    const uint32_t nonfinite[] = {0x7f800000, 0xff800000, 0x7f800001, 0x7fffffff, 0xffffffff};
    for (int j = 0; j < FX_LENGTH(nonfinite); j++) {
        uint16_t stored[V_MAX_LANES];
        v_store_as(type, stored, v_set_bits(nonfinite[j]), v_lanes());
        EXPECT_LANES(v_load_as(type, stored, v_lanes()), fx_bits_to_float(nonfinite[j]));
    }
}
#endif

static void check_exp_instructions(const real *a) {
#if V_HAS_SCALEF
    real powers[V_LANES], table[16], fractions[V_LANES];
    real_bits indices[V_LANES];
    for (int i = 0; i < 16; i++) table[i] = 100 + i;
    FOR_EACH_LANE {
        powers[i] = (real)(mrand48() % (10 * REAL_EXPONENT_BIAS)) / 8; // overflows and underflows
        indices[i] = lrand48();
    }
    vec x = v_load(a), power = v_load(powers);
    EXPECT_LANES(v_lookup(table, v_load((real *)indices)), 100 + indices[i] % 16);
    EXPECT_LANES(v_scalef(x, power), ldexp(a[i], (int)floor(powers[i])));
    EXPECT_LANES(v_scalef_or_zero(x, power, -9),
                 powers[i] < -9 ? 0 : ldexp(a[i], (int)floor(powers[i])));
    v_store(fractions, v_fraction(power));
    FOR_EACH_LANE
        EXPECT(fractions[i] == powers[i] - floor(powers[i]));
    EXPECT_LANES(v_abs(v_fraction(v_set(-INFINITY))), 0);
#elif V_HAS_FEXPA
    real powers[V_MAX_LANES];
    FOR_EACH_LANE
        powers[i] = (real)(mrand48() % (64 * (REAL_EXPONENT_BIAS - 1))) / 64;
    EXPECT_LANES(v_fexpa(v_add(v_load(powers), v_set(FEXPA_ROUNDER))), exp2l(powers[i]));
#endif
}

int main(void) {
    const long page_size = sysconf(_SC_PAGESIZE);
    char *pages =
        mmap(NULL, 2 * page_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED || mprotect(pages + page_size, page_size, PROT_NONE)) abort();
    guard_page = pages + page_size;
    srand48(0);
    printf("%d lanes\n", v_lanes());

    for (int trial = 0; trial < TRIAL_COUNT; trial++) {
        real a[V_MAX_LANES], b[V_MAX_LANES], c[V_MAX_LANES];
        FOR_EACH_LANE
            a[i] = draw_value(), b[i] = draw_value(), c[i] = draw_value();
        check_arithmetic(a, b, c);
        check_bits_and_masks(a, b);
        check_integer_operations(a, b);
        check_streaming_store(a);
        check_exp_instructions(a);
        check_horizontal_operations();
        check_nonzero_bytes();
    }
    check_permutations();
    check_mask_reductions();
    check_partial_access(REAL_TYPE, load_partial, store_partial);
    for (fx_type type = 0; type < FX_TYPE_COUNT; type++)
        if (is_vector_type(type)) check_partial_access(type, load_as, store_as);
#if FX_BITS == 32
    check_conversions(FX_FLOAT16, 10);
    check_conversions(FX_BFLOAT16, 7);
#endif
    return failure_count > 0;
}
