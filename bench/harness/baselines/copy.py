"""A plain copy, whose throughput bounds that of a memory-bound function."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from ..arrays import Array
from ..measurement.timing import Implementation


def create_copy_implementations(
    x: Array, out: Array, pool: ThreadPoolExecutor, threads: int
) -> list[Implementation]:
    """Variants that copy `x` to `out`, both contiguous; none if their types differ.

    libc's memcpy uses non-temporal stores, which are not always faster than a loop.
    """
    if x.dtype != out.dtype:
        return []
    source, target = (array.view(f"u{x.itemsize}") for array in (x, out))
    methods: dict[str, tuple[Any, list[Array]]] = {
        "memcpy": (np.copyto, [target, source]),
        "loop": (np.bitwise_or, [source, source, target]),
    }

    def copy_in_parallel(copy: Any, parts: list[list[Array]]) -> None:
        list(pool.map(copy, *parts))

    calls = {}
    for variant, (copy, operands) in methods.items():
        calls[variant] = partial(copy, *operands)
        if threads > 1:
            parts = [np.array_split(operand, threads) for operand in operands]
            calls[f"{variant}, split"] = partial(copy_in_parallel, copy, parts)
    return [
        Implementation(
            "copy", call, lambda _: target, variant, lambda actual: float((actual != source).any())
        )
        for variant, call in calls.items()
    ]
