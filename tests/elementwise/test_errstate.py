"""exp reports overflow and underflow through np.errstate. The other ufuncs report nothing."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

import fastexp
from elementwise.cases import (
    TYPE_PAIRS,
    collect_errors,
    every_type_pair,
    get_exp_range,
)
from harness.arrays import TYPES
from harness.references.elementwise import FUNCTIONS

pytestmark = pytest.mark.filterwarnings("error")


@every_type_pair
def test_one_element_at_any_index_is_reported(backend, source, target):
    low, high = get_exp_range(target)
    cases = [(high + 4, "overflow"), (low - 4, "underflow"), (6e4, "overflow"), (-6e4, "underflow")]
    for (value, error), neighbor in itertools.product(cases, [1, np.nan, np.inf, -np.inf]):
        for count, index in (1, 0), (7, 6), (16, 3), (301, 0), (301, 150), (301, 171), (301, 300):
            x = np.full(count, neighbor, source)
            x[index] = value
            assert collect_errors(fastexp.exp, x, dtype=target) == [error]


@every_type_pair
def test_exact_and_in_range_results_are_silent(backend, source, target):
    low, high = get_exp_range(target)
    info = ml_dtypes.finfo(source)
    in_range = [*np.linspace(0.99 * low, 0.99 * high, 23), info.smallest_subnormal, -info.tiny, 0]
    for values in in_range, [np.inf], [-np.inf], [np.nan], [*in_range, np.inf, -np.inf, np.nan]:
        for count in 1, 5, 16, 33, 301:
            x = np.full(count + 1, 6e4, source)  # the last element is outside the operand
            x[:count] = np.resize(np.array(values).astype(source), count)
            assert collect_errors(fastexp.exp, x[:count], dtype=target) == []


@every_type_pair
def test_errors_start_where_the_result_leaves_the_normal_range(backend, source, target):
    unsigned = np.dtype(f"u{source.itemsize}")
    for edge in get_exp_range(target):
        center = int(np.array(edge).astype(source).view(unsigned))
        for x in np.arange(center - 3, center + 4, dtype=unsigned).view(source):
            with np.errstate(all="ignore"):
                result = float(fastexp.exp(x, dtype=target))
            expected = ["overflow"] * math.isinf(result)
            smallest_normal = float(ml_dtypes.finfo(target).smallest_normal)
            expected += ["underflow"] * (result < smallest_normal)
            if result != smallest_normal:  # IEEE 754 lets tininess be detected before rounding
                assert collect_errors(fastexp.exp, np.full(99, x), dtype=target) == expected


@pytest.mark.parametrize("dtype", TYPES.values(), ids=TYPES)
def test_errors_on_any_thread_are_reported_once(dtype):
    fastexp.set_num_threads(4)
    for index in range(0, 400_000, 39_998):
        x = np.zeros(400_000, dtype)
        x[index], x[-2 - index] = 1000, -1000
        for operand in x, x[::2]:
            assert collect_errors(fastexp.exp, operand) == ["overflow", "underflow"]
        assert collect_errors(fastexp.exp, x, out=x) == ["overflow", "underflow"]
        assert collect_errors(fastexp.exp, np.zeros_like(x)) == []


def test_error_in_an_early_buffer_is_reported_once():
    x = np.zeros(50_000, np.int32)
    x[[0, 20_000]] = 1000
    assert collect_errors(fastexp.exp, x) == ["overflow"]
    assert collect_errors(fastexp.exp, x, where=x == 0, out=np.empty(x.shape)) == []
    strided = np.zeros(4000, np.float32)[::2]
    strided[0] = 100
    assert collect_errors(fastexp.exp, strided) == ["overflow"]
    assert collect_errors(fastexp.exp.at, strided, [0, 1]) == ["overflow"]


def test_error_modes():
    with np.errstate(over="raise"), pytest.raises(FloatingPointError, match=r"overflow .* in exp"):
        fastexp.exp(np.float32([100]))
    with pytest.warns(RuntimeWarning, match="overflow encountered in exp"):
        assert fastexp.exp(np.float32(100)) == np.inf
    assert fastexp.exp(np.float32(-200)) == 0


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "exp"])
def test_other_functions_are_silent(backend, name):
    function = getattr(fastexp, name)
    for source, target in TYPE_PAIRS:
        x = np.array([-np.inf, -6e4, -100, 1e-7, 100, 6e4, np.inf, np.nan] * 9).astype(source)
        assert collect_errors(function, x, out=np.empty(x.shape, target)) == []
