"""Plans for a model that is larger than its card."""

import random
from dataclasses import replace

import pytest

from llama_wizard.distributions.file.answers import from_answers
from llama_wizard.errors import BadInputError
from llama_wizard.model_names import catalogue
from llama_wizard.providers.coercion import coerce
from llama_wizard.providers.ray.config import RayConfig
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.planner.machines import card_names, read_hardware
from llama_wizard.providers.reference.planner.plan import Planner
from llama_wizard.wizard.actions import room
from llama_wizard.wizard.plan import fit
from support.cli import llama

GIB = 2**30
DENSE = ("qwen3:32b", "--hardware", "rtx3060", "--quantization", "int4")
MIXTURE = ("qwen3:30b-a3b", "--hardware", "rtx3060", "--quantization", "int4")


def plan(*arguments, code=0):
    return llama("plan", *arguments, "--json", code=code).json()


def test_a_model_larger_than_its_card_fits_by_offloading():
    parted, refused = plan(*DENSE), plan(*DENSE, "--offload", "none", code=3)
    card, host = parted["devices"]
    assert parted["fits"] and host["weights_bytes"] == parted["offload"]["weights_bytes"]
    for part in ("weights_bytes", "kv_cache_bytes"):
        assert card[part] + host[part] == refused["memory"][part]
    assert parted["max_seq_len"] == 4096  # a context that is left open does not grow at the cost of speed
    speed = "estimated_decode_tokens_per_second"
    assert 1 < parted[speed] < refused[speed]
    assert refused["offload"] is None and refused["alternatives"][0]["flags"] == ["--offload", "auto"]

    text = llama("plan", *DENSE).out
    assert f"{parted['offload']['layers']} of 64 layers on the CPU" in text and "(an estimate)" in text
    assert "It fits by offloading, if" in text and "of system memory is free" in text


def test_the_plan_says_what_a_larger_cache_costs_a_model_that_is_offloaded():
    usual, long = plan(*DENSE), plan(*DENSE, "--max-seq-len", "32k")
    assert long["offload"]["layers"] > (layers := usual["offload"]["layers"])
    assert f"it would run {layers} of 64 layers" in long["notes"][0] and "would run" not in usual["notes"][0]


def test_a_cache_that_is_too_large_is_met_by_a_pool_and_not_by_offloading():
    busy = ("llama3.1:8b", "--hardware", "rtx4090", "--max-batch-size", 64, "--max-seq-len", "32k")
    pooled, refused = plan(*busy, "--kv-cache-tokens", "64k"), plan(*busy, code=3)
    assert pooled["fits"] and pooled["offload"] is None and refused["offload"] is None


def test_experts_go_first_and_then_whole_layers():
    experts = plan(*MIXTURE)
    assert experts["offload"]["layers"] == 0 < experts["offload"]["expert_layers"] < 48
    layers = plan(*MIXTURE, "--offload", experts["offload"]["expert_layers"])
    assert layers["offload"]["weights_bytes"] > experts["offload"]["weights_bytes"]
    assert plan(*MIXTURE, "--offload", "experts")["offload"]["expert_layers"] == 48
    smaller = plan("qwen3:30b-a3b", "--hardware", "rtx3060:2.5gb", "--quantization", "fp8")["offload"]
    assert smaller["layers"] > 0 and smaller["layers"] + smaller["expert_layers"] == 48


def test_what_would_keep_it_whole_on_the_cards_is_offered():
    parted = plan("llama3.1:70b", "--hardware", "4xa100:40gb")
    assert parted["offload"] and parted["alternatives"][0]["changes"] == {"tensor_parallel_size": 2}
    for alternative in parted["alternatives"]:
        assert plan("llama3.1:70b", "--hardware", "4xa100:40gb", *alternative["flags"])["offload"] is None


@pytest.mark.parametrize("seed", range(2))
def test_only_the_weights_bring_it_about_and_it_takes_no_more_than_it_must(seed):
    chance, offloaded = random.Random(seed), 0
    for _ in range(25):
        planner, entry = Planner(read_hardware(chance.choice(card_names()[:17]))), chance.choice(catalogue())
        settings = {"model": entry.id, "quantization": chance.choice(["fp8", "none", "int4"]), "max_seq_len": 512}
        larger = {"max_seq_len": chance.randint(512, entry.context), "max_batch_size": chance.choice([1, 8])}
        small, large, whole = (
            planner.plan(coerce(ReferenceConfig, settings | more)) for more in ({}, larger, {"offload": "none"})
        )
        assert bool(small.offload) == bool(large.offload) == (not whole.fits)
        if small.offload:
            offloaded += 1
            assert small.fits and small.weights_bytes == whole.weights_bytes
            if small.offload.layers > 1 and not small.facts.has_experts and not small.facts.spec.layer_inputs_width:
                fewer = planner.plan(coerce(ReferenceConfig, settings | {"offload": small.offload.layers - 1}))
                assert not fewer.fits_within(0.98)
    assert offloaded


def small_machine(system_memory):
    return replace(read_hardware("rtx3060"), free_memory=system_memory)


def test_system_memory_is_checked_too():
    config = coerce(ReferenceConfig, {"model": "qwen3:32b", "quantization": "int4"})
    enough, short = (Planner(small_machine(size * GIB)).plan(config) for size in (16, 8))
    assert enough.fits
    assert f"The CPU runs {enough.offload}" in fit.offload_line(enough) and "tokens/s" in fit.offload_line(enough)
    assert not short.fits and "of system memory" in fit.shortfall(short)


def test_a_server_of_several_models_makes_room_on_both_devices(monkeypatch):
    monkeypatch.setattr(room, "this_machine", lambda uses_our_torch: small_machine(32 * GIB))
    _, needs, capacity = room.Room().plan(from_answers({"model": "qwen3:32b", "quantization": "int4"}), [])
    assert 0.9 * capacity["cuda:0"] < needs["cuda:0"] < capacity["cuda:0"] and needs["cpu"] > 8 * GIB


@pytest.mark.parametrize(
    ("written", "meant"),
    [(" Experts ", "experts"), ("12", 12), (12, 12), (0, "none"), (False, "none"), (True, "auto")],
)
def test_the_setting_is_read_as_people_write_it(written, meant):
    assert coerce(ReferenceConfig, {"model": "a/b", "offload": written}).offload == meant


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (("--offload", "half"), "Give auto, none, experts"),
        (("--offload=-1",), "Give auto, none, experts"),
        (("--offload", "1.5"), "Give auto, none, experts"),
        (("--offload", 99), "has 64 layers"),
        (("--offload", "experts"), "has none"),
        (("--offload", 8, "--tensor-parallel-size", 2), "Remove offload or tensor_parallel_size"),
    ],
)
def test_a_split_that_cannot_be_is_refused(flags, problem):
    assert problem in llama("plan", *DENSE, *flags, code=2).err


def test_a_model_that_is_split_over_cards_is_told_why_it_is_not_offloaded():
    refused = plan("llama3.1:70b", "--hardware", "2xt4", "--tensor-parallel-size", 2, code=3)
    assert refused["offload"] is None and any("split over several GPUs, so no" in note for note in refused["notes"])


def test_replicas_that_share_a_card_offload_only_when_told_to():
    def offload(**settings):
        return RayConfig(model="a/b", **settings).engine().offload

    assert [offload(), offload(gpus_per_replica=0.5), offload(gpus_per_replica=0.5, offload=4)] == ["auto", "none", 4]
    with pytest.raises(BadInputError, match="offload"):
        from_answers({"model": "a/b", "provider": "vllm", "offload": "experts"})
