"""Choosing the back end and the thread count."""

import sys

import numpy as np
import pytest

import fastexp
from fastexp._cpu_limit import count_usable_cpus
from support.processes import run_command, run_python
from support.requirements import linux_only

BACKEND_NAMES = {"scalar", "avx2", "avx512", "avx512_bf16", "neon", "neon_bf16", "sve", "sve_bf16"}
SHOW_SETTINGS = "import fastexp; print(fastexp.get_backend(), fastexp.get_num_threads())"


def test_each_backend_can_be_chosen():
    names = fastexp.backends()
    assert set(names) <= BACKEND_NAMES and len(set(names)) == len(names) and names[-1] == "scalar"
    for name in names:
        fastexp.set_backend(name)
        assert fastexp.get_backend() == name


@pytest.mark.parametrize(
    "name", [*sorted(BACKEND_NAMES - set(fastexp.backends())), "AVX2", "", None, 0]
)
def test_absent_backend_is_refused(name):
    before = fastexp.get_backend()
    with pytest.raises(ValueError, match=rf"name={name!r} is not a back end.*scalar"):
        fastexp.set_backend(name)
    assert fastexp.get_backend() == before


def test_thread_count():
    fastexp.set_num_threads(np.int8(3))
    for n, error in [(0, ValueError), (-1, ValueError), (2**32 + 1, ValueError), (2.0, TypeError)]:
        with pytest.raises(error, match="n must be"):
            fastexp.set_num_threads(n)
    assert fastexp.get_num_threads() == 3


@pytest.mark.parametrize(
    ("env", "backend_name", "thread_count"),
    [
        ({}, None, None),
        (
            {"FASTEXP_BACKEND": "scalar", "FASTEXP_NUM_THREADS": "7", "OMP_NUM_THREADS": "5"},
            "scalar",
            7,
        ),
        ({"FASTEXP_BACKEND": "", "FASTEXP_NUM_THREADS": "", "OMP_NUM_THREADS": "5,3"}, None, 5),
        ({"OMP_NUM_THREADS": "many"}, None, None),
        ({"OMP_THREAD_LIMIT": "1"}, None, 1),
        ({"OMP_THREAD_LIMIT": "0"}, None, None),
        ({"OMP_THREAD_LIMIT": "4000"}, None, None),
        ({"OMP_THREAD_LIMIT": "3", "OMP_NUM_THREADS": "5"}, None, 3),
        ({"OMP_THREAD_LIMIT": "3", "FASTEXP_NUM_THREADS": "5"}, None, 5),
        ({"PYTHON_CPU_COUNT": "1"}, None, 1),
        ({"PYTHON_CPU_COUNT": "1", "OMP_PROC_BIND": "true"}, None, 1),
        ({"PYTHON_CPU_COUNT": "1", "OMP_NUM_THREADS": "5"}, None, 5),
    ],
)
def test_environment(env, backend_name, thread_count):
    expected = [backend_name or fastexp.backends()[0], str(thread_count or count_usable_cpus())]
    assert run_python(SHOW_SETTINGS, env=env).split()[-2:] == expected


@pytest.mark.parametrize(
    ("name", "value"), [("FASTEXP_BACKEND", "gpu"), ("FASTEXP_NUM_THREADS", "0")]
)
def test_invalid_environment(name, value):
    message = run_python("import fastexp", env={name: value}, exit_status=1).splitlines()[-1]
    assert message.startswith(f"ValueError: {name}") and repr(value) in message


def test_module_describes_the_installation():
    output = run_command(sys.executable, "-m", "fastexp", env={"FASTEXP_NUM_THREADS": "3"})
    for expected_text in (
        fastexp.__version__,
        "CPU features: ",
        f"back end: {fastexp.backends()[0]}",
        "threads: 3",
    ):
        assert expected_text in output


def test_cpu_count_option():
    assert run_command(sys.executable, "-Xcpu_count=1", "-c", SHOW_SETTINGS).split()[-1] == "1"


@linux_only
def test_default_thread_count_follows_the_affinity():
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    assert run_python(pin + SHOW_SETTINGS).split()[-1] == "1"
