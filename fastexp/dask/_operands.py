"""Adds the blocks of an operand to a task graph, only as tasks read them.

Dask's own functions make a task for every block, masked or not. `from_array` also copies its
argument, and a `rechunk` of several steps builds an invalid graph under query planning.
"""

import bisect
import itertools
import mmap
import uuid
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize

from .._arrays import Array, unbroadcast
from .._attention.arguments import Shape
from . import _tasks

type Block = tuple[slice, ...]  # a range of elements along each axis


class NumpyOperand:
    """Its blocks are views."""

    def __init__(self, array: Array) -> None:
        self.shape: Shape = array.shape
        self.elements = unbroadcast(array)
        # Hashing would read a whole file, or copy a strided array.
        is_hashable = self.elements.flags.forc and not _is_memory_mapped(array)
        self.token: str = tokenize(self.elements, self.shape) if is_hashable else uuid.uuid4().hex

    def get_boundaries(self, axis: int) -> list[int]:
        return []

    def add_block(self, graph: dict[Any, Any], block: Block) -> Any:
        """Add `block` to `graph`, and return a task argument that evaluates to it."""
        shape = get_sizes(clip_broadcast_axes(block, self.shape))
        index = clip_broadcast_axes(block, self.elements.shape)
        key = _create_block_key(self.token, index)
        view = graph[key] = self.elements[index]
        # The task broadcasts, since pickling would expand a broadcast view.
        return key if view.shape == shape else (partial(np.broadcast_to, shape=shape), key)


class DaskOperand:
    """A block lies within one chunk on each axis but the last, where chunks are concatenated."""

    def __init__(self, array: da.Array, name: str) -> None:
        # Query planning renames an array's keys as it optimizes, and tasks refer to them by name.
        self.array: da.Array = array.optimize() if da.array_expr_enabled() else array
        self.name = name
        self.shape: Shape = self.array.shape
        self.token: str = tokenize(self.array.name, name)
        self._boundaries = [[0, *itertools.accumulate(sizes)] for sizes in self.array.chunks]

    def get_boundaries(self, axis: int) -> list[int]:
        """The chunk boundaries in elements, or none if `axis` broadcasts."""
        return self._boundaries[axis] if self.shape[axis] > 1 else []

    def add_block(self, graph: dict[Any, Any], block: Block) -> Any:
        """Add `block` to `graph`, and return a task argument that evaluates to it."""
        block = clip_broadcast_axes(block, self.shape)
        spans = list(map(_find_chunks, self._boundaries, block, strict=True))
        chunk_keys = [(self.array.name, *index) for index in itertools.product(*spans)]
        extents = [
            slice(boundaries[span.start], boundaries[span.stop])
            for boundaries, span in zip(self._boundaries, spans, strict=True)
        ]
        if len(chunk_keys) == 1 and block == tuple(extents):
            return chunk_keys[0]
        index = tuple(
            slice(axis.start - extent.start, axis.stop - extent.start)
            for axis, extent in zip(block, extents, strict=True)
        )
        key = _create_block_key(self.token, block)
        graph[key] = (partial(_tasks.extract_block, self.name, index), *chunk_keys)
        return key


type Operand = NumpyOperand | DaskOperand


def create_operand(x: Array | da.Array, name: str, ndim: int) -> Operand:
    """`x`, with leading axes of length 1 up to `ndim`."""
    x = x[(None,) * (ndim - x.ndim) + (...,)]
    return DaskOperand(x, name) if isinstance(x, da.Array) else NumpyOperand(x)


def clip_broadcast_axes(block: Block, shape: Shape) -> Block:
    """The part of an array of `shape` that broadcasts to `block`."""
    return tuple(
        slice(0, 1) if size == 1 else axis for axis, size in zip(block, shape, strict=True)
    )


def get_sizes(ranges: Block | list[slice]) -> Shape:
    return tuple(axis.stop - axis.start for axis in ranges)


def _find_chunks(boundaries: list[int], elements: slice) -> range:
    """The indices of the chunks that hold `elements`: at least one, even of an empty axis."""
    first = min(bisect.bisect_right(boundaries, elements.start), len(boundaries) - 1) - 1
    return range(first, max(bisect.bisect_left(boundaries, elements.stop), first + 1))


def _create_block_key(token: str, block: Block) -> tuple[Any, ...]:
    return (f"attention-block-{token}", *(n for axis in block for n in (axis.start, axis.stop)))


def _is_memory_mapped(array: Array) -> bool:
    owner: Any = array
    while (base := getattr(owner, "base", None)) is not None:
        owner = base
    return isinstance(owner.obj if isinstance(owner, memoryview) else owner, mmap.mmap)
