"""The choice of back end and thread count."""

import operator
import os
from collections.abc import Callable
from itertools import count
from typing import Any

from ._cpu_limit import count_usable_cpus
from ._native import ffi, lib

MAX_THREADS = 4096


def _list_names(get_name: Callable[[int], Any]) -> list[str]:
    names = iter(map(get_name, count()).__next__, ffi.NULL)
    return [ffi.string(name).decode() for name in names]


def list_cpu_features() -> list[str]:
    feature_bits = lib.fx_detect_cpu_features()
    return [
        name
        for bit, name in enumerate(_list_names(lib.fx_get_feature_name))
        if feature_bits >> bit & 1
    ]


def backends() -> list[str]:
    """The back ends that this CPU runs, best first.

    >>> fastexp.backends()[-1]
    'scalar'
    """
    return _list_names(lib.fx_get_backend_name)


def get_backend() -> str:
    """The back end in use."""
    return backends()[int(lib.fx_get_backend())]


def set_backend(name: str) -> None:
    """Use one of `backends()` from now on, in every thread."""
    _set_backend(name, "name")


def _set_backend(name: str, source: str) -> None:
    supported = backends()
    if name not in supported:
        raise ValueError(f"{source}={name!r} is not a back end that this CPU runs: {supported}")
    lib.fx_set_backend(supported.index(name))


def get_num_threads() -> int:
    """The most threads that one call uses, the caller's included."""
    return int(lib.fx_get_num_threads())


def set_num_threads(n: int) -> None:
    """Let each call use at most `n` threads. Results don't depend on it."""
    try:
        n = operator.index(n)
    except TypeError:
        raise TypeError(f"n must be an integer, not {type(n).__name__}") from None
    if not 1 <= n <= MAX_THREADS:
        raise ValueError(f"n must be from 1 to {MAX_THREADS} threads, not {n}")
    lib.fx_set_num_threads(n)


def _read_openmp_count(variable: str) -> int:
    """The count for the outermost level, or 0: an invalid value is OpenMP's error to report."""
    value = os.environ.get(variable, "").partition(",")[0].strip().removeprefix("+")
    return int(value) if value.isdecimal() else 0


def _get_default_thread_count() -> int:
    if setting := os.environ.get("FASTEXP_NUM_THREADS", "").strip():
        if not (setting.isdecimal() and 1 <= int(setting) <= MAX_THREADS):
            raise ValueError(
                f"FASTEXP_NUM_THREADS must be from 1 to {MAX_THREADS}, not {setting!r}"
            )
        return int(setting)
    requested = _read_openmp_count("OMP_NUM_THREADS") or count_usable_cpus()
    return min(requested, _read_openmp_count("OMP_THREAD_LIMIT") or MAX_THREADS, MAX_THREADS)


set_num_threads(_get_default_thread_count())
if _requested := os.environ.get("FASTEXP_BACKEND"):
    _set_backend(_requested, "FASTEXP_BACKEND")
