"""Benchmark softmax, log_softmax or logsumexp against the baselines."""

from collections.abc import Sequence
from functools import partial

import numpy as np

import fastexp

from ..arrays import Array
from ..baselines.reductions import create_implementations
from ..measurement.timing import Implementation, Result, run_benchmark
from ..references.reductions import compute_error_ratio, compute_reference

CHECKED_ROWS = 16
# Above the error of any correct implementation. fastexp must also meet its own bounds.
ERROR_LIMITS = {"float64": 1e-9, "float32": 1e-2, "float16": 5e-2, "bfloat16": 2e-1}


def benchmark_reduction(
    name: str,
    x: Array,
    axis: int | None,
    out: Array,
    baseline_names: Sequence[str],
    threads: int,
    seconds: float,
    extra_implementations: Sequence[Implementation] = (),
) -> dict[str, Result]:
    """Time `name` of `x`, which is in C or Fortran order. `out` is like `x`.

    The error is the largest |result - expected| over the largest |expected|, in a sample of rows.
    """
    kept_shape = [1 if axis is None or i == axis % x.ndim else n for i, n in enumerate(x.shape)]
    row_count = int(np.prod(kept_shape))
    sampled_indices = np.unravel_index(
        np.linspace(0, row_count - 1, min(row_count, CHECKED_ROWS), dtype=int), kept_shape
    )

    def sample_rows(array: Array) -> Array:
        if axis is None:
            return array.reshape(1, -1)
        index = tuple(indices for i, indices in enumerate(sampled_indices) if i != axis % x.ndim)
        rows: Array = np.moveaxis(array, axis, -1)[index]
        return np.atleast_2d(rows)

    def extract_rows(result: Array) -> Array:
        rows = sample_rows(result.reshape(kept_shape if name == "logsumexp" else x.shape)).copy()
        out[...] = np.nan  # a stale output must not pass the next check
        return rows

    expected, tolerance = compute_reference(name, sample_rows(x), 1)

    def compute_error(rows: Array) -> float:
        is_finite = np.isfinite(expected)  # log_softmax of a masked logit is -inf
        errors = np.abs(rows.astype(expected.dtype)[is_finite] - expected[is_finite])
        return float(errors.max() / np.abs(expected[is_finite]).max())

    def compute_bounded_error(result: Array) -> float:
        rows = extract_rows(result)
        return (
            compute_error(rows) if compute_error_ratio(rows, expected, tolerance) <= 1 else np.inf
        )

    options = {} if name == "logsumexp" else {"out": out}
    call = partial(getattr(fastexp, name), x, axis, **options)
    implementations = [Implementation("fastexp", call, compute_error=compute_bounded_error)]
    implementations += create_implementations(name, x, axis, out, baseline_names, threads)
    with np.errstate(all="ignore"):
        return run_benchmark(
            [*implementations, *extra_implementations],
            lambda result: compute_error(extract_rows(result)),
            seconds,
        )
