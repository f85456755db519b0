"""Builds the extension with GCC's sanitizers, and runs other tests on that build."""

import platform
import sys
from pathlib import Path

import fastexp
from support.extension_builds import build_extension
from support.processes import run_command
from support.requirements import (
    linux_only,
    not_emulated,
    report_missing,
    require_build_tools,
    require_tool,
)

pytestmark = [linux_only, not_emulated]

ADDRESS_TESTS = [
    "attention/test_backward.py::test_sizes_around_each_tile",
    "attention/test_backward.py::test_bits_do_not_depend_on_the_thread_count",
    "attention/test_backward.py::test_empty_axes",
    "attention/test_backward_edge_cases.py",
    "attention/test_backward_errors.py",
    "attention/test_dense.py::test_sizes_around_each_tile",
    "attention/test_dense.py::test_bits_depend_on_neither_threads_nor_batch",
    "attention/test_dense.py::test_empty_axes",
    "attention/test_dense.py::test_largest_head_size",
    "attention/test_dense.py::test_positions_beyond_32_bits",
    "attention/test_edge_cases.py",
    "attention/test_errors.py",
    "attention/test_range.py",
    "elementwise/test_errstate.py",
    "fuzz/test_fuzz.py",
    "reductions/test_layouts.py::test_non_temporal_stores",
    "reductions/test_masked.py",
    "reductions/test_range.py",
    "runtime/test_threads.py::test_any_thread_count_gives_the_same_bits",
]


def find_runtime_library(name):
    path = run_command(require_tool("gcc", "gcc"), f"-print-file-name={name}").strip()
    return path if Path(path).is_absolute() else report_missing(f"GCC's {name}")


def build_sanitized(name, flags, backends):
    require_build_tools()
    return build_extension(name, f"-Og -g1 {flags}", backends)


def run_tests(extension, env, *tests):
    # GCC 12's sanitizers cannot cope with the address randomization of newer kernels.
    fixed_addresses = require_tool("setarch", "util-linux"), platform.machine(), "-R"
    variables = [f"{name}={value}" for name, value in env.items()]
    pytest = "-m", "pytest", "-xq", "--capture=sys", "--assert=plain"
    command = *fixed_addresses, "env", *variables, sys.executable, *pytest, *tests
    print(output := run_command(*command, extension=extension))
    assert " passed" in output


def test_addresses_and_undefined_behavior():
    # ASan looks for the C++ library's exceptions at the start, before numpy brings it in.
    preload = " ".join(map(find_runtime_library, ["libasan.so", "libstdc++.so"]))
    flags = (
        "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all "
        # These two halve the time that the build takes.
        "-fno-sanitize-address-use-after-scope --param=asan-instrumentation-with-call-threshold=0"
    )
    # Fresh memory is full of NaN, so a kernel that reads uninitialized scratch fails.
    options = "detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=16777216"
    env = {"LD_PRELOAD": preload, "ASAN_OPTIONS": options, "UBSAN_OPTIONS": "print_stacktrace=1"}
    run_tests(
        build_sanitized("asan", flags, fastexp.backends()), env, *ADDRESS_TESTS, "--durations=12"
    )


def test_data_races():
    env = {"LD_PRELOAD": find_runtime_library("libtsan.so"), "TSAN_OPTIONS": "halt_on_error=1"}
    extension = build_sanitized("tsan", "-fsanitize=thread", ["scalar"])
    tests = (
        "runtime/test_threads.py",
        "attention/test_backward.py::test_bits_do_not_depend_on_the_thread_count",
    )
    run_tests(extension, env, *tests, "-k", "not another_thread_rewrites")
