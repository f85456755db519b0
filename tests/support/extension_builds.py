"""Builds variants of the extension under build/, and runs Python on them."""

import fcntl
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
HOOK_DIRECTORY = Path(__file__).resolve().parent / "extension_hook"
EXTENSION_VARIABLE = "FASTEXP_TEST_EXTENSION"
BUILD_TOOLS = {"gcc": "gcc", "cmake": "cmake", "ninja": "ninja-build"}  # and their Debian packages


def build_extension(name: str, flags: str, backends: list[str], *settings: str) -> Path:
    """Builds `backends` and scalar incrementally."""
    directory = CHECKOUT / "build" / f"{name}-{sys.implementation.cache_tag}"
    directory.mkdir(parents=True, exist_ok=True)
    configure = [
        "cmake", "-S", CHECKOUT / "csrc", "-B", directory, "-G", "Ninja", "-DCMAKE_C_COMPILER=gcc",
        f"-DCMAKE_C_FLAGS={flags}", f"-DPython_EXECUTABLE={sys.executable}",
        f"-DFASTEXP_BACKENDS={';'.join(backends)}", *settings,
    ]  # fmt: skip
    with open(directory / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest-xdist workers share the directory
        for command in (configure, ["cmake", "--build", directory]):
            process = subprocess.run(command, capture_output=True, text=True)
            if process.returncode:
                raise RuntimeError(
                    f"building {directory} failed:\n{process.stdout}{process.stderr}"
                )
    return directory / "_fastexp.abi3.so"


def add_extension(environment: Mapping[str, str], extension: Path) -> dict[str, str]:
    """A copy of `environment` in which Python and its child processes load `extension`."""
    path = filter(None, [str(HOOK_DIRECTORY), environment.get("PYTHONPATH")])
    return {**environment, EXTENSION_VARIABLE: str(extension), "PYTHONPATH": os.pathsep.join(path)}
