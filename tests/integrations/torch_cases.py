"""Inputs, references and kernel-call checks for the tests on PyTorch's tensors."""

from contextlib import contextmanager

import pytest
from hypothesis import strategies as st

from support.kernels import record_kernels
from support.requirements import require_module

torch = require_module("torch")
adapter = require_module("fastexp.torch")
tensor_call = require_module("fastexp.torch._call")
fastexp_sdpa = adapter.scaled_dot_product_attention
torch_sdpa = torch.nn.functional.scaled_dot_product_attention

TOLERANCES = {torch.float64: 1e-13, torch.float32: 4e-6, torch.float16: 2e-3, torch.bfloat16: 2e-2}


class RecordingMode(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.functions = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.functions.append(function)
        return function(*args, **kwargs or {})


def draw_normal_tensors(*shapes, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def draw_qkv(dtype=torch.float32, length=20):
    return draw_normal_tensors(*[(2, 4, length, 16)] * 3, dtype=dtype)


@contextmanager
def record_kernel_calls():
    """Yield a list that receives the arguments of each call that the kernel computes."""
    recorded, run = [], tensor_call.run_kernel

    def record_call(*args):
        result = run(*args)
        if result is not None:
            recorded.append(args)
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_call, "run_kernel", record_call)
        yield recorded


@contextmanager
def expect_kernel_calls(count):
    with record_kernel_calls() as recorded:
        yield
    assert len(recorded) == count


@contextmanager
def expect_backward_kernel(dtype):
    with record_kernels() as names:
        yield
    assert f"backward_fma_{64 if dtype == torch.float64 else 32}" in names


def run_math_sdpa(*args, **options):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return torch_sdpa(*args, **options)


def call_kernel(*args, **options):
    """Call fastexp's function, and assert that the kernel computed the result."""
    with expect_kernel_calls(1):
        return fastexp_sdpa(*args, **options)


def assert_matches_torch(result, q, k, v, attn_mask=None, **options):
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.double()
    expected = run_math_sdpa(q.double(), k.double(), v.double(), attn_mask, **options)
    assert result.dtype == q.dtype
    tolerance = TOLERANCES[q.dtype]
    torch.testing.assert_close(result.double(), expected, rtol=tolerance, atol=tolerance)


@st.composite
def draw_call(draw):
    def draw_broadcastable_axes(axes, min_axis_count=0):
        """Axes that broadcast to these."""
        kept = (
            axes[draw(st.integers(0, len(axes) - min_axis_count)) :]
            if draw(st.booleans())
            else axes
        )
        return [draw(st.sampled_from([n, n, n, 1])) for n in kept]

    def draw_tensor(shape, dtype):
        order = draw(st.permutations(range(len(shape))))
        [x] = draw_normal_tensors(
            [shape[a] for a in order], dtype=dtype, seed=draw(st.integers(0, 99))
        )
        return x.permute([order.index(a) for a in range(len(shape))])

    dtype = draw(st.sampled_from(list(TOLERANCES)))
    query_count, key_count, head_size, value_size = (
        draw(st.sampled_from([1, 3, 16, 70])) for _ in range(4)
    )
    outer = draw(st.lists(st.integers(1, 3), max_size=3))
    options = {"scale": draw(st.sampled_from([None, 0.0, 0.1, -0.2]))}
    q_outer, k_outer, v_outer = (draw_broadcastable_axes(outer) for _ in range(3))
    if outer and draw(st.booleans()):
        options["enable_gqa"] = True
        k_outer, v_outer = draw_broadcastable_axes(outer, 1), draw_broadcastable_axes(outer, 1)
        q_outer = [*draw_broadcastable_axes(outer[:-1]), outer[-1] * draw(st.integers(1, 3))]
    q = draw_tensor([*q_outer, query_count, head_size], dtype)
    k, v = (
        draw_tensor([*k_outer, key_count, head_size], dtype),
        draw_tensor([*v_outer, key_count, value_size], dtype),
    )

    mask_kind = draw(st.sampled_from([None, "causal", torch.bool, torch.float32, dtype]))
    if mask_kind == "causal":
        options["is_causal"] = True
    elif mask_kind:
        mask = draw_tensor(
            draw_broadcastable_axes([*q_outer, query_count, key_count], 2), torch.float32
        )
        hidden = mask < draw(st.sampled_from([-0.5, 1.0]))
        mask = (
            ~hidden
            if mask_kind == torch.bool
            else mask.masked_fill(hidden, -torch.inf).to(mask_kind)
        )
        options["attn_mask"] = mask
    return (q, k, v), options
