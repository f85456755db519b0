"""bfloat16 prefill may use the int16 GEMM, within twice PyTorch's error in every column."""

import functools

import numpy as np
import pytest

import fastexp
from harness.references.attention import compute_reference
from support.arrays import BFLOAT16, assert_same_bits, draw_normal
from support.attention import assert_matches_reference
from support.requirements import require_module

pytestmark = pytest.mark.usefixtures("backend")

Q, K, V = range(3)
# Each step is an operand, an index into it, a factor and an offset.
CASES = {
    "normal": [],
    "peaked": [(Q, np.s_[:], 4, 0)],
    "near the score limit": [(Q, np.s_[:], 9, 0)],
    "one-hot": [(Q, np.s_[:], 100, 0)],
    "rows of unequal norm": [(Q, np.s_[::3], 20, 0)],
    "keys of unequal norm": [(K, np.s_[::7], 20, 0)],
    "outlier channel in q": [(Q, np.s_[:, 7], 1, 60), (K, np.s_[:, 7], 1 / 60, 0)],
    "outlier channel in k": [(K, np.s_[:, 7], 1, 60), (Q, np.s_[:, 7], 1 / 60, 0)],
    "large outlier channel": [(K, np.s_[:, 7], 1, 3000), (Q, np.s_[:, 7], 1 / 3000, 0)],
    "small k beside an outlier": [(K, np.s_[:], 0.01, 0), (K, np.s_[:, 7], 0, 3), (Q, ..., 20, 0)],
    "sink key": [(Q, np.s_[:, 0], 0, 4), (K, np.s_[0, 0], 0, 24), (V, np.s_[0], 1e-4, 0)],
    "small column": [(V, np.s_[:, 3], 1e-5, 0)],
    "large column": [(V, np.s_[:, 3], 1, 1e4)],
    "column of unattended keys": [
        (Q, np.s_[:, 0], 0, 6),
        (K, np.s_[::2, 0], 0, -14),
        (V, np.s_[1::2, 3], 0, 0),
    ],
}


def create_operands(case):
    operands = draw_normal(5, np.float32, *[(1, 1, 256, 64)] * 3)
    for operand, index, factor, offset in CASES[case]:
        matrix = operands[operand][0, 0]
        matrix[index] = matrix[index] * factor + offset
    return [x.astype(BFLOAT16) for x in operands]


@functools.cache
def compute_torch_result(case, causal):
    torch = require_module("torch")
    tensors = [torch.from_numpy(x.astype(np.float32)).bfloat16() for x in create_operands(case)]
    result = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=causal)
    return result.double().numpy()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_each_column_against_pytorch(case, causal):
    operands = create_operands(case)
    expected = compute_reference(*operands, causal=causal)[0]
    error = fastexp.attention(*operands, causal=causal).astype(np.float64) - expected
    torch_error = compute_torch_result(case, causal) - expected
    assert (np.linalg.norm(error, axis=-2) <= 2 * np.linalg.norm(torch_error, axis=-2)).all()


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_each_element_and_lse(case, return_lse):
    operands = create_operands(case)
    options = {"causal": True, "sinks": np.array([6.0])}
    result = fastexp.attention(*operands, return_lse=return_lse, **options)
    assert_matches_reference(result, *operands, **options)


@pytest.mark.parametrize("precision", ["full", "fast"])
@pytest.mark.parametrize("hidden_value", [np.nan, np.inf, 1e30, 1e3, 0])
@pytest.mark.parametrize("case", ["normal", "near the score limit", "small column"])
def test_hidden_keys_change_no_bit(case, hidden_value, precision):
    q, k, v = create_operands(case)
    options = {"mask": np.arange(256) % 7 != 3, "precision": precision}
    expected = fastexp.attention(q, k, v, **options)
    k[..., 3::7, :] = v[..., 3::7, :] = hidden_value
    assert_same_bits(fastexp.attention(q, k, v, **options), expected)


@pytest.mark.parametrize("precision", ["full", "fast"])
@pytest.mark.parametrize("case", ["near the score limit", "rows of unequal norm", "sink key"])
def test_bits_do_not_depend_on_other_rows_or_layout(case, precision):
    q, k, v = create_operands(case)
    v[..., 77, :] *= 100
    expected = fastexp.attention(q, k, v, precision=precision)
    order = np.random.default_rng(0).permutation(256)[:101]
    operands = [np.asfortranarray(x) for x in (q[..., order, :], k, v)]
    result = fastexp.attention(*operands, precision=precision)
    assert_same_bits(result, expected[..., order, :])
