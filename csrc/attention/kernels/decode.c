// The decode loop: FlashAttention for one tile of up to 8 rows, with the head axis in the vector
// lanes. Memory bandwidth is the limit, so K and V are read once, in place.
#include "descriptor.h"
#include "gemm/skinny.h"
#include "nonfinite.h"
#include "query_loader.h"
#include "score_mod.h"
#include "softmax.h"

enum { MAX_ROWS = 8, MAX_KEYS_PER_VECTOR = 16, MAX_PANEL_ROWS = 2 * MAX_KEYS_PER_VECTOR };

typedef struct {
    const fx_problem *problem;
    bool detects_overflow, isolates_nonfinite;
    query_tile tile;
    bias_block bias;
    kv_block kv;
    nonfinite_state nonfinite;
    score_block block;
    // Each stream lists half of the block's K, half of its V, and the start of the next K.
    const char *streams[2][BLOCK_KEYS + MAX_PANEL_ROWS];
    int stream_keys, panel_rows;
} workspace;

static size_t partition_workspace(void *memory, const fx_problem *problem, int tile_count) {
    workspace *space = memory;
    fx_arena arena = {(char *)space, 0};
    fx_allocate_from_arena(&arena, sizeof *space);
    char *q = allocate_staging(&arena, MAX_ROWS, round_up_to_lanes(problem->head_size));
    char *accumulator = allocate_staging(&arena, MAX_ROWS, round_up_to_lanes(problem->value_size));
    const bias_block bias = allocate_bias_block(&arena);
    allocate_kv_block(space ? &space->kv : NULL, &arena, problem);
    allocate_nonfinite_state(space ? &space->nonfinite : NULL, &arena, problem->value_size, 1,
                             MAX_ROWS);
    if (space) {
        space->problem = problem, space->bias = bias;
        space->tile.q.data = (real *)q, space->tile.output_accumulator = (real *)accumulator;
    }
    return arena.used_bytes;
}

FX_INLINE bool is_read_deinterleaved(const fx_layout *layout) {
    return is_vector_type(layout->type) && is_deinterleaved(layout->type);
}

// Queries and accumulators lie row by row, in whole vectors.
static void load_tile(workspace *space, const fx_work_tile *work) {
    query_tile *tile = &space->tile;
    int scores_per_key = 1;
    while (scores_per_key < work->row_count || scores_per_key * MAX_KEYS_PER_VECTOR < v_lanes())
        scores_per_key *= 2;
    row_list queries;
    begin_tile(tile, work, 0, work->row_count, scores_per_key, &queries, space->kv.key_staging);
    const int k = gemm_count_k_groups(work->problem->head_size), stride = round_up_to_lanes(k);
    for (int row = 0; row < tile->row_count; row++)
        widen_row(get_k_group_type(queries.type), queries.rows[row], k,
                  tile->q.data + row * stride);
    for (int row = 0; is_read_deinterleaved(&work->problem->k) && row < tile->row_count; row++)
        permute_row(false, tile->q.data + row * stride, k);
    // On long SVE vectors, one row takes the product of two.
    if (tile->row_count == 1 && scores_per_key == 2)
        memset(tile->q.data + stride, 0, stride * sizeof(real));
}

// Each stream takes whole steps of skinny_dot, and whole k groups of probabilities.
FX_INLINE int get_stream_alignment(const query_tile *tile) {
    return GEMM_KR == 1 ? 4 : (int)fx_max(4, 2 * tile->keys_per_vector);
}

// The keys of the block that this thread reads next, in the work `*work`.
FX_INLINE key_range find_next_block(const workspace *space, const fx_work_tile **work) {
    const int block_keys = space->problem->block_keys;
    key_range range = {space->block.first_key + block_keys, space->tile.key_range_union.end};
    if (range.begin >= range.end && (*work)->next) {
        *work = (*work)->next;
        range = (key_range){(*work)->key_begin, (*work)->key_end};
    }
    return (key_range){range.begin, fx_clamp(range.end, range.begin, range.begin + block_keys)};
}

static void load_block(workspace *space, const fx_work_tile *work) {
    kv_block *kv = &space->kv;
    const score_block *block = &space->block;
    const int alignment = 2 * get_stream_alignment(&space->tile);
    const key_range range = {
        block->first_key + block->begin,
        fx_min(block->first_key + block->end, space->tile.key_range_union.end)};
    load_kv_block(kv, work, block->first_key, range, alignment);
    if (work->isolate_nonfinite)
        remove_nonfinite_values(&space->nonfinite, kv, work->problem->value_size);

    const int count = space->stream_keys =
        ((kv->end + alignment - 1) & -alignment) / 2 - kv->begin / 2;
    const int distance = (int)fx_min(space->panel_rows, count);
    const key_range next = find_next_block(space, &work);
    const kv_operand keys = get_keys(work);
    for (int stream = 0; stream < 2; stream++) {
        const char **rows = space->streams[stream];
        const int first = kv->begin + stream * count;
        for (int i = 0; i < count; i += 4) {
            memcpy(rows + i, kv->keys.rows + first + i, 4 * sizeof *rows);
            memcpy(rows + count + i, kv->values.rows + first + i, 4 * sizeof *rows);
        }
        const int64_t next_first = next.begin + stream * ((next.end - next.begin) / 2);
        const int next_count = (int)fx_min(distance, next.end - next_first);
        locate_rows(rows + 2 * count, &keys, next_first, next_count);
        for (int i = next_count; i < distance; i++) rows[2 * count + i] = kv->zero_row;
    }
}

// Rows [begin, end) of the streams that start at list entry `first`.
FX_INLINE skinny_matrix get_matrix(const workspace *space, int first, int begin, int end) {
    return (skinny_matrix){.streams = {space->streams[0] + first, space->streams[1] + first},
                           .second_index = space->stream_keys,
                           .begin = begin,
                           .end = (int)fx_min(end, space->stream_keys),
                           .prefetch_distance = (int)fx_min(space->panel_rows, space->stream_keys)};
}

// Runs PASS(count) with a constant count, for each pass of up to SKINNY_MR rows from `row` on.
#define FOR_EACH_PASS(PASS)                                                                        \
    for (int row = 0; row < tile->row_count; row += SKINNY_MR) {                                   \
        if (tile->row_count - row == 1) PASS(1);                                                   \
        else if (V_MAX_LANES == 2 || tile->row_count - row == 2) PASS(2);                          \
        else if (tile->row_count - row == 3) PASS(3);                                              \
        else PASS(4);                                                                              \
    }

// Rows [begin, end) of each stream.
FX_NOINLINE void compute_qk_panel(workspace *space, int begin, int end) {
    const query_tile *tile = &space->tile;
    const int k = gemm_count_k_groups(space->problem->head_size);
    real *scores = space->block.scores + space->block.begin * tile->scores_per_key;
#define DOT(c_rows, row_count, row)                                                                \
    DISPATCH_SOURCE_TYPE(space->kv.keys.type, skinny_dot, c_rows, row_count,                       \
                         (skinny_product){.a = tile->q.data + row * round_up_to_lanes(k),          \
                                          .k = k,                                                  \
                                          .matrix = get_matrix(space, 0, begin, end),              \
                                          .c = scores + row,                                       \
                                          .ldc = tile->scores_per_key})
#define PASS(row_count) DOT(SKINNY_MR, row_count, row)
    if (tile->scores_per_key == 1) DOT(1, 1, 0);
    else if (V_MAX_LANES == 2 || tile->scores_per_key == 2) DOT(2, 2, 0);
    else FOR_EACH_PASS(PASS)
#undef PASS
#undef DOT
}

// Several passes take turns on panels of keys that stay in L1.
FX_INLINE void compute_qk(workspace *space) {
    score_block *block = &space->block;
    const int scores_per_key = space->tile.scores_per_key;
    // The keys past the streams are masked, and only need finite scores.
    for (int i = (block->begin + 2 * space->stream_keys) * scores_per_key & -v_lanes();
         i < block->end * scores_per_key; i += v_lanes())
        v_store(block->scores + i, v_zero());
    const int step = space->tile.row_count > SKINNY_MR ? space->panel_rows : BLOCK_KEYS;
    for (int row = 0; row < space->stream_keys; row += step)
        compute_qk_panel(space, row, row + step);
}

FX_NOINLINE void modify_scores(workspace *space, const fx_work_tile *work) {
    const query_tile *tile = &space->tile;
    score_block *block = &space->block;
    const score_mods mods = get_score_mods(block, work);
    if (mods.bias) load_bias_block(&space->bias, block, tile, &work->problem->bias);
#define APPLY(...)                                                                                 \
    apply_score_mods(__VA_ARGS__, tile->keys_per_vector, block, tile, space->bias.values,          \
                     work->problem->params)
    if (mods.scale) APPLY(mods);
    else APPLY((score_mods){.mask = true});
#undef APPLY
}

// Hides the block's keys from `key_count` on, and sets block_max again.
FX_INLINE void hide_tail(score_block *block, const query_tile *tile, int key_count) {
    real lane_indices[V_MAX_LANES];
    for (int lane = 0; lane < v_lanes(); lane++) lane_indices[lane] = (real)lane;
    const int score_count = key_count * tile->scores_per_key;
    for (int i = score_count & -v_lanes(); i < block->end * tile->scores_per_key; i += v_lanes()) {
        const vmask is_visible = v_less(v_load(lane_indices), v_set((real)(score_count - i)));
        v_store(block->scores + i,
                v_select(is_visible, v_load(block->scores + i), v_set(-INFINITY)));
    }
    scan_scores(block, tile);
}

// Gives every lane of a row the same block_max.
FX_INLINE void share_block_max(real *block_max, int scores_per_key) {
    vec max = v_load(block_max);
    for (int distance = scores_per_key; distance < v_lanes(); distance *= 2)
        max = v_max(max, v_swap_lanes(max, distance));
    v_store(block_max, max);
}

FX_NOINLINE FX_INTERLEAVE void compute_probabilities(score_block *block, query_tile *tile,
                                                     const fx_problem *problem) {
    if (FX_BITS == 32 && problem->use_approximate_exp)
        update_online_softmax(true, 1, tile->keys_per_vector, block, tile, problem->deferred_scale);
    else
        update_online_softmax(false, 1, tile->keys_per_vector, block, tile,
                              problem->deferred_scale);
}

// Panel by panel, so that V stays in L1 for the passes over its columns.
FX_NOINLINE void accumulate_pv(workspace *space) {
    static const real ones[MAX_ROWS] = {1, 1, 1, 1, 1, 1, 1, 1};
    query_tile *tile = &space->tile;
    const score_block *block = &space->block;
    const int size = space->problem->value_size;
    for (int begin = 0; begin < space->stream_keys; begin += space->panel_rows) {
#define PASS(row_count)                                                                            \
    DISPATCH_SOURCE_TYPE(                                                                          \
        space->kv.values.type, skinny_accumulate, row_count,                                       \
        (skinny_update){                                                                           \
            .a = block->scores + block->begin * tile->scores_per_key + row,                        \
            .lda = tile->scores_per_key,                                                           \
            .pair_distance = tile->keys_per_vector,                                                \
            .matrix = get_matrix(space, space->stream_keys, begin, begin + space->panel_rows),     \
            .column_count = size,                                                                  \
            .c = tile->output_accumulator + row * round_up_to_lanes(size),                         \
            .beta = (begin ? ones : block->rescale_factor) + row,                                  \
            .reads_c = tile->has_output})
        FOR_EACH_PASS(PASS)
#undef PASS
        tile->has_output = true;
    }
}

static void run(const fx_work_tile *work, void *memory, fx_job *job, int worker) {
    const fx_problem *problem = work->problem;
    workspace *space = memory;
    query_tile *tile = &space->tile;
    score_block *block = &space->block;
    space->detects_overflow = !work->allows_infinite_scores;
    space->isolates_nonfinite = work->isolate_nonfinite;
    if (work->isolate_nonfinite) clear_nonfinite_sums(&space->nonfinite, 1);
    load_tile(space, work);
    const int key_alignment = 2 * (int)fx_max(get_stream_alignment(tile), tile->keys_per_vector);
    const bool has_short_rows =
        16 * problem->value_size * fx_get_type_size(problem->v.type) <= FX_DECODE_PANEL_BYTES;
    space->panel_rows = (int)fx_max(has_short_rows ? 16 : 8, get_stream_alignment(tile));
    const int block_keys = problem->block_keys;
    const key_range kv_range = tile->key_range_union, common = tile->key_range_intersection;
    // The usual case, which needs no visibility bits.
    const bool hides_only_tail = !work->sequence->mask && !problem->modifies_scores &&
                                 !work->isolate_nonfinite && kv_range.begin == common.begin &&
                                 kv_range.end == common.end && kv_range.begin < kv_range.end &&
                                 !(kv_range.begin & (key_alignment - 1));

    for (int64_t index = kv_range.begin >> __builtin_ctz(block_keys);
         index * block_keys < kv_range.end; index++) {
        if ((index + 1) % FX_BLOCKS_PER_POLL == 0 && fx_should_stop(job, worker)) break;
        block->first_key = index * block_keys;
        const int key_count = (int)fx_min(kv_range.end - block->first_key, block_keys);
        if (hides_only_tail) {
            set_block_range(block, (int)fx_max(kv_range.begin - block->first_key, 0), key_count,
                            key_alignment);
            block->needs_mask = false;
        } else if (!compute_visibility(block, tile, work, block_keys, key_alignment)) {
            continue;
        }
        load_block(space, work);
        compute_qk(space);
        const vec checksum = scan_scores(block, tile);
        if (space->detects_overflow) mark_overflowed_scores(block, tile, checksum);
        if (block->needs_mask || problem->modifies_scores) modify_scores(space, work);
        else if (key_count < block->end) hide_tail(block, tile, key_count);
        share_block_max(block->block_max, tile->scores_per_key);
        compute_probabilities(block, tile, problem);
        accumulate_pv(space);
        if (work->isolate_nonfinite)
            accumulate_nonfinite_values(&space->nonfinite, block, tile, 0,
                                        work->sequence->bias ? space->bias.values : NULL);
        if (are_all_rows_nan(tile)) break;
    }
}

static void read_partials(const void *memory, int tile_index, void *partials) {
    const workspace *space = memory;
    const query_tile *tile = &space->tile;
    const int length = fx_get_partial_length(space->problem), size = space->problem->value_size;
    for (int row = 0; tile->has_output && row < tile->row_count; row++)
        widen_row_as(REAL_TYPE,
                     (const char *)(tile->output_accumulator + row * round_up_to_lanes(size)), size,
                     (real *)partials + row * length);
    for (int row = 0; is_read_deinterleaved(&space->problem->v) && row < tile->row_count; row++)
        permute_row(true, (real *)partials + row * length, size);
    end_tile(tile, space->detects_overflow, partials, length);
    if (space->isolates_nonfinite)
        add_nonfinite_sums(&space->nonfinite, tile, 0, space->problem->value_size, partials,
                           length);
}

static int get_max_tile_rows(void) { return (int)fx_min(MAX_ROWS, v_lanes()); }
static int get_row_alignment(void) { return get_max_tile_rows(); }

// Padding K to whole k groups would take a copy, which so few rows do not repay.
static bool is_supported(const fx_problem *problem, int64_t row_count, int64_t key_count) {
    return !problem->params->dropout_p && row_count <= get_max_tile_rows() &&
           problem->head_size % GEMM_KR == 0 && are_operand_types_supported(problem);
}

const fx_attention_kernel FX_SYMBOL(decode) = {FORWARD_KERNEL_MEMBERS("decode"), .pass = FX_DECODE,
                                               .is_supported = is_supported};
