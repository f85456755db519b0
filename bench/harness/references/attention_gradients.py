"""Attention's gradients by the chain rule, in float64, or in long double for float64 input."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Array
from .attention import SoftmaxReference, compute_softmax_reference


class GradientTerms(NamedTuple):
    """The factors that the gradients are linear in, or bounds on their errors."""

    weights: Array  # (..., Hq, Lq, Lk): the probabilities after dropout
    bias_gradients: Array  # of the scores after the softcap
    score_gradients: Array  # of the scores before the softcap
    sink_gradients: Array  # (..., Hq, Lq)


def compute_reference_gradients(
    dout: ArrayLike, q: ArrayLike, k: ArrayLike, v: ArrayLike, **options: Any
) -> dict[str, Array]:
    """dq, dk, dv, and dbias and dsinks if those inputs are given. The inputs must be finite."""
    softmax = compute_softmax_reference(q, k, v, **options)
    wide_dout = np.array(dout, ndmin=3).astype(softmax.q.dtype)
    terms = compute_gradient_terms(softmax, wide_dout, options)
    return sum_gradient_terms(terms, softmax, wide_dout, dict(options, q=q, k=k, v=v))


def compute_gradient_terms(
    softmax: SoftmaxReference, dout: Array, options: dict[str, Any]
) -> GradientTerms:
    probability_gradients = softmax.dropout_factors * (dout @ softmax.v.swapaxes(-1, -2))
    delta = (softmax.probabilities * probability_gradients).sum(-1)
    score_gradients = bias_gradients = softmax.probabilities * (
        probability_gradients - delta[..., None]
    )
    if (softcap := options.get("softcap")) is not None:
        score_gradients = bias_gradients * (1 - (softmax.capped_scores / softcap) ** 2)
    return GradientTerms(
        softmax.probabilities * softmax.dropout_factors,
        bias_gradients,
        score_gradients,
        -compute_sink_probabilities(softmax, options.get("sinks")) * delta,
    )


def compute_sink_probabilities(softmax: SoftmaxReference, sinks: ArrayLike | None) -> Array:
    if sinks is None:
        return np.zeros_like(softmax.lse)
    lse = np.where(softmax.lse == -np.inf, 0, softmax.lse)
    probabilities: Array = np.exp(np.asarray(sinks).astype(lse.dtype)[:, None] - lse)
    return probabilities


def sum_gradient_terms(
    terms: GradientTerms, softmax: SoftmaxReference, dout: Array, inputs: dict[str, Any]
) -> dict[str, Array]:
    """The gradients, in the shapes of `inputs`, which holds the forward call's arguments."""
    scaled = softmax.scale * terms.score_gradients
    expanded = {
        "q": scaled @ softmax.k,
        "k": _sum_groups(scaled.swapaxes(-1, -2) @ softmax.q, inputs["k"]),
        "v": _sum_groups(terms.weights.swapaxes(-1, -2) @ dout, inputs["v"]),
        "bias": terms.bias_gradients,
        "sinks": terms.sink_gradients.sum(-1),
    }
    return {
        f"d{name}": _sum_to_shape(gradient, np.shape(inputs[name]))
        for name, gradient in expanded.items()
        if inputs.get(name) is not None
    }


def _sum_groups(gradient: Array, operand: ArrayLike) -> Array:
    """Sums over the query heads that share each head of `operand`."""
    *batch_shape, head_count, key_count, size = gradient.shape
    kv_head_count = (1, *np.shape(operand))[-3]
    group_shape = kv_head_count, head_count // max(kv_head_count, 1)
    grouped: Array = gradient.reshape(*batch_shape, *group_shape, key_count, size).sum(-3)
    return grouped


def _sum_to_shape(x: Array, shape: tuple[int, ...]) -> Array:
    padded_shape = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded_shape) if size == 1)
    return np.reshape(x.sum(axes, keepdims=True), shape)
