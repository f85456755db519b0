"""Random attention problems, and the same problems in packed and paged form."""

import numpy as np

import fastexp
from support.arrays import draw_normal
from support.gradients import assert_gradients_match_reference


def draw_options(rng, batch_size, head_count, query_count, key_count, dtype):
    def draw_broadcastable_shape():
        shape = [
            size if rng.random() < 0.7 else 1
            for size in (batch_size, head_count, query_count, key_count)
        ]
        return shape[rng.integers(3) :]

    def draw_mask():
        shape = draw_broadcastable_shape()
        if rng.random() < 0.5:
            return rng.random(shape) < rng.choice([0.02, 0.5, 0.99])
        ends = np.sort(rng.integers(0, shape[-1] + 1, (2, *shape[:-1], 1)), axis=0)
        return (ends[0] <= np.arange(shape[-1])) & (np.arange(shape[-1]) < ends[1])

    def draw_bias():
        visible = draw_mask() | (rng.random() < 0.5)
        values = np.where(visible, 2 * rng.standard_normal(visible.shape), -np.inf)
        return values.astype([dtype, np.float32, np.float64][rng.integers(3)])

    generators = {
        "mask": draw_mask,
        "bias": draw_bias,
        "causal": lambda: True,
        "window": lambda: tuple(rng.choice([None, 0, 3, 40, 200], 2)),
        "kv_lengths": lambda: rng.integers(0, key_count + 1, batch_size),
        "scale": lambda: rng.choice([0, -0.3, 1, 0.01]),
        "softcap": lambda: rng.choice([0.5, 30]),
        "alibi_slopes": lambda: rng.random(head_count) / 4,
        "sinks": lambda: 3 * rng.standard_normal(head_count),
    }
    options = {name: generate() for name, generate in generators.items() if rng.random() < 0.3}
    options["q_offset"] = ["end", 0, rng.integers(-query_count, key_count + 3, batch_size)][
        rng.integers(3)
    ]
    return options


def draw_case(seed, dtype):
    rng = np.random.default_rng(seed)
    batch_size, kv_head_count, query_heads_per_kv_head = (
        rng.integers(1, 3),
        rng.integers(1, 3),
        rng.choice([1, 1, 2, 3, 4, 7]),
    )
    query_count = rng.choice(
        [1, 1, 2, rng.integers(1, 20), rng.integers(20, 130) // query_heads_per_kv_head]
    )
    key_count = rng.choice([rng.integers(1, 40), rng.integers(40, 300), 2400 // query_count])
    head_size, value_size = rng.choice([1, 5, 8, 16, 22], 2)
    operands = draw_normal(
        seed,
        dtype,
        (batch_size, kv_head_count * query_heads_per_kv_head, query_count, head_size),
        (batch_size, kv_head_count, key_count, head_size),
        (batch_size, kv_head_count, key_count, value_size),
    )
    return operands, draw_options(
        rng, batch_size, kv_head_count * query_heads_per_kv_head, query_count, key_count, dtype
    )


def draw_dropout_options(rng):
    if rng.random() < 0.6:
        return {}
    seed = int(rng.integers(2**64, dtype=np.uint64))
    return {"dropout_p": rng.choice([0, 0.1, 0.1, 0.5, 0.9, 1]), "dropout_seed": seed}


def draw_training_case(seed, dtype):
    """`draw_case`, sometimes with dropout, and with an operand that broadcasts over the batch."""
    operands, options = draw_case(seed, dtype)
    rng = np.random.default_rng([seed, 1])
    for index in rng.permutation(3)[: rng.choice([0, 0, 1, 2])]:
        operands[index] = operands[index][rng.choice([0, slice(1)])]
    return operands, options | draw_dropout_options(rng)


def pack_sequences(sequences):
    """(heads, length, size) arrays end to end as (total, heads, size), and their cu_seqlens."""
    starts = np.cumsum([0, *(x.shape[1] for x in sequences)])
    return np.concatenate([x.swapaxes(0, 1) for x in sequences]), starts


def build_paged_cache(rng, k, v, lengths, page_size):
    """k_pages, v_pages and block_table in shuffled order, with NaN or -1 in every unused entry."""
    batch_size, head_count, key_count, _ = k.shape
    pages_per_sequence = -(-key_count // page_size)
    table = rng.permutation(batch_size * pages_per_sequence).reshape(batch_size, pages_per_sequence)
    is_used = (
        np.arange(pages_per_sequence * page_size) < np.broadcast_to(lengths, batch_size)[:, None]
    )
    sequence, key = is_used.nonzero()
    pools = []
    for x in (k, v):
        pages = np.full((table.size, head_count, page_size, x.shape[-1]), np.nan, x.dtype)
        pages[table[sequence, key // page_size], :, key % page_size] = x[sequence, :, key]
        pools.append(pages)
    return *pools, np.where(is_used[:, ::page_size], table, -1)


def pad_options_to_pages(options, key_count, page_size):
    """The options, with `mask` and `bias` extended to the end of the last page."""
    padded = dict(options)
    for name in {"mask", "bias"} & set(options):
        if (x := options[name]).shape[-1] == key_count:
            padded[name] = np.concatenate(
                [x, np.ones((*x.shape[:-1], -key_count % page_size), x.dtype)], -1
            )
    return padded


def get_sequence_options(options, index):
    return options | {
        name: options[name][index]
        for name in ("q_offset", "kv_lengths")
        if np.ndim(options.get(name))
    }


def assert_packed_gradients_match_reference(gradients, arguments, options):
    """`arguments` are the positional ones of attention_varlen_backward."""
    dout, q, k, v, out, lse, q_starts, k_starts = arguments
    for index in range(len(q_starts) - 1):
        queries, keys = (slice(*starts[index : index + 2]) for starts in (q_starts, k_starts))
        dq, *per_query = (x[queries].swapaxes(0, 1) for x in (gradients.dq, dout, q, out, lse))
        dk, dv, *per_key = (x[keys].swapaxes(0, 1) for x in (gradients.dk, gradients.dv, k, v))
        assert_gradients_match_reference(
            fastexp.AttentionGradients(dq, dk, dv, None, None),
            *per_query[:2],
            *per_key,
            *per_query[2:],
            omitted={"dsinks"},  # a sum over the sequences
            first_batch_index=index,
            **get_sequence_options({"q_offset": "end"} | options, index),
        )


def compute_partial_results(rng, part_count, operands, options):
    """The outs and lses over `part_count` random, disjoint sets of keys."""
    part_indices = rng.integers(part_count, size=operands[1].shape[-2])
    parts = []
    for part in range(part_count):
        part_options = options | {"mask": options.get("mask", True) & (part_indices == part)}
        part_options["sinks"] = None if part else options.get("sinks")
        parts.append(fastexp.attention(*operands, return_lse=True, **part_options))
    return zip(*parts, strict=True)
