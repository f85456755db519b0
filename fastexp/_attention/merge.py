"""Merges attention results that were computed over separate keys."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._arrays import Array, as_float_array
from .._elementwise import exp

# (out, row_max, log_sum), with lse = row_max + log_sum. Adding them rounds log_sum away when
# row_max is large.
type Part = tuple[Array, Array, Array]


def merge_attention(outs: Iterable[ArrayLike], lses: Iterable[ArrayLike]) -> tuple[Array, Array]:
    """The result and lse over all keys, from those over disjoint sets of keys.

    `outs` and `lses` are sequences, or arrays stacked on their first axis, from calls with
    `return_lse=True`. A part whose lse is -inf has no effect. Give `sinks` to one part only.
    The lse is float64 if `outs` or any of `lses` is, and otherwise float32.

    >>> out, lse = fastexp.merge_attention([[[1.0]], [[5.0]]], np.log([[3.0], [1.0]]))
    >>> out.round(6), np.exp(lse).round(6)
    (array([[2.]]), array([4.]))
    """
    parts, lse_arrays = _as_float_arrays(outs, "outs"), _as_float_arrays(lses, "lses")
    if len(lse_arrays) != len(parts):
        raise ValueError(f"lses has {len(lse_arrays)} entries, but outs has {len(parts)}")
    shape, dtype = parts[0].shape, parts[0].dtype
    if not shape:
        raise ValueError("outs[0] is a scalar, but needs an axis of values")
    for i, (part, lse) in enumerate(zip(parts, lse_arrays, strict=True)):
        if part.shape != shape:
            raise ValueError(f"outs[{i}] has shape {part.shape}, but outs[0] has {shape}")
        if part.dtype != dtype:
            raise TypeError(f"outs[{i}] has type {part.dtype}, but outs[0] has {dtype}")
        if lse.shape != shape[:-1]:
            raise ValueError(f"lses[{i}] has shape {lse.shape}, but outs[{i}] needs {shape[:-1]}")

    lse_type = (
        np.float64 if any(x.dtype == np.float64 for x in (parts[0], *lse_arrays)) else np.float32
    )
    zero = np.zeros(shape[:-1])
    out, row_max, log_sum = merge_parts(
        [(part, lse, zero) for part, lse in zip(parts, lse_arrays, strict=True)],
        np.float64 if dtype == np.float64 else np.float32,
    )
    return round_to_type(out, dtype), round_to_type(row_max + log_sum, lse_type)


@np.errstate(all="ignore")
def merge_parts(parts: Sequence[Part], sum_type: DTypeLike) -> Part:
    """The part over the keys of all `parts`. Its `out` is summed in `sum_type` or a wider type."""
    outs = [out for out, _, _ in parts]
    maxima = np.array([row_max for _, row_max, _ in parts], np.float64)
    log_sums = np.array([log_sum for _, _, log_sum in parts])
    row_max = maxima.max(axis=0)
    # The kernels' row_max ignores NaN scores, so it can be -inf in a part that has visible keys.
    is_empty = (maxima == -np.inf) & ~np.isnan(log_sums)
    exponents = np.where(maxima == row_max, 0, maxima - row_max)  # inf - inf would be NaN
    exponents += log_sums
    np.copyto(exponents, -np.inf, where=is_empty)
    weights = exp(exponents)
    row_sum = weights.sum(axis=0)
    weights /= np.where(row_sum == 0, 1, row_sum)
    if ((weights > 0) & (weights < np.finfo(np.float32).smallest_normal)).any():
        sum_type = np.float64  # such a weight of a large value can still be a normal float32

    weights = weights.astype(sum_type, copy=False)
    try:
        with np.errstate(over="raise"):
            merged = _compute_weighted_sum(outs, weights, is_empty)
    except FloatingPointError:
        # Rounded weights can total more than 1, so a mean of finite values can overflow.
        merged, half_sum = (
            _compute_weighted_sum(outs, x, is_empty) for x in (weights, weights / 2)
        )
        limit = np.finfo(half_sum.dtype).max
        doubled = np.where(np.isfinite(half_sum), np.clip(2 * half_sum, -limit, limit), half_sum)
        np.copyto(merged, doubled, where=~np.isfinite(merged))
    return merged, row_max, np.log(row_sum)


@np.errstate(all="ignore")
def round_to_type(x: Array, dtype: DTypeLike) -> Array:
    """`x` in `dtype`. As in the kernels, overflow gives an infinity and no warning."""
    return np.asarray(x).astype(dtype, copy=False)


def _compute_weighted_sum(outs: Sequence[Array], weights: Array, is_empty: Array) -> Array:
    total, term = np.zeros_like(outs[0], weights.dtype), np.empty_like(outs[0], weights.dtype)
    for out, weight, is_ignored in zip(outs, weights[..., None], is_empty[..., None], strict=True):
        np.multiply(out, weight, out=term)
        if not weight.all():  # 0 * inf is NaN
            np.copyto(term, out, where=np.isinf(out) & (weight == 0))
            np.copyto(term, 0, where=is_ignored)
        total += term
    return total


def _as_float_arrays(entries: Iterable[ArrayLike], name: str) -> list[Array]:
    if not np.iterable(entries):
        raise TypeError(f"{name} must be a sequence of arrays, not {type(entries).__name__}")
    arrays = [as_float_array(entry, f"{name}[{i}]") for i, entry in enumerate(entries)]
    if not arrays:
        raise ValueError(f"{name} is empty")
    return arrays
