// GEMM on reals, by multiply-adds. fma.h exports it, and a quantized kernel uses it beside its own
// GEMM for the products that need more precision.
#pragma once

#include "microkernel.h"
#include "pack.h"

FX_INLINE vec add_real_product(vec accumulator, vec a, vec b) {
    return v_mul_add(a, b, accumulator);
}

// With 4 rows an iteration is short, and Zen 3 mispredicts the end of 128 of them.
#define run_real_microkernel(...)                                                                  \
    run_outer_product_microkernel(add_real_product, keep_accumulator, GEMM_MR == 4, __VA_ARGS__)

FX_INLINE vec load_real_k_groups(fx_type type, const char *const *rows, const real *multipliers,
                                 int k, int column, int count) {
    return v_load_as(type, rows[k] + column * fx_get_type_size(type), count);
}

FX_NOINLINE void pack_real_a(gemm_packed_a *packed, const row_list *source, int begin, int end,
                             int size, bool is_reused) {
    pack_row_panels(packed, source->type, source->rows, begin, end, size, is_reused);
}

FX_NOINLINE void pack_real_a_transposed(gemm_packed_a_transposed *packed, const row_list *source,
                                        int begin, int end, int size, bool is_reused) {
    const char *const *rows = source->rows;
    if (source->type == REAL_TYPE && size % GEMM_MR == 0 &&
        can_read_in_place(rows + begin, end - begin, is_reused)) {
        packed->data = rows[begin];
        packed->first_k_group = begin;
        packed->panel_columns = get_panel_columns();
        packed->lda = end - begin > 1 ? rows[begin + 1] - rows[begin] : 0;
        packed->panel_stride = get_panel_columns() * sizeof(real);
    } else {
        DISPATCH_VECTOR_TYPE(source->type, pack_column_panels, load_real_k_groups, 1, packed, rows,
                             NULL, begin, end, size);
    }
}
