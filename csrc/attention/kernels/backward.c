// The backward loop of FlashAttention. For each block of keys, each tile of the row group runs
//
//   S^T = K . Q^T          P = exp(S - lse)
//   dP^T = V . dO^T        dS = P * (dP - delta)
//   dQ^T += K^T . dS^T
//
// with its rows in the lanes, as in prefill. Then the whole group, with the columns in the lanes,
// runs
//
//   dV = P^T . dO          dK = dS^T . Q
#include "descriptor.h"
#include "gradient_tile.h"
#include "prefetch.h"
#include "score_mod.h"
#include "softmax.h"

static_assert(GEMM_KR == 1 && !GEMM_IS_QUANTIZED, "P and dS are read as A in place, as reals");

// A matrix of the group against one block: [key * stride + row].
typedef struct {
    real *probabilities;                    // after dropout
    real *score_gradients, *bias_gradients; // before and after the softcap
    int stride;
} group_block;

typedef struct {
    int begin, end;
} block_range;

typedef struct {
    gradient_tile *tiles;
    row_panels q_panels, dout_panels;
    tile_scratch scratch;
    group_block group;
    real *dk, *dv; // of one block, in rows of whole vectors
    bias_block bias;
} workspace_buffers;

typedef struct {
    const fx_problem *problem;
    workspace_buffers buffers;
    block_range tile_ranges[FX_MAX_GROUP_TILES]; // the keys of the block that each tile computed
    kv_block kv;
    gemm_packed_a keys, values;
    gemm_packed_a_transposed transposed_keys;
    bool needs_float64;
    score_block block;
    // These have the scores' layout. dS replaces dP.
    FX_ALIGNED real probability_gradients[BLOCK_KEYS * MAX_LANES];
    FX_ALIGNED real dropout_factors[BLOCK_KEYS * MAX_LANES];
    FX_ALIGNED real softcap_derivatives[BLOCK_KEYS * MAX_LANES];
    prefetch_queue queues[2];
} workspace;

FX_INLINE real *allocate_reals(fx_arena *arena, int row_count, int size) {
    return (real *)allocate_staging(arena, row_count, size);
}

static size_t partition_workspace(void *memory, const fx_problem *problem, int tile_count) {
    fx_arena arena = {memory, 0};
    workspace *space = fx_allocate_from_arena(&arena, sizeof *space);
    workspace_buffers buffers;
    const int head_size = problem->head_size, value_size = problem->value_size;
    const int q_size = round_up_to_lanes(head_size), dout_size = round_up_to_lanes(value_size);
    const int max_size = (int)fx_max(q_size, dout_size), max_rows = tile_count * gemm_get_nr();
    buffers.tiles = fx_allocate_from_arena(&arena, tile_count * sizeof *buffers.tiles);
    for (int i = 0; i < tile_count; i++) {
        real *q = fx_allocate_from_arena(&arena, gemm_get_b_bytes(head_size));
        real *dout = fx_allocate_from_arena(&arena, gemm_get_b_bytes(value_size));
        real *dq =
            allocate_reals(&arena, gemm_get_nr(), (int)fx_round_up(head_size, get_panel_columns()));
        if (!space) continue;
        buffers.tiles[i].base.q.data = q, buffers.tiles[i].dout.data = dout;
        buffers.tiles[i].base.output_accumulator = dq;
    }
    buffers.q_panels = (row_panels){allocate_reals(&arena, max_rows, q_size), q_size, max_rows};
    buffers.dout_panels =
        (row_panels){allocate_reals(&arena, max_rows, dout_size), dout_size, max_rows};
    buffers.scratch.first_staging = allocate_staging(&arena, gemm_get_nr(), max_size);
    buffers.scratch.second_staging = allocate_staging(&arena, gemm_get_nr(), max_size);
    buffers.scratch.first_row = allocate_reals(&arena, 1, max_size);
    buffers.scratch.second_row = allocate_reals(&arena, 1, max_size);
    // An odd count of cache lines spreads the keys over the cache sets.
    const int line = FX_CACHE_LINE / sizeof(real);
    const int stride = buffers.group.stride = (int)(fx_divide_up(max_rows, line) | 1) * line;
    buffers.group.probabilities = allocate_reals(&arena, BLOCK_KEYS, stride);
    buffers.group.score_gradients = allocate_reals(&arena, BLOCK_KEYS, stride);
    buffers.group.bias_gradients = problem->params->softcap
                                       ? allocate_reals(&arena, BLOCK_KEYS, stride)
                                       : buffers.group.score_gradients;
    buffers.dk = allocate_reals(&arena, BLOCK_KEYS, q_size);
    buffers.dv = allocate_reals(&arena, BLOCK_KEYS, dout_size);
    real *keys = fx_allocate_from_arena(&arena, gemm_get_a_bytes(head_size));
    real *values = fx_allocate_from_arena(&arena, gemm_get_a_bytes(value_size));
    real *transposed_keys = fx_allocate_from_arena(&arena, gemm_get_a_transposed_bytes(head_size));
    buffers.bias = allocate_bias_block(&arena);
    allocate_kv_block(space ? &space->kv : NULL, &arena, problem);
    if (space) {
        space->problem = problem, space->buffers = buffers;
        space->keys.buffer = keys, space->values.buffer = values;
        space->transposed_keys.buffer = transposed_keys;
    }
    return arena.used_bytes;
}

// The GEMMs. Each stores its C, or adds to it, with m * ldc + n as the index.

typedef struct {
    real *c;
    int ldc;
    bool accumulates;
} product_context;

FX_INLINE void store_product(const void *opaque, int m, int n, vec c0, vec c1, vec c2, vec c3) {
    const product_context *context = opaque;
    real *c = context->c + m * context->ldc + n;
#define STORE(i)                                                                                   \
    v_store(c + i * context->ldc,                                                                  \
            context->accumulates ? v_add(v_load(c + i * context->ldc), c##i) : c##i);
    STORE(0)
    STORE(1)
    STORE(2)
    STORE(3)
#undef STORE
}

FX_INLINE void multiply_keys_as(int vector_count, workspace *space, const gemm_packed_a *a,
                                const real *b, int size, real *c) {
    const int lane_count = vector_count * v_lanes(),
              chunk = size <= FX_MAX_UNCHUNKED_K ? size : FX_CHUNK_K;
    int first_k = 0;
    do {
        const int k = (int)fx_min(chunk, size - first_k);
        for (int key = space->block.begin; key < space->block.end; key += GEMM_MR)
            gemm_microkernel(vector_count, k, gemm_get_panel(a, key, first_k),
                             b + first_k * lane_count, lane_count, space->queues, store_product,
                             &(product_context){c + key * lane_count, lane_count, first_k > 0});
    } while ((first_k += chunk) < size);
}

// S^T or dP^T: the block's rows of `a` against a tile's `b`, both of `size` columns.
FX_NOINLINE void multiply_keys(workspace *space, const gemm_packed_a *a, const gemm_packed_b *b,
                               int size, real *c) {
    DISPATCH_VECTOR_COUNT(b->ldb, multiply_keys_as, space, a, b->data, size, c);
}

FX_INLINE void accumulate_dq_as(int vector_count, workspace *space, query_tile *tile) {
    const int lane_count = vector_count * v_lanes(), begin = space->block.begin;
    const int k = (int)fx_min(space->block.end, space->kv.end) - begin;
    for (int column = 0; column < space->problem->head_size; column += GEMM_MR)
        gemm_microkernel(vector_count, k,
                         gemm_get_transposed_panel(&space->transposed_keys, column, begin),
                         space->probability_gradients + begin * lane_count, lane_count,
                         space->queues, store_product,
                         &(product_context){tile->output_accumulator + column * lane_count,
                                            lane_count, tile->has_output});
}

FX_NOINLINE void accumulate_dq(workspace *space, query_tile *tile) {
    DISPATCH_VECTOR_COUNT(tile->lane_count, accumulate_dq_as, space, tile);
    tile->has_output = true;
}

// For each panel of MR keys, the group's rows from the first tile that computed it to the last.
typedef struct {
    block_range keys, rows[BLOCK_KEYS / GEMM_MR];
} block_coverage;

FX_INLINE void multiply_panel_as(int vector_count, workspace *space, const block_coverage *coverage,
                                 const real *a, const real *b, real *c, int ldc) {
    const int width = vector_count * v_lanes(), lda = space->buffers.group.stride;
    for (int key = coverage->keys.begin; key < coverage->keys.end; key += GEMM_MR) {
        const block_range rows = coverage->rows[key / GEMM_MR];
        gemm_microkernel(
            vector_count, rows.end - rows.begin,
            (gemm_a){(const char *)(a + key * lda + rows.begin), lda * sizeof(real), sizeof(real)},
            b + rows.begin * width, width, space->queues, store_product,
            &(product_context){c + key * ldc, ldc, false});
    }
}

// dV or dK: `a`, a matrix of group_block, against the group's rows in `b`.
FX_NOINLINE void multiply_rows(workspace *space, const block_coverage *coverage, const real *a,
                               const row_panels *b, real *c) {
    for (int column = 0, width; column < b->size; column += width) {
        width = get_panel_width(column, b->size);
        DISPATCH_VECTOR_COUNT(width, multiply_panel_as, space, coverage, a,
                              b->data + column * b->max_rows, c + column, b->size);
    }
}

// One tile against one block

// From the unmodified scores.
FX_NOINLINE void compute_softcap_derivatives(workspace *space, int lane_count) {
    const fx_attention_params *params = space->problem->params;
    const vec scale = v_set((real)(params->scale / params->softcap));
    for (int i = space->block.begin * lane_count; i < space->block.end * lane_count;
         i += v_lanes()) {
        const vec capped = v_tanh(v_mul(v_load(space->block.scores + i), scale));
        v_store(space->softcap_derivatives + i,
                v_mul(v_sub(v_set(1), capped), v_add(v_set(1), capped)));
    }
}

// A large float32 bias absorbed the scores of a float32 forward pass. `out` and delta reflect that,
// so a repeat in float64 must round them too.
FX_NOINLINE void round_biased_scores(score_block *block, const gradient_tile *tile) {
    for (int row = 0; row < tile->base.row_count; row++) {
        for (int key = block->begin; tile->needs_renormalizing[row] && key < block->end; key++) {
            real *score = &block->scores[key * tile->base.lane_count + row];
            if (isfinite((float)*score)) *score = (float)*score;
        }
    }
}

FX_INLINE void compute_scores(workspace *space, const fx_work_tile *work,
                              const gradient_tile *gradients) {
    const query_tile *tile = &gradients->base;
    score_block *block = &space->block;
    multiply_keys(space, &space->keys, &tile->q, space->problem->head_size, block->scores);
    // As NaN, an overflowed score makes dq non-finite, which asks for float64.
    if (FX_BITS == 32) mark_overflowed_scores(block, tile, scan_scores(block, tile));
    if (space->problem->params->softcap) compute_softcap_derivatives(space, tile->lane_count);
    if (block->needs_mask || space->problem->modifies_scores)
        modify_prefill_scores(block, tile, work, &space->buffers.bias);
    if (FX_BITS == 64 && gradients->any_needs_renormalizing && space->problem->has_float32_bias_sum)
        round_biased_scores(block, gradients);
}

// Stores P and dS for the group, and dS in place of dP. Constant flags leave a loop with no
// branches.
FX_INLINE void differentiate_softmax_as(bool may_hide, bool has_dropout, bool has_softcap,
                                        workspace *space, const gradient_tile *tile) {
    const int lane_count = tile->base.lane_count, begin = space->block.begin,
              end = space->block.end;
    const group_block group = space->buffers.group;
    const double scale = space->problem->deferred_scale;
    for (int lane = 0; lane < lane_count; lane += v_lanes()) {
        const vec row_max = v_load(tile->base.row_max + lane),
                  normalizer = v_load(tile->normalizer + lane);
        const vec delta = v_load(tile->delta + lane);
        for (ptrdiff_t key = begin; key < end; key += 4) {
#define INDEX(i) ((key + i) * lane_count + lane)
#define EXPONENTIATE(i)                                                                            \
    vec p##i =                                                                                     \
        compute_probability(v_sub(v_load(space->block.scores + INDEX(i)), row_max), scale, false);
#define DIFFERENTIATE(i)                                                                           \
    {                                                                                              \
        const ptrdiff_t group_index = (key + i) * group.stride + tile->first_row + lane;           \
        const vmask is_hidden = v_equal(v_load(space->block.scores + INDEX(i)), v_set(-INFINITY)); \
        const vec factor = has_dropout ? v_load(space->dropout_factors + INDEX(i)) : delta;        \
        vec p = v_mul(p##i, normalizer), dp = v_load(space->probability_gradients + INDEX(i));     \
        vec ds = v_mul(p, v_sub(has_dropout ? v_mul(dp, factor) : dp, delta));                     \
        if (has_softcap) {                                                                         \
            v_store(group.bias_gradients + group_index, v_select(is_hidden, v_zero(), ds));        \
            ds = v_mul(ds, v_load(space->softcap_derivatives + INDEX(i)));                         \
        }                                                                                          \
        if (may_hide)                                                                              \
            p = v_select(is_hidden, v_zero(), p), ds = v_select(is_hidden, v_zero(), ds);          \
        v_store(group.probabilities + group_index, has_dropout ? v_mul(p, factor) : p);            \
        v_store(group.score_gradients + group_index, ds);                                          \
        v_store(space->probability_gradients + INDEX(i), ds);                                      \
    }
            EXPONENTIATE(0)
            EXPONENTIATE(1)
            EXPONENTIATE(2)
            EXPONENTIATE(3) DIFFERENTIATE(0) DIFFERENTIATE(1) DIFFERENTIATE(2) DIFFERENTIATE(3)
#undef DIFFERENTIATE
#undef EXPONENTIATE
#undef INDEX
        }
    }
}

FX_NOINLINE FX_INTERLEAVE void differentiate_softmax(workspace *space, const gradient_tile *tile) {
    const fx_attention_params *params = space->problem->params;
    if (params->softcap) differentiate_softmax_as(true, params->dropout_p, true, space, tile);
    else if (params->dropout_p) differentiate_softmax_as(true, true, false, space, tile);
    else if (space->block.needs_mask || params->bias.data)
        differentiate_softmax_as(true, false, false, space, tile);
    else differentiate_softmax_as(false, false, false, space, tile);
}

FX_NOINLINE void compute_dropout_factors(workspace *space, const gradient_tile *tile) {
    apply_dropout(false, space->dropout_factors, &tile->dropout, &space->block,
                  tile->base.lane_count, space->problem->params);
}

// The scores, dP and the dropout factors.
FX_INLINE void compute_softmax_inputs(workspace *space, const fx_work_tile *work,
                                      gradient_tile *tile) {
    compute_scores(space, work, tile);
    multiply_keys(space, &space->values, &tile->dout, space->problem->value_size,
                  space->probability_gradients);
    if (space->problem->params->dropout_p) compute_dropout_factors(space, tile);
}

static void differentiate_tile(workspace *space, const fx_work_tile *work, gradient_tile *tile) {
    compute_softmax_inputs(space, work, tile);
    differentiate_softmax(space, tile);
    accumulate_dq(space, &tile->base);
}

// Finds the flagged rows' row_max and normalizer by a forward pass without V.
FX_NOINLINE void renormalize_rows(workspace *space, const fx_work_tile *work, gradient_tile *tile,
                                  fx_job *job, int worker) {
    const fx_problem *problem = work->problem;
    query_tile *base = &tile->base;
    real row_max[MAX_LANES];
    for (int lane = 0; lane < base->lane_count; lane++)
        row_max[lane] = base->row_max[lane], base->row_max[lane] = -REAL_MAX;
    const key_range range = base->key_range_union;
    const int block_keys = problem->block_keys;
    for (int64_t first = range.begin & -block_keys;
         first < range.end && !fx_should_stop(job, worker); first += block_keys) {
        space->block.first_key = first;
        if (!compute_visibility(&space->block, base, work, block_keys, GEMM_MR)) continue;
        load_kv_block(&space->kv, work, first, range, GEMM_MR);
        gemm_pack_a(&space->keys, &space->kv.keys, space->kv.begin, space->kv.end,
                    problem->head_size, false);
        compute_scores(space, work, tile);
        clear_block_max(&space->block, base->lane_count);
        raise_block_max(&space->block, base->lane_count, space->block.end);
        update_online_softmax(false, 1, 1, &space->block, base, problem->deferred_scale);
    }
    fx_row_cursor cursor = fx_seek_row(work, tile->first_row);
    for (int row = 0; row < base->lane_count; row++, fx_advance_row(&cursor)) {
        if (row >= base->row_count || !tile->needs_renormalizing[row]) {
            base->row_max[row] = row_max[row];
            continue;
        }
        const double row_sum = base->row_sum[row],
                     max = base->row_max[row] * problem->deferred_scale;
        const double sink_ratio =
            problem->params->sinks ? exp(problem->params->sinks[cursor.head] - max) : 0;
        tile->normalizer[row] = row_sum == 0 ? 0 : (real)(1 / (row_sum + sink_ratio));
        tile->sink_probabilities[row] = row_sum == 0 ? 1 : 1 / (1 + row_sum / sink_ratio);
        // The forward pass recomputes such a row in float64. A padding row, with a dout of 0, adds
        // nothing at any precision.
        if (has_zero_dout(tile, row, problem->value_size)) continue;
        space->needs_float64 |=
            row_sum == 0 ? !work->sequence->mask || !work->sequence->bias
                         : problem->has_wide_terms && fabs(max) > FX_MAX_FLOAT32_WIDE_SCORE;
    }
}

// The group against one block

// Enqueues the block's rows of dk and dv, and then what the loop reads next.
FX_INLINE void prefetch_after_block(workspace *space, const fx_backward_work *work,
                                    key_range kv_range, int tile_count) {
    const fx_problem *problem = space->problem;
    const fx_work_tile *rows = &work->tile, *next = rows->next;
    const int64_t first_key = space->block.first_key + space->kv.begin;
    const int64_t next_key = space->block.first_key + problem->block_keys;
    const int key_count = space->kv.end - space->kv.begin;
    prefetch_queue *queue = &space->queues[0];
    clear_prefetch_queue(queue);
    if (next_key < kv_range.end) {
        enqueue_kv_block(queue, rows, next_key, kv_range.end);
    } else {
        enqueue_query_rows(queue, rows, 0, rows->row_count, work->gradients->dq, &problem->dq,
                           problem->head_size * sizeof(real));
        enqueue_next_work(queue, rows);
        if (next) enqueue_output(queue, next);
        if (next)
            enqueue_query_rows(queue, next, 0, next->row_count, work->next_dout, &problem->dout,
                               get_contiguous_bytes(&problem->dout, problem->value_size));
    }
    enqueue_prefetch(
        queue, work->gradients->dk + rows->kv_head * problem->dk.head + first_key * problem->dk.row,
        problem->dk.row, key_count, problem->head_size * sizeof(real));
    enqueue_prefetch(
        queue, work->gradients->dv + rows->kv_head * problem->dv.head + first_key * problem->dv.row,
        problem->dv.row, key_count, problem->value_size * sizeof(real));
    set_prefetch_rate(queue, tile_count * (2 * key_count + problem->head_size) / GEMM_MR);
}

static void load_block(workspace *space, const fx_backward_work *work, key_range kv_range,
                       int tile_count) {
    const fx_problem *problem = space->problem;
    kv_block *kv = &space->kv;
    load_kv_block(kv, &work->tile, space->block.first_key, kv_range, GEMM_MR);
    gemm_pack_a(&space->keys, &kv->keys, kv->begin, kv->end, problem->head_size, tile_count > 1);
    gemm_pack_a(&space->values, &kv->values, kv->begin, kv->end, problem->value_size,
                tile_count > 1);
    prefetch_after_block(space, work, kv_range, tile_count);
}

// For dQ's GEMM, after load_block.
static void pack_transposed_keys(workspace *space, int tile_count) {
    const fx_problem *problem = space->problem;
    kv_block *kv = &space->kv;
    // A hidden key's dS is 0, and a visible non-finite key's is NaN already, or 0 for a score of
    // -inf.
    for (int key = kv->begin; key < kv->end; key++)
        if (!DISPATCH_VECTOR_TYPE(kv->keys.type, is_finite_row, kv->keys.rows[key],
                                  problem->head_size))
            kv->keys.rows[key] = kv->zero_row;
    gemm_pack_a_transposed(&space->transposed_keys, &kv->keys, kv->begin, kv->end,
                           problem->head_size, tile_count > 1);
}

// A tile's sums over the keys, of P and of P * dP.
typedef struct {
    FX_ALIGNED real probabilities[MAX_LANES], products[MAX_LANES];
} delta_sums;

FX_NOINLINE void add_delta_terms(delta_sums *sums, const workspace *space,
                                 const gradient_tile *tile) {
    const int lane_count = tile->base.lane_count;
    for (int lane = 0; lane < lane_count; lane += v_lanes()) {
        vec probabilities = v_zero(), products = v_zero();
        for (int key = space->block.begin; key < space->block.end; key++) {
            const int index = key * lane_count + lane;
            const vec score = v_load(space->block.scores + index);
            const vec p = compute_probability(v_sub(score, v_load(tile->base.row_max + lane)),
                                              space->problem->deferred_scale, false);
            vec product = v_mul(p, v_load(space->probability_gradients + index));
            if (space->problem->params->dropout_p)
                product = v_mul(product, v_load(space->dropout_factors + index));
            const vmask is_hidden = v_equal(score, v_set(-INFINITY));
            probabilities = v_add(probabilities, v_select(is_hidden, v_zero(), p));
            products = v_add(products, v_select(is_hidden, v_zero(), product));
        }
        v_store(sums->probabilities + lane,
                v_add(v_load(sums->probabilities + lane), probabilities));
        v_store(sums->products + lane, v_add(v_load(sums->products + lane), products));
    }
}

// Replaces dout . out with the sum of P * dP, which lacks the rounding error of `out`.
FX_NOINLINE void recompute_deltas(workspace *space, const fx_backward_work *work,
                                  key_range kv_range, fx_job *job, int worker) {
    const fx_work_tile *rows = &work->tile;
    const int tile_count = fx_count_tiles(rows), block_keys = space->problem->block_keys;
    delta_sums sums[FX_MAX_GROUP_TILES];
    memset(sums, 0, tile_count * sizeof *sums);
    for (int64_t first = kv_range.begin & -block_keys;
         first < kv_range.end && !fx_should_stop(job, worker); first += block_keys) {
        space->block.first_key = first;
        bool is_loaded = false;
        for (int i = 0; i < tile_count; i++) {
            gradient_tile *tile = &space->buffers.tiles[i];
            if (!compute_visibility(&space->block, &tile->base, rows, block_keys, GEMM_MR))
                continue;
            if (!is_loaded) load_block(space, work, kv_range, tile_count);
            is_loaded = true;
            compute_softmax_inputs(space, rows, tile);
            add_delta_terms(&sums[i], space, tile);
        }
    }
    for (int i = 0; i < tile_count; i++) {
        gradient_tile *tile = &space->buffers.tiles[i];
        for (int row = 0; row < tile->base.row_count; row++) {
            if (tile->is_nonfinite[row] || sums[i].probabilities[row] == 0) continue;
            // Without a sink the probabilities sum to 1, and dividing cancels the lse's error.
            tile->delta[row] = space->problem->params->sinks
                                   ? sums[i].products[row] * tile->normalizer[row]
                                   : sums[i].products[row] / sums[i].probabilities[row];
        }
    }
}

// Also zeros the parts of the group's matrices that lie in the coverage but that no tile computed.
FX_NOINLINE void find_coverage(block_coverage *coverage, workspace *space, int tile_count,
                               int row_count) {
    const block_range *ranges = space->tile_ranges;
    const int tile_rows = gemm_get_nr();
    key_range keys = {0, 0};
    for (int i = 0; i < tile_count; i++)
        keys = unite_ranges(keys, (key_range){ranges[i].begin, ranges[i].end});
    coverage->keys = (block_range){(int)keys.begin, (int)keys.end};
    for (int key = (int)keys.begin; key < keys.end; key += GEMM_MR) {
#define COVERS(i) (ranges[i].begin <= key && key < ranges[i].end)
        int begin = 0, end = tile_count;
        while (begin < end && !COVERS(begin)) begin++;
        while (begin < end && !COVERS(end - 1)) end--;
        coverage->rows[key / GEMM_MR] = (block_range){(int)fx_min(begin * tile_rows, row_count),
                                                      (int)fx_min(end * tile_rows, row_count)};
        for (int i = begin + 1; i < end - 1; i++) {
            for (int m = 0; !COVERS(i) && m < GEMM_MR; m++) {
                const ptrdiff_t index = (key + m) * space->buffers.group.stride + i * tile_rows;
                memset(space->buffers.group.probabilities + index, 0, tile_rows * sizeof(real));
                memset(space->buffers.group.score_gradients + index, 0, tile_rows * sizeof(real));
            }
        }
#undef COVERS
    }
}

// Adds keys [begin, end) of the block's dk or dv to one head of the array. Returns a checksum.
FX_NOINLINE real add_key_gradients(char *head, ptrdiff_t row_stride, const real *gradients,
                                   int size, real factor, int64_t first_key, int begin, int end) {
    vec checksum = v_zero();
    for (int key = begin; key < end; key++)
        checksum =
            add_scaled_row((real *)(head + (first_key + key) * row_stride),
                           gradients + key * round_up_to_lanes(size), factor, size, checksum);
    return v_reduce_sum(checksum);
}

FX_NOINLINE void add_bias_gradients(const workspace *space, const fx_backward_work *work) {
    const fx_layout layout = space->problem->dbias;
    const ptrdiff_t stride = space->buffers.group.stride;
    fx_row_cursor cursor = fx_seek_row(&work->tile, 0);
    for (int row = 0; row < work->tile.row_count; row++, fx_advance_row(&cursor)) {
        const block_range keys = space->tile_ranges[row / gemm_get_nr()];
        const real *from = space->buffers.group.bias_gradients + row;
        char *to = work->gradients->dbias + fx_get_row_offset(&layout, &cursor) +
                   space->block.first_key * layout.column;
        for (int key = keys.begin, end = (int)fx_min(keys.end, space->kv.end); key < end; key++) {
            if (layout.type == FX_FLOAT64)
                *(double *)(to + key * layout.column) += from[key * stride];
            else *(float *)(to + key * layout.column) += (float)from[key * stride];
        }
    }
}

// dV's GEMM takes zeros for a non-finite row of dout. This adds the row to the keys that it sees,
// whose dS is NaN or infinite where a hidden key's is 0.
FX_NOINLINE void add_nonfinite_douts(workspace *space, int tile_index) {
    const gradient_tile *tile = &space->buffers.tiles[tile_index];
    const group_block group = space->buffers.group;
    const block_range keys = space->tile_ranges[tile_index];
    const int size = space->problem->value_size;
    for (int row = 0; row < tile->base.row_count; row++) {
        real checksum = 0;
        for (int column = 0; tile->is_nonfinite[row] && column < size; column++)
            checksum += 0 * get_dout(tile, row, column);
        for (int key = keys.begin; isnan(checksum) && key < keys.end; key++) {
            const ptrdiff_t index = key * group.stride + tile->first_row + row;
            real *dv = space->buffers.dv + key * round_up_to_lanes(size);
            for (int column = 0; group.score_gradients[index] != 0 && column < size; column++)
                dv[column] += group.probabilities[index] * get_dout(tile, row, column);
        }
    }
}

// Returns false if the job is stopped.
static bool differentiate_block(workspace *space, fx_backward_work *work, key_range kv_range,
                                real *checksum, fx_job *job, int worker) {
    const fx_problem *problem = space->problem;
    const fx_work_tile *rows = &work->tile;
    const int tile_count = fx_count_tiles(rows);
    score_block *block = &space->block;
    bool is_loaded = false;
    for (int i = 0; i < tile_count; i++) {
        space->tile_ranges[i] = (block_range){0, 0};
        if (!compute_visibility(block, &space->buffers.tiles[i].base, rows, problem->block_keys,
                                GEMM_MR))
            continue;
        if (!is_loaded) {
            load_block(space, work, kv_range, tile_count);
            pack_transposed_keys(space, tile_count);
        }
        is_loaded = true;
        space->tile_ranges[i] = (block_range){block->begin, block->end};
        differentiate_tile(space, rows, &space->buffers.tiles[i]);
    }
    if (!is_loaded) return true;

    block_coverage coverage;
    find_coverage(&coverage, space, tile_count, rows->row_count);
    multiply_rows(space, &coverage, space->buffers.group.probabilities, &space->buffers.dout_panels,
                  space->buffers.dv);
    multiply_rows(space, &coverage, space->buffers.group.score_gradients, &space->buffers.q_panels,
                  space->buffers.dk);
    for (int i = 0; i < tile_count; i++)
        if (space->buffers.tiles[i].any_nonfinite) add_nonfinite_douts(space, i);

    // A bias that is broadcast over the keys has the same elements in every block.
    const bool shares_blocks = work->gradients->dbias && !problem->dbias.column;
    if (!fx_wait_for_groups(work->state, &work->key_conflicts,
                            shares_blocks ? FX_ALL_KEYS_DONE : block->first_key, job, worker))
        return false;
    const int begin = coverage.keys.begin, end = (int)fx_min(coverage.keys.end, space->kv.end);
    *checksum +=
        add_key_gradients(work->gradients->dv + rows->kv_head * problem->dv.head, problem->dv.row,
                          space->buffers.dv, problem->value_size, 1, block->first_key, begin, end);
    *checksum += add_key_gradients(work->gradients->dk + rows->kv_head * problem->dk.head,
                                   problem->dk.row, space->buffers.dk, problem->head_size,
                                   (real)problem->params->scale, block->first_key, begin, end);
    if (work->gradients->dbias) add_bias_gradients(space, work);
    return true;
}

static void run(const fx_work_tile *rows, void *memory, fx_job *job, int worker) {
    fx_backward_work *work = (fx_backward_work *)rows;
    workspace *space = memory;
    const int tile_count = fx_count_tiles(rows), block_keys = rows->problem->block_keys;
    clear_prefetch_queue(&space->queues[0]);
    clear_prefetch_queue(&space->queues[1]);
    space->needs_float64 = false;

    // The first split adds the sinks' gradients, for every row that sees any key.
    const key_range split = {rows->key_begin, rows->key_end};
    if (work->sink_gradients && !split.begin) work->tile.key_end = rows->sequence->key_count;

    gemm_begin();
    key_range kv_range = {0, 0};
    bool any_nonfinite = false;
    for (int i = 0; i < tile_count; i++) {
        gradient_tile *tile = &space->buffers.tiles[i];
        begin_gradient_tile(tile, work, i * rows->tile_rows, &space->buffers.q_panels,
                            &space->buffers.dout_panels, &space->buffers.scratch);
        if (tile->any_needs_renormalizing) renormalize_rows(space, rows, tile, job, worker);
        kv_range = unite_ranges(kv_range, tile->base.key_range_union);
        any_nonfinite |= tile->any_nonfinite;
    }
    if (rows->problem->recomputes_delta) recompute_deltas(space, work, kv_range, job, worker);
    for (int i = 0; work->sink_gradients && !split.begin && i < tile_count; i++)
        add_sink_gradients(&space->buffers.tiles[i], work);

    kv_range = (key_range){fx_max(kv_range.begin, split.begin), fx_min(kv_range.end, split.end)};

    real checksum = 0;
    bool is_running = true;
    for (int64_t first = kv_range.begin & -block_keys; is_running && first < kv_range.end;
         first += block_keys) {
        fx_publish_progress(work, space->block.first_key = first);
        is_running = !fx_should_stop(job, worker) &&
                     differentiate_block(space, work, kv_range, &checksum, job, worker);
    }
    gemm_end();
    fx_publish_progress(work, FX_ALL_KEYS_DONE);
    if (!is_running ||
        !fx_wait_for_groups(work->state, &work->query_conflicts, FX_ALL_KEYS_DONE, job, worker))
        return;
    if (any_nonfinite) checksum = 0; // that row reaches dk and dv
    for (int i = 0; i < tile_count; i++)
        checksum += add_query_gradients(&space->buffers.tiles[i], work,
                                        (real *)space->buffers.scratch.first_staging);
    if (FX_BITS == 32 && (space->needs_float64 || isnan(checksum)))
        work->state->needs_float64 = true;
}

static int get_max_tile_rows(void) { return gemm_get_nr(); }
static int get_row_alignment(void) { return v_lanes(); }

const fx_attention_kernel FX_SYMBOL(backward) = {COMMON_KERNEL_MEMBERS("backward"),
                                                 .pass = FX_BACKWARD};
