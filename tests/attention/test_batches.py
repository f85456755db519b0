"""Packed and paged batches give the bits of the dense layout."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastexp
from attention.cases import (
    build_paged_cache,
    draw_case,
    draw_options,
    get_sequence_options,
    pack_sequences,
    pad_options_to_pages,
)
from support.arrays import BFLOAT16, TYPES, assert_same_bits, draw_normal
from support.attention import assert_matches_reference
from support.layouts import LAYOUTS

pytestmark = pytest.mark.usefixtures("backend")
SEEDS = st.integers(0, 2**32)


def check_packed(seed, dtype, query_counts, key_counts, options):
    qs = draw_normal(seed, dtype, *[(4, count, 10) for count in query_counts])
    ks = draw_normal(seed + 1, dtype, *[(2, count, 10) for count in key_counts])
    vs = draw_normal(seed + 2, dtype, *[(2, count, 7) for count in key_counts])
    (q, q_starts), (k, k_starts), (v, _) = (
        pack_sequences(qs),
        pack_sequences(ks),
        pack_sequences(vs),
    )
    out, lse = fastexp.attention_varlen(q, k, v, q_starts, k_starts, return_lse=True, **options)
    assert (out.shape, lse.shape) == ((len(q), 4, 7), (len(q), 4))

    for i, operands in enumerate(zip(qs, ks, vs, strict=True)):
        sequence_options = get_sequence_options({"q_offset": "end"} | options, i)
        rows = slice(*q_starts[i : i + 2])
        result = out[rows].swapaxes(0, 1), lse[rows].T
        assert_matches_reference(result, *operands, **sequence_options)
        for actual, dense_result in zip(
            result, fastexp.attention(*operands, return_lse=True, **sequence_options), strict=True
        ):
            assert_same_bits(actual, dense_result)


@settings(max_examples=20)
@given(SEEDS, st.sampled_from(TYPES))
def test_packed_sequences(seed, dtype):
    rng = np.random.default_rng(seed)
    query_counts, key_counts = rng.choice([0, 1, 3, 30], 4), rng.choice([0, 1, 17, 140], 4)
    options = draw_options(rng, 4, 4, 30, 140, dtype)
    options = {name: x for name, x in options.items() if name not in ("mask", "bias")}
    if "kv_lengths" in options:
        options["kv_lengths"] = rng.integers(0, key_counts + 1)
    check_packed(seed, dtype, query_counts, key_counts, options)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_very_uneven_packed_sequences(thread_count):
    fastexp.set_num_threads(thread_count)
    check_packed(0, np.float32, [1, 0, 150, 2, 0], [9000, 5, 150, 0, 0], {"causal": True})


def test_packed_sequences_beyond_one_sequence_batch():
    counts = np.r_[np.zeros(4096, int), np.arange(5000) % 3]
    starts = np.r_[0, counts.cumsum()]
    q = np.zeros((starts[-1], 1, 2), np.float32)
    v = np.arange(len(counts), dtype=np.float32).repeat(counts)[:, None, None]
    assert_same_bits(fastexp.attention_varlen(q, q, v, starts, starts), v)


def test_no_packed_sequences():
    empty = np.zeros((0, 2, 4), np.float32)
    assert fastexp.attention_varlen(empty, empty, empty, [0], [0]).shape == (0, 2, 4)


def check_paged(q, k, v, lengths, page_size, options):
    options = {"q_offset": "end"} | options
    cache = build_paged_cache(np.random.default_rng(page_size), k, v, lengths, page_size)
    padded = pad_options_to_pages(options, k.shape[2], page_size)
    result = fastexp.attention_paged(q, *cache, lengths, return_lse=True, **padded)
    assert_matches_reference(result, q, k, v, kv_lengths=lengths, **options)
    dense_result = fastexp.attention(q, k, v, kv_lengths=lengths, return_lse=True, **options)
    for actual, expected in zip(result, dense_result, strict=True):
        assert_same_bits(actual, expected)


@settings(max_examples=30)
@given(SEEDS, st.sampled_from(TYPES), st.sampled_from([1, 3, 16, 100, 256]))
def test_paged_cache(seed, dtype, page_size):
    (q, k, v), options = draw_case(seed, dtype)
    check_paged(q, k, v, options.pop("kv_lengths", k.shape[2]), page_size, options)


@pytest.mark.parametrize("query_count", [1, 20])
def test_long_paged_cache_narrower_than_q(query_count):
    fastexp.set_num_threads(3)
    q, k, v = draw_normal(1, BFLOAT16, (3, 2, query_count, 8), (3, 1, 4200, 8), (3, 1, 4200, 8))
    check_paged(q.astype(np.float32), k, v, [4200, 0, 1031], 48, {"causal": True})


def test_sequences_share_pages_and_ignore_the_rest_of_the_table():
    q, k, v = draw_normal(2, np.float32, (2, 1, 1, 8), (2, 1, 4, 8), (2, 1, 4, 8))
    table = [[1, 0, 2**62], [1, -(2**62), 7]]
    result = fastexp.attention_paged(q, k, v, table, [8, 4])
    assert_same_bits(result[0], fastexp.attention(q[0], np.hstack(k[::-1]), np.hstack(v[::-1])))
    assert_same_bits(result[1], fastexp.attention(q[1], k[1], v[1]))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("index_type", [np.int32, np.uint8, np.uint64])
def test_any_layout_and_index_type(layout, index_type):
    def create_indices(values):
        return np.array(values, index_type)

    q, k, v = draw_normal(3, np.float16, (2, 4, 3, 8), (3, 2, 5, 8), (3, 2, 5, 6))
    calls = {
        fastexp.attention_paged: (
            q,
            k,
            v,
            create_indices([[2, 0], [1, 9]]),
            create_indices([7, 5]),
        ),
        fastexp.attention_varlen: (
            q[0],
            k[0, :, :1],
            v[0, :, :1],
            create_indices([0, 3, 4]),
            create_indices([0, 1, 2]),
        ),
    }
    for function, arguments in calls.items():
        assert_same_bits(function(*map(layout, arguments)), function(*arguments))
