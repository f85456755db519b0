"""References for softmax, log_softmax and logsumexp, and their rounding error bounds."""

from typing import Any

import numpy as np

from ..arrays import Array, finfo

REDUCTIONS = ("softmax", "log_softmax", "logsumexp")
# In units of the working precision's epsilon, in addition to the rounding error of x - max(x).
ARITHMETIC_ERROR = 6


def compute_reference(name: str, x: Array, axis: Any) -> tuple[Array, Array]:
    """The expected result in a wider type, and the largest error allowed in each element.

    Each row must have a finite maximum. logsumexp's reduced axes are kept.
    """
    working = np.finfo(np.float64 if x.itemsize == 8 else np.float32)
    widened: Array = x.astype(np.longdouble if x.itemsize == 8 else np.float64)
    row_max = widened.max(axis, keepdims=True)
    shifted = widened - row_max
    terms, distance = np.exp(shifted), np.minimum(-shifted, 1000)
    max_count = (shifted == 0).sum(axis, keepdims=True)
    residual_sum = np.where(shifted == 0, 0, terms).sum(axis, keepdims=True) + (max_count - 1)
    log_sum = np.log1p(residual_sum)
    # Each term inherits the rounding of its exponent, as in any method that subtracts the maximum.
    exponent_error = (terms * distance).sum(axis, keepdims=True) / (1 + residual_sum)
    if name == "softmax":
        expected = terms / (1 + residual_sum)
        tolerance = expected * (ARITHMETIC_ERROR + (distance + exponent_error) / 2)
    else:
        expected = row_max + log_sum if name == "logsumexp" else shifted - log_sum
        tolerance = np.abs(expected) + ARITHMETIC_ERROR * log_sum + exponent_error / 2
    tolerance = tolerance * working.eps + x.size / row_max.size * float(working.smallest_subnormal)
    if x.itemsize == 2:
        stored = finfo(x.dtype)
        tolerance += (
            np.maximum(np.abs(expected) * float(stored.eps), float(stored.smallest_subnormal)) / 2
        )
    return expected, tolerance


def compute_error_ratio(result: Array, expected: Array, tolerance: Array) -> float:
    """The maximum of error / tolerance, which is at most 1 for a correct result."""
    actual = result.astype(expected.dtype).reshape(expected.shape)
    with np.errstate(invalid="ignore"):
        return float(np.where(actual == expected, 0, np.abs(actual - expected) / tolerance).max())
