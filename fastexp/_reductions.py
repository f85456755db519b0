"""softmax, log_softmax and logsumexp, with scipy.special's signatures."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.exceptions import AxisError
from numpy.typing import ArrayLike

from ._arrays import FLOAT_TYPES, Array, check_writable
from ._masked import is_masked_array, split_mask
from ._native import BFLOAT16, create_exception, lib
from ._reduction_operands import add_shifts, convert_logits, list_axes, prepare_logsumexp_operands

type Axis = SupportsIndex | Sequence[SupportsIndex] | None

_ALL_AXES = 2**64 - 1
_SOFTMAX, _LOG_SOFTMAX, _DECLINED = lib.FX_SOFTMAX, lib.FX_LOG_SOFTMAX, lib.FX_DECLINED
_native_normalize, _native_logsumexp = lib.fx_py_normalize, lib.fx_py_logsumexp

_builtins: dict[str, Callable[..., Array | None]] = {}
if not lib.fx_py_add_reductions(id(_builtins)):
    raise ImportError("fastexp could not create its reduction functions")
_try_normalize = _builtins["try_normalize"]


def softmax(x: ArrayLike, axis: Axis = None, *, out: Array | None = None) -> Array:
    """exp(x) / sum(exp(x)), summed over `axis`: an int, a tuple, or None for every axis.

    The result has `x`'s shape and type, or goes to `out` and has its precision. `out` may be `x`.
    Masked elements have no effect, and are masked in the result.

    >>> fastexp.softmax(np.float32([[0, 0], [1000, -np.inf]]), axis=-1)
    array([[0.5, 0.5],
           [1. , 0. ]], dtype=float32)
    """
    result = _try_normalize(_SOFTMAX, x, axis, out)
    return _convert_and_normalize(_SOFTMAX, x, axis, out) if result is None else result


def log_softmax(x: ArrayLike, axis: Axis = None, *, out: Array | None = None) -> Array:
    """log(softmax(x)), accurate for probabilities near both 0 and 1. Arguments are `softmax`'s.

    >>> fastexp.log_softmax([0.0, -40.0])
    array([-4.24835426e-18, -4.00000000e+01])
    """
    result = _try_normalize(_LOG_SOFTMAX, x, axis, out)
    return _convert_and_normalize(_LOG_SOFTMAX, x, axis, out) if result is None else result


def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    """log(sum(b * exp(a))), summed over `axis`: an int, a tuple, or None for every axis.

    `b` broadcasts against `a`, and an element that is masked or has weight 0 is omitted. A
    negative sum gives NaN, unless `return_sign` asks for the pair (log |sum|, the sum's sign).

    >>> fastexp.logsumexp([1000.0, 1000.0])
    np.float64(1000.6931471805599)
    >>> fastexp.logsumexp([0.0, 0.0], b=[1, -2], return_sign=True)
    (np.float64(0.0), np.float64(-1.0))
    """
    logits: Any = a
    weights = mask = shifts = None
    if (
        b is None
        and type(a) is np.ndarray
        and a.dtype in FLOAT_TYPES
        and a.flags.aligned
        and a.ndim
    ):
        axes, result_type = _parse_axis(axis, a.ndim), a.dtype
    else:
        logits, weights, mask, result_type = prepare_logsumexp_operands(a, b)
        axes = _parse_axis(axis, logits.ndim)
        logits, shifts = convert_logits(logits, "a", axes, mask, weights)
    if keepdims:
        shape = [1 if axes >> i & 1 else size for i, size in enumerate(logits.shape)]
    else:
        shape = [size for i, size in enumerate(logits.shape) if not axes >> i & 1]
    out = np.empty(shape, result_type)
    signs = np.empty_like(out) if return_sign else None
    if not logits.size:
        out.fill(-np.inf)
        if signs is not None:
            signs.fill(-1)  # as in scipy
    elif status := _native_logsumexp(axes, id(logits), id(weights), id(out), id(signs)):
        raise create_exception(status, "logsumexp")
    if shifts is not None:
        add_shifts(out, shifts)
    if mask is not None:
        row_mask = mask.all(list_axes(axes, mask.ndim)).reshape(shape)
        out = np.ma.MaskedArray(out, row_mask)
        signs = None if signs is None else np.ma.MaskedArray(signs, row_mask.copy())
    return _unwrap_scalar(out) if signs is None else (_unwrap_scalar(out), _unwrap_scalar(signs))


def _convert_and_normalize(function: int, values: Any, axis: Axis, out: Array | None) -> Array:
    """The general path, for arguments that the kernel cannot use as they are."""
    x, mask = split_mask(values, "x")
    axes = _ALL_AXES if axis is None else _parse_axis(axis, x.ndim or 1)
    x, _ = convert_logits(x, "x", axes, mask)
    if out is None:
        target = np.empty_like(x)
    else:
        _check_out(out, x)
        target = np.asarray(out)
    result = target
    status = _native_normalize(function, axes, id(x), id(result))
    if status == _DECLINED:
        dtype = np.dtype(target.dtype.type)
        result = np.empty_like(x, dtype if dtype in FLOAT_TYPES else np.float64)
        status = _native_normalize(function, axes, id(x), id(result))
    if status:
        raise _create_exception(status, function)
    if mask is not None:
        np.copyto(result, 0 if function == _SOFTMAX else -np.inf, casting="unsafe", where=mask)
    if out is None:
        result = result if mask is None else np.ma.MaskedArray(result, mask)
        return result if x.ndim else _unwrap_scalar(result)
    if result is not target:
        np.copyto(target, result, casting="unsafe")
    if is_masked_array(out):
        out.mask = np.ma.nomask if mask is None else mask
    return out


def _create_exception(status: int, function: int) -> BaseException:
    return create_exception(status, "softmax" if function == _SOFTMAX else "log_softmax")


def _parse_axis(axis: Any, ndim: int) -> int:
    """A bit mask in which bit i is set if axis i is reduced."""
    if type(axis) is int and -ndim <= axis < ndim:
        return 1 << axis % ndim
    if axis is None:
        return _ALL_AXES
    bits = 0
    for entry in axis if isinstance(axis, tuple | list) else (axis,):
        try:
            index = operator.index(entry)
        except TypeError:
            index = None
        if index is None or isinstance(entry, bool):
            raise TypeError(f"axis must be None, an integer or a tuple of integers, not {axis!r}")
        if not -ndim <= index < ndim:
            raise AxisError(index, ndim)
        if bits >> index % ndim & 1:
            raise ValueError(f"axis names an axis twice: {axis!r}")
        bits |= 1 << index % ndim
    return bits


def _check_out(out: Any, x: Array) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a numpy array, not {type(out).__name__}")
    if out.shape != x.shape:
        raise ValueError(f"out must have x's shape {x.shape}, not {out.shape}")
    check_writable(out)
    if out.dtype.kind != "f" and out.dtype.type is not BFLOAT16.type:
        raise TypeError(f"out must be of a float type, not {out.dtype}")


def _unwrap_scalar(result: Array) -> Any:
    return result if result.ndim else result[()]
