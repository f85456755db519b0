"""Decides whether the kernel runs a call on tensors, eagerly and under torch.compile."""

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _get_flash_sdp_enabled,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import _call
from ._autograd import run_with_autograd
from ._call import PLAIN_TENSOR_TYPES
from ._operator import trace_attention
from ._shapes import CONTIGUOUS, LIKE_PYTORCH, check_operands

_OPTIONAL_TENSOR_NAMES = "mask", "bias", "sinks"
_AUTOCAST_NAMES = "q", "k", "v", "bias"
_SEED_LIMIT = 2**63 - 1


def try_attention(arguments: _call.Arguments, enable_gqa: bool, layout: int) -> Tensor | None:
    """The kernel's result in `layout`, or None if PyTorch must compute or reject the call.

    It may modify `arguments`. HEADS_LAST needs `enable_gqa`. Any `dropout_p` is a nonzero number,
    whose `dropout_seed` this function draws.
    """
    tensors = [arguments["q"], arguments["k"], arguments["v"]]
    for name in _OPTIONAL_TENSOR_NAMES:
        if name in arguments and arguments[name] is not None:
            tensors.append(arguments[name])
    needs_gradients = False
    for x in tensors:
        if type(x) not in PLAIN_TENSOR_TYPES:
            return None
        if x.requires_grad:
            needs_gradients = torch.is_grad_enabled()
            if layout == LIKE_PYTORCH and x is arguments.get("bias"):
                layout = CONTIGUOUS  # PyTorch would use its math kernel
    if not tensors[0].is_cpu:  # the other devices are checked later, at less cost
        return None
    if forward_ad._current_level >= 0:
        return None
    if _are_functorch_transforms_active():
        if not _is_untransformed_recomputation(tensors):
            return None
        with temporarily_clear_interpreter_stack():
            return try_attention(arguments, enable_gqa, layout)
    if layout == LIKE_PYTORCH and not _get_flash_sdp_enabled():
        layout = CONTIGUOUS
    # The first test is the cheaper one.
    if _is_any_autocast_enabled() and torch.is_autocast_enabled("cpu"):
        for name in _AUTOCAST_NAMES:
            arguments[name] = _apply_autocast(arguments.get(name))

    if is_compiling := is_dynamo_compiling():
        # An exported graph should run without fastexp.
        if torch.compiler.is_exporting() or not _are_dense_on_cpu(tensors):
            return None
    elif _is_tracing() or _len_torch_dispatch_stack():
        return None  # tracers and dispatch modes would not see the kernel's work

    if "dropout_p" in arguments:
        if not 0 < arguments["dropout_p"] <= 1:
            return None
        arguments["dropout_p"] = float(arguments["dropout_p"])
        arguments["dropout_seed"] = torch.randint(_SEED_LIMIT, (), device="cpu")
        if layout == LIKE_PYTORCH:
            layout = CONTIGUOUS  # PyTorch would use its math kernel

    if is_compiling:
        return trace_attention(arguments, enable_gqa, layout, needs_gradients)
    run = run_with_autograd if needs_gradients else _call.run_kernel
    result: Tensor | None = run(arguments, enable_gqa, layout)
    if result is None and _are_dense_on_cpu(tensors):
        check_operands(arguments, enable_gqa)  # raises for the error that PyTorch would miss
    return result


def _is_untransformed_recomputation(tensors: list[Tensor]) -> bool:
    """Whether a checkpoint repeats, in a transformed backward pass, a call that used the kernel."""
    return (
        not is_dynamo_compiling()
        and torch._C._current_graph_task_id() >= 0
        and not any(map(is_functorch_wrapped_tensor, tensors))
    )


def _are_dense_on_cpu(tensors: list[Tensor]) -> bool:
    return all(x.is_cpu and x.layout == torch.strided and not x.is_nested for x in tensors)


def _apply_autocast(x: Tensor | None) -> Tensor | None:
    if x is None or not x.is_floating_point() or x.dtype == torch.float64:
        return x
    return x.to(torch.get_autocast_dtype("cpu"))
