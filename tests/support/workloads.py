"""Calls that the process tests repeat across forks, signals and resource limits."""

from functools import partial

import numpy as np

import fastexp
from support.arrays import BFLOAT16, broadcast_ones, draw_normal


def create_threaded_calls():
    """One call of each kind, each just large enough for several threads."""
    x, q, k = draw_normal(0, np.float32, (100, 1000), (2, 70, 16), (1, 5000, 16))
    short_k, bfloat16_k = k[:, :500], k.astype(BFLOAT16)
    return [
        partial(fastexp.exp, x),
        partial(fastexp.softmax, x, -1),
        partial(fastexp.logsumexp, x),
        partial(fastexp.attention, q, short_k, short_k, causal=True, q_offset="end"),
        partial(fastexp.attention, q[:, :1], bfloat16_k, bfloat16_k),
        _create_threaded_backward_call(),
    ]


def _create_threaded_backward_call():
    """Its row groups add to the same dk, dv and dbias, so they wait for each other."""
    q, k, bias = draw_normal(0, np.float32, (2, 1, 200, 4), (140, 4), 140)
    options = {"bias": bias, "sinks": [0.5], "dropout_p": 0.1, "dropout_seed": 0}
    # Any out and lse will do, and these do not depend on the back end.
    lse = np.full(q.shape[:-1], 6, np.float32)
    return partial(_concatenate_gradient_bytes, q, q, k, k, q, lse, **options)


def _concatenate_gradient_bytes(*arguments, **options):
    gradients = fastexp.attention_backward(*arguments, return_dbias=True, **options)
    return np.concatenate([x.ravel().view(np.uint8) for x in gradients])


def collect_result_bytes(calls):
    return [call().tobytes() for call in calls]


def _create_attention_call(q_shape, k_shape, **options):
    return partial(
        fastexp.attention,
        broadcast_ones(*q_shape),
        broadcast_ones(*k_shape),
        broadcast_ones(*k_shape),
        **options,
    )


def _create_backward_call(q_shape, k_shape, lse=1.0):
    q, k = broadcast_ones(*q_shape), broadcast_ones(*k_shape)
    row_lses = np.broadcast_to(np.float32(lse), q_shape[:-1])
    return partial(fastexp.attention_backward, q, q, k, k, q, row_lses)


# Each would take hours, in a different loop, and needs little memory.
LONG_RUNNING_CALLS = {
    "prefill": _create_attention_call((4096, 8), (2**36, 8)),
    "decode": _create_attention_call((1, 8), (2**44, 8)),
    "many heads": _create_attention_call((2**20, 1, 8), (2**20, 2**20, 8)),
    "many sequences": _create_attention_call((2**23, 1, 1, 1), (2**17, 1)),
    "large heads": _create_attention_call((192, 8192), (2**30, 8192)),
    "backward": _create_backward_call((2**21, 1), (2**21, 1)),
    "backward, renormalized rows": _create_backward_call((2**21, 1), (2**21, 1), lse=1e9),
    "backward, many sequences": _create_backward_call((2**21, 1, 1, 1), (2**19, 1)),
    "logsumexp": partial(fastexp.logsumexp, broadcast_ones(2**24, 2**17), 1),
}
