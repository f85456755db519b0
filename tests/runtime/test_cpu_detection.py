"""The back ends and features that CPUID and the kernel's flags imply."""

import platform

import pytest

import fastexp
from fastexp._native import ffi, lib
from support.requirements import linux_only


@linux_only
@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 flags")
def test_backends_agree_with_the_kernels_cpu_flags():
    with open("/proc/cpuinfo") as file:
        flags = set(file.read().split())
    avx512 = {"avx512f", "avx512dq", "avx512bw", "avx512vl"}
    required_flags = {
        "avx2": {"avx2", "fma", "f16c"},
        "avx512": avx512,
        "avx512_bf16": {"avx512_bf16"},
    }
    assert set(fastexp.backends()) == {
        "scalar",
        *(n for n in required_flags if required_flags[n] <= flags),
    }


ALL_BITS = 2**32 - 1
AVX512 = {"avx2", "avx512", "avx512_vnni", "avx512_bf16"}


@pytest.mark.parametrize(
    ("leaf1_ecx", "leaf7_ebx", "saved_state", "expected"),
    [
        pytest.param(ALL_BITS, ALL_BITS, 0xE7, AVX512, id="everything"),
        pytest.param(ALL_BITS, ALL_BITS, 0x07, {"avx2"}, id="the OS does not save AVX-512"),
        pytest.param(ALL_BITS, ALL_BITS, 0x67, {"avx2"}, id="nor the upper 16 registers"),
        pytest.param(ALL_BITS, ALL_BITS, 0x03, set(), id="nor AVX"),
        pytest.param(ALL_BITS, 1 << 5 | 1 << 16, 0xE7, {"avx2"}, id="Xeon Phi"),
        pytest.param(ALL_BITS, 0, 0x07, set(), id="AVX without AVX2"),
        pytest.param(ALL_BITS - (1 << 12), ALL_BITS, 0xE7, set(), id="FMA hidden"),
        pytest.param(ALL_BITS - (1 << 29), ALL_BITS, 0xE7, set(), id="F16C hidden"),
    ],
)
def test_x86_features(leaf1_ecx, leaf7_ebx, saved_state, expected):
    bits = lib.fx_decode_x86_features(leaf1_ecx, leaf7_ebx, ALL_BITS, ALL_BITS, saved_state)
    assert {
        ffi.string(lib.fx_get_feature_name(i)).decode() for i in range(32) if bits >> i & 1
    } == expected
