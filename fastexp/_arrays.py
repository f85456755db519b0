"""Converts arguments to arrays that the kernels can read."""

import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._native import BFLOAT16

type Array = NDArray[Any]

FLOAT_TYPES = frozenset(
    {np.dtype(np.float64), np.dtype(np.float32), np.dtype(np.float16), BFLOAT16}
)


def as_array(x: Any, name: str) -> Array:
    """`x` as a base-class array, with no copy if it already holds one."""
    if type(x) is np.ndarray:
        return x
    check_unmasked(x, name)
    try:
        if hasattr(x, "__dlpack__") and not hasattr(x, "__array__"):
            return np.from_dlpack(x)
        return np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from error
    except (TypeError, RuntimeError, BufferError) as error:
        raise TypeError(f"{name} cannot be read as a numpy array: {error}") from error


def check_unmasked(x: Any, name: str) -> None:
    """np.asarray drops the mask of a masked array, also of one inside a list."""
    if isinstance(x, list | tuple):
        if x and not isinstance(x[0], int | float):
            for item in x:
                check_unmasked(item, name)
    elif (ma := sys.modules.get("numpy.ma")) and isinstance(x, ma.MaskedArray) and ma.is_masked(x):
        raise TypeError(
            f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(0), and "
            "hide keys with attention's mask argument"
        )


def as_float_array(x: Any, name: str) -> Array:
    """`x` as an aligned, native-order array of a float type. Integers convert as in `np.exp`."""
    array = x if type(x) is np.ndarray else as_array(x, name)
    dtype = array.dtype
    if dtype in FLOAT_TYPES and array.flags.aligned:
        return array
    if dtype.kind in "biu":
        return convert_dtype(array, np.promote_types(dtype, np.float16))
    if np.dtype(dtype.type) in FLOAT_TYPES:
        return convert_dtype(array, np.dtype(dtype.type))
    raise TypeError(
        f"{name} must be real (float64, float32, float16, bfloat16 or integers), not {dtype}"
    )


def check_writable(out: Array) -> None:
    """Raise ValueError unless each element of `out` can be written independently."""
    flags = out.flags
    if not flags.writeable:
        raise ValueError("out is read-only")
    if flags.forc:
        return
    # If two elements coincide, so do two whose first differing index is 0 in one of them.
    part = np.asarray(out)
    for size in out.shape:
        if size > 1 and np.shares_memory(part[:1], part[1:]):
            raise ValueError("out is a view whose elements share memory")
        part = part[0]


def convert_dtype(array: Array, dtype: DTypeLike) -> Array:
    """A copy in `dtype` whose broadcast axes stay broadcast."""
    if 0 not in array.strides:
        return array.astype(dtype)
    return np.broadcast_to(unbroadcast(array).astype(dtype), array.shape)


def unbroadcast(array: Array) -> Array:
    """A view in which each broadcast axis has length 1."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
