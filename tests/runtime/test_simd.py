"""Builds check_simd.c for each vector header and precision, and runs it natively or emulated."""

import re
from pathlib import Path

import pytest

import fastexp
from support.c_checkers import ARM_VECTOR_BITS, ISA_FLAGS, Checker
from support.extension_builds import CHECKOUT
from support.requirements import linux_only, not_emulated, x86_only

pytestmark = not_emulated

SOURCE = Path(__file__).with_name("check_simd.c")
SIMD_DIRECTORY = CHECKOUT / "csrc/simd"

each_precision = pytest.mark.parametrize("bits", [32, 64])


@each_precision
@pytest.mark.parametrize("isa", [name for name in fastexp.backends() if name in ISA_FLAGS])
def test_native(isa: str, bits: int, tmp_path: Path) -> None:
    Checker(SOURCE, isa, bits, tmp_path).run_native()


@linux_only
@x86_only
@each_precision
def test_emulated_avx512(bits: int, tmp_path: Path) -> None:
    Checker(SOURCE, "avx512", bits, tmp_path).run_emulated_avx512()


@linux_only
@x86_only
@each_precision
@pytest.mark.parametrize("isa", ARM_VECTOR_BITS)
def test_emulated_arm(isa: str, bits: int, tmp_path: Path) -> None:
    Checker(SOURCE, isa, bits, tmp_path).run_emulated_arm()


def test_every_instruction_set_is_checked() -> None:
    headers = {path.stem: path.read_text() for path in SIMD_DIRECTORY.glob("*.h")}
    assert {name for name, text in headers.items() if "#define V_REGISTERS" in text} == {*ISA_FLAGS}


def test_every_operation_is_checked() -> None:
    # integer.h has no implementation for most instruction sets; the int16 GEMM's tests cover it.
    headers = [path for path in SIMD_DIRECTORY.glob("*.h") if path.name != "integer.h"]
    definition = r"(?m)^(?:FX_INLINE \w+|#define) (v_\w+)\("
    operations = {name for path in headers for name in re.findall(definition, path.read_text())}
    assert "v_add" in operations
    assert operations - set(re.findall(r"v_\w+", SOURCE.read_text())) == set()
