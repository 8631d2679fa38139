"""Adapters that PEFT saved, against PEFT."""

import shutil
import warnings

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma3Config

from llama_wizard import weight_cache
from llama_wizard.architecture import read_spec
from llama_wizard.checkpoint import read_headers
from llama_wizard.errors import BadInputError
from llama_wizard.inventory.overlay import read_overlay
from support.cli import llama
from support.engine import FP32, load, logits_of, mean_kl, random_tokens
from support.exports import export, gptq, save_meta_layout
from support.models import SIZES, edit_json, edit_tensors, save_adapter, save_tiny_model

TOKENS = random_tokens(40)
WEIGHTS = "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def adapted(source, folder, **settings):
    return save_adapter(source, folder, **settings)(torch.tensor([TOKENS])).logits[0].detach()


def ours(folder, adapter, scheme=FP32, tokens=TOKENS):
    return logits_of(load(folder, scheme, adapter=adapter, warn=lambda message: None).forward, tokens)


def read_back_by_peft(source, folder, config, vocab_size=None, saves_tables="auto"):
    """Saves a random adapter. Returns tokens that include the last of its vocabulary, and PEFT's logits for them."""

    def base():
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        if vocab_size:
            model.resize_token_embeddings(vocab_size)
        return model

    torch.manual_seed(1)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = base()
        if vocab_size and saves_tables:  # so that new rows differ from those that we would fill in
            for table in (model.get_input_embeddings(), model.get_output_embeddings()):
                table.weight[-3:] += 0.1 * torch.randn_like(table.weight[-3:])
        model = peft.get_peft_model(model, config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.03 * torch.randn_like(parameter)
        model.save_pretrained(folder, save_embedding_layers=saves_tables)
        size = vocab_size or SIZES["vocab_size"]
        tokens = [*(token % size for token in TOKENS), 5, size - 1, size - 2]
        return tokens, peft.PeftModel.from_pretrained(base(), folder)(torch.tensor([tokens])).logits[0]


def lora(*targets, **settings):
    return peft.LoraConfig(r=4, lora_alpha=10, target_modules=list(targets or ["v_proj"]), **settings)


TIED, TABLES, NEW = "gemma3_text", ["embed_tokens", "lm_head"], [263, 264, 265]
KINDS = {
    "grown": ("llama", lora(), 266),
    "grown and tied": (TIED, lora(), 266),
    "grown under transformers": ("gpt2", lora("c_attn"), 266),
    "shrunk": ("llama", lora(), 259),
    "grown, with a head's bias": ("gptj", lora(), 266),
    "grown, with the head spelled otherwise": ("gpt_neox", lora("dense"), 266),
    "copies of both tables": ("llama", lora(modules_to_save=TABLES), 266),
    "a copy of a tied embedding": (TIED, lora(modules_to_save=["embed_tokens"]), 266),
    "a copy of a tied head": (TIED, lora(modules_to_save=["lm_head"]), 266),
    "copies kept tied": (TIED, lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
    "factors for a tied embedding": (TIED, lora("embed_tokens"), 266),
    "factors for a tied head": (TIED, lora("lm_head"), 266),
    "factors kept tied": (TIED, lora("embed_tokens", ensure_weight_tying=True)),
    "factors for tied tables under transformers": ("gpt2", lora("wte", "c_proj", "lm_head")),
    "factors for unsaved tables": ("llama", lora(*TABLES), 266, False),
    "DoRA on tables": ("llama", lora(*TABLES, use_dora=True)),
    "tokens": ("llama", lora(trainable_token_indices=[5, 262])),
    "new tied tokens": (TIED, lora(trainable_token_indices=NEW), 266),
    "new tokens with unsaved tables": (TIED, lora(trainable_token_indices=NEW), 266, False),
    "tokens by table": (TIED, lora(trainable_token_indices={"embed_tokens": [5], "lm_head": [7, 9]})),
    "only tokens": (TIED, peft.TrainableTokensConfig(token_indices=NEW), 266),
    "a bias where the model has none": ("llama", lora("q_proj", "down_proj", lora_bias=True)),
    "PiSSA": ("llama", lora(init_lora_weights="pissa")),
    "OLoRA": ("gpt2", lora("c_fc", init_lora_weights="olora")),
    "MiCA": ("llama", lora(init_lora_weights="mica")),
    "VeLoRA": ("llama", lora(velora_config={"num_groups": 4})),
    "MonteCLoRA": ("llama", lora(monteclora_config={"num_samples": 2})),
    "IA3": ("qwen2", peft.IA3Config()),
    "IA3 on transposed layers": ("gpt2", peft.IA3Config()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_what_peft_writes_and_reads_back_gives_its_logits(tiny, tmp_path, kind):
    family, *recipe = KINDS[kind]
    tokens, expected = read_back_by_peft(tiny(family), tmp_path / "adapter", *recipe)
    found = ours(tiny(family), tmp_path / "adapter", tokens=tokens)
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "targets"),
    [
        ("mixtral", {"num_local_experts": 3}, {"target_modules": "all-linear"}),
        ("qwen3_moe", {"num_experts": 3, "moe_intermediate_size": 40}, {"target_modules": "all-linear"}),
        ("granitemoe", {"num_local_experts": 3}, {"target_parameters": ["gate_up_proj", "router.weight"]}),
        ("gpt_oss", {"num_local_experts": 3, "intermediate_size": 144}, {"target_parameters": ["experts.down_proj"]}),
    ],
)
def test_factors_for_a_mixtures_experts_are_shared_out_as_peft_does(tmp_path, family, settings, targets):
    source = save_tiny_model(tmp_path / "model", family, num_key_value_heads=2, num_experts_per_tok=2, **settings)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 10, "target_modules": ["v_proj"], **targets})
    tokens, expected = read_back_by_peft(source, tmp_path / "adapter", config)
    torch.testing.assert_close(ours(source, tmp_path / "adapter", tokens=tokens), expected, atol=5e-4, rtol=1e-4)


def test_the_new_vocabulary_is_known_from_headers(tiny, tmp_path):
    read_back_by_peft(tiny(TIED), tmp_path / "adapter", lora(), 266)
    overlay = read_overlay(tmp_path / "adapter", read_spec(tiny(TIED), "tiny"), read_headers(tiny(TIED)))
    assert overlay.spec.vocab_size == 266
    assert overlay.tensors["lm_head.weight"].shape == overlay.tensors["model.embed_tokens.weight"].shape == (266, 144)


def test_a_model_with_a_vision_tower_takes_adapters_for_all_of_it_or_for_its_text_model(tiny, tmp_path):
    text = AutoModelForCausalLM.from_pretrained(tiny(TIED), dtype=torch.float32)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = {**sizes, "image_size": 8, "patch_size": 4}
    whole = AutoModelForCausalLM.from_config(
        Gemma3Config(text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    for source, targets in ((tmp_path / "whole", ["q_proj", "patch_embedding"]), (tiny(TIED), ["q_proj", "lm_head"])):
        tokens, expected = read_back_by_peft(source, tmp_path / "adapter", lora(*targets))
        found = ours(tmp_path / "whole", tmp_path / "adapter", tokens=tokens)
        torch.testing.assert_close(found, expected, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_heads_that_only_training_uses_are_ignored(tiny, tmp_path, family):
    expected = adapted(tiny(family), tmp_path / "adapter")
    head = {"v_head.summary.weight": torch.ones(1, 144), "v_head.summary.bias": torch.ones(1)}
    edit_tensors(shutil.copytree(tiny(family), tmp_path / "model"), head)
    edit_tensors(tmp_path / "adapter", {f"base_model.model.{name}": value for name, value in head.items()}, WEIGHTS)
    torch.testing.assert_close(ours(tmp_path / "model", tmp_path / "adapter"), expected, atol=2e-4, rtol=1e-4)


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
    reference, notes = export(tiny("llama"), tmp_path / "gptq", gptq(desc_act=True), config), []
    expected = adapted(reference, tmp_path / "adapter", target_modules=["q_proj", "v_proj"])
    loaded = load(tmp_path / "gptq", None, adapter=tmp_path / "adapter", warn=notes.append)
    assert mean_kl(expected, logits_of(loaded.forward, TOKENS)) < 1e-3
    assert "rounded again" in notes[0]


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
        ({}, {"peft_type": "PREFIX_TUNING"}, "sets peft_type to 'PREFIX_TUNING'"),
        ({}, {"task_type": "SEQ_CLS"}, "trained to generate text"),
        ({f"{QUERY}.trainable_tokens_delta": torch.ones(1, 144)}, {}, "a list of token ids"),
        ({}, {"use_dora": True}, "no lora_magnitude_vector"),
        ({}, {"init_lora_weights": "corda"}, "plain LoRA"),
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
