"""The benchmark scripts run, check their results and report them. Nothing here asserts a speed."""

import json
import subprocess
import sys
from random import Random

import numpy as np
import pytest

import fastexp
from harness.arrays import TYPES
from harness.baselines import attention as attention_baselines
from harness.baselines import libraries
from harness.measurement.report import Report
from harness.measurement.timing import Implementation, run_benchmark
from harness.workloads import attention_families
from harness.workloads.attention import ERROR_LIMITS, Problem, Shape
from support.extension_builds import CHECKOUT
from support.requirements import require_module

BENCH = CHECKOUT / "bench"


def run_script(tmp_path, script, options):
    """The script's JSON, after checking that it also drew its plot."""
    results, plot = tmp_path / "results.json", tmp_path / "plot.svg"
    outputs = ["--seconds", "0.001", "--json", results, "--plot", plot]
    subprocess.run([sys.executable, BENCH / script, *options.split(), *outputs], check=True)
    assert plot.stat().st_size > 0
    return json.loads(results.read_text())


def test_exp(tmp_path):
    options = "--function fexp_u20 gelu --size 1000 --type float32 bfloat16 --peers numpy scipy"
    records = run_script(tmp_path, "exp.py", options)["records"]
    assert {(r["function"], r["type"], r["best_baseline"]) for r in records} == {
        ("fexp_u20", "float32", "numpy"),
        ("fexp_u20", "bfloat16", "numpy"),
        ("fexp_u20", "float32 -> bfloat16", "numpy"),
        ("gelu", "float32", "scipy"),
        ("gelu", "bfloat16", "scipy"),
    }
    assert {record["threads"] for record in records} == {1, 2}


@pytest.mark.skipif("avx512" not in fastexp.backends(), reason="there is nothing to cap")
def test_avx2_caps_the_peers(tmp_path):
    options = "--backend avx2 --function exp --size 16 --type float32 --threads 1 --peers numpy"
    setting = run_script(tmp_path, "exp.py", options)["setting"]
    assert (setting["backend"], setting["blas kernels"]) == ("avx2", "Haswell")


def test_after_matmul(tmp_path):
    records = run_script(tmp_path, "after_matmul.py", "--rounds 1")["records"]
    assert {record["case"].split()[0] for record in records} == {"attention", "softmax", "gelu"}
    for record in records:
        times = record["median_seconds"]
        assert set(times) == {"alone", "alternating", "matmul alone", "matmul alternating"}
        assert min(times.values()) > 0


def test_sdpa(tmp_path):
    options = "--shape 1,4,2,70,70,32,causal --type float16 --peers numpy --fast --gain"
    (record,) = run_script(tmp_path, "sdpa.py", options)["records"]
    results = record["results"]
    assert set(results) == {"fastexp", "fastexp fast", "fastexp accurate exp", "numpy"}
    assert record["speedup"] == results["numpy"]["seconds"] / results["fastexp"]["seconds"]
    assert all(0 < result["error"] < 1e-2 for result in results.values())


def test_training(tmp_path):
    require_module("torch")
    options = "--suite random memory --count 2 --max-gflop 1 --memory-length 300"
    records = run_script(tmp_path, "training.py", options)["records"]
    timed = [record for record in records if record["suite"] == "random"]
    assert [record["mode"] for record in timed] == ["float32", "dropout", "bfloat16"] * 2
    assert all(set(record["results"]) == {"fastexp", "torch"} for record in timed)


def test_wide(tmp_path):
    options = "--family tiny-heads silu softmax --type float32 --peers numpy --no-through-torch"
    records = run_script(tmp_path, "wide.py", options)["records"]
    assert [(record["threads"], record["family"]) for record in records] == [
        (threads, family) for threads in (1, 2) for family in ("tiny-heads", "silu", "softmax")
    ]


@pytest.mark.parametrize("family", attention_families.FAMILIES)
def test_families_draw_valid_shapes_from_a_seed(family):
    shapes = [attention_families.draw_shape(family, Random(seed), 1e9) for seed in range(10)]
    assert shapes[0] == attention_families.draw_shape(family, Random(0), 1e9)
    assert len(set(shapes)) > 1
    assert all(0 < shape.flops <= 1e9 and shape.q_heads % shape.kv_heads == 0 for shape in shapes)


@pytest.mark.parametrize("peer", attention_baselines.BASELINES)
@pytest.mark.parametrize(
    "shape",
    [
        Shape(1, 4, 2, 300, 300, 16, causal=True),
        Shape(2, 2, 2, 9, 20, 24, transposed=True),
        Shape(1, 6, 2, 3, 40, 16, causal=True, window=8),
    ],
    ids=str,
)
def test_every_variant_of_a_peer_solves_the_same_problem(peer, shape):
    if not libraries.filter_installed([peer]):
        pytest.skip(f"needs the peer {peer}")
    if peer == "zentorch" and "avx512" not in fastexp.backends():
        pytest.skip("zentorch needs AVX-512")
    problem = Problem.create_random(shape, TYPES["float32"])
    entries = attention_baselines.create_implementations(problem, [peer], threads=1)
    errors = [problem.compute_error(entry.to_numpy(entry.call())) for entry in entries]
    assert errors
    assert np.max(errors) < ERROR_LIMITS["float32"]


def test_the_check_notices_a_missing_mask():
    causal = Problem.create_random(Shape(1, 2, 2, 64, 64, 8, causal=True), TYPES["bfloat16"])
    unmasked = fastexp.attention(causal.q, causal.k, causal.v)
    assert causal.compute_error(unmasked) > 5 * ERROR_LIMITS["bfloat16"]


@pytest.mark.parametrize("wrong", [2.0, np.nan])
def test_a_wrong_peer_is_left_out_and_a_wrong_fastexp_fails_the_run(wrong):
    answers = {"fastexp": wrong, "right": 1.0, "wrong": wrong}
    entries = [Implementation(name, np.array([answer]).copy) for name, answer in answers.items()]
    results = run_benchmark(entries, lambda result: abs(result[0] - 1), seconds=1e-4)
    report = Report({}, None)
    assert set(report.check_results("case", results, limit=0.5)) == {"fastexp", "right"}
    with pytest.raises(SystemExit, match="case: fastexp is wrong"):
        report.finish()
