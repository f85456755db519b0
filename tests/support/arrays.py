"""The float types, random inputs and bitwise comparison."""

import ml_dtypes
import numpy as np

BFLOAT16 = ml_dtypes.bfloat16
TYPES = [np.float32, np.float64, np.float16, BFLOAT16]


def draw_normal(seed, dtype, *shapes):
    """One array of standard normal values for each shape."""
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def draw_logits(shape, dtype=np.float32, scale=3, seed=0):
    """Normal values with the standard deviation `scale`."""
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype)


def broadcast_ones(*shape, dtype=np.float32):
    """A read-only array of any size that stores one element."""
    return np.broadcast_to(np.ones((), dtype), shape)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def assert_all_equal(actual, expected):
    """`actual` equals `expected`, which is broadcast to it. NaN equals NaN."""
    np.testing.assert_array_equal(actual.astype(float), np.broadcast_to(expected, actual.shape))
