// The C API. Without its preprocessor lines, this file is also what cffi reads.
// Callers check arguments. Strides are in bytes; data is aligned and in native byte order.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)

// Storage types. FX_TYPE_COUNT is not a valid argument.
typedef enum { FX_FLOAT32, FX_FLOAT64, FX_FLOAT16, FX_BFLOAT16, FX_TYPE_COUNT } fx_type;

typedef enum { FX_OK, FX_OUT_OF_MEMORY, FX_INTERRUPTED, FX_DECLINED } fx_status;

// A strided array. An absent one has NULL data.
typedef struct {
    char *data;
    fx_type type;
    int ndim;
    const intptr_t *shape, *strides;
} fx_array;

// Runtime

// The back ends that this CPU runs, best first; NULL past the last.
const char *fx_get_backend_name(int rank);
int fx_get_backend(void);
void fx_set_backend(int rank);

// The names of the CPU features that the back ends use; NULL past the last.
const char *fx_get_feature_name(int bit);
uint32_t fx_detect_cpu_features(void);

// The features that these CPUID and XGETBV results allow.
uint32_t fx_decode_x86_features(uint32_t leaf1_ecx, uint32_t leaf7_ebx, uint32_t leaf7_ecx,
                                uint32_t leaf7_1_eax, uint64_t xcr0);

// The maximum thread count of one call, including the caller. `count` must be at least 1.
int fx_get_num_threads(void);
void fx_set_num_threads(int count);

// The workers' CPU count if the environment asks OpenMP to bind threads, and otherwise 0.
int fx_count_openmp_cpus(void);

// Runs this thread's calls on `count` threads of a loaded OpenMP runtime, given its GOMP_parallel
// (GNU's, LLVM's and Intel's all export one), or on the pool if that is 0. A count of 0 resets
// both.
void fx_set_thread_team(uintptr_t gomp_parallel, int count);

// A long call polls `check` a few times a second on the calling thread, and stops if it is true.
void fx_set_interrupt_check(bool (*check)(void));

// Elementwise

// An index into the list of elementwise functions.
typedef int fx_function;

// Takes a ufunc's name, such as "exp". Returns -1 if there is no such function.
fx_function fx_find_function(const char *name);

// A set of these bits.
typedef unsigned fx_range_errors;
enum { FX_OVERFLOW = 1, FX_UNDERFLOW = 2 };

// `out_type` is `in_type` or a type of fewer bits. Where the two arrays overlap, each input must
// come no later than the output that overwrites it. Only exp returns errors.
fx_range_errors fx_map(fx_function function, fx_type in_type, const char *in, ptrdiff_t in_stride,
                       fx_type out_type, char *out, ptrdiff_t out_stride, int64_t count);

// Reductions

typedef enum { FX_SOFTMAX, FX_LOG_SOFTMAX, FX_LOGSUMEXP } fx_reduction;

// Bit i of `axes` reduces axis i. The arrays have x's shape, but logsumexp's `out` and `signs` lack
// the reduced axes or have them with length 1. Each has its own type: the arithmetic is float64 if
// any is float64, or else float32. Only logsumexp takes `weights` and `signs`. `out` may be x
// itself, but no other overlap is allowed. An empty x writes nothing.
fx_status fx_reduce(fx_reduction function, uint64_t axes, const fx_array *x,
                    const fx_array *weights, const fx_array *out, const fx_array *signs);

#pragma GCC visibility pop
