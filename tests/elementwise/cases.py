"""Parameters and helpers that the ufuncs' tests share."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

from harness.arrays import TYPES
from harness.references.elementwise import FUNCTIONS

FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = (
    TYPES[name] for name in ("float16", "bfloat16", "float32", "float64")
)
TYPE_PAIRS = list(itertools.product(TYPES.values(), repeat=2))
every_function = pytest.mark.parametrize("name", FUNCTIONS)
every_type_pair = pytest.mark.parametrize(("source", "target"), TYPE_PAIRS, ids=str)


def collect_errors(function, *args, **options):
    errors = []
    with np.errstate(all="call", call=lambda error, flags: errors.append(error)):
        function(*args, **options)
    return errors


def get_exp_range(dtype):
    """The inputs at which exp leaves the normal range of `dtype`."""
    info = ml_dtypes.finfo(dtype)
    return math.log(info.smallest_normal), math.log(info.max)
