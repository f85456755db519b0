"""The pool, under many callers and changing settings. ThreadSanitizer runs these too."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import fastexp
from support.workloads import collect_result_bytes, create_threaded_calls


def test_any_thread_count_gives_the_same_bits():
    calls = create_threaded_calls()
    fastexp.set_num_threads(1)
    expected = collect_result_bytes(calls)
    for thread_count in (2, 3, 16, 2):
        fastexp.set_num_threads(thread_count)
        assert collect_result_bytes(calls) == expected
        time.sleep(0.002)  # the workers stop spinning and block


def test_eight_callers_while_the_settings_change():
    calls, expected = create_threaded_calls(), []
    for name in fastexp.backends():
        fastexp.set_backend(name)
        expected.append(collect_result_bytes(calls))

    def run_calls():
        for bits, *allowed in zip(collect_result_bytes(calls), *expected, strict=True):
            assert bits in allowed

    settings = zip(itertools.cycle(fastexp.backends()), itertools.cycle([1, 4, 2, 8, 3]))
    with ThreadPoolExecutor(8) as callers:
        futures = [callers.submit(run_calls) for _ in range(40)]
        while not futures[-1].done():
            name, thread_count = next(settings)
            fastexp.set_backend(name)
            fastexp.set_num_threads(thread_count)
            time.sleep(0.0002)
    for future in futures:
        future.result()


def test_mask_that_another_thread_rewrites():
    """The result is then that of some mixture of the masks, and the call still ends."""
    x, mask = np.ones((2000, 1), np.float32), np.zeros(2000, bool)
    done = threading.Event()

    def toggle_mask():
        while not done.wait(0.00002):
            mask[0] = not mask[0]

    thread = threading.Thread(target=toggle_mask)
    thread.start()
    try:
        for _ in range(20):
            assert np.isin(fastexp.attention(x, x, x, mask=mask), (0, 1)).all()
    finally:
        done.set()
        thread.join()
