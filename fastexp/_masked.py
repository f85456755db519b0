"""Separates masked arrays into data and masks. numpy.ma is never imported on their behalf."""

import sys
from typing import Any, TypeGuard

import numpy as np

from ._arrays import Array, as_array

_MAX_NDIM = 64
_SEQUENCES = (list, tuple)
_PYTHON_NUMBERS = frozenset({bool, int, float})


def is_masked_array(value: Any) -> TypeGuard[np.ma.MaskedArray[Any, Any]]:
    module = sys.modules.get("numpy.ma.core")
    return isinstance(value, getattr(module, "MaskedArray", ()))


def split_mask(value: Any, name: str) -> tuple[Array, Array | None]:
    """The data of `value`, and a mask of the same shape, which is not a view of `value`'s.

    The mask is None unless `value` is a masked array, or nested lists or tuples that contain one.
    """
    if type(value) is np.ndarray:
        return value, None
    masks: dict[tuple[int, ...], Any] = {}
    data = as_array(_strip_masks(value, (), masks) if "numpy.ma" in sys.modules else value, name)
    if not masks:
        return data, None
    mask = np.zeros_like(data, bool)
    if data.dtype.names is None:  # the caller rejects a structured type
        for index, part in masks.items():
            mask[index] = part
    return data, mask


def _strip_masks(value: Any, index: tuple[int, ...], masks: dict[tuple[int, ...], Any]) -> Any:
    """Replaces each masked array in `value` by its data, and records its mask under its index."""
    if isinstance(value, _SEQUENCES):
        if len(index) == _MAX_NDIM or _PYTHON_NUMBERS.issuperset(map(type, value)):
            return value
        return [_strip_masks(item, (*index, i), masks) for i, item in enumerate(value)]
    if not is_masked_array(value):
        return value
    masks[index] = value.mask
    # The constant's data is float64, which must not promote the other elements of a list.
    return False if index and value is np.ma.masked else value.data


def fill_masked(array: Array, mask: Array, fill_value: float) -> Array:
    """A copy of `array` with `fill_value` where `mask` is true."""
    filled = array.copy("K")
    np.copyto(filled, fill_value, casting="unsafe", where=mask)
    return filled
