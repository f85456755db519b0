"""Loads the compiled library."""

import os
import threading
from typing import Any

import ml_dtypes
import numpy as np

try:
    from ._fastexp import ffi, lib
except ModuleNotFoundError as error:
    if error.name != "fastexp._fastexp":
        raise
    _checkout = os.path.dirname(os.path.dirname(__file__))
    raise ImportError(
        f"fastexp was imported from its sources in {_checkout}, where it is not built. If you have "
        "run `pip install .`, start Python in another directory, since the current one comes first "
        "on its path. To work in this one, run `pip install -e .` in it."
    ) from None

__all__ = ["BFLOAT16", "create_exception", "ffi", "lib"]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

if not lib.fx_py_import_numpy_api(id(BFLOAT16)):
    raise ImportError("fastexp could not load numpy's C API")

_signal_exceptions: list[Any] = [None]
lib.fx_py_watch_signals(threading.main_thread().ident, id(_signal_exceptions))


def create_exception(status: int, function: str) -> BaseException:
    """The exception for a status other than FX_OK."""
    if status == lib.FX_OUT_OF_MEMORY:
        return MemoryError(f"{function} could not allocate its working memory")
    error: BaseException = _signal_exceptions[0]
    _signal_exceptions[0] = None
    return error
