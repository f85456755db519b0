"""Models with attn_implementation="fastexp" against the same models with stock attention."""

import re
from pathlib import Path

import pytest

from integrations.torch_cases import (
    RecordingMode,
    draw_normal_tensors,
    expect_backward_kernel,
    expect_kernel_calls,
    fastexp_sdpa,
    torch_sdpa,
)
from support.requirements import require_module

torch = require_module("torch")
transformers = require_module("transformers")
flop_counter = require_module("torch.utils.flop_counter")
adapter = require_module("fastexp.transformers")
masks = require_module("fastexp.transformers._masks")
adapter.register()

PROMPTS = ["The capital of France is", "Hi", "One, two, three, four, five, six, seven,"]
TINY_CONFIG = {
    "vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 5,
    "pad_token_id": 0, "eos_token_id": None, "initializer_range": 0.3,
}  # fmt: skip
GEMMA4_CONFIG = TINY_CONFIG | {
    "num_hidden_layers": 4, "global_head_dim": 8,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": 99, "hidden_size_per_layer_input": 8,
}  # fmt: skip
MODEL_SETTINGS = {
    "gemma2": {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 8},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 1},
    "mistral": {},
}


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def kernel_calls(monkeypatch):
    """The arguments of each call that the kernel takes. No call may go elsewhere."""
    calls, original = [], adapter.try_attention

    def record_call(arguments, **options):
        calls.append(arguments)
        result = original(arguments, **options)
        assert result is not None
        return result

    monkeypatch.setattr(adapter, "try_attention", record_call)
    yield calls
    assert calls


CAUSAL_WINDOW = (0, masks.UNBOUNDED, 0)


def get_window(call):
    """(q_offset, left, right) of a recorded call, or None if positions hide no key."""
    if "window" in call:
        return call["q_offset"], *call["window"]
    return CAUSAL_WINDOW if call["causal"] else None


def load_pretrained_models(model_class, name):
    return [
        model_class.from_pretrained(name, attn_implementation=attention, dtype=torch.float32)
        for attention in ("fastexp", "sdpa")
    ]


def create_tiny_models(model_type, auto=transformers.AutoModelForCausalLM, **settings):
    """A fastexp model and an eager one, with the same random weights."""
    models = []
    for attention in ("fastexp", "eager"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            model_type, **settings or TINY_CONFIG | MODEL_SETTINGS[model_type]
        )
        model = auto.from_config(config, attn_implementation=attention)
        models.append(model.eval())
    return models


def tokenize_prompts(name, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    return tokenizer(PROMPTS, padding=True, return_tensors="pt")


def draw_tokens(padded):
    ids = torch.randint(1, 99, (2, 12), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[0, : 7 * padded] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def assert_agree(models, run, tolerance=1e-4):
    result, stock_result = map(run, models)
    torch.testing.assert_close(
        result, stock_result, rtol=0, atol=tolerance * stock_result.abs().max().item()
    )


def create_generation_runner(inputs, steps=3, **options):
    def run(model):
        return torch.stack(
            model.generate(
                **inputs, **options, max_new_tokens=steps, do_sample=False, output_logits=True,
                return_dict_in_generate=True,
            ).logits
        )  # fmt: skip

    return run


class TestSmolLM2:
    NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

    @pytest.fixture(scope="class")
    @classmethod
    def models(cls):
        return load_pretrained_models(transformers.AutoModelForCausalLM, cls.NAME)

    @pytest.mark.parametrize("cache", ["dynamic", "static"])
    @pytest.mark.parametrize("rows", [slice(None), slice(2, 3)], ids=["left-padded", "unpadded"])
    def test_generation(self, models, kernel_calls, cache, rows):
        inputs = {name: x[rows] for name, x in tokenize_prompts(self.NAME, "left").items()}
        assert_agree(models, create_generation_runner(inputs, cache_implementation=cache))

    def test_chunked_prefill(self, models, kernel_calls):
        ids = tokenize_prompts(self.NAME, "left").input_ids[2:]

        def run(model):
            return model(ids[:, 5:], cache=model(ids[:, :5]).past_key_values).logits

        assert_agree(models, run)


def test_whisper(kernel_calls):
    models = load_pretrained_models(
        transformers.WhisperForConditionalGeneration, "openai/whisper-tiny"
    )
    features = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))
    ids = torch.tensor([[50258, 50259, 50359, 50363, 440]])

    def run(model):
        first = model(features, decoder_input_ids=ids[:, :-1])
        last = model(
            encoder_outputs=(first.encoder_last_hidden_state,),
            decoder_input_ids=ids[:, -1:],
            cache=first.past_key_values,
        )
        return torch.cat([first.logits, last.logits], 1)

    assert_agree(models, run)


def test_minilm(kernel_calls):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    models, inputs = (
        load_pretrained_models(transformers.AutoModel, name),
        tokenize_prompts(name, "right"),
    )
    assert_agree(models, lambda model: model(**inputs).last_hidden_state)
    assert all(call["mask"].stride(2) == 0 for call in kernel_calls)
    models = [model.bfloat16() for model in models]
    assert_agree(models, lambda model: model(**inputs).last_hidden_state, 0.03)


def test_t5(kernel_calls):
    name = "google-t5/t5-small"
    models, inputs = (
        load_pretrained_models(transformers.AutoModelForSeq2SeqLM, name),
        tokenize_prompts(name, "right"),
    )
    for cache in ("dynamic", "static"):
        assert_agree(models, create_generation_runner(inputs, cache_implementation=cache))
    assert_agree(models, lambda m: m(**inputs, decoder_input_ids=inputs.input_ids).logits)


@pytest.mark.parametrize("model_type", MODEL_SETTINGS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True])
def test_softcaps_sinks_and_windows(kernel_calls, model_type, cache, padded):
    assert_agree(
        create_tiny_models(model_type),
        create_generation_runner(draw_tokens(padded), 8, cache_implementation=cache),
    )
    assert all(call["bias"] is None for call in kernel_calls)  # finfo.min is not skipped
    dense_count = sum(
        call["mask"] is not None and call["mask"].shape[2] > 1 for call in kernel_calls
    )
    # For a static cache, generate() copies a mask that is broadcast over the batch, without its
    # note. That affects the prompt in both layers.
    assert dense_count == (2 if cache == "static" and not padded else 0)


@pytest.mark.parametrize("model_type", MODEL_SETTINGS)
@pytest.mark.parametrize("static", [False, True])
def test_padded_chunked_prefill(kernel_calls, model_type, static):
    ids, mask = draw_tokens(True).values()

    def run(model):
        cache = transformers.StaticCache(model.config, 20) if static else None
        cache = model(ids[:, :8], attention_mask=mask[:, :8], cache=cache).past_key_values
        return model(ids[:, 8:], attention_mask=mask, cache=cache).logits

    assert_agree(create_tiny_models(model_type), run)


def test_a_mask_that_was_edited_in_place(kernel_calls):
    def hide_key(layer, args, options):
        mask = options["attention_mask"]
        mask[..., 9] = False if mask.dtype == torch.bool else -1e30

    @torch.inference_mode()
    def run(model):
        model.model.layers[1].register_forward_pre_hook(hide_key, with_kwargs=True)
        return model(**draw_tokens(True)).logits[:, 7:]

    assert_agree(create_tiny_models("mistral"), run)


def test_a_transposed_view_of_a_mask(kernel_calls):
    def transpose_mask(layer, args, options):
        return args, options | {"attention_mask": options["attention_mask"].mT}

    def run(model):
        model.model.layers[1].register_forward_pre_hook(transpose_mask, with_kwargs=True)
        return model(**draw_tokens(False)).logits

    assert_agree(create_tiny_models("mistral"), run)


def test_a_window_on_both_sides(kernel_calls):
    settings = {"vocab_size": 99, "hidden_size": 32, "num_attention_heads": 4, "pad_token_id": 0}
    settings |= {"num_hidden_layers": 2, "local_attention": 4, "initializer_range": 0.3}
    models = create_tiny_models("modernbert", transformers.AutoModel, **settings)
    assert_agree(models, lambda model: model(**draw_tokens(True)).last_hidden_state[:, 7:])
    assert [get_window(call) for call in kernel_calls] == [None, (0, 2, 2)]


def create_gradient_runner(inputs):
    @torch.enable_grad()
    def run(model):
        torch.manual_seed(0)
        model.zero_grad()
        model.train()(**inputs, use_cache=False).logits[:, -3:].square().mean().backward()
        return torch.cat([parameter.grad.ravel() for parameter in model.parameters()])

    return run


@pytest.mark.parametrize("model_type", MODEL_SETTINGS)
@pytest.mark.parametrize("padded", [False, True])
def test_gradients_with_softcaps_sinks_and_windows(kernel_calls, model_type, padded):
    with expect_backward_kernel(torch.float32):
        assert_agree(create_tiny_models(model_type), create_gradient_runner(draw_tokens(padded)))


@pytest.mark.parametrize("model_type", MODEL_SETTINGS)
@pytest.mark.parametrize("padded", [False, True])
def test_the_fallback_has_eager_gradients(model_type, padded):
    with expect_kernel_calls(0), flop_counter.FlopCounterMode(display=False):
        assert_agree(create_tiny_models(model_type), create_gradient_runner(draw_tokens(padded)))


def test_gradients_of_a_position_bias(kernel_calls):
    settings = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2}
    settings |= {"num_heads": 4, "dropout_rate": 0.0}
    models = create_tiny_models("t5", transformers.AutoModelForSeq2SeqLM, **settings)
    inputs = draw_tokens(True) | {"decoder_input_ids": draw_tokens(False)["input_ids"]}
    with expect_backward_kernel(torch.float32):
        assert_agree(models, create_gradient_runner(inputs))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_repeats_dropout(kernel_calls, use_reentrant):
    settings = TINY_CONFIG | MODEL_SETTINGS["gpt_oss"] | {"attention_dropout": 0.3}
    models = [create_tiny_models("gpt_oss", **settings)[0] for _ in range(2)]
    models[0].activation_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_agree(models, create_gradient_runner(draw_tokens(True)))
    assert [call["dropout_p"] for call in kernel_calls] == [0.3] * 6


def test_a_compiled_model_trains_with_dropout():
    settings = TINY_CONFIG | MODEL_SETTINGS["gemma2"] | {"attention_dropout": 0.3}
    model, _ = create_tiny_models("gemma2", **settings)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with expect_kernel_calls(4):
        assert_agree([compiled, model], create_gradient_runner(draw_tokens(True)))


@pytest.mark.parametrize(("dropout_p", "stock"), [(0.0, "sdpa"), (0.1, "eager")])
@torch.enable_grad()
def test_fine_tuning_follows_stock_attention(kernel_calls, monkeypatch, dropout_p, stock):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    inputs, labels = tokenize_prompts(name, "right"), torch.arange(len(PROMPTS))

    stock_dropout = torch.nn.functional.dropout

    def apply_dropout(x, p, training, inplace=False):
        """Gives eager attention's probabilities the kernel's mask, from the same seed."""
        if x.ndim != 4:
            return stock_dropout(x, p, training, inplace)
        zeros, key_count = x.new_zeros(*x.shape[:-1], 1), x.shape[-1]
        return x * key_count * fastexp_sdpa(zeros, zeros, torch.eye(key_count), dropout_p=p)

    def fine_tune(attention):
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, attn_implementation=attention, num_labels=len(PROMPTS),
            attention_probs_dropout_prob=dropout_p,
        ).train()  # fmt: skip
        # Only the attention layers learn, so the loss depends on their gradients.
        parameters = [x for key, x in model.named_parameters() if ".attention.self." in key]
        optimizer, losses = torch.optim.AdamW(parameters, lr=3e-4), []
        for _ in range(8):
            optimizer.zero_grad()
            loss = model(**inputs, labels=labels).loss
            loss.backward(inputs=parameters)
            optimizer.step()
            losses.append(loss.item())
        return torch.tensor(losses)

    with expect_backward_kernel(torch.float32):
        losses = fine_tune("fastexp")
    monkeypatch.setattr(torch.nn.functional, "dropout", apply_dropout)
    expected = fine_tune(stock)
    decrease = (expected[0] - expected[-1]).item()
    assert decrease > 0.05
    torch.testing.assert_close(losses, expected, rtol=0, atol=1e-3 * decrease)


def test_a_user_supplied_float_mask(kernel_calls):
    bias = torch.randn(2, 1, 12, 12, generator=torch.Generator().manual_seed(0))
    ids = draw_tokens(False)["input_ids"]
    assert_agree(
        create_tiny_models("mistral"), lambda model: model(ids, attention_mask=bias).logits
    )


def test_packed_sequences_are_independent(kernel_calls):
    ids, positions = draw_tokens(False)["input_ids"], torch.tensor([[*range(8), *range(4)]])
    assert_agree(
        create_tiny_models("gemma2"),
        lambda m: m(ids, position_ids=positions, use_cache=False).logits,
    )


@pytest.mark.parametrize("padded", [False, True])
def test_a_model_with_attention_of_its_own_keeps_its_mask(padded):
    models = create_tiny_models("bloom", vocab_size=99, hidden_size=32, n_layer=2, n_head=4)
    assert_agree(models, lambda model: model(**draw_tokens(padded)).logits)


def test_a_configuration_that_reuses_another_model_class(kernel_calls):
    assert_agree(
        create_tiny_models("internlm3", **TINY_CONFIG),
        lambda model: model(**draw_tokens(False)).logits,
    )
    assert all(call["mask"] is call["bias"] is None for call in kernel_calls)


def test_layers_that_keep_only_the_last_queries(kernel_calls):
    settings = GEMMA4_CONFIG | {"num_kv_shared_layers": 2}
    inputs = draw_tokens(False)
    assert_agree(
        create_tiny_models("gemma4_text", **settings),
        lambda m: m(**inputs, logits_to_keep=3).logits,
    )


def test_a_compiled_model_contains_the_kernel():
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph.code)
        return graph

    fastexp_model, eager = create_tiny_models("gemma2")
    compiled, inputs = (
        torch.compile(fastexp_model, backend=record_graph, fullgraph=True),
        draw_tokens(True),
    )
    with expect_kernel_calls(2):
        assert_agree([compiled, eager], lambda m: m(**inputs, use_cache=False).logits[:, 7:])
    assert [code.count("torch.ops.fastexp.attention") for code in graphs] == [2]


def test_layers_that_rely_on_the_mask_for_causality(kernel_calls):
    settings = {"vocab_size": 99, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    settings |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "block_size": 4, "init_std": 0.2}
    models = create_tiny_models("pegasus_x", transformers.AutoModelForSeq2SeqLM, **settings)
    ids = draw_tokens(False)["input_ids"]
    assert_agree(models, lambda model: model(ids, decoder_input_ids=ids).logits)


def test_a_layer_of_a_users_configuration_is_causal_without_a_mask(kernel_calls):
    class CustomConfig(transformers.MistralConfig):
        model_type = "own"

    def run(attention):
        torch.manual_seed(0)
        model = transformers.MistralModel(
            CustomConfig(**TINY_CONFIG, attn_implementation=attention)
        )
        x = torch.randn(1, 4, 32)
        return model.layers[0](x, position_embeddings=model.rotary_emb(x, torch.arange(4)[None]))

    torch.testing.assert_close(run("fastexp"), run("sdpa"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shared_layer_count", [0, 2])
def test_gemma4_text_gets_ranges_although_its_audio_model_needs_a_float_mask(
    kernel_calls, shared_layer_count
):
    models = create_tiny_models(
        "gemma4_text", **GEMMA4_CONFIG, num_kv_shared_layers=shared_layer_count
    )
    with torch.inference_mode():
        assert_agree(models, lambda model: model(**draw_tokens(False)).logits)
    assert all(call["mask"] is call["bias"] is None for call in kernel_calls)
    assert [get_window(call) for call in kernel_calls] == [(0, 4, 0), CAUSAL_WINDOW] * 2
    assert masks._get_mask_format(transformers.Gemma4AudioConfig()) == masks.ADDITIVE


def assert_class_agrees(model_class, run, **settings):
    """Compare with eager attention a model that no auto class builds."""
    models = []
    for attention in ("fastexp", "eager"):
        torch.manual_seed(0)
        config = model_class.config_class(**settings, attn_implementation=attention)
        models.append(model_class(config).eval())
    assert_agree(models, run)


@pytest.mark.parametrize("gradients", [False, True])
def test_mllama_cross_attention_without_a_mask(gradients):
    def run(model):
        model.layers[1].cross_attn_attn_gate.data.fill_(1)
        with torch.set_grad_enabled(gradients):
            output = model(
                **draw_tokens(False), cross_attention_states=draw_normal_tensors((2, 7, 32))[0]
            )
        return output.last_hidden_state

    with expect_kernel_calls(2):
        assert_class_agrees(
            transformers.MllamaTextModel, run, **TINY_CONFIG, cross_attention_layers=[1]
        )


def test_idefics_cross_attention_without_a_mask(kernel_calls):
    modeling = require_module("transformers.models.idefics.modeling_idefics")

    def run(attention):
        torch.manual_seed(0)
        settings = {"vision_config": {"embed_dim": 32}}
        config = transformers.IdeficsConfig(**settings, attn_implementation=attention)
        layer = modeling.IdeficsAttention(32, 4, is_cross_attention=True, config=config)
        return layer.eval()(*draw_normal_tensors((2, 6, 32), (2, 7, 32)))[0]

    assert_agree(["fastexp", "eager"], run)


def test_phi4_vision_is_not_causal(kernel_calls):
    settings = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    settings |= {"num_attention_heads": 4, "image_size": 8, "patch_size": 2}
    [pixels] = draw_normal_tensors((1, 3, 8, 8))
    model_class = transformers.Phi4MultimodalVisionModel
    assert_class_agrees(model_class, lambda model: model(pixels).last_hidden_state, **settings)


def test_lightglue_is_not_causal(kernel_calls):
    modeling = require_module("transformers.models.lightglue.modeling_lightglue")

    def run(attention):
        torch.manual_seed(0)
        config = transformers.LightGlueConfig(descriptor_dim=32, attn_implementation=attention)
        return modeling.LightGlueAttention(config, 0).eval()(*draw_normal_tensors((2, 6, 32)))[0]

    assert_agree(["fastexp", "eager"], run)


@pytest.mark.parametrize("model_type", ["gemma", "gemma2"])
def test_bidirectional_gemma_layers_keep_the_models_mask(kernel_calls, model_type):
    models = create_tiny_models(model_type, **TINY_CONFIG, use_bidirectional_attention=True)
    assert_agree(models, lambda model: model(**draw_tokens(False)).logits)


def test_every_layer_without_is_causal_is_classified():
    """A layer that a new transformers release adds here needs an entry in NON_CAUSAL_LAYERS."""
    names = set()
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        source = path.read_text(encoding="utf-8")
        for name, body in re.findall(r"^class (\w+)\(.*\n((?:[ )].*\n|\n)*)", source, re.M):
            if "ALL_ATTENTION_FUNCTIONS.get_interface" in body and "is_causal" not in body:
                names.add(name)
    assert names - masks.NON_CAUSAL_LAYERS == {"DogeAttention"}  # which always has a mask


@pytest.mark.parametrize("padded", [False, True])
def test_a_mode_sees_pytorchs_function_and_the_kernel_runs(padded):
    inputs = draw_tokens(padded)
    with expect_kernel_calls(2), RecordingMode() as mode:
        assert_agree(create_tiny_models("mistral"), lambda model: model(**inputs).logits[:, 7:])
    assert mode.functions.count(torch_sdpa) == 2


def test_a_default_device_keeps_the_kernel_for_softcaps():
    with expect_kernel_calls(2), torch.device("cpu"):
        assert_agree(create_tiny_models("gemma2"), lambda model: model(**draw_tokens(False)).logits)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_reads_its_padding_mask(strict):
    fastexp_model, eager = create_tiny_models("mistral")
    examples = draw_tokens(False) | {"use_cache": False}
    exported = torch.export.export(fastexp_model, (), examples, strict=strict).module()
    inputs = draw_tokens(True) | {"use_cache": False}
    assert_agree([exported, eager], lambda model: model(**inputs).logits[:, 7:])
