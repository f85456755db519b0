// The elementwise loop, specialized for each function and pair of types.
#include "functions.h"
#include "math_headers.inc"
#include "range_errors.h"
#include "runtime/registry.h"
#include "runtime/tuning.h"
#include "simd/convert.h"

// functions.def describes the parameters.
FX_INLINE vec evaluate(fx_function function, fx_type type, bool in_fast_range, vec x) {
    switch (function) {
#define FX_FUNCTION(id, name, result, ...)                                                         \
    case id: return result;
#include "functions.def"
    }
    FX_TRAP();
}

FX_INLINE real get_fast_range_limit(fx_function function, fx_type type) {
    switch (function) {
#define FX_FUNCTION(id, name, result, fast_range, ...)                                             \
    case id: return fast_range;
#include "functions.def"
    }
    FX_TRAP();
}

// If is_bf16_pair, each lane holds two bfloat16 values, which avoids shuffles in loads and stores.
// Any NaN comes from the input, so its low 16 bits are 0, as v_pack_bf16 requires.
FX_INLINE vec evaluate_lanes(fx_function function, fx_type in, bool is_bf16_pair,
                             bool in_fast_range, vec x) {
#ifdef v_pack_bf16
    if (is_bf16_pair)
        return v_pack_bf16(
            evaluate(function, FX_BFLOAT16, in_fast_range, v_shift_left(x, 16)),
            evaluate(function, FX_BFLOAT16, in_fast_range, v_and(x, v_set_bits(0xffff0000))));
#endif
    return evaluate(function, in, in_fast_range, x);
}

// The next four functions check the fast range. With integer operations, a NaN counts as large,
// because there the fast path would not propagate it.

FX_INLINE vec update_max_abs(vec max_abs, bool is_first, bool is_bf16_pair, vec x) {
#if V_HAS_INTEGER_OPS
    vec magnitude = is_bf16_pair ? v_and(x, v_set_bits(0x7fff7fff)) : v_abs(x);
    return is_first ? magnitude : v_max_uint16(magnitude, max_abs);
#else
    max_abs = v_max(v_abs(is_bf16_pair ? v_and(x, v_set_bits(0xffff0000)) : x), max_abs);
    return is_bf16_pair ? v_max(v_abs(v_shift_left(x, 16)), max_abs) : max_abs;
#endif
}

// Extends [*low, *high], which starts as [-0, 0], to include x.
FX_INLINE void update_range(vec *low, vec *high, vec x) {
#if V_HAS_INTEGER_OPS && FX_BITS == 32
    *low = v_max_uint32(x, *low), *high = v_max_int32(x, *high);
#else
    *low = v_min(x, *low), *high = v_max(x, *high);
#endif
}

FX_INLINE vec get_max_abs(vec low, vec high) {
#if V_HAS_INTEGER_OPS && FX_BITS == 32
    return v_max_uint32(v_abs(low), high);
#else
    return v_max(v_sub(v_zero(), low), high);
#endif
}

FX_INLINE bool is_below_limit(vec max_abs, bool is_bf16_pair, real limit) {
#if V_HAS_INTEGER_OPS
    if (is_bf16_pair) max_abs = v_max_uint16(max_abs, v_shift_left(max_abs, 16));
#endif
    return v_all_less(max_abs, v_set(limit));
}

// Extends [*min_input, *max_input] to include the finite elements of x.
FX_INLINE void track_finite_range(vec *min_input, vec *max_input, bool is_bf16_pair, vec x) {
    FX_UNROLL
    for (int half = 0; half <= is_bf16_pair; half++) {
        vec value = !is_bf16_pair ? x
                    : half        ? v_shift_left(x, 16)
                                  : v_and(x, v_set_bits(0xffff0000));
        value = v_select(v_less(v_abs(value), v_set(INFINITY)), value, v_zero());
        update_range(min_input, max_input, value);
    }
}

// The function is monotonic, so the extreme finite inputs decide the errors.
FX_INLINE fx_range_errors find_range_errors(fx_function function, fx_type in, fx_type out,
                                            vec min_input, vec max_input) {
    // exp(-9.7) is just above the smallest normal float16.
    const real error_free_limit = out == FX_FLOAT16 ? 9.7f : EXP_NORMAL_LIMIT;
    vec max_abs = v_max(v_abs(min_input), max_input);
    if (!FX_UNLIKELY(v_any(v_less(v_set(error_free_limit), max_abs)))) return 0;
    real min_result = -v_reduce_max(v_sub(v_zero(), evaluate(function, in, false, min_input)));
    real max_result = v_reduce_max(evaluate(function, in, false, max_input));
    const fx_normal_range range = fx_get_normal_range(out);
    return fx_classify_result(range, min_result) | fx_classify_result(range, max_result);
}

// During streaming stores, the hardware prefetcher loads the input too late.
FX_INLINE void prefetch_input(const char *in, int bytes) {
#ifdef v_stream
    for (int i = 0; i < bytes; i += FX_CACHE_LINE)
        __builtin_prefetch(in + FX_MAP_PREFETCH_BYTES + i);
#endif
}

// Each function is one long dependency chain, so an iteration interleaves several vectors.
#define EACH_VECTOR(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7)

// Maps `count` contiguous lane values. The first inner loop takes one vector at a time, with range
// checks: the head and the tail. The second takes whole blocks.
FX_INLINE fx_range_errors map_lanes(fx_function function, fx_type in_type, fx_type out_type,
                                    bool is_bf16_pair, const char *in, char *out, int64_t count,
                                    bool stream) {
    const int lanes = v_lanes(), in_size = fx_get_type_size(in_type),
              out_size = fx_get_type_size(out_type);
    const int vectors = V_MAX_LANES == 1 ? 1 : V_INTERLEAVE >> is_bf16_pair;
    const real limit = get_fast_range_limit(function, is_bf16_pair ? FX_BFLOAT16 : in_type);
    const bool reports_errors = fx_reports_range_errors(function);
    // Only float16 can overflow or underflow within `limit`, so only it tracks every input.
    const bool tracks_every_input = reports_errors && out_type == FX_FLOAT16;
    vec min_input = v_set(-0.0f), max_input = v_zero();
    vec fast_range_min = v_set(-0.0f), fast_range_max = v_zero(); // stay within `limit`

    // A first, partial vector aligns the stores of a long array.
    int lane_count =
        count > FX_MAP_ALIGN_MIN_VECTORS * lanes || stream ? -(uintptr_t)out / out_size % lanes : 0;
    for (int64_t i = 0, checked_end = lane_count; i < count; checked_end = i + vectors * lanes) {
        for (; i < count && i < checked_end; i += lane_count) {
            lane_count = (int)fx_min(lanes, fx_min(count, checked_end) - i);
            vec x = v_load_as(in_type, in + i * in_size, lane_count);
            if (reports_errors) track_finite_range(&min_input, &max_input, is_bf16_pair, x);
            v_store_as(out_type, out + i * out_size,
                       evaluate_lanes(function, in_type, is_bf16_pair, false, x), lane_count);
        }
        for (; i + vectors * lanes <= count; i += vectors * lanes) {
#define LOAD(j)                                                                                    \
    vec x##j = j < vectors ? v_load_as(in_type, in + (i + j * lanes) * in_size, lanes) : max_abs;  \
    if (j < vectors && tracks_every_input) update_range(&low, &high, x##j);                        \
    else if (j < vectors && limit) max_abs = update_max_abs(max_abs, j == 0, is_bf16_pair, x##j);
#define EVALUATE(j)                                                                                \
    if (j < vectors) x##j = evaluate_lanes(function, in_type, is_bf16_pair, limit, x##j);
#define TRACK(j)                                                                                   \
    if (j < vectors && reports_errors)                                                             \
        track_finite_range(&min_input, &max_input, is_bf16_pair, x##j);
#define EVALUATE_CHECKED(j)                                                                        \
    if (j < vectors) x##j = evaluate_lanes(function, in_type, is_bf16_pair, false, x##j);
#define STREAM(j)                                                                                  \
    if (j < vectors) v_stream((real *)out + i + j * lanes, x##j);
#define STORE(j)                                                                                   \
    if (j < vectors) v_store_as(out_type, out + (i + j * lanes) * out_size, x##j, lanes);
            if (stream) prefetch_input(in + i * in_size, vectors * lanes * in_size);
            vec max_abs = v_zero(), low = fast_range_min, high = fast_range_max;
            EACH_VECTOR(LOAD)
            if (tracks_every_input) max_abs = get_max_abs(low, high);
            if (limit && FX_UNLIKELY(!is_below_limit(max_abs, is_bf16_pair, limit))) {
                EACH_VECTOR(TRACK)
                EACH_VECTOR(EVALUATE_CHECKED)
            } else {
                fast_range_min = low, fast_range_max = high;
                EACH_VECTOR(EVALUATE)
            }
            if (out_type == REAL_TYPE && stream) {
                EACH_VECTOR(STREAM)
            } else {
                EACH_VECTOR(STORE)
            }
        }
    }
    if (stream) v_stream_fence();
    if (!reports_errors) return 0;
    if (tracks_every_input)
        min_input = v_min(fast_range_min, min_input), max_input = v_max(fast_range_max, max_input);
    return find_range_errors(function, is_bf16_pair ? FX_BFLOAT16 : in_type,
                             is_bf16_pair ? FX_BFLOAT16 : out_type, min_input, max_input);
}

FX_INLINE fx_range_errors map(fx_function function, fx_type in_type, fx_type out_type,
                              const char *in, char *out, int64_t count, bool stream) {
#ifdef v_pack_bf16
    if (in_type == FX_BFLOAT16) {
        fx_range_errors errors = map_lanes(function, REAL_TYPE, REAL_TYPE, true, in, out, count / 2,
                                           stream && (uintptr_t)out % 4 == 0);
        if (count % 2) {
            vec last = v_set_bits(((const uint16_t *)in)[count - 1]);
            if (fx_reports_range_errors(function)) {
                vec min_input = v_set(-0.0f), max_input = v_zero();
                track_finite_range(&min_input, &max_input, true, last);
                errors |= find_range_errors(function, in_type, out_type, min_input, max_input);
            }
            last = evaluate_lanes(function, REAL_TYPE, true, false, last);
            memcpy(out + 2 * (count - 1), &last, 2);
        }
        return errors;
    }
#endif
    return map_lanes(function, in_type, out_type, false, in, out, count, stream);
}

#if FX_BITS == 32
#define EACH_TYPE_PAIR(X, function)                                                                \
    X(function, FX_FLOAT32, FX_FLOAT32)                                                            \
    X(function, FX_FLOAT32, FX_FLOAT16)                                                            \
    X(function, FX_FLOAT32, FX_BFLOAT16)                                                           \
    X(function, FX_FLOAT16, FX_FLOAT16)                                                            \
    X(function, FX_BFLOAT16, FX_BFLOAT16)
#else
#define EACH_TYPE_PAIR(X, function) X(function, FX_FLOAT64, FX_FLOAT64)
#endif

// With 16 registers, scheduling for register pressure serializes float64's long polynomials.
#if FX_BITS == 64 && V_REGISTERS == 16 && V_MAX_LANES > 1 && !defined(__clang__)
#define MAP_SCHEDULING __attribute__((optimize("schedule-insns", "fp-contract=off")))
#else
#define MAP_SCHEDULING FX_INTERLEAVE
#endif

#define DEFINE(function, in_type, out_type)                                                        \
    static MAP_SCHEDULING fx_range_errors function##_##in_type##_##out_type(                       \
        const char *in, char *out, int64_t count, bool stream) {                                   \
        return map(function, in_type, out_type, in, out, count, stream);                           \
    }
#define FX_FUNCTION(id, ...) EACH_TYPE_PAIR(DEFINE, id)
#include "functions.def"

#define ENTRY(function, in_type, out_type)                                                         \
    [function][in_type][out_type] = function##_##in_type##_##out_type,
fx_map_kernels FX_SYMBOL(map) = {
#define FX_FUNCTION(id, ...) EACH_TYPE_PAIR(ENTRY, id)
#include "functions.def"
};
