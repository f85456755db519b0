"""Show how attention would be partitioned among more cores than this machine has.

The tasks come from the library's own planner. Each goes to the first free thread, and costs its
visible scores. The percentage is the threads' resulting utilization. Every task
packs its own operands, so nothing runs before them. This is a model: it ignores memory bandwidth,
and the backward pass's ordered additions to dk and dv.
"""

import argparse
import heapq
from collections import Counter
from typing import Any

import numpy as np
from tabulate import tabulate

from fastexp._native import ffi, lib
from harness.workloads.attention import Shape

SHAPES = [
    Shape(1, 1, 1, 4096, 4096, 128),
    Shape(1, 1, 1, 16384, 16384, 128),
    Shape(1, 1, 1, 32768, 32768, 128, causal=True),
    Shape(1, 32, 8, 2048, 2048, 128, causal=True),
    Shape(1, 1, 1, 64, 131072, 128, causal=True),
    Shape(1, 1, 1, 1, 131072, 128),
    Shape(1, 32, 8, 1, 32768, 128),
]


PASSES = {"forward": lib.fx_list_tasks, "backward": lib.fx_list_backward_tasks}


def list_tasks(shape: Shape, threads: int, attention_pass: str) -> Any:
    call = ffi.new(
        "fx_attention_params *",
        {
            "scale": 1,
            "window_left": 2**61,
            "window_right": 0 if shape.causal else 2**61,
            "queries_at_end": True,
        },
    )
    queries = ffi.new("intptr_t[]", [shape.batch, shape.q_heads, shape.queries, shape.head_size])
    keys = ffi.new("intptr_t[]", [shape.batch, shape.kv_heads, shape.keys, shape.head_size])
    strides = ffi.new("intptr_t[4]")
    call.q = call.out = {"ndim": 4, "shape": queries, "strides": strides}
    call.k = call.v = {"ndim": 4, "shape": keys, "strides": strides}
    zero = ffi.new("char[8]")  # the backward planner reads every lse
    call.lse = {"data": zero, "ndim": 3, "shape": queries, "strides": strides}
    tasks = ffi.new("fx_task[]", PASSES[attention_pass](call, threads, ffi.NULL, 0))
    PASSES[attention_pass](call, threads, tasks, len(tasks))
    return tasks


def count_visible_scores(shape: Shape, task: Any) -> int:
    query = (task.first_row + np.arange(task.row_count)) // shape.query_heads_per_kv_head
    end = shape.keys - (shape.queries - 1 - query) * shape.causal
    return int((end.clip(task.key_begin, task.key_end) - task.key_begin).sum())


def simulate_schedule(shape: Shape, threads: int, attention_pass: str) -> tuple[int, float]:
    """The count of chunks that threads fetch, and the threads' utilization."""
    costs: Counter[int] = Counter()
    for task in list_tasks(shape, threads, attention_pass):
        costs[task.chunk_index] += count_visible_scores(shape, task)
    busy_until = [0] * threads
    for cost in costs.values():
        heapq.heapreplace(busy_until, busy_until[0] + cost)
    return len(costs), costs.total() / threads / max(busy_until)


def describe_schedule(shape: Shape, threads: int, attention_pass: str) -> str:
    chunk_count, utilization = simulate_schedule(shape, threads, attention_pass)
    return f"{chunk_count} tasks, {utilization:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[16, 64, 128], metavar="N")
    parser.add_argument("--pass", dest="attention_pass", choices=PASSES, default="forward")
    args = parser.parse_args()
    counts = args.threads
    rows = [
        [str(shape), *(describe_schedule(shape, count, args.attention_pass) for count in counts)]
        for shape in SHAPES
    ]
    print(tabulate(rows, ["shape", *(f"{count} threads" for count in counts)], "github"))


if __name__ == "__main__":
    main()
