"""Time implementations in interleaved rounds, and check their outputs."""

import time
import timeit
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..arrays import Array
from .memory import measure_peak_memory

# All durations are in seconds.
TIME_SLICE = 0.03  # per implementation and round, unless MIN_ROUNDS or MAX_ROUNDS overrides it
MIN_ROUNDS, MAX_ROUNDS = 3, 10
MIN_SAMPLE_SECONDS = 2e-4  # faster calls are timed in batches
# Regardless of the budget, an implementation runs one round for each threshold that its call is
# under. Above the last, warm-up is negligible and the first call's time is used.
GUARANTEED_ROUND_THRESHOLDS = 0.05, 0.5, 10.0
WARMUP_THRESHOLD = 0.01  # cold caches and sleeping workers distort a faster call
PRUNE_RATIO = 1.7  # a variant this much slower than its library's fastest is not timed again
SCHEDULER_TICK = 0.01
IDLE_TIMEOUT = 0.5


@dataclass(frozen=True)
class Implementation:
    """One way to run a workload. Variants share a `name`, and the fastest is reported."""

    name: str
    call: Callable[[], Any]
    to_numpy: Callable[[Any], Array] = np.asarray  # converts the result of `call`; not timed
    variant: str = ""
    compute_error: Callable[[Array], float] | None = None  # overrides run_benchmark's


@dataclass
class Result:
    """An implementation's minimum time per call, its error, and its peak memory less its output."""

    variant: str
    seconds: float
    error: float
    extra_bytes: int | None


def _get_worker_cpu_seconds() -> float:
    return time.process_time() - time.thread_time()


def _wait_for_idle_workers(cpu_time: float) -> None:
    """Thread pools spin after a call, which would slow the next implementation."""
    deadline = time.perf_counter() + IDLE_TIMEOUT
    while (now := _get_worker_cpu_seconds()) - cpu_time > 2e-4 and time.perf_counter() < deadline:
        cpu_time = now
        time.sleep(SCHEDULER_TICK)


def _time_call(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def _measure_first_call(
    implementation: Implementation, compute_error: Callable[[Array], float], measure_memory: bool
) -> Result:
    cpu_time = _get_worker_cpu_seconds()
    call = partial(_time_call, implementation.call)
    (returned, seconds), peak = measure_peak_memory(call) if measure_memory else (call(), None)
    output = implementation.to_numpy(returned)
    extra = None if peak is None else max(0, peak - output.nbytes)
    error = (implementation.compute_error or compute_error)(output)
    _wait_for_idle_workers(cpu_time)
    return Result(implementation.variant, seconds, error, extra)


def _run_time_slice(implementation: Implementation, result: Result, seconds: float) -> float:
    """Lower `result.seconds` to the best time seen in about `seconds`; return the time spent."""
    timer = timeit.Timer(implementation.call)
    cpu_time = _get_worker_cpu_seconds()
    spent = timer.timeit(2) if result.seconds < WARMUP_THRESHOLD else 0.0
    seconds += spent
    while spent < seconds:
        calls = max(1, int(MIN_SAMPLE_SECONDS / result.seconds))
        sample = timer.timeit(calls)
        result.seconds = min(result.seconds, sample / calls)
        spent += sample
    _wait_for_idle_workers(cpu_time)
    return spent


def run_benchmark(
    implementations: Iterable[Implementation],
    compute_error: Callable[[Array], float],
    seconds: float,
    *,
    measure_memory: bool = False,
) -> dict[str, Result]:
    """Time each implementation for about `seconds`, interleaved so that noise affects all alike.

    Returns the fastest variant's result for each name. `compute_error` receives the first call's
    output. With `measure_memory`, that call's peak memory is recorded.
    """
    runs = [
        (implementation, _measure_first_call(implementation, compute_error, measure_memory))
        for implementation in implementations
    ]

    def find_fastest(name: str) -> Result:
        variants = (result for implementation, result in runs if implementation.name == name)
        return min(variants, key=lambda result: result.seconds)

    spent = [0.0] * len(runs)
    rounds = min(max(round(seconds / TIME_SLICE), MIN_ROUNDS), MAX_ROUNDS)
    for round_number in range(rounds):
        for index, (implementation, result) in enumerate(runs):
            guaranteed_rounds = sum(result.seconds < limit for limit in GUARANTEED_ROUND_THRESHOLDS)
            if (
                round_number >= 1
                and result.seconds > PRUNE_RATIO * find_fastest(implementation.name).seconds
            ):
                continue
            if round_number < guaranteed_rounds or spent[index] + result.seconds < seconds:
                spent[index] += _run_time_slice(implementation, result, seconds / rounds)
    return {implementation.name: find_fastest(implementation.name) for implementation, _ in runs}
