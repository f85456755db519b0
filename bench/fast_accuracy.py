"""The error and speed of precision="fast" on activations captured from real models.

Each model runs once in float32, and every attention call that it makes is repeated in each mode.
The error is the relative RMS against float64, in the worst layer. The text is Python's reference
manual, the image is matplotlib's sample photograph, and the sound is synthetic unless one is given.
"""

import argparse
import wave
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import ml_dtypes
import numpy as np
import torch
import transformers
from matplotlib import cbook
from PIL import Image

import fastexp
from harness.measurement import hardware
from harness.measurement.report import Report, format_ratio
from harness.measurement.timing import Implementation, run_benchmark
from harness.references.metrics import compute_relative_rms_error

SAMPLE_RATE = 16_000
MODES = {
    "float32": (np.float32, "full"),
    "float32 fast": (np.float32, "fast"),
    "float16": (np.float16, "full"),
    "bfloat16": (ml_dtypes.bfloat16, "full"),
}


class AttentionCapture(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        self.calls: list[tuple[tuple[torch.Tensor, ...], dict[str, Any]]] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention:
            self.calls.append((args, kwargs))
        return function(*args, **(kwargs or {}))


def run_text_model(name: str, tokens: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(
        topics["specialnames"], truncation=True, max_length=tokens, return_tensors="pt"
    )
    transformers.AutoModel.from_pretrained(name, dtype=torch.float32)(inputs.input_ids)


def run_image_model(name: str) -> None:
    image = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)).resize(
        (224, 224)
    )
    pixels = torch.tensor(np.asarray(image) / 127.5 - 1).float().permute(2, 0, 1)[None]
    transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)(pixels)


def run_audio_model(name: str, path: Path | None) -> None:
    if path:
        with wave.open(str(path)) as file:
            sound = np.frombuffer(file.readframes(30 * SAMPLE_RATE), "<i2") / 2**15
    else:  # a speech-like harmonic signal, modulated in frequency and amplitude
        time = np.arange(30 * SAMPLE_RATE) / SAMPLE_RATE
        phase = 2 * np.pi * (140 * time + 9 * np.sin(2.3 * time))
        harmonics = sum(np.sin(n * phase) * np.cos(n * time) / n for n in range(1, 25))
        noise = np.random.default_rng(0).standard_normal(time.size)
        sound = 0.2 * harmonics * np.maximum(np.sin(17 * time), 0) + 0.003 * noise
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extract(sound, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    transformers.AutoModel.from_pretrained(name).encoder(features)


def measure_model(model: str, run: Callable[[], None]) -> list[dict[str, Any]]:
    with AttentionCapture() as capture:
        run()
    errors, seconds = dict.fromkeys(MODES, 0.0), dict.fromkeys(MODES, 0.0)
    for tensors, kwargs in capture.calls:
        expected = torch.nn.functional.scaled_dot_product_attention(
            *(x.double() for x in tensors), **kwargs
        ).numpy()
        mask = kwargs.get("attn_mask")
        options = {
            "causal": kwargs.get("is_causal", False),
            "scale": kwargs.get("scale"),
            "mask": None if mask is None else mask.numpy(),
        }
        implementations = [
            Implementation(
                mode,
                partial(
                    fastexp.attention,
                    *(x.numpy().astype(dtype) for x in tensors),
                    precision=precision,
                    **options,
                ),
            )
            for mode, (dtype, precision) in MODES.items()
        ]
        for mode, result in run_benchmark(
            implementations, partial(compute_relative_rms_error, expected), 0.03
        ).items():
            errors[mode] = max(errors[mode], result.error)
            seconds[mode] += result.seconds
    return [
        {
            "model": model,
            "mode": mode,
            "error": errors[mode],
            "speedup": seconds["float32"] / seconds[mode],
        }
        for mode in MODES
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sound", type=Path, help="a 16 kHz, 16-bit, mono WAV file for Whisper")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results as JSON")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    models = {
        "SmolLM2-135M": partial(run_text_model, "HuggingFaceTB/SmolLM2-135M-Instruct", 1024),
        "GPT-2": partial(run_text_model, "openai-community/gpt2", 1024),
        "Whisper-tiny": partial(run_audio_model, "openai/whisper-tiny", args.sound),
        "ViT-base": partial(run_image_model, "google/vit-base-patch16-224"),
    }
    report, rows = Report(hardware.describe_environment([]), args.json), []
    for model, run in models.items():
        row = {"model": model}
        for record in measure_model(model, run):
            report.add_record(record)
            row[record["mode"]] = f"{record['error']:.1e}, {format_ratio(record['speedup'])}"
        rows.append(row)
    report.print_table("Error in the worst layer, and speedup over float32", rows)
    report.finish()


if __name__ == "__main__":
    main()
