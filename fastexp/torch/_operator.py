"""The operators through which compiled graphs call the kernels.

fastexp::attention serves inference. fastexp::attention_forward also returns the lse and is
differentiable, by fastexp::attention_backward. Dropout's seed is an input, so all three are pure
functions, which the compiler may merge or recompute.
"""

from typing import Any

import torch
from torch import Tensor

from .._attention.arguments import Shape
from . import _call
from ._backward import compute_gradients, save_call
from ._shapes import CONTIGUOUS, allocate_lse, allocate_result, infer_result_shape, select_layout

# These have the names in `Arguments`.
_ARGUMENT_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask=None, Tensor? bias=None, Tensor? sinks=None, "
    "bool causal=False, int? q_offset=None, int[]? window=None, float? scale=None, "
    "float? softcap=None, float? dropout_p=None, Tensor? dropout_seed=None"
)
_FORWARD_SCHEMA = f"(SymInt[] shape, int layout, bool enable_gqa, {_ARGUMENT_SCHEMA})"
torch.library.define("fastexp::attention", f"{_FORWARD_SCHEMA} -> Tensor")
torch.library.define("fastexp::attention_forward", f"{_FORWARD_SCHEMA} -> (Tensor, Tensor)")
torch.library.define(
    "fastexp::attention_backward",
    "(Tensor dout, Tensor out, Tensor lse, bool return_dbias, bool enable_gqa, "
    f"{_ARGUMENT_SCHEMA}) -> Tensor[]",
)
_FORWARD_NAMES = [x.name for x in torch.ops.fastexp.attention.default._schema.arguments]
_ARGUMENT_NAMES = _FORWARD_NAMES[3:]


def trace_attention(
    arguments: _call.Arguments, enable_gqa: bool, layout: int, needs_gradients: bool
) -> Tensor | None:
    """`run_kernel` under Dynamo, for dense tensors: record an operator in the graph."""
    if arguments.get("scale") is not None:
        arguments["scale"] = float(arguments["scale"])
    shape = infer_result_shape(arguments, enable_gqa)
    if shape is None:
        return None
    layout = select_layout(arguments, enable_gqa, layout)
    if needs_gradients:
        out, _ = torch.ops.fastexp.attention_forward(shape, layout, enable_gqa, **arguments)
        # Backward reads the result, which PyTorch's math kernel lets a program modify in place.
        # Inductor removes a clone even if the graph returns it.
        copy: Tensor = torch.ops.fastexp.copy(out) if layout == CONTIGUOUS else out.clone()
        return copy
    result: Tensor = torch.ops.fastexp.attention(shape, layout, enable_gqa, **arguments)
    return result


def _name_arguments(values: tuple[Any, ...]) -> _call.Arguments:
    # The dispatcher omits trailing arguments that have their defaults.
    return dict(zip(_ARGUMENT_NAMES, values, strict=False))


def _check_empty(shape: Shape, q: Tensor, k: Tensor, v: Tensor, *values: Any) -> None:
    """For a call that the kernel declined. A data-dependent size can be 0 at run time."""
    if 0 not in shape and k.shape[-2] != 0:
        raise ValueError(
            f"fastexp::attention does not support q, k and v of shapes {q.shape}, {k.shape} and "
            f"{v.shape} with these dtypes and options"
        )


# fastexp::attention


def _compute_result(shape: Shape, layout: int, enable_gqa: bool, *values: Any) -> Any:
    result = _call.run_kernel(_name_arguments(values), enable_gqa, layout)
    if result is not None:
        return result
    _check_empty(shape, *values)
    return allocate_result(values[0], shape, layout).zero_()


def _allocate_fake_result(
    shape: Shape, layout: int, enable_gqa: bool, q: Tensor, *values: Any
) -> Tensor:
    return allocate_result(q, shape, layout)


torch.library.impl("fastexp::attention", "cpu", _compute_result)
torch.library.register_fake("fastexp::attention", _allocate_fake_result)


# fastexp::attention_forward


def _compute_result_and_lse(shape: Shape, layout: int, enable_gqa: bool, *values: Any) -> Any:
    results = _call.run_kernel(_name_arguments(values) | {"return_lse": True}, enable_gqa, layout)
    if results is not None:
        return results
    _check_empty(shape, *values)
    out, lse = _allocate_result_and_lse(shape, layout, enable_gqa, *values)
    return out.zero_(), lse.fill_(-torch.inf)


def _allocate_result_and_lse(
    shape: Shape, layout: int, enable_gqa: bool, q: Tensor, *values: Any
) -> tuple[Tensor, Tensor]:
    return allocate_result(q, shape, layout), allocate_lse(q, shape)


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, layout, enable_gqa = inputs[:3]
    ctx.mark_non_differentiable(output[1])
    save_call(ctx, _name_arguments(inputs[3:]), enable_gqa, layout, *output)


def _compute_input_gradients(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
    needs_gradient = zip(_FORWARD_NAMES, ctx.needs_input_grad, strict=False)
    gradients = compute_gradients(ctx, dout, [name for name, needs in needs_gradient if needs])
    return tuple(map(gradients.get, _FORWARD_NAMES))


torch.library.impl("fastexp::attention_forward", "cpu", _compute_result_and_lse)
torch.library.register_fake("fastexp::attention_forward", _allocate_result_and_lse)
torch.library.register_autograd(
    "fastexp::attention_forward", _compute_input_gradients, setup_context=_save_context
)


# fastexp::attention_backward, whose results are those that `list_gradient_names` lists


def _run_backward(
    dout: Tensor, out: Tensor, lse: Tensor, return_dbias: bool, enable_gqa: bool, *values: Any
) -> list[Tensor]:
    call = dout, out, lse, return_dbias, enable_gqa
    arguments = _name_arguments(values)
    if gradients := _call.run_backward_kernel(*call, arguments):
        return [_match_layout(x, arguments[name]) for name, x in gradients.items()]
    _check_empty(out.shape, *values)
    return [x.zero_() for x in _allocate_gradients(*call, *values)]


def _match_layout(gradient: Tensor, x: Tensor) -> Tensor:
    """`gradient` with the strides of `empty_like(x)`, which a compiled graph expects."""
    strides = torch.empty_like(x, device="meta").stride()
    axes = zip(x.shape, strides, gradient.stride(), strict=True)
    if all(size == 1 or expected == actual for size, expected, actual in axes):
        return gradient
    return torch.empty_like(x).copy_(gradient)


def _allocate_gradients(
    dout: Tensor, out: Tensor, lse: Tensor, return_dbias: bool, enable_gqa: bool, *values: Any
) -> list[Tensor]:
    arguments = _name_arguments(values)
    names = _call.list_gradient_names(arguments, return_dbias)
    return [torch.empty_like(arguments[name]) for name in names]


torch.library.impl("fastexp::attention_backward", "cpu", _run_backward)
torch.library.register_fake("fastexp::attention_backward", _allocate_gradients)


# fastexp::copy, a clone that is opaque to the compiler

torch.library.define("fastexp::copy", "(Tensor x) -> Tensor")
torch.library.impl("fastexp::copy", "cpu", torch.clone)
torch.library.register_fake("fastexp::copy", torch.empty_like)
torch.library.register_autograd("fastexp::copy", lambda ctx, gradient: gradient)
