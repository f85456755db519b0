"""precision="fast" keeps about TF32's accuracy, and all the other guarantees."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastexp
from attention.cases import draw_options
from harness.references.attention import compute_reference
from support.arrays import assert_same_bits, draw_normal
from support.attention import assert_matches_reference
from support.kernels import get_expected_kernel, has_int16_gemm, record_kernels

pytestmark = pytest.mark.usefixtures("backend")


def attend_fast(q, k, v, **options):
    with record_kernels() as kernels:
        result = fastexp.attention(q, k, v, precision="fast", **options)
    assert get_expected_kernel("prefill", q.dtype, "fast") in kernels
    return result


def assert_close(result, q, k, v, **options):
    """Each row's error is within 2e-3 of the norm of the values that it averages."""
    expected, _, magnitude, _ = compute_reference(q, k, v, **options)
    error = np.linalg.norm(result - expected, axis=-1)
    assert (error <= 2e-3 * np.linalg.norm(magnitude, axis=-1)).all()


def draw_operands(seed=0, dtype=np.float32):
    return draw_normal(seed, dtype, (2, 100, 40), (1, 200, 40), (1, 200, 36))


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.sampled_from([np.float32, np.float16]))
def test_every_option(seed, dtype):
    rng = np.random.default_rng(seed)
    query_count, key_count, size, value_size = rng.integers([50, 100, 32, 32], [80, 300, 70, 70])
    q, k, v = draw_normal(
        seed,
        dtype,
        (2, 2, query_count, size),
        (2, 1, key_count, size),
        (2, 1, key_count, value_size),
    )
    options = draw_options(rng, 2, 2, query_count, key_count, dtype)
    assert_close(attend_fast(q, k, v, **options), q, k, v, **options)


def test_relative_rms_error():
    q, k, v = draw_operands()
    expected = compute_reference(q, k, v)[0]
    assert np.linalg.norm(attend_fast(q, k, v) - expected) < 5e-4 * np.linalg.norm(expected)


def test_int16_gemm_runs_where_supported():
    is_full_precision = (attend_fast(*draw_operands()) == fastexp.attention(*draw_operands())).all(
        axis=-1
    )
    assert (is_full_precision != has_int16_gemm()).all()


def test_largest_integer_sums():
    q, k, v = (np.zeros_like(x) for x in draw_operands())
    q[..., 0] = k[..., 0] = v[..., 0] = -3
    assert_close(attend_fast(q, k, v), q, k, v)


@pytest.mark.parametrize("hidden_value", [np.nan, np.inf, 1e30, 1e6, 1e-30, 0])
def test_hidden_keys_have_no_effect(hidden_value):
    q, k, v = draw_operands()
    mask = np.arange(200) % 7 != 3
    expected = attend_fast(q, k, v, mask=mask)
    k[:, ~mask] = v[:, ~mask] = hidden_value
    assert_same_bits(attend_fast(q, k, v, mask=mask), expected)


@pytest.mark.parametrize(
    "sizes", [(100, 100, 1), (1e-25, 1e25, 1), (1, 1, 1e30), (1, 1, 1e-30), (np.nan, 1, 1)]
)
def test_unsuitable_data_gets_full_precision(sizes):
    q, k, v = (x * np.float32(size) for x, size in zip(draw_operands(), sizes, strict=True))
    assert_matches_reference(attend_fast(q, k, v, return_lse=True), q, k, v)


def assert_each_column_is_close(q, k, v, **options):
    expected = compute_reference(q, k, v, **options)[0]
    error = attend_fast(q, k, v, **options) - expected
    assert (np.linalg.norm(error, axis=-2) <= 1e-3 * np.linalg.norm(expected, axis=-2)).all()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("operand_index", range(3))
@pytest.mark.parametrize("size", [10, 30, 60, 100, 300, 1e3, 1e5])
def test_outlier_channel(size, operand_index, causal):
    qkv = draw_normal(2, np.float32, *[(2, 256, 64)] * 3)
    qkv[operand_index][..., 7] += size
    if operand_index < 2:  # so that float32 itself resolves the scores
        qkv[1 - operand_index][..., 7] /= size
    assert_each_column_is_close(*qkv, causal=causal)


@pytest.mark.parametrize("factor", [1e-6, 1e-2, 0.1, 30, 1e3, 1e6])
@pytest.mark.parametrize(
    "part",
    [np.s_[:, 3], np.s_[:, 1:], np.s_[77, 3], np.s_[77], np.s_[200:, :40], np.s_[1::2, 5]],
    ids=["column", "most columns", "entry", "key", "late keys", "odd keys"],
)
def test_values_of_unequal_size(part, factor):
    q, k, v = draw_normal(3, np.float32, *[(256, 64)] * 3)
    v[part] *= factor
    assert_each_column_is_close(q, k, v)
    assert_each_column_is_close(q, k, v, mask=np.random.default_rng(0).random((256, 256)) < 0.5)


def test_later_keys_change_no_bit_of_a_causal_row():
    q, k, v = draw_normal(4, np.float32, *[(256, 64)] * 3)
    expected = attend_fast(q, k, v, causal=True)
    v[150:, 7], k[150:, 3] = 1e4, 1e3
    assert_same_bits(attend_fast(q, k, v, causal=True)[:150], expected[:150])


def test_visible_special_values():
    q, k, v = draw_operands()
    v[0, 150, 3], v[0, 160, 4], k[0, 190, 0] = np.inf, np.nan, np.nan
    options = {"causal": True, "q_offset": "end"}
    np.testing.assert_allclose(
        attend_fast(q, k, v, **options), compute_reference(q, k, v, **options)[0], atol=1e-3
    )


def test_bits_do_not_depend_on_threads():
    q, k, v = draw_normal(1, np.float32, *[(3, 400, 32)] * 3)
    fastexp.set_num_threads(1)
    expected = attend_fast(q, k, v, causal=True)
    fastexp.set_num_threads(5)
    assert_same_bits(attend_fast(q, k, v, causal=True), expected)
