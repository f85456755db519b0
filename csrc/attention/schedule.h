// Divides sequences into work items: one tile of one KV head, against all its keys or one split.
//
// A sequence's kernel and splits follow from its own sizes alone, splits are merged in order, and
// the rows of a tile don't affect each other. So its bits don't depend on the thread count or on
// the rest of the batch, which only decide which thread computes what.
#pragma once

#include "kernel.h"

typedef struct {
    fx_sequence sequence;
    const fx_attention_kernel *kernel;
    int64_t row_count, tile_count; // for each KV head
    int64_t key_begin, key_end, split_keys;
    int tile_rows, split_count;
    double tile_cost; // in multiply-adds
    // Each split is a work item. Shared memory holds their partial results at `shared_offset`, and
    // then a count of finished splits for each tile.
    bool parallel_split_kv;
    size_t shared_offset;
    int64_t first_work_item;
} fx_sequence_plan;

// The schedule of a batch of sequences.
typedef struct {
    const fx_problem *problem;
    fx_sequence_plan *sequences;
    int sequence_count, thread_count;
    int64_t work_item_count, max_chunk;
    int group_tiles; // the most tiles that pass through the keys together, sharing each block
    bool are_query_heads_interleaved;
    size_t shared_size; // bytes
} fx_schedule;

// Calls `consume` with the schedule of each batch of sequences, until one fails.
fx_status fx_for_each_schedule(const fx_attention_params *params, int max_threads,
                               fx_status (*consume)(const fx_schedule *, void *context),
                               void *context);

// Consecutive work items that pass through the keys together.
typedef struct {
    const fx_sequence_plan *plan;
    int64_t kv_head, first_tile;
    int tile_count, split;
} fx_tile_group;

// The first group among work items [begin, end). From the outermost, items run through splits,
// bands of tiles, heads and a band's tiles. A band is usually a whole head. Tiles run in descending
// order, so that a causal head ends with its cheapest.
fx_tile_group fx_find_tile_group(const fx_schedule *schedule, int64_t begin, int64_t end);

// The same, where `begin` is the work item after the group `previous`.
fx_tile_group fx_find_next_tile_group(const fx_schedule *schedule, const fx_tile_group *previous,
                                      int64_t begin, int64_t end);

// A group against all its keys.
fx_work_tile fx_get_work_tile(const fx_schedule *schedule, const fx_tile_group *group);

FX_INLINE fx_work_tile fx_select_split(fx_work_tile work, const fx_sequence_plan *plan, int split) {
    work.key_begin += split * plan->split_keys;
    work.key_end = fx_min(work.key_begin + plan->split_keys, work.key_end);
    return work;
}

// The bytes of a sequence's partial results in shared memory.
FX_INLINE size_t fx_get_shared_partials_size(const fx_problem *problem,
                                             const fx_sequence_plan *plan) {
    return problem->kv_head_count * plan->split_count * plan->row_count *
           fx_get_partial_size(plan->kernel, problem);
}
