"""Time training through fastexp.torch against PyTorch, and check each result.

It needs `pip install ".[bench,transformers]"`. GFLOP/s count seven GEMMs over the visible keys.
Errors are relative RMS errors against float64, with each implementation's own dropout mask.

suites:
  models   forward plus backward on four shapes from real models
  random   the same on shapes drawn from --seed
  step     a whole fine-tuning step of all-MiniLM-L6-v2, which it downloads from Hugging Face
  memory   the peak memory of forward plus backward on one long head, in the modes without dropout
"""

import argparse
import itertools
import statistics
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

import numpy as np
import torch

import fastexp.torch
from harness import cli
from harness.arrays import TYPES
from harness.baselines import libraries
from harness.measurement import limits
from harness.measurement.memory import measure_peak_memory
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
from harness.references.metrics import compute_relative_rms_error
from harness.workloads.attention import ERROR_LIMITS, Shape
from harness.workloads.attention_families import draw_shape
from harness.workloads.training import FLOPS_PER_FORWARD_FLOP, Attention, TrainingProblem

STOCK = "torch"
FUNCTIONS: dict[str, Attention] = {
    "fastexp": fastexp.torch.scaled_dot_product_attention,
    STOCK: torch.nn.functional.scaled_dot_product_attention,
}
SUITES = "models", "random", "step", "memory"
MODES = {"float32": ("float32", 0.0), "dropout": ("float32", 0.1), "bfloat16": ("bfloat16", 0.0)}
MODEL_SHAPES = [
    Shape(1, 32, 8, 1024, 1024, 128, causal=True),
    Shape(1, 12, 12, 1500, 1500, 64),
    Shape(16, 12, 12, 128, 128, 64),
    Shape(4, 9, 3, 512, 512, 64, causal=True),
]
FAMILIES = "vision", "prefill", "cross", "image-windows", "short-prompt", "odd-sizes", "tiny-heads"
MINILM, STEP_BATCH_SIZE = "sentence-transformers/all-MiniLM-L6-v2", 4
STEP_ERROR_LIMIT = 1e-3
MEMORY_HEAD_SIZE, MEMORY_CHECKED_ROWS = 64, 16


def list_shapes(suite: str, args: argparse.Namespace) -> list[Shape]:
    if suite == "models":
        return MODEL_SHAPES[: args.count]
    rng, max_flops = Random(args.seed), args.max_gflop * 1e9 / FLOPS_PER_FORWARD_FLOP
    families = itertools.islice(itertools.cycle(FAMILIES), args.count or len(FAMILIES))
    return [draw_shape(family, rng, max_flops) for family in families]


def measure_shape(
    report: Report, args: argparse.Namespace, shape: Shape, hardware_limits: limits.Limits
) -> list[Row]:
    """A record for each mode. The modes are interleaved, so that their times are comparable."""
    names, implementations = ["fastexp", *args.baselines], []
    for mode in args.modes:
        dtype, dropout_p = MODES[mode]
        problem = TrainingProblem.create_random(shape, TYPES[dtype], dropout_p, args.offset)
        implementations += [
            problem.create_implementation(f"{name} {mode}", FUNCTIONS[name]) for name in names
        ]
    all_results = run_benchmark(implementations, lambda _: np.nan, args.seconds)
    hardware_limits.measure_peaks()
    peak = hardware_limits.get_peak(fastexp.get_backend(), "fma", TYPES["float32"])

    records = []
    for mode in args.modes:
        results = {name: all_results[f"{name} {mode}"] for name in names}
        results = report.check_results(f"{shape}, {mode}", results, ERROR_LIMITS[MODES[mode][0]])
        rate = FLOPS_PER_FORWARD_FLOP * shape.flops / results["fastexp"].seconds
        record = {"case": str(shape), "mode": mode, "gflops": rate / 1e9}
        record["utilization"] = rate / peak[1] if peak else None
        if mode == "dropout" and (base := all_results.get("fastexp float32")):
            record["dropout_cost"] = results["fastexp"].seconds / base.seconds - 1
        records.append(record | compare_results(results, args.baselines))
    return records


def measure_step(report: Report, args: argparse.Namespace) -> Row:
    """Dropout masks differ, so the error is that of the gradients with dropout off."""
    import transformers

    import fastexp.transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    fastexp.transformers.register()
    torch.manual_seed(0)
    ids = torch.randint(1000, 30000, (STEP_BATCH_SIZE, args.tokens))
    labels = torch.arange(STEP_BATCH_SIZE) % 2

    def prepare_step(attention: str) -> tuple[Callable[[], None], Any]:
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            MINILM, attn_implementation=attention
        )
        model.eval()(ids, labels=labels).loss.backward()
        gradients = torch.cat([x.grad.ravel() for x in model.parameters()]).double().numpy()
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-5, fused=True)

        def run_step() -> None:
            optimizer.zero_grad()
            model(ids, labels=labels).loss.backward()
            optimizer.step()

        return run_step, gradients

    (run_fastexp, gradients), (run_stock, expected) = map(prepare_step, ("fastexp", "sdpa"))
    implementations = [Implementation("fastexp", run_fastexp, lambda _: gradients)]
    if args.baselines:
        implementations.append(Implementation(STOCK, run_stock, lambda _: expected))
    compute_error = partial(compute_relative_rms_error, expected)
    results = run_benchmark(implementations, compute_error, 10 * args.seconds)
    case = f"all-MiniLM-L6-v2, {STEP_BATCH_SIZE} x {args.tokens}"
    report.check_error(case, results["fastexp"], STEP_ERROR_LIMIT)
    return {"case": case, "mode": "dropout"} | compare_results(results, args.baselines)


def measure_memory(report: Report, args: argparse.Namespace, dtype: str, name: str) -> Row:
    """The error is that of dq's last rows, which depend on no other query."""

    def create_problem(length: int) -> TrainingProblem:
        shape = Shape(1, 1, 1, length, length, MEMORY_HEAD_SIZE)
        return TrainingProblem.create_random(shape, TYPES[dtype], 0.0, args.offset)

    create_problem(64).run(FUNCTIONS[name])  # autograd's first call imports modules
    problem = create_problem(args.memory_length)
    results, peak = measure_peak_memory(partial(problem.run, FUNCTIONS[name]))
    q, k, v = (x.double() for x in problem.operands)
    rows = ..., slice(-MEMORY_CHECKED_ROWS, None), slice(None)
    [dq] = torch.autograd.grad(FUNCTIONS[STOCK](q[rows], k, v), q, problem.dout[rows].double())
    error = compute_relative_rms_error(dq[rows].numpy(), results[1][rows].double().numpy())
    case = str(problem.shape)
    report.check_results(case, {name: Result("", np.nan, error, peak)}, ERROR_LIMITS[dtype])
    return {
        "case": case,
        "mode": dtype,
        "implementation": name,
        "peak MB": None if peak is None else round(peak / 1e6, 1),
        "out and gradients MB": round(sum(x.nbytes for x in results) / 1e6, 1),
        "error": f"{error:.1e}",
    }


def format_row(record: Row) -> Row:
    results = record["results"]
    return {
        "case": record["case"],
        "mode": record["mode"],
        **{name: format_duration(result["seconds"]) for name, result in results.items()},
        "speedup": format_ratio(record["speedup"]),
        "GFLOP/s": f"{record['gflops']:.4g}" if "gflops" in record else "",
        "of FMA peak": format_percent(record.get("utilization")),
        "dropout's cost": format_percent(record.get("dropout_cost")),
        **{f"{name}'s error": f"{result['error']:.1e}" for name, result in results.items()},
    }


def summarize_speedups(records: list[Row]) -> list[Row]:
    rows = []
    for mode in MODES:
        if speedups := [r["speedup"] for r in records if r["mode"] == mode and r["speedup"]]:
            mean = statistics.geometric_mean(speedups)
            rows.append(
                {"mode": mode, "geometric mean": format_ratio(mean)}
                | {"lowest": format_ratio(min(speedups))}
            )
    return rows


def run_suite(report: Report, args: argparse.Namespace, suite: str, threads: int) -> None:
    if suite == "memory":
        dtypes = [MODES[mode][0] for mode in args.modes if not MODES[mode][1]]
        cases = itertools.product(dtypes, ["fastexp", *args.baselines])
        records = [measure_memory(report, args, *case) for case in cases]
    elif suite == "step":
        records = [measure_step(report, args)]
    else:
        hardware_limits = limits.Limits(threads)
        records = [
            record
            for shape in list_shapes(suite, args)
            for record in measure_shape(report, args, shape, hardware_limits)
        ]
        report.add_setting({f"limits, {suite}, threads: {threads}": str(hardware_limits)})
    for record in records:
        report.add_record(record | {"suite": suite, "threads": threads})
    title = f"{suite}; threads: {threads}"
    report.print_table(title, records if suite == "memory" else list(map(format_row, records)))
    if suite in ("models", "random"):
        report.print_table(f"{title}; speedups", summarize_speedups(records))


def main() -> None:
    parser = cli.create_timing_parser(
        __doc__, baseline_names=[STOCK], seconds=1, types=(), threads=[torch.get_num_threads()]
    )
    add, positive_int = parser.add_argument, cli.parse_positive_int
    add("--suite", nargs="+", choices=SUITES, default=SUITES)
    add("--mode", nargs="+", choices=MODES, default=list(MODES), dest="modes",
        help="dropout is float32 with dropout_p=0.1")  # fmt: skip
    add("--seed", type=int, default=0, help="of the random shapes")
    add("--count", type=positive_int, metavar="N", help="shapes in each of the first two suites")
    add("--max-gflop", type=float, default=30, metavar="X", help="of a random shape")
    add("--tokens", type=positive_int, default=512, metavar="N", help="in each sequence of a step")
    add("--memory-length", type=positive_int, default=32768, metavar="N")
    args = parser.parse_args()

    report = cli.start_report(args)
    for threads, suite in itertools.product(args.threads, args.suite):
        libraries.set_threads(threads, [STOCK])
        run_suite(report, args, suite, threads)
    if args.plot:
        panels: dict[str, dict[str, Row]] = {}
        for record in report.records:
            if record.get("speedup"):
                panel = panels.setdefault(f"{record['mode']}, threads: {record['threads']}", {})
                panel[record["case"]] = {"fastexp": record["speedup"], STOCK: 1}
        plot_bars(args.plot, panels, "speed relative to PyTorch")
    report.finish()


if __name__ == "__main__":
    main()
