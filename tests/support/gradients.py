"""The error bounds that attention's gradients must meet."""

from collections.abc import Set
from typing import Any

import ml_dtypes
import numpy as np

import fastexp
from harness.arrays import Array
from harness.references.attention import SoftmaxReference, compute_softmax_reference
from harness.references.attention_gradients import (
    GradientTerms,
    compute_gradient_terms,
    compute_sink_probabilities,
    sum_gradient_terms,
)
from support.arrays import assert_same_bits, draw_normal
from support.attention import assert_matches_reference, assert_within

type Gradients = fastexp.AttentionGradients


def draw_dout(out: Array) -> Array:
    return draw_normal(12345, out.dtype, out.shape)[0]


def compute_gradients(
    q: Array, k: Array, v: Array, dout: Array | None = None, **options: Any
) -> Gradients:
    """Runs the forward and backward passes."""
    out, lse = fastexp.attention(q, k, v, return_lse=True, **options)
    dout = draw_dout(out) if dout is None else dout
    return fastexp.attention_backward(dout, q, k, v, out, lse, return_dbias=True, **options)


def compute_checked_gradients(
    q: Array, k: Array, v: Array, dout: Array | None = None, **options: Any
) -> Gradients:
    """`compute_gradients`, with both passes checked against their references."""
    result = fastexp.attention(q, k, v, return_lse=True, **options)
    dout = draw_dout(result[0]) if dout is None else dout
    gradients = fastexp.attention_backward(dout, q, k, v, *result, return_dbias=True, **options)
    assert_gradients_match_reference(gradients, dout, q, k, v, *result, **options)
    return gradients


def assert_same_gradients(actual: Gradients, expected: Gradients) -> None:
    for gradient, expected_gradient in zip(actual, expected, strict=True):
        assert (gradient is None) == (expected_gradient is None)
        if gradient is not None:
            assert_same_bits(gradient, expected_gradient)


def assert_gradients_match_reference(
    gradients: Gradients, dout: Array, q: Array, k: Array, v: Array, out: Array, lse: Array,
    omitted: Set[str] = frozenset(), **options: Any,
) -> None:  # fmt: skip
    """Checks the results of both passes against bounds that follow from the rounding steps."""
    assert_matches_reference((out, lse), q, k, v, **options)
    inputs = dict(options, q=q, k=k, v=v)
    softmax = compute_softmax_reference(q, k, v, **options)
    wide_dout = np.array(dout, ndmin=3).astype(softmax.q.dtype)
    terms = compute_gradient_terms(softmax, wide_dout, options)
    expected_gradients = sum_gradient_terms(terms, softmax, wide_dout, inputs)
    magnitudes = softmax._replace(q=abs(softmax.q), k=abs(softmax.k), scale=abs(softmax.scale))
    with np.errstate(all="ignore"):
        term_bounds = _bound_terms(softmax, terms, wide_dout, out, lse, options)
        bounds = sum_gradient_terms(term_bounds, magnitudes, abs(wide_dout), inputs)
    # Each product of the last GEMMs may underflow, before it is scaled.
    underflow = float(np.finfo(lse.dtype).smallest_subnormal) * terms.weights.size
    underflow *= max(magnitudes.scale, 1)

    present = {name: x for name, x in gradients._asdict().items() if x is not None}
    assert present.keys() == expected_gradients.keys() - omitted
    for name, actual in present.items():
        expected, dtype = expected_gradients[name], np.asarray(inputs[name[1:]]).dtype
        assert (actual.shape, actual.dtype) == (expected.shape, dtype), name
        storage = ml_dtypes.finfo(dtype)
        bound = bounds[name] + underflow + float(storage.smallest_subnormal)
        bound += float(storage.eps) / 2 * (abs(expected) + bound)
        # Clipping accepts an infinity only where the expected value is near the type's limit.
        limit = float(storage.max)
        clipped = (np.clip(x.astype(expected.dtype), -limit, limit) for x in (actual, expected))
        assert_within(*map(np.atleast_1d, (*clipped, bound)), name)


def _bound_terms(
    softmax: SoftmaxReference,
    terms: GradientTerms,
    dout: Array,
    out: Array,
    lse: Array,
    options: dict[str, Any],
) -> GradientTerms:
    """The errors of `out` and `lse` enter as they are, since their own bounds are checked apart."""
    limits = np.finfo(lse.dtype)
    eps, probabilities = float(limits.eps), softmax.probabilities
    lse_error = np.where(np.isfinite(softmax.lse), abs(lse - softmax.lse), 0)
    # Errors in a score and in the lse are relative errors in the probability. The constant covers
    # the exponential and the sums. A probability below the normal range is flushed to 0.
    row_error = eps * (12 + 2 * softmax.score_magnitude) + np.minimum(lse_error, 1)
    relative_error = row_error[..., None] + 4 * eps * softmax.term_magnitudes
    probability_error = np.where(
        softmax.visible, probabilities * relative_error + 2 * float(limits.tiny), 0
    )

    # dS = P * (dP - delta), where delta = dout . out.
    dp_magnitude = softmax.dropout_factors * (abs(dout) @ abs(softmax.v).swapaxes(-1, -2))
    delta_magnitude = (probabilities * dp_magnitude).sum(-1)
    out_error = abs(out.astype(dout.dtype) - terms.weights @ softmax.v)
    underflow = float(limits.smallest_subnormal) * (dout.shape[-1] + 1)
    delta_error = (abs(dout) * out_error).sum(-1) + underflow
    bias_error = probability_error * (dp_magnitude + (delta_magnitude + delta_error)[..., None])
    bias_error += probabilities * delta_error[..., None]
    bias_error += softmax.visible * underflow * (1 + softmax.dropout_factors)
    score_error = bias_error
    if (softcap := options.get("softcap")) is not None:
        derivative_error = eps * (4 + 8 * softmax.term_magnitudes / softcap)
        score_error = bias_error + np.where(
            softmax.visible, abs(terms.bias_gradients) * derivative_error, 0
        )
    sink_error = compute_sink_probabilities(softmax, options.get("sinks")) * (
        row_error * (delta_magnitude + delta_error) + delta_error
    )
    return GradientTerms(
        probability_error * softmax.dropout_factors, bias_error, score_error, sink_error
    )
