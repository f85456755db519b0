"""The error bounds that attention results must meet."""

import ml_dtypes
import numpy as np

from harness.references.attention import compute_reference
from support.arrays import BFLOAT16


def assert_matches_reference(result, q, k, v, pass_count=1, **options):
    """Checks a result, or (result, lse), against a bound that follows from the rounding steps.

    A merged result has pass_count=2: its partial results and their lses are rounded in between.
    """
    out, lse = result if isinstance(result, tuple) else (result, None)
    expected, expected_lse, magnitude, score_magnitude = compute_reference(q, k, v, **options)
    assert out.shape == expected.shape
    assert out.dtype.type is np.asarray(q).dtype.type

    # An error in a score is a relative error in its probability.
    eps = 2.0**-52 if out.dtype.itemsize == 8 else 2.0**-23
    probability_error = eps * (8 + 4 * score_magnitude) + (1.1e-4 if out.dtype.itemsize == 2 else 0)
    product_error = 2.0**-8 if out.dtype.type is BFLOAT16 else 0
    storage_info = ml_dtypes.finfo(out.dtype.type)
    with np.errstate(all="ignore"):
        bound = (2 * probability_error[..., None] + product_error) * magnitude
        if pass_count == 2:
            lse_error = eps * np.where(np.isfinite(expected_lse), abs(expected_lse), 0)
            bound += (float(storage_info.eps) / 2 + 2 * lse_error[..., None]) * magnitude
            bound += float(storage_info.smallest_subnormal)
        bound += float(storage_info.eps) / 2 * (abs(expected) + bound) + float(
            storage_info.smallest_subnormal
        )
    assert_within(out, expected, bound + 1e-35, "result")
    if lse is not None:
        assert lse.shape == expected_lse.shape
        assert lse.dtype == (np.float64 if out.dtype.itemsize == 8 else np.float32)
        assert_within(lse, expected_lse, probability_error + eps * abs(expected_lse), "lse")


def assert_within(actual, expected, bound, name):
    actual = actual.astype(expected.dtype)
    with np.errstate(all="ignore"):
        is_close = np.isfinite(expected) & (abs(actual - expected) <= bound)
    is_correct = is_close | (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    if not is_correct.all():
        index = tuple(np.argwhere(~is_correct)[0])
        raise AssertionError(
            f"{name}{list(map(int, index))} is {actual[index]}, "
            f"expected {expected[index]} +- {bound[index]}; "
            f"{(~is_correct).sum()} of {is_correct.size} elements exceed their bound"
        )
