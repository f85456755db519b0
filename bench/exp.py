"""Time exp, fexp_u20 and the activations against the baselines and a plain copy.

All write to a preallocated array. With PyTorch installed, fexp_u20 is also compared with
PyTorch's own, compiled from its headers: for AVX-512, or with --backend avx2 for AVX2.
With the mkl wheel installed, both are compared with MKL's AVX2 kernels on one thread.
"""

import argparse
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from tqdm import tqdm

from harness import arrays, cli
from harness.arrays import TYPES
from harness.baselines import libraries
from harness.baselines.copy import create_copy_implementations
from harness.baselines.elementwise import BASELINES, TORCH_FEXP
from harness.measurement.report import (
    Report,
    Row,
    compare_results,
    format_duration,
    format_percent,
    format_ratio,
    plot_panels,
)
from harness.references.elementwise import FUNCTIONS
from harness.workloads import elementwise

EXP_SIZES = (16, 1024, 4096, 65536, 2**20, 2**24)
ACTIVATION_SIZES = (16, 65536, 2**24)
MIN_THREADED_SIZE = 65536  # by default, smaller sizes are timed with the first thread count alone


def generate_cases(args: argparse.Namespace, threads: int) -> Iterator[tuple[str, str, str, int]]:
    """Each function's name, input type, result type and size."""
    for name, result_type in itertools.product(args.function, args.types):
        sizes = args.size or (EXP_SIZES if "exp" in name else ACTIVATION_SIZES)
        if not args.size and threads != args.threads[0]:
            sizes = [size for size in sizes if size >= MIN_THREADED_SIZE]
        fused = name == "fexp_u20" and TYPES[result_type].itemsize == 2
        for input_type, size in itertools.product([result_type] + ["float32"] * fused, sizes):
            yield name, input_type, result_type, size


def measure_cases(report: Report, args: argparse.Namespace, threads: int) -> None:
    libraries.set_threads(threads, args.baselines)
    progress = tqdm(
        list(generate_cases(args, threads)), f"{threads} threads", leave=False, disable=None
    )
    with ThreadPoolExecutor(threads) as pool:
        for name, input_type, result_type, size in progress:
            x = arrays.create_normal((size,), TYPES[input_type], offset=args.offset)
            if args.input == "wide":
                x *= 100
            elif args.input == "masked":
                x[x < 0] = -np.inf
            out = arrays.copy_aligned(np.zeros(size, TYPES[result_type]), offset=args.offset)
            results = elementwise.benchmark_function(
                name,
                x,
                out,
                args.baselines,
                threads,
                args.seconds,
                create_copy_implementations(x, out, pool, threads),
            )
            types = " -> ".join(dict.fromkeys([input_type, result_type]))
            limit = elementwise.ERROR_LIMITS[result_type]
            results = report.check_results(f"{name}, {types}, {size}", results, limit)
            case = {"function": name, "type": types, "size": size, "threads": threads}
            report.add_record(case | compare_results(results, [*args.baselines, TORCH_FEXP]))


def get_seconds(record: Row) -> dict[str, float]:
    return {name: result["seconds"] for name, result in record["results"].items()}


def format_throughput_rows(records: list[Row]) -> list[Row]:
    names = dict.fromkeys(name for record in records for name in record["results"])
    rows = []
    for record in records:
        seconds, size = get_seconds(record), record["size"]
        rows.append(
            {"function": record["function"], "type": record["type"], "size": f"{size:,}"}
            | {"time": format_duration(seconds["fastexp"])}
            | {n: f"{size / seconds[n] / 1e9:.3g}" if n in seconds else "" for n in names}
            | {
                "of copy": format_percent(
                    seconds["copy"] / seconds["fastexp"] if "copy" in seconds else None
                )
            }
            | {"speedup": format_ratio(record["speedup"])}
        )
    return rows


def format_kernel_rows(records: list[Row]) -> list[Row]:
    """Both fexp_u20 loops without the call overhead, estimated as the smallest case's time."""
    # A call costs more from 500 elements on, where numpy begins to release the GIL.
    compared = [
        record for record in records if TORCH_FEXP in record["results"] and record["size"] > 500
    ]
    compared.sort(key=lambda record: record["size"])
    rows = []
    for record in compared[1:]:
        size = record["size"] - compared[0]["size"]
        total_seconds, overhead = get_seconds(record), get_seconds(compared[0])
        fastexp_rate, torch_rate = (
            size / (total_seconds[name] - overhead[name]) for name in ("fastexp", TORCH_FEXP)
        )
        rows.append(
            {"size": f"{record['size']:,}", "for": record["results"][TORCH_FEXP]["variant"]}
            | {"fastexp": f"{fastexp_rate / 1e9:.3g}", TORCH_FEXP: f"{torch_rate / 1e9:.3g}"}
            | {"speedup": format_ratio(fastexp_rate / torch_rate)}
        )
    return rows


def plot_throughput(args: argparse.Namespace, records: list[Row]) -> None:
    panels: dict[str, list[Row]] = {}
    for record in records:
        if record["threads"] == args.threads[0]:
            panels.setdefault(f"{record['function']}, {record['type']}", []).append(record)
    names = list(dict.fromkeys(name for record in records for name in record["results"]))

    def draw(axes: Any, title: str) -> None:
        for color, name in enumerate(names):
            if present := [record for record in panels[title] if name in record["results"]]:
                sizes = [record["size"] for record in present]
                rates = [record["size"] / get_seconds(record)[name] / 1e9 for record in present]
                axes.plot(sizes, rates, ":" if name == "copy" else "o-", c=f"C{color}", label=name)
        axes.set(
            xscale="log", xlabel="elements", ylabel=f"G elements/s, threads: {args.threads[0]}"
        )
        # In cache, the copy's rate would dominate the y axis.
        function_rates = [
            r["size"] / t for r in panels[title] for n, t in get_seconds(r).items() if n != "copy"
        ]
        axes.set_ylim(0, 1.3 * max(function_rates) / 1e9)

    plot_panels(args.plot, list(panels), draw)


def main() -> None:
    parser = cli.create_timing_parser(__doc__, baseline_names=BASELINES, seconds=0.02)
    parser.add_argument("--function", nargs="+", choices=FUNCTIONS, default=list(FUNCTIONS))
    parser.add_argument(
        "--size", nargs="+", type=cli.parse_positive_int, help="default: 16 to 16M elements"
    )
    parser.add_argument(
        "--input",
        choices=("normal", "wide", "masked"),
        default="normal",
        help="wide is 100 times normal; masked has -inf for each negative element",
    )
    args = parser.parse_args()
    report = cli.start_report(args)
    for threads in args.threads:
        measure_cases(report, args, threads)
        records = [record for record in report.records if record["threads"] == threads]
        report.print_table(f"G elements/s, threads: {threads}", format_throughput_rows(records))
        report.print_table(
            "fexp_u20 without call overhead, G elements/s", format_kernel_rows(records)
        )
    if args.plot:
        plot_throughput(args, report.records)
    report.finish()


if __name__ == "__main__":
    main()
