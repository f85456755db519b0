"""Neither the memory layout nor the thread count changes a bit of a reduction."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import fastexp
from harness.references.reductions import REDUCTIONS, compute_error_ratio, compute_reference
from reductions.cases import (
    NORMALIZERS,
    copy_with_layout,
    every_normalizer,
    every_reduction,
    every_type,
)
from support.arrays import assert_same_bits, draw_logits


@st.composite
def draw_layouts(draw):
    sizes = st.sampled_from([1, 2, 3, 7, 16, 17, 33, 70, 130, 600, 2100])
    shape = draw(st.lists(sizes, min_size=1, max_size=4))
    while math.prod(shape) > 40_000:
        shape.pop()
    axes = list(range(len(shape)))
    axis = draw(st.none() | st.sets(st.sampled_from(axes), min_size=1).map(tuple))
    steps = st.lists(st.sampled_from([1, 1, 1, -1, 2]), min_size=len(axes), max_size=len(axes))
    return shape, axis, *((draw(st.permutations(axes)), draw(steps)) for _ in range(2))


@every_type
@given(layout=draw_layouts(), thread_count=st.integers(1, 3))
def test_layout_and_threads_change_no_bit(backend, dtype, layout, thread_count):
    shape, axis, first, second = layout
    x, b = draw_logits(shape, dtype), draw_logits(shape, dtype, seed=1)
    fastexp.set_num_threads(1)
    expected = {name: getattr(fastexp, name)(x, axis) for name in REDUCTIONS}
    weighted = np.array(fastexp.logsumexp(x, axis, b, return_sign=True))

    fastexp.set_num_threads(thread_count)
    view, out = copy_with_layout(x, *first), copy_with_layout(b, *second)
    assert_same_bits(np.array(fastexp.logsumexp(view, axis, out, return_sign=True)), weighted)
    for name in REDUCTIONS:
        assert_same_bits(getattr(fastexp, name)(view, axis), expected[name])
    for name in NORMALIZERS:
        assert_same_bits(getattr(fastexp, name)(view, axis, out=out), expected[name])
    assert np.isnan(out.base.astype(np.float32)).sum() == out.base.size - out.size


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((300_001,), 0), ((3, 40_000), 1), ((9001, 37), 0), ((30_001, 5), 1), ((530, 511), None)],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_split_jobs_change_no_bit(backend, dtype, shape, axis):
    x = draw_logits(shape, dtype)
    for name in REDUCTIONS:
        function = getattr(fastexp, name)
        fastexp.set_num_threads(1)
        expected = function(x, axis)
        for thread_count, order in (2, "F"), (5, "C"):
            fastexp.set_num_threads(thread_count)
            copy = x.copy(order)
            in_place = {"out": copy} if name in NORMALIZERS else {}
            assert_same_bits(function(copy, axis, **in_place), expected)
        if dtype == np.float32:
            assert compute_error_ratio(expected, *compute_reference(name, x, axis)) <= 1


@every_type
@pytest.mark.parametrize(
    ("shape", "order", "axis"),
    [
        ((1031, 67), (1, 0), None),  # several blocks along the contiguous axis
        ((19, 4099), (1, 0), None),  # several chunks between neighbors in memory
        ((45, 37, 41), (2, 1, 0), None),
        ((45, 37, 41), (0, 2, 1), None),
        ((3, 150, 161), (0, 2, 1), (1, 2)),
    ],
)
def test_write_in_memory_order_changes_no_bit(backend, dtype, shape, order, axis):
    x = draw_logits(shape, dtype)
    # The range gives some chunks subnormal results, and so a second factor.
    x -= np.linspace(0, 800 if dtype == np.float64 else 120, x.size).reshape(shape).astype(dtype)
    x.flat[::7] = -np.inf
    fastexp.set_num_threads(1)
    expected = fastexp.softmax(x, axis)
    for thread_count in 2, 4:
        fastexp.set_num_threads(thread_count)
        view = copy_with_layout(x, order, [1] * x.ndim)
        assert_same_bits(fastexp.softmax(view, axis), expected)
        assert_same_bits(fastexp.softmax(view, axis, out=view), expected)


@every_normalizer
@every_type
@pytest.mark.parametrize("shape", [(301, 100), (23, 1027), (7, 4099), (5, 2061)])
def test_row_does_not_depend_on_adjacent_groups(backend, name, dtype, shape):
    function, x = getattr(fastexp, name), draw_logits(shape, dtype)
    x[1, 5], x[2, -1], x[3, :70] = np.inf, np.nan, -np.inf
    expected = np.stack([function(row) for row in x]).astype(float)
    fastexp.set_num_threads(1)
    padded = np.zeros((shape[0], shape[1] + 3), dtype)
    assert_array_equal(function(x, 1, out=padded[:, :-3]).astype(float), expected)
    assert not padded[:, -3:].any()
    assert_array_equal(function(x, 1, out=x).astype(float), expected)


@every_normalizer
@pytest.mark.parametrize("class_count", [2, 3, 5, 10, 24, 70])
def test_transposed_blocks_write_only_their_elements(backend, name, class_count):
    function, x = getattr(fastexp, name), draw_logits((5003, class_count))
    for axis, order in itertools.product([0, 1, None], "CF"):
        expected = function(x.copy("F" if order == "C" else "C"), axis)
        storage = np.zeros(x.size + 32, x.dtype)
        view = storage[16:-16].reshape(x.shape, order=order)
        view[...] = x
        assert_same_bits(function(view, axis, out=view), expected)
        assert not storage[:16].any()
        assert not storage[-16:].any()


@every_normalizer
@pytest.mark.parametrize("shape", [(1, 2_200_003), (2, 1_100_001)])
def test_non_temporal_stores(name, shape):
    x, function = np.resize(draw_logits(10_007), shape), getattr(fastexp, name)
    streamed = function(x, 1, out=np.empty(x.size + 1, x.dtype)[1:].reshape(shape))
    assert_same_bits(streamed, function(x, 1, out=x))


@every_reduction
@every_type
def test_any_layout_matches_contiguous(name, dtype):
    function, x = getattr(fastexp, name), draw_logits((6, 90), dtype)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), dtype, offset=1).reshape(x.shape)
    broadcast = np.broadcast_to(x[:1], x.shape), np.broadcast_to(x[:, :1], x.shape)
    swapped = [x.astype(dtype.newbyteorder())] if dtype.kind == "f" else []
    for operand, axis in itertools.product([unaligned, *broadcast, *swapped], [0, 1, None]):
        assert_same_bits(function(operand, axis), function(operand.astype(dtype, "C"), axis))


@every_reduction
def test_64_axes(name):
    x = draw_logits((2,) + (1,) * 62 + (3,))
    assert_same_bits(
        getattr(fastexp, name)(x, -1).ravel(), getattr(fastexp, name)(x.reshape(2, 3), 1).ravel()
    )


def test_result_keeps_the_memory_order():
    assert fastexp.softmax(np.asfortranarray(draw_logits((4, 5))), 1).flags.f_contiguous


@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    x = np.zeros((2**21 + 1, 1024), np.float16)
    assert_array_equal(fastexp.softmax(x, -1, out=x)[[0, -1]], 1 / 1024)
    x[-1, -1] = 30
    assert fastexp.logsumexp(x) == np.float16(np.logaddexp(30, math.log(x.size) + 1 / 1024))
