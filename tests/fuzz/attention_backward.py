"""The fuzzer's cases for dropout and the backward pass."""

from collections.abc import Callable
from typing import Any

import numpy as np

import fastexp
from attention import cases
from fuzz.attention import draw_packed_problem, draw_problem
from fuzz.generator import CaseGenerator
from harness.arrays import Array
from support.gradients import assert_gradients_match_reference, assert_same_gradients


def call_with_random_layouts(
    generator: CaseGenerator,
    function: Callable[..., Any],
    arguments: tuple[Array, ...],
    options: dict[str, Any],
) -> Any:
    """Also checks that another layout and thread count give the same bits, for finite inputs."""
    copied_options = {name: generator.draw_layout(x) for name, x in options.items()}
    gradients = function(*map(generator.draw_layout, arguments), **copied_options)
    if generator.draw_bool(0.3) and has_finite_inputs(arguments):
        fastexp.set_num_threads(generator.choice([1, 4]))
        assert_same_gradients(function(*(x.copy() for x in arguments), **options), gradients)
    return gradients


def has_finite_inputs(arguments: tuple[Array, ...]) -> bool:
    """For dout, q, k, v and out. The lse of a fully masked row is -inf."""
    return all(np.isfinite(x).all() for x in arguments[:5])


def draw_dout(generator: CaseGenerator, out: Array) -> Array:
    return generator.draw_values(out.shape, out.dtype, generator.choice([1, 1, 1e-3, 100]))


def fuzz_dense_backward(generator: CaseGenerator) -> None:
    operands, options = draw_problem(generator)
    operands = [generator.broadcast_randomly(x) for x in operands]
    if generator.draw_bool(0.3):
        index = generator.randrange(3)
        operands[index] = operands[index][generator.choice([0, slice(1)])]
    options |= cases.draw_dropout_options(generator.rng)
    out, lse = fastexp.attention(*operands, return_lse=True, **options)
    arguments = draw_dout(generator, out), *operands, out, lse
    gradients = call_with_random_layouts(
        generator, fastexp.attention_backward, arguments, options | {"return_dbias": True}
    )
    if has_finite_inputs(arguments):
        assert_gradients_match_reference(gradients, *arguments, **options)


def fuzz_varlen_backward(generator: CaseGenerator) -> None:
    _, (q, k, v, *starts), options = draw_packed_problem(generator)
    options |= cases.draw_dropout_options(generator.rng)
    out, lse = fastexp.attention_varlen(q, k, v, *starts, return_lse=True, **options)
    arguments = draw_dout(generator, out), q, k, v, out, lse, *starts
    gradients = call_with_random_layouts(
        generator, fastexp.attention_varlen_backward, arguments, options
    )
    if has_finite_inputs(arguments):
        cases.assert_packed_gradients_match_reference(gradients, arguments, options)


def fuzz_invalid_backward(generator: CaseGenerator) -> None:
    dtype = generator.draw_dtype()
    shapes = {"q": (2, 2, 3, 4), "k": (2, 1, 6, 4), "v": (2, 1, 6, 2)}
    arguments = {name: generator.draw_values(shape, dtype, 1) for name, shape in shapes.items()}
    arguments |= cases.draw_options(generator.rng, 2, 2, 3, 6, dtype)
    arguments |= {"dropout_p": 0.5, "dropout_seed": 1}
    out, lse = fastexp.attention(**arguments, return_lse=True)
    arguments |= {"dout": draw_dout(generator, out), "out": out, "lse": lse, "return_dbias": True}
    gradients = generator.corrupt_argument(fastexp.attention_backward, arguments)
    if gradients is not None:  # the replacement was a valid argument
        assert [x.shape for x in gradients[:3]] == [np.shape(arguments[name]) for name in shapes]
