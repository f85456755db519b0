"""Benchmark an elementwise function against the baselines."""

from collections.abc import Sequence
from functools import partial

import numpy as np

import fastexp

from ..arrays import Array, finfo
from ..baselines.elementwise import create_implementations
from ..measurement.timing import Implementation, Result, run_benchmark
from ..references import elementwise as references

CHECKED_ELEMENTS = 512
# Above the error of any correct implementation. fastexp must also meet its own bounds.
ERROR_LIMITS = {"float64": 1e-6, "float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}


def benchmark_function(
    name: str,
    x: Array,
    out: Array,
    baseline_names: Sequence[str],
    threads: int,
    seconds: float,
    extra_implementations: Sequence[Implementation] = (),
) -> dict[str, Result]:
    """Time function `name` from `x` to `out`, both 1-D, for `seconds` per implementation.

    The error is the largest |result - expected| / max(|expected|, 1), in a sample of elements
    whose input is finite and whose result is in range.
    """
    sample = np.linspace(0, x.size - 1, min(x.size, CHECKED_ELEMENTS)).astype(np.intp)
    expected = references.compute_reference(name, x[sample])
    is_checked = np.isfinite(x[sample]) & (np.abs(expected) < float(finfo(out.dtype).max))
    sample, expected = sample[is_checked], expected[is_checked]

    def compute_error(result: Array) -> float:
        actual = result[sample].astype(expected.dtype)
        error = np.abs(actual - expected) / np.maximum(np.abs(expected), 1)
        out[sample] = np.nan  # a stale output must not pass the next check
        return float(error.max(initial=0))

    def compute_bounded_error(result: Array) -> float:
        if x.itemsize < 8 or references.LONG_DOUBLE_IS_WIDER:
            references.assert_within_bounds(name, x[sample], result[sample])
        return compute_error(result)

    implementation = Implementation(
        "fastexp", partial(getattr(fastexp, name), x, out), compute_error=compute_bounded_error
    )
    with np.errstate(over="ignore", invalid="ignore"):
        return run_benchmark(
            [
                implementation,
                *create_implementations(name, x, out, baseline_names, threads),
                *extra_implementations,
            ],
            compute_error,
            seconds,
        )
