"""Infinite and NaN values reach only the rows that see them, and change no other bit."""

import numpy as np
import pytest

import fastexp
from support.arrays import BFLOAT16, assert_all_equal, assert_same_bits, draw_normal
from support.attention import assert_matches_reference
from support.kernels import get_expected_kernel, record_kernels

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("dtype", [np.float32, np.float64, BFLOAT16])
@pytest.mark.parametrize(("query_count", "key_count"), [(1, 2100), (30, 2100), (150, 150)])
@pytest.mark.parametrize("thread_count", [1, 3])
def test_dense_nonfinite_values_need_no_fallback(dtype, query_count, key_count, thread_count):
    fastexp.set_num_threads(thread_count)
    q, k, v = draw_normal(0, dtype, (3, query_count, 8), (3, key_count, 8), (3, key_count, 19))
    mask = np.random.default_rng(0).random((query_count, key_count)) < 0.6
    options = {"mask": mask, "causal": True, "q_offset": "end"}
    finite_columns = fastexp.attention(q, k, v, **options)[..., 4:]
    v[:, 40:, 0], v[1:, ::7, 1], v[:, 5, 2], v[:, 3::9, 2:4] = np.nan, np.inf, np.inf, -np.inf
    with record_kernels() as kernels:
        result = fastexp.attention(q, k, v, **options)
    assert kernels == {get_expected_kernel("decode" if query_count == 1 else "prefill", dtype)}
    assert_matches_reference(result, q, k, v, **options)
    assert_same_bits(result[..., 4:], finite_columns)


@pytest.mark.parametrize("query_count", [1, 20])
def test_infinite_value_in_a_split_of_no_weight(query_count):
    q, k, v = (np.ones((count, 1), np.float32) for count in (query_count, 4096, 4096))
    k[-1], v[0] = 1000, np.inf
    assert_all_equal(fastexp.attention(q, k, v), np.inf)


@pytest.mark.parametrize("key_count", [300, 4096])
@pytest.mark.parametrize("value", [2.0**127, 2.0**117])
def test_overflow_beside_a_nonfinite_column(key_count, value):
    """2^117 overflows only when the splits are merged."""
    q, k = np.zeros((1, 1), np.float32), np.zeros((key_count, 1), np.float32)
    v = np.full((key_count, 2), value, np.float32)
    v[7, 0] = np.nan
    assert_all_equal(fastexp.attention(q, k, v), [np.nan, value])


@pytest.mark.parametrize("query_count", [1, 20])
def test_hidden_overflow_beside_a_hidden_nan_changes_no_bit(query_count):
    q, k, v = draw_normal(1, np.float64, (query_count, 8), (50, 8), (50, 8))
    mask = np.arange(50) != 20
    expected = fastexp.attention(q, k, v, mask=mask)
    k[20], v[20] = 1.7e308, np.nan
    assert_same_bits(fastexp.attention(q, k, v, mask=mask), expected)
