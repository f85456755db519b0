"""The hardware's arithmetic peaks and memory bandwidth, measured now."""

import itertools
import platform
import statistics
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from .. import arrays, native

STEPS = 3_000_000  # about 10 ms, which amortizes the threads' wake-up latency
BANDWIDTH_BUFFER_SIZE = 2**30  # bytes; larger than any cache
DECLARATIONS = """
    struct peak { const char *name; double (*run)(long steps); };
    const struct peak *get_peaks(void);
    uint64_t read_memory(const void *data, size_t bytes, size_t streams);
"""


@cache
def _load_loops() -> tuple[Any, Any]:
    flag = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    return native.compile_and_load(Path(__file__).with_name("limits.c"), DECLARATIONS, [flag])


class Limits:
    """The highest rates measured so far on `threads` threads."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.peaks: dict[str, float] = {}  # operations a second; FMA is in float32
        self.bandwidth = self._measure_bandwidth()  # bytes read a second
        self.measure_peaks(repeat=10)

    def _measure_min_time(
        self, repeat: int, loop: Callable[..., Any], *per_thread_arguments: Sequence[Any]
    ) -> float:
        with ThreadPoolExecutor(self.threads) as pool:  # cffi releases the GIL
            return min(
                timeit.repeat(
                    lambda: list(pool.map(loop, *per_thread_arguments)), number=1, repeat=repeat
                )
            )

    def _measure_bandwidth(self) -> float:
        ffi, lib = _load_loops()
        size = BANDWIDTH_BUFFER_SIZE // self.threads // 64 * 64
        data = arrays.allocate_aligned((self.threads, size), np.uint8)
        data[...] = 1
        parts, sizes = [ffi.from_buffer(part) for part in data], [size] * self.threads
        return data.nbytes / min(
            self._measure_min_time(4, lib.read_memory, parts, sizes, [streams] * self.threads)
            for streams in (1, 3, 7)
        )

    def measure_peaks(self, repeat: int = 3) -> None:
        """Measure the peaks again, since an underestimate would inflate every later utilization."""
        ffi, lib = _load_loops()
        table = (lib.get_peaks()[index] for index in itertools.count())
        for peak in itertools.takewhile(lambda entry: entry.name, table):
            name = ffi.string(peak.name).decode()
            seconds = self._measure_min_time(repeat, peak.run, [STEPS] * self.threads)
            rate = peak.run(1) * STEPS * self.threads / seconds
            self.peaks[name] = max(rate, self.peaks.get(name, 0))

    def get_peak(
        self, backend: str, instruction: str, dtype: np.dtype[Any]
    ) -> tuple[str, float] | None:
        """The faster of `instruction` ("bf16" or "int16") and "fma", with its FLOP/s, if known."""
        # SVE and NEON share their pipes on Neoverse cores, so one peak serves both.
        family = backend.removesuffix("_bf16").replace("sve", "neon")
        usable = ["fma"] + [instruction] * (instruction != "bf16" or backend.endswith("_bf16"))
        rates = {name: self.peaks.get(f"{family} {name}", 0.0) for name in usable}
        if instruction not in usable and (int16 := self.peaks.get(f"{family} int16")):
            # Without bf16 instructions, half of attention's operations (q.k) run in int16.
            rates["int16+fma"] = statistics.harmonic_mean([int16, rates["fma"]])
        best = max(rates, key=rates.__getitem__)
        return (best, rates[best] / (2 if dtype.itemsize == 8 else 1)) if rates[best] else None

    def __str__(self) -> str:
        peaks = ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in self.peaks.items())
        return f"{peaks} GFLOP/s; reading memory {self.bandwidth / 1e9:.1f} GB/s"
