"""Time threaded calls that alternate with a numpy matmul, as in a numpy model.

BLAS's workers spin after a matmul, on the CPUs that fastexp's workers need. Each case is timed
alone, and then with a matmul before every call. A percentage is the speed when alternating over
the speed alone. Times are medians, since a minimum would hide the slow wake-ups; "mean" is the
same percentage from means.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import fastexp
from harness.cli import create_base_parser, parse_positive_int
from harness.measurement.hardware import describe_environment
from harness.measurement.memory import keep_freed_memory
from harness.measurement.report import Report, format_duration, format_percent, plot_bars

type Call = Callable[[], Any]

MATMUL_SIZE = 384  # large enough for BLAS to use its threads
BLAS_SPIN_SECONDS = 0.15  # OpenBLAS's workers sleep after 2^28 cycles
MIN_SAMPLE_COUNT = 3


def draw_normal(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def create_cases() -> dict[str, Call]:
    cases: dict[str, Call] = {}
    for query_count, key_count in (1024, 1024), (256, 256), (1, 2048):
        q, k, v = (draw_normal(8, length, 64) for length in (query_count, key_count, key_count))
        cases[f"attention 8x{query_count}x{key_count}x64"] = partial(fastexp.attention, q, k, v)
    for function in fastexp.softmax, fastexp.gelu:
        for row_count in 2048, 256:
            x = draw_normal(row_count, 1024)
            cases[f"{function.__name__} {row_count}x1024"] = partial(function, x, out=x.copy())
    return cases


def time_alternating(calls: list[Call], seconds: float) -> list[list[float]]:
    """Run `calls` in turn for about `seconds`. Returns each call's times, without the first."""
    samples: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + seconds
    while len(samples[0]) <= MIN_SAMPLE_COUNT or time.perf_counter() < deadline:
        for call, times in zip(calls, samples, strict=True):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return [times[1:] for times in samples]


def measure_cases(
    cases: dict[str, Call], round_count: int, seconds: float
) -> dict[str, dict[str, list[float]]]:
    """The times of each case in each pattern, from interleaved rounds."""
    a = draw_normal(MATMUL_SIZE, MATMUL_SIZE)
    matmul = partial(np.matmul, a, a.copy(), out=a.copy())
    samples: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in cases}
    for _ in range(round_count):
        time.sleep(BLAS_SPIN_SECONDS)
        for name, call in cases.items():
            samples[name]["alone"] += time_alternating([call], seconds)[0]
        for name, call in cases.items():
            matmul_times, call_times = time_alternating([matmul, call], seconds)
            samples[name]["alternating"] += call_times
            samples[name]["matmul alternating"] += matmul_times
            samples[name]["matmul alone"] += time_alternating([matmul], seconds / 4)[0]
    return samples


def main() -> None:
    parser = create_base_parser(__doc__)
    parser.add_argument("--rounds", type=parse_positive_int, default=8)
    parser.add_argument("--seconds", type=float, default=0.08, help="per case, pattern and round")
    args = parser.parse_args()
    keep_freed_memory()
    setting = describe_environment(["numpy"]) | {"threads": fastexp.get_num_threads()}
    report = Report(setting, args.json)
    rows, bars = [], {}
    for name, samples in measure_cases(create_cases(), args.rounds, args.seconds).items():
        medians = {pattern: statistics.median(times) for pattern, times in samples.items()}
        means = {pattern: statistics.fmean(times) for pattern, times in samples.items()}
        report.add_record({"case": name, "median_seconds": medians, "mean_seconds": means})
        speeds = {
            "speed": medians["alone"] / medians["alternating"],
            "mean": means["alone"] / means["alternating"],
            "matmul speed": medians["matmul alone"] / medians["matmul alternating"],
        }
        bars[name] = speeds
        rows.append(
            {"case": name}
            | {pattern: format_duration(medians[pattern]) for pattern in ("alone", "alternating")}
            | {column: format_percent(speed) for column, speed in speeds.items()}
        )
    report.print_table(f"float32, alternating with a {MATMUL_SIZE}-square matmul", rows)
    if args.plot:
        plot_bars(args.plot, {"Alternating with a matmul": bars}, "fraction of the speed alone")
    report.finish()


if __name__ == "__main__":
    main()
