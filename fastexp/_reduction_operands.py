"""Converts the reductions' arguments to float arrays, without losing range or precision."""

from typing import Any, NamedTuple

import numpy as np

from ._arrays import FLOAT_TYPES, Array, as_float_array, convert_dtype, unbroadcast
from ._masked import fill_masked, split_mask

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_FLOAT32_MIN_NORMAL, _FLOAT32_MAX = 2.0**-126, 2.0**128 - 2.0**104
# Up to this row maximum, float64 holds every integer whose term is not negligible.
_MAX_UNSHIFTED_INTEGER = 2**52


class LogsumexpOperands(NamedTuple):
    """`logits`, `weights` and `mask` have one shape, with at least one axis."""

    logits: Array
    weights: Array | None
    mask: Array | None
    result_type: np.dtype[Any]


def list_axes(axis_bits: int, ndim: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(ndim) if axis_bits >> axis & 1)


def convert_logits(
    x: Array, name: str, axis_bits: int, mask: Array | None, weights: Array | None = None
) -> tuple[Array, Array | None]:
    """`x` as floats, with -inf where `mask` is true, and the integer subtracted from each row.

    The integers are None unless float64 would round `x`. They keep the reduced axes.
    """
    shifts = None
    if _has_large_integers(x):
        visible = np.True_ if mask is None else ~mask
        x, shifts = _shift_rows(
            x, axis_bits, visible if weights is None else visible & (weights != 0)
        )
    floats = as_float_array(x, name)
    return floats if mask is None else fill_masked(floats, mask, -np.inf), shifts


@np.errstate(over="ignore")  # a float16 result overflows silently, as in the kernels
def add_shifts(result: Array, shifts: Array) -> None:
    """Adds 64-bit integers to `result`, in two parts that float64 holds exactly."""
    low_bits = shifts & 0x7FF
    result += low_bits.reshape(result.shape)
    result += (shifts - low_bits).reshape(result.shape)


def prepare_logsumexp_operands(a: Any, b: Any) -> LogsumexpOperands:
    """Broadcasts `a` and `b`. The weights are floats, and 0 where either argument is masked."""
    logits, mask = split_mask(a, "a")
    weights = None
    if b is None:
        is_integer = logits.dtype.kind in "biu"
        result_type = _FLOAT64 if is_integer else np.dtype(logits.dtype.type)
        if is_integer and logits.itemsize < 8:  # faster than by way of a narrower float type
            logits = convert_dtype(logits, _FLOAT64)
    else:
        weights, weight_mask = split_mask(b, "b")
        try:
            shape = np.broadcast_shapes(logits.shape, weights.shape)
        except ValueError:
            raise ValueError(
                f"b's shape {weights.shape} does not broadcast against a's {logits.shape}"
            ) from None
        result_type = _promote_types((a, logits, "a"), (b, weights, "b"))
        if _is_python_number(b) and result_type != _FLOAT64:
            # In the normal range, rounding b costs no more than rounding the sum.
            is_normal = _FLOAT32_MIN_NORMAL <= abs(b) <= _FLOAT32_MAX
            weights = weights.astype(_FLOAT32 if is_normal else _FLOAT64)
        logits = _broadcast_array(logits, shape)
        weights = _broadcast_array(as_float_array(weights, "b"), shape)
        if weight_mask is not None:
            mask = weight_mask if mask is None else mask | weight_mask
        if mask is not None:
            mask = _broadcast_array(mask, shape)
            weights = fill_masked(weights, mask, 0)
    if not logits.ndim:
        logits = logits[None]
        weights, mask = (None if array is None else array[None] for array in (weights, mask))
    return LogsumexpOperands(logits, weights, mask, result_type)


def _broadcast_array(array: Array, shape: tuple[int, ...]) -> Array:
    """np.broadcast_to costs more than a small reduction, so it is skipped where possible."""
    return array if array.shape == shape else np.broadcast_to(array, shape)


def _is_python_number(value: Any) -> bool:
    return type(value) in (bool, int, float)


def _promote_types(*operands: tuple[Any, Array, str]) -> np.dtype[Any]:
    """scipy's result type for (argument, its array, its name). A Python number has no type."""
    types, has_floats = set(), False
    for argument, array, name in operands:
        dtype = array.dtype
        if dtype not in FLOAT_TYPES:
            dtype = as_float_array(np.zeros(0, dtype), name).dtype
        if not _is_python_number(argument):
            types.add(dtype)
            has_floats |= array.dtype.kind not in "biu"
    if not has_floats or _FLOAT64 in types:
        return _FLOAT64
    return types.pop() if len(types) == 1 else _FLOAT32


def _has_large_integers(x: Array) -> bool:
    if x.dtype.kind not in "iu" or x.itemsize < 8 or not x.size:
        return False
    values = unbroadcast(x)
    return max(int(values.max()), -int(values.min())) > _MAX_UNSHIFTED_INTEGER


def _shift_rows(x: Array, axis_bits: int, visible: Any) -> tuple[Array, Array]:
    """Subtracts each large row maximum in integer arithmetic, then converts to float64."""
    axes = list_axes(axis_bits, x.ndim)
    row_max = np.asarray(x.max(axes, keepdims=True, where=visible, initial=np.iinfo(x.dtype).min))
    is_large = np.abs(row_max.astype(np.float64)) > _MAX_UNSHIFTED_INTEGER
    # row_max - x can exceed int64's range, but not uint64's.
    distance = np.subtract(row_max, x, dtype=np.uint64, casting="unsafe")
    shifted = x.astype(np.float64)
    np.negative(distance, out=shifted, where=is_large, dtype=np.float64)
    return shifted, np.where(is_large, row_max, 0)
