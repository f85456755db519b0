// How one call of softmax, log_softmax or logsumexp is partitioned into tiles.
//
// A row is the elements that are reduced together, in C order. A group is consecutive rows, and a
// tile is tile_length elements of each row of a group. The order of summation depends only on
// row_length, so the layout, the tile shape and the thread count do not change the result.
#pragma once

#include "runtime/registry.h"
#include "runtime/tuning.h"

enum { FX_INPUT, FX_WEIGHTS, FX_OUTPUT, FX_SIGNS, FX_OPERAND_COUNT };

enum {
    FX_MAX_AXES = 64,
    FX_STATISTIC_COUNT = 3, // values stored per chunk and row
};

typedef struct {
    int64_t size;
    ptrdiff_t strides[FX_OPERAND_COUNT]; // in bytes
} fx_axis;

typedef struct {
    fx_reduction function;
    fx_type types[FX_OPERAND_COUNT]; // storage types
    fx_type compute_type;
    int element_bytes[FX_OPERAND_COUNT];
    char *data[FX_OPERAND_COUNT];

    // Innermost first, and at least one of each. The rows of a group are consecutive along kept[0].
    int kept_count, reduced_count;
    fx_axis kept[FX_MAX_AXES], reduced[FX_MAX_AXES];
    int64_t row_length, chunk_count; // elements and chunks per row

    int64_t rows_per_group, group_count;
    int64_t tile_length, tiles_per_row; // with several tiles, each stage is a separate job
    int thread_count;

    // A panel is one row, or if rows_in_lanes, one row per lane, interleaved.
    bool rows_in_lanes;
    int64_t pitch; // elements between consecutive panels in scratch
    // A direct operand is contiguous and has the compute type, so it is not copied to scratch.
    bool is_input_direct, is_output_direct, use_streaming_stores;
    // The output is contiguous along the lanes, so results go from registers to it, not to scratch.
    bool is_store_fused;
    // A group's write stage runs inside the next group's sum stage, so a worker holds the
    // statistics of two groups.
    bool is_write_deferred;
    // log_softmax's sum stage copies x to the output, so that the write stage accesses only that.
    bool are_logits_copied;
    // Unless 0, softmax's write stage runs along reduced[line_axis], which is contiguous, and whose
    // consecutive elements are line_step apart in C order.
    int line_axis;
    int64_t line_step;

    // A worker's scratch holds a tile, a tile of weights and its group's statistics, each if
    // needed.
    size_t tile_bytes, statistics_bytes, worker_bytes;
    char *shared_statistics; // of every group, if tiles_per_row > 1
} fx_reduction_plan;

// A bit set of stages. A work item is a tile, or a group if the set is only FX_STAGE_MERGE.
enum { FX_STAGE_SUM = 1, FX_STAGE_MERGE = 2, FX_STAGE_WRITE = 4 };

struct fx_reduction_kernel {
    int (*get_lane_count)(void);
    // Runs `stages` on work items [begin, end). `scratch` has worker_bytes, aligned to a cache
    // line. Requires the default floating-point mode.
    void (*run)(const fx_reduction_plan *plan, int stages, int64_t begin, int64_t end,
                char *scratch);
};

// FX_FLOAT64 if any operand has that type, or else FX_FLOAT32.
fx_type fx_select_compute_type(const fx_array operands[FX_OPERAND_COUNT]);

// Takes fx_reduce's arguments and the kernel's lane count. The input must not be empty. Fills every
// member but shared_statistics.
void fx_plan_reduction(fx_reduction_plan *plan, fx_reduction function, uint64_t axes,
                       const fx_array operands[FX_OPERAND_COUNT], int lanes);

// Call between the merge and write stages, if tiles_per_row > 1. A result of log_softmax does not
// depend on its index in the row, so this sorts the reduced axes by stride to avoid transposition.
void fx_plan_write_stage(fx_reduction_plan *plan);
