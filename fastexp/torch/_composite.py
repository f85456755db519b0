"""Attention's gradients from PyTorch's operations, which are differentiable and work under vmap.

Unlike the kernel, they store every score.
"""

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from ._call import Arguments, Gradients
from ._shapes import CONTIGUOUS, get_compute_dtype

KEEP_MASK_CHUNK_KEYS = 128


def compute_composite_gradients(
    arguments: Arguments, enable_gqa: bool, dout: Tensor, names: list[str]
) -> Gradients:
    """The gradients of the arguments in `names`. `dout` is (..., heads, queries, columns)."""
    create_graph = torch.is_grad_enabled()
    with torch.autocast("cpu", enabled=False):
        # The forward call ran outside any torch.func transform that encloses this one.
        with temporarily_clear_interpreter_stack(), torch.enable_grad():
            # The views keep the gradients separate where one tensor is several arguments.
            inputs = {name: arguments[name].view_as(arguments[name]) for name in names}
            out = _compute_attention(arguments | inputs, enable_gqa, dout.shape[:-1])
        gradients = torch.autograd.grad(out, list(inputs.values()), dout, create_graph=create_graph)
    return dict(zip(names, gradients, strict=True))


def _compute_attention(arguments: Arguments, enable_gqa: bool, row_shape: torch.Size) -> Tensor:
    dtype = get_compute_dtype(arguments["q"])
    q, k, v = (arguments[name].to(dtype) for name in "qkv")
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scale, key_count = arguments.get("scale"), k.shape[-2]
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else float(scale))
    scores = scores.expand(*row_shape, key_count)
    if softcap := arguments.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)
    if (bias := arguments.get("bias")) is not None:
        scores = scores + bias.to(dtype)
    scores = scores.where(_create_visible_mask(arguments), -torch.inf)
    if (sinks := arguments.get("sinks")) is not None:
        scores = torch.cat([scores, sinks.to(dtype)[:, None, None].expand(*row_shape, 1)], -1)
    probabilities = torch._safe_softmax(scores, -1)[..., :key_count]  # 0 in a fully masked row
    if dropout_p := arguments.get("dropout_p"):
        keep_mask = _compute_keep_mask(row_shape, key_count, dropout_p, arguments["dropout_seed"])
        probabilities = probabilities * keep_mask / (1 - dropout_p if dropout_p < 1 else 1)
    out: Tensor = probabilities @ v
    return out.to(arguments["q"].dtype)


def _create_visible_mask(arguments: Arguments) -> Tensor:
    """`mask`, `causal` and `window` as one bool mask."""
    q, k = arguments["q"], arguments["k"]
    visible: Tensor = q.new_ones((q.shape[-2], k.shape[-2]), dtype=torch.bool)
    q_offset = arguments.get("q_offset") or 0
    if arguments.get("causal"):
        visible = visible.tril(q_offset)
    if window := arguments.get("window"):
        visible = visible.triu(q_offset - window[0]).tril(q_offset + window[1])
    mask: Tensor | None = arguments.get("mask")
    return visible if mask is None else visible & mask


def _compute_keep_mask(
    row_shape: torch.Size, key_count: int, dropout_p: float, seed: Tensor
) -> Tensor:
    """Dropout's mask, (*row_shape, key_count). With v the identity, a dropped key's column is 0."""
    # The keys are visible one chunk at a time, since a whole identity would take cubic time.
    chunk_size = min(key_count, KEEP_MASK_CHUNK_KEYS)
    keys = torch.arange(key_count, device="cpu")
    v = (keys[:, None] % chunk_size == keys[:chunk_size]).float()
    q, k = v.new_zeros(*row_shape, 1), v.new_zeros(key_count, 1)
    chunks = []
    for first_key in range(0, key_count, chunk_size):
        out, _ = torch.ops.fastexp.attention_forward(
            (*row_shape, chunk_size), CONTIGUOUS, False, q, k, v,
            mask=(first_key <= keys) & (keys < first_key + chunk_size),
            dropout_p=dropout_p, dropout_seed=seed,
        )  # fmt: skip
        chunks.append(out != 0)
    return torch.cat(chunks, -1)[..., :key_count]
