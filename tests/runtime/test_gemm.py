"""Builds check_gemm.c for each GEMM and vector header, and runs it natively or emulated."""

from pathlib import Path

import pytest

import fastexp
from support.c_checkers import ARM_VECTOR_BITS, ISA_FLAGS, Checker
from support.extension_builds import CHECKOUT
from support.requirements import linux_only, not_emulated, x86_only

pytestmark = not_emulated

SOURCE = Path(__file__).with_name("check_gemm.c")

# Each (GEMM, vector header) besides FMA: the CPU feature and the compiler flag that it requires.
EXTENSIONS = {
    ("int16", "avx2"): ("avx2", "-mavx2"),
    ("int16", "avx512"): ("avx512_vnni", "-mavx512vnni"),
    ("bf16", "avx512"): ("avx512_bf16", "-mavx512bf16"),
    ("bfmmla", "neon"): ("neon_bf16", "-march=armv8.2-a+bf16"),
    ("bfmmla", "sve"): ("sve_bf16", "-march=armv8.2-a+sve+bf16"),
}
UNITS = [
    *(("fma", isa, bits) for isa in ISA_FLAGS for bits in (32, 64)),
    ("fma", "scalar", 128),
    *((gemm, isa, 32) for gemm, isa in EXTENSIONS),
]


def is_native(gemm: str, isa: str) -> bool:
    if gemm == "fma":
        return isa in fastexp.backends()
    return EXTENSIONS[gemm, isa][0] in fastexp._runtime.list_cpu_features()


def parametrize_units(is_selected):
    units = [(gemm, isa, bits) for gemm, isa, bits in UNITS if is_selected(gemm, isa)]
    return pytest.mark.parametrize(("gemm", "isa", "bits"), units)


@pytest.fixture
def checker(gemm: str, isa: str, bits: int, tmp_path: Path) -> Checker:
    flags = [] if gemm == "fma" else [EXTENSIONS[gemm, isa][1]]
    return Checker(SOURCE, isa, bits, tmp_path, [f'-DFX_GEMM_HEADER="gemm/{gemm}.h"'], flags)


@parametrize_units(is_native)
def test_native(checker: Checker) -> None:
    checker.run_native()


@linux_only
@x86_only
@parametrize_units(lambda gemm, isa: isa == "avx512")
def test_emulated_avx512(checker: Checker) -> None:
    checker.run_emulated_avx512()


@linux_only
@x86_only
@parametrize_units(lambda gemm, isa: isa in ARM_VECTOR_BITS)
def test_emulated_arm(checker: Checker) -> None:
    checker.run_emulated_arm()


def test_every_gemm_is_checked() -> None:
    headers = (CHECKOUT / "csrc/gemm").glob("*.h")
    gemms = {path.stem for path in headers if "#define GEMM_KR" in path.read_text()}
    assert gemms == {gemm for gemm, _, _ in UNITS}
