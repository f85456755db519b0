// The state that the stages share: a tile of query rows, and its scores against one block of keys.
//
// Scores lie key by key: scores[key * scores_per_key + row]. In prefill a key has one or more whole
// vectors. In decode a vector holds `keys_per_vector` keys, and the per-lane arrays repeat with
// period `scores_per_key`. Either way a lane belongs to one row, so the stages serve both.
#pragma once

#include "attention/kernel.h"
#include "gemm/gemm.h"

enum {
    BLOCK_KEYS = FX_MAX_BLOCK_KEYS,
    MAX_LANES = GEMM_MAX_NR,
    WORD_KEYS = 32, // in one word of visibility bits
    BLOCK_WORDS = BLOCK_KEYS / WORD_KEYS,
};

static_assert((int)MAX_LANES <= FX_MAX_TILE_ROWS, "the scheduler's arrays must hold a tile");
static_assert((int)BLOCK_KEYS <= GEMM_MAX_K, "the packers must hold a block");

typedef struct {
    int64_t begin, end;
} key_range;

typedef struct {
    int row_count, scores_per_key, keys_per_vector;
    int lane_count; // the length of the per-lane arrays, in whole vectors
    key_range key_range_union, key_range_intersection; // of the rows' ranges
    gemm_packed_b q;
    real *output_accumulator;
    bool has_output; // until then, the accumulator is uninitialized

    // Per lane.
    FX_ALIGNED real row_max[MAX_LANES];
    FX_ALIGNED real row_sum[MAX_LANES];
    FX_ALIGNED real negated_alibi_slope[MAX_LANES];
    int64_t position[MAX_LANES];

    // Per row. A row sees no key outside [key_begin, key_end).
    int64_t key_begin[MAX_LANES], key_end[MAX_LANES];
    const char *mask_rows[MAX_LANES], *bias_rows[MAX_LANES];
} query_tile;

// One tile against one block.
typedef struct {
    int64_t first_key; // of the block
    int begin, end;    // keys counted from first_key, in multiples of the loop's key alignment
    bool needs_mask;   // some of those scores are hidden; `visible` says which
    FX_ALIGNED real_bits visible[BLOCK_WORDS][MAX_LANES];
    FX_ALIGNED real block_max[MAX_LANES];
    FX_ALIGNED real rescale_factor[MAX_LANES]; // for the accumulators of the earlier blocks
    FX_ALIGNED real scores[BLOCK_KEYS * MAX_LANES];
} score_block;

FX_INLINE key_range get_row_range(const query_tile *tile, int row) {
    return (key_range){tile->key_begin[row], tile->key_end[row]};
}

FX_INLINE key_range unite_ranges(key_range a, key_range b) {
    if (b.begin >= b.end) return a;
    return a.begin >= a.end ? b : (key_range){fx_min(a.begin, b.begin), fx_max(a.end, b.end)};
}
