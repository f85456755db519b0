"""Attention on Dask arrays, for sequences that exceed one machine's memory."""

import math
import numbers
from typing import Any, Literal

import dask.array as da
import numpy as np
from dask.base import is_dask_collection
from numpy.typing import ArrayLike

from .. import attention as numpy_attention
from .._arrays import Array, as_array
from .._attention.arguments import as_flag, as_window
from ._chunks import align_chunks
from ._schedule import build_attention_arrays

__all__ = ["attention"]

_OPERAND_NAMES = ("q", "k", "v", "mask", "bias")


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    q_offset: ArrayLike | Literal["end"] | None = None,
    window: tuple[int | None, int | None] | None = None,
    kv_lengths: ArrayLike | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    precision: Literal["full", "fast"] = "full",
    return_lse: bool = False,
) -> Any:
    """`fastexp.attention` as a lazy Dask array, or a pair of them with `return_lse`.

    `q`, `k`, `v`, `mask` and `bias` may be chunked along any axis; chunks are split until they
    align, and joined along the head size. A task holds one chunk of each. No task is made for
    a block that `causal`, `window`, `kv_lengths` or an in-memory `mask` or `bias` fully masks.
    numpy operands are not copied, so do not modify them until the result is computed.

    >>> import dask.array as da, fastexp.dask
    >>> q = k = da.zeros((4, 8), chunks=(2, 8))
    >>> v = da.arange(0.0, 8, 2, chunks=2)[:, None]
    >>> fastexp.dask.attention(q, k, v, causal=True).compute().ravel().round(6)
    array([0., 1., 2., 3.])
    """
    return _build_attention(**locals())


def _build_attention(return_lse: bool, **arguments: Any) -> Any:
    """Every task receives the `arguments` that are not operands as its options."""
    arrays = {
        name: _convert_operand(arguments[name], name)
        for name in _OPERAND_NAMES
        if name in ("q", "k", "v") or arguments[name] is not None
    }
    should_return_lse = as_flag(return_lse, "return_lse")
    options = {
        name: _copy_option(x, name) for name, x in arguments.items() if name not in _OPERAND_NAMES
    }
    empty_result = _validate_arguments(arrays, options)
    row_shape = empty_result.shape[:-1]
    grid = align_chunks(arrays, (1, *row_shape) if empty_result.ndim == 2 else row_shape)
    out, lse = build_attention_arrays(grid, options, empty_result.dtype)
    if empty_result.ndim == 2:
        out, lse = out[0], lse[0]
    return (out, lse) if should_return_lse else out


def _convert_operand(x: Any, name: str) -> Any:
    """`x` as a numpy array, or as a Dask array with known chunk sizes."""
    if is_dask_collection(x) and not isinstance(x, da.Array):
        x = da.asarray(x)  # keeps an xarray object lazy
    if not isinstance(x, da.Array):
        return as_array(x, name)
    if math.isnan(x.size):
        raise ValueError(f"{name} has chunks of unknown size; call its compute_chunk_sizes()")
    return x


def _copy_option(x: Any, name: str) -> Any:
    """A copy of `x` that the caller cannot mutate before the tasks run."""
    if name == "window" and x is not None:
        return as_window(x)
    if x is None or isinstance(x, str | numbers.Number | np.generic):
        return x
    if is_dask_collection(x):
        x = x.compute()  # np.asarray would drop the mask of a masked array
    return as_array(x, name).copy()


def _validate_arguments(arrays: dict[str, Any], options: dict[str, Any]) -> Array:
    """Raise the errors that the tasks would, and return an empty (..., Hq, Lq, 0) result.

    The operands have zero strides and Dv = 0, so the call computes nothing.
    """
    placeholders: dict[str, Any] = {
        name: np.broadcast_to(np.zeros((), x.dtype), x.shape) for name, x in arrays.items()
    }
    if placeholders["v"].ndim > 1:
        placeholders["v"] = placeholders["v"][..., :0]
    return np.asarray(numpy_attention(**placeholders, **options))
