// GEMM by AVX-512's vdpbf16ps, which multiplies pairs of bfloat16 and accumulates in float32.
// Along a row, a k group is two adjacent values, so an untransposed A is read in place.
#pragma once

#include "microkernel.h"
#include "pack.h"

#define GEMM_KR 2
#define GEMM_SOURCE_TYPE FX_BFLOAT16
#define GEMM_IS_QUANTIZED false

FX_INLINE vec gemm_dot(vec accumulator, vec a, vec b) {
    return _mm512_dpbf16_ps(accumulator, (__m512bh)a, (__m512bh)b);
}

// The permutation that gives lane i the 16-bit entries i and i + distance.
FX_INLINE __m512i get_interleave_indices(uint32_t distance) {
    const lane_bits lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (__m512i)(lane * 0x10001 + (distance << 16));
}

FX_INLINE vec gemm_load_k_groups(fx_type type, const char *const *rows, const real *multipliers,
                                 int k, int column, int count) {
    __m512i low = _mm512_castsi256_si512(load_halves((const uint16_t *)rows[k] + column, count));
    __m512i high =
        _mm512_castsi256_si512(load_halves((const uint16_t *)rows[k + 1] + column, count));
    return (vec)_mm512_permutex2var_epi16(low, get_interleave_indices(32), high);
}

#define gemm_microkernel(...)                                                                      \
    run_outer_product_microkernel(gemm_dot, keep_accumulator, false, __VA_ARGS__)

FX_NOINLINE void gemm_pack_a(gemm_packed_a *packed, const row_list *source, int begin, int end,
                             int size, bool is_reused) {
    pack_row_panels(packed, REAL_TYPE, source->rows, begin, end, (size + 1) / 2, is_reused);
}

FX_NOINLINE void gemm_pack_a_transposed(gemm_packed_a_transposed *packed, const row_list *source,
                                        int begin, int end, int size, bool is_reused) {
    pack_column_panels(FX_BFLOAT16, gemm_load_k_groups, GEMM_KR, packed, source->rows, NULL, begin,
                       end, size);
}

FX_INLINE void gemm_pack_b(gemm_packed_b *packed, const row_list *source, int row_count, int size,
                           real *scratch) {
    transpose_rows(REAL_TYPE, source->rows, row_count, (size + 1) / 2, packed->data, packed->ldb);
}

FX_INLINE void gemm_store_b(real *first_to, real *second_to, vec first, vec second) {
    __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(second, first);
    v_store(first_to, (vec)_mm512_permutexvar_epi16(get_interleave_indices(16), halves));
}

FX_INLINE void gemm_finish_b(int k, real *b, int ldb, int lane_count) {}
