"""Runs the attention kernels on PyTorch's tensors and threads."""

import ctypes
import os
from typing import Any

import torch
from torch import Tensor

from .._attention.call import attend_tensors, differentiate_tensors, import_torch_api

# q, k and v, and any options of `fastexp.attention`, by name. Arrays are float or bool tensors,
# and `q_offset` is 0 by default.
type Arguments = dict[str, Any]
type Gradients = dict[str, Tensor]  # by the argument's name

DIFFERENTIABLE_NAMES = "q", "k", "v", "bias", "sinks"
# A subclass may give its data any meaning.
PLAIN_TENSOR_TYPES = (Tensor, torch.nn.Parameter)

import_torch_api(torch)

# PyTorch's OpenMP workers spin after each of its operations, and would slow a pool of our own.
_gomp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_gomp_address = ctypes.cast(_gomp_parallel or 0, ctypes.c_void_p).value or 0


def _disable_openmp() -> None:
    """A forked child would deadlock waiting for the parent's OpenMP workers."""
    global _gomp_address
    _gomp_address = 0


os.register_at_fork(after_in_child=_disable_openmp)


def run_kernel(arguments: Arguments, enable_gqa: bool, layout: int) -> Any:
    """The result in `layout`, or (result, lse) with `return_lse`.

    None if the call is invalid, or a tensor is empty or not dense.
    """
    return attend_tensors(arguments, enable_gqa, layout, _gomp_address, torch.get_num_threads())


def list_gradient_names(arguments: Arguments, return_dbias: bool) -> list[str]:
    """The arguments whose gradients the backward kernel computes."""
    return [
        name
        for name in DIFFERENTIABLE_NAMES
        if arguments.get(name) is not None and (return_dbias or name != "bias")
    ]


def run_backward_kernel(
    dout: Tensor, out: Tensor, lse: Tensor, return_dbias: bool, enable_gqa: bool,
    arguments: Arguments,
) -> Gradients | None:  # fmt: skip
    """`dout` and `out` are (..., heads, queries, columns). None as for `run_kernel`."""
    backward_arguments = {"dout": dout, "out": out, "lse": lse, "return_dbias": return_dbias}
    gradients = differentiate_tensors(
        arguments | backward_arguments, enable_gqa, _gomp_address, torch.get_num_threads()
    )
    if gradients is None:
        return None
    return {
        name: x if x.shape == (shape := arguments[name].shape) else x.sum_to_size(shape)
        for name, x in zip(DIFFERENTIABLE_NAMES, gradients, strict=True)
        if x is not None
    }
