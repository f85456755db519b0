"""The back ends that a test run must run or report as skipped."""

import os
import platform
import sys

import pytest

import fastexp
from support import x86_emulation
from support.extension_builds import EXTENSION_VARIABLE
from support.requirements import report_missing

X86_BACKENDS = ["avx512_bf16", "avx512", "avx2"]
NEON_BACKENDS = ["neon_bf16", "neon"]
SVE_BACKENDS = ["sve_bf16", "sve"]


def list_expected_backends() -> list[str]:
    """Every back end of this architecture, or only those that a special build or QEMU is for."""
    if x86_emulation.is_emulated_build():
        return x86_emulation.EMULATED_BACKENDS
    if EXTENSION_VARIABLE in os.environ or "QEMU_CPU" in os.environ:
        return fastexp.backends()
    arm_backends = NEON_BACKENDS if sys.platform == "darwin" else SVE_BACKENDS + NEON_BACKENDS
    compiled = {"x86_64": X86_BACKENDS, "aarch64": arm_backends, "arm64": arm_backends}
    return [*compiled.get(platform.machine(), []), "scalar"]


def require_backend(name: str) -> None:
    """Skips the test if this CPU lacks `name`. In CI it fails, unless emulation covers `name`."""
    if name in fastexp.backends():
        return
    if name in x86_emulation.EMULATED_BACKENDS and not x86_emulation.is_emulated_build():
        pytest.skip(f"this CPU lacks {name}; tests/builds/test_x86_emulated.py emulates it")
    report_missing(f"a CPU that runs the back end {name}")
