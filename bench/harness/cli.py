"""The options that every timing script takes."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import fastexp

from .arrays import TYPES
from .baselines import libraries
from .measurement import hardware
from .measurement.memory import keep_freed_memory
from .measurement.report import Report


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def create_base_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results as JSON")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="plot them (.png, .svg, .pdf)")
    return parser


def create_timing_parser(
    description: str | None,
    *,
    baseline_names: Sequence[str],
    seconds: float,
    types: Sequence[str] = tuple(TYPES),
    threads: Sequence[int] = (1, 2),
) -> argparse.ArgumentParser:
    """A parser with the given defaults. Pass the parsed arguments to `start_report`."""
    parser = create_base_parser(description)
    add = parser.add_argument
    add("--backend", choices=fastexp.backends(), help="avx2 caps the baselines too")
    if types:
        add("--type", nargs="+", choices=TYPES, default=types, dest="types")
    add("--threads", nargs="+", type=parse_positive_int, default=threads, metavar="N")
    add(
        "--peers",
        dest="baselines",
        nargs="*",
        choices=baseline_names,
        default=libraries.filter_installed(baseline_names),
        help="the baselines: by default all that are installed; with no name, none",
    )
    add("--seconds", type=float, default=seconds, help="per implementation and case")
    add(
        "--offset",
        type=int,
        choices=range(0, 64, 16),
        default=0,
        help="bytes from a cache line's start to each input's; large numpy arrays often have 16",
    )
    return parser


def start_report(args: argparse.Namespace) -> Report:
    """Configure the process from `args`, and start a report that describes the hardware."""
    if missing := sorted(set(args.baselines) - set(libraries.filter_installed(args.baselines))):
        raise SystemExit(f"--peers: not installed: {', '.join(missing)}")
    if args.seconds <= 0:
        raise SystemExit("--seconds must be positive")
    if args.backend:
        fastexp.set_backend(args.backend)
    notes = {}
    if fastexp.get_backend() == "avx2" and "avx512" in fastexp.backends():
        capped = libraries.cap_to_avx2(args.baselines)
        skipped = [name for name in args.baselines if name not in capped]
        notes["baselines"] = (
            f"capped to AVX2; skipped, as they cannot be capped: {', '.join(skipped) or '-'}"
        )
        args.baselines = capped
    keep_freed_memory()
    return Report(hardware.describe_environment(args.baselines) | notes, args.json)
