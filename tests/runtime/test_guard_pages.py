"""No kernel touches a byte outside its arrays. Masked vector loads escape the sanitizers, so here
each array lies against a page that faults: a stray access ends the run with a traceback."""

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import fastexp
from attention.cases import build_paged_cache, pack_sequences
from support.arrays import BFLOAT16, TYPES, assert_same_bits, draw_normal
from support.guard_allocator import guard_allocations
from support.layouts import allocate_at_guard_page, copy_to_guard_page

pytestmark = pytest.mark.usefixtures("backend")
every_type = pytest.mark.parametrize("dtype", TYPES)

UFUNCS = [f for f in vars(fastexp).values() if isinstance(f, np.ufunc)]


def generate_guard_copiers(side):
    """Reversed axes bring other rows and columns to the edge."""
    yield lambda x: copy_to_guard_page(x, side)
    yield lambda x: np.flip(copy_to_guard_page(np.flip(x), side))


def assert_no_stray_access(function, *arguments, **options):
    """With every array at a guard, even those that the call makes, the result is unchanged."""
    expected = function(*arguments, **options)
    for side in ("start", "end"):
        for copy_array in generate_guard_copiers(side):

            def guard_argument(x, copy_array=copy_array):
                return copy_array(x) if isinstance(x, np.ndarray) and x.ndim else x

            guarded_arguments = (
                [guard_argument(x) for x in arguments],
                {n: guard_argument(x) for n, x in options.items()},
            )
            with guard_allocations(side) as allocations:
                results = function(*guarded_arguments[0], **guarded_arguments[1])
            pairs = (
                [pair for pair in zip(results, expected, strict=True) if pair[1] is not None]
                if isinstance(results, tuple)
                else [(results, expected)]
            )
            for result, expected_result in pairs:
                assert_same_bits(result, expected_result)
                if result.ndim and result is not guarded_arguments[1].get("out"):
                    # Equal bounds, since padding would separate the result from the guard.
                    assert byte_bounds(result) in map(byte_bounds, allocations), "not at a guard"


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize(
    ("in_type", "out_type"),
    [*((t, t) for t in TYPES), (np.float32, np.float16), (np.float32, BFLOAT16)],
)
def test_ufuncs(in_type, out_type, side):
    max_length = 70_001
    x = copy_to_guard_page(*draw_normal(0, in_type, max_length), side)
    out = allocate_at_guard_page(x.shape, out_type, side)
    fastexp.set_num_threads(2)
    for function in UFUNCS:
        # Only max_length is threaded; one function is enough for that.
        edge_length = max_length if function is fastexp.exp else 600
        edge = slice(edge_length) if side == "start" else slice(-edge_length, None)
        expected = function(x[edge].copy(), dtype=out_type)
        for length in (*range(1, 66), 129, 143, 513, edge_length):
            part = slice(length) if side == "start" else slice(-length, None)
            for step in (1, -1) if length % 16 == 1 else (1,):
                function(x[part][::step], out=out[part][::step])
                assert_same_bits(out[part], expected[part])


@every_type
def test_reductions(dtype):
    fastexp.set_num_threads(2)
    rows = [((length,), 0) for length in range(1, 66)]
    matrices = [(shape, axis) for shape in [(2, 3), (17, 5), (19, 67)] for axis in (0, 1)]
    for shape, axis in [*rows, *matrices, ((33_001,), 0)]:
        x, b = draw_normal(0, dtype, shape, shape)
        assert_no_stray_access(fastexp.softmax, x, axis, out=np.empty_like(x))
        assert_no_stray_access(fastexp.log_softmax, x, axis, out=np.empty_like(x))
        assert_no_stray_access(fastexp.softmax, x, axis)
        assert_no_stray_access(fastexp.log_softmax, x, axis)
        assert_no_stray_access(fastexp.logsumexp, x, axis)
        if x.ndim > 1 or len(x) % 8 == 1:
            assert_no_stray_access(fastexp.logsumexp, x, axis, b, keepdims=True, return_sign=True)


# Queries, keys, head size and value size: on both sides of the vectors, tiles and blocks.
SIZES = [
    (1, 1, 1, 1),
    (1, 33, 7, 17),
    (2, 65, 18, 3),
    (3, 9, 33, 65),
    (7, 31, 16, 8),
    (9, 1, 2, 1),
    (17, 129, 6, 9),
    (33, 35, 17, 16),
    (50, 7, 34, 33),
    (65, 49, 33, 35),  # large enough for precision="fast"
]


@every_type
def test_attention(dtype):
    for query_count, key_count, head_size, value_size in SIZES:
        q, k, v = draw_normal(
            1, dtype, (query_count, head_size), (key_count, head_size), (key_count, value_size)
        )
        assert_no_stray_access(fastexp.attention, q, k, v, return_lse=True)
    assert_no_stray_access(fastexp.attention, q, k, v, precision="fast")


@every_type
def test_attention_options(dtype):
    rng = np.random.default_rng(2)
    for query_count, key_count in [(1, 5), (1, 31), (2, 32), (3, 67), (9, 33), (10, 131)]:
        q, k, v, bias, per_head = draw_normal(
            2,
            dtype,
            (2, query_count, 4),
            (1, key_count, 4),
            (1, key_count, 3),
            (query_count, key_count),
            2,
        )
        mask = rng.random((query_count, key_count)) < 0.7
        bias[0, : key_count // 2] = bias[-1, key_count // 2 + 1 :] = -np.inf
        assert_no_stray_access(
            fastexp.attention, q, k, v, mask=mask, sinks=per_head.astype(np.float64)
        )
        assert_no_stray_access(
            fastexp.attention, q, k, v, bias=bias, causal=True, q_offset="end", softcap=5,
            alibi_slopes=per_head.astype(np.float64),
        )  # fmt: skip


@every_type
@pytest.mark.parametrize("query_count", [1, 17])
def test_attention_nonfinite_recomputation_and_mixed_types(dtype, query_count):
    q, k, v = draw_normal(3, dtype, (query_count, 6), (37, 6), (37, 5))
    v[-1, -1] = np.inf
    assert_no_stray_access(fastexp.attention, q, k, v, return_lse=True)
    assert_no_stray_access(fastexp.attention, q.astype(np.float32), k, v, bias=np.zeros(37))


@every_type
def test_attention_with_split_kv(dtype):
    fastexp.set_num_threads(2)
    assert_no_stray_access(
        fastexp.attention, *draw_normal(4, dtype, (1, 18), (5121, 18), (5121, 19))
    )


@every_type
def test_packed_and_paged(dtype):
    q, q_starts = pack_sequences(draw_normal(5, dtype, (2, 9, 6), (2, 0, 6), (2, 1, 6)))
    k, k_starts = pack_sequences(draw_normal(6, dtype, (1, 5, 6), (1, 3, 6), (1, 13, 6)))
    assert_no_stray_access(
        fastexp.attention_varlen, q, k, k, q_starts, k_starts, causal=True, return_lse=True
    )

    for query_count in (1, 9):
        q, k, v = draw_normal(7, dtype, (2, 2, query_count, 6), (2, 1, 15, 6), (2, 1, 15, 3))
        for page_size in (1, 5):
            cache = build_paged_cache(np.random.default_rng(7), k, v, 15, page_size)
            assert_no_stray_access(
                fastexp.attention_paged, q, *cache, np.array([15, 15]), return_lse=True
            )


def assert_no_stray_access_in_training(q, k, v, **options):
    assert_no_stray_access(fastexp.attention, q, k, v, **options)
    out, lse = fastexp.attention(q, k, v, return_lse=True, **options)
    assert_no_stray_access(
        fastexp.attention_backward, out, q, k, v, out, lse, return_dbias=True, **options
    )


@every_type
def test_attention_backward(dtype):
    for query_count, key_count, head_size, value_size in SIZES:
        shapes = (query_count, head_size), (key_count, head_size), (key_count, value_size)
        assert_no_stray_access_in_training(
            *draw_normal(8, dtype, *shapes), dropout_p=query_count % 2 / 4, dropout_seed=0
        )


@every_type
def test_attention_backward_options(dtype):
    for query_count, key_count in [(1, 5), (9, 33), (10, 131)]:
        shapes = (2, query_count, 4), (1, key_count, 4), (1, key_count, 3), (query_count, key_count)
        q, k, v, bias, sinks = draw_normal(9, dtype, *shapes, 2)
        assert_no_stray_access_in_training(q, k, v, bias=bias, mask=bias > -1, sinks=sinks)
        # An lse over 256 makes the kernel renormalize the row.
        assert_no_stray_access_in_training(
            q, k, v, bias=bias[0] + dtype(300), softcap=5, causal=True, q_offset="end"
        )

    q, k = draw_normal(10, dtype, (10, 2, 6), (21, 1, 6))
    starts = np.array([0, 9, 9, 10]), np.array([0, 5, 8, 21])
    out, lse = fastexp.attention_varlen(q, k, k, *starts, return_lse=True)
    assert_no_stray_access(fastexp.attention_varlen_backward, out, q, k, k, out, lse, *starts)
