"""The reductions' accuracy, special values and arguments."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastexp
from harness.arrays import TYPES
from harness.references.reductions import REDUCTIONS, compute_error_ratio, compute_reference
from reductions.cases import (
    INF,
    NAN,
    call_scipy,
    every_compute_type,
    every_normalizer,
    every_reduction,
    every_type,
)
from support.arrays import assert_same_bits, draw_logits


def assert_accurate(x, axis):
    for name in REDUCTIONS:
        result = getattr(fastexp, name)(x, axis)
        assert result.dtype == x.dtype
        assert compute_error_ratio(result, *compute_reference(name, x, axis)) <= 1, (
            name,
            x.shape,
            axis,
        )


# Accuracy


@every_type
def test_lengths_around_every_vector_and_chunk(backend, dtype):
    edges = [size + step for size in (32, 64, 128, 512, 2048) for step in (-1, 0, 1)]
    for length in [*range(1, 21), *edges]:
        assert_accurate(draw_logits((3, length), dtype, seed=length), -1)


@every_compute_type
@pytest.mark.parametrize("scale", [1e-4, 40, 1e4])
def test_flat_and_peaked_rows(backend, dtype, scale):
    for shape in (50, 7), (5, 300), (1, 5000):
        assert_accurate(draw_logits(shape, dtype, scale) + dtype(100), -1)


@pytest.mark.parametrize("axis", [None, 0, 1, -1, (0, 1), (2, 0), (1, 2), (0, 1, 2), ()])
def test_any_axes_match_scipy(backend, axis):
    x = draw_logits((5, 18, 7), np.float64)
    for name in REDUCTIONS:
        actual, expected = getattr(fastexp, name)(x, axis), call_scipy(name, x, axis)
        assert type(actual) is type(expected)
        assert_allclose(actual, expected, rtol=1e-13, atol=1e-15, strict=True)


@pytest.mark.parametrize("shape", [(2**21,), (2**17, 16)])
def test_long_sums_do_not_drift(backend, shape):
    # Equal terms round the same way every time.
    x = np.full(shape, -0.3, np.float32)
    x[0] = 0
    log_sum = math.log1p((len(x) - 1) * math.exp(np.float32(-0.3)))
    assert_allclose(fastexp.softmax(x, 0)[0], math.exp(-log_sum), rtol=6e-7)
    assert_allclose(fastexp.logsumexp(x, 0), log_sum, rtol=1e-7)


@every_compute_type
def test_ascending_and_descending_rows(backend, dtype):
    ascending = np.linspace(-300, 300, 9000, dtype=dtype)
    assert_accurate(np.stack([ascending, ascending[::-1]]), 1)


@every_compute_type
@pytest.mark.parametrize("length", [2, 100, 5000])
def test_tiny_log_probabilities_are_kept(backend, dtype, length):
    x = np.full(length, -40, dtype)
    x[length // 3] = 0
    tiny = (length - 1) * math.exp(-40)
    assert_allclose(fastexp.log_softmax(x)[length // 3], -tiny, rtol=1e-6)
    assert_allclose(fastexp.logsumexp(x), tiny, rtol=1e-6)
    assert_allclose(fastexp.logsumexp(x, b=np.ones_like(x)), tiny, rtol=1e-6)


def test_subnormal_probabilities_are_kept(backend):
    assert fastexp.softmax(np.float32([0, -100]))[1] == np.float32(math.exp(-100))


@every_compute_type
def test_terms_down_to_underflow(backend, dtype):
    """The maximum is not a round number, so that x - max has a rounding error."""
    lowest = 1.1 * math.log(np.finfo(dtype).smallest_subnormal)
    x = np.linspace(0, lowest, 60_000, dtype=dtype) + dtype(0.7)
    assert_accurate(np.stack([np.full_like(x, x[0]), x], 1), 1)
    # Whole chunks lie far below the row's maximum.
    rows = np.stack([x[::3], x[::-3]] * 10)
    assert_accurate(rows, 1)
    assert_accurate(rows.T.copy(), 0)


@every_reduction
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_16_bit_results_are_rounded_once(backend, name, half):
    x, function = draw_logits((40, 150), TYPES[half]), getattr(fastexp, name)
    for axis in 0, 1:
        assert_same_bits(function(x, axis), function(x.astype(np.float32), axis).astype(x.dtype))


# Special values


@every_compute_type
@pytest.mark.parametrize("length", [3, 70, 4200])
def test_special_values_match_scipy(backend, dtype, length):
    huge = np.finfo(dtype).max
    triples = list(itertools.product([-INF, -huge, 1, huge, INF, NAN], repeat=3))[
        :: 1 + length // 999
    ]
    x = np.full((len(triples), length), -INF, dtype)
    x[:, [0, length // 2, -1]] = triples
    for name in REDUCTIONS:
        expected = call_scipy(name, x, 1)
        if name == "log_softmax":  # scipy does not shift such rows, so that exp(huge) overflows
            expected[np.isnan(x).any(1)] = NAN
        assert_allclose(getattr(fastexp, name)(x, 1), expected, rtol=1e-6)
        assert_allclose(getattr(fastexp, name)(x.T.copy(), 0).T, expected, rtol=1e-6)


@every_type
def test_nan_of_any_payload_affects_only_its_row(backend, dtype):
    unsigned = f"u{dtype.itemsize}"
    for length, name in itertools.product([1, 5, 100, 1000], REDUCTIONS):
        x = draw_logits((4, length), dtype)
        expected = getattr(fastexp, name)(x, 1)
        x.view(unsigned)[1, -1] = np.array(INF, dtype).view(unsigned) + 1
        x.view(unsigned)[2] = np.iinfo(unsigned).max
        result = getattr(fastexp, name)(x, 1)
        assert np.isnan(result[1:3].astype(np.float64)).all()
        assert_same_bits(result[::3], expected[::3])


def test_masked_logits(backend):
    x = draw_logits((6, 5000))
    x[0, 1:] = x[1, :-1] = x[2, ::2] = x[3, :4500] = x[4, 10:] = -INF
    assert_accurate(x, 1)


@every_compute_type
@pytest.mark.parametrize("masked_logit", [-INF, -1e9, -800])
def test_masked_logits_have_probability_zero(backend, dtype, masked_logit):
    x = draw_logits((9, 301), dtype)
    x[:, 1::3] = masked_logit
    assert_same_bits(fastexp.softmax(x, 1)[:, 1::3], np.zeros((9, 100), dtype))


def test_logsumexp_of_empty_and_fully_masked_rows(backend):
    assert fastexp.logsumexp([-INF, -INF]) == fastexp.logsumexp([]) == -INF
    for shape, axis in itertools.product([(0, 3), (3, 0)], [0, 1]):
        x = np.empty(shape, np.float32)
        actual = fastexp.logsumexp(x, axis, return_sign=True)
        assert_array_equal(actual, call_scipy("logsumexp", x, axis, return_sign=True), strict=True)


@every_normalizer
def test_empty_and_scalar_inputs(name):
    function = getattr(fastexp, name)
    assert function(np.empty((0, 3)), 0).shape == function(np.empty((0, 3)), 1).shape == (0, 3)
    for axis in None, 0, -1:
        actual, expected = function(2.5, axis), call_scipy(name, 2.5, axis)
        assert (actual, type(actual)) == (expected, type(expected))


# Arguments


@every_reduction
@pytest.mark.parametrize(
    "x", [[1, 2, 3], [[0.5, 2], [3, -1]], np.int16([1, 2]), np.int32([1, 2]), np.float32(3)]
)
def test_other_inputs_convert_as_in_scipy(name, x):
    assert_allclose(getattr(fastexp, name)(x), call_scipy(name, x), rtol=1e-6, strict=True)


@every_normalizer
def test_out(name):
    function, storage = getattr(fastexp, name), draw_logits(9001)
    x = storage[:-1].reshape(90, 100)
    original = x.copy()
    unaligned = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    others = [np.empty(x.shape, dtype) for dtype in (">f4", *TYPES.values())]
    for out in x, x[...], x[::-1], storage[1:].reshape(x.shape), unaligned, *others:
        x[...] = original
        assert function(x, 1, out=out) is out
        expected = function(original.astype(np.promote_types(out.dtype, x.dtype)), 1)
        assert_array_equal(out, expected.astype(out.dtype))


@every_normalizer
def test_invalid_out_is_not_written(name):
    read_only = np.zeros(4)
    read_only.flags.writeable = False
    for out, error, cause in [
        (np.zeros(3), ValueError, "out must have x's shape"),
        (read_only, ValueError, "out is read-only"),
        (np.zeros(4, int), TypeError, "out must be of a float type"),
        ([0, 0, 0, 0], TypeError, "out must be a numpy array"),
    ]:
        with pytest.raises(error, match=cause):
            getattr(fastexp, name)(np.ones(4), out=out)
        assert not np.any(out)


@every_reduction
def test_invalid_arguments(name):
    function, x = getattr(fastexp, name), np.ones((2, 3))
    for axis in 2, -3, (0, 2), np.int64(5), 2**70:
        with pytest.raises(np.exceptions.AxisError):
            function(x, axis)
    with pytest.raises(ValueError, match="twice"):
        function(x, (0, -2))
    for axis in 1.0, "0", (0, None), True, np.array([0, 1]):
        with pytest.raises(TypeError, match="axis must be"):
            function(x, axis)
    for values in [1j], ["a"]:
        with pytest.raises(TypeError, match="must be real"):
            function(values)
