"""A forward and backward pass on PyTorch's tensors, and the error of its results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import arrays
from ..arrays import Array
from ..baselines.libraries import from_torch, to_torch
from ..measurement.timing import Implementation
from ..references.metrics import compute_relative_rms_error
from .attention import Problem, Shape

# Backward's five GEMMs follow forward's two.
FLOPS_PER_FORWARD_FLOP = 3.5

type Attention = Callable[..., Tensor]  # with the signature of scaled_dot_product_attention


@dataclass(frozen=True)
class TrainingProblem:
    """The shape has no window, and equal lengths if it is causal."""

    shape: Shape
    operands: Sequence[Tensor]  # q, k and v
    dout: Tensor
    dropout_p: float

    @classmethod
    def create_random(
        cls, shape: Shape, dtype: np.dtype[Any], dropout_p: float, offset: int = 0
    ) -> TrainingProblem:
        forward = Problem.create_random(shape, dtype, offset)
        operands = [to_torch(x).requires_grad_() for x in (forward.q, forward.k, forward.v)]
        dout = arrays.create_normal((*forward.q.shape[:-1], shape.value_size), dtype, 3, offset)
        return cls(shape, operands, to_torch(dout), dropout_p)

    def run(self, attend: Attention) -> list[Tensor]:
        """[out, dq, dk, dv]. Every call has the same dropout mask."""
        out = self._run_forward(attend, *self.operands)
        return [out.detach(), *torch.autograd.grad(out, self.operands, self.dout)]

    def create_implementation(self, name: str, attend: Attention) -> Implementation:
        """Its error is the largest of out's, dq's, dk's and dv's, in one group of heads."""
        return Implementation(
            name,
            partial(self.run, attend),
            lambda results: np.concatenate([from_torch(x).ravel() for x in self._select(results)]),
            compute_error=partial(self._compute_error, attend),
        )

    def _run_forward(self, attend: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.dropout_p:
            torch.default_generator.manual_seed(0)
        is_grouped = self.shape.q_heads != self.shape.kv_heads
        return attend(q, k, v, None, self.dropout_p, self.shape.causal, enable_gqa=is_grouped)

    def _select(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The heads of each tensor that belong to the last sequence's last KV head."""
        return [x[-1, -(x.shape[1] // self.shape.kv_heads) :] for x in tensors]

    def _compute_error(self, attend: Attention, actual: Array) -> float:
        selected = self._select([*self.operands, self.dout])
        q, k, v, dout = (x.detach().double().requires_grad_() for x in selected)
        scores = q @ k.mT * self.shape.head_size**-0.5
        if self.shape.causal:
            scores = scores + torch.full_like(scores[0], -torch.inf).triu(1)
        probabilities = scores.softmax(-1)
        if self.dropout_p:
            probabilities = probabilities * self._compute_keep_mask(attend) / (1 - self.dropout_p)
        out = probabilities @ v
        results = out.detach(), *torch.autograd.grad(out, (q, k, v), dout)
        expected = [x.numpy().ravel() for x in results]
        parts = np.split(actual, np.cumsum([x.size for x in expected[:-1]]))
        return float(np.max(list(map(compute_relative_rms_error, expected, parts, strict=True))))

    def _compute_keep_mask(self, attend: Attention) -> Tensor:
        """The selected heads' mask. With v the identity, a dropped key's column is 0."""
        q, k = (x.new_zeros(*x.shape[:-1], 1) for x in self.operands[:2])
        v = torch.eye(self.shape.keys, dtype=q.dtype).expand(*k.shape[:-1], -1)
        return self._select([self._run_forward(attend, q, k, v)])[0] != 0
