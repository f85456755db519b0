"""fastexp shares its process with threads, forks, signals, limits and other libraries' settings.

Each test could hang or end the process, so it runs in an interpreter of its own.
"""

import contextlib
import ctypes
import functools
import os
import resource
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import fastexp
from fastexp._native import lib
from support.arrays import broadcast_ones
from support.processes import run_python
from support.requirements import linux_only, not_emulated
from support.workloads import LONG_RUNNING_CALLS, collect_result_bytes, create_threaded_calls

pytestmark = not_emulated


def run_in_subprocess(body):
    @functools.wraps(body)
    def test():
        code = f"import {body.__module__} as m; m.{body.__name__}.__wrapped__(); print('done')"
        assert run_python(code, timeout=120).endswith("done\n")

    return test


def run_in_fork(action):
    """Forks, and checks that `action` returns in the child."""
    if pid := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
        return
    signal.alarm(60)
    try:
        action()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def start_long_running_thread(name):
    process, before = psutil.Process(), time.process_time()
    threading.Thread(target=LONG_RUNNING_CALLS[name], daemon=True).start()
    while time.process_time() < before + 0.05 or process.num_threads() < 3:
        time.sleep(0.01)  # this thread gets to run only because the call has released the GIL


def assert_interrupted(call, error=KeyboardInterrupt):
    """Counts CPU time, which other load on the machine does not inflate."""
    signal.setitimer(signal.ITIMER_PROF, 0.05)
    start = time.thread_time()
    with pytest.raises(error):
        call()
    assert time.thread_time() - start < 1


def raises_type_error(function, *arguments):
    """Unlike pytest.raises, this leaves no reference cycle to disturb a memory measurement."""
    try:
        function(*arguments)
    except TypeError:
        return True
    return False


@contextlib.contextmanager
def limit_address_space(headroom_megabytes):
    saved = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + (headroom_megabytes << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, saved[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, saved)


@run_in_subprocess
def test_fork():
    fastexp.set_num_threads(3)
    calls = create_threaded_calls()
    expected = collect_result_bytes(calls)

    def repeat_calls():
        assert collect_result_bytes(calls) == expected
        assert psutil.Process().num_threads() >= 3

    run_in_fork(repeat_calls)
    run_in_fork(lambda: (repeat_calls(), run_in_fork(repeat_calls)))
    repeat_calls()
    start_long_running_thread("prefill")
    run_in_fork(repeat_calls)  # the pool was busy at the fork


@run_in_subprocess
def test_ctrl_c():
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    calls = create_threaded_calls()
    expected = collect_result_bytes(calls)
    for thread_count in (1, 3):
        fastexp.set_num_threads(thread_count)
        for call in LONG_RUNNING_CALLS.values():
            assert_interrupted(call)
            assert collect_result_bytes(calls) == expected

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        LONG_RUNNING_CALLS["prefill"]()


@run_in_subprocess
def test_signal_handlers_may_return_raise_and_call_fastexp():
    fastexp.set_num_threads(2)
    calls, results = create_threaded_calls(), []

    def handle_signal(*_):
        results.append(collect_result_bytes(calls))
        if len(results) == 2:
            raise TimeoutError
        signal.setitimer(signal.ITIMER_PROF, 0.05)

    signal.signal(signal.SIGPROF, handle_signal)
    assert_interrupted(LONG_RUNNING_CALLS["decode"], TimeoutError)
    assert results == [collect_result_bytes(calls)] * 2


@run_in_subprocess
def test_ctrl_c_in_a_child_forked_by_another_thread():
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    finished = []

    def fork():
        run_in_fork(lambda: assert_interrupted(LONG_RUNNING_CALLS["decode"]))
        finished.append(True)

    thread = threading.Thread(target=fork)
    thread.start()
    thread.join()
    assert finished


@run_in_subprocess
def test_exit_during_calls():
    fastexp.set_num_threads(2)
    for name in ("prefill", "decode", "logsumexp"):
        start_long_running_thread(name)

    class SlowFinalizer:
        def __del__(self, sleep=time.sleep):
            sleep(0.3)  # longer than the calls' signal polling interval

    sys.modules["slow"] = SlowFinalizer()
    calls = create_threaded_calls()
    threading.Thread(
        target=lambda: all(iter(lambda: collect_result_bytes(calls), None)), daemon=True
    ).start()


@linux_only
@run_in_subprocess
def test_allocation_failure():
    fastexp.set_num_threads(1)
    large_heads, long_row = broadcast_ones(200, 8192, dtype=np.float16), broadcast_ones(2**36)
    out = np.full_like(large_heads, 7)
    with limit_address_space(2):
        with pytest.raises(MemoryError, match="attention could not allocate"):
            fastexp.attention(large_heads, large_heads[:2], large_heads[:2], out=out)
        with pytest.raises(MemoryError, match="logsumexp could not allocate"):
            fastexp.logsumexp(long_row)
        assert fastexp.attention([[1.0]], [[1.0]], [[3.0]]) == 3
    assert (out == 7).all()
    assert (fastexp.attention(large_heads, large_heads[:2], large_heads[:2], out=out) == 1).all()


@linux_only
@run_in_subprocess
def test_decoding_memory_does_not_grow_with_the_batch():
    fastexp.set_num_threads(1)
    q, pages = broadcast_ones(600, 8, 1, 128), np.ones((1, 2, 16, 128), np.float16)
    table = np.zeros((600, 1024), np.int8)
    with limit_address_space(28):
        assert (fastexp.attention_paged(q, pages, pages, table, 16384) == 1).all()


@linux_only
@run_in_subprocess
def test_backward_memory_is_linear_in_the_length():
    fastexp.set_num_threads(1)
    options = {"dropout_p": 0.1, "dropout_seed": 0}
    # A bit for each score would take 128 MB and 32 MB.
    for length, window in (2**15, (256, 0)), (2**14, None):
        x = np.ones((length, 8), np.float16)
        out, lse = fastexp.attention(x, x, x, window=window, return_lse=True, **options)
        # The gradients, one float32 copy of them, and 4 MB of scratch memory.
        with limit_address_space((9 * x.nbytes >> 20) + 4):
            gradients = fastexp.attention_backward(x, x, x, x, out, lse, window=window, **options)
        assert abs(gradients.dv.mean(dtype=float) - 1) < 0.01


@linux_only
@run_in_subprocess
def test_oversized_requests_raise_under_a_memory_limit():
    attention, small = fastexp.attention, broadcast_ones(4, 8)
    swapped, page = broadcast_ones(2**32, 8, dtype=">f4"), broadcast_ones(1, 1, 2**40, 8)
    one, long_k = broadcast_ones(1, 1), broadcast_ones(2**60, 1, dtype=np.float16)
    cases = [
        (ValueError, attention, swapped, swapped, swapped),
        (
            ValueError,
            attention,
            broadcast_ones(2**40, 1, 1, 4, 8),
            broadcast_ones(2**40, 1, 4, 8),
            small,
        ),
        (ValueError, attention, *[broadcast_ones(4, 2**40, dtype=np.int8)] * 3),
        (MemoryError, attention, broadcast_ones(2**40, 8), small, small),
        (
            ValueError,
            fastexp.attention_varlen,
            *[broadcast_ones(2**32, 1, 8)] * 3,
            [0, 2**32],
            [0, 2**32],
        ),
        (ValueError, fastexp.attention_paged, page, page, page, [[0]], 1),
        (MemoryError, fastexp.attention_backward, one, one, long_k, long_k, one, one[0]),
        (MemoryError, fastexp.merge_attention, [broadcast_ones(2**40, 8)], [broadcast_ones(2**40)]),
        (MemoryError, fastexp.exp, broadcast_ones(2**50)),
        (MemoryError, fastexp.softmax, broadcast_ones(2**50)),
        (MemoryError, fastexp.logsumexp, broadcast_ones(2**60)),
        (MemoryError, fastexp.logsumexp, broadcast_ones(2**55, 9), 0),
        (ValueError, fastexp.logsumexp, broadcast_ones(2**40, 1), None, broadcast_ones(2**40)),
    ]
    with limit_address_space(64):
        for error, function, *arguments in cases:
            with pytest.raises(error):
                function(*arguments)


@linux_only
@run_in_subprocess
def test_threads_cannot_be_started():
    calls, process = create_threaded_calls(), psutil.Process()
    fastexp.set_num_threads(1)
    expected, before = collect_result_bytes(calls), process.num_threads()
    fastexp.set_num_threads(3)
    with limit_address_space(0):  # not enough for a stack
        x = broadcast_ones(100_000)
        assert fastexp.logsumexp(x) == np.float32(1 + np.log(x.size))
    assert process.num_threads() == before
    assert collect_result_bytes(calls) == expected
    assert process.num_threads() == before + 2


@linux_only
@run_in_subprocess
def test_borrowed_openmp_threads_are_kept():
    """This is how fastexp.torch runs. Jobs of any size must leave the same team alive."""
    calls, process = create_threaded_calls(), psutil.Process()
    expected = collect_result_bytes(calls)
    start_team = ctypes.CDLL("libgomp.so.1").GOMP_parallel
    lib.fx_set_thread_team(ctypes.cast(start_team, ctypes.c_void_p).value, 6)
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    assert_interrupted(LONG_RUNNING_CALLS["decode"])
    team = {thread.id for thread in process.threads()}
    assert collect_result_bytes(calls) == expected
    assert {thread.id for thread in process.threads()} == team


@run_in_subprocess
def test_caller_with_a_small_stack():
    calls, results = create_threaded_calls(), []
    threading.stack_size(128 << 10)
    thread = threading.Thread(target=lambda: results.append(collect_result_bytes(calls)))
    thread.start()
    thread.join()
    assert results == [collect_result_bytes(calls)]


@run_in_subprocess
def test_soak():
    """100,000 calls of every kind, errors included, leave memory and threads flat."""
    fastexp.set_num_threads(3)
    process, large = psutil.Process(), create_threaded_calls()
    x = np.ones((2, 2, 9, 4), np.float32)
    half, mask = x.astype(np.float16), x[..., :1] > 0
    small = [
        lambda: fastexp.exp(x),
        lambda: fastexp.fexp_u20(x, out=half),
        lambda: fastexp.gelu([1, 2]),
        lambda: fastexp.softmax(x, 1),
        lambda: fastexp.logsumexp(x, 2, half, return_sign=True),
        lambda: fastexp.attention(x, half, half, mask=mask, return_lse=True),
        lambda: fastexp.attention_varlen(x[0], x[0], x[0], [0, 2], [0, 2]),
        lambda: fastexp.attention_paged(x, x, x, [[1], [0]], 5),
        lambda: fastexp.merge_attention(x, x[..., 0]),
        lambda: fastexp.attention_backward(x, x, half, half, x, x[..., 0]),
    ]

    def measure_usage(round_count):
        for i in range(round_count):
            for call in small:
                call()
            assert raises_type_error(fastexp.tanh, 1j)
            if i % 20 == 0:
                large[i // 20 % len(large)]()
        return process.memory_info().rss, process.num_threads(), sys.getrefcount(x)

    memory, *counts = measure_usage(1000)
    later_memory, *later_counts = measure_usage(10_000)
    assert later_counts == counts
    assert later_memory - memory < 250_000  # less than one small object a round
