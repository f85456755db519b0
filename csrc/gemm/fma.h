// GEMM by multiply-adds in the compute type, for every type and back end.
#pragma once

#include "real.h"

#define GEMM_KR 1
#define GEMM_SOURCE_TYPE FX_ANY_VECTOR_TYPE
#define GEMM_IS_QUANTIZED false

#define gemm_dot add_real_product
#define gemm_load_k_groups load_real_k_groups
#define gemm_microkernel run_real_microkernel
#define gemm_pack_a pack_real_a
#define gemm_pack_a_transposed pack_real_a_transposed

FX_INLINE void gemm_pack_b(gemm_packed_b *packed, const row_list *source, int row_count, int size,
                           real *scratch) {
    transpose_rows(source->type, source->rows, row_count, size, packed->data, packed->ldb);
}

#define gemm_store_b store_real_pair
FX_INLINE void gemm_finish_b(int k, real *b, int ldb, int lane_count) {}
