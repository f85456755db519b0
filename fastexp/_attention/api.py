"""Attention over dense, packed and paged batches.

Each function passes `locals()` to C, which reads the arguments by name. Define no other locals.
"""

from typing import Any, Literal

from numpy.typing import ArrayLike

from .._arrays import Array
from .call import DENSE, PACKED, PAGED, attend_arrays


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    q_offset: ArrayLike | Literal["end"] | None = None,
    window: tuple[int | None, int | None] | None = None,
    kv_lengths: ArrayLike | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout_p: float = 0.0,
    dropout_seed: int | None = None,
    precision: Literal["full", "fast"] = "full",
    return_lse: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """softmax(scale * q @ k.T + bias) @ v, without ever holding the scores.

    A hidden key has no effect, whatever its `k` and `v` hold. A row that sees no key is 0.

    Parameters
    ----------
    q, k, v
        (..., Hq, Lq, D), (..., Hkv, Lk, D) and (..., Hkv, Lk, Dv), with any strides. Batch axes
        broadcast, and a 2-D array is one head. Query head h reads head h // (Hq // Hkv).
    mask, bias
        True where a key is visible, and numbers to add to the scores (-inf hides a key).
        Each broadcasts to (..., Hq, Lq, Lk).
    causal
        Hide the keys after each query's position.
    q_offset
        The first query's position: an integer, one for each batch entry, or "end" if the queries
        are the newest tokens. It is required when positions matter and Lq != Lk.
    window
        (left, right): a query at p sees keys p - left to p + right. None leaves a side open.
    kv_lengths
        How many keys each batch entry has.
    scale
        1 / sqrt(D) by default.
    softcap
        Replace each scaled score s with softcap * tanh(s / softcap), before the bias.
    alibi_slopes
        (Hq,): subtract slope * |p - j| from the score of key j.
    sinks
        (Hq,): one more logit in each softmax, with no value.
    dropout_p, dropout_seed
        Zero each probability with chance dropout_p, and divide the others by 1 - dropout_p. The
        seed, an integer of up to 64 bits, selects which; it is required if dropout_p > 0.
    precision
        "fast" allows 16-bit integer products, with about TF32's accuracy.
    return_lse
        Also return the log of each row's denominator, (..., Hq, Lq).
    out
        Where to write the result.

    Returns
    -------
    The result, (..., Hq, Lq, Dv), in q's type and memory order; or (result, lse).

    Examples
    --------
    >>> q = k = np.zeros((3, 8), np.float32)
    >>> v = np.float32([[0], [2], [4]])
    >>> fastexp.attention(q, k, v, causal=True).ravel()
    array([0., 1., 2.], dtype=float32)
    >>> fastexp.attention(q, k, v, dropout_p=1.0, dropout_seed=7).ravel()
    array([0., 0., 0.], dtype=float32)
    """
    return attend_arrays(DENSE, locals())  # type: ignore[no-any-return]


def compute_partial_attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, **options: Any
) -> tuple[Array, Array, Array]:
    """`attention` as (out, row_max, log_sum), for merging with the results over other keys.

    `out` is float32 or float64. The lse is row_max + log_sum, a sum that would round away log_sum
    where the scores are large.
    """
    arguments = dict(options, q=q, k=k, v=v, return_partial=True)
    return attend_arrays(DENSE, arguments)  # type: ignore[no-any-return]


def attention_varlen(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    *,
    causal: bool = False,
    q_offset: ArrayLike | Literal["end"] | None = "end",
    window: tuple[int | None, int | None] | None = None,
    kv_lengths: ArrayLike | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout_p: float = 0.0,
    dropout_seed: int | None = None,
    precision: Literal["full", "fast"] = "full",
    return_lse: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """`attention` over sequences packed end to end.

    q is (total_q, Hq, D), k is (total_k, Hkv, D) and v is (total_k, Hkv, Dv). Sequence i has rows
    cu_seqlens[i] to cu_seqlens[i + 1]; each list runs from 0 to its total. `q_offset` and
    `kv_lengths` may have one entry a sequence. The result is (total_q, Hq, Dv), and the lse is
    (total_q, Hq).

    >>> q = k = np.zeros((3, 1, 8), np.float32)
    >>> v = np.float32([0, 2, 4]).reshape(3, 1, 1)
    >>> fastexp.attention_varlen(q, k, v, [0, 2, 3], [0, 2, 3]).ravel()
    array([1., 1., 4.], dtype=float32)
    """
    return attend_arrays(PACKED, locals())  # type: ignore[no-any-return]


def attention_paged(
    q: ArrayLike,
    k_pages: ArrayLike,
    v_pages: ArrayLike,
    block_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    q_offset: ArrayLike | Literal["end"] | None = "end",
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    precision: Literal["full", "fast"] = "full",
    return_lse: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """`attention` over a paged cache, which is read in place.

    q is (B, Hq, Lq, D) and the pages are (pages, Hkv, page_size, D). Key j of sequence b lies in
    page block_table[b, j // page_size]; entries past kv_lengths[b] are ignored. `mask` and `bias`
    broadcast to (B, Hq, Lq, max_pages * page_size).

    >>> q, k_pages = np.zeros((1, 1, 1, 8), np.float32), np.zeros((2, 1, 2, 8), np.float32)
    >>> v_pages = np.float32([3, 99, 1, 2]).reshape(2, 1, 2, 1)
    >>> fastexp.attention_paged(q, k_pages, v_pages, [[1, 0]], [3]).ravel()
    array([2.], dtype=float32)
    """
    return attend_arrays(PAGED, locals())  # type: ignore[no-any-return]
