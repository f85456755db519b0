// The members of fx_attention_kernel that follow from a compilation's macros.
#pragma once

#include "tile.h"

// A symbol of the same vector layer: FX_SIBLING(prefill_fma, 64) is fx_prefill_fma_avx2_64.
#define FX_SIBLING(name, bits) FX_JOIN(FX_JOIN(fx_##name##_, FX_SIMD), FX_JOIN(_, bits))

#if GEMM_IS_QUANTIZED
#define FALLBACK_KERNEL FX_SIBLING(prefill_fma, 32)
#elif FX_BITS == 32
#define FALLBACK_KERNEL FX_SIBLING(prefill_fma, 64)
#elif FX_BITS == 64 && defined(FX_HAS_EXTENDED_RANGE)
#define FALLBACK_KERNEL fx_prefill_fma_scalar_128
#endif

#ifdef FALLBACK_KERNEL
extern const fx_attention_kernel FALLBACK_KERNEL;
#define FALLBACK_ADDRESS &FALLBACK_KERNEL
#else
#define FALLBACK_ADDRESS NULL
#endif

extern const fx_combine_kernel FX_SIBLING(combine, FX_BITS);

#define STRINGIFY_EXPANDED(x) #x
#define STRINGIFY(x) STRINGIFY_EXPANDED(x)

// `loop` is the pass's name. The functions are the including file's.
#define COMMON_KERNEL_MEMBERS(loop)                                                                \
    .name = loop "_" STRINGIFY(FX_GEMM) "_" STRINGIFY(FX_BITS), .compute_type = REAL_TYPE,         \
    .get_max_tile_rows = get_max_tile_rows, .get_row_alignment = get_row_alignment,                \
    .partition_workspace = partition_workspace, .run = run, .run_count = (_Atomic int64_t[1]){0}
#define FORWARD_KERNEL_MEMBERS(loop)                                                               \
    COMMON_KERNEL_MEMBERS(loop), .read_partials = read_partials,                                   \
        .combine = &FX_SIBLING(combine, FX_BITS), .fallback = FALLBACK_ADDRESS

FX_INLINE bool are_operand_types_supported(const fx_problem *problem) {
    return gemm_accepts_type(problem->q.type) && gemm_accepts_type(problem->k.type) &&
           gemm_accepts_type(problem->v.type);
}
