// Determines which keys each row sees, so that the loops skip what they can and mask the rest.
#pragma once

#include "tile.h"

// Bits [begin, end) of a word; either may lie outside it.
FX_INLINE uint32_t get_bit_range(int64_t begin, int64_t end) {
    return (uint32_t)((UINT64_MAX << fx_clamp(begin, 0, WORD_KEYS)) &
                      ~(UINT64_MAX << fx_clamp(end, 0, WORD_KEYS)));
}

// A bit for each of the word's keys from `first` on that is in `range` and that the mask allows.
FX_INLINE uint32_t read_mask_word(const char *mask, ptrdiff_t stride, int64_t first,
                                  key_range range) {
    if (stride == 1 && first >= range.begin && first + WORD_KEYS <= range.end)
        return v_nonzero_bytes((const uint8_t *)mask + first);
    const int64_t begin = fx_max(first, range.begin), end = fx_min(first + WORD_KEYS, range.end);
    const uint32_t in_range = get_bit_range(begin - first, end - first);
    if (!in_range) return 0;
    if (stride == 1 && range.end >= WORD_KEYS) {
        // Shift a load that stays inside the row.
        const int64_t start = fx_min(first, range.end - WORD_KEYS);
        return v_nonzero_bytes((const uint8_t *)mask + start) >> (first - start) & in_range;
    }
    uint32_t word = 0;
    for (int64_t key = begin; key < end; key++)
        word |= (uint32_t)(mask[key * stride] != 0) << (key - first);
    return word;
}

FX_INLINE bool is_cache_line_masked(const char *mask) {
    uint32_t any_visible = 0;
    for (int i = 0; i < FX_CACHE_LINE; i += WORD_KEYS)
        any_visible |= v_nonzero_bytes((const uint8_t *)mask + i);
    return !any_visible;
}

// Drops the masked keys at both ends. Reading a row in order is far faster than block by block.
FX_NOINLINE key_range trim_by_mask(key_range range, const char *mask, ptrdiff_t stride,
                                   const char *prefetch_row) {
    if (stride == 0) return *mask ? range : (key_range){0, 0};
    if (stride == 1) {
        for (; range.end - range.begin > FX_CACHE_LINE && is_cache_line_masked(mask + range.begin);
             range.begin += FX_CACHE_LINE)
            __builtin_prefetch(prefetch_row + range.begin, 0, 2);
        for (; range.end - range.begin > FX_CACHE_LINE &&
               is_cache_line_masked(mask + range.end - FX_CACHE_LINE);
             range.end -= FX_CACHE_LINE)
            __builtin_prefetch(prefetch_row + range.end - FX_CACHE_LINE, 0, 2);
    }
    uint32_t word = 0;
    while (range.begin < range.end && !(word = read_mask_word(mask, stride, range.begin, range)))
        range.begin += WORD_KEYS;
    if (!word) return (key_range){0, 0};
    range.begin += __builtin_ctz(word);
    // This terminates even if another thread clears the mask meanwhile.
    for (int64_t first; range.begin < range.end; range.end = first) {
        first = fx_max(range.end - WORD_KEYS, 0);
        if ((word = read_mask_word(mask, stride, first, range)))
            return (key_range){range.begin, first + WORD_KEYS - __builtin_clz(word)};
    }
    return (key_range){0, 0};
}

FX_INLINE bool is_hidden_by_bias(const char *bias, const fx_layout *layout, int64_t key) {
    return load_real(layout->type, bias + key * layout->column) == -INFINITY;
}

FX_INLINE bool is_vector_hidden_by_bias(const char *bias, const fx_layout *layout, int64_t key) {
    vec x = v_load_as(layout->type, bias + key * layout->column, v_lanes());
    return !v_any(v_test_bits(v_xor(x, v_set(-INFINITY)), v_set_bits(~(real_bits)0)));
}

// Drops the keys at both ends whose bias is -inf.
FX_NOINLINE key_range trim_by_bias(key_range range, const char *bias, const fx_layout *layout) {
    if (layout->column == 0) return is_hidden_by_bias(bias, layout, 0) ? (key_range){0, 0} : range;
    const int lanes = v_lanes();
    if (is_vector_type(layout->type) && layout->column == fx_get_type_size(layout->type)) {
        while (range.end - range.begin >= lanes &&
               is_vector_hidden_by_bias(bias, layout, range.begin))
            range.begin += lanes;
        while (range.end - range.begin >= lanes &&
               is_vector_hidden_by_bias(bias, layout, range.end - lanes))
            range.end -= lanes;
    }
    while (range.begin < range.end && is_hidden_by_bias(bias, layout, range.begin)) range.begin++;
    while (range.begin < range.end && is_hidden_by_bias(bias, layout, range.end - 1)) range.end--;
    return range;
}

// Sets the tile's key ranges from its rows' positions, masks and biases.
FX_INLINE void compute_key_ranges(query_tile *tile, const fx_work_tile *work) {
    const fx_problem *problem = work->problem;
    const fx_sequence *sequence = work->sequence;
    const int64_t left = problem->params->window_left, right = problem->params->window_right;
    const key_range limits = {work->key_begin, work->key_end};
    const int row_count = tile->row_count;
    for (int row = 0; row < row_count; row++) {
        tile->key_begin[row] = fx_max(tile->position[row] - left, limits.begin);
        tile->key_end[row] = fx_min(tile->position[row] + right + 1, limits.end);
    }
    for (int row = 0; (sequence->mask || sequence->bias) && row < row_count; row++) {
        key_range range = get_row_range(tile, row);
        if (sequence->mask && range.begin < range.end)
            range = trim_by_mask(range, tile->mask_rows[row], problem->mask.column,
                                 tile->mask_rows[fx_min(row + 2, row_count - 1)]);
        if (sequence->bias && range.begin < range.end)
            range = trim_by_bias(range, tile->bias_rows[row], &problem->bias);
        tile->key_begin[row] = range.begin, tile->key_end[row] = range.end;
    }
    key_range united = {limits.end, 0}, common = limits;
    for (int row = 0; row < row_count; row++) {
        const key_range range = get_row_range(tile, row);
        const int64_t nonempty = -(int64_t)(range.begin < range.end);
        united.begin = fx_min(united.begin, (range.begin & nonempty) | (limits.end & ~nonempty));
        united.end = fx_max(united.end, range.end & nonempty);
        common = (key_range){fx_max(common.begin, range.begin), fx_min(common.end, range.end)};
    }
    tile->key_range_union = united;
    tile->key_range_intersection = common;
}

// Row by row, since the rows of a mask often share a cache set.
FX_INLINE void read_mask_block(score_block *block, const query_tile *tile, ptrdiff_t stride) {
    const int64_t first = block->first_key;
    const bool is_interior = stride == 1 && first >= tile->key_range_intersection.begin &&
                             first + BLOCK_KEYS <= tile->key_range_intersection.end;
    for (int row = 0, row_count = tile->row_count; row < row_count; row++) {
        const char *mask = tile->mask_rows[row];
        if (is_interior)
            for (int word = 0; word < BLOCK_WORDS; word++)
                block->visible[word][row] =
                    v_nonzero_bytes((const uint8_t *)mask + first + word * WORD_KEYS);
        else
            for (int word = 0; word < BLOCK_WORDS; word++)
                block->visible[word][row] = read_mask_word(mask, stride, first + word * WORD_KEYS,
                                                           get_row_range(tile, row));
    }
}

// Completes each lane's word for the keys from `key` on, and folds the rows' words into `any_row`
// and `every_row`. If `has_mask`, the rows have theirs already.
FX_INLINE void fill_visibility_word(real_bits *visible, const query_tile *tile, int64_t key,
                                    bool has_mask, uint32_t *any_row, uint32_t *every_row) {
    const int row_count = tile->row_count, period = tile->scores_per_key;
    const key_range common = tile->key_range_intersection, united = tile->key_range_union;
    const uint32_t common_bits = get_bit_range(common.begin - key, common.end - key);
    if (!has_mask && common_bits == get_bit_range(united.begin - key, united.end - key)) {
        *any_row |= common_bits, *every_row &= common_bits;
        for (int lane = 0; lane < tile->lane_count; lane += v_lanes())
            v_store((real *)visible + lane, v_set_bits(common_bits));
        return;
    }
    if (!has_mask)
        for (int row = 0; row < row_count; row++)
            visible[row] = get_bit_range(tile->key_begin[row] - key, tile->key_end[row] - key);
    for (int row = 0; row < row_count; row++) *any_row |= visible[row], *every_row &= visible[row];
    for (int lane = row_count; lane < period; lane++) visible[lane] = 0;
    for (int lane = period; lane < tile->lane_count; lane++) visible[lane] = visible[lane - period];
}

FX_INLINE void set_block_range(score_block *block, int begin, int end, int key_alignment) {
    block->begin = begin & -key_alignment;
    block->end = (end + key_alignment - 1) & -key_alignment;
}

// Sets the range and visibility of the `block_keys` keys from block->first_key on. Returns false if
// the tile sees none of them.
FX_NOINLINE bool compute_visibility(score_block *block, const query_tile *tile,
                                    const fx_work_tile *work, int block_keys, int key_alignment) {
    const int64_t first = block->first_key;
    int begin = (int)fx_clamp(tile->key_range_union.begin - first, 0, block_keys);
    int end = (int)fx_clamp(tile->key_range_union.end - first, 0, block_keys);
    if (begin >= end) return false;
    set_block_range(block, begin, end, key_alignment);
    const ptrdiff_t stride = work->problem->mask.column;
    const bool has_mask = work->sequence->mask && stride;
    block->needs_mask = has_mask || first + block->begin < tile->key_range_intersection.begin ||
                        first + block->end > tile->key_range_intersection.end;
    if (!block->needs_mask) return true;

    if (has_mask) read_mask_block(block, tile, stride);
    uint32_t every_row[BLOCK_WORDS];
    begin = end = 0;
    for (int word = 0; word < BLOCK_WORDS; word++) {
        uint32_t any_row = 0;
        every_row[word] = UINT32_MAX;
        if (word * WORD_KEYS < block->end && (word + 1) * WORD_KEYS > block->begin)
            fill_visibility_word(block->visible[word], tile, first + word * WORD_KEYS, has_mask,
                                 &any_row, &every_row[word]);
        if (any_row && !end) begin = word * WORD_KEYS + __builtin_ctz(any_row);
        if (any_row) end = (word + 1) * WORD_KEYS - __builtin_clz(any_row);
    }
    set_block_range(block, begin, end, key_alignment);
    block->needs_mask = false;
    for (int word = 0; word < BLOCK_WORDS; word++)
        block->needs_mask |= ~every_row[word] & get_bit_range(block->begin - word * WORD_KEYS,
                                                              block->end - word * WORD_KEYS);
    return end > 0;
}
