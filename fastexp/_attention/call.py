"""The C entry points of attention, which are defined in csrc/python/attention_*.c.

They read their arguments from a dict by name, so an option needs no code in Python.
"""

from collections.abc import Callable
from typing import Any

from .._native import lib
from . import arguments

DENSE, PACKED, PAGED = lib.FX_BATCH_DENSE, lib.FX_BATCH_PACKED, lib.FX_BATCH_PAGED

_functions: dict[str, Any] = {}
if not lib.fx_py_add_attention(id(_functions), id(arguments)):
    raise ImportError("fastexp could not create its attention functions")

# (batch layout, arguments) -> the result
attend_arrays: Callable[[int, dict[str, Any]], Any] = _functions["attend_arrays"]
# (batch layout, arguments) -> (dq, dk, dv, dbias, dsinks)
differentiate_arrays: Callable[[int, dict[str, Any]], Any] = _functions["differentiate_arrays"]
# (arguments, enable_gqa, result layout, GOMP_parallel's address or 0, thread count)
# -> the result, or None for a call that the kernel does not support
attend_tensors: Callable[[dict[str, Any], bool, int, int, int], Any] = _functions["attend_tensors"]
# (arguments, enable_gqa, GOMP_parallel's address or 0, thread count)
# -> (dq, dk, dv, dbias, dsinks), or None likewise
differentiate_tensors: Callable[[dict[str, Any], bool, int, int], Any] = _functions[
    "differentiate_tensors"
]
# (the torch module). It must precede the two functions above.
import_torch_api: Callable[[Any], None] = _functions["import_torch_api"]
