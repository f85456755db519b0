"""The C glue's table of arguments, temporary storage and reference counts."""

import contextlib
import inspect
import sys

import numpy as np
import pytest

import fastexp
from fastexp._attention.api import compute_partial_attention


def test_an_unknown_option_is_rejected():
    x = np.ones((2, 4))
    with pytest.raises(TypeError, match="unexpected keyword argument 'casual'"):
        compute_partial_attention(x, x, x, casual=True)


@pytest.mark.parametrize(
    "function",
    [
        fastexp.attention,
        fastexp.attention_varlen,
        fastexp.attention_paged,
        fastexp.attention_backward,
        fastexp.attention_varlen_backward,
    ],
)
def test_the_only_locals_are_the_parameters(function):
    assert function.__code__.co_varnames == tuple(inspect.signature(function).parameters)


def test_axes_and_per_head_options_larger_than_the_arena():
    q, k, v = np.random.default_rng(0).normal(size=(3, 200, 3, 4))
    sinks = np.linspace(-1, 1, 400, dtype=np.float16)[::-2]
    expected = fastexp.attention(q, k, v, sinks=sinks.astype(np.float64))
    result = fastexp.attention(*(x[(None,) * 61] for x in (q, k, v)), sinks=sinks)
    np.testing.assert_array_equal(result[(0,) * 61], expected)


@pytest.mark.parametrize("length", [2, 99])  # valid and invalid
def test_no_reference_leaks(length):
    q = np.ones((1, 3, 2, 4), np.float32).swapaxes(1, 2)
    options = {"out": np.empty_like(q), "kv_lengths": np.array([length]), "window": [1, 1]}
    objects = [q, q.dtype, np.dtype(np.int64), *options.values()]
    expected = list(map(sys.getrefcount, objects))
    for _ in range(10):
        with contextlib.suppress(ValueError):
            fastexp.attention(q, q, q, return_lse=True, **options)
    assert list(map(sys.getrefcount, objects)) == expected
