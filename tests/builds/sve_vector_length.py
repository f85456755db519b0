"""Changes the caller's SVE vector length after threads have started. test_arm.py runs this."""

import ctypes

import fastexp
from fastexp._native import lib
from support.workloads import collect_result_bytes, create_threaded_calls

PR_SVE_SET_VL, PR_SVE_GET_VL = 50, 51
THREAD_COUNT = 3

libc, openmp = ctypes.CDLL(None), ctypes.CDLL("libgomp.so.1")


def set_vector_length(byte_count):
    assert libc.prctl(PR_SVE_SET_VL, byte_count, 0, 0, 0) == byte_count


def get_team_vector_lengths():
    lengths = []
    body = ctypes.CFUNCTYPE(None)(lambda: lengths.append(libc.prctl(PR_SVE_GET_VL, 0, 0, 0, 0)))
    openmp.GOMP_parallel(body, None, THREAD_COUNT, 0)
    return sorted(lengths)


def main():
    calls, expected = create_threaded_calls(), {}
    fastexp.set_num_threads(1)
    for length in 16, 32:
        set_vector_length(length)
        expected[length] = collect_result_bytes(calls)
    assert expected[16] != expected[32]

    fastexp.set_num_threads(THREAD_COUNT)
    for length in 32, 16, 32:
        set_vector_length(length)
        assert collect_result_bytes(calls) == expected[length], f"pool, {length=}"

    assert get_team_vector_lengths() == [32, 32, 32]
    lib.fx_set_thread_team(ctypes.cast(openmp.GOMP_parallel, ctypes.c_void_p).value, THREAD_COUNT)
    set_vector_length(16)
    assert collect_result_bytes(calls) == expected[16], "OpenMP team"
    assert get_team_vector_lengths() == [16, 32, 32]
