"""Runs the AVX-512 back ends over portable intrinsics, whatever this CPU has."""

import itertools
import re
import sys
from pathlib import Path
from typing import Any

import pytest

import fastexp
from support import backends, x86_emulation
from support.extension_builds import CHECKOUT
from support.processes import run_command
from support.requirements import (
    linux_only,
    require_build_tools,
    require_simde,
    require_tool,
    x86_only,
)

pytestmark = [linux_only, x86_only]

EMULATION = CHECKOUT / "tests/emulation"
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
# The `backend` marker must select at least these.
REQUIRED_TEST_FILES = [
    "attention/test_range.py",
    "elementwise/test_errstate.py",
    "reductions/test_masked.py",
    "reductions/test_range.py",
    "runtime/test_guard_pages.py",
]


@pytest.fixture(scope="module")
def emulation_tools() -> None:
    backends.require_backend("avx2")
    require_build_tools()
    require_simde()


@pytest.fixture(scope="module")
def extension(emulation_tools: None) -> Path:
    return x86_emulation.build_emulated_extension()


def test_backend_lists_match_the_build() -> None:
    compiled = re.findall(r"add_backend\((\w+)", (CHECKOUT / "csrc/CMakeLists.txt").read_text())
    arm_backends = backends.NEON_BACKENDS + backends.SVE_BACKENDS
    assert sorted(compiled) == sorted([*backends.X86_BACKENDS, *arm_backends, "scalar"])
    assert set(backends.X86_BACKENDS) == {*x86_emulation.EMULATED_BACKENDS, "avx2"}


@pytest.mark.parametrize(
    ("ci", "name", "outcome"),
    [("", "avx2", pytest.skip), ("true", "avx2", pytest.fail), ("true", "avx512", pytest.skip)],
)
def test_absent_backend_is_reported(
    monkeypatch: pytest.MonkeyPatch, ci: str, name: str, outcome: Any
) -> None:
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(fastexp, "backends", lambda: ["scalar"])
    monkeypatch.setattr(x86_emulation, "is_emulated_build", lambda: False)
    # Catching both keeps an unexpected skip from skipping this test.
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match=name) as raised:
        backends.require_backend(name)
    assert raised.type is outcome.Exception


def test_model_follows_the_documented_instructions(emulation_tools: None, tmp_path: Path) -> None:
    sources = EMULATION / "check_instructions.c", *EMULATION.glob("*_model.c")
    run_command(
        "gcc",
        *AVX2_FLAGS,
        "-Wno-psabi",
        f"-I{EMULATION}",
        *sources,
        "-lm",
        "-o",
        tmp_path / "check",
    )
    run_command(tmp_path / "check")


@pytest.mark.skipif("avx512_bf16" not in fastexp.backends(), reason="needs AVX-512 BF16 hardware")
def test_hardware_follows_the_documented_instructions(tmp_path: Path) -> None:
    source = EMULATION / "check_instructions.c"
    run_command(
        require_tool("gcc", "gcc"), "-march=cooperlake", source, "-lm", "-o", tmp_path / "check"
    )
    run_command(tmp_path / "check")


def test_emulated_build_has_every_feature(extension: Path) -> None:
    output = run_command(sys.executable, "-m", "fastexp", extension=extension)
    assert f"(of {', '.join(x86_emulation.EMULATED_BACKENDS)}, scalar)" in output
    assert "avx512_vnni" in output


def test_backend_parametrized_tests(extension: Path) -> None:
    options = "-q", "-rfEp", "-pno:cacheprovider", "-m", "backend and not large"
    output = run_command(
        sys.executable, "-m", "pytest", *options, extension=extension, timeout=1200
    )
    for name, path in itertools.product(x86_emulation.EMULATED_BACKENDS, REQUIRED_TEST_FILES):
        assert re.search(rf"^PASSED .*{re.escape(path)}::.*\[{name}[]-]", output, re.MULTILINE)


def test_fuzz(extension: Path) -> None:
    output = run_command(sys.executable, "run_fuzzer.py", "--cases", 4000, extension=extension)
    assert "4000 cases, 0 failed" in output


def test_elementwise_bounds(extension: Path) -> None:
    options = "--backend", "avx512", "--stride", 20011, "--samples", 65536
    output = run_command(
        sys.executable, CHECKOUT / "bench/ulp_sweep.py", *options, extension=extension
    )
    assert "| avx512 " in output
