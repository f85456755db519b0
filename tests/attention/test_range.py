"""Finite results whose intermediates overflow, and inputs that float32 would round too coarsely."""

import numpy as np
import pytest

import fastexp
from support.arrays import BFLOAT16, assert_all_equal, assert_same_bits, draw_normal
from support.attention import assert_matches_reference

pytestmark = pytest.mark.usefixtures("backend")
needs_long_double = pytest.mark.skipif(
    np.finfo(np.longdouble).maxexp <= 1024, reason="long double has float64's range"
)
# Each type, and a magnitude whose square just overflows its arithmetic.
every_range = pytest.mark.parametrize(
    ("dtype", "root"),
    [
        (np.float32, 2.0**64),
        (BFLOAT16, 2.0**64),
        pytest.param(float, 2.0**512, marks=needs_long_double),
    ],
)


@pytest.fixture(params=[1, 3, 20, 70])
def query_count(request):
    return request.param


@every_range
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "options",
    [{}, {"softcap": 1000}, {"bias": np.float32([0])}, {"sinks": [-2000]}, {"precision": "fast"}],
    ids=lambda options: next(iter(options), "plain"),
)
def test_dot_product_whose_partial_sum_overflows(dtype, root, sign, options, query_count):
    """The first term of key 150's score overflows, with the opposite sign to the whole sum."""
    q, k, v = (np.zeros((count, 192), dtype) for count in (query_count, 200, 200))
    q[:, ::64] = root
    k[150, ::64] = sign * root * np.array([-1, 0.75, 0.75])
    v[150] = 1
    assert_all_equal(fastexp.attention(q, k, v, **options), sign > 0)


@every_range
def test_overflow_in_one_split(dtype, root):
    q, k, v = (
        np.full((1, 192), root, dtype),
        np.zeros((5000, 192), dtype),
        np.zeros((5000, 1), dtype),
    )
    k[4000, ::64], v[4000] = root * np.array([-1, 0.75, 0.75]), 1
    assert_all_equal(fastexp.attention(q, k, v), 1)


@every_range
def test_bias_that_cancels_an_overflowed_score(dtype, root, query_count):
    """The scores are -root^2 + 0.75 root^2 and -0.5 root^2."""
    q, k = np.full((query_count, 1), root / 2, dtype), np.array([[-root / 2], [-root / 4]], dtype)
    bias, v = np.array([0.75 * root * root, 0], dtype), np.array([[1], [0]], dtype)
    assert_all_equal(fastexp.attention(q, k, v, bias=bias, scale=4), 1)
    assert_all_equal(
        fastexp.attention(q, k, v, bias=bias, scale=4, alibi_slopes=[1], q_offset=0), 1
    )


@every_range
def test_overflow_in_a_hidden_key_changes_no_bit(dtype, root, query_count):
    q, k, v = draw_normal(0, dtype, (query_count, 8), (50, 8), (50, 8))
    mask = np.arange(50) != 20
    expected = fastexp.attention(q, k, v, mask=mask)
    k[20] = 0.99 * root * root
    assert_same_bits(fastexp.attention(q, k, v, mask=mask), expected)


@needs_long_double
@pytest.mark.parametrize(
    ("q_scale", "k_scale", "v_scale", "options"),
    [
        (1e200, 1e200, 1, {}),
        (1e160, 1e160, 1, {"scale": 1e-320}),
        (1e160, 1e160, 1, {"scale": 1e-320, "softcap": 2, "causal": True, "q_offset": "end"}),
        (0, 0, 1e308, {}),
        (0, 0, 1e308, {"mask": np.arange(140) % 3 == 1}),
        (1, 1, 1e308, {"sinks": [720]}),
        (1, 1, 1, {"alibi_slopes": [1e307], "q_offset": 1000}),
    ],
)
def test_float64_overflow(q_scale, k_scale, v_scale, options, query_count):
    q, k, v = draw_normal(1, float, (query_count, 4), (140, 4), (140, 3))
    q, k, v = q * q_scale, k * k_scale, (1 + np.tanh(v) / 2) * v_scale
    result = fastexp.attention(q, k, v, **options)
    assert np.isfinite(result).all()
    assert_matches_reference(result, q, k, v, **options)


@pytest.mark.parametrize("dtype", [np.float32, float])
def test_infinite_key_with_zero_probability(dtype, query_count):
    q, k, v = (np.array(x, dtype) for x in ([[1]] * query_count, [[-np.inf], [0]], [[5], [1]]))
    assert_all_equal(fastexp.attention(q, k, v), 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
@pytest.mark.parametrize(
    ("options", "second_probability"),
    [
        ({"bias": [-1e300, -1e200]}, 1),
        ({"bias": [1e300, 1e200]}, 0),
        ({"bias": [1e9, 1e9 + 1]}, 1 / (1 + np.exp(-1))),
        ({"bias": [-1e5, -1e5 + 0.003]}, 1 / (1 + np.exp(-0.003))),
        ({"alibi_slopes": [0.5], "q_offset": 2**40}, 1 / (1 + np.exp(-0.5))),
    ],
)
def test_terms_that_need_float64(dtype, options, second_probability, query_count):
    q, k, v = (
        np.zeros((query_count, 2), dtype),
        np.zeros((2, 2), dtype),
        np.array([[0], [1]], dtype),
    )
    assert_all_equal(fastexp.attention(q, k, v, **options), float(dtype(second_probability)))


@needs_long_double
def test_overflow_in_one_row_leaves_the_bits_of_other_recomputed_rows():
    q, k, v = draw_normal(0, np.float64, (12, 8), (100, 8), (100, 8))
    q[:, 0], k[0, 0] = -2, np.inf  # every row is recomputed
    expected = fastexp.attention(q, k, v)
    q[1, 1:] = 1e308
    assert_same_bits(fastexp.attention(q, k, v)[2:], expected[2:])
