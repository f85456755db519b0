"""The fuzzer's cases for attention in its three forms, and for merge_attention."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import fastexp
from attention import cases
from harness.references.attention import compute_reference
from support.attention import assert_matches_reference
from support.layouts import copy_to_guard_page, to_native_byte_order


def draw_sizes(generator):
    """Sizes of the batch, KV heads, query heads per KV head, queries, keys, head and value."""
    if generator.draw_bool(0.02):  # large enough for precision="fast"
        return [
            1,
            1,
            *(generator.randint(*r) for r in [(1, 2), (64, 70), (48, 140), (32, 50), (32, 50)]),
        ]
    limits, budget = [3, 3, 20, 150, 300, 140, 140], 30_000
    if generator.draw_bool(0.015):  # split-KV, on several threads
        return [
            generator.draw_size(2),
            1,
            generator.draw_size(3),
            generator.draw_size(5),
            generator.randint(1000, 5000),
            4,
            generator.draw_size(9),
        ]
    drawn = [generator.draw_size(limit) for limit in limits]
    while np.prod(drawn[:5]) * (drawn[5] + drawn[6] + 20) > 4 * budget:
        axis = generator.randrange(7)
        drawn[axis] = (drawn[axis] + 1) // 2
    return drawn


def draw_problem(generator):
    (
        batch_size,
        kv_head_count,
        query_heads_per_kv_head,
        query_count,
        key_count,
        head_size,
        value_size,
    ) = draw_sizes(generator)
    types = (
        [generator.draw_dtype()] * 3
        if generator.draw_bool(0.85)
        else [generator.draw_dtype() for _ in range(3)]
    )
    scales = [generator.choice([1, 1, 1, 0, 0.01, 6]) for _ in range(3)]
    is_extreme = generator.draw_bool(0.08) and np.float16 not in types
    if is_extreme:
        scales = [10.0 ** generator.randint(-25, 25) for _ in range(3)]
    shapes = (
        (kv_head_count * query_heads_per_kv_head, query_count, head_size),
        (kv_head_count, key_count, head_size),
        (kv_head_count, key_count, value_size),
    )
    q, k, v = (
        generator.draw_values((batch_size, *s), t, x)
        for s, t, x in zip(shapes, types, scales, strict=True)
    )
    options = cases.draw_options(
        generator.rng,
        batch_size,
        kv_head_count * query_heads_per_kv_head,
        query_count,
        key_count,
        q.dtype,
    )
    if is_extreme:
        options["scale"] = 0.3 / (scales[0] * scales[1])
    if generator.draw_bool(0.15):
        generator.insert_special_values(v, [np.nan, np.inf, -np.inf])
    if generator.draw_bool(0.05):
        generator.insert_special_values(generator.choice([q, k]), [np.nan])
    return (q, k, v), options


def call_with_random_layouts(generator, function, operands, options, shape):
    """Calls with every array in a random layout, and sometimes with `out`."""
    copied_options = {name: generator.draw_layout(x) for name, x in options.items()}
    is_intact = None
    if generator.draw_bool(0.3):
        copied_options["out"], is_intact = generator.draw_out(shape, operands[0].dtype)
    out, lse = function(*map(generator.draw_layout, operands), **copied_options, return_lse=True)
    assert not is_intact or (out is copied_options["out"] and is_intact())
    return to_native_byte_order(out), lse


def get_result_shape(q, v):
    return (*q.shape[:-1], v.shape[-1])


def fuzz_dense(generator):
    (q, k, v), options = draw_problem(generator)
    options |= cases.draw_dropout_options(generator.rng)
    q, k, v = map(generator.broadcast_randomly, (q, k, v))
    if generator.draw_bool(0.1):
        k, v = k[0], v[:1]
    if generator.draw_bool(0.01):
        k, v, options = k[..., :0, :], v[..., :0, :], {"sinks": options.get("sinks")}
    result = call_with_random_layouts(
        generator, fastexp.attention, (q, k, v), options, get_result_shape(q, v)
    )
    assert_matches_reference(result, q, k, v, **options)
    if generator.draw_bool(0.2):
        fastexp.set_num_threads(generator.choice([1, 4]))
        contiguous_result = fastexp.attention(q.copy(), k.copy(), v.copy(), **options)
        assert np.array_equal(
            contiguous_result.astype(float), result[0].astype(float), equal_nan=True
        )
    if min(q.shape[-1], v.shape[-1]) >= 32:
        fast = options | {"precision": "fast"}
        out, _ = call_with_random_layouts(
            generator, fastexp.attention, (q, k, v), fast, get_result_shape(q, v)
        )
        assert_near_full_precision(out, result[0], *compute_reference(q, k, v, **options)[2:])


def assert_near_full_precision(fast, full, magnitude, score_magnitude):
    """As with TF32, a score errs in proportion to its terms, and so do the probabilities."""
    storage_info = ml_dtypes.finfo(full.dtype)
    fast, full = fast.astype(float), full.astype(float)
    finite = np.isfinite(full)
    assert np.array_equal(fast[~finite], full[~finite], equal_nan=True)
    error = np.linalg.norm(np.where(finite, fast, 0) - np.where(finite, full, 0), axis=-1)
    relative_bound = 2e-3 + float(storage_info.eps) + 2.0**-12 * score_magnitude
    absolute_bound = 12 * float(storage_info.smallest_subnormal)
    assert np.isfinite(fast[finite]).all()
    bound = (
        relative_bound * np.linalg.norm(np.where(finite, magnitude, 0), axis=-1) + absolute_bound
    )
    assert (error <= bound)[finite.any(axis=-1)].all()


def draw_packed_problem(generator):
    """Each operand's sequences, the positional arguments of attention_varlen, and its options."""
    operands, options = draw_problem(generator)
    options = {name: x for name, x in options.items() if name not in ("mask", "bias")}
    batch_size, _, query_count, _ = operands[0].shape
    counts = generator.rng.integers(
        0, [[query_count + 1], [operands[1].shape[2] + 1]], (2, batch_size)
    )
    if "kv_lengths" in options:
        options["kv_lengths"] = np.minimum(options["kv_lengths"], counts[1])
    sequences = [
        [x[i, :, :count] for i, count in enumerate(sequence_parts)]
        for x, sequence_parts in zip(operands, counts[[0, 1, 1]], strict=True)
    ]
    (q, q_starts), (k, k_starts), (v, _) = map(cases.pack_sequences, sequences)
    return sequences, (q, k, v, q_starts, k_starts), options


def fuzz_varlen(generator):
    sequences, arguments, options = draw_packed_problem(generator)
    q, _, v, q_starts, _ = arguments
    out, lse = call_with_random_layouts(
        generator, fastexp.attention_varlen, arguments, options, get_result_shape(q, v)
    )
    for i, sequence_parts in enumerate(zip(*sequences, strict=True)):
        rows = slice(*q_starts[i : i + 2])
        result = out[rows].swapaxes(0, 1), lse[rows].T
        assert_matches_reference(result, *sequence_parts, **cases.get_sequence_options(options, i))


def fuzz_paged(generator):
    (q, k, v), options = draw_problem(generator)
    page_size, lengths = generator.draw_size(200), options.pop("kv_lengths", k.shape[2])
    arguments = q, *cases.build_paged_cache(generator.rng, k, v, lengths, page_size), lengths
    padded = cases.pad_options_to_pages(options, k.shape[2], page_size)
    result = call_with_random_layouts(
        generator, fastexp.attention_paged, arguments, padded, get_result_shape(q, v)
    )
    assert_matches_reference(result, q, k, v, kv_lengths=lengths, **options)


def fuzz_merge(generator):
    operands, options = draw_problem(generator)
    parts = cases.compute_partial_results(generator.rng, generator.randint(1, 4), operands, options)
    result = fastexp.merge_attention(
        *([generator.draw_layout(x) for x in arrays] for arrays in parts)
    )
    assert_matches_reference(result, *operands, pass_count=2, **options)


def fuzz_invalid_attention(generator):
    dtype = generator.draw_dtype()
    q, k, v = (
        generator.draw_values(s, dtype, 1) for s in [(2, 2, 3, 4), (2, 1, 6, 4), (2, 1, 6, 2)]
    )
    options = dict(fastexp.attention.__kwdefaults__)
    del options["precision"], options["return_lse"], options["out"]
    options |= cases.draw_options(generator.rng, 2, 2, 3, 6, dtype) | {"dropout_seed": 1}
    arguments = {"q": q, "k": k, "v": v, "out": np.zeros(get_result_shape(q, v), dtype)} | options
    if generator.draw_bool(0.5):
        result = generator.corrupt_argument(fastexp.attention, arguments)
        del arguments["out"]
        if result is not None:  # the replacement was a valid argument
            assert_matches_reference(result, **arguments)
        return

    # Indices that pass validation must not reach the guard pages.
    lengths = generator.rng.integers(-1, 8, 2)
    if generator.draw_bool(0.5):
        table = generator.rng.integers(-1, 5, (2, 2))
        is_valid = ((lengths >= 0) & (lengths <= 6)).all()
        is_valid &= ((table >= 0) & (table < 4) | (lengths[:, None] <= [0, 3])).all()
        pages = (copy_to_guard_page(x.reshape(4, 1, 3, -1), "end") for x in (k, v))
        call = partial(fastexp.attention_paged, q, *pages, table, lengths)
    else:
        starts = [generator.choice([0, 0, 0, 1]), *lengths, generator.choice([6, 6, 6, 7])]
        is_valid = starts == sorted(starts) and starts[::3] == [0, 6]
        x = copy_to_guard_page(k[0].swapaxes(0, 1), "end")
        call = partial(
            fastexp.attention_varlen, x, x, x, *generator.sample([starts, [0, 1, 1, 6]], 2)
        )
    if is_valid:
        assert np.isfinite(call().astype(float)).all()
    else:
        with pytest.raises(ValueError, match=r"(block_table|kv_lengths|cu_seqlens_.)\[\d"):
            call()
