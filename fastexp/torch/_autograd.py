"""Connects the result of an eager call to autograd, at less cost than an operator would."""

from typing import Any

import torch
from torch import Tensor

from . import _call
from ._backward import compute_gradients, save_call

_NO_DATA = torch.empty(0, device="cpu")


def run_with_autograd(arguments: _call.Arguments, enable_gqa: bool, layout: int) -> Tensor | None:
    """`run_kernel`, with a result that has a `grad_fn`."""
    results = _call.run_kernel(arguments | {"return_lse": True}, enable_gqa, layout)
    if results is None:
        return None
    # PyTorch saves a converted copy of a bool mask, so a program may reuse the original.
    if (mask := arguments.get("mask")) is not None:
        arguments["mask"] = _copy_without_broadcast(mask)
    inputs = [arguments.get(name) for name in _call.DIFFERENTIABLE_NAMES]
    for name, x in zip(_call.DIFFERENTIABLE_NAMES, inputs, strict=True):
        if x is not None and x.is_inference():  # which autograd cannot save
            arguments[name] = x.clone()
    result: Tensor = Attention.apply(*inputs, (arguments, enable_gqa, layout, *results))
    return result


def _copy_without_broadcast(x: Tensor) -> Tensor:
    return x[tuple(slice(None if stride else 1) for stride in x.stride())].clone()


class Attention(torch.autograd.Function):
    """Its inputs are the DIFFERENTIABLE_NAMES, and a tuple of `save_call`'s arguments.

    PyTorch's math kernel lets a program modify the result in place. To allow that without a copy,
    this saves an alias that autograd does not check, and recomputes it if the result has changed.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        arguments, enable_gqa, layout, out, lse = inputs[-1]
        save_call(ctx, arguments, enable_gqa, layout, out.data, lse)
        # It shares out's version counter but not its memory, which checkpointing must free.
        ctx.version_tracker = out.detach()
        ctx.version_tracker.data = _NO_DATA
        ctx.out_version = out._version
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        needs_gradient = zip(_call.DIFFERENTIABLE_NAMES, ctx.needs_input_grad, strict=False)
        names = [name for name, is_needed in needs_gradient if is_needed]
        is_out_modified = ctx.version_tracker._version != ctx.out_version
        gradients = compute_gradients(ctx, dout, names, is_out_modified)
        return *map(gradients.get, _call.DIFFERENTIABLE_NAMES), None
