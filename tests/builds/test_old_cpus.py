"""On emulated older x86 CPUs dispatch selects a supported back end, and no instruction faults."""

import sys

import pytest

from support.processes import run_command
from support.requirements import linux_only, require_tool, x86_only

pytestmark = [linux_only, x86_only]

KERNEL_SCRIPT = """
import numpy as np, ml_dtypes, fastexp
print("back ends:", *fastexp.backends(), "chosen:", fastexp.get_backend())
fastexp.set_num_threads(2)
for dtype in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16):
    zeros = np.zeros((64, 32), dtype)
    for function in vars(fastexp).values():
        if isinstance(function, np.ufunc):
            assert float(function(zeros).max()) in (0, 0.5, 1)
    for axis, length in enumerate(zeros.shape):
        assert (fastexp.softmax(zeros, axis) == 1 / length).all()
        assert (fastexp.log_softmax(zeros, axis) == -fastexp.logsumexp(zeros, axis)[0]).all()
    for q in (zeros[:1], zeros):
        for options in ({}, {"precision": "fast"}, {"softcap": 1, "mask": np.arange(64) < 32}):
            assert abs(fastexp.attention(q, zeros, zeros + 2, **options) - 2).max() < 1e-3
assert (fastexp.exp(np.zeros(100_000, np.float32)) == 1).all()
"""


@pytest.mark.parametrize(
    ("cpu", "backends"),
    [("Nehalem", ["scalar"]), ("Haswell", ["avx2", "scalar"])],
)
def test_dispatch(cpu, backends):
    qemu = require_tool("qemu-x86_64", "qemu-user")
    # OpenBLAS must make its own choice for this CPU, whatever the environment says.
    output = run_command(
        "env", "-uOPENBLAS_CORETYPE", qemu, "-cpu", cpu, sys.executable, "-c", KERNEL_SCRIPT
    )
    assert f"back ends: {' '.join(backends)} chosen: {backends[0]}\n" in output
