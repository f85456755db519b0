"""Measure the elementwise functions' worst errors, and fail if one exceeds its bound.

Tries all 2^32 float32 inputs (also rounded to 16 bits in one pass, where a function does that),
all inputs of both 16-bit types, and a seeded sample of float64.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import fastexp
from harness import cli, emulated
from harness.arrays import TYPES, Array
from harness.measurement import hardware
from harness.measurement.memory import keep_freed_memory
from harness.measurement.report import Report, Row, plot_panels
from harness.references import elementwise as references
from harness.references.elementwise import FUNCTIONS, Bound

FLOAT32, FLOAT64 = TYPES["float32"], TYPES["float64"]
HALF_TYPES = TYPES["float16"], TYPES["bfloat16"]
CHUNK_SIZE = 1 << 16  # inputs at a time, to stay in cache
BINADE = 1 << 23  # float32 values that part_size a sign and an exponent
PLOT_SHIFT = 19  # the plot has a point for each value of float32's bits above this one
MPMATH_STRIDE = 64  # gelu's float64 reference is this many times slower than the others


def evaluate_function(backend: str, name: str, x: Array, result_type: np.dtype[Any]) -> Array:
    """Function `name` of the contiguous array `x`. The sweep reaches fastexp only through here."""
    if backend not in fastexp.backends():
        return emulated.evaluate_function(backend, name, x, result_type)
    fastexp.set_backend(backend)
    return np.asarray(getattr(fastexp, name)(x, out=np.empty(x.shape, result_type)))


@dataclass
class MaxError:
    """The largest error seen against one bound."""

    bound: Bound
    error: float = 0.0
    x: float = 0.0
    profile: Array | None = None  # the same for each point of the plot

    def update(self, x: Array, errors: Array) -> None:
        index = errors.argmax()
        if errors[index] > self.error:
            self.error, self.x = float(errors[index]), float(x[index])
        if self.profile is not None:
            np.maximum.at(self.profile, x.astype(FLOAT32).view(np.uint32) >> PLOT_SHIFT, errors)


@dataclass
class Target:
    """One function, from one type to another, on one back end."""

    name: str
    input_type: np.dtype[Any]
    result_type: np.dtype[Any]
    backend: str
    worst: list[MaxError] = field(init=False)
    inputs: int = 0

    def __post_init__(self) -> None:
        self.worst = [
            MaxError(bound) for bound in references.get_bounds(self.name, self.result_type)
        ]

    @property
    def types(self) -> str:
        return " -> ".join(dict.fromkeys([self.input_type.name, self.result_type.name]))

    def run(self, x: Array) -> Array:
        self.inputs += x.size
        return evaluate_function(self.backend, self.name, x, self.result_type)

    def record_errors(self, x: Array, result: Array, expected: Array) -> None:
        for worst in self.worst:
            worst.update(x, references.compute_errors(self.name, worst.bound, x, result, expected))


def make_targets(names: Sequence[str], backends: Sequence[str]) -> list[Target]:
    plain = [(dtype, dtype) for dtype in (FLOAT64, FLOAT32, *HALF_TYPES)]
    fused = [(FLOAT32, dtype) for dtype in HALF_TYPES]
    return [
        Target(name, input_type, result_type, backend)
        for name in names
        for input_type, result_type in plain + fused * FUNCTIONS[name].fused
        for backend in backends
    ]


def sweep_values(targets: Sequence[Target], values: Array) -> None:
    """Check every result, computing the reference once for all of one function's `targets`."""
    for start in range(0, values.size, CHUNK_SIZE):
        x = values[start : start + CHUNK_SIZE]
        expected = references.compute_reference(targets[0].name, x)
        for target in targets:
            target.record_errors(x, target.run(x), expected)


def find_candidate_indices(x: Array, result: Array) -> Array | None:
    """A few indices among which the error is largest, or None if all must be checked.

    The true value must be monotonic over `x`, with one ULP throughout. Then the error over a run
    of equal results peaks at one of its ends. So it does in the tails where the result is exactly
    x or x / 2.
    """
    bits = result.view(f"u{result.itemsize}")
    changes = bits[1:] != bits[:-1]
    count = np.count_nonzero(changes)
    if count < x.size // 8:
        before = np.flatnonzero(changes) if count else np.empty(0, np.intp)
        return np.concatenate([[0, x.size - 1], before, before + 1])
    if result.dtype == x.dtype:
        shift = x.view(np.uint32) - bits
        if shift[0] in (0, BINADE) and (shift == shift[0]).all():
            return np.array([0, x.size - 1])
    return None


def find_monotonic_chunks(target: Target, chunks: Array) -> Array:
    """For each row of consecutive inputs, whether `find_candidate_indices` applies to it."""
    ends = chunks[:, [0, -1]]
    ulp = references.compute_ulp_exponent(
        references.compute_reference(target.name, ends), target.result_type
    )
    near_minimum = (ends > -2) & (ends < -0.5)  # where silu and both gelus have their minimum
    return np.asarray((ulp[:, 0] == ulp[:, 1]) & (np.isfinite(ends) & ~near_minimum).all(axis=1))


def sweep_consecutive(targets: Sequence[Target], values: Array) -> None:
    """As `sweep_values`, for consecutive float32 values of one binade, and far cheaper."""
    name, chunks = targets[0].name, values.reshape(-1, CHUNK_SIZE)
    monotonic = [find_monotonic_chunks(target, chunks) for target in targets]
    deferred: list[list[tuple[Array, Array]]] = [[] for _ in targets]
    for row, x in enumerate(chunks):
        expected = None
        for target, is_monotonic, pairs in zip(targets, monotonic, deferred, strict=True):
            result = target.run(x)
            indices = find_candidate_indices(x, result) if is_monotonic[row] else None
            if indices is not None:
                pairs.append((x[indices], result[indices]))
                continue
            if expected is None:
                expected = references.compute_reference(name, x)
            target.record_errors(x, result, expected)
    for target, pairs in zip(targets, deferred, strict=True):
        if pairs:
            x, result = map(np.concatenate, zip(*pairs, strict=True))
            target.record_errors(x, result, references.compute_reference(name, x))


def generate_edge_values(dtype: np.dtype[Any]) -> Array:
    """Special values and the neighbours of each threshold, which a sample would miss."""
    info = np.finfo(dtype)
    extremes = np.array([info.max, info.smallest_normal, info.smallest_subnormal], dtype)
    centers = np.concatenate([extremes, np.log(extremes), [0, 1, np.inf, np.nan]]).astype(dtype)
    bits = np.concatenate([centers, -centers]).view(f"i{dtype.itemsize}")
    return np.asarray(np.add.outer(bits, np.arange(-8, 9, dtype=bits.dtype)).ravel().view(dtype))


def sample_float64(count: int, seed: int) -> Array:
    rng = np.random.default_rng(seed)
    part_size = -(-count // 8)
    parts = [
        rng.integers(0, 2**64, part_size, np.uint64).view(FLOAT64),
        rng.choice([-1, 1], part_size) * np.exp2(rng.uniform(-60, 10, part_size)),
        rng.uniform(-750, 712, 2 * part_size),
        rng.uniform(-40, 40, part_size),
        rng.normal(0, 2, 3 * part_size),
    ]
    return np.concatenate(parts)[:count]


def generate_float32_blocks(stride: int) -> Iterator[Array]:
    for start in range(0, 2**32, BINADE * stride):
        stop = min(start + BINADE * stride, 2**32)
        yield np.arange(start, stop, stride, dtype=np.uint32).view(FLOAT32)


def sweep_targets(targets: Sequence[Target], stride: int, samples: int, seed: int) -> None:
    groups: dict[np.dtype[Any], dict[str, list[Target]]] = {dtype: {} for dtype in TYPES.values()}
    for target in targets:
        groups[target.input_type].setdefault(target.name, []).append(target)

    for dtype in HALF_TYPES:
        for group in groups[dtype].values():
            sweep_values(group, np.arange(2**16, dtype=np.uint16).view(dtype))
    for name, group in groups[FLOAT64].items():
        sample = sample_float64(samples, seed)[:: MPMATH_STRIDE if name == "gelu" else 1]
        sweep_values(group, np.concatenate([generate_edge_values(FLOAT64), sample]))
    if stride > 1:
        for group in groups[FLOAT32].values():
            sweep_values(group, generate_edge_values(FLOAT32))
    with tqdm(total=-(-(2**32) // stride), desc="float32", unit="", unit_scale=True) as progress:
        for block in generate_float32_blocks(stride):
            for group in groups[FLOAT32].values():
                (sweep_consecutive if stride == 1 else sweep_values)(group, block)
            progress.update(block.size)


def report_worst(report: Report, targets: Sequence[Target]) -> None:
    rows: list[Row] = []
    for target in targets:
        for worst in target.worst:
            bound, passed = worst.bound, worst.error <= worst.bound.limit
            function = f"{target.name} {bound.region}".strip()
            case = {"function": function, "type": target.types, "backend": target.backend}
            numbers = {"error": worst.error, "x": worst.x, "bound": bound.limit, "unit": bound.unit}
            report.add_record(case | numbers | {"inputs": target.inputs, "passed": passed})
            x = str(np.float32(worst.x)) if target.input_type != FLOAT64 else repr(worst.x)
            shown = f"{worst.error:.3e}" if bound.relative else f"{worst.error:.4f}"
            rows.append(
                case
                | {"inputs": f"{target.inputs:,}", "worst error": shown, "at x": x}
                | {"bound": f"{bound.limit:g} {bound.unit}", "": "ok" if passed else "FAILED"}
            )
            if not passed:
                report.failures.append(f"{', '.join(case.values())}: {shown} {bound.unit} at {x}")
    report.print_table("MaxError errors", rows)


def plot_errors(path: Path, targets: Sequence[Target]) -> None:
    panels: dict[str, dict[str, MaxError]] = {}
    for target in targets:
        for worst in target.worst:
            if worst.profile is not None:
                title = f"{target.name}, {target.types} {worst.bound.region}".strip()
                panels.setdefault(title, {})[target.backend] = worst
    x = (np.arange(2 ** (32 - PLOT_SHIFT), dtype=np.uint32) << PLOT_SHIFT).view(FLOAT32)
    shown = np.abs(x) < 128

    def draw(axes: Any, title: str) -> None:
        for backend, worst in panels[title].items():
            axes.plot(x[shown], np.asarray(worst.profile)[shown], ".", markersize=3, label=backend)
        axes.axhline(worst.bound.limit, color="black", linestyle="--", label="bound")
        axes.set_xscale("symlog", linthresh=0.01)
        axes.set(xlabel="x", ylabel=f"worst error, {worst.bound.unit}")

    plot_panels(path, list(panels), draw)


def main() -> None:
    parser = cli.create_base_parser(__doc__)
    add = parser.add_argument
    known = dict.fromkeys([*fastexp.backends(), "all", *emulated.BACKENDS])
    add("--backend", nargs="+", choices=known, help="default: the best; on x86, Arm's are emulated")
    add("--function", nargs="+", choices=FUNCTIONS, default=list(FUNCTIONS))
    add("--type", nargs="+", choices=TYPES, default=list(TYPES), help="of the results")
    add(
        "--stride",
        type=cli.parse_positive_int,
        default=1,
        help="try every Nth float32; N should be odd",
    )
    add(
        "--samples",
        type=cli.parse_positive_int,
        help="float64 inputs (default: fewer as the stride grows)",
    )
    add("--seed", type=int, default=0, help="of the float64 sample")
    args = parser.parse_args()

    backends = args.backend or [fastexp.get_backend()]
    targets = make_targets(args.function, fastexp.backends() if "all" in backends else backends)
    targets = [target for target in targets if target.result_type.name in args.type]
    if not references.LONG_DOUBLE_IS_WIDER:
        print("float64 is skipped: long double is no more precise here", file=sys.stderr)
        targets = [target for target in targets if target.input_type != FLOAT64]
    for target in targets:
        if args.plot and target.input_type == FLOAT32:
            for worst in target.worst:
                worst.profile = np.zeros(2 ** (32 - PLOT_SHIFT))

    report = Report({"cpu": hardware.get_cpu_name()}, args.json)
    fastexp.set_num_threads(1)
    keep_freed_memory()
    with np.errstate(all="ignore"):
        sweep_targets(
            targets, args.stride, args.samples or max(2**15, 2**22 // args.stride), args.seed
        )
        report_worst(report, targets)
        if args.plot:
            plot_errors(args.plot, targets)
    report.finish()


if __name__ == "__main__":
    main()
