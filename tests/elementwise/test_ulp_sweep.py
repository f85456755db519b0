"""The error sweep passes on every back end, and would not pass a wrong result."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import fastexp
import ulp_sweep
from harness.references import elementwise as references

FLOAT32 = np.dtype(np.float32)


def test_strided_sweep_passes_on_every_backend(tmp_path):
    results, plot = tmp_path / "sweep.json", tmp_path / "sweep.svg"
    options = ["--backend", "all", "--stride", "1021"]
    command = [sys.executable, ulp_sweep.__file__, *options, "--json", results, "--plot", plot]
    subprocess.run(command, check=True)

    records = json.loads(results.read_text())["records"]
    assert {record["backend"] for record in records} == set(fastexp.backends())
    assert {record["function"].split()[0] for record in records} == set(references.FUNCTIONS)
    assert all(0 < record["error"] <= record["bound"] for record in records)
    assert plot.stat().st_size > 0


def compute_rounded_reference(backend, name, x, result_type):
    return references.compute_reference(name, x).astype(result_type)


def test_one_wrong_result_fails_the_sweep_and_is_named(monkeypatch):
    def evaluate(backend, name, x, result_type):
        result = compute_rounded_reference(backend, name, x, result_type)
        if result_type == np.float16 == x.dtype:
            result[x == 2.5] *= 1.01
        return result

    monkeypatch.setattr(ulp_sweep, "evaluate_function", evaluate)
    monkeypatch.setattr(fastexp, "set_num_threads", lambda threads: None)
    monkeypatch.setattr(ulp_sweep, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(sys, "argv", ["ulp_sweep.py", "--function", "exp", "--stride", "1000003"])
    with pytest.raises(SystemExit, match=r"^exp, float16, \w+: [\d.]+ ULP at 2\.5$"):
        ulp_sweep.main()


@pytest.mark.parametrize("name", references.FUNCTIONS)
@pytest.mark.parametrize("start", [1e-30, -3e-4, 0.693, -0.755, -1.275, 9.0, -87.2, 88.5, 1e30])
@pytest.mark.parametrize("fault", ["none", "shifted", "one result"])
def test_shortcuts_find_the_same_worst_error(monkeypatch, name, start, fault):
    first = np.float32(start).view(np.uint32) // ulp_sweep.CHUNK_SIZE * ulp_sweep.CHUNK_SIZE
    x = np.arange(first, first + ulp_sweep.CHUNK_SIZE, dtype=np.uint32).view(FLOAT32)

    def evaluate(backend, name, x, result_type):
        result = compute_rounded_reference(backend, name, x, result_type)
        corrupted = {"none": slice(0), "shifted": slice(None), "one result": 12345}[fault]
        result.view(f"u{result.itemsize}")[..., corrupted] += 3
        return result

    def find_max_errors(sweep):
        targets = [t for t in ulp_sweep.make_targets([name], ["any"]) if t.input_type == FLOAT32]
        with np.errstate(all="ignore"):
            sweep(targets, x)
        return [worst.error for target in targets for worst in target.worst]

    monkeypatch.setattr(ulp_sweep, "evaluate_function", evaluate)
    expected = find_max_errors(ulp_sweep.sweep_values)
    assert find_max_errors(ulp_sweep.sweep_consecutive) == pytest.approx(
        expected, rel=1e-6, abs=1e-8
    )


@pytest.mark.parametrize(
    ("name", "x", "result", "dtype"),
    [
        ("exp", 0.0, 1 + 2**-23, np.float32),
        ("exp", -(2.0**-30), 1 + 2**-23, np.float32),  # 2 ULP, as the exact result is below 1
        ("exp", -100.0, 0.0, np.float32),
        ("exp", 89.0, np.finfo(np.float32).max, np.float32),
        ("exp", -np.inf, 2.0**-149, np.float32),
        ("exp", np.nan, np.inf, np.float32),
        ("exp", 1.0, np.nan, np.float32),
        ("exp", 1.0, 2.75, ml_dtypes.bfloat16),
        ("fexp_u20", 1.0, np.e * 1.0002, np.float32),
        ("fexp_u20", -87.0, 0.0, np.float32),
        ("fexp_u20", 88.7228, np.inf, np.float32),
        ("sigmoid", -87.0, 0.0, np.float32),
        ("gelu", -np.inf, np.nan, np.float32),
        ("gelu", -1.0, -0.15865525 * 1.00001, np.float32),
    ],
)
def test_bounds_reject(name, x, result, dtype):
    with pytest.raises(AssertionError, match=name):
        references.assert_within_bounds(name, np.array([x], dtype), np.array([result], dtype))


@pytest.mark.skipif(not references.LONG_DOUBLE_IS_WIDER, reason="long double is float64 here")
@pytest.mark.parametrize("name", references.FUNCTIONS)
def test_references_agree_with_the_definitions(name):
    import mpmath as mp

    def gelu_tanh(x):
        return x * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))) / 2

    definition = {
        "exp": mp.exp,
        "fexp_u20": mp.exp,
        "sigmoid": mp.sigmoid,
        "tanh": mp.tanh,
        "silu": lambda x: x * mp.sigmoid(x),
        "gelu": lambda x: x * mp.ncdf(x),
        "gelu_tanh": gelu_tanh,
    }[name]
    x = np.array([-9.5, -1.25, -(2.0**-20), 0.375, 3.0])
    with mp.workdps(80):
        for dtype, tolerance in ((np.float32, 1e-13), (np.float64, 3e-17)):
            for value, expected in zip(
                x, references.compute_reference(name, x.astype(dtype)), strict=True
            ):
                assert abs(mp.mpf(str(expected)) / definition(mp.mpf(value)) - 1) < tolerance
