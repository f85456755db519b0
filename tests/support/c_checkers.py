"""Builds a C program over one vector header, and runs it natively or emulated.

A checker prints only its lane count, and exits with 0, if all of its checks pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import fastexp
from support.extension_builds import CHECKOUT
from support.processes import run_command
from support.requirements import report_missing, require_simde, require_tool

EMULATION_DIRECTORY = CHECKOUT / "tests/emulation"
COMMON_FLAGS = [
    "-O2", "-Wall", "-Werror", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing",
    f"-I{CHECKOUT / 'csrc'}", f"-I{CHECKOUT / 'csrc/include'}",
]  # fmt: skip
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
ISA_FLAGS = {
    "scalar": [],
    "avx2": AVX2_FLAGS,
    "avx512": [*AVX2_FLAGS, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"],
    "neon": [],
    "sve": ["-march=armv8.2-a+sve"],
}
ARM_VECTOR_BITS = {"neon": [128], "sve": [128, 256, 384, 512, 2048]}


@dataclass
class Checker:
    source: Path
    isa: str
    bits: int
    output_directory: Path
    definitions: Sequence[str] = ()
    extension_flags: Sequence[str] = ()  # after ISA_FLAGS[isa]

    def get_isa_flags(self) -> Sequence[str]:
        return [*ISA_FLAGS[self.isa], *self.extension_flags]

    def build_binary(self, compiler: str, *flags: str | Path) -> Path:
        binary = self.output_directory / self.source.stem
        unit = f'-DFX_SIMD_HEADER="{self.isa}.h"', f"-DFX_BITS={self.bits}", *self.definitions
        run_command(compiler, *COMMON_FLAGS, *unit, *flags, self.source, "-lm", "-o", binary)
        return binary

    def run_native(self) -> None:
        run_command(self.build_binary(require_tool("cc", "gcc"), *self.get_isa_flags()))

    def run_emulated_avx512(self) -> None:
        if "avx2" not in fastexp.backends():
            report_missing("a CPU with AVX2")
        require_simde()
        flags = *AVX2_FLAGS, "-Og", "-Wno-psabi", "-DFX_EMULATED", f"-I{EMULATION_DIRECTORY}"
        binary = self.build_binary("gcc", *flags, *EMULATION_DIRECTORY.glob("*_model.c"))
        assert run_command(binary) == f"{512 // self.bits} lanes\n"

    def run_emulated_arm(self) -> None:
        compiler = require_tool("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu")
        qemu = require_tool("qemu-aarch64", "qemu-user")
        binary = self.build_binary(compiler, "-static", *self.get_isa_flags())
        for vector_bits in ARM_VECTOR_BITS[self.isa]:
            cpu = f"max,pauth=off,sve-default-vector-length={vector_bits // 8}"
            assert run_command(qemu, "-cpu", cpu, binary) == f"{vector_bits // self.bits} lanes\n"
