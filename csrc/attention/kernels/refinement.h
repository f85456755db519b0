// The float32 side of the int16 kernel: it recomputes the scores that quantization.h finds too
// coarse, and packs V for the rows whose PV product stays in float32. Operands are packed on
// demand.
#pragma once

#include "quantization.h"

#if GEMM_IS_QUANTIZED
#include "gemm/real.h"

typedef struct {
    gemm_packed_a keys;
    gemm_packed_a_transposed values;
    real *queries[FX_MAX_GROUP_TILES];
    char *query_staging;
    // What is packed: a bit for each tile, a bit for each panel of the block's keys, and its
    // values.
    uint32_t packed_tiles, packed_key_panels;
    bool has_values;
} refinement_state;

static_assert(BLOCK_KEYS / GEMM_MR <= 32, "packed_key_panels needs a bit for each panel");

// `state` is NULL while the arena only measures.
FX_INLINE void allocate_refinement(refinement_state *state, fx_arena *arena,
                                   const fx_problem *problem, int tile_count) {
    // A real takes the place of a whole k group.
    const int size = GEMM_KR * problem->head_size;
    real *keys = fx_allocate_from_arena(arena, gemm_get_a_bytes(size));
    real *values =
        fx_allocate_from_arena(arena, GEMM_KR * gemm_get_a_transposed_bytes(problem->value_size));
    char *staging = allocate_staging(arena, MAX_LANES, problem->head_size);
    for (int i = 0; i < tile_count; i++) {
        real *queries = fx_allocate_from_arena(arena, gemm_get_b_bytes(size));
        if (state) state->queries[i] = queries;
    }
    if (!state) return;
    state->keys.buffer = keys, state->values.buffer = values, state->query_staging = staging;
}

FX_INLINE void invalidate_real_block(refinement_state *state) {
    state->packed_key_panels = 0, state->has_values = false;
}

static const real *get_real_queries(refinement_state *state, const query_tile *tile,
                                    const fx_work_tile *work, int tile_index) {
    if (state->packed_tiles >> tile_index & 1) return state->queries[tile_index];
    state->packed_tiles |= 1u << tile_index;
    const fx_layout *q = &work->problem->q;
    const int size = work->problem->head_size;
    row_list list;
    list.type = q->type;
    fx_row_cursor cursor = fx_seek_row(work, tile_index * work->tile_rows);
    for (int row = 0; row < tile->row_count; row++, fx_advance_row(&cursor))
        list.rows[row] = work->sequence->q + fx_get_row_offset(q, &cursor);
    stage_rows(&list, 0, tile->row_count, size, size, q->column, state->query_staging);
    transpose_rows(list.type, list.rows, tile->row_count, size, state->queries[tile_index],
                   tile->lane_count);
    return state->queries[tile_index];
}

FX_INLINE gemm_a get_real_key_panel(refinement_state *state, const kv_block *kv, int key,
                                    int size) {
    const uint32_t bit = 1u << key / GEMM_MR;
    if (!(state->packed_key_panels & bit))
        pack_real_a(&state->keys, &kv->keys, key, key + GEMM_MR, size, true);
    state->packed_key_panels |= bit;
    return gemm_get_panel(&state->keys, key, 0);
}

FX_INLINE void pack_real_values(refinement_state *state, const kv_block *kv, int size) {
    if (!state->has_values)
        pack_real_a_transposed(&state->values, &kv->values, kv->begin, kv->end, size, true);
    state->has_values = true;
}

typedef struct {
    real *scores;
    const real *key_scales, *key_scale_limits;
    int lane_count;
} refinement_context;

// Replaces the coarse scores. A limit or scale that is not finite makes them NaN, which masking
// removes or the fallback kernel recomputes, so no sum here needs a check for overflow.
FX_INLINE void store_refined_scores(const void *opaque, int m, int n, vec s0, vec s1, vec s2,
                                    vec s3) {
    const refinement_context *context = opaque;
    real *scores = context->scores + m * context->lane_count + n;
    const vec limit = v_load(context->key_scale_limits + n), zero = v_sub(limit, limit);
#define STORE(i)                                                                                   \
    const vec scale##i = v_set(context->key_scales[m + i]);                                        \
    v_store(scores + i * context->lane_count,                                                      \
            v_select(v_less(scale##i, limit), v_load(scores + i * context->lane_count),            \
                     v_fma(scale##i, zero, s##i)));
    STORE(0) STORE(1) STORE(2) STORE(3)
#undef STORE
}

FX_INLINE void refine_panel(int vector_count, int size, gemm_a keys, const real *queries,
                            prefetch_queue *queues, refinement_context context) {
    context.lane_count = vector_count * V_LANES;
    run_real_microkernel(vector_count, size, keys, queries, context.lane_count, queues,
                         store_refined_scores, &context);
}

// Recomputes the coarse scores of the MR keys from `key` on.
FX_NOINLINE void refine_scores(refinement_state *state, const tile_error_state *errors,
                               score_block *block, const query_tile *tile, const real *queries,
                               const kv_block *kv, const real *key_scales, int key, int size,
                               prefetch_queue *queues) {
    const refinement_context context = {block->scores + key * tile->lane_count, key_scales + key,
                                        errors->key_scale_limit, 0};
    DISPATCH_VECTOR_COUNT(tile->lane_count, refine_panel, size,
                          get_real_key_panel(state, kv, key, size), queries, queues, context);
}
#endif
