"""Plans of mixtures, hybrids and quantized checkpoints, most of them from a config alone."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from llama_wizard import footprint, gpu_kernels, weight_cache
from llama_wizard.architecture import spec_from
from llama_wizard.errors import MachineError
from llama_wizard.model_names import catalogue_entry, resolve_model
from llama_wizard.providers.coercion import coerce
from llama_wizard.providers.reference.assembly import assemble
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.kernels.machine import this_machine
from llama_wizard.providers.reference.loading.fit import check_fit
from llama_wizard.providers.reference.planner.machines import read_hardware
from llama_wizard.providers.reference.planner.plan import Planner
from llama_wizard.providers.registry import LoggingReporter
from support.cli import llama
from support.models import save_tiny_model

GIB = 2**30
SAMPLES = Path(__file__).parents[3] / "shared" / "samples" / "model-configs"
# The sizes of OLMoE-1B-7B, which only transformers runs.
OLMOE = {
    "model_type": "olmoe",
    "vocab_size": 50304,
    "hidden_size": 2048,
    "intermediate_size": 1024,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_experts": 64,
    "num_experts_per_tok": 8,
}


def plan(*arguments, code=0):
    return llama("plan", *arguments, "--json", code=code).json()


def planned(hardware, **settings):
    return Planner(read_hardware(hardware)).plan(coerce(ReferenceConfig, settings))


def planned_here(config):
    return Planner(this_machine()).plan(config)


def config_of(name):
    return catalogue_entry(resolve_model(name)).config


def only_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def sample(name):
    if not SAMPLES.exists():
        pytest.skip("The sample configs are not beside this checkout.")
    return json.loads((SAMPLES / f"{name}_config.json").read_text())


@pytest.mark.parametrize(
    ("name", "quantization", "gibibytes"),
    [("qwen3.6:35b", "int4", 18.3), ("gemma4:26b", "int4", 14), ("gpt-oss:20b", "auto", 12.3)],
)
def test_todays_mixtures_fit_a_24_gb_card_by_their_configs(tmp_path, name, quantization, gibibytes):
    arguments = ("--hardware", "rtx4090", "--quantization", quantization)
    result = plan(only_config(tmp_path, config_of(name)), *arguments)
    assert result["memory"]["weights_bytes"] == pytest.approx(gibibytes * GIB, rel=0.05)
    assert result["missing_files"] == "weights" and "has no weights" in result["notes"][-1]
    assert result["memory"] == plan(name, *arguments)["memory"]


def test_a_mixture_holds_every_expert_and_reads_only_some():
    mixture, dense = (planned("cpu:64gb", model=name) for name in ("qwen3:30b-a3b", "qwen3:32b"))
    assert mixture.needs[0].weights_bytes == pytest.approx(30.2e9, rel=0.02)
    assert mixture.facts.weights(mixture.decision).active == pytest.approx(3.05e9, rel=0.02)
    assert mixture.tokens_per_second > 9 * dense.tokens_per_second
    printed = llama("plan", "qwen3:30b-a3b", "--hardware", "rtx4090", "--offload", "none", code=3).out
    assert "31B parameters (3.0B active)" in printed and "a token reads 3.1 GiB" in printed


def test_only_full_attention_grows_with_the_context():
    def growth(model):
        short, long = (planned("h100", model=model, max_seq_len=length).needs[0] for length in (16384, 32768))
        assert short.recurrent_state_bytes == long.recurrent_state_bytes
        return (long.kv_cache_bytes - short.kv_cache_bytes) // 16384

    # Layers of full attention x KV heads x head size x keys and values x bytes.
    assert growth("qwen3.5:9b") == 8 * 4 * 256 * 2 * 2
    assert growth("gpt-oss:20b") == 12 * 8 * 64 * 2 * 2


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text"])
def test_the_engine_holds_and_caches_what_was_planned(tmp_path, family):
    folder = save_tiny_model(tmp_path / family, family)
    config = coerce(ReferenceConfig, {"model": str(folder), "device": "cpu", "max_batch_size": 2})
    first, loaded = planned_here(config), assemble(config, LoggingReporter()).loaded
    need = first.needs[0]
    assert need.weights_bytes == loaded.weights_bytes
    assert need.kv_cache_bytes + need.recurrent_state_bytes == loaded.kv_cache_bytes
    assert bool(need.recurrent_state_bytes) == family.startswith("qwen")
    # Padding and small tensors are much of a file as small as this.
    [cached] = [file for file in weight_cache.cached_files() if file.model == str(folder)]
    assert need.weights_bytes < first.weight_cache_bytes <= cached.size

    warm = planned_here(config)
    assert (warm.is_warm, warm.weight_cache_bytes) == (True, 0)
    assert warm.needs[0].overhead_bytes < need.overhead_bytes
    (folder / "model.safetensors").touch()  # the next start quantizes again
    assert not planned_here(config).is_warm


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "unheard_of"}, "no causal language model that llama-wizard or transformers"),
        ({"model_type": "own", "auto_map": {"AutoModelForCausalLM": "own.Model"}}, "--trust-remote-code"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "does not read"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "experts that are stored in int4"),
    ],
)
def test_what_a_start_would_refuse_is_not_approved(tmp_path, changes, cause):
    assert cause in llama("plan", only_config(tmp_path, OLMOE | changes), "--hardware", "h100", code=2).err


def test_a_draft_with_another_vocabulary_is_not_approved():
    refused = llama("plan", "llama3.1:8b", "--draft-model", "smollm2:135m", "--hardware", "h100", code=2)
    assert "different vocabulary" in refused.err


def test_a_folder_that_lacks_files_is_planned_but_not_installed(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    assert plan(folder)["missing_files"] == "tokenizer"
    (folder / "model.safetensors").unlink()
    (file := tmp_path / "demo.json").write_text(
        json.dumps({"version": 1, "name": "demo", "provider": {"model": str(folder)}})
    )
    assert "has no weights" in llama("install", file, code=2).err


def test_experts_under_transformers_count_at_their_real_size(tmp_path):
    result = plan(only_config(tmp_path, OLMOE), "--hardware", "rtx3060", "--quantization", "int4", code=3)
    assert result["memory"]["weights_bytes"] > 16 * 64 * 3 * 1024 * 2048 * 2
    assert result["quantization"].startswith("bf16 experts")
    assert result["parameters"] == pytest.approx(6.9e9, rel=0.01)


def test_trusted_code_is_planned_as_transformers_runs_it(tmp_path):
    folder = only_config(tmp_path, config_of("smollm2:135m") | {"auto_map": {"AutoModelForCausalLM": "own.Model"}})
    assert not planned("cpu:8gb", model=folder).facts.spec.fallback
    assert planned("cpu:8gb", model=folder, trust_remote_code=True).facts.spec.fallback


def test_an_adapters_grown_vocabulary_counts(tiny_llama, tmp_path):
    import numpy as np
    from safetensors.numpy import save_file

    plain = planned("cpu:8gb", model=str(tiny_llama), quantization="none")
    spec = plain.facts.spec
    table = np.zeros((spec.vocab_size + 1000, spec.hidden_size), np.float16)
    tables = {f"base_model.model.{name}.weight": table for name in ("model.embed_tokens", "lm_head")}
    save_file(tables, tmp_path / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "modules_to_save": ["embed_tokens", "lm_head"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    adapted = planned("cpu:8gb", model=str(tiny_llama), quantization="none", adapter=str(tmp_path))
    assert adapted.needs[0].weights_bytes - plain.needs[0].weights_bytes == 1000 * spec.hidden_size * 2


def test_a_shared_pool_is_offered_where_a_context_for_each_does_not_fit():
    busy = ("llama3.1:8b", "--hardware", "rtx4090", "--max-batch-size", 64, "--max-seq-len", "32k")
    offered = plan(*busy, code=3)["alternatives"][0]["changes"]
    assert list(offered) == ["kv_cache_tokens"] and offered["kv_cache_tokens"] > 65536
    assert plan(*busy, "--kv-cache-tokens", "64k")["memory"]["kv_cache_bytes"] == 8 * GIB
    assert "65536 tokens shared by 64 requests" in llama("plan", *busy, "--kv-cache-tokens", "64k").out
    assert plan(*busy, "--kv-cache-tokens", "512k", code=3)["alternatives"][0]["changes"] == offered


@pytest.mark.parametrize("beyond", [0, 64])
def test_a_start_accepts_the_longest_context_that_the_plan_did(beyond):
    planner, config = Planner(read_hardware("t4")), coerce(ReferenceConfig, {"model": "llama3.1:8b"})
    longest = planner.plan(config.model_copy(update={"max_seq_len": planner.largest(config, "max_seq_len") + beyond}))
    need = longest.needs[0]
    # By the time that the engine looks, its CUDA context has been made.
    card = replace(longest.gpu, free_bytes=longest.gpu.free_bytes - gpu_kernels.CONTEXT_BYTES)
    device = replace(longest.decision.device, gpu=card)
    arguments = ("8B", device, longest.facts.spec, longest.limits, need.weights_bytes, need.kv_cache_bytes, pytest.fail)
    if beyond:
        with pytest.raises(MachineError, match="for a full KV cache"):
            check_fit(*arguments)
    else:
        check_fit(*arguments)


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("HuggingFaceTB--SmolLM3-3B", "SmolLM3-3B"),
        ("Qwen--Qwen3-30B-A3B", "qwen3:30b-a3b"),
        ("Qwen--Qwen3.5-27B", "qwen3.5:27b"),
        ("Qwen--Qwen3.5-35B-A3B", "qwen3.5:35b"),
        ("Qwen--Qwen3.5-122B-A10B", "qwen3.5:122b"),
        ("nvidia--Qwen3.6-27B-NVFP4", "qwen3.6:27b"),
        ("Qwen--Qwen3.6-35B-A3B", "qwen3.6:35b"),
        ("Qwen--Qwen3.8-27B", "qwen3.8:27b"),
        ("google--gemma-4-26B-A4B", "gemma4:26b"),
        ("nvidia--Gemma-4-31B-IT-NVFP4", "gemma4:31b"),
        ("ibm-granite--granite-3.1-1b-a400m-instruct", "granite3.1-moe:1b"),
        ("ibm-granite--granite-4.0-350m", "granite4:350m"),
        ("openai--gpt-oss-20b", "gpt-oss:20b"),
        ("openai--gpt-oss-120b", "gpt-oss:120b"),
    ],
)
def test_the_catalogue_agrees_with_published_configs(file, name):
    def sizes(config):
        spec = spec_from(config, name)
        state = footprint.state_of(spec)
        return spec.layer_parts, spec.vocab_size, spec.context, spec.tied_head, state, spec.is_multimodal

    assert sizes(config_of(name)) == sizes(sample(file))


@pytest.mark.parametrize(
    ("file", "format", "billions"),
    [
        ("Qwen--Qwen3-30B-A3B-FP8", "e4m3", 30.5),
        ("nvidia--Qwen3.6-35B-A3B-NVFP4", "e2m1", 34.7),
        ("nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", None, 31.6),
    ],
)
def test_published_configs_are_planned_as_they_are_stored(tmp_path, file, format, billions):
    result = planned("h100", model=only_config(tmp_path, sample(file)))
    stored = result.facts.inventory.scheme
    assert (stored and stored.format) == format
    assert result.facts.parameters == pytest.approx(billions * 1e9, rel=0.05)
    bytes_each = {"e4m3": 1, "e2m1": 0.625, None: 2}[format]
    assert result.needs[0].weights_bytes == pytest.approx(billions * 1e9 * bytes_each, rel=0.1)
