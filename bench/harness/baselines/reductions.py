"""The baselines' implementations of softmax, log_softmax and logsumexp."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.special

from ..arrays import Array
from ..measurement.timing import Implementation
from . import libraries

BASELINES = ("numpy", "scipy", "torch", "onnxruntime")
ONNX_OPERATORS = {"softmax": "Softmax", "log_softmax": "LogSoftmax"}


def _reduce_with_numpy(name: str, x: Array, axis: int | None, out: Array) -> Any:
    row_max = x.max(axis, keepdims=True)
    np.exp(np.subtract(x, row_max, out), out)
    row_sum = out.sum(axis, keepdims=True)
    if name == "softmax":
        return np.multiply(out, 1 / row_sum, out)
    log_sum = np.log(row_sum) + row_max
    return log_sum if name == "logsumexp" else np.subtract(x, log_sum, out)


def _view_in_memory_order(
    x: Array, axis: int | None, out: Array
) -> tuple[Array, int, Array, Callable[[Array], Array]]:
    """(x, axis, out) as C-ordered views with one reduced axis, and the inverse for a result."""
    reorder: Any = np.asarray if x.flags.c_contiguous else np.transpose
    stored, target = reorder(x), reorder(out)
    if axis is None:
        shape = stored.shape
        return (
            stored.ravel(),
            0,
            target.ravel(),
            lambda y: reorder(y.reshape(shape) if y.size > 1 else y),
        )
    return stored, axis % x.ndim if x.flags.c_contiguous else ~axis % x.ndim, target, reorder


def _create_tensor_implementations(
    name: str, x: Array, axis: int | None, out: Array, names: Sequence[str], threads: int
) -> Iterator[Implementation]:
    x, dim, out, restore = _view_in_memory_order(x, axis, out)
    reduces = name == "logsumexp"
    if reduces:
        out = np.empty((*x.shape[:dim], 1, *x.shape[dim + 1 :]), x.dtype)
    if "torch" in names:
        import torch

        options = {"keepdim": True} if reduces else {}
        call = partial(
            getattr(torch, name), libraries.to_torch(x), dim, out=libraries.to_torch(out), **options
        )
        yield Implementation("torch", call, lambda y: restore(libraries.from_torch(y)))
    if "onnxruntime" in names and x.dtype.name != "bfloat16":
        if reduces:
            implementation = libraries.create_onnx_implementation(
                "ReduceLogSumExp", [x, np.array([dim])], out, threads
            )
        else:
            implementation = libraries.create_onnx_implementation(
                ONNX_OPERATORS[name], [x], out, threads, axis=dim
            )
        yield Implementation(
            implementation.name, implementation.call, lambda y: restore(implementation.to_numpy(y))
        )


def create_implementations(
    name: str, x: Array, axis: int | None, out: Array, names: Sequence[str], threads: int
) -> Iterator[Implementation]:
    """Reduction `name` in the libraries `names`. `x` and `out` share a C or Fortran layout."""
    if "numpy" in names:
        yield Implementation("numpy", partial(_reduce_with_numpy, name, x, axis, out))
    if "scipy" in names and x.dtype.name != "bfloat16":
        yield Implementation("scipy", partial(getattr(scipy.special, name), x, axis))
    yield from _create_tensor_implementations(name, x, axis, out, names, threads)
