"""Dropout's keep mask in numpy. It shares no code with csrc/math/dropout_hash.h."""

import math
import operator

import numpy as np

from ..arrays import Array

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_MURMUR_MULTIPLIERS = 0x85EBCA6B, 0xC2B2AE35


def compute_keep_mask(
    shape: tuple[int, ...], dropout_p: float, seed: int, first_batch_index: int = 0
) -> Array:
    """True for the probabilities that dropout keeps. `shape` is (..., heads, queries, keys)."""
    sizes = math.prod(shape[:-3]), *shape[-3:]
    batch, head, query, key = np.ix_(*(np.arange(size, dtype=np.uint64) for size in sizes))
    hashes = hash_scores(seed, batch + np.uint64(first_batch_index), head, query, key)
    return (hashes >= math.floor(dropout_p * 2**31 + 0.5)).reshape(shape)


def hash_scores(seed: int, batch: Array, head: Array, query: Array, key: Array) -> Array:
    """Uniform in [0, 2^31), for uint64 indices that broadcast together."""
    state = np.array([operator.index(seed) % 2**64], np.uint64)
    row_hash = _mix_64(state)
    for index in (batch, head, query):
        row_hash = _hash_counter(row_hash, index)
    key_hash = _mix_32((key + _hash_counter(~state, key >> 32)).astype(np.uint32))
    mixed = (row_hash.astype(np.uint32) ^ key_hash) * _MURMUR_MULTIPLIERS[0]
    mixed = (mixed ^ mixed >> 16) + (row_hash >> 32).astype(np.uint32)
    return mixed * _MURMUR_MULTIPLIERS[1] >> 1


def _hash_counter(state: Array, counter: Array) -> Array:
    """Output number `counter` of SplitMix64."""
    return _mix_64(state + (counter + 1) * _GOLDEN_RATIO)


def _mix_64(x: Array) -> Array:
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ x >> shift) * multiplier
    return x ^ x >> 31


def _mix_32(x: Array) -> Array:
    for shift, multiplier in zip((16, 13), _MURMUR_MULTIPLIERS, strict=True):
        x = (x ^ x >> shift) * multiplier
    return x ^ x >> 16
