"""Lets each TorchFunctionMode see PyTorch's attention function, and then runs ours in its place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

# Bound at import, so that users may replace the attribute with our function.
pytorch_attention = torch.nn.functional.scaled_dot_product_attention
_count_pre_dispatch_modes: Callable[[], int] = torch._ops._len_torch_dispatch_stack_pre_dispatch
_get_mode_stack: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack


class _ReplacementMode(TorchFunctionMode):
    """The bottom of the mode stack, which receives the call after every other mode."""

    def __init__(self, replacement: Callable[..., Tensor]) -> None:
        self.replacement = replacement

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A pre-dispatch tracer is not on the ordinary dispatch stack, and would miss the kernel.
        if function is pytorch_attention and (
            is_dynamo_compiling() or not _count_pre_dispatch_modes()
        ):
            function = self.replacement
        return function(*args, **kwargs or {})


def has_observing_mode() -> bool:
    """Whether a mode is active other than `torch.device`'s, which ignores attention."""
    return torch._C._is_torch_function_mode_enabled() and any(
        type(mode) is not DeviceContext for mode in _get_mode_stack()
    )


def call_through_modes(
    replacement: Callable[..., Tensor], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `function`. PyTorch's attention passes through the modes and ends in `replacement`."""
    modes = _get_mode_stack()
    if any(type(mode) is _ReplacementMode for mode in modes):
        return function(*args, **kwargs)
    _set_mode_stack([_ReplacementMode(replacement), *modes])
    try:
        return function(*args, **kwargs)
    finally:
        _set_mode_stack(modes)


def _set_mode_stack(modes: list[TorchFunctionMode]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)
