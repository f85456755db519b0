"""The ufuncs' accuracy, special values, layouts and types."""

import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal

import fastexp
from elementwise.cases import every_function
from harness.arrays import TYPES
from harness.references.elementwise import FUNCTIONS, assert_within_bounds
from support.arrays import assert_same_bits, draw_logits

# test_errstate.py checks when exp reports an overflow.
pytestmark = pytest.mark.filterwarnings("error", "ignore:overflow encountered in exp")

INF = np.inf
HALF_TYPES = TYPES["float16"], TYPES["bfloat16"]
TYPE_PAIRS = [(t, t) for t in TYPES.values()] + [(TYPES["float32"], half) for half in HALF_TYPES]


# Accuracy


@every_function
def test_every_16_bit_input(backend, name):
    for half in HALF_TYPES:
        x = np.arange(2**16, dtype=np.uint16).view(half)
        assert_within_bounds(name, x, getattr(fastexp, name)(x))


@every_function
def test_float32_bounds(backend, name):
    patterns = np.arange(0, 2**32, 400_009, dtype=np.uint32).view(np.float32)
    x = np.concatenate(
        [patterns, draw_logits(10_000, scale=1), np.linspace(-110, 90, 20_000, dtype="f")]
    )
    assert_within_bounds(name, x, getattr(fastexp, name)(x))


@every_function
def test_float64_bounds(backend, name):
    count = 100 if name == "gelu" else 3000  # gelu's reference is slow
    ranges = [(-760, 712), (-750, -700), (-40, 10), (-1.5, 1.5)]
    tiny = np.geomspace(1e-320, 1, count) * np.resize([1, -1], count)
    x = np.concatenate([tiny, *(np.linspace(low, high, count) for low, high in ranges)])
    assert_within_bounds(name, x, getattr(fastexp, name)(x))


@given(x=arrays(np.float32, st.integers(1, 70)))
def test_any_float32_values(backend, x):
    for name in FUNCTIONS:
        assert_within_bounds(name, x, getattr(fastexp, name)(x))


def test_fexp_u20_is_exp_in_float64(backend):
    x = draw_logits(1000, np.float64, 200)
    assert_same_bits(fastexp.fexp_u20(x), fastexp.exp(x))


def test_tanh_is_odd_and_at_most_1(backend):
    for dtype in np.float32, np.float64:
        x = np.linspace(0, 25, 20_000, dtype=dtype)
        assert_same_bits(fastexp.tanh(-x), -fastexp.tanh(x))
        assert fastexp.tanh(x).max() == 1


# Special values


@every_function
def test_limits(backend, name):
    for source, target in TYPE_PAIRS:
        huge = float(ml_dtypes.finfo(target).max)
        x = np.array([-INF, -huge, -1000, -0.0, 0, 1024, huge, INF], source)
        expected = {
            "exp": [0, 0, 0, 1, 1, INF, INF, INF],
            "fexp_u20": [0, 0, 0, 1, 1, INF, INF, INF],
            "sigmoid": [0, 0, 0, 0.5, 0.5, 1, 1, 1],
            "tanh": [-1, -1, -1, 0, 0, 1, 1, 1],
        }.get(name, [0, 0, 0, 0, 0, 1024, huge, INF])
        assert getattr(fastexp, name)(x, dtype=target).astype(np.float64).tolist() == expected


@every_function
def test_nan_of_any_payload(backend, name):
    for (source, target), count in itertools.product(TYPE_PAIRS, [1, 2, 7, 17, 33, 1000]):
        unsigned = np.dtype(f"u{source.itemsize}")
        lowest_nan = int(np.array(INF, source).view(unsigned)) + 1
        sign = 1 << 8 * source.itemsize - 1
        payloads = [lowest_nan, sign - 1, sign + lowest_nan, 2 * sign - 1, lowest_nan + 0x3F]
        x = np.resize(np.array(payloads, unsigned), count).view(source)
        assert np.isnan(getattr(fastexp, name)(x, dtype=target).astype(np.float64)).all()


@every_function
def test_one_nan_in_a_block_of_small_values(backend, name):
    # The fast path adds integers to the result's bits, which would not propagate a NaN.
    for (source, target), index in itertools.product(TYPE_PAIRS, range(64, 96)):
        unsigned = np.dtype(f"u{source.itemsize}")
        x = np.ones(256, source)
        x.view(unsigned)[index] = np.array([INF, -INF], source).view(unsigned)[index % 3 % 2] + 5
        result = getattr(fastexp, name)(x, dtype=target).astype(np.float64)
        assert np.flatnonzero(np.isnan(result)).tolist() == [index]


# Layouts


@every_function
def test_position_and_length_change_no_bit(backend, name):
    function = getattr(fastexp, name)
    for source, target in TYPE_PAIRS:
        # One lane outside the fast range sends its whole vector to the slow path.
        x = draw_logits(300, source)
        x[::37], x[5::41] = -90, -720
        expected, out = function(x, dtype=target), np.empty(302, target)
        assert_same_bits(np.array([function(v, dtype=target) for v in x[:40]]), expected[:40])
        for count in [*range(1, 36), 63, 64, 65, 129, 200, 283]:
            start = count % 17
            out[:] = 7
            function(x[start : start + count], out[start + 1 :][:count], dtype=target)
            assert_same_bits(out[start + 1 :][:count], expected[start : start + count])
            assert out[start] == out[start + 1 + count] == 7


@every_function
@pytest.mark.parametrize("dtype", TYPES.values(), ids=TYPES)
def test_any_layout_matches_contiguous(name, dtype):
    function, x = getattr(fastexp, name), draw_logits((30, 50), dtype)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), dtype, offset=1)
    swapped = [x.astype(dtype.newbyteorder())] if dtype.kind == "f" else []
    views = x.T, x[::-1, ::3], x.ravel()[::-2], np.broadcast_to(x[0, 0], 700), x[:0]
    for operand in *views, unaligned, *swapped:
        expected = function(operand.astype(dtype, "C"))
        assert_same_bits(function(operand), expected)
        strided_out = np.zeros((*operand.shape, 2), dtype)
        function(operand, out=strided_out[..., 0])
        assert_same_bits(strided_out, np.stack([expected, np.zeros_like(expected)], -1))


@pytest.mark.parametrize("count", [100, 100_000])
def test_overlapping_output(backend, count):
    fastexp.set_num_threads(3)
    original = draw_logits(count)
    for source, target in [
        (np.s_[:], np.s_[:]),
        (np.s_[1:], np.s_[:-1]),
        (np.s_[:-1], np.s_[1:]),
        (np.s_[: 3 * count // 5], np.s_[2 * count // 5 :]),
        (np.s_[::-1], np.s_[:]),
        (np.s_[::2], np.s_[: count // 2]),
    ]:
        x = original.copy()
        fastexp.exp(x[source], out=x[target])
        assert_same_bits(x[target], fastexp.exp(original[source]))


@every_function
def test_threads_change_no_bit(name):
    function, x = getattr(fastexp, name), draw_logits(140_001)
    results = []
    for thread_count in 1, 2, 5:
        fastexp.set_num_threads(thread_count)
        results.append(function(x).tobytes() + function(x[::-2], dtype=np.float16).tobytes())
    assert results[0] == results[1] == results[2]


def test_non_temporal_stores():
    period = draw_logits(1001, np.float64)
    x = np.tile(period, 3200)
    result = fastexp.exp(x, out=np.empty(x.size + 1)[1:])
    assert (result.reshape(-1, period.size) == fastexp.exp(period)).all()


# Types


@every_function
@pytest.mark.parametrize("half", HALF_TYPES, ids=str)
def test_fused_pass_reads_float32_unrounded(backend, name, half):
    function, x = getattr(fastexp, name), draw_logits(3001)
    with np.errstate(over="ignore"):
        expected = function(x).astype(half)
    assert_same_bits(function(x, dtype=half), expected)
    assert_same_bits(function(x, out=np.empty(x.shape, half)), expected)
    assert_same_bits(function(x, np.empty(x.shape, half)), expected)
    assert_within_bounds(name, x, expected)


@every_function
@pytest.mark.parametrize(
    "x",
    [True, 2, 2.5, [1, 2], [0.5], np.float16(1), *(np.ones(2, t) for t in "?bBhHiIqQ")],
    ids=repr,
)
def test_promotion_is_numpys(name, x):
    function, numpy_result = getattr(fastexp, name), np.exp(x)
    assert type(function(x)) is type(numpy_result)
    assert_same_bits(function(x), function(np.asarray(x, numpy_result.dtype)))


def test_wider_dtype_is_computed_in_it():
    x = draw_logits(50)
    assert_same_bits(fastexp.exp(x, dtype=np.float64), fastexp.exp(x.astype(np.float64)))


@every_function
def test_invalid_arguments(name):
    function, read_only = getattr(fastexp, name), np.zeros(3)
    read_only.flags.writeable = False
    for x in 1j, np.ones(2, np.complex64), "a", [None]:
        with pytest.raises(TypeError, match="must be real"):
            function(x)
    for out, cause in (np.zeros(2), "broadcast"), (read_only, "read-only"):
        with pytest.raises(ValueError, match=cause):
            function(np.ones(3), out=out)
        assert not out.any()


@every_function
def test_is_a_ufunc(name):
    function, x = getattr(fastexp, name), draw_logits(9)
    assert isinstance(function, np.ufunc)
    assert pickle.loads(pickle.dumps(function)) is function
    assert_array_equal(function(x, out=x.copy(), where=x > 0), np.where(x > 0, function(x), x))
    assert_array_equal(function(np.ma.masked_less(x, 0)).mask, x < 0)
