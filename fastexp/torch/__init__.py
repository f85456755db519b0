"""fastexp's attention behind PyTorch's interface."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _is_torch_function_mode_enabled
from torch.jit._builtins import _register_builtin

from ._call import PLAIN_TENSOR_TYPES, Arguments
from ._dispatch import try_attention
from ._modes import call_through_modes, pytorch_attention
from ._shapes import LIKE_PYTORCH

__all__ = ["scaled_dot_product_attention"]

NUMBER_TYPES = float, int, np.floating, np.integer, torch.SymFloat


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`.

    It reads the tensors in place and runs on PyTorch's threads, also under `torch.compile` and
    autocast, and is differentiable. Calls on another device go to PyTorch's own function, as do
    invalid ones, for its errors. As there, `is_causal` lets query i see keys 0 to i. Dropout draws
    its seed from PyTorch's CPU generator, but its mask differs from PyTorch's.

    >>> import torch
    >>> from fastexp.torch import scaled_dot_product_attention
    >>> q = k = torch.zeros(3, 8)
    >>> v = torch.tensor([[0.0], [2.0], [4.0]])
    >>> scaled_dot_product_attention(q, k, v, is_causal=True).ravel()
    tensor([0., 1., 2.])
    """
    if _is_torch_function_mode_enabled():
        mode_result: Tensor = call_through_modes(
            scaled_dot_product_attention, pytorch_attention, query, key, value, attn_mask,
            dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa,
        )  # fmt: skip
        return mode_result

    # Types are checked before values, because an fx proxy has no truth value.
    arguments: Arguments = {"q": query, "k": key, "v": value}
    is_supported = (
        type(query) in PLAIN_TENSOR_TYPES
        and type(is_causal) is type(enable_gqa) is bool
        and isinstance(dropout_p, NUMBER_TYPES)
        and (scale is None or isinstance(scale, NUMBER_TYPES))
    )
    if attn_mask is None:
        pass
    elif type(attn_mask) not in PLAIN_TENSOR_TYPES:
        if dispatch := _get_causal_bias_dispatch(attn_mask):
            return dispatch(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        is_supported = False
    elif (dtype := attn_mask.dtype) is torch.bool:
        arguments["mask"] = attn_mask
    elif is_supported:
        arguments["bias"] = attn_mask
        is_supported = dtype in (torch.float32, query.dtype) or (
            dtype is not torch.float64 and torch.is_autocast_enabled("cpu")
        )
    if is_supported:
        if dropout_p != 0:
            arguments["dropout_p"] = dropout_p
        if is_causal:
            arguments["causal"] = True
        if scale is not None:
            arguments["scale"] = scale
        result = try_attention(arguments, enable_gqa, LIKE_PYTORCH)
        if result is not None:
            return result
    return pytorch_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


# TorchScript compiles a call of this function to PyTorch's operator.
_register_builtin(scaled_dot_product_attention, "aten::scaled_dot_product_attention")


def _get_causal_bias_dispatch(mask: Any) -> Callable[..., Tensor] | None:
    """A CausalBias holds no values, and PyTorch overlooks that once its function is replaced."""
    module = sys.modules.get("torch.nn.attention.bias")  # which is slow to import
    return mask._dispatch if module and isinstance(mask, module.CausalBias) else None
