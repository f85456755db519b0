// The registry of back ends. A back end is the kernels compiled for one instruction set.
#pragma once

#include "base/strided_copy.h"

// Contiguous elements. `stream` asks that the output bypass the caches.
typedef fx_range_errors fx_map_kernel(const char *in, char *out, int64_t count, bool stream);

// Indexed by function, input type and output type.
typedef fx_map_kernel *const fx_map_kernels[][FX_TYPE_COUNT][FX_TYPE_COUNT];

typedef struct fx_reduction_kernel fx_reduction_kernel;
typedef struct fx_attention_kernel fx_attention_kernel;

// The elementwise and reduction kernels of one compute type.
typedef struct {
    fx_map_kernels *map;
    const fx_reduction_kernel *reduction;
} fx_kernels;

// The kernel's descriptor gives its pass, types, tile sizes, is_supported and fallback.
typedef struct {
    const fx_attention_kernel *kernel;
    uint32_t required_features; // beyond the back end's own
} fx_attention_row;

enum { FX_MAX_ATTENTION_ROWS = 16 };

typedef struct {
    const char *name;
    uint32_t required_features;
    uint32_t preferred_features; // without these it ranks below the next back end
    fx_kernels float32, float64;
    // The rows that this CPU runs, in order of preference, and then a NULL kernel.
    fx_attention_row attention[FX_MAX_ATTENTION_ROWS];
} fx_backend;

// Read it once a call: another thread may change it.
const fx_backend *fx_get_active_backend(void);

FX_INLINE const fx_kernels *fx_get_kernels(const fx_backend *backend, fx_type compute_type) {
    return compute_type == FX_FLOAT64 ? &backend->float64 : &backend->float32;
}
