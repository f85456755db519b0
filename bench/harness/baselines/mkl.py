"""MKL's AVX2 kernels for exp, from the `mkl` wheel.

They are called directly, because the public vmsExp selects generic code on AMD CPUs.
"""

from collections.abc import Iterator
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, files
from pathlib import Path
from typing import Any

import cffi

import fastexp

from ..arrays import Array
from ..measurement.timing import Implementation

PREFIXES = {"float32": "s", "float64": "d"}
# High accuracy is within 1 ULP, low accuracy within 4, and enhanced performance has half the bits.
SUFFIXES = {"HA": "ynn", "LA": "ynn", "EP": "nnn"}


@cache
def find_library() -> str | None:
    """The path of the library of AVX2 kernels, or None if it is absent or the CPU lacks AVX2."""
    try:
        paths = [path for path in files("mkl") or () if "libmkl_vml_avx2.so" in path.name]
    except PackageNotFoundError:
        return None
    return (
        str(Path(paths[0].locate()).resolve()) if paths and "avx2" in fastexp.backends() else None
    )


@cache
def _load_kernel(prefix: str, mode: str) -> tuple[Any, Any]:
    name = f"mkl_vml_kernel_{prefix}Exp_L9{mode}{SUFFIXES[mode]}"
    ffi = cffi.FFI()
    ffi.cdef(f"void {name}(int, void *, void *);")
    # The library has no run path for its dependency. Lazy binding skips the symbols of MKL's other
    # libraries, which these kernels do not use.
    path = Path(str(find_library()))
    ffi.dlopen(str(path.with_name(path.name.replace("vml_avx2", "core"))), ffi.RTLD_LAZY)
    return ffi, getattr(ffi.dlopen(str(path), ffi.RTLD_LAZY), name)


def create_implementations(name: str, x: Array, out: Array) -> Iterator[Implementation]:
    """Function `name` from `x` to `out` on one thread, in each comparable accuracy mode."""
    if name not in ("exp", "fexp_u20") or x.dtype != out.dtype or x.dtype.name not in PREFIXES:
        return
    for mode in ["EP"] if name == "fexp_u20" and x.dtype.name == "float32" else ["HA", "LA"]:
        ffi, kernel = _load_kernel(PREFIXES[x.dtype.name], mode)
        call = partial(kernel, x.size, ffi.from_buffer(x), ffi.from_buffer(out))
        yield Implementation("mkl", call, lambda _: out, mode)
