// Microkernels for a few rows against a matrix that is read once, in place, as in decoding.
//
// Too few rows fill a vector, so the matrix's columns lie in the lanes. They use gemm_dot and
// gemm_load_k_groups of an unquantized, lane-wise header. For each row that they read, they
// prefetch a later one.
#pragma once

#include "gemm.h"

enum {
    SKINNY_MR = 4,                            // rows in one pass over the matrix
    SKINNY_LOADS = V_REGISTERS >= 32 ? 4 : 2, // vectors of the matrix that meet those rows at once
};

#define FOR_EACH_SUM_QUAD(X) X(0, 1, 2, 3) X(4, 5, 6, 7) X(8, 9, 10, 11) X(12, 13, 14, 15)
#define FOR_EACH_SUM(X)                                                                            \
    X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15)
#define DECLARE_SUM(n) vec sum##n = v_zero();

// The type in which to load a row's k groups.
FX_INLINE fx_type get_k_group_type(fx_type stored) { return GEMM_KR == 1 ? stored : REAL_TYPE; }

// Calls an inline function with the matrix's type as a constant first argument.
#if GEMM_KR == 1
#define DISPATCH_SOURCE_TYPE DISPATCH_VECTOR_TYPE
#else
#define DISPATCH_SOURCE_TYPE(type, function, ...) function(GEMM_SOURCE_TYPE, __VA_ARGS__)
#endif

// A shift and a mask widen two vectors of bfloat16 with no shuffle, as their even and odd columns.
// The operands that meet such a matrix hold each whole pair of vectors in that order.
FX_INLINE bool is_deinterleaved(fx_type stored) { return GEMM_KR == 1 && stored == FX_BFLOAT16; }

FX_INLINE void load_vector_pair(fx_type type, const char *from, vec *first, vec *second) {
    if (is_deinterleaved(type)) {
        const vec pairs = v_load_once((const real *)from);
        *first = v_shift_left(pairs, 16), *second = v_and(pairs, v_set_bits(0xffff0000));
    } else {
        *first = v_load_as(type, from, v_lanes());
        *second = v_load_as(type, from + v_lanes() * fx_get_type_size(type), v_lanes());
    }
}

// Reorders a row of `size` reals in place: to deinterleaved order, or back.
FX_INLINE void permute_row(bool interleaves, real *row, int size) {
    const int lanes = v_lanes();
    for (; size >= 2 * lanes; size -= 2 * lanes, row += 2 * lanes) {
        real copy[2 * V_MAX_LANES];
        v_store(copy, v_load(row)), v_store(copy + lanes, v_load(row + lanes));
        FX_UNROLL_BY(1) // so that the loop is vectorized
        for (int i = 0; i < lanes; i++) {
            if (interleaves) row[2 * i] = copy[i], row[2 * i + 1] = copy[lanes + i];
            else row[i] = copy[2 * i], row[lanes + i] = copy[2 * i + 1];
        }
    }
}

FX_INLINE void prefetch_vectors(const char *from, int vector_count, fx_type type) {
    for (int i = 0; i < vector_count * v_lanes() * fx_get_type_size(type); i += FX_CACHE_LINE)
        prefetch_address((uintptr_t)from + i, PREFETCH_TO_L1);
}

// The matrix, as two lists of rows that are read in turn. The hardware prefetchers run only a
// little ahead of each address stream, and two of them draw 40% more bandwidth than one on Zen 3.
typedef struct {
    const char *const *streams[2];
    int second_index;      // in the matrix, of the second stream's first row
    int begin, end;        // the rows to read from each stream
    int prefetch_distance; // each list has this many more rows after `end`
} skinny_matrix;

// The microkernels read several rows at once, which DRAM serves slowly, so they prefetch row by
// row.
typedef struct {
    const char *rows[2];
    ptrdiff_t offset; // in bytes; at the rows' end before the first
    int next_index;
} prefetch_cursor;

FX_INLINE void prefetch_next_vectors(prefetch_cursor *cursor, const skinny_matrix *matrix,
                                     int vector_count, fx_type type, ptrdiff_t row_bytes) {
    if (FX_UNLIKELY(cursor->offset >= row_bytes)) {
        cursor->rows[0] = matrix->streams[0][cursor->next_index];
        cursor->rows[1] = matrix->streams[1][cursor->next_index++];
        cursor->offset = 0;
    }
    prefetch_vectors(cursor->rows[0] + cursor->offset, vector_count, type);
    prefetch_vectors(cursor->rows[1] + cursor->offset, vector_count, type);
    cursor->offset += vector_count * v_lanes() * fx_get_type_size(type);
}

FX_INLINE prefetch_cursor begin_prefetch(const skinny_matrix *matrix) {
    return (prefetch_cursor){.offset = PTRDIFF_MAX,
                             .next_index = matrix->begin + matrix->prefetch_distance};
}

// c[j * ldc + i] = a[i] . matrix[j]. The streams' range is whole multiples of 4.
typedef struct {
    const real *a; // rows of `k` k groups, padded with zeros to whole vectors
    int k;
    skinny_matrix matrix;
    real *c;
    int ldc;
} skinny_product;

#define FOR_EACH_ROW(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7)
#define SELECT_OF_4(x, i) ((i) == 0 ? x##0 : (i) == 1 ? x##1 : (i) == 2 ? x##2 : x##3)
#define SELECT_OF_8(x, i)                                                                          \
    ((i) < 4 ? SELECT_OF_4(x, i) : (i) == 4 ? x##4 : (i) == 5 ? x##5 : (i) == 6 ? x##6 : x##7)

// Computes rows i < row_count of the product. `c_rows` is 1, 2 or 4, at least `row_count`; under 4,
// it equals `ldc`. The first three arguments are constants.
FX_INLINE void skinny_dot(fx_type stored, int c_rows, int row_count, skinny_product product) {
    const fx_type type = get_k_group_type(stored);
    const skinny_matrix matrix = product.matrix;
    const int lanes = v_lanes(), k = product.k, lda = round_up_to_lanes(k);
    const int type_size = fx_get_type_size(type);
    // The rows that one iteration takes from each stream.
    const int step = c_rows >= SKINNY_MR ? SKINNY_LOADS / 2 : 4 / c_rows,
              sum_count = 2 * step * c_rows;
    prefetch_cursor cursor = begin_prefetch(&matrix);
    for (int j = matrix.begin; j < matrix.end; j += step) {
#define ROW(r, offset) matrix.streams[(r) / step % 2][j + (r) % step + (offset)]
        // Sum n is the dot product of ROW(n / c_rows) and a[n % c_rows].
        FOR_EACH_SUM(DECLARE_SUM)
        ptrdiff_t i = 0;
        for (; i + 2 * lanes <= k; i += 2 * lanes) {
            if (step > 1) prefetch_next_vectors(&cursor, &matrix, 2 * step, type, lda * type_size);
#define LOAD(r)                                                                                    \
    vec first##r = v_zero(), second##r = v_zero();                                                 \
    if (r < 2 * step) load_vector_pair(type, ROW(r, 0) + i * type_size, &first##r, &second##r);    \
    if (r < 2 && step == 1)                                                                        \
        prefetch_vectors(ROW(r, matrix.prefetch_distance) + i * type_size, 2, type);
            FOR_EACH_ROW(LOAD)
#undef LOAD
            FX_UNROLL
            for (int row = 0; row < row_count; row++) {
                const vec low = v_load_once(product.a + row * lda + i);
                const vec high = v_load_once(product.a + row * lda + i + lanes);
#define UPDATE(n)                                                                                  \
    if (n < sum_count && n % c_rows == row)                                                        \
        sum##n = gemm_dot(gemm_dot(sum##n, SELECT_OF_8(first, n / c_rows), low),                   \
                          SELECT_OF_8(second, n / c_rows), high);
                FOR_EACH_SUM(UPDATE)
#undef UPDATE
            }
        }
        for (; i < k; i += lanes) {
            const int count = (int)fx_min(lanes, k - i);
#define UPDATE(n)                                                                                  \
    if (n < sum_count && n % c_rows < row_count)                                                   \
        sum##n = gemm_dot(sum##n, v_load_as(type, ROW(n / c_rows, 0) + i * type_size, count),      \
                          v_load(product.a + n % c_rows * lda + i));
            FOR_EACH_SUM(UPDATE)
#undef UPDATE
        }
#undef ROW
#define STORE(n0, n1, n2, n3)                                                                      \
    if (n0 < sum_count) {                                                                          \
        const int r = n0 / c_rows, index = j + r % step + r / step * matrix.second_index;          \
        v_store_sums(product.c + index * product.ldc, sum##n0, sum##n1, sum##n2, sum##n3);         \
    }
        FOR_EACH_SUM_QUAD(STORE)
#undef STORE
    }
}

// c[i] = beta[i] * c[i] + sum over j of a[j * lda + i] * matrix[j].
typedef struct {
    const real *a; // stored by gemm_store_b, so a k group pairs j with j + pair_distance
    int lda, pair_distance;
    skinny_matrix matrix;
    int column_count;
    real *c; // rows of whole vectors
    const real *beta;
    bool reads_c; // otherwise c holds nothing yet
} skinny_update;

// One pass down the matrix for a few vectors of columns. Sum n is vector n / rows of row n % rows.
// `count` is the lanes of a single vector.
FX_INLINE void update_columns(fx_type type, int row_count, int vector_count, int count, int column,
                              skinny_update update, prefetch_cursor *cursor) {
    const skinny_matrix matrix = update.matrix;
    const int lanes = v_lanes(), ldc = round_up_to_lanes(update.column_count);
    const int distance = GEMM_KR == 2 ? update.pair_distance : 0;
    const ptrdiff_t offset = column * fx_get_type_size(type);
    FOR_EACH_SUM(DECLARE_SUM)
    for (ptrdiff_t j = matrix.begin; j < matrix.end; j++, j += j & distance) {
        for (int i = 0; i < GEMM_KR; i++)
            prefetch_next_vectors(cursor, &matrix, vector_count, type,
                                  ldc * fx_get_type_size(type));
        FX_UNROLL
        for (int stream = 0; stream < 2; stream++) {
            const char *const rows[] = {matrix.streams[stream][j],
                                        matrix.streams[stream][j + distance]};
            const real *a = update.a + (j + stream * matrix.second_index) * update.lda;
#define LOAD(v)                                                                                    \
    vec x##v = v < vector_count                                                                    \
                   ? gemm_load_k_groups(type, rows, NULL, 0, column + v * lanes, count)            \
                   : v_zero();
            LOAD(0)
            LOAD(1)
            LOAD(2)
            LOAD(3)
#undef LOAD
            if (is_deinterleaved(type) && vector_count > 1)
                load_vector_pair(type, rows[0] + offset, &x0, &x1);
            if (is_deinterleaved(type) && vector_count > 2)
                load_vector_pair(type, rows[0] + offset + lanes * sizeof(real), &x2, &x3);
#define UPDATE(n)                                                                                  \
    if (n < vector_count * row_count)                                                              \
        sum##n = gemm_dot(sum##n, SELECT_OF_4(x, n / row_count), v_set(a[n % row_count]));
            FOR_EACH_SUM(UPDATE)
#undef UPDATE
        }
    }
#define STORE(n)                                                                                   \
    if (n < vector_count * row_count) {                                                            \
        real *c = update.c + n % row_count * ldc + column + n / row_count * lanes;                 \
        v_store(c, v_mul_add(update.reads_c ? v_load(c) : v_zero(),                                \
                             v_set(update.beta[n % row_count]), sum##n));                          \
    }
    FOR_EACH_SUM(STORE)
#undef STORE
}

// `type` and `row_count`, at most SKINNY_MR, are constants.
FX_INLINE void skinny_accumulate(fx_type type, int row_count, skinny_update update) {
    const int lanes = v_lanes(), size = update.column_count;
    const int max_vectors = row_count > 2 ? SKINNY_LOADS : 4;
    prefetch_cursor cursor = begin_prefetch(&update.matrix);
    int column = 0;
#define UPDATE_COLUMNS(vector_count, count)                                                        \
    update_columns(type, row_count, vector_count, count, column, update, &cursor)
    for (; column + max_vectors * lanes <= size; column += max_vectors * lanes)
        UPDATE_COLUMNS(max_vectors, lanes);
    for (; max_vectors > 2 && column + 2 * lanes <= size; column += 2 * lanes)
        UPDATE_COLUMNS(2, lanes);
    for (; column < size; column += lanes) UPDATE_COLUMNS(1, (int)fx_min(lanes, size - column));
#undef UPDATE_COLUMNS
}
