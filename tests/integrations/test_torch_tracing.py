"""fastexp.torch under PyTorch's tracers, compilers and transforms."""

import pytest

from integrations.torch_cases import (
    assert_matches_torch,
    call_kernel,
    draw_normal_tensors,
    draw_qkv,
    expect_kernel_calls,
    fastexp_sdpa,
    torch,
    torch_sdpa,
)
from support.requirements import require_module

make_fx = require_module("torch.fx.experimental.proxy_tensor").make_fx

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def test_transforms_and_tracers_see_the_call():
    q, k, v = (x[0] for x in draw_qkv())

    def compute_tangent(f):
        with torch.autograd.forward_ad.dual_level():
            # PyTorch's kernel for more axes has no forward mode.
            result = f(torch.autograd.forward_ad.make_dual(q[0], v[0]), k[0], v[0])
            return torch.autograd.forward_ad.unpack_dual(result).tangent

    def run_make_fx(f):
        return make_fx(lambda x: f(x, k, v))(q)(v)

    for transform in (
        compute_tangent,
        run_make_fx,
        lambda f: torch.vmap(f)(q, k, v),
        lambda f: torch.func.grad(lambda x: f(x, k, v).square().sum())(q),
        lambda f: torch.jit._trace.trace(lambda x: f(x, k, v), q, check_trace=False)(v),
    ):
        torch.testing.assert_close(transform(fastexp_sdpa), transform(torch_sdpa))


def test_compiled_graphs_contain_the_kernel():
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph.code)
        return graph

    def model(q, k, v, mask):
        return fastexp_sdpa(q.transpose(1, 2), k, v, mask, scale=0.3, enable_gqa=True) * 2

    compiled = torch.compile(model, backend=record_graph, fullgraph=True, dynamic=True)
    for query_count, key_count in [(5, 9), (12, 30)]:
        q, k, v, mask = draw_normal_tensors(
            (3, query_count, 4, 8), *[(3, 2, key_count, 8)] * 2, (query_count, key_count)
        )
        assert torch.equal(compiled(q, k, v, mask > 0), model(q, k, v, mask > 0))
    assert ["fastexp" in code for code in graphs] == [True]
    assert compiled(q.requires_grad_(), k, v, mask > 0).requires_grad


def test_inductor_runs_the_kernel():
    def model(q, k, v):
        return fastexp_sdpa(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True)

    tensors = draw_qkv(torch.bfloat16)
    with expect_kernel_calls(2):
        assert torch.equal(torch.compile(model, fullgraph=True)(*tensors), model(*tensors))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_graphs_do_not_need_fastexp(strict):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return fastexp_sdpa(q, k, v)

    graph = torch.export.export(Model(), tuple(draw_qkv()), strict=strict).graph
    targets = [str(node.target) for node in graph.nodes if node.op == "call_function"]
    assert targets == ["aten.scaled_dot_product_attention.default"]


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("attn_mask", draw_normal_tensors((20, 20))[0]),
        ("attn_mask", draw_normal_tensors((20, 20))[0] > 0),
        ("dropout_p", 0.0), ("is_causal", True), ("scale", 0.1), ("enable_gqa", True),
    ],
)  # fmt: skip
def test_any_argument_can_be_a_proxy(name, argument):
    traced = torch.fx.symbolic_trace(lambda x, option: fastexp_sdpa(x, x, x, **{name: option}))
    assert [node.target for node in traced.graph.nodes if node.op == "call_function"] == [
        torch_sdpa
    ]
    x = draw_qkv()[0]
    torch.testing.assert_close(traced(x, argument), call_kernel(x, x, x, **{name: argument}))


@pytest.mark.parametrize("tracing_mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx(tracing_mode, pre_dispatch):
    def model(x, bias):
        return fastexp_sdpa(x, x, x, bias, scale=0.2)

    shapes = (2, 4, 20, 16), (20, 20)
    traced = make_fx(model, tracing_mode=tracing_mode, pre_dispatch=pre_dispatch)(
        *draw_normal_tensors(*shapes)
    )
    x, bias = draw_normal_tensors(*shapes, seed=1)
    assert_matches_torch(traced(x, bias), x, x, x, bias, scale=0.2)


def test_torchscript():
    def model(q, k, v, bias):
        return fastexp_sdpa(q, k, v, attn_mask=bias, scale=0.3)

    tensors = [*draw_qkv(), *draw_normal_tensors((20, 20))]
    scripted = torch.jit._script.script(model)
    assert "aten::scaled_dot_product_attention" in str(scripted.graph)
    assert_matches_torch(scripted(*tensors), *tensors, scale=0.3)


# Each takes a function, x of shape (4, 4, 4, 4), and indices of a data-dependent count.
DATA_DEPENDENT_CALLS = {
    "queries": lambda f, x, i: f(x[:, :, i], x, x),
    "keys": lambda f, x, i: f(x, x[:, :, i], x[:, :, i]),
    "causal": lambda f, x, i: f(*[x[:, :, i]] * 3, is_causal=True),
    "masked": lambda f, x, i: f(x, x[:, :, i], x[:, :, i], x[0, 0][:, i] > 0),
    "batch": lambda f, x, i: f(x[i], x[i], x[i]),
    "heads": lambda f, x, i: f(*[x[:, i]] * 3),
    "value_size": lambda f, x, i: f(x, x, x[..., i]),
    "head_size": lambda f, x, i: f(x[..., i], x[..., i], x, scale=0.5),
    "unrelated_counts": lambda f, x, i: f(x, x[:, :, i], x[:, :, (i >= 0).nonzero()[:, 0]]),
}
FALLBACK_CALLS = "head_size", "unrelated_counts"


class DataDependentModel(torch.nn.Module):
    def __init__(self, name, function):
        super().__init__()
        self.call, self.function = DATA_DEPENDENT_CALLS[name], function

    def forward(self, x, selected):
        return self.call(self.function, x, selected.nonzero()[:, 0])


@pytest.mark.parametrize("name", DATA_DEPENDENT_CALLS)
def test_compile_with_data_dependent_sizes(name):
    compiled = torch.compile(
        DataDependentModel(name, fastexp_sdpa), backend="aot_eager", fullgraph=True
    )
    [x] = draw_normal_tensors((4, 4, 4, 4))
    for count in (3, 1) if name in FALLBACK_CALLS else (3, 1, 0):
        selected = torch.arange(4) < count
        with expect_kernel_calls(int(count > 0 and name not in FALLBACK_CALLS)):
            result = compiled(x, selected)
        torch.testing.assert_close(result, DataDependentModel(name, torch_sdpa)(x, selected))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_data_dependent_sizes(strict):
    [x], selected = draw_normal_tensors((4, 4, 4, 4)), torch.arange(4) < 3
    model = DataDependentModel("masked", fastexp_sdpa)
    exported = torch.export.export(model, (x, selected), strict=strict).module()
    torch.testing.assert_close(exported(x, ~selected), model(x, ~selected))


def test_compile_with_a_symbolic_scale_and_causality():
    def model(x, factor):
        return fastexp_sdpa(
            x, x, x, is_causal=bool(x.shape[2] > 5), scale=factor * x.shape[-1] ** -0.5
        )

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape, factor in [((2, 3, 7, 8), 0.5), ((2, 3, 4, 16), 2.0), ((2, 3, 9, 12), 3.0)]:
        [x] = draw_normal_tensors(shape)
        with expect_kernel_calls(2):
            torch.testing.assert_close(compiled(x, factor), model(x, factor))
