"""Finds the key blocks that a row block can see, without visiting those that it cannot."""

import bisect
from typing import Any

import numpy as np

from .._arrays import Array
from .._attention.arguments import UNBOUNDED
from ._chunks import BlockGrid
from ._operands import Block, NumpyOperand, clip_broadcast_axes


class KeyBlockFinder:
    def __init__(self, grid: BlockGrid) -> None:
        self._key_starts = np.array([keys.start for keys in grid.key_ranges])
        self._filters = [
            _MaskFilter(operand.elements, grid.key_ranges)
            for name in ("mask", "bias")
            if isinstance(operand := grid.operands.get(name), NumpyOperand)
        ]

    def find_visible_blocks(self, rows: Block, options: dict[str, Any]) -> list[int]:
        """The ascending indices of the key blocks that `rows`, with their `options`, can see."""
        visible: list[int] = []
        for span in self._find_spans(rows[-1], options):
            candidates = [f.find_unmasked_blocks(rows, span) for f in self._filters] or [[*span]]
            shortest, *others = sorted(candidates, key=len)
            visible += (i for i in shortest if all(_select(x, range(i, i + 1)) for x in others))
        return visible

    def _find_spans(self, queries: slice, options: dict[str, Any]) -> list[range]:
        """The disjoint ranges of key blocks that `causal`, `window` and `kv_lengths` leave."""
        window_left, window_right = options["window"] or (UNBOUNDED, UNBOUNDED)
        first_position = options["q_offset"]
        last_position = first_position + (queries.stop - queries.start - 1)
        begins = np.maximum(first_position - window_left, 0)
        ends = last_position + (0 if options["causal"] else window_right) + 1
        begins, ends = np.atleast_1d(begins, np.minimum(ends, options["kv_lengths"]))
        has_keys = begins < ends  # for each sequence
        starts = self._key_starts.searchsorted(begins[has_keys], "right") - 1
        stops = self._key_starts.searchsorted(ends[has_keys])
        spans: list[range] = []
        for start, stop in sorted(set(zip(starts.tolist(), stops.tolist(), strict=True))):
            if spans and start <= spans[-1].stop:
                spans[-1] = range(spans[-1].start, max(spans[-1].stop, stop))
            else:
                spans.append(range(start, stop))
        return spans


class _MaskFilter:
    """Scans a numpy `mask` or `bias`, once for all the row blocks that it broadcasts to."""

    def __init__(self, elements: Array, key_ranges: list[slice]) -> None:
        self._elements, self._key_ranges = elements, key_ranges
        self._cache: dict[tuple[Block, range], list[int]] = {}

    def find_unmasked_blocks(self, rows: Block, span: range) -> list[int]:
        *row_shape, key_count = self._elements.shape
        rows = clip_broadcast_axes(rows, tuple(row_shape))
        if key_count == 1:
            return [] if _is_fully_masked(self._elements[rows]) else [*span]
        # Each block of queries has its own span, so a mask that they share is scanned whole.
        scanned = range(len(self._key_ranges)) if row_shape[-1] == 1 else span
        if (rows, scanned) not in self._cache:
            elements = self._elements[rows]
            self._cache[rows, scanned] = [
                i for i in scanned if not _is_fully_masked(elements[..., self._key_ranges[i]])
            ]
        return _select(self._cache[rows, scanned], span)


def _select(indices: list[int], span: range) -> list[int]:
    """Those of the ascending `indices` that are in `span`."""
    return indices[bisect.bisect_left(indices, span.start) : bisect.bisect_left(indices, span.stop)]


def _is_fully_masked(block: Array) -> bool:
    """Uses reductions, since a comparison would allocate an array of `block`'s shape."""
    if block.dtype == np.bool_ or not block.size:
        return not block.any()
    with np.errstate(invalid="ignore"):  # bfloat16's maximum warns of NaN
        return bool(block.max() == -np.inf)
