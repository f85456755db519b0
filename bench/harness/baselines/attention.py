"""The baselines' attention implementations, in each variant that can be the fastest.

Extra inputs (another layout, a mask, repeated or folded heads) are prepared in advance, and count
toward neither time nor memory.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from .. import arrays
from ..arrays import Array
from ..measurement.timing import Implementation
from ..workloads.attention import Problem
from . import libraries

MAX_SCORE_COUNT = 2**28  # variants that materialize all scores skip larger problems
NUMPY_ROWS, NUMPY_SCORES = 256, 2**20  # numpy's blocks, which keep its scores in cache


@dataclass(frozen=True)
class SdpaArguments:
    """A problem in the terms of PyTorch's function, which most baselines share."""

    q: Array
    k: Array
    v: Array
    causal: bool  # query i attends to keys 0 to i
    bias: Array | None
    variant: str = ""

    @property
    def query_heads_per_kv_head(self) -> int:
        return int(self.q.shape[1] // self.k.shape[1])

    @property
    def scores_fit(self) -> bool:
        return bool(np.prod(self.q.shape[:-1]) * self.k.shape[2] <= MAX_SCORE_COUNT)

    def make_contiguous(self) -> SdpaArguments:
        q, k, v = (
            a if a.flags.c_contiguous else arrays.copy_aligned(a) for a in (self.q, self.k, self.v)
        )
        return replace(self, q=q, k=k, v=v)

    def repeat_kv_heads(self) -> SdpaArguments:
        """With a K and V for each query head."""
        if self.query_heads_per_kv_head == 1:
            return self.make_contiguous()
        k, v = (
            arrays.copy_aligned(np.repeat(a, self.query_heads_per_kv_head, axis=1))
            for a in (self.k, self.v)
        )
        return replace(self, k=k, v=v, variant="repeated").make_contiguous()


def _list_sdpa_arguments(problem: Problem) -> list[SdpaArguments]:
    """The problem unchanged and, where it can be faster, with each GQA group folded into rows."""
    shape = problem.shape
    start, stop = shape.visible_ranges
    k, v = problem.k[:, :, start[0] :], problem.v[:, :, start[0] :]
    causal = shape.causal and shape.queries == shape.keys and not shape.window
    bias = None
    if shape.causal and shape.queries > 1 and not causal:
        key = np.arange(start[0], shape.keys)
        masked = (key < start[:, None]) | (key >= stop[:, None])
        bias = arrays.copy_aligned(np.where(masked, -np.inf, 0)[None, None], k.dtype)
    variants = [SdpaArguments(problem.q, k, v, causal, bias)]
    if shape.query_heads_per_kv_head > 1 and not causal:
        q = problem.q.reshape(shape.batch, shape.kv_heads, -1, shape.head_size)
        tiled = None if bias is None else np.tile(bias, (shape.query_heads_per_kv_head, 1))
        variants.append(SdpaArguments(q, k, v, False, tiled, "folded"))
    return variants


def _make_ungrouped_arguments(problem: Problem) -> SdpaArguments:
    return _list_sdpa_arguments(problem)[-1].repeat_kv_heads()


def _compute_numpy_attention(sdpa: SdpaArguments) -> Array:
    compute_type = np.float64 if sdpa.q.itemsize == 8 else np.float32
    q, k, v = (
        a.reshape(-1, *a.shape[2:]).astype(compute_type, copy=False)
        for a in (sdpa.q, sdpa.k, sdpa.v)
    )
    queries, keys = q.shape[1], k.shape[1]
    out = np.empty((len(q), queries, v.shape[2]), compute_type)
    block = min(queries, NUMPY_ROWS)
    step = max(1, NUMPY_SCORES // (block * keys))
    diagonal = np.triu(np.full((block, block), -np.inf, compute_type), 1) if sdpa.causal else None
    for heads in (slice(head, head + step) for head in range(0, len(q), step)):
        for row in range(0, queries, block):
            rows = slice(row, row + block)
            visible_keys = slice(row + block if sdpa.causal else keys)
            scores = (q[heads, rows] * q.shape[2] ** -0.5) @ k[heads, visible_keys].swapaxes(1, 2)
            if diagonal is not None:
                scores[..., row:] += diagonal[: queries - row, : queries - row]
            if sdpa.bias is not None:
                scores += sdpa.bias[0, 0, rows].astype(compute_type, copy=False)
            scores -= scores.max(axis=2, keepdims=True)
            np.exp(scores, out=scores)
            np.divide(
                scores @ v[heads, visible_keys], scores.sum(axis=2, keepdims=True), out[heads, rows]
            )
    return out.astype(sdpa.q.dtype, copy=False)


def _create_numpy_variants(problem: Problem, threads: int) -> Iterator[Implementation]:
    sdpa = _make_ungrouped_arguments(problem)
    yield Implementation("numpy", partial(_compute_numpy_attention, sdpa), variant=sdpa.variant)


def _create_sdpa_implementation(
    name: str, function: Callable[..., Any], sdpa: SdpaArguments, **options: Any
) -> Implementation:
    q, k, v = map(libraries.to_torch, (sdpa.q, sdpa.k, sdpa.v))
    mask = None if sdpa.bias is None else libraries.to_torch(sdpa.bias)
    call = partial(function, q, k, v, attn_mask=mask, is_causal=sdpa.causal, **options)
    return Implementation(name, call, libraries.from_torch, sdpa.variant)


def create_torch_adapter_implementation(problem: Problem) -> Implementation:
    """fastexp behind PyTorch's signature, with the arguments that a model would pass."""
    from fastexp.torch import scaled_dot_product_attention

    sdpa = _list_sdpa_arguments(problem)[0]
    return _create_sdpa_implementation(
        "fastexp.torch", scaled_dot_product_attention, sdpa, enable_gqa=True
    )


def _create_torch_variants(problem: Problem, threads: int) -> Iterator[Implementation]:
    from torch.nn.functional import scaled_dot_product_attention

    variants = _list_sdpa_arguments(problem)
    if problem.shape.value_size != problem.shape.head_size:
        variants = variants[-1:]  # without a flash kernel for Dv != D, it copies K and V per head
    for sdpa in variants:
        yield _create_sdpa_implementation(
            "torch", scaled_dot_product_attention, sdpa, enable_gqa=sdpa.query_heads_per_kv_head > 1
        )


@cache
def _is_supported_by_zentorch(dtype: np.dtype[Any]) -> bool:
    """zentorch rejects a type for which the CPU lacks instructions."""
    import torch
    import zentorch  # noqa: F401  (registers the operator)

    x = torch.ones(1, 1, 16, 16, dtype=getattr(torch, dtype.name))
    try:
        torch.ops.zentorch.zentorch_sdpa.default(x, x, x)
    except RuntimeError as error:
        if "not supported on this hardware" in str(error):
            return False
        raise
    return True


def _create_zentorch_variants(problem: Problem, threads: int) -> Iterator[Implementation]:
    import torch

    same_sizes = problem.shape.value_size == problem.shape.head_size
    if problem.q.itemsize < 8 and same_sizes and _is_supported_by_zentorch(problem.q.dtype):
        for sdpa in _list_sdpa_arguments(problem):
            implementation = _create_sdpa_implementation(
                "zentorch", torch.ops.zentorch.zentorch_sdpa.default, sdpa
            )
            yield replace(implementation, to_numpy=lambda pair: libraries.from_torch(pair[0]))


def _create_openvino_variant(sdpa: SdpaArguments, threads: int) -> Implementation:
    def build(ops: Any, *parameters: Any) -> Any:
        return ops.scaled_dot_product_attention(*parameters, causal=sdpa.causal)

    inputs = [sdpa.q, sdpa.k, sdpa.v] + ([] if sdpa.bias is None else [sdpa.bias])
    return replace(
        libraries.create_openvino_implementation(build, inputs, threads), variant=sdpa.variant
    )


def _create_openvino_variants(problem: Problem, threads: int) -> Iterator[Implementation]:
    if problem.q.itemsize == 8:
        return
    yield _create_openvino_variant(_make_ungrouped_arguments(problem), threads)
    sdpa = _list_sdpa_arguments(problem)[-1].make_contiguous()
    if sdpa.query_heads_per_kv_head > 1:
        groups = problem.shape.batch * problem.shape.kv_heads
        q, k, v = (a.reshape(groups, -1, *a.shape[2:]) for a in (sdpa.q, sdpa.k, sdpa.v))
        yield _create_openvino_variant(replace(sdpa, q=q, k=k, v=v, variant="broadcast"), threads)


def _to_token_major(array: Array) -> Array:
    """(B, H, L, D) as the (B, L, H * D) that ONNX Runtime's own operators take."""
    return arrays.copy_aligned(array.swapaxes(1, 2)).reshape(array.shape[0], array.shape[2], -1)


def _create_onnx_token_major(
    operator: str, q: Array, inputs: Sequence[Array | None], threads: int, **options: Any
) -> Implementation:
    batch, heads, queries, size = q.shape
    out = arrays.allocate_aligned((batch, queries, heads * size), q.dtype)
    implementation = libraries.create_onnx_implementation(
        f"com.microsoft.{operator}",
        [_to_token_major(q), *inputs],
        out,
        threads,
        num_heads=heads,
        **options,
    )
    read = implementation.to_numpy
    return replace(
        implementation, to_numpy=lambda r: read(r).reshape(batch, queries, heads, -1).swapaxes(1, 2)
    )


def _create_onnx_group_query(problem: Problem, threads: int) -> Implementation:
    """The operator for decoders: it writes the newest keys to a cache, then attends causally."""
    shape = problem.shape
    caches = [arrays.copy_aligned(array) for array in (problem.k, problem.v)]
    newest = [_to_token_major(cache[:, :, -shape.queries :]) for cache in caches]
    lengths = [np.full(shape.batch, shape.keys - 1, np.int32), np.array([shape.keys], np.int32)]
    return _create_onnx_token_major(
        "GroupQueryAttention",
        problem.q,
        [*newest, *caches, *lengths],
        threads,
        extra_outputs=caches,
        kv_num_heads=shape.kv_heads,
        local_window_size=shape.window or -1,
    )


def _create_onnxruntime_variants(problem: Problem, threads: int) -> Iterator[Implementation]:
    shape, dtype = problem.shape, problem.q.dtype.name
    if dtype not in ("float32", "float16"):
        return
    sdpa = _list_sdpa_arguments(problem)[-1].make_contiguous()
    if sdpa.scores_fit:
        out = arrays.allocate_aligned((*sdpa.q.shape[:-1], shape.value_size), dtype)
        inputs = [sdpa.q, sdpa.k, sdpa.v, sdpa.bias]
        yield libraries.create_onnx_implementation(
            "Attention", inputs, out, threads, is_causal=int(sdpa.causal)
        )
    if shape.value_size != shape.head_size:
        return
    sdpa = sdpa.repeat_kv_heads()
    multi_head = partial(_create_onnx_token_major, "MultiHeadAttention", sdpa.q, threads=threads)
    if sdpa.scores_fit:
        yield multi_head([sdpa.k, sdpa.v, None, None, sdpa.bias], unidirectional=int(sdpa.causal))
    if not sdpa.causal and sdpa.bias is None:  # only this layout reaches its flash attention
        yield replace(
            multi_head([_to_token_major(sdpa.k), _to_token_major(sdpa.v)]), variant="MHA flash"
        )
    supports_batch = shape.batch == 1 or shape.queries in (1, shape.keys)
    if (shape.causal or shape.queries == 1) and supports_batch and shape.head_size % 8 == 0:
        yield _create_onnx_group_query(problem, threads)


BASELINES = {
    "numpy": _create_numpy_variants,
    "torch": _create_torch_variants,
    "onnxruntime": _create_onnxruntime_variants,
    "openvino": _create_openvino_variants,
    "zentorch": _create_zentorch_variants,
}


def create_implementations(
    problem: Problem, names: Sequence[str], threads: int
) -> list[Implementation]:
    """Every variant of the libraries `names` that supports `problem`, without its `options`."""
    return [
        implementation for name in names for implementation in BASELINES[name](problem, threads)
    ]
