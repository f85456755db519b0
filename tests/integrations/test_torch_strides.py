"""The strides of fastexp.torch's results against PyTorch's."""

import itertools

import pytest

from integrations.torch_cases import (
    call_kernel,
    draw_normal_tensors,
    expect_kernel_calls,
    fastexp_sdpa,
    torch,
    torch_sdpa,
)

MASK_SHAPES = [None, (4, 4), (1, 4), (3, 4, 4), (1, 1, 4), (2, 1, 4, 4), (2, 3, 1, 4)]


def generate_layouts(shape):
    """Yield every order of the axes in memory: dense, with gaps, and with a stride of 0."""
    for order in itertools.permutations(range(len(shape))):
        [x] = draw_normal_tensors([2 * shape[axis] for axis in order])
        x = x.permute([order.index(axis) for axis in range(len(shape))])
        x = x[tuple(map(slice, shape))]
        yield from (x.clone(), x, x[:1].expand(shape))


def assert_same_strides(*args, **options):
    assert call_kernel(*args, **options).stride() == torch_sdpa(*args, **options).stride()


def create_transposed_query():
    return draw_normal_tensors((2, 4, 3, 5))[0].transpose(1, 2)


@pytest.mark.parametrize("rank", [2, 3, 4, 5])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_query_layouts_and_masks(rank, dtype):
    for x, shape in itertools.product(generate_layouts((2, 2, 3, 4, 5)[-rank:]), MASK_SHAPES):
        if shape is None or len(shape) <= rank:
            assert_same_strides(x, x, x, shape and torch.ones(shape, dtype=dtype))


@pytest.mark.parametrize("enable_gqa", [False, True])
@pytest.mark.parametrize("k_axes", [(2, 3), (2, 1), (1, 3), (1, 1), (3,), (1, 2, 3)])
def test_key_and_value_shapes_and_layouts(k_axes, enable_gqa):
    q, [k] = create_transposed_query(), draw_normal_tensors((*k_axes, 6, 5))
    variants = [k, k.mT.contiguous().mT, k[..., :1, :, :]]
    for key, value in itertools.product(variants, [*variants, k[..., :2]]):
        assert_same_strides(q, key, value, enable_gqa=enable_gqa)
        assert_same_strides(q[0], key[(0,) * (k.ndim - 3)], value[(0,) * (k.ndim - 3)])


@pytest.mark.parametrize("autocast", [False, True])
def test_a_bias_that_requires_a_gradient(autocast):
    x = create_transposed_query()
    for requires_grad in (False, True):
        with torch.no_grad(), torch.autocast("cpu", enabled=autocast):
            assert_same_strides(x, x, x, torch.zeros(4, 4, requires_grad=requires_grad))


def test_the_math_backend():
    x = create_transposed_query()
    assert_same_strides(x, x, x)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_same_strides(x, x, x)


@pytest.mark.parametrize(("backend_name", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_compiled_calls(backend_name, dynamic):
    def run_cases(function, x, bias):
        results = [function(x, x, x, mask) for mask in (None, bias, bias[0], bias[None] > 0)]
        results += [function(x, kv, kv) for kv in (x[:1], x[:, :1])]
        results += [function(y, y, y) for y in (x[0], x[None], x.mT)]
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return [*results, function(x, x, x)]

    torch.compiler.reset()
    compiled = torch.compile(run_cases, backend=backend_name, dynamic=dynamic, fullgraph=True)
    tensors = create_transposed_query(), *draw_normal_tensors((3, 4, 4))
    expected = run_cases(torch_sdpa, *tensors)
    with expect_kernel_calls(len(expected)):
        results = compiled(fastexp_sdpa, *tensors)
    torch.testing.assert_close(results, expected, check_stride=True)
