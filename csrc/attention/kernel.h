// The descriptor of an attention kernel: one loop, compiled over one GEMM and compute type.
#pragma once

#include <stdatomic.h>

#include "problem.h"
#include "runtime/registry.h"
#include "runtime/thread_pool.h"

enum {
    FX_MAX_TILE_ROWS = 192,  // three of SVE's longest vectors
    FX_MAX_GROUP_TILES = 16, // that pass through the keys together
};

// A row's partial result, in the compute type, is its unnormalized output and padding, and then
// these statistics, which are counted from its end.
enum {
    FX_HAS_NONFINITE_VALUES = -3, // nonzero if the row's only non-finite outputs come from V
    FX_ROW_MAX = -2,              // the maximum score, before the deferred scale
    FX_ROW_SUM = -1,              // the softmax denominator
};

FX_INLINE int fx_get_partial_length(const fx_problem *problem) {
    return (int)fx_round_up(problem->value_size, 16) + 16;
}

// The rows of one tile that have no final output yet.
typedef struct {
    bool is_pending[FX_MAX_TILE_ROWS];
    bool any_pending;
    bool any_value_failure; // some pending row has a finite row_sum, so V may be the cause
} fx_pending_rows;

// Operates on the partial results of one tile.
typedef struct {
    // Adds `other`, the partial results over further keys.
    void (*merge)(const fx_work_tile *tile, void *partials, const void *other);
    // Writes the output and lse of the pending rows. A row that is not finite stays pending.
    void (*write_output)(const fx_work_tile *tile, const void *partials, fx_pending_rows *pending);
} fx_combine_kernel;

typedef enum { FX_PREFILL, FX_DECODE, FX_BACKWARD } fx_attention_pass;

struct fx_attention_kernel {
    const char *name;
    fx_attention_pass pass;
    fx_type compute_type;
    // For a sequence with `row_count` rows to each KV head.
    bool (*is_supported)(const fx_problem *problem, int64_t row_count, int64_t key_count);
    // These depend on SVE's vector length. A tile may be shorter by multiples of the alignment.
    int (*get_max_tile_rows)(void);
    int (*get_row_alignment)(void);

    // Prepares `workspace`, which is aligned to a cache line, for any number of runs of up to
    // `tile_count` tiles, and returns its size in bytes. With NULL, it only measures.
    size_t (*partition_workspace)(void *workspace, const fx_problem *problem, int tile_count);
    // Leaves the partial results in `workspace`. It returns early if the job is stopped.
    void (*run)(const fx_work_tile *work, void *workspace, fx_job *job, int worker);

    // The members from here to `fallback`, and is_supported, belong to the forward passes.
    void (*read_partials)(const void *workspace, int tile_index, void *partials);
    const fx_combine_kernel *combine;

    // A prefill kernel with more precision or range, for the rows that this one leaves non-finite.
    const fx_attention_kernel *fallback;
    _Atomic int64_t *run_count; // for tests
};

FX_INLINE size_t fx_get_partial_size(const fx_attention_kernel *kernel, const fx_problem *problem) {
    return (size_t)fx_get_partial_length(problem) * fx_get_type_size(kernel->compute_type);
}

// The back end's first forward kernel that supports the sequence.
const fx_attention_kernel *fx_select_kernel(const fx_backend *backend, const fx_problem *problem,
                                            int64_t row_count, int64_t key_count);
const fx_attention_kernel *fx_select_backward_kernel(const fx_backend *backend,
                                                     const fx_problem *problem);

FX_INLINE void fx_count_kernel_run(const fx_attention_kernel *kernel) {
    atomic_fetch_add_explicit(kernel->run_count, 1, memory_order_relaxed);
}
