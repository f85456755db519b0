"""Find the cases with the lowest speedup, among random shapes that were not used in tuning.

Draws cases from a seed and ranks them by speedup over the best baseline, lowest first. Each
family's draws depend on the seed alone, so --family and --type repeat a part of a run.
"""

import argparse
import itertools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

from tqdm import tqdm

from harness import arrays, cli
from harness.arrays import TYPES
from harness.baselines import attention as attention_baselines
from harness.baselines import libraries
from harness.measurement.report import (
    Report,
    Row,
    compare_results,
    format_duration,
    format_ratio,
    plot_panels,
)
from harness.measurement.timing import Result, run_benchmark
from harness.references.elementwise import FUNCTIONS
from harness.references.reductions import REDUCTIONS
from harness.workloads import attention, attention_families, elementwise, reductions
from harness.workloads.attention import Problem, Shape

FRONT_ENDS = {"fastexp": "numpy", "fastexp.torch": "torch"}


@dataclass(frozen=True)
class AttentionCase:
    shape: Shape
    kind = "attention"
    error_limits = attention.ERROR_LIMITS

    def __str__(self) -> str:
        return str(self.shape)

    def run_benchmark(
        self, args: argparse.Namespace, dtype: str, threads: int
    ) -> dict[str, Result]:
        problem = Problem.create_random(self.shape, TYPES[dtype], args.offset)
        implementations = [problem.create_implementation()]
        if args.through_torch:
            implementations.append(attention_baselines.create_torch_adapter_implementation(problem))
        names = [name for name in args.baselines if name in attention_baselines.BASELINES]
        implementations += attention_baselines.create_implementations(problem, names, threads)
        return run_benchmark(implementations, problem.compute_error, args.seconds)


@dataclass(frozen=True)
class ElementwiseCase:
    function: str
    size: int
    kind = "elementwise"
    error_limits = elementwise.ERROR_LIMITS

    def __str__(self) -> str:
        return f"{self.size:,}"

    def run_benchmark(
        self, args: argparse.Namespace, dtype: str, threads: int
    ) -> dict[str, Result]:
        x = arrays.create_normal((self.size,), TYPES[dtype], offset=args.offset)
        out = arrays.copy_aligned(x, offset=args.offset)
        return elementwise.benchmark_function(
            self.function, x, out, args.baselines, threads, args.seconds
        )


@dataclass(frozen=True)
class ReductionCase:
    function: str
    shape: tuple[int, ...]
    axis: int | None
    kind = "reductions"
    error_limits = reductions.ERROR_LIMITS

    @classmethod
    def draw(cls, function: str, rng: Random) -> ReductionCase:
        log2_size = rng.uniform(4, 23)
        split_points = sorted(rng.uniform(0, log2_size) for _ in range(rng.choice([0, 1, 1, 1, 2])))
        edges = itertools.pairwise([0, *split_points, log2_size])
        shape = tuple(max(2, round(2 ** (high - low))) for low, high in edges)
        return cls(function, shape, rng.choice([-1, -1, rng.randrange(len(shape)), None]))

    def __str__(self) -> str:
        return f"{self.shape}, axis {self.axis}"

    def run_benchmark(
        self, args: argparse.Namespace, dtype: str, threads: int
    ) -> dict[str, Result]:
        x = arrays.create_normal(self.shape, TYPES[dtype], offset=args.offset)
        out = arrays.copy_aligned(x, offset=args.offset)
        return reductions.benchmark_reduction(
            self.function, x, self.axis, out, args.baselines, threads, args.seconds
        )


type Case = AttentionCase | ElementwiseCase | ReductionCase
KINDS = {
    "attention": list(attention_families.FAMILIES),
    "elementwise": list(FUNCTIONS),
    "reductions": list(REDUCTIONS),
}


def draw_cases(args: argparse.Namespace) -> Iterator[tuple[str, Case]]:
    for family in dict.fromkeys(f for name in args.family for f in KINDS.get(name, [name])):
        rng = Random(f"{args.seed} {family}")
        for _ in range(args.count):
            if family in FUNCTIONS:
                yield family, ElementwiseCase(family, round(2 ** rng.uniform(4, 24)))
            elif family in REDUCTIONS:
                yield family, ReductionCase.draw(family, rng)
            else:
                yield (
                    family,
                    AttentionCase(attention_families.draw_shape(family, rng, args.gflop * 1e9)),
                )


def measure_cases(report: Report, args: argparse.Namespace) -> None:
    runs = list(itertools.product(args.threads, draw_cases(args), args.types))
    for threads, (family, case), dtype in tqdm(runs, leave=False, disable=None):
        libraries.set_threads(threads, args.baselines + ["torch"] * args.through_torch)
        results = case.run_benchmark(args, dtype, threads)
        results = report.check_results(
            f"{family}, {case}, {dtype}", results, case.error_limits[dtype]
        )
        for fastexp_name in FRONT_ENDS.keys() & results.keys():
            record = {"kind": case.kind, "family": family, "case": str(case), "type": dtype}
            record |= {
                "through": FRONT_ENDS[fastexp_name],
                "seconds": results[fastexp_name].seconds,
            }
            baseline_names = [name for name in results if name not in FRONT_ENDS]
            report.add_record(
                record
                | {"threads": threads}
                | compare_results(results, baseline_names, fastexp_name)
            )


def format_ranked_row(record: Row) -> Row:
    return {key: record[key] for key in ("family", "case", "type", "threads", "through")} | {
        "time": format_duration(record["seconds"]),
        "best baseline": record["best_baseline"] or "",
        "speedup": format_ratio(record["speedup"]),
    }


def format_summary_rows(ranked: list[Row]) -> list[Row]:
    groups: dict[tuple[str, str, str], list[Row]] = {}
    for record in ranked:
        groups.setdefault((record["kind"], record["type"], record["through"]), []).append(record)
    return [
        {"kind": kind, "type": dtype, "through": front_end, "cases": len(group)}
        | {
            "geometric mean": format_ratio(
                statistics.geometric_mean(record["speedup"] for record in group)
            )
        }
        | {"worst": format_ratio(group[0]["speedup"])}
        | {"worst case": "{family}: {case}; threads: {threads}".format(**group[0])}
        for (kind, dtype, front_end), group in sorted(groups.items())
    ]


def plot_speedups(args: argparse.Namespace, ranked: list[Row]) -> None:
    def draw_type(axes: Any, dtype: str) -> None:
        for threads in args.threads:
            selected = [r for r in ranked if (r["type"], r["threads"]) == (dtype, threads)]
            speedups, families = (
                [record[key] for record in selected] for key in ("speedup", "family")
            )
            axes.plot(speedups, families, "o", alpha=0.6, label=f"threads: {threads}")
        axes.axvline(1, color="black")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xlabel("speedup over the best baseline")

    plot_panels(args.plot, args.types, draw_type)


def main() -> None:
    parser = cli.create_timing_parser(
        __doc__, baseline_names=libraries.BASELINES, seconds=0.02, types=("float32", "bfloat16")
    )
    add = parser.add_argument
    families = [*KINDS, *itertools.chain(*KINDS.values())]
    add("--seed", type=int, default=0)
    add("--family", nargs="+", choices=families, default=list(KINDS), metavar="NAME",
        help=f"any of: {', '.join(families)}")  # fmt: skip
    add("--count", type=cli.parse_positive_int, default=1, help="cases of each family")
    add("--gflop", type=cli.parse_positive_int, default=4, help="the maximum for an attention case")
    add(
        "--through-torch",
        action=argparse.BooleanOptionalAction,
        default=bool(libraries.filter_installed(["torch"])),
        help="time attention through fastexp.torch as well",
    )
    args = parser.parse_args()

    report = cli.start_report(args)
    measure_cases(report, args)
    ranked = sorted(
        (r for r in report.records if r["speedup"]), key=lambda record: record["speedup"]
    )
    without_baseline = [record for record in report.records if not record["speedup"]]
    report.print_table(
        "Worst first", [format_ranked_row(record) for record in ranked + without_baseline]
    )
    report.print_table("Speedup over the best baseline", format_summary_rows(ranked))
    if args.plot:
        plot_speedups(args, ranked)
    report.finish()


if __name__ == "__main__":
    main()
