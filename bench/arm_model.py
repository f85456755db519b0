"""Count the operations in the Arm back ends' inner loops, and estimate their speed with llvm-mca.

The loops come from the cross build of arm_emulator.py. Cycles are a model's estimates, with every
load hitting L1, and not measurements. Fails if a target is missed.
"""

import argparse
import json
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tabulate import tabulate

import arm_emulator

MCA, OBJDUMP = "llvm-mca-19", "llvm-objdump-19"
CORES = {"V1": "neoverse-v1", "V2": "neoverse-v2"}
ITERATIONS = 300
PYTORCH_FEXP_OPERATIONS = {"neon": 14, "sve": 9}
MIN_PEAK_FRACTION = 0.9
MIN_MULTIPLY_ADDS = 16  # a loop with fewer handles an edge tile

MEMORY = re.compile(r"ld|st|prf")
COPY = re.compile(r"movprfx|mov\t[vz]\d+\.\w+, [vz]\d+\.\w+$")
MULTIPLY_ADD = re.compile(r"fmla|fmad|bfmmla|bfdot")
SPILL = re.compile(r"(ld|st)\w+\t[qz]\d.*\[sp")
VECTOR = re.compile(r"\b[vzq]\d")
BRANCH = re.compile(r"(b(?:\.\w+)?|[ct]bn?z)\t.*0x([0-9a-f]+) <.*")

type Loop = list[str]
type Row = dict[str, object]


def disassemble_functions(unit: Path, source: str) -> Iterator[tuple[str, dict[int, str]]]:
    """Each function's name, and its instructions by address."""
    for path in unit.rglob(f"{source}.o"):
        listing = arm_emulator.run_command(
            OBJDUMP, "-d", "--no-show-raw-insn", "--mattr=+all", path
        )
        for name, body in re.findall(r"^\w+ <(.+)>:\n((?:.+\n)+)", listing, re.M):
            lines = re.findall(r"^ *(\w+):\s+(.*?)\s*(?://.*)?$", body, re.M)
            yield name, {int(address, 16): text for address, text in lines}


def find_inner_loops(code: dict[int, str]) -> Iterator[Loop]:
    """The straight-line sequences that branch back to their start. Side exits are not taken."""
    barrier = 0
    for address, text in code.items():
        if branch := BRANCH.fullmatch(text):
            target = int(branch[2], 16)
            if barrier <= target < address:
                body = (code[at] for at in range(target, address + 4, 4))
                yield [re.sub(r"0x\w+ <.*", ".", line) for line in body]
            if barrier <= target < address or branch[1] == "b":
                barrier = address
        elif text == "ret":
            barrier = address


def count_instructions(loop: Loop, kind: re.Pattern[str] | str) -> int:
    return sum(bool(re.match(kind, line)) for line in loop)


def count_vector_operations(loop: Loop) -> int:
    return sum(
        bool(VECTOR.search(line)) and not (MEMORY.match(line) or COPY.match(line)) for line in loop
    )


def simulate_loop(loop: Loop, core: str) -> dict[str, float]:
    command = [MCA, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}", "--json"]
    report = json.loads(subprocess.check_output(command, input="\n".join(loop), text=True))
    return dict(report["CodeRegions"][0]["SummaryView"])


def estimate_cycles(loop: Loop, core: str) -> float:
    return simulate_loop(loop, core)["TotalCycles"] / ITERATIONS


def model_elementwise_loops(units: Path, failures: list[str]) -> Iterator[Row]:
    for name, bits in ("fexp_u20", 32), ("exp", 32), ("exp", 64):
        for vec, limit in PYTORCH_FEXP_OPERATIONS.items():
            kernels = dict(disassemble_functions(units / f"{vec}_{bits}.dir", "kernel.c"))
            code = kernels[f"FX_{name.upper()}_FX_FLOAT{bits}_FX_FLOAT{bits}"]
            loop = max(find_inner_loops(code), key=lambda loop: (count_stores(loop), -len(loop)))
            vectors = count_stores(loop)
            operations = count_vector_operations(loop) / vectors
            row: Row = {"function": name, "type": f"float{bits}", "back end": vec}
            row |= {
                "operations": operations,
                "register copies": count_instructions(loop, COPY) / vectors,
            }
            for label, core in CORES.items():
                lanes = (256 if (vec, label) == ("sve", "V1") else 128) / bits
                row[f"{label} elements/cycle"] = round(
                    vectors * lanes / estimate_cycles(loop, core), 2
                )
            if name == "fexp_u20" and operations > limit:
                failures.append(f"fexp_u20 takes {operations} operations on {vec}, above {limit}")
            yield row


def count_stores(loop: Loop) -> int:
    return count_instructions(loop, r"str\tq|st1[wd]\t") + 2 * count_instructions(loop, r"stp\tq")


def model_gemm_loops(units: Path, failures: list[str]) -> Iterator[Row]:
    """The speed of each GEMM's loop for full tiles, and the spills in any of its loops."""
    for unit in sorted([*units.glob("*_neon_*.dir"), *units.glob("*_sve_*.dir")]):
        attention_pass = unit.stem.partition("_")[0]
        for name, code in sorted(disassemble_functions(unit, f"{attention_pass}.c")):
            loops = list(filter(is_gemm_loop, find_inner_loops(code)))
            if not loops:
                continue
            main_loop = max(
                loops, key=lambda loop: (count_instructions(loop, MULTIPLY_ADD), -len(loop))
            )
            spills = sum(count_instructions(loop, SPILL) for loop in loops)
            fractions = {
                label: estimate_peak_fraction(main_loop, core) for label, core in CORES.items()
            }
            row: Row = {"unit": unit.stem, "function": name.partition(".")[0]}
            row |= {
                "multiply-adds": count_instructions(main_loop, MULTIPLY_ADD),
                "instructions": len(main_loop),
                "spills": spills,
            }
            # Decode kernels are memory-bound, and use their spare issue slots for prefetching.
            slow = min(fractions.values()) < MIN_PEAK_FRACTION and attention_pass == "prefill"
            if spills or slow:
                failures.append(f"{name} of {unit.stem} spills or is below MIN_PEAK_FRACTION")
            yield row | {label: f"{value:.0%}" for label, value in fractions.items()}


def is_gemm_loop(loop: Loop) -> bool:
    return count_instructions(loop, MULTIPLY_ADD) >= max(
        MIN_MULTIPLY_ADDS, 0.75 * count_vector_operations(loop)
    )


def estimate_peak_fraction(loop: Loop, core: str) -> float:
    multiply_adds = list(filter(MULTIPLY_ADD.match, loop))
    return simulate_loop(multiply_adds, core)["BlockRThroughput"] / estimate_cycles(loop, core)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not (shutil.which(MCA) and shutil.which(OBJDUMP)):
        raise SystemExit("the model needs: apt-get install llvm-19")
    arm_emulator.prepare()
    units = arm_emulator.BUILD / "CMakeFiles"
    failures: list[str] = []
    print(f"Estimates of {MCA} for Neoverse V1 and V2; code from {arm_emulator.COMPILER}")
    for title, rows in (
        ("Elementwise loops, for each vector", model_elementwise_loops(units, failures)),
        ("GEMM loops, as a fraction of the modelled peak", model_gemm_loops(units, failures)),
    ):
        print(f"\n{title}\n\n{tabulate(list(rows), headers='keys', tablefmt='github')}")
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
