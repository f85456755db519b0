"""Where the pool's workers run while BLAS's threads spin on the other CPUs."""

import os
import textwrap
from pathlib import Path

import pytest

from support.processes import run_python
from support.requirements import linux_only, not_emulated

pytestmark = [linux_only, not_emulated]
needs_scheduler_statistics = pytest.mark.skipif(
    not Path("/proc/self/sched").exists(), reason="the kernel has no /proc/self/sched"
)

PRELUDE = """
import os, re, time
from pathlib import Path

cpus = first_cpu, second_cpu = sorted(os.sched_getaffinity(0))[:2]
os.sched_setaffinity(0, cpus)

import numpy as np, fastexp

matrix, x = np.ones((256, 256), np.float32), np.zeros(1_000_000, np.float32)
matrix @ matrix
threads_before = set(os.listdir("/proc/self/task"))
fastexp.set_num_threads(2)
fastexp.exp(x)
(worker,) = map(int, set(os.listdir("/proc/self/task")) - threads_before)

def call_after_matmul():
    matrix @ matrix
    assert (fastexp.exp(x) == 1).all()

def read_statistic(thread, name):
    match = re.search(rf"{name} +: +(\\d+)", Path(f"/proc/self/task/{thread}/sched").read_text())
    return int(match[1]) if match else 0

def wait_until_sleeping(thread):
    while Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(")")[2].split()[0] != "S":
        time.sleep(0.001)
"""


def run_with_worker(body):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs 2 CPUs")
    run_python(PRELUDE + textwrap.dedent(body), env={"OPENBLAS_NUM_THREADS": "2"})


@needs_scheduler_statistics
def test_a_worker_does_not_wake_on_the_callers_cpu():
    run_with_worker("""
        os.sched_setaffinity(0, [first_cpu])
        for _ in range(10):
            os.sched_setaffinity(worker, [first_cpu])
            call_after_matmul()
            wait_until_sleeping(worker)
            os.sched_setaffinity(worker, cpus)
            migration_count = read_statistic(worker, "se.nr_migrations")
            call_after_matmul()
            assert read_statistic(worker, "se.nr_migrations") > migration_count
    """)


def test_calls_leave_every_threads_affinity_unchanged():
    run_with_worker("""
        def get_affinities():
            return {t: os.sched_getaffinity(int(t)) for t in os.listdir("/proc/self/task")}

        for caller_cpus in cpus, [first_cpu]:
            for worker_cpus in cpus, [first_cpu], [second_cpu]:
                os.sched_setaffinity(0, caller_cpus)
                os.sched_setaffinity(worker, worker_cpus)
                expected = get_affinities()
                for _ in range(10):
                    call_after_matmul()
                    assert get_affinities() == expected
    """)


@needs_scheduler_statistics
@pytest.mark.parametrize("worker_cpu", ["first_cpu", "second_cpu"])
def test_a_pinned_worker_never_migrates(worker_cpu):
    run_with_worker(f"""
        os.sched_setaffinity(0, [first_cpu])
        os.sched_setaffinity(worker, [{worker_cpu}])
        wait_until_sleeping(worker)
        call_after_matmul()  # a sleeping thread migrates only when it wakes
        migration_count = read_statistic(worker, "se.nr_migrations")
        for _ in range(30):
            call_after_matmul()
        assert read_statistic(worker, "se.nr_migrations") == migration_count
    """)
