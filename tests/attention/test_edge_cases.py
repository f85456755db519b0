"""Inputs that have broken attention kernels, on both the decode and the prefill kernel."""

import ml_dtypes
import numpy as np
import pytest

import fastexp
from support.arrays import BFLOAT16, TYPES, assert_all_equal, draw_normal
from support.attention import assert_matches_reference

pytestmark = pytest.mark.usefixtures("backend")
every_type = pytest.mark.parametrize("dtype", TYPES)


@pytest.fixture(params=[1, 20])
def query_count(request):
    return request.param


@every_type
def test_maximum_covers_every_block(dtype, query_count):
    step = np.where(np.arange(2048) < 128, 200, -200)
    (v,) = draw_normal(0, dtype, (2048, 4))
    q = np.ones((query_count, 2), dtype)
    for scores in (step, step[::-1], np.linspace(-200, 200, 2048)):
        k = np.stack([scores, 0 * scores], axis=1).astype(dtype)
        assert_matches_reference(
            fastexp.attention(q, k, v, scale=1, return_lse=True), q, k, v, scale=1
        )


@every_type
def test_fully_masked_rows(dtype):
    q, k, v = draw_normal(1, dtype, *[(8, 8)] * 3)
    mask = np.broadcast_to(np.arange(8)[:, None] < 4, (8, 8)).copy()
    out, lse = fastexp.attention(q, k, v, mask=mask, return_lse=True)
    assert_all_equal(out[4:], 0)
    assert_all_equal(lse[4:], -np.inf)
    assert_all_equal(
        fastexp.attention(q, k, v, mask=mask, sinks=[2.5], return_lse=True)[1][4:], 2.5
    )


@every_type
def test_only_the_last_keys_are_visible(dtype, query_count):
    q, k, v = (
        np.ones((query_count, 8), dtype),
        *draw_normal(2, dtype, (640, 8)),
        np.ones((640, 8), dtype),
    )
    result = fastexp.attention(q, k, v, mask=np.arange(640) >= 630).astype(np.float64)
    np.testing.assert_allclose(result, 1, rtol=2.0**-22)


@every_type
@pytest.mark.parametrize("bias_type", [np.float32, np.float64, BFLOAT16])
def test_lowest_finite_bias_hides_nothing(dtype, bias_type, query_count):
    q, k = draw_normal(3, dtype, (query_count, 8), (256, 8))
    v = (np.arange(256) % 4).reshape(256, 1).astype(dtype)
    bias = np.zeros((query_count, 256), bias_type)
    bias[0] = ml_dtypes.finfo(bias_type).min
    assert_all_equal(fastexp.attention(q, k, v, bias=bias)[0], 1.5)


@every_type
def test_one_very_low_score(dtype, query_count):
    q, k, v = (
        np.full((query_count, 1), 300, dtype),
        np.full((1, 1), -300, dtype),
        np.full((1, 1), 7, dtype),
    )
    assert_all_equal(fastexp.attention(q, k, v), 7)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize(("q_value", "k_value"), [(133120, 133120), (1e25, 1e25), (1e25, -1e25)])
def test_huge_equal_scores(dtype, q_value, k_value, query_count):
    q, k = np.full((query_count, 64), q_value, dtype), np.full((16, 64), k_value, dtype)
    assert_all_equal(fastexp.attention(q, k, np.arange(16).reshape(16, 1).astype(dtype)), 7.5)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_values_whose_sum_overflows(dtype, query_count):
    q, k, v = (
        np.zeros((query_count, 2), dtype),
        np.zeros((300, 2), dtype),
        np.full((300, 2), 2.0**127, dtype),
    )
    assert_all_equal(fastexp.attention(q, k, v), 2.0**127)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1e-25, {"scale": 1e50}),
        (1e25, {"scale": 1e-50}),
        (1.2e19, {"scale": 3e-39}),
        (1, {"softcap": 1e40}),
        (1, {"softcap": 1e-50}),
    ],
)
def test_extreme_scale_and_softcap(size, options, query_count):
    q, k, v = draw_normal(4, np.float32, (query_count, 4), (30, 4), (30, 4))
    q, k = q * np.float32(size), k * np.float32(size)
    assert_matches_reference(fastexp.attention(q, k, v, **options), q, k, v, **options)


@every_type
def test_nan_queries(dtype, query_count):
    k, v = draw_normal(5, dtype, (200, 8), (200, 8))
    out, lse = fastexp.attention(np.full((query_count, 8), np.nan, dtype), k, v, return_lse=True)
    assert_all_equal(out, np.nan)
    assert_all_equal(lse, np.nan)


@every_type
def test_nan_past_the_lengths(dtype, query_count):
    q, k, v = draw_normal(6, dtype, (query_count, 8), (200, 8), (200, 8))
    expected = fastexp.attention(q, k[:131], v[:131])
    k[131:] = v[131:] = np.nan
    assert_all_equal(fastexp.attention(q, k, v, kv_lengths=131), expected.astype(np.float64))


def test_causal_with_unequal_lengths():
    q, k, v = (
        np.zeros((2, 4), np.float32),
        np.zeros((5, 4), np.float32),
        np.eye(5, dtype=np.float32),
    )
    with pytest.raises(ValueError, match=r'q_offset.* 0 .*"end"'):
        fastexp.attention(q, k, v, causal=True)
    for q_offset, visible_counts in (("end", [4, 5]), (0, [1, 2])):
        result = fastexp.attention(q, k, v, causal=True, q_offset=q_offset)
        assert np.count_nonzero(result, axis=1).tolist() == visible_counts


def test_mask_that_broadcasts_along_the_keys(query_count):
    q, k, v = draw_normal(7, np.float32, (1, 1, query_count, 8), (1, 1, 513, 8), (1, 1, 513, 8))
    mask = (np.arange(query_count) % 3 != 1).reshape(1, 1, query_count, 1)
    assert_all_equal(
        fastexp.attention(q, k, v, mask=mask), fastexp.attention(q, k, v, mask=mask.repeat(513, -1))
    )


def test_broadcast_read_only_operands(query_count):
    q, k, v = draw_normal(8, np.float32, (query_count, 1), (1, 8), (40, 1))
    views = (
        np.broadcast_to(q, (query_count, 8)),
        np.broadcast_to(k, (40, 8)),
        np.broadcast_to(v, (40, 5)),
    )
    assert_all_equal(fastexp.attention(*views), fastexp.attention(*(x.copy() for x in views)))


@every_type
def test_consecutive_query_heads_share_a_kv_head(dtype, query_count):
    v = np.arange(2).astype(dtype)[:, None, None] * np.ones((2, 4, 2), dtype)
    result = fastexp.attention(np.zeros((4, query_count, 2), dtype), np.zeros((2, 4, 2), dtype), v)
    assert_all_equal(result, np.array([0, 0, 1, 1])[:, None, None])


@every_type
def test_softcap_comes_before_the_mask(dtype, query_count):
    q, k, v = (
        np.zeros((query_count, 2), dtype),
        np.zeros((2, 2), dtype),
        np.array([[0], [1000]], dtype),
    )
    assert_all_equal(fastexp.attention(q, k, v, softcap=1, mask=[True, False]), 0)
    assert_all_equal(fastexp.attention(q, k, v, softcap=1, bias=[0, -np.inf]), 0)


@every_type
def test_window_of_one_key(dtype):
    q, k, v = draw_normal(9, dtype, *[(150, 8)] * 3)
    assert_all_equal(fastexp.attention(q, k, v, causal=True, window=(0, 0)), v.astype(np.float64))


@every_type
def test_many_equal_probabilities(dtype, query_count):
    k, v = np.ones((40_000, 2), dtype), np.full((40_000, 2), 100, dtype)
    assert_all_equal(fastexp.attention(np.zeros((query_count, 2), dtype), k, v), 100)


@every_type
def test_nan_value_of_a_visible_key_with_zero_probability(dtype, query_count):
    q, k, v = (np.array(x, dtype) for x in ([[1]] * query_count, [[-np.inf], [0]], [[np.nan], [1]]))
    assert_all_equal(fastexp.attention(q, k, v), np.nan)
    assert_all_equal(fastexp.attention(q, k, v, bias=[0.0, 1.0]), np.nan)
    assert_all_equal(fastexp.attention(q, k, v, mask=[False, True]), 1)


def test_sink_whose_exponential_overflows_float32(query_count):
    q, k, v = (
        np.zeros((query_count, 1), np.float32),
        np.zeros((1, 1), np.float32),
        np.float32([[1e30]]),
    )
    np.testing.assert_allclose(fastexp.attention(q, k, v, sinks=[100]), 1e30 * np.exp(-100), 1e-6)
