"""Time softmax, log_softmax and logsumexp against the baselines and a plain copy, in each layout.

Implementations write to a preallocated array where they can.
"""

import argparse
import itertools
import math
import statistics
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from harness import arrays, cli
from harness.arrays import TYPES
from harness.baselines import libraries
from harness.baselines.copy import create_copy_implementations
from harness.baselines.reductions import BASELINES
from harness.measurement.report import (
    Report,
    Row,
    compare_results,
    format_duration,
    format_percent,
    format_ratio,
    plot_bars,
)
from harness.references.reductions import REDUCTIONS
from harness.workloads import reductions


class Layout(NamedTuple):
    shape: tuple[int, ...]
    axis: int | None
    fortran: bool = False
    masked_logit: float | None = None  # replaces about half of the logits


LAYOUTS = {
    "rows": Layout((64, 1024), -1),
    "rows-masked": Layout((64, 1024), -1, masked_logit=-math.inf),
    "rows-1e9": Layout((64, 1024), -1, masked_logit=-1e9),
    "rows-100": Layout((1024, 100), -1),
    "vocabulary": Layout((1, 128256), -1),
    "vocabulary-8": Layout((8, 128256), -1),
    "classes-2": Layout((65536, 2), -1),
    "classes-10": Layout((65536, 10), -1),
    "classes-20": Layout((16384, 20), -1),
    "leading": Layout((512, 1024), 0),
    "narrow": Layout((65536, 3), 0),
    "middle": Layout((8, 21, 4096), 1),
    "fortran": Layout((500, 1000), -1, fortran=True),
    "whole": Layout((500, 1000), None),
    "whole-fortran": Layout((500, 1000), None, fortran=True),
    "tiny": Layout((10,), None),
    "large-rows": Layout((16384, 1024), -1),
    "large-classes": Layout((1600000, 10), -1),
    "large-middle": Layout((32, 21, 25000), 1),
    "large-whole": Layout((4096, 4096), None),
}


def measure_cases(report: Report, args: argparse.Namespace, threads: int) -> None:
    libraries.set_threads(threads, args.baselines)
    cases = list(itertools.product(args.types, args.function, args.layout))
    with ThreadPoolExecutor(threads) as pool:
        for dtype, name, label in tqdm(cases, f"{threads} threads", leave=False, disable=None):
            shape, axis, fortran, masked_logit = LAYOUTS[label]
            stored = arrays.create_normal(
                shape[::-1] if fortran else shape, TYPES[dtype], 0, args.offset
            )
            if masked_logit is not None:
                with np.errstate(over="ignore"):  # -1e9 is -inf in float16
                    stored[stored < 0] = masked_logit
            target = arrays.copy_aligned(stored, offset=args.offset)
            extra_implementations = (
                create_copy_implementations(stored, target, pool, threads)
                if label.startswith("large")
                else []
            )
            x, out = (stored.T, target.T) if fortran else (stored, target)
            results = reductions.benchmark_reduction(
                name, x, axis, out, args.baselines, threads, args.seconds, extra_implementations
            )
            limit = reductions.ERROR_LIMITS[dtype]
            results = report.check_results(f"{name}, {dtype}, {label}", results, limit)
            case = {"function": name, "type": dtype, "layout": label, "threads": threads}
            case |= {"shape": shape, "axis": axis, "size": x.size}
            report.add_record(case | compare_results(results, args.baselines))


def compute_throughputs(record: Row) -> dict[str, float]:
    return {name: record["size"] / r["seconds"] / 1e9 for name, r in record["results"].items()}


def format_throughput_rows(records: list[Row]) -> list[Row]:
    names = dict.fromkeys(name for record in records for name in record["results"])
    rows = []
    for record in records:
        rate = compute_throughputs(record)
        rows.append(
            {key: str(record[key]) for key in ("function", "type", "layout", "shape", "axis")}
            | {"time": format_duration(record["results"]["fastexp"]["seconds"])}
            | {name: f"{rate[name]:.3g}" if name in rate else "" for name in names}
            | {
                "of copy": format_percent(
                    rate["fastexp"] / rate["copy"] if "copy" in rate else None
                )
            }
            | {"speedup": format_ratio(record["speedup"])}
        )
    return rows


def format_summary_rows(records: list[Row]) -> list[Row]:
    rows = []
    for dtype in dict.fromkeys(record["type"] for record in records):
        if compared := [
            record for record in records if record["type"] == dtype and record["speedup"]
        ]:
            slowest = min(compared, key=lambda record: record["speedup"])
            mean = statistics.geometric_mean(record["speedup"] for record in compared)
            rows.append(
                {
                    "type": dtype,
                    "geometric mean": format_ratio(mean),
                    "minimum": format_ratio(slowest["speedup"]),
                }
                | {"in": f"{slowest['function']}, {slowest['layout']}"}
            )
    return rows


def main() -> None:
    parser = cli.create_timing_parser(
        __doc__, baseline_names=BASELINES, seconds=0.03, types=["float32"]
    )
    parser.add_argument("--function", nargs="+", choices=REDUCTIONS, default=REDUCTIONS)
    parser.add_argument("--layout", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    args = parser.parse_args()
    report = cli.start_report(args)
    for threads in args.threads:
        measure_cases(report, args, threads)
        records = [record for record in report.records if record["threads"] == threads]
        report.print_table(f"G elements/s, threads: {threads}", format_throughput_rows(records))
        report.print_table(
            f"Speedup over the best baseline, threads: {threads}", format_summary_rows(records)
        )
    if args.plot:
        panels: dict[str, dict[str, Row]] = {}
        for record in report.records:
            title = f"{record['function']}, {record['type']}, threads: {record['threads']}"
            panels.setdefault(title, {})[record["layout"]] = compute_throughputs(record)
        plot_bars(args.plot, panels, "G elements/s")
    report.finish()


if __name__ == "__main__":
    main()
