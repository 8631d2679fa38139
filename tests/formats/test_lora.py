"""Adapters that PEFT saved, against PEFT."""

import pytest
import torch

from llama_wizard import weight_cache
from llama_wizard.errors import BadInputError
from support.cli import llama
from support.engine import FP32, load, logits_of, mean_kl, random_tokens
from support.exports import export, gptq, save_meta_layout
from support.models import edit_json, edit_tensors, save_adapter, save_tiny_model

TOKENS = random_tokens(40)
WEIGHTS = "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def adapted(source, folder, **settings):
    return save_adapter(source, folder, **settings)(torch.tensor([TOKENS])).logits[0].detach()


def ours(folder, adapter, scheme=FP32):
    return logits_of(load(folder, scheme, adapter=adapter, warn=lambda message: None).forward, TOKENS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"up_proj": 2}, "alpha_pattern": {"0.self_attn.q_proj": 30}}),
        ("llama", {"use_dora": True, "safe_serialization": False}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["norm"]}),
        ("gemma3_text", {"target_modules": ["embed_tokens", "v_proj"]}),
        ("gpt_neox", {"lora_bias": True, "bias": "all", "modules_to_save": ["embed_out", "lm_head"]}),
        ("gptj", {}),
        ("phi3", {}),
        ("gpt2", {"fan_in_fan_out": True}),
    ],
)
def test_a_merged_adapter_matches_peft(tiny, tmp_path, family, settings):
    expected = adapted(tiny(family), tmp_path / "adapter", **settings)
    torch.testing.assert_close(ours(tiny(family), tmp_path / "adapter"), expected, atol=2e-4, rtol=1e-4)
    assert mean_kl(expected, ours(tiny(family), None)) > 0.01


def test_an_alpha_pattern_may_be_anchored_at_the_models_root(tiny, tmp_path):
    expected = adapted(tiny("llama"), tmp_path / "adapter", alpha_pattern={"^model.layers.0.self_attn.v_proj": 90})
    torch.testing.assert_close(ours(tiny("llama"), tmp_path / "adapter"), expected, atol=2e-4, rtol=1e-4)


def test_an_adapter_fits_metas_layout_too(tiny, tmp_path):
    expected = adapted(tiny("llama"), tmp_path / "adapter")
    folder = save_meta_layout(tiny("llama"), tmp_path / "meta", 2)
    torch.testing.assert_close(ours(folder, tmp_path / "adapter"), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.slow
def test_an_adapter_on_a_quantized_checkpoint_says_what_it_costs(tiny, tmp_path):
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    reference, warnings = export(tiny("llama"), tmp_path / "gptq", gptq(desc_act=True), config), []
    expected = adapted(reference, tmp_path / "adapter", target_modules=["q_proj", "v_proj"])
    loaded = load(tmp_path / "gptq", None, adapter=tmp_path / "adapter", warn=warnings.append)
    assert mean_kl(expected, logits_of(loaded.forward, TOKENS)) < 1e-3
    assert "rounded again" in warnings[0]


def test_the_weight_cache_tells_adapters_apart(tiny, tmp_path):
    def answer(*flags):
        return llama("run", tiny("llama"), "Hi", "--temperature", 0, "--max-tokens", 12, *flags).out

    save_adapter(tiny("llama"), tmp_path / "adapter")
    plain, first = answer(), answer("--adapter", tmp_path / "adapter")
    edit_json(tmp_path / "adapter" / "adapter_config.json", lora_alpha=400)
    assert len({plain, first, answer("--adapter", tmp_path / "adapter")}) == 3
    assert answer() == plain and len(weight_cache.cached_files()) == 2


@pytest.mark.parametrize(
    ("tensors", "settings", "cause"),
    [
        ({f"{QUERY}.lora_B.weight": None}, {}, "lora_A.weight has no lora_B"),
        ({f"{QUERY}.lora_A.weight": torch.full((4, 144), torch.nan)}, {}, "lora_A.weight holds NaN"),
        ({f"{QUERY}.lora_E": torch.ones(4)}, {}, "lora_E has no place"),
        ({}, {"peft_type": "IA3"}, "a LoRA adapter"),
        ({}, {"use_dora": True}, "no lora_magnitude_vector"),
        ({}, {"init_lora_weights": "pissa"}, "plain LoRA"),
        ({}, {"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
    ],
)
def test_a_bad_adapter_is_refused(tiny, tmp_path, tensors, settings, cause):
    save_adapter(tiny("llama"), tmp_path / "adapter")
    edit_tensors(tmp_path / "adapter", tensors, WEIGHTS)
    edit_json(tmp_path / "adapter" / "adapter_config.json", **settings)
    with pytest.raises(BadInputError, match=cause):
        load(tiny("llama"), adapter=tmp_path / "adapter")


def test_an_adapter_for_another_model_or_in_a_models_place_is_refused(tiny, tmp_path):
    save_adapter(save_tiny_model(tmp_path / "other", "llama", hidden_size=96), tmp_path / "adapter")
    assert "trained on this model" in llama("run", tiny("llama"), "Hi", "--adapter", tmp_path / "adapter", code=2).err
    assert "is an adapter" in llama("run", tmp_path / "adapter", "Hi", code=2).err
    assert "no adapter_config.json" in llama("run", tiny("llama"), "Hi", "--adapter", tiny("llama"), code=2).err
