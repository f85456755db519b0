"""Type conversions that the C glue calls by name, for arguments that it cannot read directly.

Shapes and values are checked afterwards, in csrc/attention/validate.c. `name` is the argument's
name, for error messages.
"""

import math
import numbers
import operator
from typing import Any

import numpy as np

from .._arrays import (
    Array,
    as_array,
    as_float_array,
    check_unmasked,
    check_writable,
    unbroadcast,
)
from .._native import create_exception as create_exception
from .._native import lib

type Shape = tuple[int, ...]

UNBOUNDED: int = lib.FX_UNBOUNDED  # an open side of a window


def as_mask(x: Any, name: str) -> Array:
    array = as_array(x, name)
    if array.dtype != np.bool_:
        raise TypeError(
            f"{name} must be bool, with True for a visible key, not {array.dtype}; use "
            f"{name}.astype(bool) for ones and zeros, or pass terms to add to the scores as bias"
        )
    return array


def as_bias(x: Any, name: str) -> Array:
    array = as_array(x, name)
    if array.dtype.kind == "b" or (array.dtype.kind in "iu" and array.ndim):
        raise TypeError(
            f"{name} must hold floats, not {array.dtype}; pass ones and zeros that mark visible "
            f"keys as mask=x.astype(bool), or terms to add to the scores as {name}=x.astype(float)"
        )
    return as_float_array(array, name)


def as_indices(x: Any, name: str) -> Array:
    """A private, C-contiguous int64 copy, which no other thread can change after validation."""
    array = as_array(x, name)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must hold integers of at most 64 bits, not {array.dtype}")
    if array.dtype.kind == "u":
        array = np.minimum(array, np.uint64(2**63 - 1))
    return np.array(array, dtype=np.int64, order="C")


def as_integers(x: Any, name: str) -> Array:
    """`as_indices`, except that broadcast axes keep a stride of 0."""
    array = as_array(x, name)
    if 0 not in array.strides:
        return as_indices(array, name)
    return np.broadcast_to(as_indices(unbroadcast(array), name), array.shape)


def as_number(x: Any, name: str) -> float:
    """`x` as a float, which is infinite if `x` is out of range."""
    if not isinstance(x, (float, numbers.Real)):
        x = as_float_array(x, name)
        if x.ndim:
            raise TypeError(f"{name} must be one number, not an array of shape {x.shape}")
    try:
        return float(x)
    except OverflowError:
        return math.inf


def as_flag(x: Any, name: str) -> bool:
    if not isinstance(x, (int, np.bool_, np.integer)):
        raise TypeError(f"{name} must be True or False, not {type(x).__name__}")
    return bool(x)


def as_seed(x: Any, name: str) -> int:
    """`x` as an integer that fits in int64 or uint64."""
    try:
        seed = operator.index(x)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(x).__name__}") from None
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"{name} must fit in 64 bits: from -2**63 to 2**64 - 1")
    return seed


def as_window(window: Any) -> tuple[int, int]:
    """(left, right), with magnitudes of at most UNBOUNDED."""
    try:
        left, right = window
        return _as_window_side(left), _as_window_side(right)
    except TypeError, ValueError:
        raise TypeError(
            f"window must be (left, right), each an integer or None, not {window!r}"
        ) from None


def _as_window_side(side: Any) -> int:
    return UNBOUNDED if side is None else max(-UNBOUNDED, min(operator.index(side), UNBOUNDED))


def check_out(out: Any, q: Array) -> None:
    """Check everything about `out` except its shape."""
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a numpy array, not {type(out).__name__}")
    if out.dtype.type is not q.dtype.type:
        raise TypeError(f"out has type {out.dtype}, but the result has q's type, {q.dtype}")
    check_unmasked(out, "out")
    check_writable(out)


def allocate_like_query(q: Array, shape: Shape) -> Array:
    """An uninitialized array of `shape`, with q's type and axis order in memory."""
    if q.shape == shape and 0 not in q.strides:
        return np.empty_like(q)
    # Broadcast axes and axes of length 1 imply no order, and keep their indices.
    strides = [0] * (len(shape) - q.ndim) + [
        abs(stride) * (size > 1) for stride, size in zip(q.strides, q.shape, strict=True)
    ]
    sorted_axes = iter(sorted((a for a, s in enumerate(strides) if s), key=lambda a: -strides[a]))
    order = [next(sorted_axes) if stride else axis for axis, stride in enumerate(strides)]
    permuted = np.empty([shape[axis] for axis in order], q.dtype)
    return permuted.transpose([order.index(axis) for axis in range(len(order))])
