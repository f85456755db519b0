"""Gradients and dropout through fastexp.torch, against PyTorch's autograd in float64."""

import weakref
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from integrations.torch_cases import (
    TOLERANCES,
    call_kernel,
    draw_call,
    draw_normal_tensors,
    draw_qkv,
    expect_backward_kernel,
    fastexp_sdpa,
    run_math_sdpa,
    torch,
    torch_sdpa,
)
from support.requirements import require_module

checkpoint = require_module("torch.utils.checkpoint").checkpoint
dispatch = require_module("fastexp.torch._dispatch")
shapes = require_module("fastexp.torch._shapes")

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


@pytest.fixture(autouse=True)
def reset_compiler_and_generator():
    torch.compiler.reset()
    torch.manual_seed(0)


def draw_leaves(*shapes, dtype=torch.float64):
    return [x.requires_grad_() for x in draw_normal_tensors(*shapes, dtype=dtype)]


def compute_gradients(function, tensors, dtype=None):
    """The result and each tensor's gradient, for a `dout` that every float type holds exactly."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in tensors]
    result = function(*leaves)
    [dout] = draw_normal_tensors(result.shape, seed=7)
    return result, *torch.autograd.grad(result, leaves, ((dout * 16).round() / 16).to(result.dtype))


def assert_gradients_match(tensors, function=fastexp_sdpa, reference=run_math_sdpa, **options):
    with expect_backward_kernel(tensors[0].dtype):
        actual = compute_gradients(partial(function, **options), tensors)
    expected = compute_gradients(partial(reference, **options), tensors, torch.float64)
    assert [x.dtype for x in actual[1:]] == [x.dtype for x in tensors]
    for x, y in zip(actual, expected, strict=True):
        # A gradient is a sum over queries, so its error scales with its largest element.
        tolerance = max(TOLERANCES[tensors[0].dtype], TOLERANCES[x.dtype])
        atol = 4 * tolerance * max(1, y.abs().max().item())
        torch.testing.assert_close(x.double(), y, rtol=0, atol=atol)
    return actual[1:]


def reseed(function):
    def run(*args, **options):
        torch.manual_seed(1)
        return function(*args, **options)

    return run


@settings(max_examples=100)
@given(draw_call())
def test_gradients_of_any_call_agree_with_pytorch(call):
    tensors, options = call
    if "attn_mask" in options and options["attn_mask"].is_floating_point():
        tensors = *tensors, options.pop("attn_mask")
    assert_gradients_match(tensors, **options)


@settings(max_examples=60)
@given(draw_call(), st.sampled_from([0.0, 0.3]))
def test_differentiable_gradients_equal_the_kernels(call, dropout_p):
    tensors, options = call
    tensors = [x.double().requires_grad_() for x in tensors]
    if "attn_mask" in options and options["attn_mask"].is_floating_point():
        tensors.append(options.pop("attn_mask").double().requires_grad_())
    loss = fastexp_sdpa(*tensors, **options, dropout_p=dropout_p).square().sum()
    differentiable = torch.autograd.grad(loss, tensors, create_graph=True)
    torch.testing.assert_close(differentiable, torch.autograd.grad(loss, tensors))


@pytest.mark.parametrize("dropout_p", [0.0, 0.4])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "scale": 0.7, "softcap": 1.5},
        {"window": (1, 1), "q_offset": 1, "mask": torch.tensor([True, False, True, True])},
    ],
)
def test_gradcheck_with_every_option(options, dropout_p):
    @reseed
    def attend(*tensors):
        arguments = dict(zip(["q", "k", "v", "bias", "sinks"], tensors, strict=True)) | options
        arguments |= {"dropout_p": dropout_p} if dropout_p else {}
        return dispatch.try_attention(arguments, True, shapes.HEADS_LAST)

    tensors = draw_leaves((2, 4, 3, 2), (2, 2, 4, 2), (1, 2, 4, 3), (4, 1, 4), (4,))
    with expect_backward_kernel(torch.float64):
        assert torch.autograd.gradcheck(attend, tensors, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(attend, tensors, fast_mode=True)
    loss = attend(*tensors).square().sum()
    differentiable = torch.autograd.grad(loss, tensors, create_graph=True)
    torch.testing.assert_close(differentiable, torch.autograd.grad(loss, tensors))


def test_the_differentiable_keep_mask_spans_several_chunks():
    tensors = draw_leaves((2, 3, 5, 4), *[(2, 3, 300, 4)] * 2)
    loss = fastexp_sdpa(*tensors, dropout_p=0.5).square().sum()
    differentiable = torch.autograd.grad(loss, tensors, create_graph=True)
    torch.testing.assert_close(differentiable, torch.autograd.grad(loss, tensors))


def test_second_derivatives_and_transformed_backward_calls():
    x, douts = draw_leaves((2, 5, 4), (3, 2, 5, 4))
    jacobian = torch.autograd.functional.jacobian

    def compute_vjp(f, dout):
        return torch.autograd.grad(f(x, x, x), x, dout)[0]

    def compute_batched_vjp(f):
        result = f(x, x, x)
        return torch.vmap(lambda dout: torch.autograd.grad(result, x, dout))(douts)

    def compute_gradient_of_vjp(f):
        result = f(x, x, x)
        return torch.func.grad(
            lambda dout: torch.autograd.grad(result, x, dout, create_graph=True)[0].square().sum()
        )(douts[0])

    def compute_tangent_of_vjp(f):
        result = f(x, x, x)
        with torch.autograd.forward_ad.dual_level():
            dout = torch.autograd.forward_ad.make_dual(douts[0], douts[1])
            return torch.autograd.forward_ad.unpack_dual(*torch.autograd.grad(result, x, dout))

    for transform in (
        lambda f: torch.autograd.functional.hessian(lambda x: f(x, x, x).square().sum(), x),
        lambda f: torch.func.hessian(lambda x: f(x, x, x).square().sum())(x),
        lambda f: jacobian(lambda x: f(x, x, x), x, vectorize=True),
        lambda f: torch.autograd.functional.jvp(lambda x: f(x, x, x), x, douts[0]),
        lambda f: compute_vjp(f, torch._neg_view(douts[0])),
        lambda f: compute_vjp(f, torch._efficientzerotensor(x.shape, dtype=x.dtype)),
        compute_batched_vjp,
        lambda f: compute_batched_vjp(wrap_in_checkpoint(f)),
        compute_gradient_of_vjp,
        compute_tangent_of_vjp,
    ):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            torch.testing.assert_close(transform(fastexp_sdpa), transform(torch_sdpa))


def test_a_row_that_sees_no_key():
    mask = torch.ones(20, 20, dtype=torch.bool)
    mask[3] = False
    dq, _, _ = assert_gradients_match(draw_qkv(), attn_mask=mask)
    assert not dq[:, :, 3].any()


def test_a_row_whose_bias_is_the_minimum():
    bias = torch.zeros(20, 20)
    bias[3] = torch.finfo(torch.float32).min
    assert_gradients_match([*draw_qkv(), bias])


def test_nan_in_hidden_keys_and_values():
    q, k, v = draw_qkv()
    mask = torch.arange(20).expand(20, 20) % 3 != 1

    def attend_with_nan(q, k, v, attn_mask):
        offset = torch.where(attn_mask[0, :, None], 0, torch.nan)
        return fastexp_sdpa(q, k + offset, v + offset, attn_mask)

    _, dk, dv = assert_gradients_match([q, k, v], attend_with_nan, attn_mask=mask)
    assert not dk[:, :, 1::3].any()
    assert not dv[:, :, 1::3].any()


@pytest.mark.parametrize("shape", [(3, 2, 5, 5), (1, 2, 5, 5), (1, 5), (5, 1)])
def test_only_the_bias_requires_a_gradient(shape):
    *qkv, bias = draw_normal_tensors(*[(3, 2, 5, 8)] * 3, shape)
    reference = partial(run_math_sdpa, *(x.double() for x in qkv))
    assert_gradients_match([bias], partial(fastexp_sdpa, *qkv), reference)


def test_grouped_heads_with_another_value_size():
    tensors = draw_normal_tensors((2, 6, 9, 8), (2, 2, 11, 8), (2, 2, 11, 24))
    assert_gradients_match(tensors, enable_gqa=True)


def test_gradients_do_not_depend_on_the_thread_count():
    tensors, results, original_count = draw_qkv(length=400), [], torch.get_num_threads()
    try:
        for thread_count in (1, 2, 3):
            torch.set_num_threads(thread_count)
            results.append(compute_gradients(partial(reseed(fastexp_sdpa), dropout_p=0.1), tensors))
    finally:
        torch.set_num_threads(original_count)
    torch.testing.assert_close(results[1:], results[:2], rtol=0, atol=0)


def test_gradients_under_autocast():
    tensors = [*draw_qkv(), *draw_normal_tensors((20, 20))]
    with expect_backward_kernel(torch.bfloat16):
        actual = compute_gradients(torch.autocast("cpu")(fastexp_sdpa), tensors)
    expected = compute_gradients(lambda *xs: fastexp_sdpa(*(x.bfloat16() for x in xs)), tensors)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


# Dropout


def wrap_in_checkpoint(function, use_reentrant=False):
    return lambda *tensors: checkpoint(function, *tensors, use_reentrant=use_reentrant)


compile_fully = partial(torch.compile, fullgraph=True)
WRAPPERS = {
    "eager": lambda f: f,
    "checkpoint": wrap_in_checkpoint,
    "reentrant": partial(wrap_in_checkpoint, use_reentrant=True),
    "dynamo": partial(compile_fully, backend="eager"),
    "aot_dynamic": partial(compile_fully, backend="aot_eager", dynamic=True),
    "aot_checkpoint": lambda f: compile_fully(wrap_in_checkpoint(f), backend="aot_eager"),
    "inductor": compile_fully,
    "inductor_checkpoint": lambda f: compile_fully(wrap_in_checkpoint(f)),
    "checkpoint_inductor": lambda f: wrap_in_checkpoint(compile_fully(f)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_backward_repeats_each_calls_mask(wrapper):
    def attend_twice(q, k, v):
        return torch.stack([fastexp_sdpa(q, k, v, dropout_p=0.5) for _ in range(2)])

    function = WRAPPERS[wrapper](attend_twice)
    q, k, _ = draw_qkv()
    [dout] = draw_normal_tensors((2, 2, 4, 20, 20), seed=1)
    results = []
    for seed in (0, None, 0):
        if seed is not None:
            torch.manual_seed(seed)
        v = torch.eye(20).repeat(2, 4, 1, 1).requires_grad_()
        result = function(q, k, v)
        with expect_backward_kernel(torch.float32):
            result.backward(dout)
        torch.testing.assert_close(v.grad, (result.mT @ dout).sum(0))
        assert not torch.equal(*result)
        results.append(result)
    assert not torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])


def test_dropout_scales_the_probabilities_that_it_keeps():
    q, k, _ = draw_qkv()
    probabilities = call_kernel(q, k, torch.eye(20))
    result = call_kernel(q, k, torch.eye(20), dropout_p=0.5)
    kept = result != 0
    assert 0.45 < kept.float().mean() < 0.55
    torch.testing.assert_close(result, 2 * probabilities * kept)


def test_dropout_near_and_at_one():
    q, k, v = draw_leaves(*[(16, 8, 5, 4)] * 3)
    first_rows = call_kernel(q, k, v, dropout_p=0.9, is_causal=True)[:, :, 0]
    kept = first_rows.any(-1, keepdim=True)
    assert 0 < kept.sum() < 32
    torch.testing.assert_close(first_rows, 10 * v[:, :, 0] * kept)
    assert not any(x.any() for x in compute_gradients(partial(call_kernel, dropout_p=1), (q, k, v)))


def test_only_dropout_advances_the_generator():
    state = torch.get_rng_state()
    compute_gradients(call_kernel, draw_qkv())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("requires_grad", [False, True])
def test_dropout_returns_pytorchs_strides(requires_grad):
    x = draw_qkv()[0].transpose(1, 2).requires_grad_(requires_grad)
    for dropout_p in (0.0, 0.1):
        call = x, x, x, None, dropout_p
        assert call_kernel(*call).stride() == torch_sdpa(*call).stride()


def test_an_invalid_dropout_p_gets_pytorchs_error():
    with pytest.raises(RuntimeError, match="dropout probability"):
        fastexp_sdpa(*draw_qkv(), dropout_p=1.5)


# Saved tensors


@pytest.mark.parametrize("index", range(4))
def test_modifying_a_saved_input_raises(index):
    tensors = [x.clone() for x in draw_leaves(*[(2, 2, 4, 4)] * 4)]
    result = fastexp_sdpa(*tensors)
    tensors[index].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("wrapper", ["eager", "checkpoint", "dynamo", "inductor"])
def test_the_result_may_be_modified_in_place(wrapper):
    attend = WRAPPERS[wrapper](lambda *tensors: fastexp_sdpa(*tensors))
    tensors = [*draw_qkv(), *draw_normal_tensors((20, 20))]
    assert_gradients_match(
        tensors, lambda *xs: attend(*xs).mul_(3), lambda *xs: 3 * run_math_sdpa(*xs)
    )


def test_the_result_may_be_modified_inside_a_checkpoint():
    def attend(*tensors):
        return fastexp_sdpa(*tensors, dropout_p=0.3).mul_(3).sin()

    def attend_out_of_place(*tensors):
        return (3 * fastexp_sdpa(*tensors, dropout_p=0.3)).sin()

    torch.testing.assert_close(
        compute_gradients(reseed(wrap_in_checkpoint(attend)), draw_qkv()),
        compute_gradients(reseed(attend_out_of_place), draw_qkv()),
    )


def test_a_bool_mask_may_be_modified_after_the_call():
    def attend_and_invert(q, k, v, attn_mask):
        mask = attn_mask.clone()
        result = fastexp_sdpa(q, k, v, mask.expand(2, 4, 20, 20))
        mask.logical_not_()
        return result

    mask = draw_normal_tensors((1, 20))[0] > 0
    assert_gradients_match(draw_qkv(), attend_and_invert, attn_mask=mask)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_mask_from_inference_mode(dtype):
    with torch.inference_mode():
        mask = torch.ones(20, 20).tril().to(dtype)
    reference = partial(
        run_math_sdpa, attn_mask=mask.clone() if dtype is torch.bool else mask.double()
    )
    assert_gradients_match(draw_qkv(), partial(fastexp_sdpa, attn_mask=mask), reference)


def test_a_checkpoint_frees_the_result():
    storages = []

    def attend(*tensors):
        result = fastexp_sdpa(*tensors)
        storages.append(weakref.ref(result.untyped_storage()))
        return result.sum()

    loss = wrap_in_checkpoint(attend)(*draw_leaves(*[(2, 4, 4)] * 3))
    assert storages[0]() is None
    loss.backward()


# The compiler


@pytest.mark.parametrize("wrapper", ["dynamo", "aot_dynamic", "inductor"])
def test_compiled_gradients(wrapper):
    def attend(function, q, k, v, bias):
        return function(q.transpose(1, 2), k.mT, v, bias, scale=0.3, enable_gqa=True).sin()

    tensors = draw_normal_tensors((3, 5, 4, 8), (3, 2, 8, 7), (1, 1, 7, 6), (4, 1, 7))
    compiled = WRAPPERS[wrapper](partial(attend, fastexp_sdpa))
    assert_gradients_match(tensors, compiled, partial(attend, run_math_sdpa))


def test_compiled_gradients_with_data_dependent_sizes():
    def attend(function, x, selected):
        keys = x[:, :, selected.nonzero()[:, 0]]
        return function(x, keys, keys)

    compiled = compile_fully(attend, backend="aot_eager")
    for count in (3, 0):
        selected = torch.arange(20) < count
        torch.testing.assert_close(
            compute_gradients(partial(compiled, fastexp_sdpa, selected=selected), draw_qkv()[:1]),
            compute_gradients(partial(attend, torch_sdpa, selected=selected), draw_qkv()[:1]),
        )


def test_compiled_dropout_with_a_changing_probability():
    def attend(x, dropout_p):
        return fastexp_sdpa(x, x, x, dropout_p=dropout_p)

    compiled, x = reseed(compile_fully(attend, backend="aot_eager")), draw_qkv()[0]
    for dropout_p in (0.1, 0.5, 0.0, 0.7):
        assert torch.equal(compiled(x, dropout_p), reseed(attend)(x, dropout_p))


def test_compiled_autograd_after_an_eager_forward_call():
    [x] = draw_leaves((2, 4, 5, 8))
    [expected] = torch.autograd.grad(torch_sdpa(x, x, x).sum(), x)
    loss = fastexp_sdpa(x, x, x).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    torch.testing.assert_close(x.grad, expected)


def test_the_operators_pass_opcheck():
    q, k, v, bias, sinks = draw_leaves((2, 4, 5, 8), *[(2, 2, 7, 8)] * 2, (5, 7), (4,))
    torch.library.opcheck(
        torch.ops.fastexp.attention_forward,
        ((2, 4, 5, 8), shapes.HEADS_LAST, True, q, k, v),
        {"bias": bias, "sinks": sinks, "dropout_p": 0.2, "dropout_seed": torch.tensor(3)},
    )
