"""What autograd saves from a forward call, and which implementation computes its gradients."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import _call
from ._composite import compute_composite_gradients
from ._shapes import CONTIGUOUS, HEADS_LAST

_TENSOR_NAMES = "q", "k", "v", "mask", "bias", "sinks", "dropout_seed"


def save_call(
    ctx: Any, arguments: _call.Arguments, enable_gqa: bool, layout: int, out: Tensor, lse: Tensor
) -> None:
    ctx.options = {name: x for name, x in arguments.items() if name not in _TENSOR_NAMES}
    ctx.enable_gqa, ctx.layout = enable_gqa, layout
    ctx.save_for_backward(out, lse, *map(arguments.get, _TENSOR_NAMES))


def compute_gradients(
    ctx: Any, dout: Tensor, names: list[str], is_out_modified: bool = False
) -> _call.Gradients:
    """At least the gradients of the arguments in `names`. `ctx` has passed `save_call`."""
    out, lse, *tensors = ctx.saved_tensors
    arguments = ctx.options | dict(zip(_TENSOR_NAMES, tensors, strict=True))
    if ctx.layout == HEADS_LAST:
        dout, out = dout.transpose(-3, -2), out.transpose(-3, -2)
    is_traced = is_dynamo_compiling() or _len_torch_dispatch_stack()
    if torch.is_grad_enabled() or (not is_traced and _is_transformed(dout)):
        return compute_composite_gradients(arguments, ctx.enable_gqa, dout, names)
    if is_out_modified:
        out, lse = torch.ops.fastexp.attention_forward(
            out.shape, CONTIGUOUS, ctx.enable_gqa, **arguments
        )

    call = dout, out, lse, "bias" in names, ctx.enable_gqa
    if not is_traced and (gradients := _call.run_backward_kernel(*call, arguments)):
        return gradients
    # Tracers see the operator, and the dispatcher materializes a lazily negated or zero `dout`.
    results = torch.ops.fastexp.attention_backward(*call, **arguments)
    return dict(zip(_call.list_gradient_names(arguments, "bias" in names), results, strict=True))


def _is_transformed(dout: Tensor) -> bool:
    """Whether `dout` may be batched, dual or of a subclass, so that its data is not its value."""
    return (
        type(dout) not in _call.PLAIN_TENSOR_TYPES
        or is_legacy_batchedtensor(dout)
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )
