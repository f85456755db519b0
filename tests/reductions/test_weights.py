"""logsumexp's weights and signs, against scipy."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastexp
from reductions.cases import (
    INF,
    NAN,
    call_scipy,
    every_compute_type,
)
from support.arrays import draw_logits


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2)])
@pytest.mark.parametrize("b_shape", [(), (90,), (20, 1), (2, 3, 20, 90)])
def test_weights_match_scipy(backend, b_shape, axis, keepdims):
    a, b = draw_logits((3, 20, 90), np.float64), draw_logits(b_shape, np.float64, seed=1)
    for return_sign in False, True:
        expected = call_scipy("logsumexp", a, axis, b, keepdims, return_sign)
        actual = fastexp.logsumexp(a, axis, b, keepdims, return_sign)
        assert_allclose(actual, expected, rtol=1e-10, strict=True)


@every_compute_type
def test_special_weights_match_scipy(backend, dtype):
    values, weights = [-INF, 0, 2, INF, NAN], [-INF, -1, 0, 1, 3, INF, NAN]
    cases = np.array(list(itertools.product(values, values, weights, weights)), dtype)
    a, b = cases[:, :2], cases[:, 2:]
    # scipy leaves out an element of weight 0 only if the result is finite.
    hidden = np.where(b == 0, dtype(-INF), a)
    # Beside an infinite element, a finite one's term is 0, and 0 times an infinite weight is NaN.
    is_comparable = ~((hidden == INF).any(1) & np.isinf(b).any(1))
    for return_sign in False, True:
        expected = call_scipy(
            "logsumexp", hidden[is_comparable], 1, b[is_comparable], return_sign=return_sign
        )
        actual = fastexp.logsumexp(a[is_comparable], 1, b[is_comparable], return_sign=return_sign)
        assert_allclose(actual, expected, rtol=1e-6)


@every_compute_type
def test_weights_of_any_size(backend, dtype):
    info = np.finfo(dtype)
    b = np.exp2(np.linspace(info.minexp - info.nmant, info.maxexp - 0.01, 3000)).astype(dtype)
    b = np.concatenate([b, np.linspace(0.5, 2, 3000, dtype=dtype)])
    expected = np.log(b.astype(np.longdouble))
    assert_allclose(fastexp.logsumexp(dtype(0), (), b), expected, rtol=2 * info.eps)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.float32([1, 2]), 2.0),
        (np.float32([1, 2]), np.float64([1, 2])),
        (np.float16([1, 2]), np.float32(3)),
        (np.float32([1, 2]), np.int8([1, 2])),
        (np.int8([1, 2]), np.int8([1, 2])),
        (1, np.float32([1, 2])),
        (1, 2),
        ([1, 2], [True, False]),
    ],
)
def test_weights_promote_as_in_scipy(a, b):
    expected = call_scipy("logsumexp", a, b=b, keepdims=True)
    assert_allclose(fastexp.logsumexp(a, b=b, keepdims=True), expected, rtol=1e-6, strict=True)


def test_invalid_weights():
    with pytest.raises(ValueError, match="b's shape"):
        fastexp.logsumexp([1, 2], b=[1, 2, 3])
    with pytest.raises(TypeError, match="b must be real"):
        fastexp.logsumexp([1, 2], b=1j)
