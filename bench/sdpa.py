"""Time attention against the baselines and the hardware's limits, and check each result.

Shapes read: batch, query heads/key heads, queries x keys, head size. FLOPs count visible keys only.
"Of limit" is the fraction of the arithmetic peak or, where that is larger, of the memory bandwidth
(which a cache can exceed). The error is relative to float64 (long double for float64 input), on
sampled rows. Extra memory is the first call's peak less its output; a library that caches its
workspace shows it in the first case only.

suites:
  default                   four shapes from real models, in about a minute
  models, lengths           PyTorch's two published tables (best with --gain; see --max-length)
  prefill, decode, memory   more shapes of those kinds
  options, varlen, paged    each feature against the same work without it
"""

import argparse
import itertools
import re
from dataclasses import asdict, replace
from typing import Any

import numpy as np

import fastexp
from fastexp._fastexp import lib
from harness import cli
from harness.arrays import TYPES
from harness.baselines import attention as attention_baselines
from harness.baselines import libraries
from harness.measurement import limits
from harness.measurement.report import (
    Report,
    Row,
    compare_results,
    format_duration,
    format_percent,
    format_ratio,
    plot_bars,
)
from harness.measurement.timing import Implementation, Result, run_benchmark
from harness.workloads.attention import ERROR_LIMITS, FAST_ERROR_LIMIT, Problem, Shape
from harness.workloads.attention_suites import JOBS, SHAPES

FAST, ACCURATE = "fastexp fast", "fastexp accurate exp"


def parse_shape(text: str) -> Shape:
    match = re.fullmatch(r"((?:[1-9]\d*,){5,6}[1-9]\d*)(,causal)?(?:,window=(\d+))?(,BLHD)?", text)
    if not match:
        raise argparse.ArgumentTypeError(
            "expected B,Hq,Hkv,Lq,Lk,D[,Dv][,causal][,window=W][,BLHD]"
        )
    sizes, causal, window, transposed = match.groups()
    numbers: list[Any] = [int(size) for size in sizes.split(",")]
    shape = replace(
        Shape(*numbers),
        causal=bool(causal or window),
        window=int(window or 0),
        transposed=bool(transposed),
    )
    if shape.q_heads % shape.kv_heads:
        raise argparse.ArgumentTypeError("Hkv must divide Hq")
    if shape.causal and shape.queries > shape.keys:
        raise argparse.ArgumentTypeError("a causal shape needs Lq <= Lk")
    return shape


def create_accurate_exp_implementation(problem: Problem) -> Implementation:
    """16-bit attention with the accurate exp in place of fexp_u20."""
    implementation = problem.create_implementation(ACCURATE)

    def call() -> Any:
        lib.fx_force_accurate_exp(1)
        try:
            return implementation.call()
        finally:
            lib.fx_force_accurate_exp(0)

    return replace(implementation, call=call)


def benchmark_shape(
    report: Report, args: argparse.Namespace, problem: Problem, threads: int
) -> dict[str, Result]:
    dtype = problem.q.dtype
    implementations = [problem.create_implementation()]
    if args.fast and dtype.name in ("float32", "float16"):
        implementations.append(problem.create_implementation(FAST, precision="fast"))
    if args.gain and dtype.itemsize == 2:
        implementations.append(create_accurate_exp_implementation(problem))
    implementations += attention_baselines.create_implementations(problem, args.baselines, threads)
    results = run_benchmark(
        implementations, problem.compute_error, args.seconds, measure_memory=True
    )

    case, fast = f"{problem.shape}, {dtype.name}", results.pop(FAST, None)
    results = report.check_results(case, results, ERROR_LIMITS[dtype.name])
    if fast:
        report.check_error(f"{case}: {FAST}", fast, FAST_ERROR_LIMIT)
        results = {"fastexp": results["fastexp"], FAST: fast} | results
    return results


def find_nearest_limit(
    hardware_limits: limits.Limits, problem: Problem, name: str, seconds: float
) -> tuple[str, float | None]:
    """The hardware limit with the highest utilization at `seconds` per call, and that fraction."""
    shape, dtype = problem.shape, problem.q.dtype
    instruction = "int16" if name == FAST else "bf16" if dtype.name == "bfloat16" else "fma"
    peak = hardware_limits.get_peak(fastexp.get_backend(), instruction, dtype)
    if peak is None:
        return "", None
    utilizations = {
        peak[0]: shape.flops / seconds / peak[1],
        "memory": shape.cache_elements * dtype.itemsize / seconds / hardware_limits.bandwidth,
    }
    return max(utilizations.items(), key=lambda item: item[1])


def run_shape(
    report: Report,
    args: argparse.Namespace,
    hardware_limits: limits.Limits,
    problem: Problem,
    threads: int,
) -> None:
    shape, results = problem.shape, benchmark_shape(report, args, problem, threads)
    hardware_limits.measure_peaks()
    record = {"shape": str(shape), "type": problem.q.dtype.name, "threads": threads}
    compared = compare_results(results, args.baselines)
    best = results.get(compared["best_baseline"])
    rows = []
    for name, result in results.items():
        limit, utilization = find_nearest_limit(hardware_limits, problem, name, result.seconds)
        gflops, extra = shape.flops / result.seconds / 1e9, result.extra_bytes
        compared["results"][name] |= {"gflops": gflops, "limit": limit, "utilization": utilization}
        rows.append(
            {
                "implementation": f"{name} ({result.variant})" if result.variant else name,
                "time": format_duration(result.seconds),
                "GFLOP/s": f"{gflops:.4g}",
                "of limit": f"{format_percent(utilization)} {limit}",
                "speedup": format_ratio(best.seconds / result.seconds if best else None),
                "error": f"{result.error:.1e}",
                "extra MB": "" if extra is None else f"{extra / 1e6:.1f}",
            }
        )
    report.add_record(record | compared)
    report.print_table("{shape}; {type}; threads: {threads}".format(**record), rows)


def run_jobs(
    report: Report, args: argparse.Namespace, suite: str, dtype: str, threads: int
) -> None:
    for job in JOBS[suite](TYPES[dtype], args.offset):
        # Each has its own check. The budget is larger, since a few percent matter here.
        results = run_benchmark(job.implementations, lambda _: np.nan, 4 * args.seconds)
        baseline, rows = results[job.implementations[0].name].seconds, []
        for name, result in results.items():
            report.check_error(f"{job.title}, {dtype}: {name}", result, ERROR_LIMITS[dtype])
            rows.append(
                {"with": name, "time": format_duration(result.seconds)}
                | {"speedup": format_ratio(baseline / result.seconds)}
                | {"time change": f"{result.seconds / baseline - 1:+.0%}"}
                | {"error": f"{result.error:.1e}"}
            )
        record = {"job": job.title, "type": dtype, "threads": threads}
        report.add_record(
            record | {"results": {name: asdict(result) for name, result in results.items()}}
        )
        report.print_table(f"{job.title}; {dtype}; threads: {threads}", rows)


def format_summary_row(record: Row, args: argparse.Namespace) -> Row:
    results = record["results"]
    fastexp_result = results["fastexp"]

    def compute_speedup(name: str | None, reference_name: str | None) -> float | None:
        are_present = name in results and reference_name in results
        return (
            results[reference_name]["seconds"] / results[name]["seconds"] if are_present else None
        )

    row = {key: record[key] for key in ("shape", "type", "threads")} | {
        "time": format_duration(fastexp_result["seconds"]),
        "GFLOP/s": f"{fastexp_result['gflops']:.4g}",
        "of limit": f"{format_percent(fastexp_result['utilization'])} {fastexp_result['limit']}",
        "best baseline": record["best_baseline"] or "",
        "speedup": format_ratio(record["speedup"]),
    }
    if "torch" in args.baselines:
        row["over torch"] = format_ratio(compute_speedup("fastexp", "torch"))
    if args.fast:
        row["speedup if fast"] = format_ratio(compute_speedup(FAST, record["best_baseline"]))
    if args.gain:
        gain = compute_speedup("fastexp", ACCURATE)
        row["fexp_u20 gains"] = "" if gain is None else f"{gain - 1:+.1%}"
    return row


def plot_speedups(args: argparse.Namespace, records: list[Row]) -> None:
    """Each implementation's speedup over the best baseline, or over the first in its job."""
    panels: dict[str, dict[str, Row]] = {}
    for record in records:
        results = record["results"]
        baseline_seconds = results[record.get("best_baseline") or next(iter(results))]["seconds"]
        panel = panels.setdefault(f"{record['type']}, threads: {record['threads']}", {})
        speedups = {name: baseline_seconds / result["seconds"] for name, result in results.items()}
        panel[record.get("shape") or record["job"]] = speedups
    plot_bars(args.plot, panels, "speedup over the best baseline")


def main() -> None:
    parser = cli.create_timing_parser(
        __doc__,
        baseline_names=list(attention_baselines.BASELINES),
        seconds=0.2,
        types=("float32", "bfloat16", "float16"),
        threads=[fastexp.get_num_threads()],
    )
    add = parser.add_argument
    add("--suite", nargs="+", choices=[*SHAPES, *JOBS], default=[])
    add("--shape", nargs="+", type=parse_shape, default=[], metavar="B,Hq,Hkv,Lq,Lk,D",
        help="each may continue with ,Dv ,causal ,window=W ,BLHD in that order")  # fmt: skip
    add(
        "--max-length",
        type=cli.parse_positive_int,
        metavar="N",
        help="skip shapes with more queries",
    )
    add("--fast", action="store_true", help='time precision="fast" too')
    add("--gain", action="store_true", help="measure what fexp_u20 gains over the accurate exp")
    args = parser.parse_args()

    suites = args.suite or ([] if args.shape else ["default"])
    shapes = dict.fromkeys([*(s for suite in suites for s in SHAPES.get(suite, [])), *args.shape])
    selected_shapes = [
        shape for shape in shapes if shape.queries <= (args.max_length or shape.queries)
    ]
    report = cli.start_report(args)
    for threads in args.threads:
        libraries.set_threads(threads, args.baselines)
        if selected_shapes:
            hardware_limits = limits.Limits(threads)
            for dtype, shape in itertools.product(args.types, selected_shapes):
                problem = Problem.create_random(shape, TYPES[dtype], args.offset)
                run_shape(report, args, hardware_limits, problem, threads)
            print()
            report.add_setting({f"limits, threads: {threads}": str(hardware_limits)})
        for suite, dtype in itertools.product(suites, args.types):
            if suite in JOBS:
                run_jobs(report, args, suite, dtype, threads)
    report.print_table(
        "fastexp", [format_summary_row(r, args) for r in report.records if "shape" in r]
    )
    if args.plot:
        plot_speedups(args, report.records)
    report.finish()


if __name__ == "__main__":
    main()
