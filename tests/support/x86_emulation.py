"""The build whose AVX-512 back ends need only AVX2."""

import os
from pathlib import Path

from support.extension_builds import EXTENSION_VARIABLE, build_extension

EMULATED_BACKENDS = ["avx512_bf16", "avx512"]
BUILD_NAME = "x86-emulated"


def build_emulated_extension() -> Path:
    return build_extension(BUILD_NAME, "-Og -g1", EMULATED_BACKENDS, "-DFASTEXP_EMULATE_X86=ON")


def is_emulated_build() -> bool:
    """Whether this process loads the emulated build."""
    return Path(os.environ.get(EXTENSION_VARIABLE, "")).parent.name.startswith(BUILD_NAME)
