"""Runs commands and Python code in child processes."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import fastexp
from support.extension_builds import CHECKOUT, add_extension

EXCLUDED_VARIABLES = (
    "FASTEXP_BACKEND",
    "FASTEXP_NUM_THREADS",
    "OMP_NUM_THREADS",
    "PYTEST_ADDOPTS",  # or a child pytest would start workers of its own
    "PYTHONDONTWRITEBYTECODE",  # or each child would compile its imports again
)


def run_command(*command, env=None, timeout=600, exit_status=0, extension=None):
    """Returns the output of `command`, which must exit with `exit_status`.

    A child Python imports this fastexp, the test packages and the benchmark harness.
    `extension` is a build from extension_builds.py for fastexp to load instead of its own.
    """
    path = [CHECKOUT / "tests", CHECKOUT / "bench", Path(fastexp.__file__).parent.parent]
    inherited = {
        name: value for name, value in os.environ.items() if name not in EXCLUDED_VARIABLES
    }
    inherited["PYTHONPATH"] = os.pathsep.join(map(str, [*path, *sys.path]))
    inherited["OPENBLAS_NUM_THREADS"] = "1"  # so that any other thread is ours
    if extension:
        inherited = add_extension(inherited, extension)
    process = subprocess.run(
        list(map(str, command)),
        env=inherited | (env or {}),
        cwd=CHECKOUT / "tests",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    assert process.returncode == exit_status, process.stdout
    return process.stdout


def run_python(code, **options):
    return run_command(sys.executable, "-c", textwrap.dedent(code), **options)
