"""The shape and strides of an attention result for Dynamo, which cannot trace C.

Sizes may be symbolic, so every comparison of sizes goes through `_is_provable`.
"""

import math

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._attention.arguments import Shape
from .._native import lib
from ._call import Arguments

DTYPES = torch.float32, torch.float64, torch.float16, torch.bfloat16
MAX_HEAD_SIZE: int = lib.FX_MAX_HEAD_SIZE
MAX_POSITION: int = lib.FX_MAX_POSITION

# Result layouts: see fx_result_layout in csrc/python/glue.h.
CONTIGUOUS: int = lib.FX_RESULT_CONTIGUOUS
LIKE_QUERY: int = lib.FX_RESULT_LIKE_QUERY
HEADS_LAST: int = lib.FX_RESULT_HEADS_LAST
LIKE_PYTORCH: int = lib.FX_RESULT_LIKE_PYTORCH


def check_operands(arguments: Arguments, enable_gqa: bool) -> bool:
    """Whether q, k and v are nonempty, of one float type, and have enough axes.

    If so, it raises RuntimeError where k and v differ in length, which PyTorch's CPU kernel misses.
    """
    q, k, v = arguments["q"], arguments["k"], arguments["v"]
    if not (q.dtype in DTYPES and q.dtype == k.dtype == v.dtype):
        return False
    if min(q.ndim, k.ndim, v.ndim) < 2 + enable_gqa:
        return False
    if _is_provable((q.numel() == 0) | (k.numel() == 0) | (v.numel() == 0)):
        return False
    if _is_provable(k.shape[-2] != v.shape[-2]):
        raise RuntimeError(f"key has {k.shape[-2]} rows, but value has {v.shape[-2]}")
    return True


def infer_result_shape(arguments: Arguments, enable_gqa: bool) -> Shape | None:
    """None for a call that is invalid, empty or past the kernel's limits.

    A data-dependent size is assumed to be nonzero and at most MAX_POSITION. The result is None if
    any other condition depends on its value.
    """
    if not check_operands(arguments, enable_gqa):
        return None
    q_shape, k_shape, v_shape = (tuple(arguments[name].shape) for name in "qkv")
    query_count, key_count, head_size, value_size = q_shape[-2], *k_shape[-2:], v_shape[-1]
    if not _is_provable((key_count == v_shape[-2]) & (q_shape[-1] == head_size)):
        return None
    if not _is_provable((head_size > 0) & (max(head_size, value_size) <= MAX_HEAD_SIZE)):
        return None
    if _is_provable(key_count > MAX_POSITION):
        return None
    scale, softcap = arguments.get("scale"), arguments.get("softcap")
    if scale is not None and not -math.inf < scale < math.inf:
        return None
    if softcap is not None and not 0 < softcap < math.inf:
        return None

    kv_axes = _broadcast_shapes(k_shape[:-2], v_shape[:-2])
    if enable_gqa and kv_axes and _is_provable(q_shape[-3] % kv_axes[-1] == 0):
        kv_axes = (*kv_axes[:-1], 1)
    elif enable_gqa or kv_axes is None:
        return None
    axes = _broadcast_shapes(q_shape[:-2], kv_axes)
    if axes is None:
        return None

    scores = (*axes, query_count, key_count)
    for name, dtypes in (("mask", (torch.bool,)), ("bias", DTYPES)):
        x = arguments.get(name)
        if x is not None and not (x.dtype in dtypes and _can_expand(tuple(x.shape), scores)):
            return None
    sinks = arguments.get("sinks")
    if sinks is not None and not (
        sinks.dtype in DTYPES and axes and _are_equal(tuple(sinks.shape), axes[-1:])
    ):
        return None
    return (*axes, query_count, value_size)


def select_layout(arguments: Arguments, enable_gqa: bool, layout: int) -> int:
    """Resolve LIKE_PYTORCH: its flash kernel keeps the query's layout, and its math kernel doesn't.

    The shapes have passed `infer_result_shape`. Eager calls use `is_flash_compatible` in
    csrc/python/attention_torch.c.
    """
    if layout != LIKE_PYTORCH:
        return layout
    q, k, v = arguments["q"], arguments["k"], arguments["v"]
    mask = arguments.get("bias" if arguments.get("mask") is None else "mask")
    rank = q.ndim
    if not (rank in (3, 4) and rank == k.ndim == v.ndim):
        return CONTIGUOUS
    if rank == 4 and mask is not None and mask.ndim not in (2, 4):
        return CONTIGUOUS
    q_shape, k_shape, v_shape = tuple(q.shape), tuple(k.shape), tuple(v.shape)
    shares_heads = enable_gqa or _is_provable(k_shape[-3] == 1)
    equal_axis_count = rank - 2 - shares_heads
    uses_flash = (
        _are_equal(k_shape, v_shape)
        and _are_equal(q_shape[:equal_axis_count], k_shape[:equal_axis_count])
        and _is_provable((q.stride(-1) == 1) & (k.stride(-1) == 1) & (v.stride(-1) == 1))
    )
    return LIKE_QUERY if uses_flash else CONTIGUOUS


def allocate_result(q: Tensor, shape: Shape, layout: int) -> Tensor:
    if layout == HEADS_LAST:
        return q.new_empty((*shape[:-3], shape[-2], shape[-3], shape[-1]))
    return torch.empty_like(q) if layout == LIKE_QUERY else q.new_empty(shape)


def allocate_lse(q: Tensor, shape: Shape) -> Tensor:
    return q.new_empty(shape[:-1], dtype=get_compute_dtype(q))


def get_compute_dtype(q: Tensor) -> torch.dtype:
    return torch.promote_types(q.dtype, torch.float32)


def _is_provable(condition: bool) -> bool:
    """`condition`, or False if it depends on the value of a data-dependent (unbacked) size."""
    if not is_dynamo_compiling():
        return condition
    # Imported late because it loads sympy.
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def _are_equal(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(_is_provable(m == n) for m, n in zip(a, b, strict=True))


def _can_expand(shape: Shape, target: Shape) -> bool:
    expanded = _broadcast_shapes(target, shape)
    return expanded is not None and _are_equal(expanded, target)


def _broadcast_shapes(a: Shape, b: Shape) -> Shape | None:
    if _are_equal(a, b):
        return a
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    sizes = []
    for m, n in zip(a, b, strict=True):
        if _is_provable(m == n) or _is_provable(n == 1):
            sizes.append(m)
        elif _is_provable(m == 1):
            sizes.append(n)
        else:
            return None
    return tuple(sizes)
