// softmax's write stage for a row whose contiguous axis is not its innermost in C order.
//
// A result depends on its index only through its chunk's statistics. So this stage recomputes the
// terms in memory order, with each lane's own statistics, and transposes nothing.
//
// A line is a range of the contiguous axis. Consecutive elements of a line are `step` apart in C
// order, and line j + 1 holds the successors of line j's elements, for j + 1 < step.
#pragma once

#include "logits.h"
#include "math/softmax_term.h"

// The statistics of each element of the current line.
typedef struct {
    FX_ALIGNED real fields[FX_STATISTIC_COUNT][FX_REDUCE_LINE_ELEMENTS];
} line_statistics;

FX_INLINE void gather_statistics(const reduction_tile *tile, int64_t row, int64_t index,
                                 line_statistics *statistics, int element) {
    for (int field = 0; field < FX_STATISTIC_COUNT; field++)
        statistics->fields[field][element] =
            get_statistic(tile, (uint64_t)index / get_chunk_length(), field)[row];
}

// The operations of compute_term, prescale_terms and normalize_vector, so that the bits are equal.
FX_INLINE vec compute_line_result(fx_type type, const char *x, const line_statistics *statistics,
                                  int i) {
    vec logit = v_load_as(type, x + i * fx_get_type_size(type), v_lanes());
    vec term = v_softmax_term(v_sub(logit, v_load(statistics->fields[SHIFT] + i)));
    if (TERM_SCALE != 1) term = v_mul(term, v_load(statistics->fields[MAX_COUNT] + i));
    return v_mul(term, v_load(statistics->fields[RESIDUAL_SUM] + i));
}

// Requires length >= lanes. The last vector is loaded first, since `to` may equal `x`.
FX_INLINE void write_line_as(fx_type type, char *to, const char *x,
                             const line_statistics *statistics, int length) {
    const int lanes = v_lanes(), size = fx_get_type_size(type);
#define RESULT(i) compute_line_result(type, x, statistics, i)
#define STORE(i, result) v_store_as(type, to + (i) * size, result, lanes)
    const vec last = RESULT(length - lanes);
    int i = 0;
    for (; i + 4 * lanes < length; i += 4 * lanes) {
        for (int j = 0; V_MAX_LANES > 1 && j < 4 * lanes * size; j += FX_CACHE_LINE) {
            const uintptr_t offset = i * size + j + FX_REDUCE_CONTIGUOUS_BYTES;
            __builtin_prefetch((const void *)((uintptr_t)x + offset));
            __builtin_prefetch((const void *)((uintptr_t)to + offset), 1);
        }
        vec a = RESULT(i), b = RESULT(i + lanes), c = RESULT(i + 2 * lanes),
            d = RESULT(i + 3 * lanes);
        STORE(i, a), STORE(i + lanes, b), STORE(i + 2 * lanes, c), STORE(i + 3 * lanes, d);
    }
    for (; i + lanes < length; i += lanes) STORE(i, RESULT(i));
    STORE(length - lanes, last);
#undef RESULT
#undef STORE
}

FX_NOINLINE FX_INTERLEAVE void write_line(fx_type type, char *to, const char *x,
                                          const line_statistics *statistics, int length) {
    DISPATCH_VECTOR_TYPE(type, write_line_as, to, x, statistics, length);
}

// Writes `line_count` consecutive lines of `length` elements, from element `index` of `row` on.
static void write_lines(const reduction_tile *tile, int64_t row, int64_t index, int64_t step,
                        int64_t line_count, int length) {
    const fx_reduction_plan *plan = tile->plan;
    const uint64_t chunk_length = get_chunk_length();
    line_statistics statistics;
    // For each line number modulo chunk_length, a linked list of the elements that start a chunk.
    int16_t heads[FX_REDUCE_CHUNK_VECTORS * V_MAX_LANES], links[FX_REDUCE_LINE_ELEMENTS];
    for (int i = 0; i < fx_min(line_count, chunk_length); i++) heads[i] = -1;
    for (int element = 0; element < length; element++) {
        gather_statistics(tile, row, index + element * step, &statistics, element);
        const int64_t line =
            (chunk_length - (index + element * step) % chunk_length) % chunk_length;
        if (line < line_count) links[element] = heads[line], heads[line] = (int16_t)element;
    }
    const fx_axis *inner_axis = plan->reduced;
    char *x = NULL, *to = NULL;
    for (int64_t line = 0, inner_count = 0; line < line_count; line++, index++, inner_count--) {
        if (inner_count) {
            x += inner_axis->strides[FX_INPUT], to += inner_axis->strides[FX_OUTPUT];
        } else {
#define ADDRESS(operand)                                                                           \
    (tile->data[operand] + row * plan->kept->strides[operand] +                                    \
     compute_offset(index, inner_axis, plan->reduced_count, operand))
            x = ADDRESS(FX_INPUT), to = ADDRESS(FX_OUTPUT);
#undef ADDRESS
            inner_count = inner_axis->size - index % inner_axis->size;
        }
        for (int element = heads[line % chunk_length]; element >= 0; element = links[element])
            gather_statistics(tile, row, index + element * step, &statistics, element);
        write_line(plan->types[FX_OUTPUT], to, x, &statistics, length);
    }
}

// Writes the tile's share of each row's lines, which are not the elements that the tile summed.
static void write_in_memory_order(const reduction_tile *tile) {
    const fx_reduction_plan *plan = tile->plan;
    const int64_t size = plan->reduced[plan->line_axis].size, step = plan->line_step;
    // Blocks of nearly equal length divide the contiguous axis, so that each fills a vector.
    const int64_t block_count = fx_divide_up(size, FX_REDUCE_LINE_ELEMENTS);
    const int64_t lines_per_row = plan->row_length / size * block_count,
                  lines_per_tile = fx_divide_up(lines_per_row, plan->tiles_per_row);
    const int64_t begin = tile->begin / plan->tile_length * lines_per_tile,
                  end = fx_min(begin + lines_per_tile, lines_per_row);
    for (int64_t line = begin, line_count; line < end; line += line_count) {
        const int64_t block = line / step % block_count, outer = line / step / block_count;
        const int64_t first = block * (size / block_count) + fx_min(block, size % block_count);
        const int length = (int)(size / block_count + (block < size % block_count));
        line_count = fx_min(end - line, step - line % step);
        for (int64_t row = 0; row < tile->row_count; row++)
            write_lines(tile, row, (outer * size + first) * step + line % step, step, line_count,
                        length);
    }
}
