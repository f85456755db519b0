"""The four float types, and arrays at a fixed offset in a cache line."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

type Array = NDArray[Any]

TYPES: dict[str, np.dtype[Any]] = {
    np.dtype(kind).name: np.dtype(kind)
    for kind in (np.float32, ml_dtypes.bfloat16, np.float16, np.float64)
}
CACHE_LINE = 64

finfo: Callable[[np.dtype[Any]], Any] = ml_dtypes.finfo  # np.finfo does not support bfloat16


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike, offset: int = 0) -> Array:
    """An array that starts `offset` bytes into a cache line, which numpy does not control."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    storage = np.empty(size + CACHE_LINE, np.uint8)
    start = (offset - storage.ctypes.data) % CACHE_LINE
    return storage[start : start + size].view(dtype).reshape(shape)


def copy_aligned(values: Array, dtype: DTypeLike | None = None, offset: int = 0) -> Array:
    """A C-ordered copy of `values`, aligned as by `allocate_aligned`."""
    copy = allocate_aligned(values.shape, values.dtype if dtype is None else dtype, offset)
    copy[...] = values
    return copy


def create_normal(
    shape: tuple[int, ...], dtype: DTypeLike, seed: int = 0, offset: int = 0
) -> Array:
    """Standard normal values. Large arrays repeat them, with a prime period."""
    values = allocate_aligned(shape, dtype, offset)
    flat = values.reshape(-1)
    period = min(flat.size, 1_000_003)
    pool = np.random.default_rng(seed).standard_normal(period, np.float32).astype(dtype)
    for start in range(0, flat.size, period):
        flat[start : start + period] = pool[: flat.size - start]
    return values
