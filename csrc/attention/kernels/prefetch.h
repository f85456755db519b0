// Enqueues the memory that a loop will read next.
#pragma once

#include "kv_loader.h"

// 0 for a strided row, which is left to the hardware prefetcher.
FX_INLINE int64_t get_contiguous_bytes(const fx_layout *layout, int64_t size) {
    return layout->column == fx_get_type_size(layout->type) ? size * layout->column : 0;
}

FX_NOINLINE void enqueue_kv_rows(prefetch_queue *queue, const kv_operand *operand, key_range keys) {
    for (int64_t key = keys.begin, run_length; key < keys.end; key += run_length) {
        const char *start = locate_row(operand, key, keys.end, &run_length);
        enqueue_prefetch(queue, start, operand->layout->row, run_length,
                         get_contiguous_bytes(operand->layout, operand->size));
    }
}

// K and V from key `begin` to the end of its block, or to `end`.
FX_INLINE void enqueue_kv_block(prefetch_queue *queue, const fx_work_tile *work, int64_t begin,
                                int64_t end) {
    const key_range range = {begin, fx_min(end, (begin | (work->problem->block_keys - 1)) + 1)};
    const kv_operand keys = get_keys(work), values = get_values(work);
    enqueue_kv_rows(queue, &keys, range);
    enqueue_kv_rows(queue, &values, range);
}

// `row_bytes` of some of the work's rows, in an operand that has one for each head and query.
FX_NOINLINE void enqueue_query_rows(prefetch_queue *queue, const fx_work_tile *work, int first_row,
                                    int row_count, const char *base, const fx_layout *layout,
                                    int64_t row_bytes) {
    const int64_t heads = work->problem->query_heads_per_kv_head;
    const int run_count = layout->head ? (int)fx_min(heads, row_count) : 1;
    fx_row_cursor cursor = fx_seek_row(work, first_row);
    for (int i = 0; i < run_count; i++, fx_advance_row(&cursor))
        enqueue_prefetch(queue, base + fx_get_row_offset(layout, &cursor), layout->row,
                         fx_divide_up(row_count - i, heads), row_bytes);
}

// Prefetches the queries of the work's tile `tile_index` at once. The packers read a few lines of
// each row at a time, which leaves too few cache misses in flight.
FX_INLINE void prefetch_queries(const fx_work_tile *work, int tile_index) {
    const fx_layout *q = &work->problem->q;
    const int64_t row_bytes = get_contiguous_bytes(q, work->problem->head_size);
    const int first_row = tile_index * work->tile_rows;
    const int row_count = (int)fx_min(work->tile_rows, work->row_count - first_row);
    fx_row_cursor cursor = fx_seek_row(work, first_row);
    for (int row = 0; row < row_count; row++, fx_advance_row(&cursor))
        for (int64_t offset = 0; offset < row_bytes; offset += FX_CACHE_LINE)
            prefetch_address((uintptr_t)work->sequence->q + fx_get_row_offset(q, &cursor) + offset,
                             PREFETCH_TO_L2);
}

FX_INLINE void enqueue_output(prefetch_queue *queue, const fx_work_tile *work) {
    const fx_problem *problem = work->problem;
    enqueue_query_rows(queue, work, 0, work->row_count, work->sequence->out, &problem->out,
                       get_contiguous_bytes(&problem->out, problem->value_size));
}

// The queries and first block of the work that follows, if it is known.
FX_INLINE void enqueue_next_work(prefetch_queue *queue, const fx_work_tile *work) {
    const fx_problem *problem = work->problem;
    const fx_work_tile *next = work->next;
    if (!next) return;
    enqueue_query_rows(queue, next, 0, next->row_count, next->sequence->q, &problem->q,
                       get_contiguous_bytes(&problem->q, problem->head_size));
    const int64_t position =
        next->sequence->q_offset + next->first_row / problem->query_heads_per_kv_head;
    enqueue_kv_block(queue, next, fx_max(position - problem->params->window_left, next->key_begin),
                     next->key_end);
}

// The mask and bias of the work's tile `tile_index`, in the block that starts at `first_key`.
FX_INLINE void enqueue_score_operands(prefetch_queue *queue, const fx_work_tile *work,
                                      const query_tile *tile, int tile_index, int64_t first_key) {
    const fx_problem *problem = work->problem;
    const fx_sequence *sequence = work->sequence;
    const int first_row = tile_index * work->tile_rows;
    const int64_t begin = fx_max(first_key, tile->key_range_union.begin);
    const int64_t key_count =
        fx_min(first_key + problem->block_keys, tile->key_range_union.end) - begin;
    if (key_count <= 0) return;
    if (sequence->mask && problem->mask.column == 1)
        enqueue_query_rows(queue, work, first_row, tile->row_count, sequence->mask + begin,
                           &problem->mask, key_count);
    if (sequence->bias)
        enqueue_query_rows(queue, work, first_row, tile->row_count,
                           sequence->bias + begin * problem->bias.column, &problem->bias,
                           get_contiguous_bytes(&problem->bias, key_count));
}
