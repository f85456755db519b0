"""The fuzzer's cases for softmax, log_softmax and logsumexp."""

import ml_dtypes
import numpy as np
import scipy.special

import fastexp
from harness.references.reductions import REDUCTIONS, compute_error_ratio, compute_reference
from support.arrays import assert_same_bits
from support.layouts import to_native_byte_order


def draw_problem(generator):
    shape = generator.draw_shape(150_000 if generator.draw_bool(0.01) else 2500) or (1,)
    x = generator.draw_values(
        shape, generator.draw_dtype(), generator.choice([0, 1e-3, 1, 5, 40, 3000])
    )
    if generator.draw_bool(0.2):
        x += x.dtype.type(generator.choice([-1000, 100]))
    if generator.draw_bool(0.15):
        x[generator.rng.random(shape) < generator.choice([0.1, 0.9])] = -np.inf
    axes = range(-x.ndim, 0)
    axis_subset = tuple(generator.sample(axes, generator.randint(0, x.ndim)))
    return x, generator.choice([None, -1, generator.randrange(x.ndim), axis_subset])


def check_values(name, x, axis, result):
    assert result.dtype == x.dtype
    with np.errstate(all="ignore"):
        x_float64 = x.astype(np.float64)
        row_max = x_float64.max(axis, keepdims=True)
        exact, error_bound = compute_reference(name, x, axis)
        result, is_finite_row = (
            result.reshape(exact.shape),
            np.broadcast_to(np.isfinite(row_max), exact.shape),
        )
        if is_finite_row.any():
            assert (
                compute_error_ratio(
                    result[is_finite_row], exact[is_finite_row], error_bound[is_finite_row]
                )
                <= 1
            )
        if not is_finite_row.all():
            special = (
                row_max if name == "logsumexp" else getattr(scipy.special, name)(x_float64, axis)
            )
            special = np.where(np.isnan(row_max), np.nan, special)
            assert np.array_equal(
                result.astype(float)[~is_finite_row], special[~is_finite_row], True
            )


def fuzz_unweighted(generator):
    name, (x, axis) = generator.choice(REDUCTIONS), draw_problem(generator)
    function = getattr(fastexp, name)
    if generator.draw_bool(0.1):
        generator.insert_special_values(x, [np.nan, np.inf, -np.inf])
    x = generator.broadcast_randomly(x)
    expected = np.asarray(function(x.copy(), axis))
    assert expected.shape == (np.zeros(x.shape, bool).any(axis) if name == "logsumexp" else x).shape
    if x.size:
        check_values(name, x, axis, expected)

    fastexp.set_num_threads(generator.choice([1, 2, 5]))
    operand = generator.draw_layout(x)
    if name == "logsumexp" or generator.draw_bool(0.5):
        actual = function(operand, axis)
    elif operand.flags.writeable and generator.draw_bool(0.3):
        actual = function(operand, axis, out=generator.choice([operand, operand[::-1]]))
    else:
        out, is_intact = generator.draw_out(x.shape, x.dtype)
        actual = function(operand, axis, out=out)
        assert actual is out and is_intact()
    actual = to_native_byte_order(np.asarray(actual))
    # A NaN's sign and payload may depend on the layout.
    assert_same_bits(*(np.where(y == y, y, y.dtype.type(np.nan)) for y in (actual, expected)))


def fuzz_weighted(generator):
    """Compares the sums, since cancellation makes the error of their logs unbounded."""
    a, axis = draw_problem(generator)
    b = generator.draw_values(
        [size if generator.draw_bool(0.8) else 1 for size in a.shape], a.dtype, 2
    )
    if generator.draw_bool(0.3):  # weights over the type's whole range
        info = ml_dtypes.finfo(a.dtype)
        exponents = generator.rng.uniform(info.minexp - info.nmant, info.maxexp - 0.01, b.shape)
        b = np.copysign(np.exp2(exponents), b.astype(float)).astype(a.dtype)
    generator.insert_special_values(b, [0])
    results = fastexp.logsumexp(
        generator.draw_layout(a), axis, generator.draw_layout(b), True, return_sign=True
    )
    assert results[0].dtype == results[1].dtype == a.dtype
    reference_type = np.longdouble if a.itemsize == 8 else np.float64
    log, sign, logits, b = (y.astype(reference_type) for y in (*results, a, b))
    with np.errstate(all="ignore"):
        logits = np.where(b == 0, -np.inf, logits)
        row_max = logits.max(axis, keepdims=True, initial=-1e30)
        terms = b * np.exp(logits - row_max)
        exact = terms.sum(axis, keepdims=True)
        compute_eps = 2.0 ** (-52 if a.itemsize == 8 else -23)
        tolerance = compute_eps * (abs(terms) * (8 + np.minimum(row_max - logits, 1000))).sum(
            axis, keepdims=True
        )
        # The log's own rounding moves the sum by a factor.
        finite = np.where(np.isfinite(log), log, 0)
        rounding = 2 * compute_eps * (abs(finite - row_max) + 1) + float(
            ml_dtypes.finfo(a.dtype).eps
        ) * abs(finite)
        low, high = (np.exp(log - row_max + side * np.minimum(rounding, 500)) for side in (-1, 1))
    assert log.shape == exact.shape
    assert ((low <= abs(exact) + tolerance) & (high >= abs(exact) - tolerance)).all()
    assert (sign == np.sign(exact))[abs(exact) > tolerance].all()


def fuzz_invalid_reduction(generator):
    name, x = generator.choice(REDUCTIONS), generator.draw_values((2, 3), generator.draw_dtype(), 1)
    arguments = {"a": x, "b": abs(x)} if name == "logsumexp" else {"x": x, "out": np.zeros_like(x)}
    arguments["axis"] = generator.choice([None, 0, -1])
    result = generator.corrupt_argument(getattr(fastexp, name), arguments)
    if result is not None and np.size(result):
        axis = arguments.pop("axis")
        arguments.pop("out", None)
        float_arguments = {
            n: y if y is None else np.asarray(y, float) for n, y in arguments.items()
        }
        if all(y is None or y.size for y in float_arguments.values()):
            with np.errstate(all="ignore"):
                axis = tuple(axis) if isinstance(axis, list) else axis
                expected = getattr(scipy.special, name)(**float_arguments, axis=axis)
                # Rounding to the result's type gives the only infinities that are correct.
                expected = np.asarray(expected).astype(result.dtype).astype(float)
            np.testing.assert_allclose(np.asarray(result, float), expected, 0.02, 0.02)
