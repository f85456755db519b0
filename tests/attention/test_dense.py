"""Attention against its definition, over sizes, types and combinations of options."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fastexp
from attention.cases import draw_case
from support.arrays import BFLOAT16, TYPES, assert_same_bits, draw_normal
from support.attention import assert_matches_reference
from support.kernels import get_expected_kernel, record_kernels
from support.layouts import LAYOUTS, to_native_byte_order

pytestmark = pytest.mark.usefixtures("backend")


def attend_and_check(q, k, v, **options):
    result = fastexp.attention(q, k, v, return_lse=True, **options)
    assert_matches_reference(result, q, k, v, **options)
    return result[0]


@pytest.mark.parametrize("dtype", TYPES)
def test_sizes_around_each_tile(dtype):
    with record_kernels() as kernels:
        check_sizes_around_each_tile(dtype)
    assert {get_expected_kernel(name, dtype) for name in ("prefill", "decode")} <= kernels


def check_sizes_around_each_tile(dtype):
    for query_count in (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 25, 32, 33, 47, 48, 49, 97):
        attend_and_check(*draw_normal(query_count, dtype, (query_count, 18), (37, 18), (37, 10)))
    for query_count in (1, 4, 20):
        for key_count in (1, 2, 7, 8, 9, 31, 32, 33, 63, 64, 65, 127, 128, 129, 257):
            attend_and_check(
                *draw_normal(key_count, dtype, (query_count, 8), (key_count, 8), (key_count, 8))
            )
        for head_size in (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 34, 63, 64, 65, 80, 130):
            attend_and_check(
                *draw_normal(
                    head_size,
                    dtype,
                    (query_count, head_size),
                    (11, head_size),
                    (11, 131 - head_size),
                )
            )


SEEDS = st.integers(0, 2**32)


@pytest.mark.parametrize("dtype", TYPES)
@given(SEEDS)
def test_options_in_combination(dtype, seed):
    operands, options = draw_case(seed, dtype)
    attend_and_check(*operands, **options)


@given(SEEDS, st.sampled_from(TYPES))
@example(175138, np.float64)  # an infinite key and value, hidden by a bias, in a partial tile
def test_hidden_keys_have_no_effect(seed, dtype):
    (q, k, v), options = draw_case(seed, dtype)
    hidden = np.random.default_rng(seed).random(k.shape[-2]) < 0.3
    if seed % 2:
        options["mask"] = options.get("mask", True) & ~hidden
    else:
        options["bias"] = np.where(hidden, -np.inf, 0.0)
    expected = fastexp.attention(q, k, v, **options)
    k[..., hidden, :] = [np.nan, np.inf, 6e4][seed % 3]
    v[..., hidden, :] = [np.nan, -np.inf][seed // 6 % 2]
    np.testing.assert_array_equal(fastexp.attention(q, k, v, **options), expected)


@given(SEEDS, st.sampled_from(TYPES))
def test_special_values_propagate_only_from_visible_keys(seed, dtype):
    (q, k, v), options = draw_case(seed, dtype)
    rng = np.random.default_rng(seed)
    v.flat[rng.integers(v.size, size=3)] = [np.nan, np.inf, -np.inf]
    k.flat[rng.integers(k.size)] = np.nan
    options.pop("alibi_slopes", None)
    attend_and_check(q, k, v, **options)


@settings(max_examples=20)
@given(SEEDS, st.sampled_from(TYPES))
def test_layout_does_not_change_the_bits(seed, dtype):
    operands, options = draw_case(seed, dtype)
    expected = fastexp.attention(*operands, **options)

    for copy_layout in LAYOUTS.values():
        copied_options = {
            name: copy_layout(x) if isinstance(x, np.ndarray) else x for name, x in options.items()
        }
        assert_same_bits(fastexp.attention(*map(copy_layout, operands), **copied_options), expected)
        out = copy_layout(np.zeros_like(expected))
        assert fastexp.attention(*operands, **options, out=out) is out
        assert_same_bits(to_native_byte_order(out), expected)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize(("query_count", "key_count"), [(1, 8192), (30, 4200), (300, 300)])
def test_bits_depend_on_neither_threads_nor_batch(dtype, query_count, key_count):
    q, k, v = draw_normal(
        0, dtype, (3, 2, query_count, 16), (3, 1, key_count, 16), (3, 1, key_count, 16)
    )
    lengths = [key_count // 3, key_count - 5, key_count]
    options = {"causal": True, "q_offset": "end"}
    fastexp.set_num_threads(1)
    expected = attend_and_check(q, k, v, kv_lengths=lengths, **options)
    for thread_count in (2, 3, 8):
        fastexp.set_num_threads(thread_count)
        assert_same_bits(fastexp.attention(q, k, v, kv_lengths=lengths, **options), expected)
        unbatched = fastexp.attention(q[1], k[1, :, :-5], v[1, :, :-5], **options)
        assert_same_bits(unbatched, expected[1])


@pytest.mark.parametrize("precision", ["full", "fast"])
def test_bits_do_not_depend_on_the_query_tile_size(precision):
    q, k, v, bias = draw_normal(8, np.float32, (144, 32), (600, 32), (600, 32), (144, 600))
    options = {"window": (450, 9), "q_offset": "end", "alibi_slopes": [0.01], "mask": bias < 1}
    fastexp.set_num_threads(1)
    expected = fastexp.attention(q, k, v, bias=bias, precision=precision, **options)
    for thread_count in range(2, 7):
        fastexp.set_num_threads(thread_count)
        assert_same_bits(
            fastexp.attention(q, k, v, bias=bias, precision=precision, **options), expected
        )


@pytest.mark.parametrize("query_count", [1, 40])
@pytest.mark.parametrize("q_type", TYPES)
def test_mixed_types(q_type, query_count):
    q, k, v = draw_normal(1, np.float64, (2, query_count, 20), (1, 150, 20), (1, 150, 12))
    for k_type, v_type in zip(TYPES * 2, TYPES + TYPES[::-1], strict=True):
        attend_and_check(q.astype(q_type), k.astype(k_type), v.astype(v_type))


def test_batch_axes_broadcast():
    q, k, v = draw_normal(2, np.float32, (2, 1, 4, 5, 8), (3, 2, 6, 8), (2, 6, 3))
    assert attend_and_check(q, k, v, kv_lengths=[[6], [2]], mask=np.arange(6) != 1).shape == (
        2,
        3,
        4,
        5,
        3,
    )
    assert attend_and_check(q[0, 0], k[0, 0], v[0]).shape == (4, 5, 3)


def test_more_than_one_sequence_batch():
    q, k, v = draw_normal(3, np.float32, (5000, 1, 1, 2), (1, 3, 2), (1, 3, 2))
    attend_and_check(q, k, v, kv_lengths=np.arange(5000) % 4)


def test_result_follows_the_order_of_q():
    q, k, v = (x.swapaxes(1, 2) for x in draw_normal(4, np.float32, *[(2, 9, 3, 8)] * 3))
    assert attend_and_check(q, k, v).swapaxes(1, 2).flags.c_contiguous


def test_lists_and_integers():
    result = fastexp.attention([[0, 0]], [[1, 2], [3, 4]], [[1], [3]])
    assert_same_bits(result, np.array([[2.0]]))


@pytest.mark.parametrize("axis", range(6))
@pytest.mark.parametrize("query_count", [1, 20])
def test_empty_axes(axis, query_count):
    batch_size, head_count, query_count, key_count, head_size, value_size = (
        0 if i == axis else n for i, n in enumerate((2, 2, query_count, 5, 4, 3))
    )
    shapes = (query_count, head_size), (key_count, head_size), (key_count, value_size)
    attend_and_check(
        *draw_normal(5, np.float32, *[(batch_size, head_count, *shape) for shape in shapes])
    )


def test_out_may_be_an_input():
    for name in ("q", "k", "v", "bias"):
        arrays = draw_normal(6, np.float32, *[(2, 40, 40)] * 4)
        arguments = dict(zip(("q", "k", "v", "bias"), arrays, strict=True))
        expected = fastexp.attention(**arguments)
        assert_same_bits(fastexp.attention(**arguments, out=arguments[name][::-1]), expected)


@pytest.mark.parametrize("query_count", [1, 20])
def test_large_heads(query_count):
    attend_and_check(*draw_normal(7, np.float32, (query_count, 1100), (20, 1100), (20, 1030)))


@pytest.mark.parametrize("query_count", [1, 9])
def test_largest_head_size(query_count):
    operands = draw_normal(0, np.float16, (query_count, 8192), (3, 8192), (3, 8192))
    assert_matches_reference(fastexp.attention(*operands), *operands)


@pytest.mark.parametrize("query_count", [1, 20])
def test_positions_beyond_32_bits(query_count):
    q, k, v = draw_normal(1, np.float32, (query_count, 2), (1, 2), (1, 2))
    options = {"window": (3, 0), "q_offset": "end", "alibi_slopes": [0.5], "return_lse": True}
    large_offset_result, small_offset_result = (
        fastexp.attention(q, *(np.broadcast_to(x, (key_count, 2)) for x in (k, v)), **options)
        for key_count in (2**56 + 200, 200)
    )
    assert_same_bits(large_offset_result[0], small_offset_result[0])
    assert_same_bits(large_offset_result[1], small_offset_result[1])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("query_count", [1, 40])
def test_column_major_operands_give_the_same_bits(dtype, query_count):
    q, k, v, bias = draw_normal(
        9, dtype, (query_count, 70), (170, 70), (170, 37), (query_count, 170)
    )
    expected = fastexp.attention(q, k, v, bias=bias)
    q, k, v, bias = map(np.asfortranarray, (q, k, v, bias))
    assert_same_bits(fastexp.attention(q, k, v, bias=bias), expected)
