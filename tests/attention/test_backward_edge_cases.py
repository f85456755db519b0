"""The backward pass on masked rows, non-finite values, broadcasting and extreme magnitudes."""

from typing import Any

import ml_dtypes
import numpy as np
import pytest

import fastexp
from support.arrays import BFLOAT16, TYPES, assert_all_equal, draw_normal
from support.gradients import (
    assert_gradients_match_reference,
    assert_same_gradients,
    compute_checked_gradients,
    compute_gradients,
    draw_dout,
)
from support.kernels import record_kernels

pytestmark = pytest.mark.usefixtures("backend")
every_type = pytest.mark.parametrize("dtype", TYPES)

ROW_0_HIDDEN = np.arange(5)[:, None] > np.zeros(7)
OPTIONS_THAT_HIDE_ROW_0 = {
    "mask": {"mask": ROW_0_HIDDEN},
    "bias": {"bias": np.where(ROW_0_HIDDEN, 0, -np.inf).astype(np.float32)},
    "causal": {"causal": True, "q_offset": -1},
    "mask with a sink": {"mask": ROW_0_HIDDEN, "sinks": np.ones(1)},
    "mask with a softcap": {"mask": ROW_0_HIDDEN, "softcap": 2.0},
}


@every_type
@pytest.mark.parametrize("case", OPTIONS_THAT_HIDE_ROW_0)
def test_row_that_sees_no_key(dtype: type, case: str) -> None:
    q, k, v, dout = draw_normal(0, dtype, (5, 4), (7, 4), (7, 3), (5, 3))
    options = OPTIONS_THAT_HIDE_ROW_0[case]
    with record_kernels() as kernels:
        expected = compute_checked_gradients(q, k, v, dout, **options)
    assert ("backward_fma_64" in kernels) == (dtype == np.float64)
    assert_all_equal(expected.dq[0], 0)
    q[0] = np.nan
    assert_same_gradients(compute_gradients(q, k, v, dout, **options), expected)


@every_type
@pytest.mark.parametrize("query_count", [1, 30])
def test_bias_of_finfo_min_gives_the_gradients_of_a_uniform_mean(
    dtype: type, query_count: int
) -> None:
    q, k, v, dout = draw_normal(0, dtype, (query_count, 4), (150, 4), (150, 3), (query_count, 3))
    bias_type = np.float32 if dtype == np.float16 else dtype  # -65504 would not absorb the scores
    bias = np.full((query_count, 150), ml_dtypes.finfo(bias_type).min, bias_type)
    gradients = compute_gradients(q, k, v, dout, bias=bias)

    q, k, v, dout = (x.astype(np.float64) for x in (q, k, v, dout))
    dbias = dout @ (v - v.mean(0)).T / 150
    expected = dbias @ k / 2, dbias.T @ q / 2, np.tile(dout.sum(0) / 150, (150, 1)), dbias
    tolerance = 8 * float(ml_dtypes.finfo(dtype).eps)
    for actual, values in zip(gradients[:4], expected, strict=True):
        assert abs(actual.astype(np.float64) - values).max() <= tolerance * abs(values).max()


@every_type
@pytest.mark.parametrize(
    "options",
    [{"kv_lengths": 130}, {"causal": True, "q_offset": 100}, {"window": (9, 0), "q_offset": 100}],
    ids=["kv_lengths", "causal", "window"],
)
def test_nan_in_keys_hidden_by_position(dtype: type, options: dict[str, Any]) -> None:
    q, k, v = draw_normal(0, dtype, (30, 4), (140, 4), (140, 3))
    expected = compute_checked_gradients(q, k, v, **options)
    k[130:] = v[130:] = np.nan
    assert_same_gradients(compute_gradients(q, k, v, **options), expected)
    assert not expected.dk[130:].any() and not expected.dv[130:].any()


@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
def test_visible_nan_reaches_only_its_own_head(name: str) -> None:
    arrays = dict(
        zip(["q", "k", "v", "dout"], draw_normal(0, np.float32, *[(2, 9, 4)] * 4), strict=True)
    )
    expected = compute_gradients(**arrays)
    arrays[name][0, 3, 1] = np.nan
    gradients = compute_gradients(**arrays)
    assert np.isnan(gradients.dq[0, 3]).all() and np.isnan(gradients.dk[0]).all()
    for actual, values in zip(gradients[:3], expected[:3], strict=True):
        np.testing.assert_allclose(actual[1], values[1], atol=1e-6)


@every_type
@pytest.mark.parametrize(
    "shape", [(3, 2, 5, 5), (1, 2, 5, 5), (3, 1, 5, 5), (3, 1, 1, 5), (2, 5, 1), (5,), ()], ids=str
)
def test_dbias_is_summed_where_the_bias_broadcasts(dtype: type, shape: tuple[int, ...]) -> None:
    *operands, bias = draw_normal(0, dtype, *[(3, 2, 5, 8)] * 3, shape)
    compute_checked_gradients(*operands, bias=bias)


@every_type
def test_dk_and_dv_are_summed_over_each_group(dtype: type) -> None:
    compute_checked_gradients(*draw_normal(0, dtype, (2, 6, 11, 8), (2, 2, 13, 8), (2, 2, 13, 24)))


# The magnitudes of q, k, v and dout, and the scale. Only an intermediate leaves float32's range.
OVERFLOW_CASES = {
    "scores": (1e20, 1e20, 1, 1, 2.0**-59),
    "scores, with a tiny scale": (1e20, 1e20, 1, 1, 1e-40),
    "scores, with a huge scale": (1e-20, 1e-20, 1, 1, 1e40),
    "probability gradients": (1e-10, 1e-10, 1e22, 1e22, 1),
    "unscaled dq": (1e-10, 1e25, 1e10, 1e10, 1e-15),
    "unscaled dk": (1e25, 1e-10, 1e10, 1e10, 1e-15),
}


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize("case", OVERFLOW_CASES)
def test_float32_overflow_is_recomputed_in_float64(dtype: type, case: str) -> None:
    *magnitudes, scale = OVERFLOW_CASES[case]
    arrays = draw_normal(0, np.float64, (2, 30, 4), (2, 20, 4), (2, 20, 4), (2, 30, 4))
    arrays = [(x * size).astype(dtype) for x, size in zip(arrays, magnitudes, strict=True)]
    with record_kernels() as kernels:
        gradients = compute_checked_gradients(*arrays, scale=scale)
    assert "backward_fma_64" in kernels
    assert all(np.isfinite(x).all() for x in gradients[:3])


def test_packed_batch_is_recomputed_in_float64() -> None:
    q, k, v, dout = draw_normal(0, np.float32, *[(9, 2, 4)] * 4)
    q, k, v, dout = q * 1e-10, k * 1e-10, v * 1e22, dout * 1e22
    out, lse = fastexp.attention_varlen(q, k, v, [0, 9], [0, 9], return_lse=True)
    with record_kernels() as kernels:
        gradients = fastexp.attention_varlen_backward(dout, q, k, v, out, lse, [0, 9], [0, 9])
    assert kernels == {"backward_fma_32", "backward_fma_64"}
    arrays = [x.swapaxes(0, 1) for x in (*gradients[:3], dout, q, k, v, out, lse)]
    assert_gradients_match_reference(
        fastexp.AttentionGradients(*arrays[:3], None, None), *arrays[3:]
    )


def test_gradient_beyond_float16_is_infinite() -> None:
    q, k = np.zeros((3, 1), np.float16), np.zeros((1, 1), np.float16)
    assert_all_equal(compute_gradients(q, k, k, q + 30_000).dv, np.inf)


@pytest.mark.parametrize("offset", [-1e4, -300, 200, 300, 1e4])
@pytest.mark.parametrize("bias_type", [np.float32, np.float64])
def test_large_lse(offset: float, bias_type: type) -> None:
    q, k, v, bias = draw_normal(0, np.float32, (2, 30, 4), (2, 140, 4), (2, 140, 4), (30, 140))
    bias[::2] += offset
    compute_checked_gradients(q, k, v, bias=bias.astype(bias_type), sinks=np.float64([0, offset]))


def test_float64_bias_beyond_float32() -> None:
    q, k, v = draw_normal(0, np.float32, (3, 4), (5, 4), (5, 4))
    bias = np.where(np.arange(5) == 2, 1e300, 0)
    out, lse = fastexp.attention(q, k, v, bias=bias, return_lse=True)
    dout = draw_dout(out)
    gradients = fastexp.attention_backward(dout, q, k, v, out, lse, bias=bias)
    np.testing.assert_allclose(gradients.dv, (bias > 0)[:, None] * dout.sum(0), atol=1e-6)
    np.testing.assert_allclose(gradients.dq, 0, atol=1e-6)


def test_nan_in_dout_reaches_only_the_keys_that_its_row_sees() -> None:
    q, k, v, dout = draw_normal(0, np.float32, *[(2, 500, 4)] * 4)
    expected = compute_gradients(q, k, v, dout, window=(2, 0))
    dout[1, 498, 0] = np.nan
    with record_kernels() as kernels:
        gradients = compute_gradients(q, k, v, dout, window=(2, 0))
    assert "backward_fma_64" not in kernels
    expected.dq[1, 498] = expected.dk[1, 496:499] = expected.dv[1, 496:499, 0] = np.nan
    for actual, values in zip(gradients[:3], expected[:3], strict=True):
        np.testing.assert_array_equal(actual[0], values[0])
        np.testing.assert_allclose(actual[1], values[1], atol=1e-6)


@pytest.mark.parametrize("row_sees_keys", [False, True])
def test_nan_row_does_not_hide_an_overflow(row_sees_keys: bool) -> None:
    q, k, v, dout = draw_normal(0, np.float32, *[(8, 4)] * 4)
    q, k, mask = q * 1e20, k * 1e20, np.ones((8, 8), bool)
    q[7], mask[7], mask[7, 0] = np.nan, False, row_sees_keys
    gradients = compute_gradients(q, k, v, dout, mask=mask)
    assert np.isfinite(gradients.dq[:7]).all()
    assert np.isfinite(gradients.dv[1:]).all()


def test_float64_repeat_keeps_scores_that_a_float32_bias_absorbed() -> None:
    q, k, v, dout = draw_normal(0, np.float32, *[(2, 30, 4)] * 4)
    bias = np.where(np.arange(30)[:, None] < 5, -1e10, np.zeros(30)).astype(np.float32)
    expected = compute_gradients(q[0], k[0], v[0], dout[0], bias=bias)
    q[1], k[1] = q[1] * 1e20, k[1] * 1e20
    with record_kernels() as kernels:
        gradients = compute_gradients(q, k, v, dout, bias=bias)
    assert "backward_fma_64" in kernels
    for actual, values in zip(gradients[:3], expected[:3], strict=True):
        np.testing.assert_allclose(actual[0], values, atol=1e-5)


def test_padding_rows_without_a_gradient_stay_in_float32() -> None:
    q, k, v, dout = draw_normal(0, np.float32, *[(30, 4)] * 4)
    bias = np.where(np.tri(30, dtype=bool) & (np.arange(30) >= 5), 0, -1e9)
    dout[:5] = 0
    with record_kernels() as kernels:
        compute_checked_gradients(q, k, v, dout, bias=bias)
    assert "backward_fma_64" not in kernels


@pytest.mark.parametrize("offset", [0, 1e3])
def test_key_splits_with_sinks_and_a_window(offset: float) -> None:
    q, k, v = draw_normal(0, np.float32, (2, 5, 4), (2, 3000, 4), (2, 3000, 4))
    options = {"window": (900, 0), "q_offset": "end", "alibi_slopes": [0.01, 0.001]}
    bias = np.full((5, 1), offset, np.float32)
    compute_checked_gradients(q, k, v, bias=bias, sinks=np.float64([offset, 3]), **options)
