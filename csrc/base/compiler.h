// Small helpers for GCC and Clang.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "fastexp.h"

#define FX_INLINE static inline __attribute__((always_inline, unused))
#define FX_NOINLINE static __attribute__((noinline, unused))
#define FX_UNLIKELY(condition) __builtin_expect(!!(condition), 0)

// Follows an exhaustive switch that has no default: -Wswitch then reports a missing case at compile
// time, and a value outside the enum stops the process.
#define FX_TRAP() __builtin_trap()

// Unrolls a loop whose count is a small constant.
#ifdef __clang__
#define FX_UNROLL _Pragma("unroll")
#else
#define FX_UNROLL _Pragma("GCC unroll 32")
#endif

#define FX_PRAGMA(text) _Pragma(#text)
#define FX_UNROLL_BY(factor) FX_PRAGMA(GCC unroll factor)

// Has GCC interleave a function's independent chains, as it does by default on Arm.
#if defined(__x86_64__) && !defined(__clang__)
#define FX_INTERLEAVE                                                                              \
    __attribute__((optimize("schedule-insns", "sched-pressure", "fp-contract=off")))
#else
#define FX_INTERLEAVE
#endif

#define FX_JOIN_EXPANDED(a, b) a##b
#define FX_JOIN(a, b) FX_JOIN_EXPANDED(a, b)
#define FX_LENGTH(array) ((int)(sizeof(array) / sizeof(array)[0]))

enum { FX_CACHE_LINE = 64 };
#define FX_ALIGNED _Alignas(FX_CACHE_LINE)

FX_INLINE int64_t fx_min(int64_t a, int64_t b) { return a < b ? a : b; }
FX_INLINE int64_t fx_max(int64_t a, int64_t b) { return a > b ? a : b; }
FX_INLINE int64_t fx_clamp(int64_t x, int64_t low, int64_t high) {
    return fx_min(fx_max(x, low), high);
}
// Both require a >= 0 and b > 0.
FX_INLINE int64_t fx_divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
FX_INLINE int64_t fx_round_up(int64_t a, int64_t b) { return fx_divide_up(a, b) * b; }
