"""No intermediate of a reduction overflows, underflows or is narrowed early."""

import decimal
import itertools
import math
from decimal import Decimal

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastexp
from harness.arrays import TYPES
from harness.references.reductions import compute_error_ratio, compute_reference
from reductions.cases import (
    INF,
    NAN,
    copy_with_layout,
    every_compute_type,
    every_normalizer,
    every_type,
)
from support.arrays import assert_same_bits, draw_logits

every_second_type = pytest.mark.parametrize("second_type", TYPES.values(), ids=TYPES)


def compute_exact_logsumexp(a, b, digits=60):
    """(log |sum|, sign) in decimal arithmetic, from lists of Python numbers."""
    with decimal.localcontext(prec=digits):
        terms = [(Decimal(x), Decimal(weight)) for x, weight in zip(a, b, strict=True) if weight]
        row_max = max(x for x, _ in terms)
        row_sum = sum(weight * (x - row_max).exp() for x, weight in terms)
        return float(row_max + abs(row_sum).ln()), math.copysign(1, row_sum)


def assert_matches_exact(a, b):
    log, sign = fastexp.logsumexp(a, b=b, return_sign=True)
    a, b = a.astype(float), b.astype(float)
    expected, expected_sign = compute_exact_logsumexp(a.tolist(), b.tolist())
    # The log of the scaled sum is rounded before the row maximum is added.
    compute_eps = np.finfo(np.float64 if log.itemsize == 8 else np.float32).eps
    log_sum = min(abs(expected - float(a.max())), 1500)
    tolerance = float(ml_dtypes.finfo(log.dtype).eps) * abs(expected) + compute_eps * (6 + log_sum)
    assert abs(float(log) - expected) <= tolerance, (a, b)
    assert sign == expected_sign


# Weights


@every_type
@pytest.mark.parametrize("length", [3, 70, 2100])
def test_extreme_weights(backend, dtype, length):
    info = ml_dtypes.finfo(dtype)
    huge, tiny = float(info.max), float(info.smallest_subnormal)
    underflow = math.log(tiny) - 5
    for a, b in [
        ([0, 0, 0], [huge, huge, huge]),
        ([0, -0.5, 0], [-huge, -huge, huge / 4]),
        ([0, -0.5, -1], [tiny, 3 * tiny, tiny]),
        ([0, underflow, underflow], [tiny, huge, -huge / 2]),
        ([0, underflow, 0], [tiny, 1000, tiny]),
        ([huge / 2, huge / 2, -huge], [huge, huge, 1]),
        ([-huge / 2, -huge / 2, -huge], [-huge, -huge, huge]),
    ]:
        rows = np.zeros((2, length), dtype)
        rows[0] = -huge
        rows[:, [0, length // 2, -1]] = a, b
        assert_matches_exact(*rows)


@every_compute_type
def test_weights_that_offset_the_logits(backend, dtype):
    """Every term is near 1, for weights of each magnitude up to the largest."""
    info = np.finfo(dtype)
    for max_exponent in np.linspace(info.minexp, info.maxexp - 1, 60):
        b = np.exp2(np.linspace(info.minexp - 10, max_exponent, 9)).astype(dtype)
        assert_matches_exact(draw_logits(9, dtype, 1) - np.log(b), b)


@pytest.mark.parametrize(
    ("dtype", "logit", "exponents"), [(np.float32, -110, (40, 60)), (np.float64, -800, (400, 600))]
)
def test_tiny_result_of_an_underflowing_exponential(backend, dtype, logit, exponents):
    for exponent in exponents:
        expected, _ = compute_exact_logsumexp([0, logit], [1, 2**exponent], digits=400)
        actual = fastexp.logsumexp(dtype([0, logit]), b=dtype([1, 2.0**exponent]))
        assert_allclose(actual, expected, rtol=2 * np.finfo(dtype).eps)


@every_compute_type
def test_special_values_with_huge_weights(backend, dtype):
    huge = np.finfo(dtype).max
    a = dtype([[0, 0], [0, 0], [0, NAN], [0, NAN], [0, INF], [INF, INF], [-INF, -INF]])
    b = huge * dtype([[1, -1], [-1, 0], [1, 0], [1, 1], [1, -1], [1, -1], [1, 1]])
    log_huge = math.log(huge)
    log, sign = fastexp.logsumexp(a, 1, b, return_sign=True)
    assert_allclose(log, [-INF, log_huge, log_huge, NAN, INF, NAN, -INF], rtol=1e-7)
    assert_array_equal(sign, [0, -1, 1, NAN, -1, NAN, 0])
    assert_array_equal(fastexp.logsumexp(a, 1, b), np.where(sign < 0, NAN, log))


@pytest.mark.parametrize("axis", [0, 2, (0, 2), None])
def test_extreme_weights_in_any_layout(backend, axis):
    a, b = draw_logits((21, 19, 90)), draw_logits((21, 19, 90), seed=1)
    b[::4, ::3] *= np.float32(1e37)
    b[:, 1] *= np.float32(1e-42)
    b[:, 2] = abs(b[:, 2])
    fastexp.set_num_threads(1)
    expected = np.array(fastexp.logsumexp(a, axis, b, return_sign=True))
    row_sum = (b * np.exp(a.astype(float))).sum(axis)
    assert_allclose(expected, [np.log(abs(row_sum)), np.sign(row_sum)], atol=1e-3)
    fastexp.set_num_threads(3)
    a, b = copy_with_layout(a, (2, 0, 1), (1, -1, 1)), copy_with_layout(b, (1, 2, 0), (2, 1, 1))
    assert_same_bits(np.array(fastexp.logsumexp(a, axis, b, return_sign=True)), expected)


@every_type
@pytest.mark.parametrize("length", [3, 4200])
def test_logits_that_span_the_type(backend, dtype, length):
    huge = ml_dtypes.finfo(dtype).max
    x = np.full(length, -huge, dtype)
    x[-2:] = huge
    assert_array_equal(fastexp.softmax(x).astype(float), np.where(x > 0, 0.5, 0))
    assert fastexp.logsumexp(x) == huge
    if dtype != np.float64:
        expected = x.astype(float) - float(huge) - math.log(2)
        assert_allclose(fastexp.log_softmax(x, out=np.empty(length)), expected, rtol=1e-15)


# Inputs


@every_type
def test_python_numbers_are_not_narrowed(backend, dtype):
    array = np.array([1, 2], dtype)
    eps = float(ml_dtypes.finfo(dtype).eps)
    for b in 1e-300, 1e-42, 1e-9, 70_000, 1e39, 1e300:
        actual = fastexp.logsumexp(array, b=b)
        assert actual.dtype == dtype
        assert_allclose(float(actual), compute_exact_logsumexp([1, 2], [b, b])[0], rtol=eps)
    if dtype != np.float64:  # a + log(sum(b)) cancels, which exposes any rounding of a
        actual = fastexp.logsumexp(-1.0986, b=array)
        assert actual.dtype == dtype
        assert actual == dtype.type(math.log(3) - 1.0986)


@pytest.mark.parametrize(
    ("dtype", "start"),
    [("i8", 2**53), ("i8", -(2**53) - 2), ("i8", 2**63 - 3), (">i8", -(2**63)), ("u8", 2**64 - 3)],
)
def test_large_integers(backend, dtype, start):
    small = np.array([[0, 2, 1], [1, 0, 0], [2, 2, 0]], dtype)
    x = (small + np.array([[start], [0], [start]], dtype)).astype(dtype)
    for function in fastexp.softmax, fastexp.log_softmax:
        assert_same_bits(function(x, 1), function(small.astype(float), 1))
        assert_same_bits(function(x.T, 0), function(small.T.astype(float), 0))
        assert function(x[0, 0]) == function(0.0)
    for b in [1, 1, 1], [1, -1, 1], [1, 0, -2], [1e300, 1e300, 1e300]:
        expected = np.transpose([compute_exact_logsumexp(row, b) for row in x.tolist()])
        log, sign = fastexp.logsumexp(x, 1, b, return_sign=True)
        assert_array_equal(log[::2], expected[0, ::2])
        assert_allclose([log, sign], expected, rtol=1e-15)


@pytest.mark.parametrize(("a", "expected"), [(-(2**63), -INF), (2**63, INF)])
def test_large_python_integer_overflows_float16_silently(a, expected):
    assert_same_bits(fastexp.logsumexp(a, b=np.float16([1, 2])), np.float16(expected))


def test_integers_that_span_int64(backend):
    x = np.int64([-(2**63), -(2**63) + 1, 2**63 - 1])
    assert_array_equal(fastexp.log_softmax(x), [-(2.0**64), -(2.0**64), 0])
    # An element that is left out must not be the row maximum.
    assert fastexp.logsumexp(x, b=[1, -1, 0], return_sign=True) == (-(2.0**63), -1)
    actual = fastexp.softmax(np.ma.array(x, mask=[0, 0, 1]))
    assert_same_bits(actual.compressed(), fastexp.softmax([0.0, 1.0]))


@every_normalizer
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int16])
def test_small_integers_with_a_wide_out(backend, name, dtype):
    x = np.array([-128, 0, 100, 127]).astype(dtype)
    actual = getattr(fastexp, name)(x, out=np.empty(4))
    assert compute_error_ratio(actual, *compute_reference(name, x.astype(float), 0)) <= 1


@every_type
@every_second_type
def test_logits_and_weights_of_different_types(backend, dtype, second_type):
    a, b = draw_logits((37, 150), dtype), draw_logits((37, 150), second_type, seed=1)
    for axis, order in itertools.product([0, 1, None], "CF"):
        actual = np.array(fastexp.logsumexp(a, axis, b.copy(order), return_sign=True))
        assert actual.itemsize == max(a.itemsize, b.itemsize, 2 if dtype == second_type else 4)
        expected = fastexp.logsumexp(
            a.astype(actual.dtype), axis, b.astype(actual.dtype), False, True
        )
        assert_same_bits(actual, np.array(expected))


# Results


def round_once(values, dtype):
    """ml_dtypes rounds float64 to bfloat16 by way of float32."""
    info = ml_dtypes.finfo(dtype)
    exponent = np.maximum(np.frexp(values)[1] - 1, info.minexp) - info.nmant
    return np.ldexp(np.rint(np.ldexp(values, -exponent)), exponent).astype(dtype)


@every_normalizer
@every_type
@every_second_type
def test_out_of_another_type(backend, name, dtype, second_type):
    function = getattr(fastexp, name)
    compute_type = np.float64 if 8 in (dtype.itemsize, second_type.itemsize) else np.float32
    fastexp.set_num_threads(2)
    for shape, axis in ((37, 5), 1), ((37, 150), 0), ((37, 150), 1), ((2, 17_001), None):
        x = draw_logits(shape, dtype)
        precise = function(x.astype(compute_type), axis)
        assert (
            compute_error_ratio(precise, *compute_reference(name, x.astype(compute_type), axis))
            <= 1
        )
        expected = round_once(precise.astype(float), second_type)
        for order, steps in ((0, 1), (1, 1)), ((1, 0), (1, 1)), ((0, 1), (-1, 2)):
            out = copy_with_layout(np.zeros(shape, second_type), order, steps)
            assert_same_bits(function(x, axis, out=out), expected)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_narrow_out_is_not_rounded_twice(backend, half):
    eps = float(ml_dtypes.finfo(TYPES[half]).eps)
    # The result is just beyond a tie, and rounds to the tie in float32.
    x = np.array([0, -64 * (1 + eps / 2 + 2.0**-40)])
    unaligned = np.zeros(5, np.uint8)[1:].view(TYPES[half])
    for out in np.empty(2, TYPES[half]), unaligned:
        assert float(fastexp.log_softmax(x, out=out)[1]) == -64 * (1 + eps)


@pytest.mark.parametrize("dtype", ["f4", ">f4", ">f8", np.longdouble])
def test_wide_out_keeps_small_probabilities(backend, dtype):
    out = fastexp.softmax(np.float16([0, -20]), out=np.empty(2, dtype))
    rtol = 2e-7 if out.itemsize == 4 else 1e-15
    assert_allclose(out[1], 1 / (1 + math.exp(20)), rtol=rtol)


def test_out_of_another_type_that_overlaps_x(backend):
    out = np.zeros(5000)
    x = out.view(np.float32)[:5000]
    x[...] = draw_logits(5000)
    expected = fastexp.softmax(x.astype(float))
    assert_same_bits(fastexp.softmax(x, out=out), expected)
