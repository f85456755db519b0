"""fastexp as an attention implementation of Hugging Face's transformers."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..torch import scaled_dot_product_attention
from ..torch._dispatch import try_attention
from ..torch._modes import call_through_modes, has_observing_mode
from ..torch._shapes import HEADS_LAST
from ._masks import get_compact_mask, is_causal_without_mask, make_mask

__all__ = ["register"]


def register() -> None:
    """Let models take `attn_implementation="fastexp"`.

    >>> import fastexp.transformers, transformers
    >>> fastexp.transformers.register()
    >>> config = transformers.BertConfig(hidden_size=12, num_hidden_layers=1)
    >>> model = transformers.AutoModel.from_config(config, attn_implementation="fastexp")
    """
    AttentionInterface.register("fastexp", _compute_attention)
    AttentionMaskInterface.register("fastexp", make_mask)


def _compute_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> Any:
    """transformers' attention interface: (B, H, L, D) operands give ((B, Lq, H, Dv), None).

    `attention_mask` must include any sliding window.
    """
    if options.get("block_indices") is not None:
        raise NotImplementedError(
            'fastexp has no block-sparse attention; use "sdpa" for this model'
        )

    # Without a mask, a single query is the newest token, and several are the first ones.
    causal = False
    if attention_mask is None and query.shape[2] > 1:
        causal = is_causal_without_mask(module, is_causal)

    mask, bias = attention_mask, options.get("position_bias")
    window_options: dict[str, Any] = {}
    if mask is not None and mask.dtype == torch.bool:
        mask, window_options = get_compact_mask(mask, query, key)
    elif mask is not None:
        mask, bias = None, mask if bias is None else bias + mask
    softcap, sinks = options.get("softcap"), options.get("s_aux")
    sinks_by_query = options.get("sinks")
    # A mode must see the functions that stock attention calls.
    is_observed = has_observing_mode()
    if not (is_observed or options.get("output_attentions")) and sinks_by_query is None:
        arguments = {
            "q": query, "k": key, "v": value, "mask": mask, "bias": bias, "sinks": sinks,
            "causal": bool(causal), "scale": scaling, "softcap": softcap, **window_options,
        }  # fmt: skip
        if dropout:
            arguments["dropout_p"] = dropout
        result = try_attention(arguments, enable_gqa=True, layout=HEADS_LAST)
        if result is not None:
            return result, None

    options |= {"dropout": dropout, "scaling": scaling}
    if softcap is None and sinks is None and sinks_by_query is None:
        forward = sdpa_attention_forward
        if is_observed:
            forward = partial(call_through_modes, scaled_dot_product_attention, forward)
        return forward(module, query, key, value, attention_mask, is_causal=causal, **options)
    return _run_eager_attention(module, query, key, value, attention_mask, causal, options)


def _run_eager_attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None,
    causal: bool, options: dict[str, Any],
) -> Any:  # fmt: skip
    """Run the model's own attention, for a softcap or sinks. It needs an additive mask."""
    if causal:
        mask = query.new_ones((1, 1, query.shape[2], key.shape[2]), dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
    # A subclass may be defined in another module than the function.
    for base_class in type(module).__mro__:
        if forward := getattr(sys.modules[base_class.__module__], "eager_attention_forward", None):
            return forward(module, query, key, value, mask, **options)
    raise NotImplementedError(
        f'this call needs the eager attention of {type(module).__name__}; use "eager" for it'
    )
