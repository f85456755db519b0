"""Masked elements have no effect on a reduction, and results follow np.ma's conventions."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastexp
from harness.references.reductions import compute_error_ratio, compute_reference
from reductions.cases import INF, NAN, every_normalizer, every_reduction, every_type
from support.arrays import draw_logits
from support.processes import run_python


def create_masked_logits(dtype=np.float64):
    """Row 0 has no masked element and row 1 has no other. The masked data is not finite."""
    x = draw_logits((5, 70), dtype)
    mask = draw_logits(x.shape, seed=1) > 0
    mask[0], mask[1] = False, True
    x[mask] = np.resize([NAN, INF], mask.sum())
    return np.ma.MaskedArray(x, mask)


def assert_masked_equal(actual, expected):
    assert isinstance(actual, np.ma.MaskedArray)
    assert_array_equal(np.ma.getmaskarray(actual), np.ma.getmaskarray(expected))
    assert_array_equal(actual.compressed(), expected.compressed(), strict=True)


@every_reduction
@every_type
def test_masked_elements_have_no_effect(backend, name, dtype):
    x = create_masked_logits(dtype)
    original = x.data.tobytes()
    actual = getattr(fastexp, name)(x, 1)
    assert (type(actual), actual.dtype) == (np.ma.MaskedArray, dtype)
    assert_array_equal(actual.mask, x.mask.all(1) if name == "logsumexp" else x.mask)
    assert not np.shares_memory(actual.mask, x.mask)
    assert x.data.tobytes() == original
    for row in 0, 2, 3, 4:
        visible = actual.data[row] if name == "logsumexp" else actual.data[row][~x.mask[row]]
        assert compute_error_ratio(visible, *compute_reference(name, x[row].compressed(), 0)) <= 1


@pytest.mark.parametrize("dtype", [np.float64, np.int8, np.int64])
def test_scalar_results(dtype):
    a = np.ma.array([0, 0, 50], dtype, mask=[0, 0, 1])
    actual = fastexp.logsumexp(a)
    assert (type(actual), actual) == (np.float64, math.log(2))
    assert fastexp.softmax(a).tolist() == [0.5, 0.5, None]
    assert fastexp.logsumexp(a[2:]) is np.ma.masked
    assert fastexp.logsumexp(np.ma.masked) is fastexp.softmax(np.ma.masked) is np.ma.masked


@pytest.mark.parametrize("keepdims", [False, True])
def test_masks_of_logits_and_weights_combine(backend, keepdims):
    a = np.ma.array([[1, 2, NAN, 3], [NAN, INF, 0, 0]], mask=[[0, 0, 1, 0], [1, 0, 1, 1]])
    b = np.ma.array([2, NAN, INF, -1], mask=[0, 1, 0, 0])
    log, sign = fastexp.logsumexp(a, 1, b, keepdims, return_sign=True)
    assert log.shape == sign.shape == ((2, 1) if keepdims else (2,))
    assert_allclose(log.compressed(), [math.log(math.exp(3) - 2 * math.e)], rtol=1e-15)
    assert sign.ravel().tolist() == [-1, None]
    assert log.mask.ravel().tolist() == [False, True]


def test_mask_of_one_argument_broadcasts():
    masked = np.ma.array([[1.0], [NAN]], mask=[[0], [1]])
    assert fastexp.logsumexp([0, 0], 1, masked).tolist() == [math.log(2), None]
    assert fastexp.logsumexp(masked, 1, [0.5, 0.5]).tolist() == [1, None]
    assert fastexp.logsumexp(masked, b=1) == 1


@every_reduction
def test_array_without_a_mask(name):
    function, x = getattr(fastexp, name), draw_logits((3, 4))
    assert_masked_equal(function(np.ma.array(x), 1), np.ma.array(function(x, 1)))


@every_reduction
def test_lists_of_masked_arrays(name):
    function, x = getattr(fastexp, name), create_masked_logits(np.float32)
    rows = [x.data[0], *x[1:]]
    assert_masked_equal(function(rows, 1), function(x, 1))
    assert_masked_equal(function((rows,), 2), function(x[None], 2))
    assert_masked_equal(function([list(x[2])], 1), function(x[2:3], 1))
    assert type(function([x.data[0]], 1)) is np.ndarray
    with pytest.raises(ValueError, match="is not an array"):
        function([x[0], x[1, :3]])


@every_normalizer
def test_masked_out(name):
    function, x = getattr(fastexp, name), create_masked_logits()
    expected = function(x, 1)
    for out in np.ma.zeros(x.shape), np.ma.masked_all(x.shape), np.ma.masked_all(x.shape, ">f8"):
        assert function(x, 1, out=out) is out
        assert_masked_equal(out.astype(float), expected)
    assert_masked_equal(function(x, 1, out=x[::-1]), expected)

    unmasked = np.zeros(3)
    assert_masked_equal(
        function(unmasked, out=np.ma.masked_all(3)), np.ma.array(function(unmasked))
    )
    hard = np.ma.array(unmasked, mask=[1, 0, 0], hard_mask=True)
    function(np.ma.array([1, 2, 3], mask=[0, 1, 0]), out=hard)
    assert hard.mask.tolist() == [True, True, False]


@pytest.mark.parametrize(("name", "fill_value"), [("softmax", 0), ("log_softmax", -INF)])
def test_plain_out_of_a_masked_input(name, fill_value):
    function, x = getattr(fastexp, name), create_masked_logits()
    assert_array_equal(function(x, 1, out=np.ones(x.shape)), function(x, 1).filled(fill_value))


def test_numpy_ma_is_not_imported():
    run_python("""
        import sys, fastexp
        fastexp.softmax([1, 2]), fastexp.logsumexp([1, 2], b=2)
        assert "numpy.ma" not in sys.modules
    """)
