"""Builds attention's task graph: chains of tasks over the visible key blocks of each row block."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize

from .._arrays import Array
from . import _tasks
from ._chunks import BlockGrid
from ._graph import build_array
from ._operands import Block, DaskOperand, get_sizes
from ._visibility import KeyBlockFinder

# A chain accumulates key blocks sequentially into one partial result. With fewer row blocks than
# this, each splits its keys among several chains, so that many workers can run in parallel.
TARGET_CHAIN_COUNT = 64


@dataclass(frozen=True)
class _RowBlock:
    """One chunk of the result."""

    index: tuple[int, ...]  # in blocks, along (..., Hq, Lq)
    rows: Block  # in elements, along the same axes
    options: dict[str, Any]  # from _slice_options_by_rows
    key_blocks: list[int]  # the indices of those that are not fully masked


def build_attention_arrays(
    grid: BlockGrid, options: dict[str, Any], dtype: np.dtype[Any]
) -> tuple[da.Array, da.Array]:
    """The lazy output, of `dtype`, and lse.

    `options`, the keyword arguments of `fastexp.attention` that `grid` lacks, must be validated.
    """
    finder, blocks = KeyBlockFinder(grid), []
    for index, rows in grid.iterate_row_blocks():
        sliced = _slice_options_by_rows(options, rows, grid)
        blocks.append(_RowBlock(index, rows, sliced, finder.find_visible_blocks(rows, sliced)))
    max_chains = -(-TARGET_CHAIN_COUNT // len(blocks))

    # A numpy mask skips blocks that an equal Dask mask does not, so the token needs the schedule.
    schedule = repr([block.key_blocks for block in blocks])
    operand_tokens = {name: x.token for name, x in grid.operands.items()}
    token = tokenize(operand_tokens, options, grid.chunks, grid.key_ranges, schedule, max_chains)
    name, lse_name, part_name = (f"attention{kind}-{token}" for kind in ("", "-lse", "-part"))
    lse_dtype = np.dtype(np.float64 if dtype == np.float64 else np.float32)

    part_tasks: dict[Any, Any] = {}
    output_tasks: dict[Any, Any] = {}
    lse_tasks: dict[Any, Any] = {}
    for block in blocks:
        result_key = _add_part_tasks(part_tasks, part_name, grid, block, max_chains, dtype)
        output_tasks[(name, *block.index, 0)] = (partial(_tasks.finalize_output, dtype), result_key)
        lse_tasks[(lse_name, *block.index)] = (partial(_tasks.finalize_lse, lse_dtype), result_key)

    dependencies = [x.array for x in grid.operands.values() if isinstance(x, DaskOperand)]
    build = partial(build_array, dependencies, part_name, part_tasks)
    return (
        build(name, output_tasks, (*grid.chunks, (grid.value_size,)), dtype),
        build(lse_name, lse_tasks, grid.chunks, lse_dtype),
    )


def _add_part_tasks(
    graph: dict[Any, Any], name: str,
    grid: BlockGrid, block: _RowBlock, max_chains: int, dtype: np.dtype[Any],
) -> Any:  # fmt: skip
    """Add the tasks of `block` to `graph`, and return the Dask key of its merged result."""
    task_numbers = itertools.count()

    def add_task(*task: Any) -> Any:
        key = (name, *block.index, next(task_numbers))
        graph[key] = task
        return key

    if not block.key_blocks:
        shape = (*get_sizes(block.rows), grid.value_size)
        return add_task(partial(_tasks.create_empty_part, shape, dtype, block.options["sinks"]))

    chain_count = min(max_chains, len(block.key_blocks))
    tails: list[Any] = [None] * chain_count
    for position, key_block in enumerate(block.key_blocks):
        chain = position * chain_count // len(block.key_blocks)
        keys = grid.key_ranges[key_block]
        options = _slice_options_by_keys(block.options, keys, include_sinks=position == 0)
        inputs = grid.add_inputs(graph, block.index, key_block)
        tails[chain] = add_task(
            partial(_tasks.accumulate_key_block, options), tails[chain], *inputs
        )
    while len(tails) > 1:
        tails.append(add_task(_tasks.merge_pair, tails.pop(0), tails.pop(0)))
    return tails[0]


def _slice_options_by_rows(options: dict[str, Any], rows: Block, grid: BlockGrid) -> dict[str, Any]:
    """The options of one row block, with `kv_lengths` and `q_offset` for each of its sequences."""
    *batch_shape, _, query_count = grid.shape

    def slice_sequences(x: Any) -> Array:
        return np.array(np.broadcast_to(x, batch_shape)[rows[:-2]], np.int64)

    lengths, offset = options["kv_lengths"], options["q_offset"]
    lengths = slice_sequences(grid.key_ranges[-1].stop if lengths is None else lengths)
    if isinstance(offset, str):
        offset = lengths - query_count
    else:
        offset = slice_sequences(0 if offset is None else offset)
    sliced = options | {"kv_lengths": lengths, "q_offset": offset + rows[-1].start}
    for name in ("alibi_slopes", "sinks"):
        if sliced[name] is not None:
            sliced[name] = sliced[name][rows[-2]]
    return sliced


def _slice_options_by_keys(
    options: dict[str, Any], keys: slice, include_sinks: bool
) -> dict[str, Any]:
    """A row block's options, with positions relative to `keys.start`."""
    return options | {
        "q_offset": options["q_offset"] - keys.start,
        "kv_lengths": np.clip(options["kv_lengths"], keys.start, keys.stop) - keys.start,
        "sinks": options["sinks"] if include_sinks else None,
    }
