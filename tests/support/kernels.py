"""Which rows of the attention kernel registry a call ran, and which it should run."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

import fastexp
from fastexp._native import ffi, lib
from support.arrays import BFLOAT16

BFLOAT16_GEMMS = {
    ("avx512_bf16", "decode"): "bf16",
    ("avx512_bf16", "prefill"): "bf16",
    ("neon_bf16", "prefill"): "bfmmla",
    ("sve_bf16", "prefill"): "bfmmla",
}


def get_run_counts() -> dict[str, int]:
    """How often each kernel of the active back end has been scheduled, by name."""
    run_count, run_counts = ffi.new("int64_t *"), {}
    while name := lib.fx_describe_attention_kernel(len(run_counts), run_count):
        run_counts[ffi.string(name).decode()] = run_count[0]
    return run_counts


@contextmanager
def record_kernels() -> Iterator[set[str]]:
    """Yields a set that receives, on exit, the names of the kernels that ran in the block."""
    names, previous = set(), get_run_counts()
    yield names
    names.update(name for name, count in get_run_counts().items() if count > previous[name])


def has_int16_gemm() -> bool:
    backend, features = fastexp.get_backend(), fastexp._runtime.list_cpu_features()
    return backend == "avx2" or (backend.startswith("avx512") and "avx512_vnni" in features)


def get_expected_kernel(attention_pass: str, dtype, precision: str = "full") -> str:
    """The active back end's best kernel, for sizes that every kernel of that pass supports."""
    if dtype == np.float64:
        return f"{attention_pass}_fma_64"
    key = fastexp.get_backend(), attention_pass
    if dtype == BFLOAT16 and key in BFLOAT16_GEMMS:
        return f"{attention_pass}_{BFLOAT16_GEMMS[key]}_32"
    if precision == "fast" and attention_pass == "prefill" and has_int16_gemm():
        return "prefill_int16_32"
    return f"{attention_pass}_fma_32"
