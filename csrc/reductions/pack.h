// Packs matrices from an array of any storage type and strides into scratch, and unpacks them. In
// each function, `store` selects the direction: true copies from scratch to the array.
#pragma once

#include "runtime/tuning.h"
#include "simd/convert.h"

// Strides are in bytes, and pitches in elements. In scratch, row r starts at r * row_pitch, and its
// vectors are vector_pitch apart. Scratch is accessed in whole vectors, so it needs padding.
typedef struct {
    int64_t rows, columns;
    fx_type type;
    char *array;
    ptrdiff_t row_stride, column_stride;
    real *scratch;
    int64_t row_pitch, vector_pitch;
    bool is_dense; // scratch has no padding between rows, so tails need partial stores
    bool stream;   // stores may bypass the caches
} copy_params;

enum { TRANSPOSE_BUFFER_LENGTH = FX_REDUCE_TRANSPOSE_SIDE * FX_REDUCE_TRANSPOSE_SIDE };

// v_load_as and v_store_as for any type up to `real`'s width. The vector layer has no conversions
// to or from float64, so those go through a buffer.
FX_INLINE vec load_converted(fx_type type, const char *from, int count) {
    if (is_vector_type(type)) return v_load_as(type, from, count);
    real values[V_MAX_LANES] = {0};
    for (int i = 0; i < count; i++) values[i] = load_real(type, from + i * fx_get_type_size(type));
    return v_load(values);
}

FX_INLINE void store_converted(fx_type type, char *to, const real *from, int count) {
    if (is_vector_type(type)) v_store_as(type, to, v_load(from), count);
    else
        for (int i = 0; i < count; i++) store_real(type, to + i * fx_get_type_size(type), from[i]);
}

FX_INLINE void load_elements(fx_type type, real *to, int64_t pitch, const char *from,
                             int64_t count) {
    const int lanes = v_lanes();
    for (; count >= lanes; count -= lanes, to += pitch, from += lanes * fx_get_type_size(type))
        v_store(to, load_converted(type, from, lanes));
    if (count) v_store(to, load_converted(type, from, (int)count));
}

FX_INLINE void store_elements(fx_type type, char *to, const real *from, int64_t pitch,
                              int64_t count) {
    const int lanes = v_lanes();
    for (; count >= lanes; count -= lanes, from += pitch, to += lanes * fx_get_type_size(type))
        store_converted(type, to, from, lanes);
    if (count) store_converted(type, to, from, (int)count);
}

FX_INLINE void stream_elements(real *to, const real *from, int64_t count) {
    const int lanes = v_lanes();
    int64_t i = fx_min(count, -(uintptr_t)to / sizeof(real) % lanes);
    if (i) v_store_partial(to, v_load(from), (int)i);
    for (; i + lanes <= count; i += lanes) v_stream(to + i, v_load(from + i));
    if (i < count) v_store_partial(to + i, v_load(from + i), (int)(count - i));
}

// Rows are loaded in order, so that each overwrites the overrun of the previous one.
FX_INLINE void copy_rows_as(fx_type type, bool store, copy_params matrix) {
    const int lanes = v_lanes(), size = fx_get_type_size(type);
    if (matrix.vector_pitch == lanes && matrix.row_pitch == matrix.columns &&
        matrix.row_stride == matrix.columns * matrix.column_stride)
        matrix.columns *= matrix.rows, matrix.rows = 1;
    for (; matrix.rows--; matrix.array += matrix.row_stride, matrix.scratch += matrix.row_pitch) {
        if (matrix.column_stride == size) {
            if (!store)
                load_elements(type, matrix.scratch, matrix.vector_pitch, matrix.array,
                              matrix.columns);
            else if (type == REAL_TYPE && matrix.stream && matrix.vector_pitch == lanes)
                stream_elements((real *)matrix.array, matrix.scratch, matrix.columns);
            else
                store_elements(type, matrix.array, matrix.scratch, matrix.vector_pitch,
                               matrix.columns);
            continue;
        }
        _Alignas(FX_CACHE_LINE) char packed[FX_REDUCE_GATHER_VECTORS * V_MAX_LANES * sizeof(real)];
        for (int64_t column = 0; column < matrix.columns;
             column += FX_REDUCE_GATHER_VECTORS * lanes) {
            int64_t count = fx_min(FX_REDUCE_GATHER_VECTORS * lanes, matrix.columns - column);
            real *scratch = matrix.scratch + column / lanes * matrix.vector_pitch;
            char *array = matrix.array + column * matrix.column_stride;
            if (store) {
                store_elements(type, packed, scratch, matrix.vector_pitch,
                               fx_round_up(count, lanes));
                fx_copy_elements(size, array, matrix.column_stride, packed, size, count);
            } else {
                fx_copy_elements(size, packed, size, array, matrix.column_stride, count);
                load_elements(type, scratch, matrix.vector_pitch, packed, count);
            }
        }
    }
}

FX_INLINE void copy_narrow_rows_as(fx_type type, bool store, const copy_params *matrix) {
    if (store) copy_rows_as(type, true, *matrix);
    else copy_rows_as(type, false, *matrix);
}

// For the float64 kernel's operands of other types.
FX_NOINLINE void copy_narrow_rows(bool store, const copy_params *matrix) {
    switch (matrix->type) {
    case FX_FLOAT32: copy_narrow_rows_as(FX_FLOAT32, store, matrix); return;
    case FX_FLOAT16: copy_narrow_rows_as(FX_FLOAT16, store, matrix); return;
    case FX_BFLOAT16: copy_narrow_rows_as(FX_BFLOAT16, store, matrix); return;
    case FX_FLOAT64:
    case FX_TYPE_COUNT: break;
    }
    FX_TRAP();
}

static void copy_rows(bool store, const copy_params *matrix) {
    if (FX_BITS == 64 && matrix->type != FX_FLOAT64) copy_narrow_rows(store, matrix);
    else if (store) DISPATCH_VECTOR_TYPE(matrix->type, copy_rows_as, true, *matrix);
    else DISPATCH_VECTOR_TYPE(matrix->type, copy_rows_as, false, *matrix);
}

// Reads `from_rows` whole vectors, and writes the first `width` lanes of `to_rows` in order.
FX_INLINE void transpose_square(real *to, int64_t to_pitch, int to_rows, int width,
                                const real *from, int64_t from_pitch, int from_rows) {
#ifdef V_LANES
    vec rows[V_LANES];
    FX_UNROLL
    for (int i = 0; i < V_LANES; i++) {
        rows[i] = v_load(from);
        if (i + 1 < from_rows) from += from_pitch;
    }
    v_transpose(rows);
    FX_UNROLL
    for (int i = 0; i < V_LANES; i++, to += to_pitch)
        if (i < to_rows) v_store_partial(to, rows[i], width);
#else
    const int lanes = v_lanes();
    real square[V_MAX_LANES * V_MAX_LANES];
    for (int i = 0; i < lanes; i++)
        v_store_strided(square + i, lanes, v_load(from + fx_min(i, from_rows - 1) * from_pitch));
    for (int i = 0; i < to_rows; i++)
        v_store_partial(to + i * to_pitch, v_load(square + i * lanes), width);
#endif
}

#ifdef v_permute
enum { MAX_PERMUTED_ROWS = V_LANES / 4 + 1 };

// With few rows, a square transpose would waste most lanes. Instead, each result gathers its lanes
// from `rows` vectors: those of a panel if storing, or else those that hold its columns in
// `buffer`.
FX_INLINE void permute_rows(int rows, bool store, const copy_params *matrix, real *panels,
                            real *buffer, int columns) {
    real *to = store ? buffer : panels;
    const real *from = store ? panels : buffer;
    const int64_t buffer_pitches[] = {V_LANES, rows * V_LANES},
                  panel_pitches[] = {matrix->row_pitch, matrix->vector_pitch};
    const int64_t to_row = (store ? buffer_pitches : panel_pitches)[0],
                  to_step = (store ? buffer_pitches : panel_pitches)[1];
    const int64_t from_row = (store ? panel_pitches : buffer_pitches)[0],
                  from_step = (store ? panel_pitches : buffer_pitches)[1];
    for (int row = 0; row < rows; row++) {
        real source[V_LANES];
        real_bits index[V_LANES];
        for (int lane = 0; lane < V_LANES; lane++) {
            unsigned position = store ? row * V_LANES + lane : lane * rows + row;
            source[lane] = (real)(int)(store ? position % rows : position / V_LANES);
            index[lane] = store ? position / rows : position;
        }
        const vec sources = v_load(source), indices = v_load((const real *)index);
        for (int64_t i = 0; i * V_LANES < columns; i++) {
            vec gathered = v_zero();
            FX_UNROLL
            for (int j = 0; j < rows; j++) {
                vec permuted = v_permute(v_load(from + i * from_step + j * from_row), indices);
                gathered = j ? v_select(v_equal(sources, v_set(j)), permuted, gathered) : permuted;
            }
            v_store(to + i * to_step + row * to_row, gathered);
        }
    }
}

// permute_rows for an odd row count. The elements of one row then lie in distinct lanes of
// `buffer`'s vectors, so each vector takes one permutation.
FX_INLINE void permute_odd_rows(int rows, bool store, const copy_params *matrix, real *panels,
                                real *buffer, int columns) {
    real row_indices[MAX_PERMUTED_ROWS * V_LANES];
    real_bits lane_indices[MAX_PERMUTED_ROWS][V_LANES];
    FX_UNROLL
    for (int column = 0; column < V_LANES; column++) {
        FX_UNROLL
        for (int row = 0; row < rows; row++) {
            const int position = column * rows + row, lane = position % V_LANES;
            row_indices[position] = (real)row;
            lane_indices[row][store ? lane : column] = store ? column : lane;
        }
    }
#define PERMUTE(x, row) v_permute(x, v_load((const real *)lane_indices[row]))
    const int64_t row_pitch = matrix->row_pitch, vector_pitch = matrix->vector_pitch;
    for (; columns > 0; columns -= V_LANES, panels += vector_pitch, buffer += rows * V_LANES) {
        vec sources[MAX_PERMUTED_ROWS];
        FX_UNROLL
        for (int j = 0; j < rows; j++)
            sources[j] =
                store ? PERMUTE(v_load(panels + j * row_pitch), j) : v_load(buffer + j * V_LANES);
        FX_UNROLL
        for (int i = 0; i < rows; i++) {
            vec blended = sources[0];
            FX_UNROLL
            for (int j = 1; j < rows; j++) {
                vec lane_rows = v_load(row_indices + (store ? i : j) * V_LANES);
                blended = v_select(v_equal(lane_rows, v_set(store ? j : i)), sources[j], blended);
            }
            if (store) v_store(buffer + i * V_LANES, blended);
            else v_store(panels + i * row_pitch, PERMUTE(blended, i));
        }
    }
#undef PERMUTE
}
#endif

// Transposes between the panels and `buffer`, a rows x columns matrix whose columns are contiguous
// and `column_pitch` apart.
FX_INLINE void transpose_buffer(bool store, const copy_params *matrix, real *panel, real *buffer,
                                int64_t column_pitch, int rows, int columns) {
#ifdef v_permute
#define PERMUTE_IF_ROW_COUNT(count)                                                                \
    if (count <= MAX_PERMUTED_ROWS && rows == count && column_pitch == count &&                    \
        !matrix->is_dense) {                                                                       \
        if (count % 2) permute_odd_rows(count, store, matrix, panel, buffer, columns);             \
        else permute_rows(count, store, matrix, panel, buffer, columns);                           \
        return;                                                                                    \
    }
    PERMUTE_IF_ROW_COUNT(2)
    PERMUTE_IF_ROW_COUNT(3)
    PERMUTE_IF_ROW_COUNT(4)
    PERMUTE_IF_ROW_COUNT(5)
#undef PERMUTE_IF_ROW_COUNT
#endif
    const int lanes = v_lanes();
    const int64_t pitch = matrix->row_pitch;
    for (int column = 0; column < columns; column += lanes, panel += matrix->vector_pitch) {
        int square_columns = (int)fx_min(lanes, columns - column);
        // In reverse order, since the last square overruns into the next column's first.
        for (int row = (rows - 1) / lanes * lanes; row >= 0; row -= lanes) {
            int square_rows = (int)fx_min(lanes, rows - row);
            real *square = panel + row * pitch, *packed = buffer + column * column_pitch + row;
            if (square_rows == lanes && square_columns == lanes) // constant counts save branches
                transpose_square(store ? packed : square, store ? column_pitch : pitch, lanes,
                                 lanes, store ? square : packed, store ? pitch : column_pitch,
                                 lanes);
            else if (store)
                transpose_square(packed, column_pitch, square_columns, lanes, square, pitch,
                                 square_rows);
            else if (matrix->is_dense && square_columns < lanes)
                transpose_square(square, pitch, square_rows, square_columns, packed, column_pitch,
                                 square_columns);
            else
                transpose_square(square, pitch, square_rows, lanes, packed, column_pitch,
                                 square_columns);
        }
    }
}

// For a matrix whose columns are contiguous in the array. A block that needs conversion, or whose
// whole vectors would overrun the matrix, passes through a dense buffer.
FX_INLINE void copy_transposed_as(bool store, const copy_params *matrix) {
    const int lanes = v_lanes();
    _Alignas(FX_CACHE_LINE) real buffer[TRANSPOSE_BUFFER_LENGTH + V_MAX_LANES];
    const int height = (int)fx_min(matrix->rows, FX_REDUCE_TRANSPOSE_SIDE),
              width = TRANSPOSE_BUFFER_LENGTH / height / lanes * lanes;
    for (int64_t first_column = 0; first_column < matrix->columns; first_column += width) {
        for (int64_t first_row = 0; first_row < matrix->rows; first_row += height) {
            const int rows = (int)fx_min(height, matrix->rows - first_row);
            const int columns = (int)fx_min(width, matrix->columns - first_column);
            const copy_params buffer_copy = {.rows = columns,
                                             .columns = rows,
                                             .type = matrix->type,
                                             .array = matrix->array +
                                                      first_row * matrix->row_stride +
                                                      first_column * matrix->column_stride,
                                             .row_stride = matrix->column_stride,
                                             .column_stride = matrix->row_stride,
                                             .scratch = buffer,
                                             .row_pitch = rows,
                                             .vector_pitch = lanes};
            // An overrun into the following columns is harmless: they are stored later.
            const bool is_overrun_safe = matrix->column_stride == rows * (ptrdiff_t)sizeof(real) &&
                                         rows == matrix->rows &&
                                         first_column + columns + lanes <= matrix->columns;
            const bool is_direct = matrix->type == REAL_TYPE &&
                                   matrix->column_stride % (ptrdiff_t)sizeof(real) == 0 &&
                                   (rows % lanes == 0 || is_overrun_safe);
            if (!store && !is_direct) copy_rows(false, &buffer_copy);
            real *panel = matrix->scratch + first_row * matrix->row_pitch +
                          first_column / lanes * matrix->vector_pitch;
            transpose_buffer(store, matrix, panel, is_direct ? (real *)buffer_copy.array : buffer,
                             is_direct ? matrix->column_stride / (ptrdiff_t)sizeof(real) : rows,
                             rows, columns);
            if (store && !is_direct) copy_rows(true, &buffer_copy);
        }
    }
}

// Transposes a matrix of at least lanes x lanes elements, in strips of `from` that fill whole cache
// lines of `to`. The last square in each direction overlaps the one before, so nothing overruns.
FX_NOINLINE void transpose_matrix(real *to, int64_t to_pitch, const real *from, int64_t from_pitch,
                                  int64_t from_rows, int64_t from_columns) {
    const int lanes = v_lanes(), line_length = FX_CACHE_LINE / sizeof(real),
              strip_rows = (int)fx_round_up(line_length, lanes);
    for (int64_t first_row = 0; first_row < from_rows; first_row += strip_rows) {
        const int64_t end_row = fx_min(first_row + strip_rows, from_rows);
        for (int64_t i = 0; i < from_columns; i += lanes) {
            const int64_t column = fx_min(i, from_columns - lanes);
            for (int64_t j = first_row; j < end_row; j += lanes) {
                const int64_t row = fx_min(j, from_rows - lanes);
                const real *square = from + row * from_pitch + column;
                if (i % line_length == 0) {
                    // The next strip, since hardware prefetchers do not follow short rows.
                    uintptr_t next =
                        (uintptr_t)square + (strip_rows * from_pitch + lanes) * sizeof(real);
                    FX_UNROLL
                    for (int k = 0; k < lanes; k++, next += from_pitch * sizeof(real))
                        __builtin_prefetch((const void *)next);
                }
                transpose_square(to + column * to_pitch + row, to_pitch, lanes, lanes, square,
                                 from_pitch, lanes);
            }
        }
    }
}

static void copy_transposed(bool store, const copy_params *matrix) {
    const ptrdiff_t array_pitch = matrix->column_stride / (ptrdiff_t)sizeof(real);
    if (!store && matrix->is_dense && matrix->type == REAL_TYPE &&
        matrix->column_stride % (ptrdiff_t)sizeof(real) == 0 &&
        fx_min(matrix->rows, matrix->columns) >= v_lanes())
        transpose_matrix(matrix->scratch, matrix->row_pitch, (const real *)matrix->array,
                         array_pitch, matrix->columns, matrix->rows);
    else if (store) copy_transposed_as(true, matrix);
    else copy_transposed_as(false, matrix);
}

static void copy_block(bool store, const copy_params *matrix) {
    const int size = fx_get_type_size(matrix->type);
    bool transposed =
        matrix->row_stride == size && matrix->column_stride != size && matrix->rows > 1;
    (transposed && v_lanes() > 1 ? copy_transposed : copy_rows)(store, matrix);
}
