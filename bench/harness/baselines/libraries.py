"""The baseline libraries: detection, instruction set caps, thread counts and array conversion."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import fastexp

from ..arrays import TYPES, Array
from ..measurement.timing import Implementation
from . import mkl

BASELINES = ("numpy", "scipy", "torch", "onnxruntime", "openvino", "zentorch")
EXTRA_DEPENDENCY = {"onnxruntime": "onnx", "zentorch": "torch"}

AVX2_CAP = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}
WITHOUT_CAP = ("onnxruntime", "zentorch")  # these use AVX-512 wherever the CPU has it


def _is_installed(name: str) -> bool:
    if name == "mkl":  # its wheel has no Python module
        return mkl.find_library() is not None
    return bool(find_spec(name) and find_spec(EXTRA_DEPENDENCY.get(name, name)))


def filter_installed(names: Sequence[str]) -> list[str]:
    return [name for name in names if _is_installed(name)]


def _is_capped() -> bool:
    return AVX2_CAP.items() <= os.environ.items()


def cap_to_avx2(names: Sequence[str]) -> list[str]:
    """Disable AVX-512 in the baselines, and return those of `names` that support the cap.

    They read their caps at import, and numpy is already imported, so this re-executes the script.
    """
    if not _is_capped():
        os.execve(sys.executable, sys.orig_argv, os.environ | AVX2_CAP)
    return [name for name in names if name not in WITHOUT_CAP]


def set_threads(threads: int, names: Sequence[str]) -> None:
    """Size the process-wide pools. ONNX Runtime and OpenVINO take a size with each model."""
    threadpool_limits(threads, user_api="blas")
    fastexp.set_num_threads(threads)
    if {"torch", "zentorch"} & set(names):
        import torch

        torch.set_num_threads(threads)


def to_torch(array: Array) -> Any:
    """A tensor over the same memory."""
    import torch

    if array.dtype == TYPES["bfloat16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def from_torch(tensor: Any) -> Array:
    """An array over the same memory."""
    import torch

    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16)).view(TYPES["bfloat16"])
    return np.asarray(tensor)


def create_onnx_implementation(
    operator: str,
    inputs: Sequence[Array | None],
    out: Array,
    threads: int,
    *,
    extra_outputs: Sequence[Array] = (),
    **attributes: Any,
) -> Implementation:
    """ONNX Runtime on one node, such as "Exp" or "com.microsoft.FastGelu", writing to `out`.

    The arrays must be contiguous: they are bound once, so that a call copies nothing.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnx import helper

    def declare_tensors(arrays: dict[str, Array]) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in arrays.items()
        ]

    names = ["" if array is None else f"input{i}" for i, array in enumerate(inputs)]
    bound_inputs = {
        name: array for name, array in zip(names, inputs, strict=True) if array is not None
    }
    outputs = {f"output{i}": array for i, array in enumerate([out, *extra_outputs])}
    domain, _, node_type = operator.rpartition(".")
    node = helper.make_node(node_type, names, list(outputs), domain=domain, **attributes)
    graph = helper.make_graph(
        [node], node_type, declare_tensors(bound_inputs), declare_tensors(outputs)
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    binding = session.io_binding()
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy
    values = {name: wrap(array) for name, array in (bound_inputs | outputs).items()}
    for name in bound_inputs:
        binding.bind_ortvalue_input(name, values[name])
    for name in outputs:
        binding.bind_ortvalue_output(name, values[name])
    call = partial(session.run_with_iobinding, binding)
    # The binding does not keep the arrays alive; this closure does.
    return Implementation("onnxruntime", call, lambda _: values["output0"].numpy(), node_type)


def create_openvino_implementation(
    build: Callable[..., Any], inputs: Sequence[Array], threads: int
) -> Implementation:
    """OpenVINO on the node `build(opset, *parameters)`, computing in the first input's type.

    The arrays must be contiguous.
    """
    import openvino
    from openvino import opset13

    types = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
    element_types = [getattr(openvino.Type, types[array.dtype.name]) for array in inputs]
    parameters = [
        opset13.parameter(a.shape, element_type)
        for a, element_type in zip(inputs, element_types, strict=True)
    ]
    core, precision = openvino.Core(), types[inputs[0].dtype.name]
    # By default it would compute every type in bfloat16 on a CPU that has it.
    supported = core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    if _is_capped() or {"f16": "FP16", "bf16": "BF16"}.get(precision) not in supported:
        precision = "f32"
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # pinning would also bind the thread that times the others
    }
    model = openvino.Model([build(opset13, *parameters)], parameters)
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    for index, (array, element_type) in enumerate(zip(inputs, element_types, strict=True)):
        bits = array.view(f"f{array.itemsize}")
        request.set_input_tensor(
            index, openvino.Tensor(bits, openvino.Shape(array.shape), element_type)
        )

    def to_numpy(_: Any) -> Array:
        return np.asarray(request.get_output_tensor().data).view(inputs[0].dtype)

    return Implementation("openvino", partial(request.infer, share_outputs=True), to_numpy)
