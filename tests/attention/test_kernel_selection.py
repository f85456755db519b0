"""The registry row that a call selects, and the fallbacks that recompute its non-finite rows."""

import numpy as np
import pytest

import fastexp
from support.arrays import BFLOAT16, TYPES, draw_normal
from support.kernels import get_expected_kernel, get_run_counts, record_kernels

pytestmark = pytest.mark.usefixtures("backend")

QUERY_COUNTS = {"decode": 1, "prefill": 64}
each_pass = pytest.mark.parametrize("attention_pass", QUERY_COUNTS)


def run_attention(dtype, query_count=64, key_count=48, size=32, scales=(1, 1), **options):
    """Returns the kernels that ran. The default sizes are the int16 kernel's minimums."""
    q, k, v = draw_normal(0, dtype, (query_count, size), (key_count, size), (key_count, size))
    with record_kernels() as kernels:
        result = fastexp.attention(q * dtype(scales[0]), k * dtype(scales[1]), v, **options)
    assert np.isfinite(result).all()
    return kernels


@each_pass
@pytest.mark.parametrize("precision", ["full", "fast"])
@pytest.mark.parametrize("dtype", TYPES)
def test_selected_kernel(dtype, precision, attention_pass):
    kernels = run_attention(dtype, QUERY_COUNTS[attention_pass], precision=precision)
    assert kernels == {get_expected_kernel(attention_pass, dtype, precision)}


@pytest.mark.parametrize("sizes", [{"query_count": 63}, {"key_count": 47}, {"size": 31}])
def test_sizes_below_the_int16_minimums_select_fma(sizes):
    assert run_attention(np.float32, **sizes, precision="fast") == {"prefill_fma_32"}


def test_unquantizable_rows_fall_back_to_float32():
    kernels = run_attention(np.float32, scales=(1e-25, 1e25), precision="fast")
    assert kernels == {get_expected_kernel("prefill", np.float32, "fast"), "prefill_fma_32"}


def test_int16_overflow_falls_back_through_float32_to_float64():
    kernels = run_attention(np.float32, scales=(1e25, 1e25), precision="fast")
    selected = get_expected_kernel("prefill", np.float32, "fast")
    assert kernels == {selected, "prefill_fma_32", "prefill_fma_64"}


@each_pass
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_float32_overflow_falls_back_to_float64(dtype, attention_pass):
    kernels = run_attention(dtype, QUERY_COUNTS[attention_pass], scales=(1e25, 1e25))
    assert kernels == {get_expected_kernel(attention_pass, dtype), "prefill_fma_64"}


@pytest.mark.skipif(
    np.finfo(np.longdouble).maxexp <= 1024, reason="long double has float64's range"
)
@each_pass
def test_float64_overflow_falls_back_to_long_double(attention_pass):
    kernels = run_attention(np.float64, QUERY_COUNTS[attention_pass], scales=(1e200, 1e200))
    assert kernels == {f"{attention_pass}_fma_64", "prefill_fma_128"}


def test_every_registry_row_is_covered():
    expected = {
        get_expected_kernel(attention_pass, dtype, precision)
        for attention_pass in QUERY_COUNTS
        for dtype in TYPES
        for precision in ("full", "fast")
    }
    expected |= {get_expected_kernel("backward", dtype) for dtype in TYPES}
    assert set(get_run_counts()) - {"prefill_fma_128"} == expected
