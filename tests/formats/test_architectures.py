"""Each architecture of our decoder, against transformers."""

import functools
import json

import pytest
import torch

from llama_wizard.architecture import read_spec
from llama_wizard.checkpoint import read_headers
from llama_wizard.inventory.contents import take_inventory
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.model.limits import Limits
from support.engine import (
    FP32,
    QUANTIZED,
    SIXTEEN_BIT,
    assert_matches_transformers,
    load,
    logits_of,
    mean_kl,
    random_tokens,
    transformers_logits,
)
from support.models import FAMILIES, SIZES, edit_json, save_byte_tokenizer, save_tiny_model

TOKENS = random_tokens(64)
KL_LIMITS = {"e4m3": 0.012, "e5m2": 0.045, "int8": 0.0008, "int4": 0.12, "bf16": 1e-4, "fp16": 1e-4, "fp32": 1e-6}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
LONG = {"short_factor": [1 + i / 9 for i in range(9)], "long_factor": [2.0 + i for i in range(9)]}
LONG_PHI = {
    "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75, **LONG},
    "original_max_position_embeddings": 64,
}

expected_logits = functools.cache(lambda folder: transformers_logits(folder, TOKENS))


@pytest.mark.parametrize("scheme", [*QUANTIZED, *SIXTEEN_BIT, FP32], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_architecture_with_every_quantization(tiny, family, scheme):
    folder = tiny(family)
    loaded = load(folder, scheme)
    assert loaded.spec.fallback is None
    assert mean_kl(expected_logits(folder), logits_of(loaded.forward, TOKENS, chunk=27)) < KL_LIMITS[scheme.format]
    for tensors in (read_headers(folder), {}):
        assert (
            take_inventory(folder, family, tensors).weights_bytes(scheme, loaded.decision.head) == loaded.weights_bytes
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": None, "head_dim": 40}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}),
        ("qwen3", {"attention_bias": True, "rope_parameters": {**YARN, "attention_factor": 1.3, "beta_fast": 4.0}}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}}),
        ("phi3", {"sliding_window": 33}),
        ("gptj", {"rotary_dim": 24, "n_inner": None, "intermediate_size": 576}),
    ],
)
def test_optional_features(tmp_path, family, settings):
    assert_matches_transformers(save_tiny_model(tmp_path, family, **settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "removed", "older_keys"),
    [
        (
            "gemma3_text",
            ["rope_parameters", "layer_types"],
            {
                "sliding_window_pattern": 2,
                "rope_theta": 900.0,
                "rope_local_base_freq": 70.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
        ("qwen2", ["layer_types"], {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 0}),
        ("qwen2", ["layer_types"], {"use_sliding_window": False, "sliding_window": 9, "max_window_layers": 0}),
    ],
)
def test_configs_from_transformers_4(tmp_path, family, removed, older_keys):
    file = save_tiny_model(tmp_path, family) / "config.json"
    file.write_text(json.dumps({key: each for key, each in json.loads(file.read_text()).items() if key not in removed}))
    edit_json(file, **older_keys)
    assert_matches_transformers(tmp_path)


def test_phi_3_rotates_by_its_short_factors_unless_a_longer_context_is_asked_for(tmp_path):
    folder, warnings = save_tiny_model(tmp_path, "phi3", **LONG_PHI), []
    assert ReferenceConfig(model=str(folder)).context_length(folder) == 64
    ours = logits_of(load(folder, FP32, Limits(64, 1)).forward, TOKENS)
    torch.testing.assert_close(ours, transformers_logits(folder, TOKENS), atol=1e-4, rtol=1e-4)
    assert_matches_transformers(folder, warn=warnings.append)
    assert "max_seq_len above 64" in warnings[0]


@pytest.mark.slow
def test_the_text_model_of_a_gemma_3_that_also_sees(tmp_path):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(text_config=SIZES | FAMILIES["gemma3_text"], vision_config=vision, mm_tokens_per_image=4)
    torch.manual_seed(0)
    Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    save_byte_tokenizer(tmp_path)
    warnings = []
    assert_matches_transformers(tmp_path, warn=warnings.append)
    assert "takes no images" in warnings[0]


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {"hidden_act": "mish"}), ("gemma3_text", {"final_logit_softcapping": 1.5})],
)
def test_a_feature_that_our_decoder_lacks_goes_to_transformers(tmp_path, family, settings):
    folder, warnings = save_tiny_model(tmp_path, family, **settings), []
    assert read_spec(folder, "tiny").fallback
    assert_matches_transformers(folder, warn=warnings.append)
    assert "slower" in warnings[0] and next(iter(settings)) in warnings[0]
