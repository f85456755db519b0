"""Runs a subset of the other tests on emulated Arm CPUs. bench/arm_emulator.py runs them all."""

import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import arm_emulator
from support.requirements import require_tool

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="emulates Arm on x86 Linux"
)

KERNEL_TESTS = [
    "tests/runtime/test_guard_pages.py",
    "tests/attention/test_dense.py::test_sizes_around_each_tile",
    "tests/attention/test_dense.py::test_options_in_combination",
    "tests/attention/test_backward.py::test_sizes_around_each_tile",
    "tests/attention/test_backward.py::test_options_in_combination",
    "tests/attention/test_dropout.py::test_options_in_combination",
    "tests/reductions/test_functions.py::test_lengths_around_every_vector_and_chunk",
    "tests/reductions/test_functions.py::test_special_values_match_scipy",
]
ATTENTION_TESTS = KERNEL_TESTS[1:6]
RANGE_TESTS = [
    "tests/attention/test_backward_edge_cases.py",
    "tests/attention/test_kernel_selection.py",
    "tests/attention/test_range.py",
    "tests/elementwise/test_errstate.py",
    "tests/reductions/test_masked.py",
    "tests/reductions/test_range.py",
]
FLOAT_MODE_TEST = "tests/runtime/test_float_mode.py::test_callers_mode[neon-flush to zero]"

# The tests for each CPU, and which of their cases. A bf16 back end differs from its plain one only
# in attention on bfloat16, and no Arm back end has a GEMM for precision="fast".
TEST_SUBSETS = {
    "armv8.0": ([*KERNEL_TESTS, *RANGE_TESTS, FLOAT_MODE_TEST], "neon"),
    "sve128": ([*KERNEL_TESTS, *RANGE_TESTS], "sve- or (_bf16 and bfloat16 and attention)"),
    "sve256": (KERNEL_TESTS, "sve_bf16 or (sve- and bfloat16 and attention)"),
    "sve512": (ATTENTION_TESTS, "sve_bf16"),
}


def run_in_checkout(*command, cpu=None):
    process = subprocess.run(
        command,
        env=arm_emulator.get_environment(cpu) if cpu else None,
        cwd=arm_emulator.CHECKOUT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert process.returncode == 0, process.stdout[-8000:]
    return process.stdout


def run_test_subset(cpu):
    tests, cases = TEST_SUBSETS[cpu]
    # Rewriting assertions takes longer under emulation than these tests do.
    options = ["-q", "--assert=plain", "--hypothesis-profile=emulated", "-pno:cacheprovider"]
    keyword_filter = f"({cases}) and not fast-"
    return run_in_checkout(
        arm_emulator.PYTHON, "-m", "pytest", *options, "-k", keyword_filter, *tests, cpu=cpu
    )


@pytest.fixture(scope="module", autouse=True)
def prepare_emulator():
    for tool, package in arm_emulator.TOOLS.items():
        require_tool(tool, package)
    arm_emulator.prepare()


@pytest.fixture(scope="module")
def subset_runs():
    with ThreadPoolExecutor(2) as pool:
        yield {cpu: pool.submit(run_test_subset, cpu) for cpu in TEST_SUBSETS}


@pytest.mark.parametrize("cpu", TEST_SUBSETS)
def test_kernels(subset_runs, cpu):
    summary = subset_runs[cpu].result().splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary


@pytest.mark.parametrize(
    ("cpu", "backends"),
    [
        ("armv8.0", "neon, scalar"),
        ("neon_bf16", "neon_bf16, neon, scalar"),
        ("a64fx", "sve, neon, scalar"),
        ("sve128", "sve_bf16, sve, neon_bf16, neon, scalar"),
    ],
)
def test_detection(cpu, backends):
    assert f"(of {backends})" in run_in_checkout(arm_emulator.PYTHON, "-m", "fastexp", cpu=cpu)


def test_workers_use_the_callers_vector_length():
    code = "import sys; sys.path += ['tests']; from builds.sve_vector_length import main; main()"
    run_in_checkout(arm_emulator.PYTHON, "-c", code, cpu="sve256")


def test_elementwise_bounds():
    sample = ["--stride", "200003", "--samples", "8192"]
    report = run_in_checkout(
        sys.executable, "bench/ulp_sweep.py", "--backend", "neon", "sve", *sample
    )
    assert "| neon " in report and "| sve " in report


def test_inner_loops_meet_their_targets():
    require_tool("llvm-mca-19", "llvm-19")
    report = run_in_checkout(sys.executable, "bench/arm_model.py")
    for unit in ("fma_neon_32", "fma_sve_64", "bfmmla_neon_32", "bfmmla_sve_32"):
        functions = re.findall(rf"\| prefill_{unit} +\| (\w+)", report)
        assert functions == ["accumulate_pv", "compute_qk"]
