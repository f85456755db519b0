"""Results as Markdown tables, JSON and a plot."""

import json
import math
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tabulate import tabulate

from .hardware import get_external_cpu_seconds
from .timing import Result

type Row = dict[str, Any]


def format_duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size:
            return f"{seconds / size:.4g} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def format_ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def format_percent(value: float | None) -> str:
    return "" if value is None else f"{value:.0%}"


def find_best_baseline(results: Mapping[str, Result], baselines: Iterable[str]) -> str | None:
    present = [name for name in baselines if name in results]
    return min(present, key=lambda name: results[name].seconds, default=None)


def compare_results(
    results: Mapping[str, Result], baselines: Iterable[str], fastexp_name: str = "fastexp"
) -> Row:
    """The fields common to all records: the results, the fastest baseline and the speedup."""
    best = find_best_baseline(results, baselines)
    return {
        "best_baseline": best,
        "speedup": results[best].seconds / results[fastexp_name].seconds if best else None,
        "results": {name: asdict(result) for name, result in results.items()},
    }


class Report:
    """Prints tables, and writes their records to a JSON file incrementally."""

    def __init__(self, setting: Mapping[str, Any], json_path: Path | None) -> None:
        self.setting: dict[str, Any] = {}
        self.records: list[Row] = []
        self.failures: list[str] = []
        self._json_path = json_path
        self._start, self._external_cpu_at_start = time.monotonic(), get_external_cpu_seconds()
        self.add_setting({"command": shlex.join(sys.argv), **setting})

    def add_setting(self, values: Mapping[str, Any]) -> None:
        self.setting |= values
        for key, value in values.items():
            print(f"{key}: {value}", flush=True)

    def add_record(self, record: Row) -> None:
        self.records.append(record)
        self._save()

    def _save(self) -> None:
        if self._json_path:
            document = {"setting": self.setting, "records": self.records}
            # Strict JSON has no NaN or infinity, so they become strings.
            strict = json.loads(json.dumps(document), parse_constant=str)
            self._json_path.write_text(json.dumps(strict, indent=1) + "\n")

    def print_table(self, title: str, rows: Sequence[Row]) -> None:
        if rows:
            text = tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)
            print(f"\n{title}\n\n{text}", flush=True)

    def check_error(self, case: str, result: Result, limit: float) -> None:
        """Make `finish` fail if the error of `result`, one of fastexp's, exceeds `limit`."""
        if not result.error <= limit:
            self.failures.append(f"{case} is wrong, with an error of {result.error:.3g}")

    def check_results(
        self, case: str, results: Mapping[str, Result], limit: float
    ) -> dict[str, Result]:
        """Drop the baselines whose error exceeds `limit`. If fastexp's does, the run fails."""
        kept = {}
        for name, result in results.items():
            if name.startswith("fastexp"):
                self.check_error(f"{case}: {name}", result, limit)
            elif not result.error <= limit:
                print(
                    f"{case}: {name} is excluded, with an error of {result.error:.3g}",
                    file=sys.stderr,
                )
                continue
            kept[name] = result
        return kept

    def finish(self) -> None:
        load = (get_external_cpu_seconds() - self._external_cpu_at_start) / (
            time.monotonic() - self._start
        )
        print()
        self.add_setting({"cores busy with other work": f"{max(load, 0):.2f}"})
        self._save()
        if self.failures:
            raise SystemExit("\n".join(self.failures))


def plot_panels(path: Path, titles: Sequence[str], draw: Callable[[Any, str], None]) -> None:
    """Save a grid of panels; `draw(axes, title)` fills each."""
    from matplotlib.figure import Figure

    columns = max(1, min(len(titles), 2 if len(titles) <= 4 else 4))
    rows = max(1, math.ceil(len(titles) / columns))
    figure = Figure(figsize=(6 * columns, 4.2 * rows), layout="constrained")
    legend: dict[str, Any] = {}
    for index, title in enumerate(titles, 1):
        axes = figure.add_subplot(rows, columns, index, title=title, axisbelow=True)
        draw(axes, title)
        axes.grid(alpha=0.3)
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), list(legend), loc="outside upper center", ncols=3 * columns)
    figure.savefig(path, dpi=110)


def plot_bars(path: Path, panels: Mapping[str, Mapping[str, Row]], unit: str) -> None:
    """Draw `panels[title][case][implementation]` as grouped bars."""
    names = list(dict.fromkeys(n for p in panels.values() for case in p.values() for n in case))

    def draw(axes: Any, title: str) -> None:
        cases = panels[title]
        present = [name for name in names if any(name in case for case in cases.values())]
        height = 0.8 / len(present)
        for slot, name in enumerate(present):
            positions = [row - 0.4 + (slot + 0.5) * height for row in range(len(cases))]
            values = [case.get(name, 0) for case in cases.values()]
            axes.barh(positions, values, height, label=name, color=f"C{names.index(name)}")
        axes.set_yticks(range(len(cases)), list(cases), fontsize="small")
        axes.invert_yaxis()
        axes.set_xlabel(unit)

    plot_panels(path, list(panels), draw)
