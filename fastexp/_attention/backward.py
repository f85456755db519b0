"""The gradients of attention over dense and packed batches.

Each function passes `locals()` to C, which reads the arguments by name. Define no other locals.
"""

from typing import Literal, NamedTuple

from numpy.typing import ArrayLike

from .._arrays import Array
from .call import DENSE, PACKED, differentiate_arrays


class AttentionGradients(NamedTuple):
    """The gradients of attention's inputs, each with its input's shape and type.

    `dbias` is None without `bias` or `return_dbias`, and `dsinks` is None without `sinks`.

    >>> fastexp.AttentionGradients._fields
    ('dq', 'dk', 'dv', 'dbias', 'dsinks')
    """

    dq: Array
    dk: Array
    dv: Array
    dbias: Array | None
    dsinks: Array | None


def attention_backward(
    dout: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    out: ArrayLike,
    lse: ArrayLike,
    *,
    return_dbias: bool = False,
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
) -> AttentionGradients:
    """The gradients of sum(dout * attention(q, k, v, ...)), without ever holding the scores.

    Pass the forward call's inputs and options unchanged, including `dropout_seed`. A key that no
    query sees gets a gradient of 0, whatever its `k` and `v` hold.

    Parameters
    ----------
    dout
        The gradient of the loss with respect to `out`, with `out`'s shape and type.
    q, k, v
        The forward call's inputs.
    out, lse
        The results of `attention(..., return_lse=True)`.
    return_dbias
        Also compute the gradient of `bias`.

    Returns
    -------
    (dq, dk, dv, dbias, dsinks). Each has its input's shape and type, and is summed over the axes
    along which that input broadcasts and over the query heads of a group.

    Examples
    --------
    >>> q = k = np.zeros((2, 8), np.float32)
    >>> v = np.float32([[0], [2]])
    >>> out, lse = fastexp.attention(q, k, v, causal=True, return_lse=True)
    >>> gradients = fastexp.attention_backward(np.ones_like(out), q, k, v, out, lse, causal=True)
    >>> gradients.dv.ravel().round(3)
    array([1.5, 0.5], dtype=float32)
    """
    return AttentionGradients._make(differentiate_arrays(DENSE, locals()))


def attention_varlen_backward(
    dout: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    out: ArrayLike,
    lse: ArrayLike,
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
) -> AttentionGradients:
    """`attention_backward` for `attention_varlen`, whose inputs and options it takes.

    `dout` and `out` are (total_q, Hq, Dv), and `lse` is (total_q, Hq). `dbias` is None.

    >>> q = k = v = np.zeros((3, 1, 1), np.float32)
    >>> starts = [0, 2, 3]
    >>> out, lse = fastexp.attention_varlen(q, k, v, starts, starts, return_lse=True)
    >>> dout = np.float32([1, 3, 5]).reshape(3, 1, 1)
    >>> gradients = fastexp.attention_varlen_backward(dout, q, k, v, out, lse, starts, starts)
    >>> gradients.dv.ravel().round(3)
    array([2., 2., 5.], dtype=float32)
    """
    return AttentionGradients._make(differentiate_arrays(PACKED, locals()))
