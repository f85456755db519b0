"""The ufuncs."""

import numpy as np

from ._native import lib


def _create_ufunc(name: str, doc: str) -> np.ufunc:
    """`name` must be listed in csrc/elementwise/functions.def."""
    ufuncs: dict[str, np.ufunc] = {}
    if not lib.fx_py_add_ufunc(id(ufuncs), name.encode(), doc.encode()):
        raise ImportError(f"fastexp could not register the ufunc {name}")
    ufuncs[name].__module__ = "fastexp"  # without it, pickle searches every module for the name
    return ufuncs[name]


exp = _create_ufunc(
    "exp",
    """The exponential of each element.

Within 1.5 ULP in float32, and 1 ULP in float64, float16 and bfloat16. Overflow and
underflow follow `np.errstate`.

>>> fastexp.exp(np.float32([0, -np.inf, np.inf]))
array([ 1.,  0., inf], dtype=float32)
""",
)

fexp_u20 = _create_ufunc(
    "fexp_u20",
    """A cheap exponential, for results that end in 16 bits.

The relative error is at most 1.5e-4 in float32, which is within 1 ULP once rounded to
float16 or bfloat16. Below x = -87.33 the result may be 0. float64 gets `exp`'s result.
A 16-bit `dtype` or `out` rounds a float32 input's result in the same pass.

>>> fastexp.fexp_u20(np.float32([0, 1]), dtype=np.float16)
array([1.   , 2.719], dtype=float16)
""",
)

sigmoid = _create_ufunc(
    "sigmoid",
    """The logistic function 1 / (1 + exp(-x)), which scipy calls expit.

Within 4 ULP in float32 and float64, and 1 ULP in float16 and bfloat16.

>>> fastexp.sigmoid(np.float32([-np.inf, 0, 100]))
array([0. , 0.5, 1. ], dtype=float32)
""",
)

tanh = _create_ufunc(
    "tanh",
    """The hyperbolic tangent.

Within 4 ULP in float32 and float64, and 1 ULP in float16 and bfloat16.

>>> fastexp.tanh(np.float32([-np.inf, 0, 100]))
array([-1.,  0.,  1.], dtype=float32)
""",
)

silu = _create_ufunc(
    "silu",
    """x * sigmoid(x), also called swish.

Within 4 ULP in float32 and float64, and 1 ULP in float16 and bfloat16.

>>> fastexp.silu(np.float16([-1, 0, 1]))
array([-0.269,  0.   ,  0.731], dtype=float16)
""",
)

gelu = _create_ufunc(
    "gelu",
    """x * (1 + erf(x / sqrt(2))) / 2, the exact form of the Gaussian error linear unit.

Within 4 ULP for x >= -1. Below that, the relative error is at most 1e-4 in float32 and 1e-12
in float64. Within 1 ULP everywhere in float16 and bfloat16.

>>> fastexp.gelu(np.float16([-1, 0, 1]))
array([-0.1587,  0.    ,  0.8413], dtype=float16)
""",
)

gelu_tanh = _create_ufunc(
    "gelu_tanh",
    """x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2, the gelu that GPT-2 uses.

Its bounds, measured against this formula, are those of `gelu`.

>>> fastexp.gelu_tanh(np.float16([-1, 0, 1]))
array([-0.1588,  0.    ,  0.8413], dtype=float16)
""",
)
