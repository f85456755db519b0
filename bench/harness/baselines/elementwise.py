"""The baselines' implementations of the elementwise functions."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.special

import fastexp

from .. import native
from ..arrays import Array
from ..measurement.timing import Implementation
from . import libraries, mkl

BASELINES = ("numpy", "scipy", "torch", "onnxruntime", "openvino", "mkl")
TORCH_FEXP = "torch C++"

ONNX_OPERATORS: dict[str, list[tuple[str, dict[str, Any]]]] = {
    "exp": [("Exp", {})],
    "sigmoid": [("Sigmoid", {})],
    "tanh": [("Tanh", {})],
    "silu": [("com.microsoft.QuickGelu", {"alpha": 1.0})],
    "gelu": [("Gelu", {})],
    "gelu_tanh": [("Gelu", {"approximate": "tanh"}), ("com.microsoft.FastGelu", {})],
}
ONNX_FLOAT64 = ("exp", "sigmoid", "tanh")
OPENVINO_NODES: dict[str, Callable[[Any, Any], Any]] = {
    "exp": lambda ops, x: ops.exp(x),
    "sigmoid": lambda ops, x: ops.sigmoid(x),
    "tanh": lambda ops, x: ops.tanh(x),
    "silu": lambda ops, x: ops.swish(x, ops.constant(1.0, x.get_element_type())),
    "gelu": lambda ops, x: ops.gelu(x, "erf"),
    "gelu_tanh": lambda ops, x: ops.gelu(x, "tanh"),
}


def _divide_by_one_plus_exp(numerator: Array | int, exponent: Array, out: Array) -> Array:
    np.exp(exponent, out)
    out += 1
    return np.asarray(np.divide(numerator, out, out))


def _compute_numpy_gelu_tanh(x: Array, out: Array) -> Array:
    np.multiply(x, x, out)
    out *= -0.044715 * math.sqrt(8 / math.pi)
    out -= math.sqrt(8 / math.pi)
    out *= x
    return _divide_by_one_plus_exp(x, out, out)


FORMULAS: dict[str, dict[str, Callable[[Array, Array], Array]]] = {
    "numpy": {
        "exp": np.exp,
        "tanh": np.tanh,
        "sigmoid": lambda x, out: _divide_by_one_plus_exp(1, np.negative(x, out), out),
        "silu": lambda x, out: _divide_by_one_plus_exp(x, np.negative(x, out), out),
        "gelu_tanh": _compute_numpy_gelu_tanh,
    },
    "scipy": {
        "sigmoid": scipy.special.expit,
        "gelu": lambda x, out: np.multiply(x, scipy.special.ndtr(x, out), out),
    },
}


def _create_torch_implementation(name: str, x: Array, out: Array) -> Implementation:
    import torch

    # torch.nn.functional's versions of these take no `out`.
    with_out: dict[str, Any] = {
        "silu": torch._C._nn.silu,
        "gelu": torch._C._nn.gelu,
        "gelu_tanh": partial(torch._C._nn.gelu, approximate="tanh"),
    }
    function = with_out.get(name) or getattr(torch, name)
    call = partial(function, libraries.to_torch(x), out=libraries.to_torch(out))
    return Implementation("torch", call, libraries.from_torch)


@cache
def _load_torch_fexp(capability: str) -> tuple[Any, Any]:
    import torch

    flags = [
        "-std=c++20",
        f"-I{torch.__path__[0]}/include",
        f"-DCPU_CAPABILITY={capability}",
        f"-DCPU_CAPABILITY_{capability}",
        "-march=x86-64-v4" if capability == "AVX512" else "-march=x86-64-v3",
    ]
    return native.compile_and_load(
        Path(__file__).with_name("torch_fexp.cpp"),
        "void torch_fexp_u20(float *, float *, long);",
        flags,
    )


def _create_torch_fexp(x: Array, out: Array) -> Iterator[Implementation]:
    """PyTorch's fexp_u20 for the instruction set of our back end."""
    capability = fastexp.get_backend().removesuffix("_bf16").upper()
    if capability in ("AVX2", "AVX512"):
        ffi, lib = _load_torch_fexp(capability)
        pointers = ffi.from_buffer("float[]", x), ffi.from_buffer("float[]", out)
        call = partial(lib.torch_fexp_u20, *pointers, x.size)
        yield Implementation(TORCH_FEXP, call, lambda _: out, capability)


def create_implementations(
    name: str, x: Array, out: Array, names: Sequence[str], threads: int
) -> Iterator[Implementation]:
    """Function `name` from `x` to `out`, both contiguous, in each of `names` that has it."""
    dtype = out.dtype.name
    if name == "fexp_u20" and "torch" in names and dtype == "float32" and threads == 1:
        yield from _create_torch_fexp(x, out)
    if "mkl" in names and threads == 1:
        yield from mkl.create_implementations(name, x, out)
    name = "exp" if name == "fexp_u20" else name
    for baseline, formulas in FORMULAS.items():
        if baseline in names and name in formulas:
            yield Implementation(baseline, partial(formulas[name], x, out))
    if "torch" in names:
        yield _create_torch_implementation(name, x, out)
    if x.dtype != out.dtype:
        return
    if "onnxruntime" in names and dtype != "bfloat16" and (x.itemsize < 8 or name in ONNX_FLOAT64):
        for operator, attributes in ONNX_OPERATORS[name]:
            yield libraries.create_onnx_implementation(operator, [x], out, threads, **attributes)
    if "openvino" in names and dtype != "float64":
        yield libraries.create_openvino_implementation(OPENVINO_NODES[name], [x], threads)
