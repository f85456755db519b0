// The GEMM layer: C[m, n] = sum over k of A[m, k] B[k, n], one MR x NR register tile at a time.
//
// n lies in the vector lanes, and A's elements are broadcast. A lane holds a k group: KR
// consecutive values along k. operands.h defines the types, MR and NR.
//
// FX_GEMM_HEADER names the header of one multiply instruction, which defines:
//
//   GEMM_KR               values in a k group
//   GEMM_SOURCE_TYPE      the only type that its packers read, or FX_ANY_VECTOR_TYPE
//   GEMM_IS_QUANTIZED     whether the packers scale rows to integers, and record the scales
//
//   gemm_microkernel(vector_count, k, a, b, ldb, queues, epilogue, context)
//       Computes MR x (vector_count * lanes) of C over `k` k groups, and passes it to `epilogue`.
//       `vector_count` is a constant from 1 to GEMM_NR_VECTORS. B's k groups are `ldb` reals apart.
//       It drains one step of both prefetch `queues`.
//   gemm_pack_a(packed, rows, begin, end, size, is_reused)
//       A[m] = rows[m], of `size` values. `begin` is a multiple of MR, and `rows` has rows of zeros
//       from `end` to the next multiple. `packed` may point into `rows`' memory.
//   gemm_pack_a_transposed(packed, rows, begin, end, size, is_reused)
//       The same for A[m, k] = rows[k][m].
//   gemm_pack_b(packed, rows, row_count, size, scratch)
//       B[k, n] = rows[n][k]. Lanes past `row_count` are 0. `scratch` is an A buffer for that size.
//   gemm_store_b(first_to, second_to, first, second)
//       Stores two consecutive k of a B that is computed in registers. Where KR is 2, the k group
//       goes to `first_to`.
//   gemm_finish_b(k, b, ldb, lane_count)
//       Completes such a B for the microkernel.
//
// It may define gemm_begin and gemm_end, which bracket a thread's run of microkernel calls.
// Source rows are contiguous, and padded with zeros to gemm_get_source_size(size) values.
#pragma once

#include FX_GEMM_HEADER

static_assert(GEMM_KR == 1 || GEMM_KR == 2, "gemm_store_b takes two values of k");
static_assert(GEMM_KR == 1 || FX_BITS == 32, "a k group of two values fills a 32-bit lane");
static_assert(GEMM_MR % GEMM_EPILOGUE_ROWS == 0 && GEMM_MR % GEMM_KR == 0, "MR must be divisible");
static_assert(GEMM_MAX_ROWS % GEMM_MR == 0, "a row list must hold whole panels");

#ifndef gemm_begin
FX_INLINE void gemm_begin(void) {}
FX_INLINE void gemm_end(void) {}
#endif

FX_INLINE int gemm_count_k_groups(int size) { return (size + GEMM_KR - 1) / GEMM_KR; }

// Unquantized k groups are loaded whole.
FX_INLINE int gemm_get_source_size(int size) {
    return GEMM_IS_QUANTIZED ? size : gemm_count_k_groups(size) * GEMM_KR;
}

FX_INLINE bool gemm_accepts_type(fx_type type) {
    return GEMM_SOURCE_TYPE == FX_ANY_VECTOR_TYPE || type == GEMM_SOURCE_TYPE;
}

// The bytes of each packed operand's buffer, for rows of `size` values.
FX_INLINE size_t gemm_get_a_bytes(int size) {
    return (size_t)GEMM_MAX_ROWS * round_up_to_lanes(gemm_count_k_groups(size)) * sizeof(real);
}

FX_INLINE size_t gemm_get_a_transposed_bytes(int size) {
    return (size_t)get_panel_k_groups(GEMM_KR) * fx_round_up(size, get_panel_columns()) *
           sizeof(real);
}

FX_INLINE size_t gemm_get_b_bytes(int size) {
    return (size_t)round_up_to_lanes(gemm_count_k_groups(size)) * gemm_get_nr() * sizeof(real);
}

// Calls an inline function with the vectors in `lane_count` as a constant first argument.
#define DISPATCH_VECTOR_COUNT(lane_count, function, ...)                                           \
    ((lane_count) == 3 * v_lanes()   ? function(3, __VA_ARGS__)                                    \
     : (lane_count) == 2 * v_lanes() ? function(2, __VA_ARGS__)                                    \
                                     : function(1, __VA_ARGS__))
static_assert(GEMM_NR_VECTORS == 3, "DISPATCH_VECTOR_COUNT lists the counts");
