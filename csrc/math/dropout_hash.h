// The counter-based generator of dropout's keep mask. Integer arithmetic alone defines it, so every
// back end gets the same mask.
//
// Each row and each key is hashed once, in full, with the finalizers of SplitMix64 (Steele, Lea and
// Flood, 2014) and MurmurHash3 (Appleby). A score then only mixes those words, in two
// multiplications.
#pragma once

#include "base/compiler.h"

#define GOLDEN_RATIO_64 0x9e3779b97f4a7c15

FX_INLINE uint64_t mix_64(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

FX_INLINE uint64_t hash_counter(uint64_t state, uint64_t counter) {
    return mix_64(state + (counter + 1) * GOLDEN_RATIO_64);
}

FX_INLINE uint64_t hash_dropout_row(uint64_t seed, int64_t batch_index, int64_t head,
                                    int64_t query) {
    return hash_counter(hash_counter(hash_counter(mix_64(seed), batch_index), head), query);
}

// Shared by the keys whose indices have the same high 32 bits.
FX_INLINE uint32_t get_dropout_key_salt(uint64_t seed, int64_t key) {
    return (uint32_t)hash_counter(~seed, key >> 32);
}

FX_INLINE uint32_t hash_dropout_key(uint32_t salt, uint32_t key) {
    uint32_t x = key + salt;
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

// Uniform in [0, 2^31), from the two halves of a row's hash and a key's hash.
FX_INLINE int32_t hash_dropout_score(uint32_t row_low, uint32_t row_high, uint32_t key) {
    const uint32_t x = (row_low ^ key) * 0x85ebca6b;
    return (int32_t)(((x ^ x >> 16) + row_high) * 0xc2b2ae35 >> 1);
}

// A probability is kept if its score's hash exceeds this. 0 <= dropout_p <= 1.
FX_INLINE int32_t get_dropout_threshold(double dropout_p) {
    return (int32_t)((int64_t)(dropout_p * 0x1p31 + 0.5) - 1);
}
