"""Compile the benchmarks' own C and C++ loops for this machine."""

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cffi


def compile_and_load(path: Path, declarations: str, flags: Sequence[str]) -> tuple[Any, Any]:
    """Compile the C or C++ file `path`, and return cffi's `ffi` and `lib` for `declarations`."""
    compiler = "c++" if path.suffix == ".cpp" else "cc"
    ffi = cffi.FFI()
    ffi.cdef(declarations)
    with tempfile.TemporaryDirectory() as build_directory:
        library = f"{build_directory}/{path.stem}.so"
        subprocess.run(
            [compiler, "-O3", "-shared", "-fPIC", *flags, path, "-o", library], check=True
        )
        return ffi, ffi.dlopen(library)
