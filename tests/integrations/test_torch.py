"""fastexp.torch against PyTorch's own function in float64."""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings

import fastexp
from integrations.torch_cases import (
    TOLERANCES,
    assert_matches_torch,
    call_kernel,
    draw_call,
    draw_normal_tensors,
    draw_qkv,
    expect_backward_kernel,
    expect_kernel_calls,
    fastexp_sdpa,
    torch,
    torch_sdpa,
)
from support.processes import run_python
from support.requirements import linux_only, require_module

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore:The PyTorch API of nested")


@settings(max_examples=150)
@given(draw_call())
def test_any_call_agrees_with_pytorch(call):
    tensors, options = call
    result = call_kernel(*tensors, **options)
    assert_matches_torch(result, *tensors, **options)
    assert result.stride() == torch_sdpa(*tensors, **options).stride()


def test_a_mask_and_causality_combine():
    q, k, v = draw_qkv()
    mask = draw_normal_tensors((20, 20))[0] > 0
    assert_matches_torch(call_kernel(q, k, v, mask, is_causal=True), q, k, v, mask.tril())


def test_calls_of_one_layout_read_their_own_tensors():
    def attend_with_seed(seed):
        q, k, v, bias = draw_normal_tensors(*[(1, 2, 64, 64)] * 4, seed=seed)
        return fastexp_sdpa(q, k, v, bias), q, k, v, bias

    with expect_kernel_calls(40), ThreadPoolExecutor(4) as pool:
        for call in list(pool.map(attend_with_seed, range(40))):
            assert_matches_torch(*call)


def test_tensors_stay_resizable():
    q, k, v = draw_qkv()
    for x in (call_kernel(q, k, v), q):
        assert x.resize_(100_000).numel() == 100_000


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_nothing_is_copied(dtype):
    q, k = draw_normal_tensors((1, 40, 4, 16), (1, 50, 2, 16), dtype=dtype)
    q, k, mask = q.transpose(1, 2), k.transpose(1, 2), torch.ones(1, 50, dtype=torch.bool)
    call_kernel(q, k, k, mask, enable_gqa=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        result = call_kernel(q, k, k, mask, enable_gqa=True)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated == result.nbytes


@pytest.mark.parametrize(
    ("operand_names", "axis"), [("qkv", 0), ("q", 2), ("kv", 2), ("qk", 3), ("v", 3)]
)
def test_empty_tensors(operand_names, axis):
    tensors = [
        x.narrow(axis, 0, 0) if n in operand_names else x
        for n, x in zip("qkv", draw_qkv(), strict=True)
    ]
    torch.testing.assert_close(fastexp_sdpa(*tensors), torch_sdpa(*tensors))


@pytest.mark.parametrize(
    "corrupt_argument",
    [
        lambda q, k, v: ((q, k.half(), v), {}),
        lambda q, k, v: ((q.long(), k.long(), v.long()), {}),
        lambda q, k, v: ((q, k[..., :8], v), {}),
        lambda q, k, v: ((q, k[:, :2], v[:, :2]), {}),
        lambda q, k, v: ((q, k[:, :3], v[:, :3]), {"enable_gqa": True}),
        lambda q, k, v: ((q[0, 0, 0], k, v), {}),
        lambda q, k, v: ((q, k, v, torch.ones(20, 19, dtype=torch.bool)), {}),
        lambda q, k, v: ((q, k, v, torch.ones(3, 2, 4, 20, 20)), {}),
        lambda q, k, v: ((q, k, v, torch.ones(20, 20, dtype=torch.int32)), {}),
        lambda q, k, v: ((q, k, v, torch.ones(20, 20, dtype=torch.float64)), {}),
        lambda q, k, v: ((q.numpy(), k, v), {}),
        lambda q, k, v: ((q, None, v), {}),
        lambda q, k, v: ((q.to_sparse(), k, v), {}),
        lambda q, k, v: ((q, k, v), {"scale": torch.tensor(0.5, requires_grad=True)}),
        lambda q, k, v: ((q, k, v, None, 0.0, "no"), {}),
        lambda q, k, v: ((q, k, v), {"enable_gqa": None}),
    ],
)
def test_invalid_calls_get_pytorchs_errors(corrupt_argument):
    args, options = corrupt_argument(*draw_qkv())
    with pytest.raises((RuntimeError, TypeError, IndexError)) as expected:
        torch_sdpa(*args, **options)
    with pytest.raises(expected.type) as raised:
        fastexp_sdpa(*args, **options)
    assert str(raised.value) == str(expected.value)


@pytest.mark.parametrize("leading", [(), (2,), (1, 2)])
@pytest.mark.parametrize("values", [5, 21])
def test_key_and_value_counts_must_match(leading, values):
    with pytest.raises(RuntimeError, match=f"key has 20 rows, but value has {values}"):
        fastexp_sdpa(*draw_normal_tensors(*[(*leading, rows, 16) for rows in (20, 20, values)]))


@pytest.mark.parametrize("trainable_index", range(4))
def test_any_one_input_may_require_a_gradient(trainable_index):
    tensors = draw_normal_tensors(*[(2, 3, 3)] * 4, dtype=torch.float64)
    x = tensors[trainable_index].requires_grad_()
    with expect_backward_kernel(torch.float64):
        [gradient] = torch.autograd.grad(fastexp_sdpa(*tensors).square().sum(), x)
    # The reference is a central difference of the kernel's results.
    [step] = draw_normal_tensors(x.shape, dtype=torch.float64, seed=1)
    losses = []
    for sign, mode in ((1, torch.no_grad), (-1, torch.inference_mode)):
        tensors[trainable_index] = (x.detach() + sign * 1e-6 * step).requires_grad_()
        with mode():
            losses.append(call_kernel(*tensors).square().sum().item())
    assert (gradient * step).sum().item() == pytest.approx((losses[0] - losses[1]) / 2e-6, 1e-6)


@pytest.mark.parametrize("index", range(4))
def test_lazily_negated_tensors(index):
    tensors = [*draw_qkv(), *draw_normal_tensors((20, 20))]
    tensors[index] = torch.complex(tensors[index], tensors[index]).conj().imag
    assert tensors[index].is_neg()
    assert_matches_torch(fastexp_sdpa(*tensors), *(x.resolve_neg() for x in tensors))


def test_meta_nested_and_bias_tensors():
    q, k, v = draw_qkv()
    assert fastexp_sdpa(q.to("meta"), k.to("meta"), v.to("meta")).is_meta
    nested = torch.nested.nested_tensor([q[0], q[1, :, :7]])
    assert_matches_torch(fastexp_sdpa(nested, nested, nested)[1], *[q[1, :, :7]] * 3)
    lower_right = require_module("torch.nn.attention.bias").causal_lower_right(3, 20)
    visible = torch.ones(3, 20, dtype=torch.bool).tril(17)
    assert_matches_torch(fastexp_sdpa(q[:, :, :3], k, v, lower_right), q[:, :, :3], k, v, visible)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    tensors = [*draw_qkv(), *draw_normal_tensors((20, 20))]
    with torch.autocast("cpu", dtype):
        result = call_kernel(tensors[0].to(dtype), *tensors[1:])
        assert call_kernel(*draw_qkv(torch.float64)).dtype == torch.float64
    assert_matches_torch(result, *(x.to(dtype) for x in tensors))


def test_it_can_replace_pytorchs_function(monkeypatch):
    layer = torch.nn.MultiheadAttention(16, 4)
    [x] = draw_normal_tensors((9, 2, 16))
    expected = layer(x, x, x, need_weights=False)[0]
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", fastexp_sdpa)
    for gradients in (True, False):
        with torch.set_grad_enabled(gradients), expect_kernel_calls(1):
            torch.testing.assert_close(layer(x, x, x, need_weights=False)[0], expected)


@pytest.mark.parametrize("kind", ["causal_upper_left", "causal_lower_right"])
def test_causal_bias_objects(monkeypatch, kind):
    q, k, v = draw_normal_tensors((2, 4, 5, 8), *[(2, 4, 7, 8)] * 2)
    bias = getattr(require_module("torch.nn.attention.bias"), kind)(5, 7)
    expected = torch_sdpa(q, k, v, bias)
    torch.testing.assert_close(fastexp_sdpa(q, k, v, bias), expected)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", fastexp_sdpa)
    torch.testing.assert_close(call_kernel(q, k, v, bias), expected)


@linux_only
def test_it_runs_on_pytorchs_threads():
    script = """
import os, numpy, torch, fastexp.torch
x = torch.from_numpy(numpy.ones((1, 8, 512, 64), "f4"))
fastexp.set_num_threads(7)
def call(count):
    torch.set_num_threads(count)
    before = set(os.listdir("/proc/self/task"))
    fastexp.torch.scaled_dot_product_attention(x, x, x)
    after = set(os.listdir("/proc/self/task"))
    x.exp()
    print(len(after - before), len(set(os.listdir("/proc/self/task")) - after))
call(1), call(3)
print(fastexp.get_num_threads())
"""
    assert run_python(script).splitlines() == ["0 0", "2 0", "7"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_hang():
    tensors = draw_qkv(length=400)
    expected = call_kernel(*tensors).numpy()

    def run_child():
        sys.exit(0 if (call_kernel(*tensors).numpy() == expected).all() else 1)

    process = multiprocessing.get_context("fork").Process(target=run_child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_every_backend_is_used(backend):
    q, k, v = draw_qkv()
    expected = fastexp.attention(q.numpy(), k.numpy(), v.numpy(), causal=True)
    assert call_kernel(q, k, v, is_causal=True).numpy().tobytes() == expected.tobytes()
