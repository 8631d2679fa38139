"""A model that runs partly on the C kernels. Plain torch on the CPU stands in for the card's back end."""

import functools
from dataclasses import replace

import pytest
import torch

from llama_wizard import gpu_kernels, hardware
from llama_wizard.errors import BadInputError, MachineError
from llama_wizard.generation import Sampling
from llama_wizard.providers.reference import assembly
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.engine.loop import Engine
from llama_wizard.providers.reference.kernels.cpu import library
from llama_wizard.providers.reference.kernels.machine import Machine
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.model.decision import Device
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.planner.plan import Planner
from llama_wizard.providers.reference.provider import ReferenceProvider
from llama_wizard.providers.registry import LoggingReporter
from llama_wizard.schemes import DEFAULT_INT4, Scheme
from llama_wizard.server.ollama import models as ollama
from support.engine import (
    FP8,
    Drafter,
    generated,
    load,
    logits_alone,
    mean_kl,
    random_tokens,
    run_on,
    run_to_end,
)
from support.gpu import T4
from support.models import save_tiny_model

FP16, TOKENS = Scheme("fp16"), random_tokens(70)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda family, **more: save_tiny_model(tmp_path_factory.mktemp(family), family, **more))


@pytest.fixture
def card(monkeypatch):
    run_on(monkeypatch, TorchBackend("cpu"), T4)


@pytest.mark.parametrize(
    ("family", "offload"),
    [
        ("llama", 1),
        ("llama", 2),  # only the head is left
        ("qwen3_moe", "experts"),  # its first layer has none
        ("gpt_oss", "experts"),  # biases
        ("lfm2_moe", "experts"),  # a bias on the choice of experts
        ("gemma4_text", "experts"),  # a scale for each expert, and a norm after them
        ("gemma4_text", 4),  # per-layer embeddings
    ],
)
def test_the_logits_are_those_of_the_whole_model(card, tiny, family, offload):
    whole, parted = (load(tiny(family), FP16, offload=each) for each in ("none", offload))
    assert parted.decision.offload.weights_bytes > 0 and parted.model.weights.matrix_bytes < whole.weights_bytes
    assert (parted.weights_bytes, parted.kv_cache_bytes) == (whole.weights_bytes, whole.kv_cache_bytes)
    torch.testing.assert_close(logits_alone(parted, TOKENS, 33), logits_alone(whole, TOKENS, 33), atol=5e-3, rtol=0)


@pytest.mark.parametrize(("scheme", "cache"), [(FP8, "e4m3"), (DEFAULT_INT4, "bf16")], ids=str)
@pytest.mark.parametrize("offload", [1, "experts"])
def test_both_parts_are_quantized_as_the_whole_is(card, tiny, scheme, cache, offload):
    whole, parted, exact = (
        logits_alone(load(tiny("gpt_oss"), held, offload=each, kv_cache_format=cache), TOKENS)
        for held, each in ((scheme, "none"), (scheme, offload), (FP16, "none"))
    )
    assert mean_kl(whole, parted) < mean_kl(whole, exact) / 3


@pytest.mark.parametrize(
    ("family", "offload"), [("llama", 1), ("gpt_oss", 1), ("qwen3_5_moe_text", 1), ("qwen3_5_moe_text", "experts")]
)
def test_beams_reuse_drafts_and_preemption_keep_both_parts_in_step(card, tiny, family, offload):
    """Each of the three families has another kind of state in its first layer."""
    limits = Limits(96, 4, 24, 8, kv_cache_tokens=160)

    def run(offload, drafter=None):
        loaded = load(tiny(family), FP16, limits, offload=offload)
        engine = Engine(loaded, limits, speculator=drafter)
        plain = [engine.add(random_tokens(20, seed), Sampling(temperature=0, max_tokens=16)) for seed in range(3)]
        run_to_end(engine)
        engine = Engine(loaded, limits)
        crowd = [engine.add(random_tokens(30, seed), Sampling(temperature=0, max_tokens=38)) for seed in range(2)]
        crowd.append(engine.add(TOKENS[:10], Sampling(beam_width=2, max_tokens=12)))
        run_to_end(engine)
        crowd.append(engine.add([*crowd[1].tokens, 5], Sampling(temperature=0, max_tokens=3)))
        run_to_end(engine)
        assert engine.scheduler.preemptions and crowd[-1].reused
        return [each.tokens for each in plain], [generated(each) for each in crowd]

    expected = run("none")
    assert run(offload, Drafter(expected[0])) == expected


def on_small_card(monkeypatch, config, share):
    """The plan for a card that has room for that share of the weights. A start then finds the same card."""
    monkeypatch.setattr(gpu_kernels, "workspace_bytes", lambda spec, max_batch_size: 0)
    monkeypatch.setattr(gpu_kernels, "CONTEXT_BYTES", 0)

    def plan(gpu):
        return Planner(Machine("test", 2**34, 2, library.choose_isa(), (gpu,))).plan(config)

    whole = plan(T4).needs[0]
    gpu = replace(T4, free_bytes=whole.total_bytes - int((1 - share) * whole.weights_bytes))
    run_on(monkeypatch, TorchBackend("cpu"), gpu)
    monkeypatch.setattr(assembly, "find_device", lambda wanted: Device("cuda:0", gpu))
    return plan(gpu)


class Recording(LoggingReporter):
    def __init__(self):
        self.warnings = []

    def warn(self, message):
        self.warnings.append(message)


@pytest.mark.parametrize(
    ("share", "has_draft", "split"),
    [
        (0.9, False, "the experts of 1 of 4 layers"),
        (0.15, False, "1 of 4 layers and the experts of the rest"),
        (0.9, True, None),
    ],
)
def test_a_start_carries_out_the_split_that_was_planned(monkeypatch, tiny, share, has_draft, split):
    folder = str(tiny("mixtral", num_hidden_layers=4, num_local_experts=12))
    draft = str(tiny("llama", num_hidden_layers=1, hidden_size=48, intermediate_size=40)) if has_draft else None
    config = ReferenceConfig(model=folder, draft_model=draft, quantization="fp16", max_seq_len=64, threads=2)
    plan, reporter = on_small_card(monkeypatch, config, share), Recording()
    parts = assembly.assemble(config, reporter)
    assert plan.fits and parts.loaded.decision.offload == plan.offload and split in (None, str(plan.offload))
    assert parts.limits == plan.limits and plan.limits.prefill_tokens == Limits.prefill_tokens
    on_card = [each.model for each in (parts.loaded, parts.draft) if each]
    assert plan.needs[0].weights_bytes == sum(model.weights.matrix_bytes for model in on_card)
    assert plan.needs[0].kv_cache_bytes == sum(model.storage.nbytes for model in on_card)
    assert parts.loaded.offloaded_bytes == plan.needs[1].weights_bytes + plan.needs[1].kv_cache_bytes
    assert f"The CPU runs {plan.offload} (" in parts.summary and "tokens/s" in parts.summary
    assert any(f"the CPU runs {plan.offload}" in warning for warning in reporter.warnings)


def test_ollamas_clients_are_told_how_much_is_on_the_card(card, monkeypatch, tiny_llama):
    monkeypatch.setattr(assembly, "find_device", lambda wanted: Device("cuda:0", T4))
    provider = ReferenceProvider(ReferenceConfig(model=str(tiny_llama), offload=1), LoggingReporter())
    provider.close()
    listed = ollama.process(replace(provider.info, device="cuda:0"), "tiny")
    assert 0.4 < listed["size_vram"] / listed["size"] < 0.7


def test_a_start_refuses_without_offload_or_without_room_on_the_host(monkeypatch, tiny_llama):
    config = ReferenceConfig(model=str(tiny_llama), max_seq_len=64)
    assert on_small_card(monkeypatch, config, 0.7).offload
    with pytest.raises(MachineError, match=r"The weights of .* cuda:0 has"):
        assembly.assemble(config.model_copy(update={"offload": "none"}), Recording())
    monkeypatch.setattr(hardware, "available_memory", lambda: 1000)
    with pytest.raises(MachineError, match=r"the CPU's part of .* cpu has"):
        assembly.assemble(config, Recording())


def test_what_cannot_be_offloaded_is_refused_by_name(card, monkeypatch, tiny, tiny_llama):
    with pytest.raises(BadInputError, match=r"share a KV cache.*Set it to 4,"):
        load(tiny("gemma4_text"), offload=2)
    with pytest.raises(MachineError, match="held in fp32"):
        load(tiny_llama, Scheme("fp32"), offload=1)
    with pytest.raises(BadInputError, match="runs through transformers"):
        load(tiny("gpt2", n_embd=48, n_head=2, n_layer=1), offload=1)
    monkeypatch.setattr(library, "load_fault", lambda: "No compiler")
    with pytest.raises(MachineError, match="No compiler, so no part"):
        load(tiny_llama, offload=1)
