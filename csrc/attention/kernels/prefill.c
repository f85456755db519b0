// The prefill loop: FlashAttention with the query rows in the vector lanes, so that the softmax
// needs no reduction across lanes.
//
//   scores^T = K . Q^T          A is K, and B is the packed queries
//   output^T += V^T . P^T       A is V transposed, and B is the probabilities
//
// A group of tiles passes through the keys together, and shares each packed block.
#include "descriptor.h"
#include "dropout.h"
#include "nonfinite.h"
#include "prefetch.h"
#include "query_loader.h"
#include "refinement.h"
#include "score_mod.h"
#include "softmax.h"

enum { NEXT_BLOCK_QUEUE, NEXT_TILE_QUEUE };

typedef struct {
    const fx_problem *problem;
    bool detects_overflow, isolates_nonfinite;
    int qk_chunk_size; // the k groups of q.k that are summed from 0
    query_tile *tiles;
    tile_error_state *errors; // one for each tile, where the GEMM is quantized
    dropout_rows *dropout;    // one for each tile
    bias_block bias;
    kv_block kv;
    nonfinite_state nonfinite;
    gemm_packed_a keys;
    gemm_packed_a_transposed values;
#if GEMM_IS_QUANTIZED
    quantization_state quantization;
    refinement_state refinement;
#endif
    FX_ALIGNED real checksum[V_MAX_LANES]; // of the block's q.k
    score_block block;
    prefetch_queue queues[2];
} workspace;

static size_t partition_workspace(void *memory, const fx_problem *problem, int tile_count) {
    workspace *space = memory;
    fx_arena arena = {(char *)space, 0};
    fx_allocate_from_arena(&arena, sizeof *space);
    query_tile *tiles = fx_allocate_from_arena(&arena, tile_count * sizeof *tiles);
    const size_t accumulator_bytes =
        fx_round_up(problem->value_size, get_panel_columns()) * gemm_get_nr() * sizeof(real);
    for (int i = 0; i < tile_count; i++) {
        real *q = fx_allocate_from_arena(&arena, gemm_get_b_bytes(problem->head_size));
        real *accumulator = fx_allocate_from_arena(&arena, accumulator_bytes);
        if (space) tiles[i].q.data = q, tiles[i].output_accumulator = accumulator;
    }
    tile_error_state *errors =
        fx_allocate_from_arena(&arena, GEMM_IS_QUANTIZED * tile_count * sizeof *errors);
    real *keys = fx_allocate_from_arena(&arena, gemm_get_a_bytes(problem->head_size));
    real *values = fx_allocate_from_arena(&arena, gemm_get_a_transposed_bytes(problem->value_size));
    dropout_rows *dropout = fx_allocate_from_arena(&arena, tile_count * sizeof *dropout);
    const bias_block bias = allocate_bias_block(&arena);
    allocate_kv_block(space ? &space->kv : NULL, &arena, problem);
    allocate_nonfinite_state(space ? &space->nonfinite : NULL, &arena, problem->value_size,
                             tile_count, gemm_get_nr());
#if GEMM_IS_QUANTIZED
    allocate_refinement(space ? &space->refinement : NULL, &arena, problem, tile_count);
#endif
    if (space) {
        space->problem = problem, space->tiles = tiles, space->errors = errors, space->bias = bias;
        space->keys.buffer = keys, space->values.buffer = values, space->dropout = dropout;
    }
    return arena.used_bytes;
}

// One running sum over a long head errs three times as much as PyTorch, which sums in chunks, and
// in shorter ones for a few queries. Rounding to 16 bits hides the difference.
static int choose_qk_chunk_size(const fx_problem *problem, int64_t query_count) {
    const int size = gemm_count_k_groups(problem->head_size);
    if (GEMM_KR > 1 || fx_get_type_size(problem->out.type) == 2) return size;
    if (query_count < 4) return size < 128 ? 32 : 64;
    return size <= FX_MAX_UNCHUNKED_K ? size : FX_CHUNK_K;
}

static void load_tile(workspace *space, const fx_work_tile *work, int tile_index) {
    query_tile *tile = &space->tiles[tile_index];
    const int first_row = tile_index * work->tile_rows;
    const int row_count = (int)fx_min(work->tile_rows, work->row_count - first_row);
    row_list queries;
    begin_tile(tile, work, first_row, row_count, round_up_to_lanes(row_count), &queries,
               space->kv.key_staging);
    if (work->problem->params->dropout_p)
        hash_dropout_rows(&space->dropout[tile_index], tile, work, first_row);
    tile->q.ldb = tile->lane_count;
    gemm_pack_b(&tile->q, &queries, row_count, work->problem->head_size, space->keys.buffer);
#if GEMM_IS_QUANTIZED
    set_error_bounds(&space->quantization, &space->errors[tile_index], tile, work,
                     space->kv.value_staging);
#endif
}

// The microkernel calls for one tile against `key_count` keys, each of which is a prefetch step.
FX_INLINE int count_microkernel_calls(const fx_problem *problem, int key_count) {
    return (key_count + problem->value_size) / GEMM_MR;
}

FX_INLINE void pack_block(workspace *space, bool is_reused) {
    const fx_problem *problem = space->problem;
    const kv_block *kv = &space->kv;
    gemm_pack_a(&space->keys, &kv->keys, kv->begin, kv->end, problem->head_size, is_reused);
#if GEMM_IS_QUANTIZED
    invalidate_real_block(&space->refinement);
    space->quantization.max_key_scale = find_max_scale(space->keys.scales, kv->begin, kv->end);
    if (!should_quantize_values(problem)) return;
#endif
    gemm_pack_a_transposed(&space->values, &kv->values, kv->begin, kv->end, problem->value_size,
                           is_reused);
#if GEMM_IS_QUANTIZED
    space->quantization.has_nonfinite_value_scale =
        !isfinite(find_max_scale(space->values.scales, kv->begin, kv->end));
#endif
}

// Packs the part of `kv_range` in the current block, and enqueues what follows it.
static void load_block(workspace *space, const fx_work_tile *work, key_range kv_range,
                       int tile_count) {
    const fx_problem *problem = work->problem;
    const int64_t first_key = space->block.first_key, next_key = first_key + problem->block_keys;
    kv_block *kv = &space->kv;
    load_kv_block(kv, work, first_key, kv_range, GEMM_MR);
    if (work->isolate_nonfinite)
        remove_nonfinite_values(&space->nonfinite, kv, problem->value_size);
    pack_block(space, tile_count > 1);

    prefetch_queue *queue = &space->queues[NEXT_BLOCK_QUEUE];
    clear_prefetch_queue(queue);
    if (next_key < kv_range.end) {
        enqueue_kv_block(queue, work, next_key, kv_range.end);
    } else {
        enqueue_output(queue, work);
        enqueue_next_work(queue, work);
    }
    int active_tiles = 0;
    for (const query_tile *tile = space->tiles; tile < space->tiles + tile_count; tile++)
        active_tiles += tile->key_range_union.begin < first_key + kv->end &&
                        tile->key_range_union.end > first_key + kv->begin;
    set_prefetch_rate(queue, active_tiles * count_microkernel_calls(problem, kv->end - kv->begin));
}

// Enqueues the mask and bias of the tile after `tile_index`, in this block or the next.
static void prefetch_next_tile(workspace *space, const fx_work_tile *work, int tile_index,
                               int tile_count) {
    const score_block *block = &space->block;
    int64_t first_key = block->first_key;
    if (++tile_index == tile_count) tile_index = 0, first_key += work->problem->block_keys;
    prefetch_queue *queue = &space->queues[NEXT_TILE_QUEUE];
    clear_prefetch_queue(queue);
    enqueue_score_operands(queue, work, &space->tiles[tile_index], tile_index, first_key);
    set_prefetch_rate(queue, count_microkernel_calls(work->problem, block->end - block->begin));
}

typedef struct {
    workspace *space;
    const query_tile *tile;
    int key, lane_count;
    bool accumulates; // onto the earlier chunks' sums
} qk_context;

// Stores the scores, and updates block_max and the checksum.
FX_INLINE void store_scores(const void *opaque, int m, int n, vec s0, vec s1, vec s2, vec s3) {
    const qk_context *context = opaque;
    workspace *space = context->space;
    const int key = context->key + m, stride = context->lane_count;
    real *scores = space->block.scores + key * stride + n, *block_max = space->block.block_max + n;
    const vec query_scale = GEMM_IS_QUANTIZED ? v_load(context->tile->q.scales + n) : s0;
#define STORE(i)                                                                                   \
    if (context->accumulates) s##i = v_add(s##i, v_load(scores + i * stride));                     \
    if (GEMM_IS_QUANTIZED)                                                                         \
        s##i = v_mul(v_mul(s##i, v_set(space->keys.scales[key + i])), query_scale);                \
    v_store(scores + i * stride, s##i);
    STORE(0)
    STORE(1)
    STORE(2)
    STORE(3)
#undef STORE
    v_store(block_max, v_max(v_load(block_max), v_max(v_max(s0, s1), v_max(s2, s3))));
    // Integer sums cannot overflow.
    if (!GEMM_IS_QUANTIZED)
        v_store(space->checksum,
                v_add(v_load(space->checksum), v_add(v_add(s0, s1), v_add(s2, s3))));
}

FX_INLINE void compute_qk_chunk(int vector_count, bool accumulates, workspace *space,
                                const query_tile *tile, int begin, int end, int first_k, int k) {
    const int lane_count = vector_count * v_lanes();
    clear_block_max(&space->block, lane_count);
    for (int key = begin; key < end; key += GEMM_MR)
        gemm_microkernel(vector_count, k, gemm_get_panel(&space->keys, key, first_k),
                         tile->q.data + first_k * lane_count, lane_count, space->queues,
                         store_scores, &(qk_context){space, tile, key, lane_count, accumulates});
}

// For the block's keys [begin, end).
FX_NOINLINE void compute_qk(workspace *space, const query_tile *tile, int begin, int end) {
    const int k = gemm_count_k_groups(space->problem->head_size), chunk_size = space->qk_chunk_size;
    v_store(space->checksum, v_zero());
    DISPATCH_VECTOR_COUNT(tile->lane_count, compute_qk_chunk, false, space, tile, begin, end, 0,
                          (int)fx_min(chunk_size, k));
    for (int first_k = chunk_size; GEMM_KR == 1 && first_k < k; first_k += chunk_size)
        DISPATCH_VECTOR_COUNT(tile->lane_count, compute_qk_chunk, true, space, tile, begin, end,
                              first_k, (int)fx_min(chunk_size, k - first_k));
}

FX_NOINLINE FX_INTERLEAVE void compute_probabilities(score_block *block, query_tile *tile,
                                                     const fx_problem *problem) {
    const int pair_count = FX_BITS == 32 ? GEMM_MR / 2 : 1;
    if (FX_BITS == 32 &&
        ((GEMM_IS_QUANTIZED && problem->params->fast) || problem->use_approximate_exp))
        update_online_softmax(true, pair_count, 1, block, tile, problem->deferred_scale);
    else update_online_softmax(false, pair_count, 1, block, tile, problem->deferred_scale);
}

typedef struct {
    const real *previous, *rescale_factors, *product_scales;
    real *accumulator;
    int lane_count;
} pv_context;

// accumulator = previous * rescale_factor + P . V, which is scaled where the GEMM is quantized.
FX_INLINE void update_accumulator(const void *opaque, int m, int n, vec o0, vec o1, vec o2,
                                  vec o3) {
    const pv_context *context = opaque;
    const vec rescale_factor = v_load(context->rescale_factors + n);
    const vec scale = GEMM_IS_QUANTIZED ? v_load(context->product_scales + n) : rescale_factor;
#define UPDATE(i)                                                                                  \
    if (GEMM_IS_QUANTIZED) o##i = v_mul(o##i, scale);                                              \
    v_store(context->accumulator + (m + i) * context->lane_count + n,                              \
            v_mul_add(v_load(context->previous + (m + i) * context->lane_count + n),               \
                      rescale_factor, o##i));
    UPDATE(0) UPDATE(1) UPDATE(2) UPDATE(3)
#undef UPDATE
}

// `is_refinement` selects a quantized kernel's float32 GEMM.
FX_INLINE void accumulate_pv_as(int vector_count, bool is_refinement, workspace *space,
                                query_tile *tile, const real *rescale_factors,
                                const real *product_scales) {
    static const FX_ALIGNED real zeros[GEMM_MR * MAX_LANES];
    const int lane_count = vector_count * v_lanes(), begin = space->block.begin;
    const int key_count = (int)fx_min(space->block.end, space->kv.end) - begin;
    const int k = gemm_count_k_groups(key_count);
    real *probabilities = space->block.scores + begin * lane_count;
    gemm_finish_b(k, probabilities, GEMM_KR * lane_count, lane_count);
    for (int column = 0; column < space->problem->value_size; column += GEMM_MR) {
        real *accumulator = tile->output_accumulator + column * lane_count;
        const pv_context context = {tile->has_output ? accumulator : zeros, rescale_factors,
                                    product_scales, accumulator, lane_count};
#if GEMM_IS_QUANTIZED
        if (is_refinement) {
            run_real_microkernel(
                vector_count, key_count,
                gemm_get_transposed_panel(&space->refinement.values, column, begin), probabilities,
                lane_count, space->queues, update_accumulator, &context);
            continue;
        }
#endif
        gemm_microkernel(
            vector_count, k, gemm_get_transposed_panel(&space->values, column, begin / GEMM_KR),
            probabilities, GEMM_KR * lane_count, space->queues, update_accumulator, &context);
    }
    tile->has_output = true;
}

FX_NOINLINE void accumulate_pv(workspace *space, query_tile *tile, const real *product_scales) {
    DISPATCH_VECTOR_COUNT(tile->lane_count, accumulate_pv_as, false, space, tile,
                          space->block.rescale_factor, product_scales);
}

#if GEMM_IS_QUANTIZED
// Each panel of keys runs the int16 GEMM, the float32 one, or both.
FX_NOINLINE void compute_mixed_qk(workspace *space, const fx_work_tile *work, int tile_index) {
    const query_tile *tile = &space->tiles[tile_index];
    const tile_error_state *errors = &space->errors[tile_index];
    const real *scales = space->keys.scales;
    score_block *block = &space->block;
    const real *queries = get_real_queries(&space->refinement, tile, work, tile_index);
    for (int begin = block->begin, end; begin < block->end; begin = end + GEMM_MR) {
        end = begin;
        while (end < block->end && is_any_score_accurate(errors, scales + end)) end += GEMM_MR;
        if (end > begin) compute_qk(space, tile, begin, end);
    }
    for (int key = block->begin; key < block->end; key += GEMM_MR)
        if (is_any_score_coarse(errors, find_max_scale(scales + key, 0, GEMM_MR)))
            refine_scores(&space->refinement, errors, block, tile, queries, &space->kv, scales, key,
                          space->problem->head_size, space->queues);
    clear_block_max(block, tile->lane_count);
    raise_block_max(block, tile->lane_count, block->end);
}

FX_INLINE void compute_scores(workspace *space, const fx_work_tile *work, int tile_index) {
    if (is_any_score_coarse(&space->errors[tile_index], space->quantization.max_key_scale))
        compute_mixed_qk(space, work, tile_index);
    else compute_qk(space, &space->tiles[tile_index], space->block.begin, space->block.end);
}

// Accumulates the lanes that is_pv_coarse flags, and leaves the others to the int16 GEMM. Each GEMM
// keeps the other's lanes unchanged, with a rescale factor of 1 and a scale of 0.
FX_NOINLINE void accumulate_real_pv(workspace *space, query_tile *tile) {
    quantization_state *state = &space->quantization;
    FX_ALIGNED real rescale_factors[MAX_LANES];
    for (int lane = 0; lane < tile->lane_count; lane += V_LANES) {
        const vmask is_coarse = v_less(v_zero(), v_load(state->is_pv_coarse + lane));
        const vec factor = v_load(space->block.rescale_factor + lane);
        v_store(rescale_factors + lane, v_select(is_coarse, factor, v_set(1)));
        v_store(space->block.rescale_factor + lane, v_select(is_coarse, v_set(1), factor));
        v_store(state->probability_scales + lane,
                v_select(is_coarse, v_zero(), v_load(state->probability_scales + lane)));
    }
    pack_real_values(&space->refinement, &space->kv, space->problem->value_size);
    DISPATCH_VECTOR_COUNT(tile->lane_count, accumulate_pv_as, true, space, tile, rescale_factors,
                          state->is_pv_coarse);
}

FX_INLINE void accumulate_values(workspace *space, int tile_index) {
    query_tile *tile = &space->tiles[tile_index];
    quantization_state *state = &space->quantization;
    int coarse_count = tile->row_count;
    if (should_quantize_values(space->problem))
        coarse_count =
            measure_probabilities(state, &space->errors[tile_index], &space->block, tile,
                                  space->values.scales, (real)space->problem->deferred_scale);
    else
        for (int lane = 0; lane < MAX_LANES; lane++) state->is_pv_coarse[lane] = 1;
    if (coarse_count) accumulate_real_pv(space, tile);
    if (coarse_count == tile->row_count) return;
    quantize_probabilities(state, &space->block, tile, space->values.scales);
    accumulate_pv(space, tile, state->probability_scales);
}
#else
FX_INLINE void compute_scores(workspace *space, const fx_work_tile *work, int tile_index) {
    const query_tile *tile = &space->tiles[tile_index];
    compute_qk(space, tile, space->block.begin, space->block.end);
    if (space->detects_overflow)
        mark_overflowed_scores(&space->block, tile, v_load(space->checksum));
}

FX_INLINE void accumulate_values(workspace *space, int tile_index) {
    accumulate_pv(space, &space->tiles[tile_index], NULL);
}
#endif

FX_NOINLINE void drop_probabilities(workspace *space, int tile_index) {
    apply_dropout(true, space->block.scores, &space->dropout[tile_index], &space->block,
                  space->tiles[tile_index].lane_count, space->problem->params);
}

FX_INLINE void attend_to_block(workspace *space, const fx_work_tile *work, int tile_index) {
    const fx_problem *problem = work->problem;
    query_tile *tile = &space->tiles[tile_index];
    score_block *block = &space->block;
    compute_scores(space, work, tile_index);
    if (block->needs_mask || problem->modifies_scores)
        modify_prefill_scores(block, tile, work, &space->bias);
    compute_probabilities(block, tile, problem);
    if (GEMM_KR == 1 && problem->params->dropout_p) drop_probabilities(space, tile_index);
    accumulate_values(space, tile_index);
    if (work->isolate_nonfinite)
        accumulate_nonfinite_values(&space->nonfinite, block, tile, tile_index,
                                    work->sequence->bias ? space->bias.values : NULL);
    if (are_all_rows_nan(tile)) tile->key_range_union.end = 0;
}

static void run(const fx_work_tile *work, void *memory, fx_job *job, int worker) {
    const fx_problem *problem = work->problem;
    const int tile_count = fx_count_tiles(work), block_keys = problem->block_keys;
    workspace *space = memory;
    space->detects_overflow = !work->allows_infinite_scores;
    space->isolates_nonfinite = work->isolate_nonfinite;
    if (work->isolate_nonfinite) clear_nonfinite_sums(&space->nonfinite, tile_count);
    space->qk_chunk_size = choose_qk_chunk_size(problem, work->sequence->query_count);
#if GEMM_IS_QUANTIZED
    space->quantization.samples = (sample_cache){0};
    space->refinement.packed_tiles = 0;
#endif
    clear_prefetch_queue(&space->queues[NEXT_TILE_QUEUE]);

    key_range kv_range = {0, 0};
    for (int i = 0; i < tile_count; i++) {
        if (GEMM_IS_QUANTIZED && i + 1 < tile_count) prefetch_queries(work, i + 1);
        load_tile(space, work, i);
        kv_range = unite_ranges(kv_range, space->tiles[i].key_range_union);
    }

    gemm_begin();
    for (int64_t index = kv_range.begin / block_keys; index * block_keys < kv_range.end; index++) {
        if ((index + 1) % FX_BLOCKS_PER_POLL == 0 && fx_should_stop(job, worker)) break;
        space->block.first_key = index * block_keys;
        bool is_loaded = false;
        for (int i = 0; i < tile_count; i++) {
            if (!compute_visibility(&space->block, &space->tiles[i], work, block_keys, GEMM_MR))
                continue;
            if (!is_loaded) load_block(space, work, kv_range, tile_count);
            is_loaded = true;
            if (work->sequence->mask || work->sequence->bias)
                prefetch_next_tile(space, work, i, tile_count);
            attend_to_block(space, work, i);
        }
    }
    gemm_end();
}

static void read_partials(const void *memory, int tile_index, void *partials) {
    const workspace *space = memory;
    const query_tile *tile = &space->tiles[tile_index];
    const int length = fx_get_partial_length(space->problem);
    if (tile->has_output)
        transpose_to_rows(tile->output_accumulator, tile->lane_count, tile->row_count,
                          space->problem->value_size, partials, length);
    end_tile(tile, space->detects_overflow, partials, length);
    if (space->isolates_nonfinite)
        add_nonfinite_sums(&space->nonfinite, tile, tile_index, space->problem->value_size,
                           partials, length);
}

static int get_max_tile_rows(void) { return gemm_get_nr(); }
static int get_row_alignment(void) { return v_lanes(); }

// A bfloat16 result's rounding hides the error of int16 scores. That of an lse does not.
FX_INLINE bool should_quantize_scores(const fx_problem *problem, int64_t key_count) {
    return problem->out.type == FX_BFLOAT16 && problem->k.type == FX_BFLOAT16 &&
           !problem->params->return_lse &&
           key_count >= FX_INT16_MIN_KEY_ELEMENTS / fx_max(problem->head_size, 1);
}

static bool is_supported(const fx_problem *problem, int64_t row_count, int64_t key_count) {
    // Dropout needs the probabilities as reals.
    if (GEMM_KR > 1 && problem->params->dropout_p) return false;
    if (!GEMM_IS_QUANTIZED) return are_operand_types_supported(problem);
    return (problem->params->fast || should_quantize_scores(problem, key_count)) &&
           row_count >= FX_INT16_MIN_ROWS && key_count >= FX_INT16_MIN_KEYS &&
           fx_min(problem->head_size, problem->value_size) >= FX_INT16_MIN_HEAD_SIZE;
}

const fx_attention_kernel FX_SYMBOL(prefill) = {FORWARD_KERNEL_MEMBERS("prefill"),
                                                .pass = FX_PREFILL, .is_supported = is_supported};

#if V_MAX_LANES == 1
// With one lane, a prefill tile wastes none, so this loop decodes too.
static bool is_one_tile(const fx_problem *problem, int64_t row_count, int64_t key_count) {
    return row_count <= get_max_tile_rows();
}

const fx_attention_kernel FX_SYMBOL(decode) = {FORWARD_KERNEL_MEMBERS("decode"), .pass = FX_DECODE,
                                               .is_supported = is_one_tile};
#endif
