"""Whole models at their real sizes on a card that computes nothing: where tensors lie, and what a step takes."""

from collections import Counter
from pathlib import Path

import pytest

from llama_wizard import gpu_kernels
from llama_wizard.architecture import spec_from
from llama_wizard.generation import Sampling
from llama_wizard.model_names import catalogue_entry
from llama_wizard.providers.reference.engine.loop import Engine
from llama_wizard.providers.reference.model.limits import Limits
from support.engine import FP8, random_tokens

pytestmark = pytest.mark.slow
LIMITS = Limits(2304, 16, gpu_kernels.PREFILL_TOKENS, gpu_kernels.PREFILL_TOKENS_BESIDE_DECODING)


@pytest.fixture
def null_card(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.null_card import NullCard

    with (card := NullCard()).plugged_in():
        yield card


def first_layers(model, count):
    """Later layers reuse the same workspace."""
    return spec_from(catalogue_entry(model).config | {"num_hidden_layers": count}, model)


def steps(card, engine):
    """Each step's events."""
    counts = []
    while engine.has_work:
        card.events.clear()
        assert not any(output.error for output in engine.step())
        counts.append(Counter(card.events))
    return counts


@pytest.mark.parametrize("model", ["meta-llama/Llama-3.1-8B-Instruct", "google/gemma-3-1b-it", "Qwen/Qwen3-30B-A3B"])
def test_no_tensor_is_misplaced_and_the_peak_is_within_the_plan(null_card, model):
    from benchmarks.null_card import PeakBytes

    spec = first_layers(model, 1)
    with PeakBytes() as memory:
        loaded = null_card.load(spec, FP8, LIMITS)
        engine = Engine(loaded, LIMITS)
        engine.add(random_tokens(2100), Sampling(max_tokens=2, logprobs=5), scores_prompt=True)
        for seed in range(1, LIMITS.max_batch_size):
            engine.add(random_tokens(9, seed), Sampling(max_tokens=4, top_p=0.9, repetition_penalty=1.1, logprobs=2))
        steps(null_card, engine)
    workspace = memory.peak - loaded.weights_bytes - loaded.kv_cache_bytes
    planned = gpu_kernels.workspace_bytes(spec, LIMITS.max_batch_size) - gpu_kernels.CONTEXT_BYTES
    assert planned / 3 < workspace <= planned


def test_a_step_of_mixed_traffic_is_one_graph_one_launch_and_one_wait(null_card):
    engine = Engine(null_card.load(first_layers("HuggingFaceTB/SmolLM2-135M-Instruct", 1), FP8, LIMITS), LIMITS)
    kinds = [{"top_p": 0.9}, {"logprobs": 3}, {"repetition_penalty": 1.05}, {"logit_bias": {3: 1}}, {"min_tokens": 9}]
    for seed, kind in enumerate(kinds):
        engine.add(random_tokens(90, seed), Sampling(max_tokens=9, **kind))
    null_card.events.clear()
    for step in range(1, 10):
        assert not any(output.error for output in engine.step())
        assert null_card.events.count("replay") == min(step + 1, 9)  # the next step is already under way
    assert null_card.events == ["replay", "launch", "wait"] * 9 and not engine.has_work
    engine.add(random_tokens(2000, 9), Sampling(max_tokens=1))
    [long_prompt] = steps(null_card, engine)
    assert long_prompt["wait"] == 1 and long_prompt["launch"] <= 16  # for one layer, the head and sampling
