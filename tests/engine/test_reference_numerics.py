"""Our decoder against transformers."""

import json
from importlib import resources

import pytest
import torch

from llama_wizard.footprint import state_bytes
from llama_wizard.providers.reference.engine.loop import Engine
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.text.model_text import ModelText
from llama_wizard.schemes import DEFAULT_INT8
from support.engine import (
    FP8,
    FP32,
    LIMITS,
    assert_matches_transformers,
    complete,
    greedy,
    load,
    logits_of,
    mean_kl,
    random_tokens,
    transformers_logits,
    transformers_model,
)
from support.models import edit_json, save_tiny_model

PROSE = resources.files("llama_wizard.templates").joinpath("prose.txt").read_text()
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6, "rms_norm_eps": 0.01}),
        ("llama", {"rope_parameters": {**LLAMA3, "rope_theta": 500.0}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 40, "hidden_act": "gelu_pytorch_tanh"}),
        ("llama", {"shard_size": "200KB", "dtype": "float32"}),
        ("gpt_neox", {}),
        ("gpt_neox", {"use_parallel_residual": False, "dtype": "float16", "hidden_act": "gelu_fast"}),
        ("gpt_neox", {"attention_bias": False, "tie_word_embeddings": True, "hidden_act": "relu"}),
    ],
)
def test_fp32_logits_match_on_tiny_models(tmp_path, family, settings):
    assert_matches_transformers(save_tiny_model(tmp_path, family, **settings))


@pytest.mark.parametrize(
    ("family", "older_keys"),
    [
        ("llama", {"rope_theta": 500, "rope_scaling": LLAMA3}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("gpt_neox", {"rotary_pct": 1.0, "rotary_emb_base": 300}),
    ],
)
def test_configs_from_transformers_4_match(tmp_path, family, older_keys):
    folder = save_tiny_model(tmp_path, family)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config))
    edit_json(folder / "config.json", **older_keys)
    assert_matches_transformers(folder)


@pytest.mark.parametrize(("cache_format", "limit"), [("fp16", 1e-4), ("bf16", 2e-4), ("e4m3", 0.01)])
def test_every_cache_format_stays_close(tiny_llama, cache_format, limit):
    tokens, loaded = random_tokens(64), load(tiny_llama, None, kv_cache_format=cache_format)
    assert mean_kl(transformers_logits(tiny_llama, tokens), logits_of(loaded.forward, tokens)) < limit
    assert loaded.kv_cache_bytes == state_bytes(loaded.spec, LIMITS.capacity(loaded.state), cache_format)


@pytest.mark.parametrize("model", ["smol_folder", "pythia_folder"])
def test_fp32_logits_and_greedy_tokens_match_on_real_models(request, model):
    folder = request.getfixturevalue(model)
    prompt, reference, limits = ModelText(folder).encode(PROSE)[:40], transformers_model(folder), Limits(64, 1)
    loaded, inputs = load(folder, FP32, limits), torch.tensor([prompt])
    torch.testing.assert_close(logits_of(loaded.forward, prompt), reference(inputs).logits[0], atol=1e-3, rtol=2e-4)
    expected = reference.generate(inputs, attention_mask=torch.ones_like(inputs), do_sample=False, max_new_tokens=16)
    assert complete(Engine(loaded, limits), prompt, greedy(16)) == expected[0, 40:].tolist()


@pytest.mark.parametrize(
    ("model", "limits"), [("smol_folder", {FP8: 0.015, DEFAULT_INT8: 0.003}), ("pythia_folder", {FP8: 0.03})]
)
def test_kl_from_float32_on_english_prose(request, model, limits):
    folder = request.getfixturevalue(model)
    tokens = ModelText(folder).encode(PROSE)[:1024]
    reference = transformers_logits(folder, tokens)
    for scheme, limit in limits.items():
        assert mean_kl(reference, logits_of(load(folder, scheme, Limits(1024, 1)).forward, tokens)) <= limit
