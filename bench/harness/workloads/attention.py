"""An attention problem: its shape, its inputs, and the error of any result."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import fastexp

from .. import arrays
from ..arrays import Array
from ..measurement.timing import Implementation
from ..references.attention import compute_reference

CHECKED_HEADS, CHECKED_ROWS = 4, 6
# Above the error of any correct implementation, and far below the error of a wrong mask or scale.
ERROR_LIMITS = {"float64": 1e-12, "float32": 1e-4, "float16": 3e-3, "bfloat16": 3e-2}
FAST_ERROR_LIMIT = 1e-2


@dataclass(frozen=True)
class Shape:
    batch: int
    q_heads: int
    kv_heads: int
    queries: int
    keys: int
    head_size: int
    value_size: int = 0  # 0 means head_size
    causal: bool = False  # the queries are the newest tokens
    window: int = 0  # the most keys that a causal query attends to; 0 means all
    transposed: bool = False  # the memory layout is (B, L, H, D)

    def __post_init__(self) -> None:
        object.__setattr__(self, "value_size", self.value_size or self.head_size)

    def __str__(self) -> str:
        sizes = "/".join(map(str, dict.fromkeys([self.head_size, self.value_size])))
        labels = ["causal"] * self.causal + [f"window {self.window}"] * bool(self.window)
        heads, lengths = f"{self.q_heads}/{self.kv_heads}", f"{self.queries}x{self.keys}"
        return ", ".join(
            [str(self.batch), heads, lengths, sizes, *labels] + ["BLHD"] * self.transposed
        )

    @property
    def query_heads_per_kv_head(self) -> int:
        return self.q_heads // self.kv_heads

    @property
    def visible_ranges(self) -> tuple[Array, Array]:
        """For each query, the start and the exclusive end of its visible keys."""
        stop = np.full(self.queries, self.keys)
        if self.causal:
            stop += np.arange(1 - self.queries, 1)
        return np.maximum(stop - (self.window or self.keys), 0), stop

    @property
    def flops(self) -> int:
        """The FLOPs of the QK and PV GEMMs, for visible keys only."""
        start, stop = self.visible_ranges
        pairs = self.batch * self.q_heads * int((stop - start).sum())
        return 2 * pairs * (self.head_size + self.value_size)

    @property
    def cache_elements(self) -> int:
        """Elements of K and V that are visible to some query."""
        keys = self.keys - int(self.visible_ranges[0][0])
        return self.batch * self.kv_heads * keys * (self.head_size + self.value_size)


@dataclass(frozen=True)
class Problem:
    shape: Shape
    q: Array
    k: Array
    v: Array
    # Any of mask and bias, both (Lq, Lk), softcap, alibi_slopes and sinks.
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def create_random(cls, shape: Shape, dtype: np.dtype[Any], offset: int = 0) -> Problem:
        """Standard normal operands that start `offset` bytes into a cache line."""

        def create_operand(seed: int, heads: int, length: int, size: int) -> Array:
            if not shape.transposed:
                return arrays.create_normal((shape.batch, heads, length, size), dtype, seed, offset)
            return arrays.create_normal(
                (shape.batch, length, heads, size), dtype, seed, offset
            ).swapaxes(1, 2)

        q = create_operand(0, shape.q_heads, shape.queries, shape.head_size)
        k = create_operand(1, shape.kv_heads, shape.keys, shape.head_size)
        return cls(shape, q, k, create_operand(2, shape.kv_heads, shape.keys, shape.value_size))

    def create_implementation(self, name: str = "fastexp", **extra_options: Any) -> Implementation:
        """`fastexp.attention` on this problem."""
        options = self._all_options | extra_options
        if self.shape.causal:
            options["q_offset"] = "end"
        call = partial(fastexp.attention, self.q, self.k, self.v, **options)
        return Implementation(name, call, compute_error=self.compute_error)

    def compute_error(self, result: Array) -> float:
        """The root mean square of sampled rows' relative errors. Heads may be folded into rows."""
        result = result.reshape(*self.q.shape[:-1], self.shape.value_size)
        actual = np.stack([result[index] for index in self._expected_rows]).astype(np.float64)
        expected = np.stack(list(self._expected_rows.values()))
        squared_errors = np.square(actual - expected).sum(1) / np.square(expected).sum(1)
        return float(np.sqrt(np.mean(squared_errors)))

    @property
    def _all_options(self) -> dict[str, Any]:
        """`options`, and those that the shape implies other than q_offset."""
        options = dict(self.options)
        if self.shape.causal:
            options["causal"] = True
        if self.shape.window:
            options["window"] = self.shape.window - 1, 0
        return options

    @cached_property
    def _expected_rows(self) -> dict[tuple[int, int, int], Array]:
        """The reference output for a sample of (batch, head, query) indices."""
        shape, rng = self.shape, np.random.default_rng(0)

        def sample_indices(length: int, count: int) -> list[int]:
            return sorted({0, length - 1, *rng.integers(length, size=count - 2).tolist()})

        expected: dict[tuple[int, int, int], Array] = {}
        with threadpool_limits(1, user_api="blas"):  # spinning workers would disturb the timing
            for flat_head in sample_indices(shape.batch * shape.q_heads, CHECKED_HEADS):
                batch, head = divmod(flat_head, shape.q_heads)
                rows = sample_indices(shape.queries, CHECKED_ROWS)
                outputs = self._compute_reference_rows(batch, head, np.array(rows))
                expected |= {(batch, head, row): x for row, x in zip(rows, outputs, strict=True)}
        return expected

    def _compute_reference_rows(self, batch: int, head: int, rows: Array) -> Array:
        """(len(rows), Dv). Each row is a sequence of one query, so it has its own q_offset."""
        shape, options = self.shape, self._all_options
        options["q_offset"] = shape.keys - shape.queries + rows
        for name in options.keys() & {"mask", "bias"}:
            options[name] = options[name][rows, None, None]
        for name in options.keys() & {"alibi_slopes", "sinks"}:
            options[name] = options[name][[head]]
        k, v = (x[batch, head // shape.query_heads_per_kv_head] for x in (self.k, self.v))
        q = self.q[batch, head][rows, None, None]
        return compute_reference(q, k, v, **options).out[:, 0, 0]
