"""fastexp.dask.attention against the float64 reference, and the ufuncs on array containers."""

import inspect
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fastexp
from attention.cases import draw_case
from fastexp._attention.api import compute_partial_attention
from support.arrays import BFLOAT16, TYPES, draw_normal
from support.attention import assert_matches_reference
from support.processes import run_command
from support.requirements import require_module

dask = require_module("dask")
da = require_module("dask.array")
adapter = require_module("fastexp.dask")

UFUNCS = [f for f in (getattr(fastexp, name) for name in fastexp.__all__) if type(f) is np.ufunc]


@pytest.fixture(autouse=True)
def use_synchronous_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


def chunk_randomly(rng, x):
    if rng.random() < 0.2:
        return x
    boundaries = [np.sort(rng.integers(0, n + 1, rng.integers(3))) for n in x.shape]
    sizes = [
        np.diff([0, *offsets, n]).tolist() for offsets, n in zip(boundaries, x.shape, strict=True)
    ]
    return da.from_array(x, tuple(map(tuple, sizes)))


@settings(max_examples=60)
@example(517, np.float32)  # Dask would rechunk its bias in two steps
@given(st.integers(0, 2**32), st.sampled_from(TYPES))
def test_any_options_in_any_chunks(seed, dtype):
    rng = np.random.default_rng(seed)
    (q, k, v), options = draw_case(seed, dtype)
    if rng.random() < 0.2:
        k, v = k[0], v[:1]
    lazy = options | {n: chunk_randomly(rng, options[n]) for n in ("mask", "bias") if n in options}
    operands = [chunk_randomly(rng, x) for x in (q, k, v)]
    lazy_results = adapter.attention(*operands, **lazy, return_lse=True)
    result = dask.compute(*lazy_results)
    assert [(x.shape, x.dtype) for x in lazy_results] == [(x.shape, x.dtype) for x in result]
    assert_matches_reference(result, q, k, v, **options)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_a_long_chain_of_blocks_does_not_drift(monkeypatch, dtype):
    monkeypatch.setattr(adapter._schedule, "TARGET_CHAIN_COUNT", 1)
    q, k, v = draw_normal(0, dtype, (3, 8), (1000, 8), (1000, 8))
    result = adapter.attention(q, da.from_array(k, (2, 8)), v, return_lse=True)
    assert_matches_reference(dask.compute(*result), q, k, v)


@pytest.mark.parametrize("empty", range(5))
def test_empty_axes(empty):
    batch_size, head_count, query_count, key_count, head_size = (
        0 if axis == empty else 4 for axis in range(5)
    )
    operands = draw_normal(
        0,
        np.float32,
        (batch_size, head_count, query_count, head_size),
        *[(batch_size, 2, key_count, head_size)] * 2,
    )
    result = adapter.attention(*(da.from_array(x, 2) for x in operands)).compute()
    np.testing.assert_array_equal(result, fastexp.attention(*operands), strict=True)


def test_results_computed_together_equal_those_computed_alone(monkeypatch):
    [x] = draw_normal(0, np.float32, (1, 8, 4))
    lazy = da.from_array(x, (1, 2, 4))
    lower = np.tri(8, dtype=bool)
    bias = np.where(lower, 0, -np.inf)
    variants = [
        {}, {"causal": True}, {"causal": True, "q_offset": 1}, {"window": (1, 1)},
        {"kv_lengths": 3}, {"scale": 2}, {"softcap": 1}, {"sinks": [1]}, {"alibi_slopes": [1]},
        {"mask": lower}, {"mask": lower.T}, {"mask": da.from_array(lower, 2)},
        {"mask": da.from_array(lower[None], (1, 2, 2))},
        {"bias": bias}, {"bias": bias.T}, {"bias": da.from_array(bias[None], (1, 2, 2))},
    ]  # fmt: skip
    results = []
    for chain_count in (1, 64):
        monkeypatch.setattr(adapter._schedule, "TARGET_CHAIN_COUNT", chain_count)
        results += [adapter.attention(lazy, lazy, lazy, return_lse=True, **o) for o in variants]

    # A key that two graphs share must be the same task, whichever graph Dask takes it from.
    dependencies = {}
    for out, _ in results:
        graph = dict(out.__dask_graph__())
        for key in graph:
            task_dependencies = dask.core.get_dependencies(graph, key)
            assert dependencies.setdefault(key, task_dependencies) == task_dependencies
    for result, options in zip(dask.compute(*results), variants * 2, strict=True):
        [computed] = dask.compute(options)
        assert_matches_reference(result, x, x, x, **computed)


def test_equal_calls_share_their_tasks():
    x = da.ones((8, 4), chunks=2)
    first, second = (adapter.attention(x, x, x, mask=np.tri(8, dtype=bool)) for _ in range(2))
    assert first.name == second.name


def test_downstream_operations():
    [x] = draw_normal(0, np.float32, (2, 8, 4))
    lazy = (da.from_array(x, 3) * 2)[:, 1:].rechunk(4)
    out, lse = adapter.attention(lazy, lazy, lazy, return_lse=True)
    first, first_lse = dask.compute(out, lse)
    assert_matches_reference((first, first_lse), *[2 * x[:, 1:]] * 3)
    np.testing.assert_array_equal((out[..., 0] + lse).compute(), first[..., 0] + first_lse)
    assert_matches_reference(
        adapter.attention(out, out, out).persist().compute(), first, first, first
    )


@pytest.mark.parametrize("key_chunk", [90, 7, 100])
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "bias",
    [np.float32(-1e9), np.finfo(np.float32).min, np.float32(3e38), -1e300, np.finfo(float).min],
)
def test_a_large_bias_does_not_weigh_chunks_equally(bias, dtype, key_chunk):
    q, k, v = np.zeros((1, 4), dtype), np.zeros((100, 4), dtype), np.arange(100).astype(dtype)
    out = adapter.attention(q, da.from_array(k, (key_chunk, 4)), v[:, None], bias=bias).compute()
    np.testing.assert_allclose(out.astype(float), 49.5, rtol=1e-6)


@pytest.mark.parametrize("key_chunk", [90, 7])
@pytest.mark.parametrize(
    ("element", "options", "expected"),
    [
        (2.0**15, {}, 49.5),
        (2.0**100, {}, 49.5),  # the scores overflow float32
        (2.0**100, {"scale": -1}, 49.5),
        (2.0**15, {"sinks": [2.0**30]}, 4950 / 101),
    ],
)
def test_large_scores_in_any_chunks(element, options, expected, key_chunk):
    k, v = np.full((100, 1), element, np.float32), np.arange(100, dtype=np.float32)[:, None]
    lazy = adapter.attention(k[:1], da.from_array(k, key_chunk), v, return_lse=True, **options)
    out, lse = dask.compute(*lazy)
    np.testing.assert_allclose(out, expected, rtol=1e-6)
    _, expected_lse = fastexp.attention(k[:1], k, v, return_lse=True, **options)
    np.testing.assert_allclose(lse, expected_lse, rtol=1e-6)


@pytest.mark.parametrize("key_chunk", [90, 7])
@pytest.mark.parametrize("levels", [(-1e300, -1e200), (1e300, 1e200), (-1e300, 0), (1e39, 3e38)])
def test_a_bias_beyond_the_float32_range_in_any_chunks(levels, key_chunk):
    k, v = np.zeros((100, 1), np.float32), np.arange(100, dtype=np.float32)[:, None]
    bias = np.where(np.arange(100) < 95, *levels)
    out = adapter.attention(k[:1], da.from_array(k, key_chunk), v, bias=bias).compute()
    np.testing.assert_allclose(out, fastexp.attention(k[:1], k, v, bias=bias), rtol=1e-6)


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("name", ["k", "v", "bias", "sinks"])
@pytest.mark.parametrize("kv_lengths", [0, 6])
def test_special_values_in_any_chunks(name, special, kv_lengths):
    shapes = {"q": (2, 1), "k": (6, 1), "v": (6, 2), "bias": (2, 6), "sinks": (1,)}
    arguments = {key: np.ones(shape, np.float32) for key, shape in shapes.items()}
    arguments[name].flat[-1] = special
    expected = fastexp.attention(**arguments, kv_lengths=kv_lengths, return_lse=True)
    for key_chunk in (1, 4, 6):
        lazy = arguments | {"k": da.from_array(arguments["k"], key_chunk)}
        results = dask.compute(*adapter.attention(**lazy, kv_lengths=kv_lengths, return_lse=True))
        for result, unchunked in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, unchunked, rtol=1e-6)


@pytest.mark.parametrize(("dtype", "large"), [(BFLOAT16, 256), (np.float16, 2048)])
def test_parts_are_not_rounded_to_16_bits(dtype, large):
    """The first chunk's mean, (large + 1) / 2, needs one more bit than dtype has."""
    k, v = np.zeros((4, 1), dtype), np.array([[large], [1], [-large], [0]], dtype)
    assert adapter.attention(k[:1], da.from_array(k, 2), v).compute() == 0.25


def test_parts_may_exceed_the_range_of_the_result_type():
    q, k, v = np.zeros((1, 1), np.float16), np.zeros((2, 1), np.float32), [[1e6, 1e6], [-1e6, 1e6]]
    out = adapter.attention(q, da.from_array(k, 1), np.float32(v)).compute()
    np.testing.assert_array_equal(out, np.float16([[0, np.inf]]), strict=True)


@pytest.mark.parametrize(
    ("options", "block_count"),
    [
        ({}, 16),
        ({"causal": True}, 10),
        ({"causal": True, "q_offset": -10}, 6),
        ({"causal": True, "window": (1, None)}, 7),
        ({"window": (0, 0)}, 4),
        ({"kv_lengths": 20}, 8),
        ({"kv_lengths": 0, "sinks": [2.0]}, 0),
        ({"mask": np.arange(40) > 29}, 4),
        ({"bias": np.where(np.eye(40), 1, -np.inf)}, 4),
    ],
)
def test_hidden_blocks_are_never_scheduled(monkeypatch, options, block_count):
    [x] = draw_normal(0, np.float32, (40, 4))
    lazy = da.from_array(x, (10, 4))
    result = adapter.attention(lazy, lazy, lazy, return_lse=True, **options)
    key_counts = []

    def record_call(q, k, v, **options):
        key_counts.append(k.shape[-2])
        return compute_partial_attention(q, k, v, **options)

    monkeypatch.setattr(adapter._tasks, "compute_partial_attention", record_call)
    assert_matches_reference(dask.compute(*result), x, x, x, **options)
    assert np.count_nonzero(key_counts) == block_count


def test_hidden_keys_are_never_loaded():
    def load(block, block_id):
        assert block_id[0] >= 8
        return block

    kv = da.ones((100, 4), chunks=(10, 4)).map_blocks(load, meta=np.ones((0, 0)))
    result = adapter.attention(np.ones((1, 4)), kv, kv, window=(19, 0), q_offset="end")
    np.testing.assert_allclose(result.compute(), 1)


def measure_peak_bytes(function):
    """The result of `function`, and the most memory that it held."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def count_executed_lines(function):
    line_count = 0

    def trace(frame, event, argument):
        nonlocal line_count
        line_count += event == "line"
        return trace

    previous_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous_trace)
    return line_count


LINEAR_GRAPH_OPTIONS = {
    "window": lambda n: {"window": (2, 0)},
    "kv_lengths": lambda n: {"kv_lengths": 3},
    "distant windows": lambda n: {"window": (2, 0), "q_offset": [0, n // 2]},
    "key mask": lambda n: {"mask": np.arange(n) < 3, "causal": True},
    "query mask": lambda n: {"mask": np.arange(n)[:, None] < 3},
    "mask and bias": lambda n: {"mask": np.arange(n) < 3, "bias": np.zeros(n)},
    "dense mask": lambda n: {"mask": np.ones((n, n), bool), "window": (2, 0)},
    "Dask mask": lambda n: {"mask": da.ones((n, n), dtype=bool, chunks=-1), "window": (2, 0)},
}


@pytest.mark.parametrize("case", LINEAR_GRAPH_OPTIONS)
def test_graph_construction_is_linear_in_the_task_count(case):
    def count_lines(length):
        x, options = da.ones((2, 1, length, 4), chunks=2), LINEAR_GRAPH_OPTIONS[case](length)
        return count_executed_lines(lambda: adapter.attention(x, x, x, **options))

    count_lines(8)  # Dask imports modules on first use
    assert count_lines(1024) < 4.2 * count_lines(256)


def test_sequences_with_distant_windows_skip_the_blocks_between():
    def load(block, block_id):
        assert block_id[0] in (0, 1, 8)
        return block

    q, kv = draw_normal(0, np.float32, (4, 1, 1, 4), (100, 4))
    lazy = da.from_array(kv, (10, 4)).map_blocks(load, meta=kv[:0])
    options = {"window": (3, 0), "q_offset": [85, 11, 5, -1]}
    result = adapter.attention(q, lazy, lazy, **options).compute()
    assert_matches_reference(result, q, kv, kv, **options)


@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "bias"])
@pytest.mark.parametrize("storage", ["memmap", "broadcast", "contiguous", "strided"])
def test_numpy_operands_are_not_copied(tmp_path, storage, name):
    shape, dtype = (2048, 2048), bool if name == "mask" else np.float32
    x = {
        "memmap": lambda: np.memmap(tmp_path / "operand", dtype, "w+", shape=shape),
        "broadcast": lambda: np.broadcast_to(np.ones(2048, dtype), shape),
        "contiguous": lambda: np.ones(shape, dtype),
        "strided": lambda: np.ones((*shape, 2), dtype)[..., 0],
    }[storage]()
    arguments = dict.fromkeys("qkv", da.ones(shape, chunks=-1)) | {name: x}
    adapter.attention(**arguments)  # Dask imports modules on first use
    _, peak = measure_peak_bytes(lambda: adapter.attention(**arguments))
    assert peak < x.nbytes / 8


def test_memmap_operands_are_read_only_by_tasks(monkeypatch, tmp_path):
    q, k = draw_normal(0, np.float32, (6, 4), (6, 4))
    mapped = np.memmap(tmp_path / "k", k.dtype, "w+", shape=k.shape)
    hashed, hash_buffer = [], dask.tokenize.hash_buffer_hex
    monkeypatch.setattr(
        dask.tokenize, "hash_buffer_hex", lambda x: hashed.append(x) or hash_buffer(x)
    )
    result = adapter.attention(q, mapped, mapped, causal=True)
    monkeypatch.undo()
    is_hashed = {
        name: any(isinstance(x, np.ndarray) and np.shares_memory(x, operand) for x in hashed)
        for name, operand in (("q", q), ("k", mapped))
    }
    assert is_hashed == {"q": True, "k": False}
    mapped[:] = k
    assert_matches_reference(result.compute(), q, k, k, causal=True)


def test_broadcast_operands_are_not_expanded_by_pickling():
    q, k = draw_normal(0, np.float32, (64, 1, 1, 64), (256, 64))
    kv = np.broadcast_to(k, (64, 1, 256, 64))
    result = adapter.attention(da.from_array(q, (8, 1, 1, 64)), kv, kv)
    assert len(pickle.dumps(dict(result.__dask_graph__()))) < 3 * k.nbytes
    assert_matches_reference(result.compute(), q, kv, kv)


def test_the_signature_matches_numpy_attention():
    expected = dict(inspect.signature(fastexp.attention).parameters)
    del expected["out"], expected["dropout_p"], expected["dropout_seed"]
    assert dict(inspect.signature(adapter.attention).parameters) == expected


def test_memory_follows_the_chunks_and_not_the_length():
    q = np.ones((256, 64), np.float32)
    k, v = da.random.default_rng(0).random((2, 256 * 512, 64), np.float32, chunks=(1, 512, 64))
    result = adapter.attention(q, k, v)
    mean, peak = measure_peak_bytes(lambda: result.compute().mean())
    assert abs(mean - 0.5) < 0.01
    assert peak < (k.nbytes + v.nbytes) / 8


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": np.ones((9, 5))}, ValueError, "k has head size 5"),
        ({"q": np.ones((2, 4)), "causal": True}, ValueError, "q_offset"),
        ({"mask": np.ones(9)}, TypeError, "bias"),
        ({"bias": np.ones(9, int)}, TypeError, "mask"),
        ({"bias": da.ones(9, dtype=np.uint8, chunks=3)}, TypeError, "mask"),
        ({"kv_lengths": 10}, ValueError, "kv_lengths"),
        ({"v": np.ones((9, 4), complex)}, TypeError, "v must be real"),
        ({"v": None}, TypeError, "v must be real"),
    ],
)
def test_invalid_arguments_are_refused_before_computing(options, error, message):
    x = da.ones((9, 4), chunks=3).map_blocks(lambda _: 1 / 0, meta=np.ones((0, 0)))
    with pytest.raises(error, match=message):
        adapter.attention(**{"q": x, "k": x, "v": x} | options)


def test_chunks_of_unknown_size_are_refused():
    x = da.ones((9, 4))
    with pytest.raises(ValueError, match="v has chunks of unknown size"):
        adapter.attention(x, x, x[da.ones(9) > 0])


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "bias", "sinks", "kv_lengths"])
def test_masked_arrays_are_refused(name, lazy):
    x = np.ones((1, 1, 4, 4))
    arguments = {
        "q": x,
        "k": x,
        "v": x,
        "mask": x > 0,
        "bias": x,
        "sinks": [0.0],
        "kv_lengths": [4],
    }
    masked = np.ma.array(arguments[name], mask=True)
    arguments[name] = da.from_array(masked, 2, asarray=False) if lazy else masked
    with pytest.raises(TypeError, match=rf"{name}\b.*\bmask\b"):
        adapter.attention(**arguments).compute()


def test_masked_chunks_with_no_masked_element_are_accepted():
    x = da.from_array(np.ma.array(np.ones((4, 4)), mask=False), 2, asarray=False)
    np.testing.assert_allclose(adapter.attention(x, x, x).compute(), 1)


def test_query_planning():
    """Dask reads the setting once, on import, so these tests run again in a new process."""
    selection = (
        "any_options or together or hidden or empty_axes or large_bias or downstream or operands"
    )
    command = [sys.executable, "-m", "pytest", "-qx", __file__, "-k", selection]
    run_command(*command, env={"DASK_ARRAY__QUERY_PLANNING": "True"})


def test_a_cluster_of_processes():
    distributed = require_module("distributed")
    q, k, v = draw_normal(0, np.float32, (2, 4, 150, 16), *[(2, 2, 400, 16)] * 2)
    options = {"causal": True, "q_offset": "end", "kv_lengths": [400, 230], "sinks": [0, 1, 2, 3]}
    lazy = [da.from_array(x, (1, 2, 100, 16)) for x in (q, k, v)]
    lazy_results = adapter.attention(*lazy, return_lse=True, **options)
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with cluster, distributed.Client(cluster) as client:
        assert_matches_reference(dask.compute(*lazy_results, scheduler=client), q, k, v, **options)
        mapped = client.gather(client.compute([f(lazy[0]) for f in UFUNCS]))
    for ufunc, result in zip(UFUNCS, mapped, strict=True):
        np.testing.assert_array_equal(result, ufunc(q), strict=True)


@pytest.mark.parametrize("ufunc", UFUNCS)
def test_ufuncs_keep_the_container(ufunc):
    pandas, xarray = require_module("pandas"), require_module("xarray")
    [x] = draw_normal(0, np.float32, (4, 3))
    lazy = da.from_array(x, 2)
    for container in (lazy, xarray.DataArray(x), xarray.DataArray(lazy), pandas.DataFrame(x)):
        result = ufunc(container)
        assert type(result) is type(container)
        assert dask.is_dask_collection(result) == dask.is_dask_collection(container)
        np.testing.assert_array_equal(np.asarray(result), ufunc(x), strict=True)
    series = pandas.Series([0.5, None], ["a", "b"], dtype="Float32")
    expected = pandas.Series([ufunc(np.float32(0.5)), None], ["a", "b"], dtype="Float32")
    pandas.testing.assert_series_equal(ufunc(series), expected)
    assert pickle.loads(pickle.dumps(ufunc)) is ufunc


def test_an_infinite_sink_gives_a_zero_result():
    x = da.ones((1, 6, 4), chunks=(1, 2, 4))
    assert (adapter.attention(x, x, x, sinks=[np.inf]).compute() == 0).all()


def test_later_edits_of_the_options_change_nothing():
    [x] = draw_normal(0, np.float64, (6, 2))
    options = {
        "window": [1, 1],
        "scale": np.array(2.0),
        "softcap": np.array(3.0),
        "sinks": np.ones(1),
    }
    expected = fastexp.attention(x, x, x, **options)
    lazy = adapter.attention(x, da.from_array(x, chunks=2), x, **options)
    options["window"][0] = 3
    for name in ("scale", "softcap", "sinks"):
        options[name] += 1
    np.testing.assert_allclose(lazy.compute(), expected, rtol=1e-12)
