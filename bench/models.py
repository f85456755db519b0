"""Time whole transformers models with attn_implementation="fastexp" and with stock "sdpa".

It needs `pip install ".[bench,transformers]"`, and downloads the two models from Hugging Face.
Errors are relative RMS errors against the float32 model with stock attention.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

import fastexp.transformers
from harness import cli
from harness.arrays import Array
from harness.baselines import libraries
from harness.measurement import report, timing
from harness.references.metrics import compute_relative_rms_error

SMOLLM2, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
STOCK = "torch"
IMPLEMENTATIONS = {"fastexp": "fastexp", STOCK: "sdpa"}
# Most of a model's error comes from its other layers, so the limit is a multiple of sdpa's error.
ERROR_MULTIPLE, ERROR_FLOOR = 2, 1e-4

type Call = Callable[[], torch.Tensor]
type Loader = Callable[[Any, str], Any]


def prepare_whisper_encoder(load: Loader, tokens: int) -> Call:
    encoder = load(transformers.WhisperModel, WHISPER).encoder
    seconds = np.arange(30 * 16000) / 16000
    chirp = np.sin(2 * np.pi * (100 + 50 * seconds) * seconds)
    extract = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    features = extract(chirp, sampling_rate=16000, return_tensors="pt").input_features
    features = features.to(encoder.dtype)
    return lambda: encoder(features).last_hidden_state


def create_prompt(tokens: int) -> Any:
    text = " ".join(f"The square of {n} is {n * n}." for n in range(tokens // 4))
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    return tokenizer(text, return_tensors="pt", truncation=True, max_length=tokens).input_ids


def prepare_smollm2_prefill(load: Loader, tokens: int) -> Call:
    model, ids = load(transformers.AutoModelForCausalLM, SMOLLM2), create_prompt(tokens)
    return lambda: model(ids, logits_to_keep=1).logits  # as generate() calls it


def prepare_smollm2_decode(load: Loader, tokens: int) -> Call:
    model, ids = load(transformers.AutoModelForCausalLM, SMOLLM2), create_prompt(tokens + 1)
    cache = model(ids[:, :-1], logits_to_keep=1).past_key_values

    def step() -> Any:
        logits = model(ids[:, -1:], cache=cache).logits
        cache.crop(-1)
        return logits

    return step


WORKLOADS = {
    "encoder": ("whisper encoder", prepare_whisper_encoder),
    "prefill": ("smollm2 prefill", prepare_smollm2_prefill),
    "decode": ("smollm2 decode", prepare_smollm2_decode),
}


def prepare_workload(work: str, tokens: int, dtype: str, implementation: str) -> Call:
    def load(model_class: Any, name: str) -> Any:
        return model_class.from_pretrained(name, dtype=dtype, attn_implementation=implementation)

    _, prepare = WORKLOADS[work]
    return prepare(load, tokens)


def to_numpy(result: torch.Tensor) -> Array:
    return result.double().numpy()


def measure_workload(work: str, args: argparse.Namespace, log: report.Report) -> None:
    title, _ = WORKLOADS[work]
    expected = to_numpy(prepare_workload(work, args.tokens, "float32", "sdpa")())
    for dtype in args.types:
        implementations = [
            timing.Implementation(
                name, prepare_workload(work, args.tokens, dtype, implementation), to_numpy
            )
            for name, implementation in IMPLEMENTATIONS.items()
        ]
        for threads in args.threads:
            libraries.set_threads(threads, [STOCK])
            results = timing.run_benchmark(
                implementations, partial(compute_relative_rms_error, expected), args.seconds
            )
            limit = max(ERROR_MULTIPLE * results[STOCK].error, ERROR_FLOOR)
            log.check_error(f"{title}, {dtype}", results["fastexp"], limit)
            case = {"work": title, "type": dtype, "threads": threads}
            log.add_record(case | report.compare_results(results, [STOCK]))


def format_row(record: report.Row) -> report.Row:
    fastexp_result, stock = (record["results"][name] for name in IMPLEMENTATIONS)
    return {name: record[name] for name in ("work", "type", "threads")} | {
        "fastexp": report.format_duration(fastexp_result["seconds"]),
        "sdpa": report.format_duration(stock["seconds"]),
        "speedup": report.format_ratio(record["speedup"]),
        "error": f"{fastexp_result['error']:.1e}",
        "sdpa's error": f"{stock['error']:.1e}",
    }


def main() -> None:
    parser = cli.create_timing_parser(
        __doc__, baseline_names=[STOCK], seconds=6, types=["bfloat16", "float32"], threads=[2]
    )
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--tokens", type=cli.parse_positive_int, default=2048, help="in SmolLM2's prompt"
    )
    args = parser.parse_args()
    log = cli.start_report(args)
    log.add_setting({"transformers": transformers.__version__, "tokens": args.tokens})
    transformers.logging.disable_progress_bar()
    fastexp.transformers.register()
    with torch.inference_mode():
        for work in args.work:
            measure_workload(work, args, log)

    log.print_table("Whole-model time", [format_row(record) for record in log.records])
    if args.plot:
        panels: dict[str, dict[str, report.Row]] = {}
        for record in log.records:
            panel = panels.setdefault(f"{record['type']}, {record['threads']} threads", {})
            panel[record["work"]] = {"fastexp": record["speedup"], "sdpa": 1}
        report.plot_bars(args.plot, panels, "speed relative to sdpa")
    log.finish()


if __name__ == "__main__":
    main()
