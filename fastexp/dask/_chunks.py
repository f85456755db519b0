"""Aligns the chunks of attention's operands. It splits them, and joins only the last axis."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .._attention.arguments import Shape
from ._operands import Block, Operand, create_operand, get_sizes


@dataclass
class BlockGrid:
    """The blocks of the score matrix: row blocks, along (..., Hq, Lq), by key blocks."""

    shape: Shape  # (..., Hq, Lq)
    row_ranges: list[list[slice]]  # for each axis of shape
    key_ranges: list[slice]
    kv_head_ranges: list[slice]  # for each block of query heads
    operands: dict[str, Operand]

    @property
    def value_size(self) -> int:
        return self.operands["v"].shape[-1]

    @property
    def chunks(self) -> tuple[Shape, ...]:
        return tuple(map(get_sizes, self.row_ranges))

    def iterate_row_blocks(self) -> Iterator[tuple[Shape, Block]]:
        """Each row block's index, and its range along each axis."""
        for block in itertools.product(*map(enumerate, self.row_ranges)):
            yield tuple(i for i, _ in block), tuple(rows for _, rows in block)

    def add_inputs(self, graph: dict[Any, Any], index: Shape, key_block: int) -> list[Any]:
        """Add one block's q, k, v, mask and bias to `graph`, and return them as task arguments.

        An absent operand is None.
        """
        rows = [ranges[i] for ranges, i in zip(self.row_ranges, index, strict=True)]
        keys, head = self.key_ranges[key_block], slice(0, self.operands["q"].shape[-1])
        kv = (*rows[:-2], self.kv_head_ranges[index[-2]], keys)
        blocks = {
            "q": (*rows, head),
            "k": (*kv, head),
            "v": (*kv, slice(0, self.value_size)),
            "mask": (*rows, keys),
            "bias": (*rows, keys),
        }
        return [
            self.operands[name].add_block(graph, block) if name in self.operands else None
            for name, block in blocks.items()
        ]


def align_chunks(arrays: dict[str, Any], shape: Shape) -> BlockGrid:
    """`arrays` are validated numpy or Dask operands, and `shape` is the result's (..., Hq, Lq)."""
    operands = {name: create_operand(x, name, len(shape) + 1) for name, x in arrays.items()}
    q, kv = operands["q"], [operands["k"], operands["v"]]
    scores = [operands[name] for name in ("mask", "bias") if name in operands]

    batch = [
        _find_boundaries(operands.values(), axis) | {size} for axis, size in enumerate(shape[:-2])
    ]
    keys = _find_boundaries(kv, -2) | _find_boundaries(scores, -1) | {kv[0].shape[-2]}
    queries = _find_boundaries([q, *scores], -2) | {shape[-1]}
    # A block of query heads covers whole GQA groups, or is contained in one.
    kv_head_count = kv[0].shape[-3]
    query_heads_per_kv_head = shape[-2] // max(kv_head_count, 1) or 1
    heads = _find_boundaries([q, *scores], -3) | {shape[-2]}
    kv_heads = (
        _find_boundaries(kv, -3)
        | {n // query_heads_per_kv_head for n in heads}
        | {-(-n // query_heads_per_kv_head) for n in heads}
    )
    heads |= {n * query_heads_per_kv_head for n in kv_heads if shape[-2]}

    rows = [_make_ranges(boundaries) for boundaries in (*batch, heads, queries)]
    key_ranges, kv_ranges = _make_ranges(keys), _make_ranges(kv_heads | {kv_head_count})
    starts = [block.start * query_heads_per_kv_head for block in kv_ranges]
    kv_head_ranges = [kv_ranges[bisect.bisect_right(starts, block.start) - 1] for block in rows[-2]]
    return BlockGrid(shape, rows, key_ranges, kv_head_ranges, operands)


def _find_boundaries(operands: Iterable[Operand], axis: int) -> set[int]:
    """The union of the chunk boundaries of `operands` along `axis`, in elements."""
    return {0}.union(*(x.get_boundaries(axis) for x in operands))


def _make_ranges(boundaries: set[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(sorted(boundaries))] or [slice(0, 0)]
