// GEMM by Arm's BFMMLA, on NEON and SVE. It has twice BFDOT's rate and four times FMA's: each 128
// bits multiply 2 values of n by 2 of m, 4 values of k deep.
//
// Transposing the 2 x 2 squares of two vectors of k groups gives one operand for the even n and one
// for the odd. The same transposition turns their two products back into one n for each lane.
#pragma once

#include <arm_neon.h>

#include "microkernel.h"
#include "pack.h"

#define GEMM_KR 2
#define GEMM_SOURCE_TYPE FX_BFLOAT16
#define GEMM_IS_QUANTIZED false

// A panel of A has 4 values of k for each of its MR rows, then their next 4, and so on.
enum { PANEL_DEPTH = 4, PANEL_STEP_BYTES = GEMM_MR * PANEL_DEPTH * 2 };
static_assert(GEMM_MR == 8, "the microkernel loads a panel step as four pairs of rows");

#ifdef V_LANES
FX_INLINE vec interleave_even_lanes(vec a, vec b) { return vtrn1q_f32(a, b); }
FX_INLINE vec interleave_odd_lanes(vec a, vec b) { return vtrn2q_f32(a, b); }
FX_INLINE vec broadcast_128(const char *from) { return v_load((const real *)from); }

FX_INLINE vec multiply_squares(vec accumulator, vec a, vec b) {
    return vbfmmlaq_f32(accumulator, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
}

// Integer rounding is cheaper than BFCVTN. It may lose a NaN, which the caller's float32 sums keep.
FX_INLINE vec round_to_k_groups(vec first, vec second) {
    return (vec)vtrn2q_u16((uint16x8_t)((vmask)first + 0x8000),
                           (uint16x8_t)((vmask)second + 0x8000));
}
#else
FX_INLINE vec interleave_even_lanes(vec a, vec b) { return svtrn1(a, b); }
FX_INLINE vec interleave_odd_lanes(vec a, vec b) { return svtrn2(a, b); }
FX_INLINE vec broadcast_128(const char *from) { return svld1rq(ALL_LANES, (const real *)from); }

FX_INLINE vec multiply_squares(vec accumulator, vec a, vec b) {
    return svbfmmla(accumulator, svreinterpret_bf16(a), svreinterpret_bf16(b));
}

FX_INLINE vec round_to_k_groups(vec first, vec second) {
    return svreinterpret_f32(svcvtnt_bf16_x(svcvt_bf16_x(ALL_LANES, first), ALL_LANES, second));
}
#endif

#define TRANSPOSE_SQUARES(a, b)                                                                    \
    {                                                                                              \
        vec even = interleave_even_lanes(a, b);                                                    \
        b = interleave_odd_lanes(a, b), a = even;                                                  \
    }

// An odd `k` takes in one more k group, which A's padding multiplies by 0.
FX_INLINE void gemm_microkernel(int vector_count, int k, gemm_a a, const real *b, ptrdiff_t ldb,
                                prefetch_queue queues[2], gemm_epilogue *epilogue,
                                const void *context) {
    FOR_EACH_M(DECLARE_ACCUMULATORS)
    prefetch_step(&queues[0], INT32_MAX, PREFETCH_TO_L2);
    prefetch_step(&queues[1], INT32_MAX, PREFETCH_TO_L2);
#define UPDATE_SQUARES(j, from, m0, m1, m2, m3)                                                    \
    {                                                                                              \
        vec operand = v_load((from) + j * v_lanes());                                              \
        c##m0##j = multiply_squares(c##m0##j, operand, a0);                                        \
        c##m1##j = multiply_squares(c##m1##j, operand, a1);                                        \
        c##m2##j = multiply_squares(c##m2##j, operand, a2);                                        \
        c##m3##j = multiply_squares(c##m3##j, operand, a3);                                        \
    }
#define UPDATE_VECTOR(j)                                                                           \
    if (vector_count > j) {                                                                        \
        UPDATE_SQUARES(j, b, 0, 2, 4, 6)                                                           \
        UPDATE_SQUARES(j, b + ldb, 1, 3, 5, 7)                                                     \
    }
    for (; k > 0; k -= 2, b += 2 * ldb, a.data += PANEL_STEP_BYTES) {
        vec a0 = broadcast_128(a.data), a1 = broadcast_128(a.data + 16);
        vec a2 = broadcast_128(a.data + 32), a3 = broadcast_128(a.data + 48);
        UPDATE_VECTOR(0) UPDATE_VECTOR(1) UPDATE_VECTOR(2)
    }
#undef UPDATE_VECTOR
#undef UPDATE_SQUARES
#define SEPARATE_ROWS(m0, m1)                                                                      \
    TRANSPOSE_SQUARES(c##m0##0, c##m1##0)                                                          \
    TRANSPOSE_SQUARES(c##m0##1, c##m1##1)                                                          \
    TRANSPOSE_SQUARES(c##m0##2, c##m1##2)
    SEPARATE_ROWS(0, 1)
    SEPARATE_ROWS(2, 3)
    SEPARATE_ROWS(4, 5)
    SEPARATE_ROWS(6, 7)
#undef SEPARATE_ROWS
#define convert keep_accumulator
    RUN_EPILOGUES()
#undef convert
}

// Up to 8 values of a row, and then zeros.
FX_INLINE uint16x8_t load_eight_values(const char *row, int column, int size) {
    const uint16_t *from = (const uint16_t *)row + column;
    if (column + 8 <= size) return vld1q_u16(from);
    uint16x8_t values = vdupq_n_u16(0);
    fx_copy_short(&values, from, (size - column) * sizeof *from);
    return values;
}

FX_NOINLINE void gemm_pack_a(gemm_packed_a *packed, const row_list *source, int begin, int end,
                             int size, bool is_reused) {
    for (int m = begin; m < end; m += GEMM_MR) {
        const char *const *rows = source->rows + m;
        char *panel = (char *)assign_panel_buffer(packed, m, (size + 1) / 2);
        for (int column = 0; column < size; column += 8) {
            uint64_t *to = (uint64_t *)(panel + column / PANEL_DEPTH * PANEL_STEP_BYTES);
            FX_UNROLL
            for (int i = 0; i < GEMM_MR; i += 2) {
                uint64x2_t first = (uint64x2_t)load_eight_values(rows[i], column, size);
                uint64x2_t second = (uint64x2_t)load_eight_values(rows[i + 1], column, size);
                vst1q_u64(to + i, vzip1q_u64(first, second));
                vst1q_u64(to + GEMM_MR + i, vzip2q_u64(first, second));
            }
        }
    }
}

FX_NOINLINE void gemm_pack_a_transposed(gemm_packed_a_transposed *packed, const row_list *source,
                                        int begin, int end, int size, bool is_reused) {
    assign_transposed_buffer(packed, GEMM_KR, GEMM_MR);
    for (int k = begin; k < end; k += PANEL_DEPTH) {
        char *to = (char *)packed->buffer + k / PANEL_DEPTH * PANEL_STEP_BYTES;
        for (int column = 0; column < size; column += GEMM_MR, to += packed->panel_stride) {
            uint16x8x4_t rows;
            FX_UNROLL
            for (int i = 0; i < PANEL_DEPTH; i++)
                rows.val[i] = load_eight_values(source->rows[k + i], column, size);
            vst4q_u16((uint16_t *)to, rows);
        }
    }
}

FX_INLINE void gemm_store_b(real *first_to, real *second_to, vec first, vec second) {
    v_store(first_to, round_to_k_groups(first, second));
}

FX_INLINE void gemm_finish_b(int k, real *b, int ldb, int lane_count) {
    for (; k > 0; k -= 2, b += 2 * ldb) {
        for (real *address = b; address < b + lane_count; address += v_lanes()) {
            vec first = v_load(address), second = v_load(address + ldb);
            TRANSPOSE_SQUARES(first, second)
            v_store(address, first), v_store(address + ldb, second);
        }
    }
}

FX_INLINE void gemm_pack_b(gemm_packed_b *packed, const row_list *source, int row_count, int size,
                           real *scratch) {
    transpose_rows(REAL_TYPE, source->rows, row_count, (size + 1) / 2, packed->data, packed->ldb);
    gemm_finish_b((size + 1) / 2, packed->data, packed->ldb, packed->ldb);
}
