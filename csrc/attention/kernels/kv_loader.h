// Locates rows of K and V, dense or paged, and loads them block by block.
#pragma once

#include "runtime/tuning.h"
#include "staging.h"

// K or V of one KV head.
typedef struct {
    const char *head;
    const fx_layout *layout;
    const int64_t *pages; // or NULL
    int64_t page_size;
    ptrdiff_t page_stride;
    int size; // of a row
} kv_operand;

FX_INLINE kv_operand get_keys(const fx_work_tile *work) {
    const fx_problem *problem = work->problem;
    return (kv_operand){work->sequence->k + work->kv_head * problem->k.head,
                        &problem->k,
                        work->sequence->pages,
                        problem->page_size,
                        problem->k_page_stride,
                        problem->head_size};
}

FX_INLINE kv_operand get_values(const fx_work_tile *work) {
    const fx_problem *problem = work->problem;
    return (kv_operand){work->sequence->v + work->kv_head * problem->v.head,
                        &problem->v,
                        work->sequence->pages,
                        problem->page_size,
                        problem->v_page_stride,
                        problem->value_size};
}

// The row of `key`. `run_length` receives the keys from there up to `end` that share its page.
FX_INLINE const char *locate_row(const kv_operand *operand, int64_t key, int64_t end,
                                 int64_t *run_length) {
    const char *page = operand->head;
    *run_length = end - key;
    if (operand->pages) {
        page += operand->pages[key / operand->page_size] * operand->page_stride;
        key %= operand->page_size;
        *run_length = fx_min(*run_length, operand->page_size - key);
    }
    return page + key * operand->layout->row;
}

// Lists the rows of `count` keys from `first_key` on.
FX_INLINE void locate_rows(const char **rows, const kv_operand *operand, int64_t first_key,
                           int count) {
    const ptrdiff_t stride = operand->layout->row;
    for (int64_t i = 0, run_length; i < count; i += run_length) {
        const char *row = locate_row(operand, first_key + i, first_key + count, &run_length);
        for (int64_t j = 0; j < run_length; j++, row += stride) rows[i + j] = row;
    }
}

// Keys [begin, end) of a block, counted from its start, as rows that the GEMM layer can read. Rows
// of zeros follow them.
typedef struct {
    int begin, end;
    row_list keys, values;
    char *key_staging, *value_staging, *zero_row;
} kv_block;

FX_INLINE size_t get_zero_row_size(const fx_problem *problem) {
    return fx_max(problem->head_size, problem->value_size) * sizeof(real);
}

// `block` is NULL while the arena only measures. key_staging also holds a tile of queries.
FX_INLINE void allocate_kv_block(kv_block *block, fx_arena *arena, const fx_problem *problem) {
    char *zero_row = fx_allocate_from_arena(arena, get_zero_row_size(problem));
    char *key_staging = allocate_staging(arena, GEMM_MAX_ROWS, problem->head_size);
    char *value_staging = allocate_staging(arena, BLOCK_KEYS, problem->value_size);
    if (!block) return;
    block->zero_row = memset(zero_row, 0, get_zero_row_size(problem));
    block->key_staging = key_staging, block->value_staging = value_staging;
}

// Loads the part of `range` in the block that starts at `first_key`. They must overlap.
// Its start is aligned to `key_alignment`, a power of two, and zeros pad it to a multiple.
FX_INLINE void load_kv_block(kv_block *block, const fx_work_tile *work, int64_t first_key,
                             key_range range, int key_alignment) {
    const fx_problem *problem = work->problem;
    const int begin = block->begin = (int)fx_max(range.begin - first_key, 0) & -key_alignment;
    const int end = block->end = (int)fx_min(range.end - first_key, problem->block_keys);
    const kv_operand keys = get_keys(work), values = get_values(work);
    block->keys.type = problem->k.type, block->values.type = problem->v.type;
    locate_rows(block->keys.rows + begin, &keys, first_key + begin, end - begin);
    locate_rows(block->values.rows + begin, &values, first_key + begin, end - begin);
    stage_rows(&block->keys, begin, end, keys.size, gemm_get_source_size(keys.size),
               problem->k.column, block->key_staging);
    stage_rows(&block->values, begin, end, values.size, values.size, problem->v.column,
               block->value_staging);
    for (int key = end; key & (key_alignment - 1); key++)
        block->keys.rows[key] = block->values.rows[key] = block->zero_row;
}
