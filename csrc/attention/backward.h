// The backward pass, as its scheduler and its kernel share it.
//
// A group is consecutive tiles of one KV head, against one split of the keys. It passes through
// them once, keeps its dq, and adds its share of dk, dv and dbias to those arrays block by block.
// Groups are numbered, and add to an element in that order. So the bits are the same whichever
// threads run them.
#pragma once

#include "kernel.h"

// The state of one job that its groups share.
typedef struct {
    // For each group: it adds nothing more for keys below this.
    _Atomic int64_t *progress;
    atomic_bool needs_float64;
} fx_backward_state;

typedef struct {
    int64_t begin, end;
} fx_group_indices;

// What a backward kernel's `run` receives, as a pointer to the first member.
typedef struct {
    fx_work_tile tile;
    const fx_sequence_gradients *gradients;
    const char *next_dout;  // of the sequence of tile.next
    double *sink_gradients; // zeros, one for each query head of the KV head; NULL without dsinks
    fx_backward_state *state;
    int64_t group_index;
    fx_group_indices key_conflicts;   // the earlier groups that may add to the same dk, dv or dbias
    fx_group_indices query_conflicts; // those that must finish before this one adds to dq
} fx_backward_work;

FX_INLINE double fx_load_lse(const fx_work_tile *work, const fx_row_cursor *cursor) {
    const fx_layout *layout = &work->problem->lse;
    const char *address = work->sequence->lse + fx_get_row_offset(layout, cursor);
    return layout->type == FX_FLOAT64 ? *(const double *)address : *(const float *)address;
}

// Progress values beyond every key.
#define FX_ALL_KEYS_DONE (INT64_MAX - 1)
#define FX_GROUP_DONE INT64_MAX

// Waits until the progress of each of `groups` exceeds `progress`, and drops finished groups from
// their start. Returns false if the job is stopped.
bool fx_wait_for_groups(const fx_backward_state *state, fx_group_indices *groups, int64_t progress,
                        fx_job *job, int worker);

FX_INLINE void fx_publish_progress(const fx_backward_work *work, int64_t key) {
    atomic_store_explicit(&work->state->progress[work->group_index], key, memory_order_release);
}

typedef struct {
    fx_sequence sequence;
    fx_sequence_gradients gradients;
    int64_t group_count, groups_per_split; // for each KV head
    int64_t split_keys;
    int group_rows;
    // This many KV heads are one work item each, so their groups never wait. Each group of the
    // later heads is a work item.
    int64_t head_item_count;
    int64_t first_work_item, first_group;
} fx_backward_plan;

// The schedule of a batch of sequences.
typedef struct {
    const fx_problem *problem;
    const fx_attention_kernel *kernel;
    fx_backward_plan *plans;
    int sequence_count, thread_count;
    int64_t work_item_count, group_count, max_chunk;
    int group_tiles;
    // A gradient is broadcast over the batch or the KV heads, so any two groups may conflict.
    bool shares_gradients;
} fx_backward_schedule;

// Calls `consume` with the schedule of each batch of sequences, until one fails.
fx_status fx_for_each_backward_schedule(const fx_attention_params *params, int max_threads,
                                        fx_status (*consume)(const fx_backward_schedule *, void *),
                                        void *context);

// Groups [begin, end) of one KV head.
typedef struct {
    const fx_backward_plan *plan;
    int64_t kv_head, begin, end;
} fx_group_range;

fx_group_range fx_locate_backward_item(const fx_backward_schedule *schedule, int64_t work_item);

// Within a split, groups run from the last rows to the first, so that a causal head ends with its
// cheapest.
fx_work_tile fx_get_group_rows(const fx_backward_schedule *schedule, const fx_backward_plan *plan,
                               int64_t kv_head, int64_t group);
