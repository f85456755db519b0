"""Random attention shapes, drawn from families of real models."""

import math
from collections.abc import Callable
from dataclasses import replace
from random import Random

from .attention import Shape

GROUPED_HEADS = [(32, 8), (28, 4), (24, 8), (16, 2), (14, 2), (12, 2), (9, 3), (8, 1), (12, 12)]
MAX_CACHE_ELEMENTS = 2**26


def _draw_log_uniform(rng: Random, low: int, high: int) -> int:
    """An integer in [low, high] whose logarithm is uniform."""
    return round(low * math.pow(high / low, rng.random()))


def _create_self_attention_shape(batch: int, heads: int, length: int, size: int) -> Shape:
    return Shape(batch, heads, heads, length, length, size)


def _draw_decoder(rng: Random, batch: int, queries: int, keys: int) -> Shape:
    heads, size = rng.choice(GROUPED_HEADS), rng.choice([64, 64, 96, 128, 128, 128, 256])
    return Shape(batch, *heads, queries, keys, size, causal=True)


def _draw_vision(rng: Random) -> Shape:
    length = rng.choice([7, 14, 16, 24, 27, 32, 37]) ** 2 + rng.choice([0, 1, 5])
    return _create_self_attention_shape(
        _draw_log_uniform(rng, 1, 8), rng.choice([3, 6, 12, 16]), length, rng.choice([64, 72, 80])
    )


def _draw_image_windows(rng: Random) -> Shape:
    length = rng.choice([7, 8, 12, 14]) ** 2
    return _create_self_attention_shape(
        _draw_log_uniform(rng, 4, 256), rng.choice([3, 4, 6, 12]), length, rng.choice([32, 64])
    )


def _draw_sliding_window(rng: Random) -> Shape:
    length = _draw_log_uniform(rng, 768, 2048)
    return replace(_draw_decoder(rng, 1, length, length), window=rng.choice([64, 128, 256, 512]))


def _draw_cross(rng: Random) -> Shape:
    heads, queries = rng.choice([5, 8, 10, 20]), rng.choice([16, 24, 32, 48, 64]) ** 2
    keys = rng.choice([77, _draw_log_uniform(rng, 4, 256)])
    return Shape(rng.randint(1, 2), heads, heads, queries, keys, rng.choice([40, 64, 80, 160]))


def _draw_tiny_heads(rng: Random) -> Shape:
    heads, size = rng.choice([4, 8, 16, 32, 64]), rng.choice([8, 16, 24, 32])
    return _create_self_attention_shape(
        _draw_log_uniform(rng, 1, 128), heads, _draw_log_uniform(rng, 4, 128), size
    )


def _draw_short_prompt(rng: Random) -> Shape:
    length = _draw_log_uniform(rng, 4, 256)
    return _draw_decoder(rng, _draw_log_uniform(rng, 1, 4), length, length)


def _draw_prefill(rng: Random) -> Shape:
    length = _draw_log_uniform(rng, 384, 2048)
    return _draw_decoder(rng, 1, length, length)


def _draw_odd_sizes(rng: Random) -> Shape:
    kv_heads, length = rng.randint(1, 5), _draw_log_uniform(rng, 30, 1000)
    heads, size = kv_heads * rng.choice([1, 3, 5, 6, 7]), rng.randint(17, 200)
    return Shape(1, heads, kv_heads, length, length, size, causal=rng.random() < 0.5)


def _draw_decode(rng: Random) -> Shape:
    return _draw_decoder(rng, 1, 1, _draw_log_uniform(rng, 32, 32768))


def _draw_batched_decode(rng: Random) -> Shape:
    return _draw_decoder(rng, _draw_log_uniform(rng, 2, 64), 1, _draw_log_uniform(rng, 128, 4096))


def _draw_speculative(rng: Random) -> Shape:
    return _draw_decoder(
        rng, _draw_log_uniform(rng, 1, 8), rng.randint(2, 8), _draw_log_uniform(rng, 256, 8192)
    )


def _draw_chunked_prefill(rng: Random) -> Shape:
    return _draw_decoder(
        rng, 1, rng.choice([32, 64, 128, 256, 512]), _draw_log_uniform(rng, 768, 8192)
    )


def _draw_latent(rng: Random) -> Shape:
    batch, heads, keys = (
        _draw_log_uniform(rng, 1, 8),
        rng.choice([16, 32, 128]),
        _draw_log_uniform(rng, 256, 8192),
    )
    return Shape(batch, heads, 1, rng.choice([1, 1, 2]), keys, 576, 512, causal=True)


FAMILIES: dict[str, Callable[[Random], Shape]] = {
    family.__name__.removeprefix("_draw_").replace("_", "-"): family
    for family in (
        _draw_vision,
        _draw_image_windows,
        _draw_sliding_window,
        _draw_cross,
        _draw_tiny_heads,
        _draw_short_prompt,
        _draw_prefill,
        _draw_odd_sizes,
        _draw_decode,
        _draw_batched_decode,
        _draw_speculative,
        _draw_chunked_prefill,
        _draw_latent,
    )
}


def draw_shape(family: str, rng: Random, max_flops: float) -> Shape:
    """A shape with at most `max_flops`. Half of those with Lq >= Lk have the BLHD layout."""
    for _ in range(10_000):
        shape = FAMILIES[family](rng)
        if shape.flops <= max_flops and shape.cache_elements <= MAX_CACHE_ELEMENTS:
            # A decoder's KV cache is always (B, H, L, D).
            return replace(shape, transposed=shape.queries >= shape.keys and rng.random() < 0.5)
    raise ValueError(f"no {family} shape has as few as {max_flops:g} FLOPs")
