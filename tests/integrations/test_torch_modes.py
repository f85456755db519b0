"""fastexp.torch under TorchFunctionMode and with tensor subclasses."""

import pytest

from integrations.torch_cases import (
    RecordingMode,
    assert_matches_torch,
    draw_normal_tensors,
    draw_qkv,
    expect_kernel_calls,
    fastexp_sdpa,
    torch,
    torch_sdpa,
)


class DoublingMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return 2 * result if function is torch_sdpa else result


def test_each_mode_sees_one_call_and_the_kernel_runs():
    tensors = draw_qkv()
    with expect_kernel_calls(1), RecordingMode() as outer, RecordingMode() as inner:
        result = fastexp_sdpa(*tensors, is_causal=True, scale=0.3)
    assert outer.functions == inner.functions == [torch_sdpa]
    assert_matches_torch(result, *tensors, is_causal=True, scale=0.3)


def test_a_mode_can_call_fastexp():
    class ScalingMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return fastexp_sdpa(*args, **kwargs | {"scale": 0.1})

    tensors = draw_qkv()
    with expect_kernel_calls(1), ScalingMode():
        result = fastexp_sdpa(*tensors)
    assert_matches_torch(result, *tensors, scale=0.1)


def test_the_mode_stack_is_restored_after_an_error():
    q, k, v = draw_qkv()
    with RecordingMode() as outer, RecordingMode() as inner:
        with pytest.raises(RuntimeError):
            fastexp_sdpa(q, k.half(), v)
        assert torch.overrides._get_current_function_mode_stack() == [outer, inner]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("create_mode", "factor"),
    [(DoublingMode, 2), (lambda: torch.device("cpu"), 1), (lambda: torch.device("meta"), 1)],
)
def test_modes_dispatch_to_the_kernel(create_mode, factor, compiled):
    def model(q, k, v):
        return fastexp_sdpa(q, k, v)

    torch.compiler.reset()
    function = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    tensors = draw_qkv()
    with expect_kernel_calls(1), create_mode():
        result = function(*tensors)
    assert_matches_torch(result / factor, *tensors)


@pytest.mark.parametrize("index", range(4))
def test_a_subclass_sees_only_the_call(index):
    functions = []

    class Recorded(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            functions.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    tensors = [*draw_qkv(), *draw_normal_tensors((20, 20))]
    tensors[index] = tensors[index].as_subclass(Recorded)
    assert type(fastexp_sdpa(*tensors)) is Recorded
    assert functions == [torch_sdpa]
