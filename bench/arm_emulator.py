"""Install fastexp for aarch64 and run Python on an emulated Arm CPU, from an x86 Debian machine.

    python bench/arm_emulator.py                         all the tests, on each CPU
    python bench/arm_emulator.py --cpu sve256 -m fastexp     any other arguments go to Python

The interpreter is conda-forge's aarch64 build, under build/arm. Its own pip builds the package,
as on an Arm machine, except that the compiler is a cross compiler (ARM_CC, if set).
"""

import argparse
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
CACHE = CHECKOUT / "build" / "arm"
ROOT, LIBRARIES, PACKAGE = CACHE / "root", CACHE / "libraries", CACHE / "package"
VERSION = (CHECKOUT / ".python-version").read_text().strip()
PYTHON = ROOT / "bin/emulated-python"
GLIBC_ROOT = "/usr/aarch64-linux-gnu"  # from libc6-dev-arm64-cross
GCC = "aarch64-linux-gnu-gcc"
COMPILER = os.environ.get("ARM_CC", GCC)
BUILD = CACHE / Path(COMPILER.split()[0]).name

# Each tool, and the package that has it: Debian's, except for micromamba.
TOOLS = {
    GCC: "gcc-aarch64-linux-gnu",
    "qemu-aarch64": "qemu-user",
    "cmake": "cmake",
    "ninja": "ninja-build",
    "micromamba": "micromamba",
}

# QEMU's names. Pointer authentication is off because it is very slow to emulate.
CPUS = {
    "armv8.0": "cortex-a72",
    "a64fx": "a64fx",
    "neon_bf16": "max,pauth=off,sve=off",
    **{
        f"sve{bits}": f"max,pauth=off,sve-default-vector-length={bits // 8}"
        for bits in (128, 256, 512, 2048)
    },
}
DEFAULT_CPUS = ["armv8.0", "sve128", "sve256", "sve512"]


def find_missing_packages() -> list[str]:
    return [package for tool, package in TOOLS.items() if not shutil.which(tool)]


def get_environment(cpu: str) -> dict[str, str]:
    """The variables with which to run `PYTHON`."""
    host_only = "CI", "FASTEXP_BACKEND", "PYTHONDONTWRITEBYTECODE"
    inherited = {name: value for name, value in os.environ.items() if name not in host_only}
    return inherited | {
        "QEMU_CPU": CPUS[cpu],
        "PYTHONPATH": os.pathsep.join(map(str, [PACKAGE, LIBRARIES, CHECKOUT / "bench"])),
        "PYTHONSAFEPATH": "1",  # the checkout's own fastexp/ is not built for Arm
        "PYTHONNOUSERSITE": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "OPENBLAS_CORETYPE": "ARMV8",  # for the references: its SVE kernels are slow to emulate
    }


def run_command(*command: str | Path, env: dict[str, str] | None = None) -> str:
    return subprocess.check_output(command, env=env, text=True)


def install_python() -> None:
    source = "--platform=linux-aarch64", "--override-channels", "--channel=conda-forge"
    ROOT.rmdir()  # micromamba makes its own
    run_command(
        "micromamba", "create", "-qy", f"--prefix={ROOT}", *source, f"python={VERSION}", "libstdcxx"
    )
    compile_modules(ROOT / "lib")
    # This script becomes sys.executable, so that child processes are emulated too.
    python = shlex.quote(str(ROOT / "bin/python3"))
    PYTHON.write_text(f'#!/bin/sh\nexec qemu-aarch64 -L {GLIBC_ROOT} -0 "$0" {python} "$@"\n')
    PYTHON.chmod(0o755)


def list_requirements() -> list[str]:
    """What the build and the tests need, without the baselines and integrations."""
    settings = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    project = settings["project"]
    return [
        *settings["build-system"]["requires"],
        *project["dependencies"],
        *project["optional-dependencies"]["bench"],
        *("hypothesis", "mpmath", "pytest"),
    ]


def install_libraries() -> None:
    platforms = [f"--platform=manylinux{glibc}_aarch64" for glibc in ("2014", "_2_27", "_2_28")]
    wheels = [*platforms, f"--python-version={VERSION}", "--only-binary=:all:"]
    run_command(sys.executable, *get_pip_arguments(LIBRARIES), *wheels, *list_requirements())
    compile_modules(LIBRARIES)


def compile_modules(directory: Path) -> None:
    """Compile bytecode natively, which the emulated Python uses if its version is the same."""
    rarely_imported = "/tests?/|/(fontTools|matplotlib|mpl_toolkits|pygments/lexers|scipy/stats)/"
    skipped = f"^{re.escape(str(directory))}.*({rarely_imported})"
    run_command(sys.executable, "-m", "compileall", "-qq", "-j0", f"-x{skipped}", directory)


def get_pip_arguments(target: Path) -> list[str]:
    quiet = ["--quiet", "--disable-pip-version-check", "--root-user-action=ignore"]
    return ["-m", "pip", "install", *quiet, "--no-warn-conflicts", "--no-compile", f"-t{target}"]


def install_package() -> None:
    defines = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_COMPILE_WARNING_AS_ERROR": "ON",
    }
    settings = [f"-Ccmake.define.{name}={value}" for name, value in defines.items()]
    settings.append(f"-Cbuild-dir={BUILD}")
    env = get_environment("armv8.0") | {"CC": COMPILER}
    without_dependencies = "--no-deps", "--no-build-isolation"
    run_command(
        PYTHON, *get_pip_arguments(PACKAGE), *without_dependencies, *settings, CHECKOUT, env=env
    )


def refresh_directory(directory: Path, inputs: list[str], make: Callable[[], None]) -> None:
    """Recreate `directory` with `make`, unless it was completed from the same inputs."""
    stamp = directory / hashlib.sha256(repr(inputs).encode()).hexdigest()
    if not stamp.exists():
        print(f"preparing {directory.relative_to(CHECKOUT)}", file=sys.stderr)
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        make()
        stamp.touch()


def prepare() -> None:
    """Bring the interpreter, its libraries and fastexp up to date."""
    if missing := find_missing_packages():
        raise SystemExit(f"emulating Arm needs these packages: {' '.join(missing)}")
    sources = [*CHECKOUT.glob("csrc/**/*.*"), *CHECKOUT.glob("fastexp/**/*.py*")]
    texts = [path.read_text() for path in sorted(sources) if path.suffix != ".pyc"]
    refresh_directory(ROOT, [str(ROOT), VERSION], install_python)
    refresh_directory(LIBRARIES, [VERSION, *list_requirements()], install_libraries)
    refresh_directory(PACKAGE, [COMPILER, *texts], install_package)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--cpu", action="append", choices=CPUS, help=f"default: {DEFAULT_CPUS}")
    args, arguments = parser.parse_known_args()
    prepare()
    command = [str(PYTHON), *(arguments or ["-m", "pytest", "-q", str(CHECKOUT / "tests")])]
    failed = []
    for cpu in args.cpu or DEFAULT_CPUS:
        print(f"== {cpu}", file=sys.stderr)
        if subprocess.call(command, env=get_environment(cpu)):
            failed.append(cpu)
    if failed:
        raise SystemExit(f"failed on {', '.join(failed)}")


if __name__ == "__main__":
    main()
