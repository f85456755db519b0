"""Installs from the sdist, through a wheel, and from a git URL, then runs outside the checkout."""

import os
import subprocess
import sys
import zipfile

import pytest

from support.extension_builds import CHECKOUT
from support.requirements import require_module, require_tool

require_module("build")

WARNINGS_AS_ERRORS = "-Ccmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON"

CHECK_SCRIPT = """
import sys
import numpy as np
import fastexp
from attention.cases import draw_case
from support.arrays import TYPES
from support.attention import assert_matches_reference

assert fastexp.__file__.startswith(sys.prefix)
for backend in fastexp.backends():
    fastexp.set_backend(backend)
    for seed in range(24):
        operands, options = draw_case(seed, TYPES[seed % 4])
        assert_matches_reference(fastexp.attention(*operands, **options), *operands, **options)
    x = np.linspace(-80, 80, 1001)
    np.testing.assert_allclose(fastexp.exp(x), np.exp(x), rtol=1e-15)
"""


def run_without_pythonpath(*command, cwd=None, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(command, cwd=cwd, env=inherited | variables, check=True)


@pytest.fixture(scope="module")
def install_and_check(tmp_path_factory):
    """Installs into an environment that holds only what fastexp declares."""
    environment_directory = tmp_path_factory.mktemp("environment")
    run_without_pythonpath(sys.executable, "-m", "venv", "--without-pip", environment_directory)
    python = environment_directory / "bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]

    def install_and_check(*arguments):
        run_without_pythonpath(*pip, "uninstall", "--quiet", "--yes", "fastexp")
        run_without_pythonpath(*pip, "install", "--quiet", "--no-compile", *arguments)
        run_without_pythonpath(python, "-m", "fastexp", cwd=environment_directory)
        run_without_pythonpath(
            python,
            "-c",
            CHECK_SCRIPT,
            cwd=environment_directory,
            PYTHONPATH=f"{CHECKOUT}/tests:{CHECKOUT}/bench",
        )

    return install_and_check


def test_a_wheel_that_clang_builds_from_the_sdist(tmp_path, install_and_check):
    clang = require_tool("clang-19", "clang-19")
    run_without_pythonpath(
        sys.executable, "-m", "build", WARNINGS_AS_ERRORS, "--outdir", tmp_path, CHECKOUT, CC=clang
    )
    [wheel] = tmp_path.glob("fastexp-*-cp314-abi3-*.whl")
    files = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert {
        "fastexp/_fastexp.abi3.so",
        "fastexp/py.typed",
        "fastexp/_attention/overloads.pyi",
    } <= files
    assert all(name.startswith("fastexp/") for name in files)
    install_and_check(wheel)


def test_a_git_url(install_and_check):
    require_tool("git", "git")
    if not (CHECKOUT / ".git").exists():
        pytest.skip("needs a git checkout")
    install_and_check(f"git+{CHECKOUT.as_uri()}")
