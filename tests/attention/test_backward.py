"""The backward pass against the chain rule, over sizes, types, layouts and options."""

from typing import Any

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastexp
from attention import cases
from harness.references.attention_gradients import compute_reference_gradients
from support.arrays import BFLOAT16, TYPES, assert_all_equal, assert_same_bits, draw_normal
from support.gradients import (
    assert_same_gradients,
    compute_checked_gradients,
    compute_gradients,
    draw_dout,
)
from support.kernels import get_expected_kernel, record_kernels
from support.layouts import LAYOUTS

pytestmark = pytest.mark.usefixtures("backend")
every_type = pytest.mark.parametrize("dtype", TYPES)

SEEDS = st.integers(0, 2**32)
DROPOUT = {"dropout_p": 0.25, "dropout_seed": 5}


@every_type
def test_sizes_around_each_tile(dtype: type) -> None:
    sizes = [
        *((count, 13, 6, 5) for count in (1, 2, 7, 8, 9, 17, 24, 25, 47, 49, 97, 192, 193, 400)),
        *((9, count, 5, 6) for count in (1, 2, 3, 4, 5, 63, 65, 127, 128, 129, 257)),
        *((9, 7, size, 131 - size) for size in (1, 3, 8, 9, 16, 17, 24, 32, 33, 64, 65, 130)),
        (26, 70, 200, 300),
    ]
    with record_kernels() as kernels:
        for query_count, key_count, head_size, value_size in sizes:
            shapes = (query_count, head_size), (key_count, head_size), (key_count, value_size)
            compute_checked_gradients(*draw_normal(key_count, dtype, *shapes))
    assert {name for name in kernels if "backward" in name} == {
        get_expected_kernel("backward", dtype)
    }


@every_type
@given(seed=SEEDS)
def test_options_in_combination(dtype: type, seed: int) -> None:
    operands, options = cases.draw_training_case(seed, dtype)
    compute_checked_gradients(*operands, **options)


@given(SEEDS, st.tuples(*[st.sampled_from(TYPES)] * 3))
def test_mixed_types(seed: int, dtypes: tuple[type, ...]) -> None:
    operands, options = cases.draw_training_case(seed, np.float32)
    compute_checked_gradients(*map(np.astype, operands, dtypes, strict=True), **options)


@given(SEEDS, st.sampled_from(TYPES), st.sampled_from([np.nan, np.inf, -np.inf]))
def test_hidden_keys_have_no_effect(seed: int, dtype: type, value: float) -> None:
    (q, k, v), options = cases.draw_training_case(seed, dtype)
    hidden = np.random.default_rng(seed).random(k.shape[-2]) < 0.3
    if seed % 2:
        options["mask"] = options.get("mask", True) & ~hidden
    else:
        options["bias"] = np.where(hidden, -np.inf, 0.0)
    out, lse = fastexp.attention(q, k, v, return_lse=True, **options)
    arguments = draw_dout(out), q, k, v, out, lse
    expected = fastexp.attention_backward(*arguments, return_dbias=True, **options)
    k[..., hidden, :] = v[..., hidden, :] = value
    gradients = fastexp.attention_backward(*arguments, return_dbias=True, **options)
    assert_same_gradients(gradients, expected)
    assert not gradients.dk[..., hidden, :].any() and not gradients.dv[..., hidden, :].any()


@every_type
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True, **DROPOUT}, {"window": (3, 9), "kv_lengths": np.array([4, 2, 0, 99])}],
    ids=["plain", "causal with dropout", "window"],
)
def test_packed_batch(dtype: type, options: dict[str, Any]) -> None:
    q_starts, k_starts = np.cumsum([0, 9, 0, 3, 120]), np.cumsum([0, 5, 3, 0, 140])
    q, k, v = draw_normal(0, dtype, (132, 4, 6), (148, 2, 6), (148, 2, 3))
    out, lse = fastexp.attention_varlen(q, k, v, q_starts, k_starts, return_lse=True, **options)
    arguments = draw_dout(out), q, k, v, out, lse, q_starts, k_starts
    gradients = fastexp.attention_varlen_backward(*arguments, **options)
    cases.assert_packed_gradients_match_reference(gradients, arguments, options)


def test_packed_batch_of_equal_lengths_matches_the_dense_batch() -> None:
    *dense, sinks = draw_normal(0, np.float32, *[(3, 20, 2, 4)] * 4, 2)
    options = {"sinks": sinks, "causal": True, **DROPOUT}
    expected = compute_checked_gradients(*(x.swapaxes(1, 2) for x in dense), **options)
    q, k, v, dout = (x.reshape(60, 2, 4) for x in dense)
    starts = [[0, 20, 40, 60]] * 2
    result = fastexp.attention_varlen(q, k, v, *starts, return_lse=True, **options)
    gradients = fastexp.attention_varlen_backward(dout, q, k, v, *result, *starts, **options)
    for gradient, expected_gradient in zip(gradients[:3], expected[:3], strict=True):
        assert_same_bits(gradient, expected_gradient.swapaxes(1, 2).reshape(60, 2, 4))
    assert_same_bits(gradients.dsinks, expected.dsinks)


# The shapes of q, k, v and the bias. Each has several row groups and blocks of keys.
THREADED_SHAPES = {
    "one head": [(600, 8), (300, 8), (300, 8), (600, 300)],
    "grouped heads": [(2, 4, 110, 8), (2, 2, 260, 8), (2, 2, 260, 4), (2, 4, 1, 260)],
    "broadcast q": [(2, 200, 8), (3, 2, 140, 8), (3, 2, 140, 8), (3, 2, 200, 140)],
    "broadcast k": [(3, 2, 200, 8), (2, 140, 8), (3, 2, 140, 8), (3, 2, 200, 1)],
    "broadcast v": [(3, 2, 200, 8), (3, 2, 140, 8), (1, 2, 140, 8), (3, 2, 1, 1)],
    "bias over the batch": [(3, 2, 200, 8), (3, 2, 140, 8), (3, 2, 140, 8), (2, 200, 140)],
    "bias over the heads": [(4, 200, 8), (2, 140, 8), (2, 140, 8), (200, 140)],
    "scalar bias": [(3, 2, 200, 8), (3, 2, 140, 8), (3, 2, 140, 8), ()],
}


@pytest.mark.parametrize("has_options", [False, True])
@pytest.mark.parametrize("case", THREADED_SHAPES)
def test_bits_do_not_depend_on_the_thread_count(case: str, has_options: bool) -> None:
    q, k, v, bias = draw_normal(0, np.float32, *THREADED_SHAPES[case])
    options: dict[str, Any] = {"bias": bias}
    if has_options:
        sinks = np.linspace(-1, 1, (1, *q.shape)[-3])
        options |= {"window": (150, 20), "q_offset": "end", "sinks": sinks, **DROPOUT}
    fastexp.set_num_threads(1)
    expected = compute_checked_gradients(q, k, v, **options)
    for thread_count in (2, 3, 8):
        fastexp.set_num_threads(thread_count)
        assert_same_gradients(compute_gradients(q, k, v, **options), expected)


@every_type
@pytest.mark.parametrize("layout", LAYOUTS)
def test_bits_do_not_depend_on_the_layout(dtype: type, layout: str) -> None:
    q, k, v, bias, sinks = draw_normal(
        0, dtype, (2, 4, 19, 9), (2, 2, 21, 9), (2, 2, 21, 5), (4, 19, 21), 4
    )
    out, lse = fastexp.attention(q, k, v, bias=bias, sinks=sinks, return_lse=True)
    arrays = draw_dout(out), q, k, v, out, lse, bias, sinks
    gradients, expected = (
        fastexp.attention_backward(*x[:6], bias=x[6], sinks=x[7], return_dbias=True)
        for x in ([*map(LAYOUTS[layout], arrays)], arrays)
    )
    assert_same_gradients(gradients, expected)
    assert all(x.strides[-1] == x.itemsize for x in gradients)


@every_type
def test_gradients_keep_the_memory_order_of_their_inputs(dtype: type) -> None:
    (x,) = draw_normal(0, dtype, (2, 3, 4, 5))
    orders = (0, 2, 1, 3), (2, 0, 1, 3), (2, 1, 0, 3)
    operands = [x.transpose(order).copy().transpose(np.argsort(order)) for order in orders]
    gradients = compute_checked_gradients(*operands)
    assert [x.strides for x in gradients[:3]] == [x.strides for x in operands]


def test_an_axis_of_stride_0_gets_a_gradient_for_each_index() -> None:
    shape = 2, 3, 9, 9
    arrays = draw_normal(0, np.float32, (3, 9, 9), (2, 1, 9, 9), (2, 3, 1, 9), (9, 1), (9,))
    *operands, bias = (np.broadcast_to(x, shape) for x in arrays)
    expected = compute_checked_gradients(*(x.copy() for x in operands), bias=bias.copy())
    assert_same_gradients(compute_gradients(*operands, bias=bias), expected)


def test_lists_and_integers() -> None:
    q, k, v, dout = np.random.default_rng(0).integers(-2, 3, (4, 2, 5, 3))
    options = {"bias": 0.5, "sinks": [1, 2]}
    out, lse = fastexp.attention(q, k, v, return_lse=True, **options)
    floats = [x.astype(out.dtype) for x in (q, k, v, dout)]
    expected = compute_checked_gradients(*floats, bias=np.float64(0.5), sinks=np.float64([1, 2]))
    arrays = dout, q, k, v, out, lse
    for arguments in (arrays, [x.tolist() for x in arrays]):
        gradients = fastexp.attention_backward(*arguments, return_dbias=True, **options)
        assert_same_gradients(gradients, expected)


def test_absent_and_unrequested_gradients_are_none() -> None:
    (x,) = draw_normal(0, np.float32, (4, 4))
    result = fastexp.attention(x, x, x, bias=x, return_lse=True)
    assert fastexp.attention_backward(x, x, x, x, *result, bias=x)[3:] == (None, None)
    assert compute_gradients(x, x, x)[3:] == (None, None)


@pytest.mark.parametrize("axis", range(6))
def test_empty_axes(axis: int) -> None:
    sizes = [2, 2, 3, 5, 4, 6]
    sizes[axis] = 0
    *batch, query_count, key_count, head_size, value_size = sizes
    q, k, v, bias, sinks = draw_normal(
        0, np.float16, (*batch, query_count, head_size), (*batch, key_count, head_size),
        (*batch, key_count, value_size), (query_count, key_count), batch[1],
    )  # fmt: skip
    gradients = compute_checked_gradients(q, k, v, bias=bias, sinks=sinks)
    assert head_size == 0 or not any(x.any() for x in gradients)


def test_fast_precision_gives_gradients_of_tf32_accuracy() -> None:
    q, k, v, dout = draw_normal(0, np.float32, *[(96, 32)] * 4)
    gradients = compute_gradients(q, k, v, dout, precision="fast")
    for name, expected in compute_reference_gradients(dout, q, k, v).items():
        error = getattr(gradients, name) - expected
        assert np.linalg.norm(error) < 2.0**-10 * np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_float64_gradients_are_rounded_once(dtype: type) -> None:
    # With one key, dv is dout. Rounding it to float32 first would give a tie, and then 1.
    spacing = float(np.spacing(dtype(1)))
    dout = np.array([[1 + spacing / 2 + 2.0**-40]])
    gradients = compute_gradients(np.zeros((1, 1)), np.zeros((1, 1)), np.ones((1, 1), dtype), dout)
    assert_all_equal(gradients.dv, 1 + spacing)
