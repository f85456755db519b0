"""The ufuncs follow numpy's protocol: type resolution, keywords and subclasses."""

import itertools
import math
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import fastexp
from elementwise.cases import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    collect_errors,
    every_function,
    every_type_pair,
    get_exp_range,
)
from harness.references.elementwise import assert_within_bounds
from support.arrays import assert_same_bits

pytestmark = pytest.mark.filterwarnings("error")


# Types


@every_function
def test_types(name):
    function = getattr(fastexp, name)
    assert function.types == ["e->e", "f->f", "d->d"] and function.ntypes == 3


@every_function
def test_resolve_dtypes(name):
    function = getattr(fastexp, name)
    for dtype in float, int, *map(np.dtype, "?bBhHiIqQefd"), BFLOAT16:
        assert function.resolve_dtypes((dtype, None)) == np.exp.resolve_dtypes((dtype, None))
    for dtype in complex, np.dtype(np.complex64):
        with pytest.raises(TypeError, match="must be real"):
            function.resolve_dtypes((dtype, None))


@every_function
@every_type_pair
def test_out_sets_the_precision_and_the_input_is_not_rounded(name, source, target):
    function = getattr(fastexp, name)
    x = np.linspace(-0.95, 0.99, 41) * min(get_exp_range(target)[1], 80)
    x = x.astype(source)
    expected = function(x, dtype=target)
    assert_within_bounds(name, x.astype(FLOAT64) if target == FLOAT64 else x, expected)
    assert_same_bits(function(x, out=np.empty(x.shape, target)), expected)
    assert_same_bits(function(x[::-2], out=np.empty(x.shape, target)[::2]), expected[::-2])


@pytest.mark.parametrize("half", [FLOAT16, BFLOAT16], ids=str)
def test_float64_result_is_rounded_once(half):
    ulp = float(ml_dtypes.finfo(half).eps)
    above_tie = 64 * (1 + ulp / 2 + 2**-40)  # float32 would round it to the tie
    assert fastexp.silu(above_tie, dtype=half) == 64 * (1 + ulp)


@pytest.mark.parametrize("x", [np.int8([3]), np.int16([3]), np.float16(3), [np.float32(3)]])
@pytest.mark.parametrize("dtype", [np.float64, ">f8", np.longdouble, np.complex128])
def test_wider_out_for_any_input(x, dtype):
    assert fastexp.exp(x, out=np.empty(1, dtype)) == fastexp.exp(3.0)


# Keywords and subclasses


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"where": np.ones(2, bool)},
        {"dtype": None},
        {"casting": "same_kind"},
        {"where": True, "casting": "unsafe", "order": "C", "dtype": None, "subok": False},
    ],
    ids=str,
)
def test_every_form_of_out_is_fused(options):
    """An unfused call would report an overflow in numpy's cast."""
    for x in np.float32([1, 20]), np.ma.array([1, 20], dtype=np.float32):
        for out in np.zeros(2, FLOAT16), np.ma.zeros(2, FLOAT16):
            call = partial(collect_errors, fastexp.fexp_u20, x, **options)
            assert call(out) == call(out=out) == call(out=(out,)) == []
            assert out.tolist() == [2.71875, np.inf]


@pytest.mark.parametrize("casting", ["no", "equiv", "safe", "same_kind", "unsafe", "invalid"])
def test_casting_rule_for_out_is_numpys(casting):
    def get_exception_type(function, source, target):
        try:
            function(np.ones(2, source), out=np.empty(2, target), casting=casting)
        except (TypeError, ValueError) as error:
            return type(error)

    for types in itertools.product("hqefd", "qefdD"):
        assert get_exception_type(fastexp.exp, *types) is get_exception_type(np.exp, *types), types


@pytest.mark.parametrize("shape", [(1,), (16,), (3, 5), (500,), (501,), (0,), ()])
def test_direct_call_equals_numpys_dispatch(shape):
    """Small contiguous operands bypass numpy's dispatch, unless there is another keyword."""
    x = np.linspace(-3, 3, math.prod(shape), dtype=FLOAT32).reshape(shape)
    for operand in x, x.T, x.astype(">f4"), x.view(np.recarray):
        result, expected = fastexp.exp(operand), fastexp.exp(operand, order="K")
        assert (type(result), result.strides) == (type(expected), expected.strides)
        assert_same_bits(result, expected)
        for out_shape, dtype in itertools.product(
            [operand.shape, (2, *operand.shape)], ["f4", ">f4"]
        ):
            out = np.zeros(out_shape, dtype)
            assert fastexp.exp(operand, out=out) is out and (out == expected).all()


def test_out_with_the_same_size_and_another_shape():
    with pytest.raises(ValueError, match="broadcast"):
        fastexp.exp(np.ones((2, 3)), out=np.empty((3, 2)))


def test_explicit_dtype_and_signature_take_precedence_over_out():
    x = np.float16([1])
    for options in {"dtype": FLOAT16}, {"signature": "e->e"}:
        assert fastexp.exp(x, out=np.empty(1), **options) == fastexp.exp(x)


def test_override_receives_the_callers_keywords():
    class Override(np.ndarray):
        def __array_ufunc__(self, ufunc, method, *inputs, **options):
            return set(options)

    x, out, where = np.ones(2, FLOAT32), np.empty(2, FLOAT16), np.ones(2, bool)
    assert fastexp.exp(x.view(Override), out=out) == {"out"}
    assert fastexp.exp(x, out=out.view(Override)) == {"out"}
    assert fastexp.exp(x, out=out, where=where.view(Override)) == {"out", "where"}


@every_function
def test_masked_array_keeps_its_mask(name):
    function, x = getattr(fastexp, name), np.ma.array([1, 2, 3], FLOAT32, mask=[0, 1, 0])
    for dtype in FLOAT16, FLOAT32, FLOAT64:
        expected = function(x.compressed(), dtype=dtype)
        assert_same_bits(function(x, dtype=dtype).compressed(), expected)
        assert_same_bits(function(x, out=np.ma.zeros(3, dtype)).compressed(), expected)
