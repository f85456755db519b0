// The register tile's shape, and the operands of the packers and microkernels.
#pragma once

#include <assert.h>

#include "base/prefetch.h"
#include "simd/convert.h"

enum {
    GEMM_MR = V_REGISTERS >= 32 ? 8 : 4,
    GEMM_NR_VECTORS = 3,
    GEMM_MAX_NR = GEMM_NR_VECTORS * V_MAX_LANES,
    GEMM_MAX_K = 128, // of a transposed A
    GEMM_MAX_ROWS = GEMM_MAX_NR > GEMM_MAX_K ? GEMM_MAX_NR : GEMM_MAX_K,
    GEMM_EPILOGUE_ROWS = 4,
};

static_assert(GEMM_MR * GEMM_NR_VECTORS + GEMM_NR_VECTORS + 1 <= V_REGISTERS,
              "the accumulators, one row of B and one element of A must fit in registers");

#define FX_ANY_VECTOR_TYPE FX_TYPE_COUNT

FX_INLINE int gemm_get_nr(void) { return GEMM_NR_VECTORS * v_lanes(); }

// Rows at arbitrary addresses, all of one type.
typedef struct {
    fx_type type;
    const char *rows[GEMM_MAX_ROWS];
} row_list;

// MR rows of A. Strides are in bytes; a header with its own panel layout reads only `data`.
typedef struct {
    const char *data;
    ptrdiff_t m_stride, k_stride;
} gemm_a;

// Where a header is quantized, a source row is its integers times its entry in `scales`.
typedef struct {
    real *buffer;
    struct {
        const char *data;
        ptrdiff_t lda;
    } panels[GEMM_MAX_ROWS / GEMM_MR];
    FX_ALIGNED real scales[GEMM_MAX_ROWS];
} gemm_packed_a;

// Panel p holds get_panel_columns() values of m, at data + p * panel_stride, from k group
// `first_k_group` on.
typedef struct {
    real *buffer;
    const char *data;
    int first_k_group, panel_columns;
    ptrdiff_t lda, panel_stride;
    FX_ALIGNED real scales[GEMM_MAX_K];
} gemm_packed_a_transposed;

typedef struct {
    real *data;
    int ldb; // whole vectors of lanes
    FX_ALIGNED real scales[GEMM_MAX_NR];
    FX_ALIGNED real squared_norms[GEMM_MAX_NR]; // of the source rows, where quantized
} gemm_packed_b;

// Rows [m, m + MR) of A, from one k group on.
FX_INLINE gemm_a gemm_get_panel(const gemm_packed_a *a, unsigned m, ptrdiff_t k_group) {
    return (gemm_a){a->panels[m / GEMM_MR].data + k_group * sizeof(real),
                    a->panels[m / GEMM_MR].lda, sizeof(real)};
}

FX_INLINE gemm_a gemm_get_transposed_panel(const gemm_packed_a_transposed *a, unsigned m,
                                           int k_group) {
    const unsigned panel = m >> __builtin_ctz(a->panel_columns);
    return (gemm_a){a->data + panel * a->panel_stride +
                        (m & (a->panel_columns - 1)) * sizeof(real) +
                        (k_group - a->first_k_group) * a->lda,
                    sizeof(real), a->lda};
}

// Receives rows [m, m + 4) of the register tile, for the vector of lanes that starts at n. It must
// be FX_INLINE and passed as a constant, so that the accumulators stay in registers.
typedef void gemm_epilogue(const void *context, int m, int n, vec c0, vec c1, vec c2, vec c3);
