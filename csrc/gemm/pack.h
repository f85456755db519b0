// The packing loops that the multiply instructions share. Sizes and columns count lanes.
#pragma once

#include "operands.h"

// Transposes up to one vector of rows and of columns. Missing rows are 0.
FX_INLINE void transpose_square(fx_type type, const char *const *rows, ptrdiff_t offset,
                                int row_count, int column_count, real *to, int stride) {
#ifdef V_LANES
    vec square[V_LANES];
    FX_UNROLL
    for (int i = 0; i < V_LANES; i++)
        square[i] = i < row_count ? v_load_as(type, rows[i] + offset, column_count) : v_zero();
    v_transpose(square);
    FX_UNROLL
    for (int i = 0; i < V_LANES; i++) v_store(to + i * stride, square[i]);
#else
    for (int i = 0; i < v_lanes(); i++)
        v_store_strided(to + i, stride,
                        i < row_count ? v_load_as(type, rows[i] + offset, column_count) : v_zero());
#endif
}

FX_INLINE void transpose_rows_as(fx_type type, const char *const *rows, int row_count,
                                 int column_count, real *to, int stride) {
    const int lanes = v_lanes();
    for (int row = 0; row < stride; row += lanes) {
        for (int column = 0; column < column_count; column += lanes) {
            ptrdiff_t offset = column * fx_get_type_size(type);
            real *square = to + column * stride + row;
            if (row + lanes <= row_count && column + lanes <= column_count)
                transpose_square(type, rows + row, offset, lanes, lanes, square, stride);
            else
                transpose_square(type, rows + row, offset, row_count - row,
                                 (int)fx_min(lanes, column_count - column), square, stride);
        }
    }
}

// to[column * stride + row] = rows[row][column], and 0 for rows from `row_count` to `stride`.
// `stride` is whole vectors, or less than one. `to` has room for whole vectors of columns.
FX_NOINLINE void transpose_rows(fx_type type, const char *const *rows, int row_count,
                                int column_count, real *to, int stride) {
    if (stride >= v_lanes()) {
        DISPATCH_VECTOR_TYPE(type, transpose_rows_as, rows, row_count, column_count, to, stride);
        return;
    }
    for (int row = 0; row < stride; row++)
        for (int i = 0; i < column_count; i++)
            to[i * stride + row] =
                row < row_count ? load_real(type, rows[row] + i * fx_get_type_size(type)) : 0;
}

// to[row * to_stride + column] = from[column * from_stride + row]. Both matrices have room for
// whole vectors of columns, and `from` for whole vectors of rows.
FX_INLINE void transpose_to_rows(const real *from, int from_stride, int row_count, int column_count,
                                 real *to, int to_stride) {
#ifdef V_LANES
    for (int row = 0; row < row_count; row += V_LANES) {
        for (int column = 0; column < column_count; column += V_LANES) {
            vec square[V_LANES];
            FX_UNROLL
            for (int i = 0; i < V_LANES; i++)
                square[i] = v_load(from + (column + i) * from_stride + row);
            v_transpose(square);
            FX_UNROLL
            for (int i = 0; i < V_LANES; i++)
                if (row + i < row_count) v_store(to + (row + i) * to_stride + column, square[i]);
        }
    }
#else
    for (int row = 0; row < row_count; row++)
        for (int column = 0; column < column_count; column++)
            to[row * to_stride + column] = from[column * from_stride + row];
#endif
}

FX_INLINE void widen_row_as(fx_type type, const char *row, int size, real *to) {
    const int lanes = v_lanes(), type_size = fx_get_type_size(type);
    int i = 0;
    for (; i + lanes <= size; i += lanes)
        v_store(to + i, v_load_as(type, row + i * type_size, lanes));
    if (i < size) v_store(to + i, v_load_as(type, row + i * type_size, size - i));
}

// Converts a row to reals, and pads it with zeros to whole vectors.
FX_INLINE void widen_row(fx_type type, const char *row, int size, real *to) {
    DISPATCH_VECTOR_TYPE(type, widen_row_as, row, size, to);
}

// Whether the microkernel can read `count` rows in place. Rows a multiple of 2 KB apart map to a
// few cache sets, and are evicted before they are reused.
FX_INLINE bool can_read_in_place(const char *const *rows, int count, bool is_reused) {
    if (count < 2) return true;
    const uintptr_t stride = (uintptr_t)rows[1] - (uintptr_t)rows[0];
    uintptr_t mismatch = 0;
    for (int i = 2; i < count; i++)
        mismatch |= ((uintptr_t)rows[i] - (uintptr_t)rows[i - 1]) ^ stride;
    return !mismatch && !(is_reused && stride % 2048 == 0);
}

// Points the panel of rows [m, m + MR) at the buffer, where a row takes whole vectors.
FX_INLINE real *assign_panel_buffer(gemm_packed_a *packed, int m, int size) {
    real *panel = packed->buffer + m * round_up_to_lanes(size);
    packed->panels[m / GEMM_MR].data = (const char *)panel;
    packed->panels[m / GEMM_MR].lda = round_up_to_lanes(size) * sizeof(real);
    return panel;
}

// gemm_pack_a for rows of `size` lanes of `type`. It copies only the panels that need it.
FX_INLINE void pack_row_panels(gemm_packed_a *packed, fx_type type, const char *const *rows,
                               int begin, int end, int size, bool is_reused) {
    for (int m = begin; m < end; m += GEMM_MR) {
        if (type == REAL_TYPE && can_read_in_place(rows + m, GEMM_MR, is_reused)) {
            packed->panels[m / GEMM_MR].data = rows[m];
            packed->panels[m / GEMM_MR].lda = (intptr_t)rows[m + 1] - (intptr_t)rows[m];
            continue;
        }
        real *panel = assign_panel_buffer(packed, m, size);
        for (int i = 0; i < GEMM_MR; i++)
            widen_row(type, rows[m + i], size, panel + i * round_up_to_lanes(size));
    }
}

// The lane count, rounded down to a power of two where SVE's is not one. A store's excess lanes
// then spill into the next k group, which is written later, or into the spare one.
FX_INLINE int get_column_step(void) { return 1 << (31 - __builtin_clz(v_lanes())); }

// A transposed panel's k group fills whole cache lines.
FX_INLINE int get_panel_columns(void) { return (int)fx_max(16, get_column_step()); }

// One spare k group keeps the panels out of each other's cache sets.
FX_INLINE int get_panel_k_groups(int kr) { return GEMM_MAX_K / kr + 1; }

// Points `packed` at its buffer, as panels of `panel_columns`, a power of two.
FX_INLINE void assign_transposed_buffer(gemm_packed_a_transposed *packed, int kr,
                                        int panel_columns) {
    packed->data = (const char *)packed->buffer;
    packed->first_k_group = 0;
    packed->panel_columns = panel_columns;
    packed->lda = panel_columns * sizeof(real);
    packed->panel_stride = get_panel_k_groups(kr) * packed->lda;
}

// Loads `count` columns from `column` on of rows [k, k + KR), as k groups. `multipliers` has one
// entry a row, where the header quantizes.
typedef vec k_group_loader(fx_type type, const char *const *rows, const real *multipliers, int k,
                           int column, int count);

// gemm_pack_a_transposed. In panels, the microkernel reads consecutive cache lines.
FX_INLINE void pack_column_panels(fx_type type, k_group_loader *load, int kr,
                                  gemm_packed_a_transposed *packed, const char *const *rows,
                                  const real *multipliers, int begin, int end, int size) {
    const int lanes = v_lanes(), padded_size = (int)fx_round_up(size, GEMM_MR);
    const unsigned columns = get_panel_columns(), panel_size = get_panel_k_groups(kr) * columns;
    assign_transposed_buffer(packed, kr, columns);
    real *buffer = packed->buffer;
    for (int k = begin; k < end; k += kr) {
        // As locals, these are not reloaded after each store.
        const char *const group_rows[2] = {rows[k], rows[k + kr - 1]};
        const real factors[2] = {multipliers ? multipliers[k] : 0,
                                 multipliers ? multipliers[k + kr - 1] : 0};
        real *k_group = buffer + k / kr * columns;
        int i = 0;
#define LOAD(column, count) load(type, group_rows, factors, 0, column, count)
#define DESTINATION (k_group + i / columns * panel_size + i % columns)
        for (real *to = k_group; i + (int)columns - get_column_step() + lanes <= size;
             i += columns, to += panel_size)
            for (int j = 0; j < (int)columns; j += get_column_step())
                v_store(to + j, LOAD(i + j, lanes));
        for (; i + lanes <= size; i += get_column_step()) v_store(DESTINATION, LOAD(i, lanes));
        for (; i < padded_size; i += get_column_step())
            v_store(DESTINATION, i < size ? LOAD(i, size - i) : v_zero());
#undef LOAD
#undef DESTINATION
    }
}

// gemm_store_b where the microkernel, or a later pass, reads reals.
FX_INLINE void store_real_pair(real *first_to, real *second_to, vec first, vec second) {
    v_store(first_to, first);
    v_store(second_to, second);
}
