"""Wraps tasks in a Dask array, with or without Dask's `array.query-planning`."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from .._attention.arguments import Shape


def build_array(
    operands: Sequence[da.Array],
    part_name: str,
    part_tasks: dict[Any, Any],
    name: str,
    chunk_tasks: dict[Any, Any],
    chunks: tuple[Shape, ...],
    dtype: np.dtype[Any],
) -> da.Array:
    """`chunk_tasks` read the results of `part_tasks`, which read the chunks of `operands`.

    `part_name` and `name` are the first elements of those tasks' keys. `chunks` and `dtype`
    describe the results of `chunk_tasks`.
    """
    meta = np.empty((0,) * len(chunks), dtype)
    if da.array_expr_enabled():
        # Query planning has no public constructor that takes a graph.
        from dask.array._array_expr._io import FromGraph

        tasks = part_tasks | chunk_tasks
        for operand in operands:
            tasks.update(operand.__dask_graph__())
        # Without a token, Dask would pickle and hash every task and every in-memory chunk.
        keys, token = list(chunk_tasks), tokenize(name)
        return da.Array(FromGraph(tasks, meta, chunks, keys, name, _determ_token=token))

    graph = HighLevelGraph.from_collections(part_name, part_tasks, operands)
    layers = {**graph.layers, name: chunk_tasks}
    dependencies = {**graph.dependencies, name: {part_name}}
    return da.Array(HighLevelGraph(layers, dependencies), name, chunks, meta=meta)
