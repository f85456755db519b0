"""The fuzzer's cases for the ufuncs."""

import math

import ml_dtypes
import numpy as np

import fastexp
from harness.references.elementwise import FUNCTIONS, LONG_DOUBLE_IS_WIDER, assert_within_bounds
from support.arrays import BFLOAT16, assert_same_bits
from support.layouts import to_native_byte_order


def draw_inputs(generator, shape, dtype):
    if generator.draw_bool(0.25):
        return (
            np.frombuffer(generator.rng.bytes(math.prod(shape) * dtype.itemsize), dtype)
            .reshape(shape)
            .copy()
        )
    x = generator.draw_values(shape, dtype, generator.choice([1e-4, 1, 4, 15, 60, 500]))
    if generator.draw_bool(0.3):
        info = ml_dtypes.finfo(dtype)
        edges = info.max, info.min, info.smallest_subnormal, math.log(info.max), math.log(info.tiny)
        generator.insert_special_values(x, [0, -0.0, np.inf, -np.inf, np.nan, *edges])
    return x


@np.errstate(over="ignore")
def fuzz_ufunc(generator):
    name, dtype = generator.choice(sorted(FUNCTIONS)), generator.draw_dtype()
    function = getattr(fastexp, name)
    x = generator.broadcast_randomly(
        draw_inputs(
            generator, generator.draw_shape(200_000 if generator.draw_bool(0.005) else 600), dtype
        )
    )
    is_narrowed = dtype == np.float32 and FUNCTIONS[name].fused and generator.draw_bool(0.4)
    result_type = np.dtype(generator.choice([np.float16, BFLOAT16])) if is_narrowed else dtype
    expected = np.asarray(function(x.copy(), dtype=result_type))
    assert (expected.shape, expected.dtype) == (x.shape, result_type)

    # float64's gelu has mpmath for a reference, which is slow.
    step = 1 + x.size // (2 if (name, dtype) == ("gelu", np.float64) else 600)
    if x.size and (dtype != np.float64 or LONG_DOUBLE_IS_WIDER):
        assert_within_bounds(name, x.ravel()[::step], expected.ravel()[::step])

    form = generator.choice(["plain", "plain", "out", "out", "where", "overlap"])
    if form == "plain":
        actual = function(
            generator.draw_layout(x), **({"dtype": result_type} if is_narrowed else {})
        )
    elif form == "overlap":
        storage = np.zeros(2 * x.size + 40, dtype)
        views = storage[20:][: x.size], storage.view(result_type)[generator.randint(0, 40) :]
        views[0][...] = x.ravel()
        out = views[1][:: generator.choice([1, 1, 2])][: x.size][:: generator.choice([1, 1, -1])]
        actual = function(views[0], out=out).reshape(x.shape)
    else:
        out, is_intact = generator.draw_out(x.shape, result_type)
        options = {}
        if form == "where":
            options = {"where": generator.rng.random(x.shape) < 0.8, "dtype": result_type}
            expected = np.where(options["where"], expected, to_native_byte_order(out))
        actual = function(generator.draw_layout(x), out=out, **options)
        assert actual is out and is_intact()
    assert_same_bits(to_native_byte_order(np.asarray(actual)), expected)
