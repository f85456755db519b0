"""The reference gradients equal PyTorch's in float64, and ours err at most twice as much as its."""

import functools
from typing import Any

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attention.cases import draw_training_case
from attention.test_accuracy import compute_rms
from harness.arrays import Array
from harness.references.attention import compute_softmax_reference
from harness.references.attention_gradients import compute_reference_gradients
from support.arrays import BFLOAT16, TYPES, draw_normal
from support.gradients import compute_gradients
from support.requirements import not_emulated, require_module

pytestmark = not_emulated


def attend_with_autograd(tensors: dict[str, Any], options: dict[str, Any]) -> Any:
    """Only the parts that have no gradient come from the reference."""
    torch = require_module("torch")
    q, k, v = (tensors[name] for name in "qkv")
    softmax = compute_softmax_reference(*(x.detach().numpy() for x in (q, k, v)), **options)
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = float(softmax.scale) * q @ k.mT
    if "softcap" in options:
        scores = options["softcap"] * torch.tanh(scores / options["softcap"])
    if "alibi_slopes" in options:
        query_count, key_count = scores.shape[-2:]
        offset = options["q_offset"]
        if isinstance(offset, str):
            offset = options.get("kv_lengths", key_count) - query_count
        positions = np.reshape(offset, (-1, 1, 1, 1)) + np.arange(query_count)[:, None]
        distances = abs(positions - np.arange(key_count))
        scores = scores - torch.tensor(options["alibi_slopes"][:, None, None] * distances)
    scores = torch.where(torch.tensor(softmax.visible), scores + tensors.get("bias", 0), -np.inf)
    # Without sinks, a negligible one keeps a fully masked row finite.
    sinks = tensors.get("sinks", torch.tensor([-1e9], dtype=torch.float64))
    logits = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return logits.softmax(-1)[..., :-1] * torch.tensor(softmax.dropout_factors.astype(float)) @ v


@given(seed=st.integers(0, 2**32))
def test_reference_matches_autograd(seed: int) -> None:
    torch = require_module("torch")
    operands, options = draw_training_case(seed, np.float64)
    inputs = dict(zip("qkv", operands, strict=True))
    inputs |= {name: options[name] for name in ("bias", "sinks") if name in options}
    tensors = {
        name: torch.tensor(x.astype(float), requires_grad=True) for name, x in inputs.items()
    }
    out = attend_with_autograd(tensors, options)
    (dout,) = draw_normal(seed, np.float64, out.shape)
    out.backward(torch.tensor(dout))
    for name, gradient in compute_reference_gradients(dout, *operands, **options).items():
        expected = tensors[name[1:]].grad.numpy()
        np.testing.assert_allclose(gradient, expected, rtol=1e-11, atol=1e-12, err_msg=name)


# Query heads, key heads, queries, keys, head size, causal, and the scores' standard deviation.
CASES = {
    "encoder": (2, 2, 192, 192, 32, False, 1),
    "causal": (1, 1, 256, 256, 64, True, 1),
    "peaked": (2, 2, 128, 128, 64, False, 6),
    "grouped": (8, 1, 96, 96, 64, True, 2),
    "many queries": (1, 1, 2048, 32, 32, False, 1),
    "many keys": (1, 1, 32, 2048, 32, False, 1),
    "large heads": (1, 1, 96, 96, 256, False, 3),
}


@functools.cache
def create_problem(case: str, dtype: type) -> tuple[list[Array], dict[str, Array], list[Array]]:
    """q, k, v and dout, the reference gradients, and PyTorch's gradients."""
    torch = require_module("torch")
    head_count, kv_head_count, query_count, key_count, head_size, causal, score_std = CASES[case]
    q_shape = 1, head_count, query_count, head_size
    k_shape = 1, kv_head_count, key_count, head_size
    q, k, v, dout = draw_normal(0, np.float64, q_shape, k_shape, k_shape, q_shape)
    # A nonzero mean in v, as in real models, makes dP - delta cancel.
    arrays = [x.astype(dtype) for x in (q * score_std, k, v + 0.5, dout)]
    torch_dtype = getattr(torch, np.dtype(dtype).name)
    *tensors, torch_dout = (torch.tensor(x.astype(float), dtype=torch_dtype) for x in arrays)
    torch.nn.functional.scaled_dot_product_attention(
        *(x.requires_grad_() for x in tensors), is_causal=causal, enable_gqa=True
    ).backward(torch_dout)
    expected = compute_reference_gradients(arrays[3], *arrays[:3], causal=causal)
    return arrays, expected, [x.grad.double().numpy() for x in tensors]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("case", CASES)
def test_error_against_pytorch(backend: str, case: str, dtype: type) -> None:
    arrays, expected, torch_gradients = create_problem(case, dtype)
    gradients = compute_gradients(*arrays, causal=CASES[case][5])
    for name, actual, baseline in zip(expected, gradients[:3], torch_gradients, strict=True):
        error, torch_error = actual.astype(float) - expected[name], baseline - expected[name]
        assert compute_rms(error) <= 2 * compute_rms(torch_error), name
        assert abs(error).max() <= 2 * abs(torch_error).max(), name


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
@pytest.mark.parametrize("case", ["bias", "dropout", "narrow values"])
def test_peaked_softmax_against_float32_probabilities(backend: str, case: str, dtype: type) -> None:
    """PyTorch computes these cases in float32, so its error is at least that of one rounding."""
    value_shape = 2, 128, 32 if case == "narrow values" else 64
    shapes = (2, 128, 64), (2, 128, 64), value_shape, value_shape, (128, 128)
    q, k, v, dout, bias = draw_normal(0, np.float64, *shapes)
    q, k, v, dout, bias = (x.astype(dtype) for x in (q * 6, k, v + 0.5, dout, bias))
    options: dict[str, Any] = {"bias": bias} if case == "bias" else {}
    options |= {"dropout_p": 0.1, "dropout_seed": 0} if case == "dropout" else {}
    gradients = compute_gradients(q, k, v, dout, **options)
    for name, expected in compute_reference_gradients(dout, q, k, v, **options).items():
        error = getattr(gradients, name).astype(float) - expected
        rounding_error = expected.astype(dtype).astype(float) - expected
        assert compute_rms(error) <= 2 * compute_rms(rounding_error), name
