// The register tile, and the outer-product microkernel of every lane-wise multiply instruction.
#pragma once

#include "operands.h"

// Adds the dot product of the k groups in each lane of `a` and `b` to `accumulator`.
typedef vec gemm_dot_function(vec accumulator, vec a, vec b);
// Converts an accumulator to reals.
typedef vec gemm_convert_function(vec accumulator);

FX_INLINE vec keep_accumulator(vec accumulator) { return accumulator; }

// SVE has no arrays of vectors, so accumulator (m, j) is the variable c##m##j.
#if V_REGISTERS >= 32
#define FOR_EACH_M(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7)
#define FOR_EACH_EPILOGUE_GROUP(X, j) X(j, 0, 1, 2, 3) X(j, 4, 5, 6, 7)
#else
#define FOR_EACH_M(X) X(0) X(1) X(2) X(3)
#define FOR_EACH_EPILOGUE_GROUP(X, j) X(j, 0, 1, 2, 3)
#endif

#define DECLARE_ACCUMULATORS(m) vec c##m##0 = v_zero(), c##m##1 = v_zero(), c##m##2 = v_zero();

// These use the enclosing microkernel's vector_count, convert, epilogue and context.
#define CALL_EPILOGUE(j, m0, m1, m2, m3)                                                           \
    if (vector_count > j)                                                                          \
        epilogue(context, m0, j *v_lanes(), convert(c##m0##j), convert(c##m1##j),                  \
                 convert(c##m2##j), convert(c##m3##j));
#define RUN_EPILOGUES()                                                                            \
    FOR_EACH_EPILOGUE_GROUP(CALL_EPILOGUE, 0)                                                      \
    FOR_EACH_EPILOGUE_GROUP(CALL_EPILOGUE, 1)                                                      \
    FOR_EACH_EPILOGUE_GROUP(CALL_EPILOGUE, 2)

// The k groups between prefetch bursts at which both queues drain one step in `k` groups.
FX_INLINE int get_burst_interval(const prefetch_queue queues[2], int k) {
    int line_count = (int)fx_max(queues[0].lines_per_step, queues[1].lines_per_step);
    return line_count <= MAX_BURST_LINES ? k : (int)fx_divide_up(k * MAX_BURST_LINES, line_count);
}

// These use the enclosing microkernel's dot, a and b too.
#define UPDATE_ROW(m)                                                                              \
    {                                                                                              \
        const vec element = v_set(v_load_scalar(a.data + m * a.m_stride));                         \
        c##m##0 = dot(c##m##0, b0, element);                                                       \
        if (vector_count > 1) c##m##1 = dot(c##m##1, b1, element);                                 \
        if (vector_count > 2) c##m##2 = dot(c##m##2, b2, element);                                 \
    }
#define MULTIPLY_UNTIL(end)                                                                        \
    do {                                                                                           \
        const vec b0 = v_load(b);                                                                  \
        const vec b1 = vector_count > 1 ? v_load(b + v_lanes()) : b0;                              \
        const vec b2 = vector_count > 2 ? v_load(b + 2 * (size_t)v_lanes()) : b0;                  \
        FOR_EACH_M(UPDATE_ROW)                                                                     \
        a.data += a.k_stride;                                                                      \
    } while ((b += ldb) != end)

// gemm_microkernel, given the instruction. `is_unrolled`, a constant, applies to full tiles.
FX_INLINE void run_outer_product_microkernel(gemm_dot_function *dot, gemm_convert_function *convert,
                                             bool is_unrolled, int vector_count, int k, gemm_a a,
                                             const real *b, ptrdiff_t ldb, prefetch_queue queues[2],
                                             gemm_epilogue *epilogue, const void *context) {
    FOR_EACH_M(DECLARE_ACCUMULATORS)
    const int burst_interval = get_burst_interval(queues, k);
    for (int remaining = k; remaining > 0; remaining -= burst_interval) {
        prefetch_step(&queues[0], MAX_BURST_LINES, PREFETCH_TO_L2);
        prefetch_step(&queues[1], MAX_BURST_LINES, PREFETCH_TO_L2);
        const real *end = b + fx_min(remaining, burst_interval) * ldb;
        if (is_unrolled && vector_count == GEMM_NR_VECTORS) {
            FX_UNROLL_BY(2)
            MULTIPLY_UNTIL(end);
        } else {
            MULTIPLY_UNTIL(end);
        }
    }
    RUN_EPILOGUES()
}
