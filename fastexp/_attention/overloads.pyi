"""What type checkers see of the functions whose result depends on `return_lse`."""

from typing import Literal, TypedDict, Unpack, overload

from numpy.typing import ArrayLike

from .._arrays import Array

class _Options(TypedDict, total=False):
    causal: bool
    q_offset: ArrayLike | Literal["end"] | None
    window: tuple[int | None, int | None] | None
    scale: float | None
    softcap: float | None
    alibi_slopes: ArrayLike | None
    sinks: ArrayLike | None
    precision: Literal["full", "fast"]
    out: Array | None

class _Packed(_Options, total=False):
    kv_lengths: ArrayLike | None
    dropout_p: float
    dropout_seed: int | None

class _Paged(_Options, total=False):
    mask: ArrayLike | None
    bias: ArrayLike | None

class _Dense(_Packed, _Paged): ...

@overload
def attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, *,
    return_lse: Literal[False] = False, **options: Unpack[_Dense],
) -> Array: ...  # fmt: skip
@overload
def attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, *,
    return_lse: Literal[True], **options: Unpack[_Dense],
) -> tuple[Array, Array]: ...  # fmt: skip
@overload
def attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, *,
    return_lse: bool, **options: Unpack[_Dense],
) -> Array | tuple[Array, Array]: ...  # fmt: skip
@overload
def attention_varlen(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, cu_seqlens_q: ArrayLike, cu_seqlens_k: ArrayLike, *,
    return_lse: Literal[False] = False, **options: Unpack[_Packed],
) -> Array: ...  # fmt: skip
@overload
def attention_varlen(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, cu_seqlens_q: ArrayLike, cu_seqlens_k: ArrayLike, *,
    return_lse: Literal[True], **options: Unpack[_Packed],
) -> tuple[Array, Array]: ...  # fmt: skip
@overload
def attention_varlen(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, cu_seqlens_q: ArrayLike, cu_seqlens_k: ArrayLike, *,
    return_lse: bool, **options: Unpack[_Packed],
) -> Array | tuple[Array, Array]: ...  # fmt: skip
@overload
def attention_paged(
    q: ArrayLike, k_pages: ArrayLike, v_pages: ArrayLike, block_table: ArrayLike,
    kv_lengths: ArrayLike, *, return_lse: Literal[False] = False, **options: Unpack[_Paged],
) -> Array: ...  # fmt: skip
@overload
def attention_paged(
    q: ArrayLike, k_pages: ArrayLike, v_pages: ArrayLike, block_table: ArrayLike,
    kv_lengths: ArrayLike, *, return_lse: Literal[True], **options: Unpack[_Paged],
) -> tuple[Array, Array]: ...  # fmt: skip
@overload
def attention_paged(
    q: ArrayLike, k_pages: ArrayLike, v_pages: ArrayLike, block_table: ArrayLike,
    kv_lengths: ArrayLike, *, return_lse: bool, **options: Unpack[_Paged],
) -> Array | tuple[Array, Array]: ...  # fmt: skip
