"""merge_attention against the reference, and at the limits of its types' range and precision."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastexp
from attention.cases import compute_partial_results, draw_case
from support.arrays import TYPES
from support.attention import assert_matches_reference


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_mean_of_the_largest_values_is_finite(dtype, sign):
    max_value = sign * float(ml_dtypes.finfo(dtype).max)
    lses = np.random.default_rng(0).standard_normal((5, 200))
    out, _ = fastexp.merge_attention(np.full((5, 200, 1), max_value, dtype), lses)
    np.testing.assert_allclose(out.astype(float), max_value, rtol=5 * np.finfo(np.float32).eps)


def test_an_infinite_value_takes_precedence_over_overflow():
    outs = np.full((5, 200, 1), np.finfo(np.float32).max)
    lses = np.random.default_rng(0).standard_normal((5, 200))
    outs[-1], lses[-1] = -np.inf, -50
    assert (fastexp.merge_attention(outs, lses)[0] == -np.inf).all()


def test_a_weight_below_the_float32_range_still_counts():
    out, _ = fastexp.merge_attention(np.float32([[0], [2.0**120]]), np.float32([0, -110]))
    np.testing.assert_allclose(out, np.float32([2.0**120 * np.exp(-110)]), rtol=1e-6, strict=True)


@pytest.mark.parametrize("first_lse", [1e9, 1e300])
def test_float64_lses_stay_float64(first_lse):
    _, lse = fastexp.merge_attention(np.ones((2, 1, 1), np.float32), np.full((2, 1), first_lse))
    np.testing.assert_allclose(lse, np.array([first_lse + np.log(2)]), rtol=1e-15, strict=True)


def test_masked_arrays_are_refused():
    masked = np.ma.array(np.ones((2, 1, 1)), mask=True)
    for outs, lses in [(masked, masked.data[..., 0]), (masked.data, masked[..., 0])]:
        with pytest.raises(TypeError, match="mask"):
            fastexp.merge_attention(outs, lses)


@pytest.mark.usefixtures("backend")
@settings(max_examples=20)
@given(st.integers(0, 2**32), st.sampled_from(TYPES), st.integers(1, 4))
def test_merged_partial_results_match_the_reference(seed, dtype, part_count):
    (q, k, v), options = draw_case(seed, dtype)
    parts = compute_partial_results(np.random.default_rng(seed), part_count, (q, k, v), options)
    merged = fastexp.merge_attention(*parts)
    assert_matches_reference(merged, q, k, v, pass_count=2, **options)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("dtype", TYPES)
def test_merge_special_values(dtype):
    inf, nan = np.inf, np.nan
    rows = [  # two values, two lses, the result and its lse
        (nan, 3, -inf, 5, 3, 5),
        (nan, inf, -inf, -inf, 0, -inf),
        (1, 3, 2.0**100, -(2.0**100), 1, 2.0**100),
        (1, 3, -(2.0**100), -(2.0**100), 2, -(2.0**100)),
        (1, 3, nan, 0, nan, nan),
        (nan, 3, -2000, 0, nan, 0),
        (inf, 3, -2000, 0, inf, 0),
    ]
    columns = np.array(rows).T
    out, lse = fastexp.merge_attention(columns[:2, :, None].astype(dtype), columns[2:4])
    assert out.dtype == dtype
    np.testing.assert_array_equal(out[:, 0].astype(np.float64), columns[4])
    np.testing.assert_array_equal(lse, columns[5])
