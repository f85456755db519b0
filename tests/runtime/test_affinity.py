"""The workers' CPU affinity when an OpenMP runtime has bound the calling thread."""

import os

import pytest

from fastexp._cpu_limit import count_usable_cpus
from support.processes import run_python
from support.requirements import linux_only, not_emulated, require_module

LOAD_OPENMP = "import ctypes; ctypes.CDLL('libgomp.so.1')"


def get_worker_affinity(*statements, **env):
    """The default thread count and a worker's CPUs, after `statements` under OMP_PROC_BIND."""
    code = f"""
        import os
        {"; ".join(statements)}
        import numpy as np, fastexp
        thread_count, threads_before = fastexp.get_num_threads(), set(os.listdir("/proc/self/task"))
        caller_affinity = os.sched_getaffinity(0)
        fastexp.set_num_threads(2)
        fastexp.exp(np.zeros(200_000))
        (worker,) = set(os.listdir("/proc/self/task")) - threads_before
        assert os.sched_getaffinity(0) == caller_affinity
        print(thread_count, *os.sched_getaffinity(int(worker)))
    """
    output = run_python(code, env={"OMP_PROC_BIND": "true"} | env)
    thread_count, *cpus = map(int, output.splitlines()[-1].split())
    return thread_count, set(cpus)


@linux_only
@not_emulated
@pytest.mark.parametrize("library", ["libgomp", "torch"])
@pytest.mark.parametrize("first_import", ["pass", "import fastexp"])
def test_workers_do_not_inherit_openmps_binding(library, first_import):
    if library == "torch":
        require_module("torch")
    load = "import torch" if library == "torch" else LOAD_OPENMP
    assert get_worker_affinity(first_import, load) == (count_usable_cpus(), os.sched_getaffinity(0))


@linux_only
@not_emulated
def test_explicit_affinity_holds_under_openmps_binding():
    first, *_, last = sorted(os.sched_getaffinity(0)) * 2
    for cpu in first, last:  # as under taskset
        assert get_worker_affinity(f"os.sched_setaffinity(0, [{cpu}])", LOAD_OPENMP) == (1, {cpu})
    assert get_worker_affinity(LOAD_OPENMP, f"os.sched_setaffinity(0, [{last}])") == (1, {last})
    assert get_worker_affinity(LOAD_OPENMP, OMP_PROC_BIND="primary") == (1, {first})
