"""Mixtures, hybrids and multimodal wrappers in our own decoder, against transformers."""

import functools
import json
from pathlib import Path

import pytest
import torch

from llama_wizard import footprint
from llama_wizard.architecture import read_spec, spec_from
from llama_wizard.checkpoint import read_headers
from llama_wizard.errors import BadInputError
from llama_wizard.inventory.contents import take_inventory
from llama_wizard.providers.reference.engine.loop import Engine
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.shares import require_divisible
from llama_wizard.schemes import Scheme
from support.engine import (
    FP32,
    QUANTIZED,
    SIXTEEN_BIT,
    Drafter,
    generated,
    greedy,
    load,
    logits_alone,
    mean_kl,
    random_tokens,
    run_to_end,
    transformers_model,
)
from support.models import RECENT_FAMILIES, SIZES, disturb, save_byte_tokenizer

SAMPLES = Path(__file__).parents[3] / "shared" / "samples" / "model-configs"
TOKENS = random_tokens(90)
LIMITS = Limits(160, 3, 37, 11)
FP16 = Scheme("fp16")  # runs on the C kernels, and holds these models' bf16 weights exactly

reference = functools.cache(transformers_model)


def logits_in(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0]


def assert_matches(folder, model, **settings):
    expected = logits_in(model, TOKENS)
    for scheme in (FP32, FP16):
        loaded = load(folder, scheme, LIMITS, kv_cache_format="fp32", **settings)
        assert loaded.spec.fallback is None
        torch.testing.assert_close(logits_alone(loaded, TOKENS, 37, LIMITS), expected, atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("family", RECENT_FAMILIES)
def test_torch_and_c_match_transformers(tiny, family):
    assert_matches(tiny(family), reference(tiny(family)))


@pytest.mark.parametrize("family", RECENT_FAMILIES)
def test_greedy_tokens_match_batched_chunked_resumed_and_speculating(tiny, family):
    def assert_greedy(sequence):
        chosen = logits_in(model, sequence.tokens[:-1]).argmax(1).tolist()
        assert generated(sequence) == chosen[sequence.prompt_length - 1 :] and len(generated(sequence)) == 9

    model, loaded = reference(tiny(family)), load(tiny(family), FP16, LIMITS, kv_cache_format="fp32")
    engine = Engine(loaded, LIMITS)
    first = [engine.add(prompt, greedy(9)) for prompt in (TOKENS[:70], TOKENS[5:9], TOKENS[30:71])]
    assert max(map(len, run_to_end(engine))) == 3
    resumed = engine.add(first[0].tokens + TOKENS[:7], greedy(9))
    run_to_end(engine)
    assert resumed.reused == len(first[0].tokens) - 1
    for sequence in (*first, resumed):
        assert_greedy(sequence)

    engine = Engine(loaded, LIMITS, speculator=Drafter([sequence.tokens for sequence in first]))
    again = [engine.add(sequence.tokens[: sequence.prompt_length], greedy(9)) for sequence in first]
    assert max(len(output.tokens) for step in run_to_end(engine) for output in step) > 1
    assert [sequence.tokens for sequence in again] == [sequence.tokens for sequence in first]


@pytest.mark.parametrize("family", RECENT_FAMILIES)
def test_every_quantization_runs_in_the_bytes_that_were_planned(tiny, family):
    folder = tiny(family)
    expected = logits_in(reference(folder), TOKENS[:37])
    # A rounded router input can send a token to another expert, so these are wider than a dense model's bounds.
    limits = {"e4m3": 0.03, "e5m2": 0.08, "int8": 0.005, "int4": 0.15, "bf16": 0.001, "fp16": 0.001}
    for scheme in (*QUANTIZED, *SIXTEEN_BIT):
        loaded = load(folder, scheme, LIMITS, caches_weights=scheme == QUANTIZED[0])
        assert mean_kl(expected, logits_alone(loaded, TOKENS[:37], 37, LIMITS)) < limits[scheme.format], scheme
        for tensors in (read_headers(folder), {}):
            planned = take_inventory(folder, family, tensors).weights_bytes(scheme, loaded.decision.head)
            assert planned == loaded.weights_bytes


def test_a_sliding_window_layer_holds_only_its_window(tiny):
    limits = Limits(512, 1, 32)
    windowed, full = load(tiny("gemma3_text"), limits=limits).cache.layers.values()
    assert len(full["keys"]) == 16 and len(windowed["keys"]) < 16
    spec, sizes = read_spec(tiny("mistral"), "tiny"), set()
    for length in (4096, 65536):
        sizes.add(footprint.state_bytes(spec, Limits(length, 1).capacity(footprint.state_of(spec)), "fp16"))
    assert len(sizes) == 1


@pytest.mark.parametrize(
    ("family", "cause"), [("mixtral", "experts"), ("lfm2", "recurrent"), ("gemma4_unified_text", "kind")]
)
def test_what_cant_be_split_is_refused(tiny, family, cause):
    with pytest.raises(BadInputError, match=f"{cause}.*Set tensor_parallel_size to 1"):
        require_divisible("tiny", read_spec(tiny(family), "tiny"), 2)


def test_a_granite_with_mamba_layers_goes_to_transformers():
    config = {"model_type": "granitemoehybrid", **SIZES, "layer_types": ["mamba", "attention"]}
    assert "layer_types" in spec_from(config, "tiny").fallback


def save_from(config, folder):
    """Returns the model in float32, with the weights as they were saved."""
    import transformers

    torch.manual_seed(0)
    is_wrapper = hasattr(config, "text_config")
    auto = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    disturb(model := auto.from_config(config, dtype=torch.float32))
    model.to(torch.bfloat16).save_pretrained(folder)
    save_byte_tokenizer(folder)
    return auto.from_pretrained(folder, dtype=torch.float32).eval()


def test_a_wrappers_text_model_runs_and_says_that_it_takes_no_images(tmp_path):
    from transformers import Mistral3Config

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = {"model_type": "ministral3", **SIZES, **RECENT_FAMILIES["ministral3"]}
    model, warnings = (
        save_from(Mistral3Config(text_config=text, vision_config=vision, image_token_index=262), tmp_path),
        [],
    )
    assert_matches(tmp_path, model, warn=warnings.append)
    assert "takes no images" in warnings[0]


# What shrinking changes, where a config has it. Every switch, multiplier and rotary setting stays as published.
SMALLER = {
    **SIZES,
    "num_hidden_layers": 6,
    "num_key_value_heads": 2,
    "head_dim": 48,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "sliding_window": 21,
    "num_experts": 9,
    "num_local_experts": 9,
    "num_experts_per_tok": 3,
    "top_k_experts": 3,
    "moe_intermediate_size": 40,
    "shared_intermediate_size": 50,
    "shared_expert_intermediate_size": 50,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
    "mamba_n_heads": 2,
    "mamba_d_head": SIZES["hidden_size"],
    "pad_token_id": 1,
}
SMALLER_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 16,
    "depth": 1,
    "num_hidden_layers": 1,
    "num_heads": 1,
    "num_attention_heads": 1,
    "position_embedding_size": 4,
}


def shrunk(config):
    config.pop("quantization_config", None)
    text = config.get("text_config", config)
    text |= {key: size for key, size in SMALLER.items() if text.get(key) and key != "max_position_embeddings"}
    text |= {key: text[key][:6] for key in ("layer_types", "no_rope_layers") if text.get(key)}
    for rope in filter(None, (text.get("rope_parameters"), text.get("rope_scaling"))):
        if "mrope_section" in rope:  # they must add up to the rotated pairs
            rope["mrope_section"] = [int(24 * rope.get("partial_rotary_factor", 1)) // 3] * 3
    if tower := config.get("vision_config"):
        tower |= {key: size for key, size in SMALLER_TOWER.items() if key in tower}
    return config


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "Qwen--Qwen3-30B-A3B",
        "Qwen--Qwen3-Next-80B-A3B-Thinking",
        "Qwen--Qwen3-VL-8B-Instruct",
        "Qwen--Qwen3-VL-30B-A3B-Instruct",
        "Qwen--Qwen3.6-35B-A3B",
        "Qwen--Qwen3.8-27B",
        "google--gemma-4-26B-A4B",
        "nvidia--Gemma-4-31B-IT-NVFP4",
        "openai--gpt-oss-20b",
        "ibm-granite--granite-3.1-1b-a400m-instruct",
        "ibm-granite--granite-4.0-350m",
        "HuggingFaceTB--SmolLM3-3B",
        "HuggingFaceTB--SmolVLM-256M-Instruct",
    ],
)
def test_a_published_config_made_small_matches_transformers(tmp_path, name):
    from transformers import AutoConfig

    if not (file := SAMPLES / f"{name}_config.json").exists():
        pytest.skip("The published configs are not here.")
    published = json.loads(file.read_text())
    assert spec_from(published, name).fallback is None
    written = json.dumps(shrunk(published))
    (tmp_path / "config.json").write_text(written)
    model = save_from(AutoConfig.from_pretrained(tmp_path), tmp_path)
    resaved = read_spec(tmp_path, name)
    (tmp_path / "config.json").write_text(written)  # in the publisher's own spelling
    assert read_spec(tmp_path, name).layers == resaved.layers
    assert_matches(tmp_path, model, warn=lambda message: None)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_a_mixture_saved_under_the_names_of_transformers_5_loads(tiny, tmp_path, family):
    reference(tiny(family)).save_pretrained(tmp_path, save_original_format=False)
    assert_matches(tmp_path, reference(tiny(family)))


def test_a_wrapper_may_leave_out_its_text_models_default_sizes():
    spec = spec_from({"model_type": "llava_next", "text_config": {"model_type": "mistral"}}, "llava")
    assert (spec.fallback, spec.hidden_size, spec.layers[0].mlp.width, len(spec.layers)) == (None, 4096, 14336, 32)
