"""A call's peak memory use. It needs Linux and glibc."""

import platform
import re
from collections.abc import Callable
from pathlib import Path

import cffi

GLIBC = platform.libc_ver()[0] == "glibc"
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4

_ffi = cffi.FFI()
_ffi.cdef("int mallopt(int, int); int malloc_trim(size_t);")
_libc = _ffi.dlopen(None)


def keep_freed_memory() -> None:
    """Have malloc reuse large blocks, as tcmalloc does, so that page faults are not timed."""
    if GLIBC:
        _libc.mallopt(M_MMAP_MAX, 0)
        _libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def _get_resident_bytes(field: str) -> int:
    """Bytes under `field` of the process's status, less the pages of libraries' code."""
    sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    return 1024 * (int(sizes[field]) - int(sizes["RssFile"]))


def measure_peak_memory[T](call: Callable[[], T]) -> tuple[T, int | None]:
    """The result of `call`, and how many bytes resident memory rose by while it ran."""
    if not GLIBC:
        return call(), None
    _libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _get_resident_bytes("VmRSS")
    result = call()
    return result, _get_resident_bytes("VmHWM") - before
