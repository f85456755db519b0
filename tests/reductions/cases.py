"""Parameters and helpers that the reductions' tests share."""

import numpy as np
import pytest
import scipy.special

from harness.arrays import TYPES
from harness.references.reductions import REDUCTIONS

INF, NAN = np.inf, np.nan
NORMALIZERS = ("softmax", "log_softmax")
every_reduction = pytest.mark.parametrize("name", REDUCTIONS)
every_normalizer = pytest.mark.parametrize("name", NORMALIZERS)
every_type = pytest.mark.parametrize("dtype", TYPES.values(), ids=TYPES)
every_compute_type = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def copy_with_layout(x, order, steps):
    """Equal values, with the axes in another order in memory, and the given steps."""
    shape = [x.shape[axis] * abs(steps[axis]) for axis in order]
    storage = np.full(shape, NAN, x.dtype).transpose(np.argsort(order))
    view = storage[tuple(slice(None, None, step) for step in steps)]
    view[...] = x
    return view


def call_scipy(name, *args, **options):
    with np.errstate(all="ignore"):
        return getattr(scipy.special, name)(*args, **options)
