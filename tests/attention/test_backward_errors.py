"""Invalid arguments of dropout and the backward pass get errors that name them."""

import contextlib
import sys
from typing import Any

import numpy as np
import pytest

import fastexp


def create_arguments(is_packed: bool = False) -> dict[str, Any]:
    shapes = {"dout": (3, 3, 2), "q": (3, 3, 4), "k": (3, 3, 4), "v": (3, 3, 2)}
    shapes |= {"out": (3, 3, 2), "lse": (3, 3)}
    arrays = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    return arrays | ({"cu_seqlens_q": [0, 3], "cu_seqlens_k": [0, 3]} if is_packed else {})


CORRUPTIONS = {
    "shorter": (lambda x: x[..., 1:], ValueError),
    "broadcastable": (lambda x: x[:1], ValueError),
    "extra axis": (lambda x: x[None], ValueError),
    "missing axis": (lambda x: x[0], ValueError),
    "float16": (lambda x: x.astype(np.float16), TypeError),
    "float64": (lambda x: x.astype(np.float64), TypeError),
    "int64": (lambda x: x.astype(np.int64), TypeError),
    "complex": (lambda x: x.astype(np.complex64), TypeError),
    "None": (lambda x: None, TypeError),
}


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("name", ["dout", "out", "lse"])
def test_wrong_shape_or_type(name: str, corruption: str, is_packed: bool) -> None:
    corrupt, error = CORRUPTIONS[corruption]
    arguments = create_arguments(is_packed)
    function = fastexp.attention_varlen_backward if is_packed else fastexp.attention_backward
    with pytest.raises(error, match=rf"^{name}\b"):
        function(**arguments | {name: corrupt(arguments[name])})


@pytest.mark.parametrize(
    ("dropout_p", "seed", "error", "message"),
    [
        (0.1, None, ValueError, "dropout_seed is needed, since dropout_p is 0.1"),
        (-0.1, 0, ValueError, "dropout_p must be from 0 to 1, not -0.1"),
        (1.0000001, 0, ValueError, "dropout_p must be from 0 to 1, not 1.0000001"),
        (np.nan, 0, ValueError, "dropout_p must be finite"),
        ("0.1", 0, TypeError, "dropout_p"),
        (0.1, 1.0, TypeError, "dropout_seed must be an integer, not float"),
        (0.1, [1], TypeError, "dropout_seed must be an integer, not list"),
        (0.1, 2**64, ValueError, "dropout_seed must fit in 64 bits"),
        (0.1, -(2**63) - 1, ValueError, "dropout_seed must fit in 64 bits"),
    ],
)
def test_invalid_dropout(dropout_p: Any, seed: Any, error: type[Exception], message: str) -> None:
    arguments = create_arguments() | {"dropout_p": dropout_p, "dropout_seed": seed}
    with pytest.raises(error, match=message):
        fastexp.attention_backward(**arguments)
    del arguments["dout"], arguments["lse"]
    arguments["out"][...] = 7
    with pytest.raises(error, match=message):
        fastexp.attention(**arguments)
    assert (arguments["out"] == 7).all()


@pytest.mark.parametrize("scale", [1, 1e30, np.nan])  # float32, float64 and invalid
def test_no_reference_leaks(scale: float) -> None:
    arguments = create_arguments() | {"bias": np.ones(3, np.float16), "sinks": np.ones(3)}
    objects = [*arguments.values(), *(x.dtype for x in arguments.values())]
    expected = list(map(sys.getrefcount, objects))
    for _ in range(10):
        with contextlib.suppress(ValueError):
            fastexp.attention_backward(**arguments, scale=scale, return_dbias=True)
    assert list(map(sys.getrefcount, objects)) == expected
