"""The functions that Dask's workers run. A `Part` is the partial result for a range of keys."""

from typing import Any

import numpy as np

from .._arrays import Array, as_array
from .._attention.api import compute_partial_attention
from .._attention.merge import Part, merge_parts, round_to_type


def extract_block(name: str, index: tuple[slice, ...], *chunks: Any) -> Array:
    """`index` of the operand `name`'s `chunks`, which are consecutive along the last axis."""
    parts = [as_array(chunk[index[:-1]], name) for chunk in chunks]
    return (parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1))[..., index[-1]]


def accumulate_key_block(
    options: dict[str, Any], previous: Part | None,
    q: Array, k: Array, v: Array, mask: Array | None, bias: Array | None,
) -> Part:  # fmt: skip
    """Merge one block's attention into `previous`. Positions in `options` are relative to `k`."""
    part = compute_partial_attention(q, k, v, mask=mask, bias=bias, **options)
    return part if previous is None else merge_pair(previous, part)


def merge_pair(first: Part, second: Part) -> Part:
    """Merge in float64, so that rounding errors do not accumulate along a chain."""
    return merge_parts([first, second], np.float64)


def create_empty_part(shape: tuple[int, ...], dtype: np.dtype[Any], sinks: Array | None) -> Part:
    """The result, of `shape` (..., Hq, Lq, Dv), for rows with no visible key."""
    q, k, v = (np.zeros(size, dtype) for size in ((*shape[:-1], 0), (0, 0), (0, shape[-1])))
    return compute_partial_attention(q, k, v, sinks=sinks)


def finalize_output(dtype: np.dtype[Any], part: Part) -> Array:
    return round_to_type(part[0], dtype)


def finalize_lse(dtype: np.dtype[Any], part: Part) -> Array:
    _, row_max, log_sum = part
    return round_to_type(row_max + log_sum, dtype)
