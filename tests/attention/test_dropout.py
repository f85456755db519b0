"""Dropout: the kernels apply the modelled keep mask, and that mask is statistically independent."""

import itertools
from typing import Any

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastexp
from attention.cases import draw_case
from harness.arrays import Array
from harness.references.dropout import compute_keep_mask
from support.arrays import TYPES, assert_all_equal, assert_same_bits, draw_normal
from support.attention import assert_matches_reference
from support.gradients import compute_checked_gradients

pytestmark = pytest.mark.usefixtures("backend")
every_type = pytest.mark.parametrize("dtype", TYPES)

# In standard deviations. An ideal generator exceeds it with probability 2e-9 for each statistic.
MAX_Z_SCORE = 6


def observe_keep_mask(
    shape: tuple[int, ...], dropout_p: float, seed: Any, dtype: type = np.float32, **options: Any
) -> Array:
    """With equal scores and an identity v, the result is the probabilities after dropout."""
    *row_shape, key_count = shape
    q, k = np.zeros((*row_shape, 32), dtype), np.zeros((key_count, 32), dtype)
    v = np.eye(key_count, dtype=dtype)
    return fastexp.attention(q, k, v, dropout_p=dropout_p, dropout_seed=seed, **options) != 0


@every_type
@pytest.mark.parametrize("precision", ["full", "fast"])
@pytest.mark.parametrize("shape", [(2, 3, 2, 1, 150), (3, 5, 9), (2, 2, 70, 270)], ids=str)
def test_mask_matches_the_model(dtype: type, precision: str, shape: tuple[int, ...]) -> None:
    observed = observe_keep_mask(shape, 0.3, 2**63 + 11, dtype, precision=precision)
    np.testing.assert_array_equal(observed, compute_keep_mask(shape, 0.3, 2**63 + 11))


def test_mask_depends_on_indices_and_not_on_positions_or_sizes() -> None:
    expected = observe_keep_mask((2, 3, 40, 50), 0.5, 1)[:1, :2, :7, :9]
    np.testing.assert_array_equal(observe_keep_mask((1, 2, 7, 9), 0.5, 1, q_offset=99), expected)


@pytest.mark.parametrize("seed", [-1, np.int8(-1), np.uint64(2**64 - 1), np.array(-1)], ids=repr)
def test_seed_is_taken_modulo_2_to_the_64(seed: Any) -> None:
    expected = compute_keep_mask((1, 9, 9), 0.5, 2**64 - 1)
    np.testing.assert_array_equal(observe_keep_mask((1, 9, 9), 0.5, seed), expected)


@every_type
@given(seed=st.integers(0, 2**32), dropout_p=st.floats(0, 0.99))
def test_options_in_combination(dtype: type, seed: int, dropout_p: float) -> None:
    operands, options = draw_case(seed, dtype)
    options |= {"dropout_p": dropout_p, "dropout_seed": seed}
    result = fastexp.attention(*operands, return_lse=True, **options)
    assert_matches_reference(result, *operands, **options)
    assert_matches_reference(fastexp.attention(*operands, **options), *operands, **options)


@pytest.mark.parametrize("query_count", [1, 20])
def test_split_kv_and_thread_counts(query_count: int) -> None:
    operands = draw_normal(0, np.float32, (2, query_count, 8), (1, 9000, 8), (1, 9000, 8))
    fastexp.set_num_threads(1)
    expected = fastexp.attention(*operands, dropout_p=0.5, dropout_seed=1)
    assert_matches_reference(expected, *operands, dropout_p=0.5, dropout_seed=1)
    for thread_count in (2, 3, 8):
        fastexp.set_num_threads(thread_count)
        assert_same_bits(fastexp.attention(*operands, dropout_p=0.5, dropout_seed=1), expected)


@pytest.mark.parametrize("query_count", [1, 20])
def test_recomputed_rows_keep_their_mask(query_count: int) -> None:
    q, k, v = draw_normal(0, np.float32, (4, query_count, 8), (2, 30, 8), (2, 30, 8))
    q[1::2, ::3] *= 1e37
    compute_checked_gradients(q, 100 * k, v, scale=0.01, dropout_p=0.5, dropout_seed=1)


def test_probability_0_changes_nothing_and_dropout_leaves_the_lse() -> None:
    operands = draw_normal(0, np.float32, *[(2, 40, 8)] * 3)
    out, lse = fastexp.attention(*operands, return_lse=True)
    assert_same_bits(fastexp.attention(*operands, dropout_p=0, dropout_seed=3), out)
    result = fastexp.attention(*operands, dropout_p=0.7, dropout_seed=3, return_lse=True)
    assert_same_bits(result[1], lse)


@every_type
def test_probability_1_gives_zeros(dtype: type) -> None:
    *operands, bias = draw_normal(0, dtype, *[(2, 9, 9)] * 4)
    options = {"bias": bias, "sinks": np.ones(2), "dropout_p": 1, "dropout_seed": 0}
    for result in (
        fastexp.attention(*operands, **options),
        *compute_checked_gradients(*operands, **options),
    ):
        assert_all_equal(result, 0)


def test_first_causal_row_is_dropped_or_scaled() -> None:
    q, k, v = draw_normal(0, np.float32, *[(200, 3, 4)] * 3)
    first_rows = fastexp.attention(q, k, v, causal=True, dropout_p=0.9, dropout_seed=0)[:, 0]
    is_kept = first_rows.any(-1)
    assert 5 < is_kept.sum() < 40
    np.testing.assert_allclose(first_rows[is_kept], 10 * v[is_kept, 0], rtol=1e-6)


def test_backward_pass_uses_the_forward_mask() -> None:
    q, k, dout = draw_normal(0, np.float32, (2, 50, 8), (2, 140, 8), (2, 50, 140))
    v, options = (
        np.tile(np.eye(140, dtype=np.float32), (2, 1, 1)),
        {"dropout_p": 0.5, "dropout_seed": 9},
    )
    out = fastexp.attention(q, k, v, **options)
    gradients = compute_checked_gradients(q, k, v, dout, **options)
    np.testing.assert_allclose(gradients.dv, out.swapaxes(1, 2) @ dout, atol=2e-6)


# Statistics

MASK_SHAPE = 16, 16, 64, 64


def observe_standardized_mask(dropout_p: float, seed: int) -> Array:
    """The mask with mean 0 and variance 1."""
    is_dropped = ~observe_keep_mask(MASK_SHAPE, dropout_p, seed)
    return (is_dropped - np.float32(dropout_p)) / np.float32((dropout_p * (1 - dropout_p)) ** 0.5)


def assert_mean_is_0(samples: Array, axis: tuple[int, ...] | None = None) -> None:
    """`samples` are uncorrelated, with variance 1."""
    sums = samples.sum(axis, dtype=np.float64)
    assert abs(sums).max() < MAX_Z_SCORE * np.sqrt(samples.size / sums.size)


@pytest.mark.parametrize("dropout_p", [0.01, 0.1, 0.5, 0.9])
def test_drop_rate_at_every_index(dropout_p: float) -> None:
    mask = observe_standardized_mask(dropout_p, 0)
    assert_mean_is_0(mask)
    for summed_axes in itertools.combinations(range(4), 3):
        assert_mean_is_0(mask, summed_axes)


@pytest.mark.parametrize("dropout_p", [0.1, 0.5])
@pytest.mark.parametrize("axis", range(4))
def test_indices_are_uncorrelated_along_each_axis(axis: int, dropout_p: float) -> None:
    slices = np.moveaxis(observe_standardized_mask(dropout_p, 1), axis, 0).reshape(
        MASK_SHAPE[axis], -1
    )
    covariances = (slices @ slices.T)[np.triu_indices(len(slices), 1)]
    assert abs(covariances).max() < MAX_Z_SCORE * np.sqrt(slices.shape[1])


@pytest.mark.parametrize("axes", [*itertools.combinations(range(4), 2)], ids=str)
def test_pairs_of_axes_are_independent(axes: tuple[int, int]) -> None:
    """A mask that is the XOR of one hash for each axis, or is symmetric, fails here alone."""
    mask = np.moveaxis(observe_standardized_mask(0.5, 2), axes, (0, 1))
    assert_mean_is_0(mask[::2, ::2] * mask[1::2, ::2] * mask[::2, 1::2] * mask[1::2, 1::2])
    rows, columns = np.triu_indices(min(mask.shape[:2]), 1)
    assert_mean_is_0(mask[rows, columns] * mask[columns, rows])


@pytest.mark.parametrize("other_seed", [1, 2, 2**31, 2**32, 2**63, -1])
def test_seeds_are_uncorrelated(other_seed: int) -> None:
    first, second = (observe_standardized_mask(0.5, seed) for seed in (0, other_seed))
    assert_mean_is_0(first * second)
    # A seed that is added to an index would shift the mask.
    for axis, shift in itertools.product(range(4), (1, -1)):
        assert_mean_is_0(first * np.roll(second, shift, axis))
