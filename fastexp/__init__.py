"""Fast exp, softmax and flash attention on CPUs, for numpy."""

from contextlib import suppress
from typing import TYPE_CHECKING

from ._attention.backward import (
    AttentionGradients,
    attention_backward,
    attention_varlen_backward,
)
from ._attention.merge import merge_attention
from ._elementwise import exp, fexp_u20, gelu, gelu_tanh, sigmoid, silu, tanh
from ._reductions import log_softmax, logsumexp, softmax
from ._runtime import backends, get_backend, get_num_threads, set_backend, set_num_threads

if TYPE_CHECKING:
    from ._attention.overloads import attention, attention_paged, attention_varlen
else:
    from ._attention.api import attention, attention_paged, attention_varlen

with suppress(ImportError):
    from . import _threadpoolctl  # noqa: F401

__version__ = "0.1.0"

__all__ = [
    "AttentionGradients",
    "attention",
    "attention_backward",
    "attention_paged",
    "attention_varlen",
    "attention_varlen_backward",
    "backends",
    "exp",
    "fexp_u20",
    "gelu",
    "gelu_tanh",
    "get_backend",
    "get_num_threads",
    "log_softmax",
    "logsumexp",
    "merge_attention",
    "set_backend",
    "set_num_threads",
    "sigmoid",
    "silu",
    "softmax",
    "tanh",
]
