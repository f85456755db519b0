"""The elementwise functions' error bounds, and the references that they are measured against.

The tests use these too: `assert_within_bounds("exp", x, fastexp.exp(x))`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special

from ..arrays import Array, finfo

LONG_DOUBLE_IS_WIDER = np.finfo(np.longdouble).nmant > np.finfo(np.float64).nmant


@dataclass(frozen=True)
class Bound:
    """The largest error allowed for inputs in [low, high), in ULP of the true value or relative."""

    limit: float
    relative: bool = False
    low: float = -math.inf
    high: float = math.inf

    @property
    def unit(self) -> str:
        return "relative" if self.relative else "ULP"

    @property
    def region(self) -> str:
        if self.low > -math.inf:
            return f"x >= {self.low:g}"
        return f"x < {self.high:g}" if self.high < math.inf else ""


@dataclass(frozen=True)
class Function:
    reference: Callable[
        [Array], Array
    ]  # as compute_element as its argument: float64 or long double
    float32: tuple[Bound, ...]
    float64: tuple[Bound, ...]
    fused: bool = False  # rounds float32 input to a 16-bit result in one pass
    exact_at_zero: bool = False
    flushes_below_x: float | None = None  # the result may be 0 for smaller x
    flushes_subnormals: bool = False  # the result may be 0 where it would be subnormal


def _compute_erfc(x: Array) -> Array:
    if x.dtype == np.float64:
        return np.asarray(scipy.special.erfc(x))
    import mpmath

    def compute_element(value: Any) -> Any:
        if not abs(value) < 40:
            return scipy.special.erfc(float(value))
        numerator, denominator = value.as_integer_ratio()
        return np.longdouble(str(mpmath.erfc(mpmath.mpf(numerator) / denominator)))

    with mpmath.workdps(24):
        return np.array([compute_element(value) for value in x.flat], x.dtype).reshape(x.shape)


def _compute_sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _apply_gate(x: Array, gate: Array) -> Array:
    """x * gate, with the limit 0 at -inf."""
    return np.asarray(np.maximum(x, np.finfo(x.dtype).min) * gate)


def _compute_silu(x: Array) -> Array:
    return _apply_gate(x, _compute_sigmoid(x))


def _compute_gelu(x: Array) -> Array:
    return _apply_gate(x, 0.5 * _compute_erfc(x * -np.sqrt(x.dtype.type(0.5))))


def _compute_gelu_tanh(x: Array) -> Array:
    # (1 + tanh u) / 2 is sigmoid(2u), which does not cancel for negative u.
    real = x.dtype.type
    pi = np.arccos(real(-1))
    return _apply_gate(x, _compute_sigmoid(np.sqrt(8 / pi) * x * (1 + real("0.044715") * x * x)))


def _describe_activation(reference: Callable[[Array], Array]) -> Function:
    return Function(reference, (Bound(4),), (Bound(4),), flushes_subnormals=True)


def _describe_gelu(reference: Callable[[Array], Array]) -> Function:
    float32 = Bound(4, low=-1), Bound(1e-4, relative=True, high=-1)
    float64 = Bound(4, low=-1), Bound(1e-12, relative=True, high=-1)
    return Function(reference, float32, float64, flushes_subnormals=True)


FUNCTIONS = {
    "exp": Function(np.exp, (Bound(1.5),), (Bound(1),), fused=True, exact_at_zero=True),
    "fexp_u20": Function(
        np.exp,
        (Bound(1.5e-4, relative=True),),
        (Bound(1),),
        fused=True,
        exact_at_zero=True,
        flushes_below_x=-87.33,
    ),
    "sigmoid": _describe_activation(_compute_sigmoid),
    "tanh": _describe_activation(np.tanh),
    "silu": _describe_activation(_compute_silu),
    "gelu": _describe_gelu(_compute_gelu),
    "gelu_tanh": _describe_gelu(_compute_gelu_tanh),
}


def get_bounds(name: str, result_type: np.dtype[Any]) -> tuple[Bound, ...]:
    function = FUNCTIONS[name]
    return {2: (Bound(1),), 4: function.float32, 8: function.float64}[result_type.itemsize]


def compute_reference(name: str, x: Array) -> Array:
    """The true values: in long double for float64 input, otherwise in float64."""
    with np.errstate(all="ignore"):
        widened = x.astype(np.longdouble if x.dtype.itemsize == 8 else np.float64)
        return FUNCTIONS[name].reference(widened)


def compute_ulp_exponent(expected: Array, result_type: np.dtype[Any]) -> Array:
    """log2 of the spacing of `result_type` at each true value."""
    info = finfo(result_type)
    normal = np.clip(np.abs(expected), float(info.smallest_normal), float(info.max))
    return np.asarray(np.frexp(normal)[1] - (info.nmant + 1))


def compute_errors(name: str, bound: Bound, x: Array, result: Array, expected: Array) -> Array:
    """Each result's error in `bound`'s unit: 0 outside its region, inf for a wrong special case."""
    function, info = FUNCTIONS[name], finfo(result.dtype)
    with np.errstate(all="ignore"):
        actual = result.astype(expected.dtype)
        x = x.astype(np.float32) if x.dtype.itemsize == 2 else x
        overflow = np.ldexp(expected.dtype.type(1), info.maxexp)
        if bound.relative:
            error = np.abs(actual - expected) / np.maximum(
                np.abs(expected), float(info.smallest_normal)
            )
        else:  # infinity is the step after the largest finite number
            distance = np.abs(np.clip(actual, -overflow, overflow) - expected)
            error = np.ldexp(distance, -compute_ulp_exponent(expected, result.dtype))

        exact = ~(np.abs(expected) < overflow) | np.isinf(x) | np.isnan(actual)
        if function.exact_at_zero:
            exact |= x == 0
        if exact.any():
            special = np.where(np.abs(expected) >= overflow, expected * np.inf, expected)
            matches = (actual == special) | (np.isnan(actual) & np.isnan(expected))
            error = np.where(exact, np.where(matches, 0, np.inf), error)

        if function.flushes_subnormals:
            computed_in = np.float64 if result.dtype.itemsize == 8 else np.float32
            error[(actual == 0) & (np.abs(expected) < np.finfo(computed_in).smallest_normal)] = 0
        if function.flushes_below_x is not None and result.dtype.itemsize < 8:
            error[(actual == 0) & (x < function.flushes_below_x)] = 0
        if bound.low > -math.inf:
            error[x < bound.low] = 0
        if bound.high < math.inf:
            error[x >= bound.high] = 0
        return np.asarray(error, np.float64)


def assert_within_bounds(name: str, x: Array, result: Array) -> None:
    """Check `result`, of any float type, as function `name` of `x`."""
    x, result = np.ravel(x), np.ravel(result)
    expected = compute_reference(name, x)
    for bound in get_bounds(name, result.dtype):
        error = compute_errors(name, bound, x, result, expected)
        if (error > bound.limit).any():
            index = error.argmax()
            raise AssertionError(
                f"{name}({x[index]!r}) gave {result[index]!r}, not {expected[index]!r}: "
                f"an error of {error[index]:.4g} {bound.unit}, above {bound.limit:g}"
            )
