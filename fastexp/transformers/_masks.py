"""Creates transformers' attention masks, in a format that the model and the kernel support."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import transformers
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from transformers import masking_utils as masks
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES
from transformers.utils.import_utils import is_tracing

from .._attention.arguments import UNBOUNDED
from ..torch._call import Arguments

# The mask formats, least efficient first. Any model can select "fastexp", including one that adds a
# float mask to its own scores, and one whose causal layers do not set `is_causal`.
ADDITIVE, BOOL, BOOL_OR_NONE = range(3)

# Layers that are never causal, although their `is_causal` is True or missing (which means True).
NON_CAUSAL_LAYERS = frozenset({
    "AlignTextSelfAttention", "ClapTextSelfAttention", "LayoutLMSelfAttention",
    "LightGlueAttention", "MarkupLMSelfAttention",
    "MllamaTextCrossAttention", "MllamaVisionAttention", "Phi4MultimodalAudioAttention",
    "Phi4MultimodalVisionAttention", "SplinterSelfAttention",
})  # fmt: skip


def make_mask(*, q_length: int, config: Any = None, **options: Any) -> Any:
    """The mask that "sdpa" would get: bool, or None if it is only causal.

    A model that supports only additive masks gets one. `options` are those of `masks.sdpa_mask`.
    """
    mask_format = _get_mask_format(config)
    if mask_format == ADDITIVE:
        return masks.eager_mask(q_length=q_length, **options)
    if mask_format == BOOL or _needs_explicit_causal_mask(config):
        options["allow_is_causal_skip"] = False
    mask_function = options.get("mask_function", masks.causal_mask_function)
    if mask_function is masks.bidirectional_mask_function:
        row = masks.sdpa_mask(q_length=1, **options | {"allow_is_causal_skip": False})
        return row if row is None else row.expand(-1, -1, q_length, -1)
    if is_tracing() or _len_torch_dispatch_stack() or q_length == 1:
        return masks.sdpa_mask(q_length=q_length, **options)

    # Models may read or edit a mask, so it stays dense, with its compact form attached.
    with torch.inference_mode(False):  # for a version counter
        mask = masks.sdpa_mask(q_length=q_length, **options)
    if (
        type(mask) is Tensor
        and mask.is_cpu
        and (window_bounds := _find_window_bounds(mask_function, options.get("local_size")))
    ):
        kv_offset, kv_length = options.get("kv_offset", 0), options["kv_length"]
        padding = masks.prepare_padding_mask(options.get("attention_mask"), kv_length, kv_offset)
        if padding is not None:
            padding = padding[:, None, None, kv_offset : kv_offset + kv_length]
            padding = None if padding.all() else padding.clone()
        q_offset = int(options.get("q_offset", 0) - kv_offset)
        window_options = {"q_offset": q_offset, "window": window_bounds}
        _get_base(mask).fastexp_compact_mask = (_describe_view(mask), padding, window_options)
    return mask


def _needs_explicit_causal_mask(config: Any) -> bool:
    # Layers that share keys may keep only the last queries, which a missing mask would put first.
    if getattr(config, "num_kv_shared_layers", None):
        return True
    # Gemma's layers then have is_causal=False, even where the model requests a causal mask.
    return getattr(config, "use_bidirectional_attention", None) in (True, "all")


def get_compact_mask(mask: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor | None, Arguments]:
    """The 4-D bool `mask` as a (B, 1, 1, Lk) padding mask, and `q_offset` and `window`.

    Returns (mask, {}) unless it comes from `make_mask`, is unmodified and fits the operands.
    """
    if torch.compiler.is_compiling():
        return mask, {}
    if compact_mask := getattr(_get_base(mask), "fastexp_compact_mask", None):
        view, padding, window_options = compact_mask
        if view == _describe_view(mask) and mask.shape[2:] == (query.shape[2], key.shape[2]):
            return padding, window_options
    return mask, {}


def _get_base(mask: Tensor) -> Any:
    """The tensor that holds the compact form, so that a full slice of `mask` keeps it."""
    return mask if mask._base is None else mask._base


def _describe_view(mask: Tensor) -> tuple[Any, ...]:
    return mask._version, mask.storage_offset(), mask.shape, mask.stride()


def _find_window_bounds(
    mask_function: Callable[..., Any], size: int | None
) -> tuple[int, int] | None:
    """(window_left, window_right) in keys, or None if `mask_function` is not a known window."""
    if mask_function is masks.causal_mask_function:
        return UNBOUNDED, 0
    if size is not None and 0 < size < UNBOUNDED:
        if _are_closures_equal(mask_function, masks.sliding_window_causal_mask_function(size)):
            return size - 1, 0
        if _are_closures_equal(
            mask_function, masks.sliding_window_bidirectional_mask_function(size)
        ):
            return size, size
    return None


def _are_closures_equal(actual: Any, expected: Any) -> bool:
    """Whether two closures have the same code and contents."""
    if type(actual) is not type(expected):
        return False
    if isinstance(expected, tuple):
        return len(actual) == len(expected) and all(
            map(_are_closures_equal, actual, expected, strict=True)
        )
    if callable(expected):
        contents = [
            tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (actual, expected)
        ]
        return actual.__code__ is expected.__code__ and _are_closures_equal(*contents)
    return bool(actual == expected)


def is_causal_without_mask(layer: Any, is_causal: bool | None) -> bool:
    """Whether a missing mask implies a causal one. In eager attention it masks no key."""
    if not (getattr(layer, "is_causal", True) if is_causal is None else is_causal):
        return False
    if getattr(layer, "is_cross_attention", False):
        return False
    if any(base.__name__ in NON_CAUSAL_LAYERS for base in type(layer).__mro__):
        return False
    if not hasattr(layer, "config"):
        return True
    return BOOL_OR_NONE in (
        _get_mask_format(layer.config),
        _get_mask_format_untraced(type(layer).__module__, ""),
    )


def _get_mask_format(config: Any) -> int:
    return int(
        _get_mask_format_untraced(type(config).__module__, getattr(config, "model_type", ""))
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _get_mask_format_untraced(module_name: str, model_type: str) -> int:
    return _find_module_mask_format(module_name, model_type)


@cache
def _find_module_mask_format(module_name: str, model_type: str) -> int:
    """The mask format for the model classes of `model_type`, or else for all in the module."""
    prefix = module_name.replace("configuration_", "modeling_")
    if prefix not in sys.modules and model_type in MODEL_MAPPING_NAMES:
        # This configuration uses a model class from another module.
        prefix = getattr(transformers, MODEL_MAPPING_NAMES[model_type]).__module__
    modules = [
        vars(module) for name, module in list(sys.modules.items()) if name.startswith(prefix)
    ]
    models: list[tuple[Any, dict[str, Any]]] = [
        (model, namespace)
        for namespace in modules
        for model in namespace.values()
        if isinstance(model, type)
        and issubclass(model, transformers.PreTrainedModel)
        and model.__module__ == namespace["__name__"]
    ]
    matching_models = [
        (model, namespace)
        for model, namespace in models
        if model_type and getattr(model.config_class, "model_type", None) == model_type
    ]
    return min(
        (_get_model_mask_format(*pair) for pair in matching_models or models), default=ADDITIVE
    )


def _get_model_mask_format(model: Any, namespace: dict[str, Any]) -> int:
    if "ALL_ATTENTION_FUNCTIONS" not in namespace:
        return ADDITIVE
    return BOOL_OR_NONE if model._supports_sdpa else BOOL if model._supports_flex_attn else ADDITIVE
