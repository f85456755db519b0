// Checks the packers and microkernel of one FX_GEMM_HEADER against a plain-C product.
// Prints the lane count and each failed product. Exits with 1 if any product failed.
#include <stdio.h>
#include <stdlib.h>

#include "gemm/gemm.h"

enum { TRIAL_COUNT = 60, MAX_SIZE = 72, MAX_REPORTS = 20, ROW_BYTES = 2048 };

// Small integers, whose products and sums are exact in every type and order.
typedef struct {
    double values[GEMM_MAX_ROWS][MAX_SIZE];
    row_list source;
    FX_ALIGNED char storage[GEMM_MAX_ROWS * ROW_BYTES];
} matrix;

static matrix a, b;
static real product[GEMM_MAX_ROWS][GEMM_MAX_NR];
static prefetch_queue queues[2];
static int trial, failure_count;

static int draw_integer(int min, int max) { return min + (int)(lrand48() % (max - min + 1)); }

static fx_type draw_type(void) {
    const fx_type types[] = {REAL_TYPE, FX_FLOAT16, FX_BFLOAT16};
    if (GEMM_SOURCE_TYPE != FX_ANY_VECTOR_TYPE) return GEMM_SOURCE_TYPE;
    return types[FX_BITS == 32 ? draw_integer(0, 2) : 0];
}

// Rows outside [begin, end) are zeros. The bytes after a row's padding are NaN in every type.
// The strides select the packers' paths: in place, copied if reused, and always copied.
static void draw_matrix(matrix *x, int begin, int end, int size, int min_value) {
    const fx_type type = x->source.type = draw_type();
    const int type_size = fx_get_type_size(type), layout = draw_integer(0, 2);
    const int stride = layout == 1 ? ROW_BYTES : (MAX_SIZE + 2) * type_size;
    for (int row = 0; row < GEMM_MAX_ROWS; row++) {
        char *data = x->storage + (layout == 2 ? row ^ 1 : row) * stride;
        x->source.rows[row] = data;
        memset(data, 0xff, (MAX_SIZE + 2) * type_size);
        for (int i = 0; i < gemm_get_source_size(size); i++) {
            x->values[row][i] =
                row >= begin && row < end && i < size ? draw_integer(min_value, 8) : 0;
            if (type == REAL_TYPE) ((real *)data)[i] = (real)x->values[row][i];
            else store_real(type, data + i * type_size, (real)x->values[row][i]);
        }
    }
}

// Workspaces are not cleared between calls, so buffers start as NaN.
static real *allocate_buffer(size_t byte_count) {
    byte_count = fx_round_up(byte_count, FX_CACHE_LINE);
    return memset(aligned_alloc(FX_CACHE_LINE, byte_count), 0xff, byte_count);
}

FX_INLINE void store_tile(const void *first_row, int m, int n, vec c0, vec c1, vec c2, vec c3) {
    m += *(const int *)first_row;
    v_store(product[m] + n, c0), v_store(product[m + 1] + n, c1);
    v_store(product[m + 2] + n, c2), v_store(product[m + 3] + n, c3);
}

FX_NOINLINE void multiply_panel(int m, int k, gemm_a panel, const real *packed_b, int ldb,
                                int lane_count) {
    memset(product[m], 0xff, GEMM_MR * sizeof product[m]);
    // Prefetch bursts split the k loop, which must not change the product.
    for (int i = 0; i < 2; i++) {
        clear_prefetch_queue(&queues[i]);
        enqueue_prefetch(&queues[i], a.storage, 0, 1, draw_integer(0, 80) * FX_CACHE_LINE);
        set_prefetch_rate(&queues[i], 1);
    }
    gemm_begin();
    DISPATCH_VECTOR_COUNT(lane_count, gemm_microkernel, k, panel, packed_b, ldb, queues, store_tile,
                          &m);
    gemm_end();
}

// The error of a * b where each factor is rounded to a multiple of its step.
static double get_quantization_error(double a, double a_step, double b, double b_step) {
    return (fabs(a) * b_step + fabs(b) * a_step + a_step * b_step) * 0.51;
}

static void expect_element(const char *name, int m, int n, double actual, double expected,
                           double tolerance) {
    if (fabs(actual - expected) <= tolerance) return;
    if (failure_count++ < MAX_REPORTS)
        printf("trial %d: %s[%d, %d] is %g, expected %g +- %g\n", trial, name, m, n, actual,
               expected, tolerance);
}

// A step may be at most this fraction of the norm of the values that share it.
#define MAX_RELATIVE_STEP 1e-4

static double get_max_step(const double *values, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += values[i] * values[i];
    return GEMM_IS_QUANTIZED ? sqrt(sum) * MAX_RELATIVE_STEP : 0;
}

// C = A . B^T, as for Q . K: gemm_pack_a and gemm_pack_b.
static void check_row_product(int begin, int end, int size, int column_count) {
    const int lane_count = round_up_to_lanes(column_count);
    draw_matrix(&a, begin, end, size, -8);
    draw_matrix(&b, 0, column_count, size, -8);
    gemm_packed_a packed_a = {.buffer = allocate_buffer(gemm_get_a_bytes(size))};
    gemm_packed_b packed_b = {.data = allocate_buffer(gemm_get_b_bytes(size)), .ldb = lane_count};
    gemm_pack_b(&packed_b, &b.source, column_count, size, packed_a.buffer);
    gemm_pack_a(&packed_a, &a.source, begin, end, size, draw_integer(0, 1));
    for (int m = begin; m < end; m += GEMM_MR)
        multiply_panel(m, gemm_count_k_groups(size), gemm_get_panel(&packed_a, m, 0), packed_b.data,
                       lane_count, lane_count);

    double b_steps[GEMM_MAX_NR];
    for (int n = 0; n < lane_count; n++) b_steps[n] = get_max_step(b.values[n], size);
    for (int m = begin; m < fx_round_up(end, GEMM_MR); m++) {
        const double a_step = get_max_step(a.values[m], size);
        for (int n = 0; n < lane_count; n++) {
            double expected = 0, tolerance = 0, actual = product[m][n];
            for (int k = 0; k < size; k++) expected += a.values[m][k] * b.values[n][k];
            for (int k = 0; GEMM_IS_QUANTIZED && k < size; k++)
                tolerance +=
                    get_quantization_error(a.values[m][k], a_step, b.values[n][k], b_steps[n]);
            if (GEMM_IS_QUANTIZED) actual *= (double)packed_a.scales[m] * packed_b.scales[n];
            expect_element("A.B^T", m, n, actual, expected, tolerance);
        }
    }
    free(packed_a.buffer), free(packed_b.data);
}

// C = A^T . B, as for P . V: gemm_pack_a_transposed, and a B that is computed in registers.
static void check_transposed_product(int begin, int end, int size, int column_count) {
    const int lane_count = round_up_to_lanes(column_count), ldb = GEMM_KR * lane_count;
    const int padded_end = (int)fx_round_up(end, GEMM_MR);
    const int group_count = gemm_count_k_groups(end - begin);
    draw_matrix(&a, begin, end, size, -8);
    gemm_packed_a_transposed packed_a = {.buffer =
                                             allocate_buffer(gemm_get_a_transposed_bytes(size))};
    gemm_pack_a_transposed(&packed_a, &a.source, begin, end, size, draw_integer(0, 1));

    static real weights[GEMM_MAX_K][GEMM_MAX_NR];
    real *packed_b = allocate_buffer(GEMM_MAX_K * lane_count * sizeof(real));
    real b_scales[GEMM_MAX_NR];
    for (int k = begin; k < padded_end; k++)
        for (int n = 0; n < lane_count; n++) weights[k][n] = k < end ? draw_integer(0, 8) : 0;
    for (int n = 0; n < lane_count; n += v_lanes()) {
        for (int k = begin; k < padded_end; k += 2)
            gemm_store_b(packed_b + k * lane_count + n, packed_b + (k + 1) * lane_count + n,
                         v_load(weights[k] + n), v_load(weights[k + 1] + n));
        v_store(b_scales + n, v_set(1));
#if GEMM_IS_QUANTIZED
        vec sum, max;
        gemm_measure_b(false, packed_b + n, lane_count, begin, padded_end, packed_a.scales, &sum,
                       &max);
        v_store(b_scales + n, gemm_get_b_scale(sum, max));
        gemm_quantize_b(false, packed_b + n, lane_count, begin, padded_end, packed_a.scales,
                        v_div(v_set(1), v_load(b_scales + n)));
#endif
    }
    gemm_finish_b(group_count, packed_b + begin * lane_count, ldb, lane_count);
    for (int m = 0; m < size; m += GEMM_MR)
        multiply_panel(m, group_count, gemm_get_transposed_panel(&packed_a, m, begin / GEMM_KR),
                       packed_b + begin * lane_count, ldb, lane_count);

    double a_steps[GEMM_MAX_K];
    for (int k = begin; k < end; k++) a_steps[k] = get_max_step(a.values[k], size);
    for (int m = 0; m < size; m++) {
        for (int n = 0; n < lane_count; n++) {
            double expected = 0, tolerance = 0;
            for (int k = begin; k < end; k++) expected += a.values[k][m] * weights[k][n];
            // B's steps apply to its products with A's scales.
            for (int k = begin; GEMM_IS_QUANTIZED && k < end; k++)
                if (a_steps[k])
                    tolerance += get_quantization_error(a.values[k][m], a_steps[k], weights[k][n],
                                                        b_scales[n] / packed_a.scales[k]);
            expect_element("A^T.B", m, n, (double)product[m][n] * b_scales[n], expected, tolerance);
        }
    }
    free(packed_a.buffer), free(packed_b);
}

int main(void) {
    printf("%d lanes\n", v_lanes());
    for (trial = 0; trial < TRIAL_COUNT; trial++) {
        // The first trials take the smallest sizes and the longest range.
        const int begin = trial % 2 ? GEMM_MR * draw_integer(0, GEMM_MAX_K / GEMM_MR - 1) : 0;
        const int end = trial ? draw_integer(begin + 1, GEMM_MAX_K) : GEMM_MAX_K;
        const int size = trial < 9   ? trial + 1
                         : trial % 3 ? draw_integer(1, MAX_SIZE)
                                     : GEMM_MR * draw_integer(1, MAX_SIZE / GEMM_MR);
        const int column_count = draw_integer(1, gemm_get_nr());
        check_row_product(begin, end, size, column_count);
        check_transposed_product(begin, end, size, column_count);
    }
    return failure_count > 0;
}
