"""The shapes that bench/sdpa.py runs, and the jobs in which fastexp is measured against itself."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import fastexp

from .. import arrays
from ..arrays import Array
from ..measurement.timing import Implementation
from .attention import Problem, Shape

LLAMA_PREFILL = Shape(1, 32, 8, 2048, 2048, 128, causal=True)
LLAMA_DECODE = Shape(1, 32, 8, 1, 2048, 128)
LONG_DECODE = Shape(1, 32, 8, 1, 32768, 128)
WHISPER = Shape(1, 20, 20, 1500, 1500, 64)
SHORT_BATCH = Shape(8, 12, 12, 128, 128, 64)
PAGE_SIZE = 16

SHAPES = {
    "default": [LLAMA_PREFILL, WHISPER, SHORT_BATCH, LLAMA_DECODE],
    # The next two are the tables published in PyTorch's pull requests 151441, 176881 and 177645.
    "models": [
        LLAMA_PREFILL,
        LLAMA_DECODE,
        Shape(1, 16, 16, 6400, 6400, 80),
        WHISPER,
        replace(WHISPER, batch=8),
    ],
    "lengths": [Shape(1, 16, 16, 2**n, 2**n, d) for d in (64, 128, 256) for n in range(9, 17)],
    "prefill": [
        LLAMA_PREFILL,
        WHISPER,
        Shape(1, 4, 4, 6400, 6400, 80),
        Shape(1, 16, 16, 2048, 2048, 128),
        SHORT_BATCH,
    ],
    "decode": [LLAMA_DECODE, LONG_DECODE, Shape(16, 32, 8, 1, 4096, 128)],
    "memory": [Shape(1, 2, 2, 65536, 65536, 64, causal=True)],
}


@dataclass(frozen=True)
class Job:
    """Implementations that are all fastexp; the first is the baseline for the others."""

    title: str
    implementations: list[Implementation]


def create_option_jobs(dtype: np.dtype[Any], offset: int) -> Iterator[Job]:
    shape = Shape(1, 8, 8, 4096, 4096, 64)
    dense, rng = Problem.create_random(shape, dtype, offset), np.random.default_rng(0)
    scores, block = (shape.queries, shape.keys), np.arange(shape.keys) // 512
    heads = np.arange(1, shape.q_heads + 1, dtype=np.float32)
    problems = {
        "dense": dense,
        "causal": replace(dense, shape=replace(shape, causal=True)),
        "causal window of 256": replace(dense, shape=replace(shape, causal=True, window=256)),
        "block-diagonal mask": replace(dense, options={"mask": block[:, None] == block}),
        "random mask": replace(dense, options={"mask": rng.random(scores, np.float32) < 0.9}),
        "bias": replace(dense, options={"bias": arrays.create_normal(scores, dtype, seed=3)}),
        "ALiBi": replace(dense, options={"alibi_slopes": np.exp2(-8 * heads / shape.q_heads)}),
        "sinks": replace(dense, options={"sinks": heads}),
        "softcap": replace(dense, options={"softcap": 5.0}),
    }
    yield Job(
        str(shape), [problem.create_implementation(name) for name, problem in problems.items()]
    )


def create_varlen_jobs(dtype: np.dtype[Any], offset: int) -> Iterator[Job]:
    lengths = [3, 4096, 17, 1, 700, 64, 129, 2000, 9, 350, 31, 1100]
    sequences = [
        Problem.create_random(Shape(1, 8, 2, length, length, 128, causal=True), dtype, offset)
        for length in lengths
    ]
    starts = np.cumsum([0, *lengths])
    q, k, v = (
        arrays.copy_aligned(np.concatenate([getattr(s, name)[0].swapaxes(0, 1) for s in sequences]))
        for name in "qkv"
    )

    def compute_error(packed: Array) -> float:
        parts = zip(sequences, np.split(packed, starts[1:-1]), strict=True)
        return float(
            np.max([sequence.compute_error(part.swapaxes(0, 1)) for sequence, part in parts])
        )

    calls = [sequence.create_implementation().call for sequence in sequences]
    separate_calls = Implementation(
        "a call for each sequence",
        lambda: [call() for call in calls],
        lambda outs: np.concatenate([out[0].swapaxes(0, 1) for out in outs]),
        compute_error=compute_error,
    )
    varlen = partial(fastexp.attention_varlen, q, k, v, starts, starts, causal=True)
    title = f"{len(lengths)} sequences of 1 to {max(lengths)}, 8/2, 128, causal"
    yield Job(
        title, [separate_calls, Implementation("varlen", varlen, compute_error=compute_error)]
    )


def _create_paged_job(shape: Shape, dtype: np.dtype[Any], offset: int) -> Job:
    problem = Problem.create_random(shape, dtype, offset)
    page_count = shape.batch * shape.keys // PAGE_SIZE
    table = (
        np.random.default_rng(0).permutation(page_count).astype(np.int32).reshape(shape.batch, -1)
    )

    def scatter_pages(cache: Array) -> Array:
        pages = arrays.allocate_aligned(
            (page_count, shape.kv_heads, PAGE_SIZE, shape.head_size), dtype, offset
        )
        pages[table] = cache.reshape(shape.batch, shape.kv_heads, -1, *pages.shape[2:]).swapaxes(
            1, 2
        )
        return pages

    inputs = problem.q, scatter_pages(problem.k), scatter_pages(problem.v)
    lengths = np.full(shape.batch, shape.keys)
    call = partial(fastexp.attention_paged, *inputs, table, lengths, causal=shape.causal)
    paged = Implementation(
        f"shuffled pages of {PAGE_SIZE}", call, compute_error=problem.compute_error
    )
    return Job(str(shape), [problem.create_implementation("contiguous"), paged])


def create_paged_jobs(dtype: np.dtype[Any], offset: int) -> Iterator[Job]:
    yield _create_paged_job(Shape(8, 32, 8, 1, 4096, 128), dtype, offset)
    yield _create_paged_job(Shape(1, 32, 8, 512, 4096, 128, causal=True), dtype, offset)


JOBS = {"options": create_option_jobs, "varlen": create_varlen_jobs, "paged": create_paged_jobs}
