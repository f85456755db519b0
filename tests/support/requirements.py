"""A test that lacks a tool or a package skips, except in CI, where it fails.

CI sets FASTEXP_TEST_MINIMAL for the run that installs only the `test` extra.
"""

import importlib
import os
import platform
import shutil
import subprocess
import sys
from types import ModuleType

import pytest

from support.extension_builds import BUILD_TOOLS

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
not_emulated = pytest.mark.skipif("QEMU_CPU" in os.environ, reason="QEMU changes what is tested")


def is_ci() -> bool:
    return os.environ.get("CI") == "true"


def report_missing(requirement: str) -> None:
    (pytest.fail if is_ci() else pytest.skip)(f"needs {requirement}")


def require_tool(tool: str, debian_package: str) -> str:
    """Returns the path of `tool`."""
    return shutil.which(tool) or report_missing(f"{tool}, from the package {debian_package}")


def require_build_tools() -> None:
    for tool, debian_package in BUILD_TOOLS.items():
        require_tool(tool, debian_package)


def require_simde() -> None:
    compiler = require_tool("gcc", "gcc")
    probe = compiler, "-E", "-xc", "-include", "simde/simde-common.h", "/dev/null"
    if subprocess.run(probe, capture_output=True).returncode:
        report_missing("SIMDe, from the package libsimde-dev")


def require_module(name: str) -> ModuleType:
    is_required = is_ci() and not os.environ.get("FASTEXP_TEST_MINIMAL")
    return importlib.import_module(name) if is_required else pytest.importorskip(name)
