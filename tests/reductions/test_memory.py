"""The reductions allocate no temporary of the input's size, in Python or in C."""

from support.processes import run_python
from support.requirements import linux_only, not_emulated


@linux_only
@not_emulated
def test_no_temporary_the_size_of_the_input():
    # The peak resident set includes the C scratch, which tracemalloc does not see.
    run_python("""
        import tracemalloc
        from pathlib import Path

        import numpy as np
        from fastexp import log_softmax, logsumexp, set_num_threads, softmax

        def get_peak_resident_bytes():
            return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

        x = np.ones((4096, 8192), np.float16)[::-1, ::2]
        float64_array = np.ones(x.shape, np.float64)
        tracemalloc.start()
        baseline = get_peak_resident_bytes()
        for thread_count, axis in (2, 0), (2, 1), (2, None), (1, None):
            set_num_threads(thread_count)
            logsumexp(x, axis, b=2)
            logsumexp(x, axis, b=float64_array)
            softmax(x, axis, out=x)
            softmax(x, axis, out=float64_array)
            log_softmax(float64_array, axis, out=x)
            growth = get_peak_resident_bytes() - baseline
            # Each thread has two tiles of up to 4 MB.
            assert growth < 20 << 20 < x.nbytes, (thread_count, axis, growth)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 100
    """)
