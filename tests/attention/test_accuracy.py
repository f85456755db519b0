"""precision="full" errs at most twice as much as PyTorch does at the same type."""

import functools

import numpy as np
import pytest

import fastexp
from harness.references.attention import compute_reference
from support.arrays import TYPES, draw_normal
from support.requirements import not_emulated, require_module

pytestmark = not_emulated

# Query heads, key heads, queries, keys, head size, causal, and the scores' standard deviation.
CASES = {
    "prefill": (1, 1, 192, 1024, 64, False, 1),
    "causal prefill": (2, 2, 256, 256, 128, True, 1),
    "peaked prefill": (1, 1, 192, 512, 128, False, 6),
    "decode": (8, 8, 1, 2048, 64, False, 1),
    "grouped decode": (16, 2, 1, 4096, 128, False, 1),
    "peaked decode": (32, 32, 1, 128, 128, False, 6),
    "decode, large groups": (128, 4, 1, 128, 128, False, 6),
    "decode, latent": (128, 1, 1, 128, 576, False, 6),
    "prefill, large heads": (1, 1, 128, 128, 512, False, 6),
}


def compute_rms(error):
    return float(np.sqrt(np.mean(error**2)))


@functools.cache
def create_problem(case, dtype):
    """The operands, the reference result and PyTorch's error."""
    torch = require_module("torch")
    head_count, kv_head_count, query_count, key_count, head_size, causal, score_std = CASES[case]
    q, k, v = draw_normal(
        0,
        np.float64,
        (1, head_count, query_count, head_size),
        *[(1, kv_head_count, key_count, head_size)] * 2,
    )
    # A nonzero mean in v, as in real models, exposes accumulated rounding error.
    operands = [x.astype(dtype) for x in (q * score_std, k, v + 0.5)]
    expected = compute_reference(*operands, causal=causal)[0]
    torch_dtype = getattr(torch, np.dtype(dtype).name)
    tensors = [torch.from_numpy(x.astype(np.float64)).to(torch_dtype) for x in operands]
    torch_result = torch.nn.functional.scaled_dot_product_attention(
        *tensors, is_causal=causal, enable_gqa=True
    )
    return operands, causal, expected, torch_result.double().numpy() - expected


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("case", CASES)
def test_error_against_pytorch(backend, case, dtype):
    operands, causal, expected, torch_error = create_problem(case, dtype)
    error = fastexp.attention(*operands, causal=causal).astype(expected.dtype) - expected
    assert compute_rms(error) <= 2 * compute_rms(torch_error)
    assert abs(error).max() <= 2 * abs(torch_error).max()
