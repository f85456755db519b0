"""Error metrics that apply to any function."""

import numpy as np

from ..arrays import Array


def compute_relative_rms_error(expected: Array, actual: Array) -> float:
    """|actual - expected| / |expected| in the 2-norm. `expected` is float64 and not all zero."""
    return float(np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected))
