"""Attention by its definition, in float64, or in long double for float64 input."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Array
from .dropout import compute_keep_mask

# A key with a smaller probability, relative to its row's largest, is left out of score_magnitude.
NEGLIGIBLE_PROBABILITY = 1e-12


class AttentionReference(NamedTuple):
    """The expected result, and the magnitudes that its rounding errors are proportional to."""

    out: Array  # (..., Hq, Lq, Dv)
    lse: Array  # (..., Hq, Lq)
    output_magnitude: Array  # like out: the sum of |probability * value|
    score_magnitude: Array  # like lse: the largest magnitude of the terms of a score


class SoftmaxReference(NamedTuple):
    """The intermediates that the result and the gradients share. Each has the query heads' axis."""

    q: Array  # broadcast over the batch
    k: Array
    v: Array
    scale: Any
    visible: Array  # (..., Hq, Lq, Lk), as are the next four
    probabilities: Array
    dropout_factors: Array  # 0 or 1 / (1 - dropout_p)
    capped_scores: Array  # before the bias and ALiBi
    term_magnitudes: Array
    lse: Array  # (..., Hq, Lq)
    score_magnitude: Array


def compute_reference(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, **options: Any
) -> AttentionReference:
    """Takes the arguments of `compute_softmax_reference`."""
    has_no_head_axis = all(np.ndim(x) == 2 for x in (q, k, v))
    softmax = compute_softmax_reference(q, k, v, **options)
    with np.errstate(all="ignore"):
        weights = softmax.probabilities * softmax.dropout_factors
        finite_values = np.where(np.isfinite(softmax.v), softmax.v, 0)
        out = weights @ finite_values
        _add_nonfinite_values(out, softmax.visible, softmax.v)
        results = out, softmax.lse, weights @ abs(finite_values), softmax.score_magnitude
    return AttentionReference(*(x[0] if has_no_head_axis else x for x in results))


def compute_softmax_reference(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    q_offset: ArrayLike | None = None,
    window: tuple[int | None, int | None] | None = None,
    kv_lengths: ArrayLike | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout_p: float | None = 0.0,
    dropout_seed: int | None = None,
    first_batch_index: int = 0,
) -> SoftmaxReference:
    """The arguments must be valid for `fastexp.attention`. All scores are held in memory.

    `first_batch_index` is the index of a sequence that was taken from a packed batch.
    """
    dtype = np.longdouble if np.asarray(q).dtype == np.float64 else np.float64
    q, k, v = (np.array(x, ndmin=3).astype(dtype) for x in (q, k, v))
    batch_shape = np.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    q = np.broadcast_to(q, batch_shape + q.shape[-3:])
    k, v = (np.repeat(x, q.shape[-3] // max(x.shape[-3], 1), axis=-3) for x in (k, v))

    distance, visible = _compute_visibility(
        q.shape[-2], k.shape[-2], causal, q_offset, window, kv_lengths
    )
    if mask is not None:
        visible = visible & np.asarray(mask)
    score_scale = 1 / np.sqrt(dtype(q.shape[-1] or 1)) if scale is None else scale
    with np.errstate(all="ignore"):
        capped_scores, term_magnitudes = _compute_scores(q, k, score_scale, softcap)
        scores = capped_scores
        if alibi_slopes is not None:
            penalty = np.asarray(alibi_slopes, dtype)[:, None, None] * abs(distance)
            scores, term_magnitudes = scores - penalty, term_magnitudes + abs(penalty)
        if bias is not None:
            bias = np.asarray(bias).astype(dtype)
            scores, term_magnitudes = scores + bias, term_magnitudes + abs(bias)
            visible = visible & (bias != -np.inf)
        probabilities, lse = _compute_softmax(np.where(visible, scores, -np.inf), sinks)

        # Relative to the keys alone, since a dominant sink adds nothing to the output.
        threshold = NEGLIGIBLE_PROBABILITY * probabilities.max(-1, keepdims=True, initial=0)
        score_magnitude = np.where(probabilities > threshold, term_magnitudes, 0).max(-1, initial=0)
    shape = probabilities.shape
    dropout_factors = np.broadcast_to(dtype(1), shape)
    if dropout_p:
        assert dropout_seed is not None
        keep_mask = compute_keep_mask(shape, float(dropout_p), dropout_seed, first_batch_index)
        dropout_factors = keep_mask / (1 - dtype(dropout_p) or dtype(1))
    return SoftmaxReference(
        q, k, v, score_scale, np.broadcast_to(visible, shape), probabilities, dropout_factors,
        capped_scores, term_magnitudes, lse, score_magnitude,
    )  # fmt: skip


def _compute_visibility(
    query_count: int,
    key_count: int,
    causal: bool,
    q_offset: Any,
    window: tuple[int | None, int | None] | None,
    kv_lengths: Any,
) -> tuple[Array, Array]:
    """Each key's position minus each query's, and whether the key is visible by position."""

    def expand_per_sequence(x: Any, default: int) -> Array:
        return np.asarray(default if x is None else x, np.int64)[..., None, None, None]

    lengths = expand_per_sequence(kv_lengths, key_count)
    offset = (
        lengths - query_count if isinstance(q_offset, str) else expand_per_sequence(q_offset, 0)
    )
    key_index = np.arange(key_count)
    distance = key_index - (offset + np.arange(query_count)[:, None])
    visible = key_index < lengths
    window_left, window_right = window or (None, None)
    if causal:
        visible = visible & (distance <= 0)
    if window_left is not None:
        visible = visible & (distance >= -window_left)
    if window_right is not None:
        visible = visible & (distance <= window_right)
    return distance, visible


def _compute_scores(q: Array, k: Array, scale: Any, softcap: float | None) -> tuple[Array, Array]:
    """The scaled and capped scores, and the magnitude of the terms that each is the sum of."""
    scores = scale * (q @ k.swapaxes(-1, -2))
    term_magnitudes = abs(scale) * np.sqrt(q**2 @ (k**2).swapaxes(-1, -2)) + abs(scores)
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    return scores, term_magnitudes


def _compute_softmax(scores: Array, sinks: ArrayLike | None) -> tuple[Array, Array]:
    """The probabilities, which are 0 in a fully masked row, and the lse."""
    sink = -np.inf if sinks is None else np.asarray(sinks).astype(scores.dtype)[:, None, None]
    row_max = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
    row_max = np.where(row_max == -np.inf, 0, row_max)
    probabilities = np.exp(scores - row_max)
    row_sum = probabilities.sum(-1, keepdims=True) + np.exp(sink - row_max)
    probabilities /= np.where(row_sum == 0, 1, row_sum)
    return probabilities, (row_max + np.log(row_sum))[..., 0]


def _add_nonfinite_values(out: Array, visible: Array, v: Array) -> None:
    """An inf or NaN in `v` reaches every row that its key is visible to, even at probability 0."""
    for value in (np.inf, -np.inf, np.nan):
        matches = np.isnan(v) if np.isnan(value) else v == value
        if matches.any():
            out += np.where(visible.astype(np.float32) @ matches.astype(np.float32) > 0, value, 0)
