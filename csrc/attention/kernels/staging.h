// Copies rows that vectors cannot load in place into contiguous scratch memory.
#pragma once

#include "runtime/arena.h"
#include "tile.h"

FX_INLINE char *allocate_staging(fx_arena *arena, int row_count, int size) {
    return fx_allocate_from_arena(arena, (size_t)row_count * size * sizeof(real));
}

// The side of the squares that copy_transposed_square takes, or 0 without vector transposes.
FX_INLINE int get_square_side(int type_size) {
#ifdef V_LANES
    if (V_LANES > 1) return V_LANES * sizeof(real) / type_size;
#endif
    return 0;
}

// to[row][column] = from[column][row], for a square of a vector type. Strides are in bytes.
FX_INLINE void copy_transposed_square(int type_size, char *to, ptrdiff_t to_stride,
                                      const char *from, ptrdiff_t from_stride) {
#ifdef V_LANES
    // A lane of 16-bit values gathers two columns: for the even rows first, and then for the odd.
    const int lane_values = sizeof(real) / type_size;
    FX_UNROLL
    for (int parity = 0; parity < lane_values; parity++) {
        vec square[V_LANES];
        FX_UNROLL
        for (int i = 0; i < V_LANES; i++) {
            const char *column = from + i * lane_values * from_stride;
            square[i] = v_load((const real *)column);
            if (lane_values == 1) continue;
            const vec next = v_load((const real *)(column + from_stride));
            square[i] =
                parity ? v_or(v_shift_right(square[i], 16), v_and(next, v_set_bits(0xffff0000)))
                       : v_or(v_and(square[i], v_set_bits(0xffff)), v_shift_left(next, 16));
        }
        v_transpose(square);
        FX_UNROLL
        for (int i = 0; i < V_LANES; i++)
            v_store((real *)(to + (i * lane_values + parity) * to_stride), square[i]);
    }
#endif
}

// Copies `row_count` adjacent rows of a column-major matrix. Both counts are at least a square's
// side, and the last squares overlap their neighbors.
FX_INLINE void copy_column_major(int type_size, char *to, ptrdiff_t to_stride, const char *from,
                                 ptrdiff_t column_stride, int row_count, int size) {
    const int side = get_square_side(type_size);
    for (int next_column = 0; next_column < size; next_column += side) {
        const int column = (int)fx_min(next_column, size - side);
        for (int next_row = 0; next_row < row_count; next_row += side) {
            const int row = (int)fx_min(next_row, row_count - side);
            const char *square = from + column * column_stride + row * type_size;
            // The hardware cannot follow so many streams. These are the next block's lines.
            if (row * type_size % FX_CACHE_LINE == 0)
                for (int i = 0; i < side; i++)
                    prefetch_address((uintptr_t)square + i * column_stride + row_count * type_size,
                                     PREFETCH_TO_L2);
            copy_transposed_square(type_size, to + row * to_stride + column * type_size, to_stride,
                                   square, column_stride);
        }
    }
}

FX_NOINLINE void copy_rows(row_list *list, int begin, int end, int size, int padded_size,
                           ptrdiff_t column_stride, char *staging) {
    const fx_type from = list->type, to = is_vector_type(from) ? from : REAL_TYPE;
    const int type_size = fx_get_type_size(to), side = get_square_side(type_size);
    const ptrdiff_t stride = padded_size * type_size;
    for (int row = begin, copied_end = begin; row < end; row++, staging += stride) {
        const char *source = list->rows[row];
        if (row >= copied_end && to == from && side && size >= side) {
            int count = 1;
            while (row + count < end && list->rows[row + count] == source + count * type_size)
                count++;
            if (count >= side) copied_end = row + count;
            if (count >= side && type_size == sizeof(real))
                copy_column_major(sizeof(real), staging, stride, source, column_stride, count,
                                  size);
            else if (count >= side && FX_BITS == 32)
                copy_column_major(2, staging, stride, source, column_stride, count, size);
        }
        if (to != from)
            for (int i = 0; i < size; i++)
                ((real *)staging)[i] = load_real(from, source + i * column_stride);
        else if (column_stride == type_size) memcpy(staging, source, size * type_size);
        else if (row >= copied_end)
            fx_copy_strided(from, staging, type_size, source, column_stride, size);
        if (padded_size > size)
            memset(staging + size * type_size, 0, (padded_size - size) * type_size);
        list->rows[row] = staging;
    }
    list->type = to;
}

// Copies rows [begin, end) of `size` values to `staging`, and repoints them, if their
// `column_stride` is not contiguous, vectors cannot load their type, or they are shorter than
// `padded_size`, to which zeros pad them.
FX_INLINE void stage_rows(row_list *list, int begin, int end, int size, int padded_size,
                          ptrdiff_t column_stride, char *staging) {
    if (!is_vector_type(list->type) || padded_size != size ||
        (column_stride != fx_get_type_size(list->type) && size > 1))
        copy_rows(list, begin, end, size, padded_size, column_stride, staging);
}
