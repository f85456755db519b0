// An attention call as the scheduler and the kernels see it.
//
// The query heads that share a KV head are folded into rows: row = query * query_heads_per_kv_head
// + head. A tile is a few consecutive rows, and a block is a few consecutive keys.
#pragma once

#include "base/dtype.h"
#include "params.h"

// The last three axes of an operand. Strides are in bytes, and 0 for a broadcast axis.
typedef struct {
    fx_type type;
    ptrdiff_t head, row, column;
} fx_layout;

enum { FX_MAX_BLOCK_KEYS = 128 };

// float32 rounds wide terms by over 2^-14 in a row whose maximum score exceeds this.
#define FX_MAX_FLOAT32_WIDE_SCORE 0x1p10

// What all the sequences of a call share. Kernels read scalar options from `params`.
typedef struct {
    const fx_attention_params *params;
    fx_layout q, k, v, out, lse, mask, bias;
    fx_layout dout, dq, dk, dv, dbias; // in the backward pass
    int64_t kv_head_count, query_heads_per_kv_head;
    int head_size, value_size;
    int block_keys; // FX_MAX_BLOCK_KEYS, or half of that for large heads
    int64_t page_size;
    ptrdiff_t k_page_stride, v_page_stride;
    fx_type compute_type;
    // Unless an option modifies them, scores stay unscaled until their maximum is subtracted, which
    // saves a pass and a rounding. `deferred_scale` is the scale then, and otherwise 1.
    bool modifies_scores;
    double deferred_scale;
    bool use_approximate_exp;
    bool has_wide_terms;       // a float64 bias or ALiBi distances, which float32 may round
    bool recomputes_delta;     // the backward pass does not take delta from a 16-bit `out`
    bool has_float32_bias_sum; // the forward pass adds the bias to the scores in float32
} fx_problem;

FX_INLINE bool fx_modifies_scores(const fx_attention_params *params) {
    const bool can_defer_scale = params->scale > 0x1p-30 && params->scale < 0x1p30;
    return !can_defer_scale || params->softcap || params->bias.data || params->alibi_slopes;
}

// One batch entry. Absent operands are NULL.
typedef struct {
    const char *q, *k, *v, *mask, *bias;
    char *out, *lse, *row_max;
    const int64_t *pages;
    int64_t query_count, key_count;
    int64_t q_offset; // the first query's position
    int64_t batch_index;
} fx_sequence;

typedef struct {
    const char *dout;
    char *dq, *dk, *dv, *dbias;
} fx_sequence_gradients;

// These resolve broadcasting, packing and paging. `params` is validated, and outlives the results.
fx_problem fx_describe_problem(const fx_attention_params *params);
int64_t fx_count_sequences(const fx_attention_params *params);
void fx_describe_sequence(fx_sequence *sequence, const fx_attention_params *params,
                          int64_t batch_index);
fx_sequence_gradients fx_describe_gradients(const fx_attention_params *params, int64_t batch_index);

// Consecutive tiles of one KV head, against a range of keys.
typedef struct fx_work_tile {
    const fx_problem *problem;
    const fx_sequence *sequence;
    int64_t kv_head, first_row;
    int row_count, tile_rows;
    int64_t key_begin, key_end;
    bool isolate_nonfinite;          // keep non-finite values from the rows that don't see them
    bool allows_infinite_scores;     // as an infinite key needs; run.c then reads the overflow flag
    const struct fx_work_tile *next; // this thread's next work, if known; for prefetching
} fx_work_tile;

FX_INLINE int fx_count_tiles(const fx_work_tile *work) {
    return (int)fx_divide_up(work->row_count, work->tile_rows);
}

FX_INLINE fx_work_tile fx_select_tile(fx_work_tile work, int tile_index) {
    work.first_row += tile_index * work.tile_rows;
    work.row_count = (int)fx_min(work.tile_rows, work.row_count - tile_index * work.tile_rows);
    return work;
}

// Iterates over the (query, head) of consecutive rows.
typedef struct {
    int64_t query, head, first_head, end_head;
} fx_row_cursor;

// `row` counts from the work's first row.
FX_INLINE fx_row_cursor fx_seek_row(const fx_work_tile *work, int row) {
    const int64_t heads = work->problem->query_heads_per_kv_head, index = work->first_row + row;
    const int64_t first_head = work->kv_head * heads;
    if (!index) return (fx_row_cursor){0, first_head, first_head, first_head + heads};
    return (fx_row_cursor){index / heads, first_head + index % heads, first_head,
                           first_head + heads};
}

FX_INLINE void fx_advance_row(fx_row_cursor *cursor) {
    if (++cursor->head == cursor->end_head) cursor->head = cursor->first_head, cursor->query++;
}

FX_INLINE ptrdiff_t fx_get_row_offset(const fx_layout *layout, const fx_row_cursor *cursor) {
    return cursor->head * layout->head + cursor->query * layout->row;
}
