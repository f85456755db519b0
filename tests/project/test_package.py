"""The package's import behavior, threadpoolctl, types and docstrings."""

import inspect
import re
import shutil
import subprocess
import sys

import pytest

import fastexp
from project.doctests import run_doctest
from support.extension_builds import CHECKOUT
from support.processes import run_command, run_python
from support.requirements import require_module


def test_importing_loads_no_integration_and_needs_no_threadpoolctl():
    script = """
import sys
sys.modules["threadpoolctl"] = None
import fastexp
print({"dask", "scipy", "torch", "transformers"} & set(sys.modules))
"""
    assert run_python(script) == "set()\n"


def test_an_unbuilt_checkout_says_what_to_do(tmp_path):
    shutil.copytree(
        CHECKOUT / "fastexp", tmp_path / "fastexp", ignore=shutil.ignore_patterns("*.so")
    )
    # Without site, an editable install cannot redirect the import.
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import fastexp"
    error = run_command(sys.executable, "-S", "-c", script, exit_status=1)
    assert "another directory" in error
    assert "pip install -e ." in error


def test_threadpoolctl_sees_and_limits_the_pool():
    threadpoolctl = require_module("threadpoolctl")
    fastexp.set_num_threads(3)
    [pool] = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "fastexp"]
    assert (pool["num_threads"], pool["version"]) == (3, fastexp.__version__)
    for user_api, expected in [(None, 1), ("fastexp", 1), ("blas", 3)]:
        with threadpoolctl.threadpool_limits(1, user_api):
            assert fastexp.get_num_threads() == expected
        assert fastexp.get_num_threads() == 3


@pytest.mark.parametrize(
    "name",
    [
        *fastexp.__all__,
        "dask.attention",
        "torch.scaled_dot_product_attention",
        "transformers.register",
    ],
)
def test_docstring_examples(name):
    library, _, attribute = name.rpartition(".")
    if library:
        require_module(library)
    module = require_module(f"fastexp.{library}") if library else fastexp
    example_count = run_doctest(getattr(module, attribute).__doc__, name)
    assert example_count or name.startswith(("get_", "set_"))


def test_type_checkers_know_every_argument_and_result(tmp_path):
    require_module("mypy")
    lines = [
        "import numpy as np, fastexp",
        "from typing import Any, assert_type",
        "Array = np.typing.NDArray[Any]",
        "x: Any",
        "flag: bool",
        "assert_type(fastexp.exp, np.ufunc)",
    ]
    for function in (fastexp.attention, fastexp.attention_varlen, fastexp.attention_paged):
        names = [name for name in inspect.signature(function).parameters if name != "return_lse"]
        call = f"fastexp.{function.__name__}({', '.join(f'{name}=x' for name in names)}"
        lines += [
            f"assert_type({call}), Array)",
            f"assert_type({call}, return_lse=True), tuple[Array, Array])",
            f"assert_type({call}, return_lse=flag), Array | tuple[Array, Array])",
        ]
    lines += ["fastexp.attention(x, x, x, casual=True)", "fastexp.attention(x, x, x, window=3)"]
    (tmp_path / "user.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "user.py"]
    report = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True).stdout
    error_lines = {int(line) for line in re.findall(r"user\.py:(\d+): error", report)}
    assert error_lines == {len(lines) - 1, len(lines)}, report
