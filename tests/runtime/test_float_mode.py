"""The caller's floating-point mode changes no result, and no call changes the mode."""

import contextlib
import ctypes
import platform
import struct
from functools import partial

import numpy as np
import pytest

import fastexp
from support.arrays import TYPES, draw_normal
from support.processes import run_python
from support.requirements import linux_only
from support.workloads import collect_result_bytes, create_threaded_calls

# Where Linux's fenv_t keeps the control register, and the bits that choose each mode.
CONTROL_REGISTER_OFFSET, MODES = {
    "x86_64": (28, {"flush to zero": 0x8040, "down": 0x2000, "up": 0x4000, "to zero": 0x6000}),
    "aarch64": (0, {"flush to zero": 1 << 24, "down": 2 << 22, "up": 1 << 22, "to zero": 3 << 22}),
}.get(platform.machine(), (0, {}))


def probe_float_mode():
    """Returns bytes that differ between any two modes."""
    x = np.float32([1, -1, 1, 1e-38])
    return (x / np.float32([3, 3, 25, 2])).tobytes()


@contextlib.contextmanager
def use_float_mode(bits):
    libm, saved = ctypes.CDLL("libm.so.6"), ctypes.create_string_buffer(64)
    libm.fegetenv(saved)
    changed = ctypes.create_string_buffer(saved.raw)
    struct.pack_into(
        "I",
        changed,
        CONTROL_REGISTER_OFFSET,
        struct.unpack_from("I", saved, CONTROL_REGISTER_OFFSET)[0] | bits,
    )
    libm.fesetenv(changed)
    try:
        yield
    finally:
        libm.fesetenv(saved)


def create_mode_sensitive_calls():
    """Their inputs or results are subnormal, and their results inexact."""
    calls = create_threaded_calls()
    ufuncs = [f for f in vars(fastexp).values() if isinstance(f, np.ufunc)]
    for dtype in TYPES:
        x = np.r_[np.linspace(-104, 10, 50), -720, 1e-40, 1e-310].astype(dtype)
        calls += [partial(f, x) for f in (*ufuncs, fastexp.softmax, fastexp.log_softmax)]
        q, k, v = draw_normal(0, np.float64, (20, 4), (30, 4), (30, 4))
        tiny = v * {np.float64: 1e-310, np.float16: 1e-6}.get(dtype, 1e-39)
        for rows in (q, q[:1]):
            calls.append(partial(fastexp.attention, *(a.astype(dtype) for a in (rows, k, tiny))))
    return [*calls, partial(fastexp.exp, np.full(100_000, -100, np.float32))]


@linux_only
@pytest.mark.parametrize("mode", MODES)
def test_callers_mode(backend, mode):
    calls = create_mode_sensitive_calls()
    fastexp.set_num_threads(2)
    expected, default_probe = collect_result_bytes(calls), probe_float_mode()
    with use_float_mode(MODES[mode]):
        caller_probe = probe_float_mode()
        observed = [(call().tobytes(), probe_float_mode()) for call in calls]
    assert caller_probe != default_probe
    assert observed == [(bits, caller_probe) for bits in expected]


def test_calls_leave_the_default_mode(backend):
    for call in create_mode_sensitive_calls():
        with np.errstate(all="raise", under="ignore" if call.func is fastexp.exp else "raise"):
            call()
        assert np.float32(1e-38) / 2 > 0


@linux_only
@pytest.mark.parametrize("mode", MODES)
def test_exp_reports_errors_in_any_mode(mode):
    for x, error in (np.float32(100), "overflow"), (np.float32(-100), "underflow"):
        with (
            use_float_mode(MODES[mode]),
            np.errstate(all="raise"),
            pytest.raises(FloatingPointError, match=error),
        ):
            fastexp.exp(x)


@linux_only
def test_import_and_workers_started_while_flushing():
    run_python("""
        import numpy as np, fastexp
        assert np.float32(1e-38) / 2 > 0
        from runtime.test_float_mode import MODES, use_float_mode
        fastexp.set_num_threads(4)
        x = np.full(4_000_000, -100, np.float32)
        with use_float_mode(MODES["flush to zero"]):
            fastexp.exp(x)
        assert fastexp.exp(x).all()
    """)
