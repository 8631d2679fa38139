"""Batching and prefix reuse change the time that an answer takes, and nothing else."""

import dataclasses

import psutil
import pytest
import torch

from llama_wizard.generation import Sampling
from llama_wizard.providers.reference.engine.loop import Engine
from llama_wizard.providers.reference.model.limits import Limits
from support.engine import FP8, FP32, LIMITS, complete, generated, greedy, load, logits_of, random_tokens, run_to_end


@pytest.mark.parametrize("scheme", [FP8, FP32], ids=str)
@pytest.mark.parametrize("family", ["tiny_llama", "tiny_neox"])
def test_requests_get_the_same_tokens_in_a_crowd_as_alone(request, family, scheme):
    loaded = load(request.getfixturevalue(family), scheme)
    requests = [
        (random_tokens(20 + 9 * seed, seed % 3), Sampling(temperature=seed % 2, seed=seed, max_tokens=5 + 3 * seed))
        for seed in range(9)
    ]
    alone = [complete(Engine(loaded, LIMITS), *pair) for pair in requests]
    engine, sequences = Engine(loaded, Limits(256, 4, 32, 7)), []
    for pair in requests:
        sequences.append(engine.add(*pair))
        engine.step()
    assert max(map(len, run_to_end(engine))) == 4
    assert [generated(sequence) for sequence in sequences] == alone
    assert any(sequence.reused for sequence in sequences)
    assert engine.scheduler.pool.free == LIMITS.blocks


def test_preempted_requests_get_the_same_tokens_and_log_probabilities(tiny_llama):
    def run(limits):
        engine = Engine(load(tiny_llama, limits=limits), limits)
        settings = {"temperature": 1, "max_tokens": 90, "logprobs": 1}
        sequences = [engine.add(random_tokens(20, seed), Sampling(seed=seed, **settings)) for seed in range(3)]
        outputs = [output for step in run_to_end(engine) for output in step]
        answers = [[(out.tokens, out.scores) for out in outputs if out.sequence is each] for each in sequences]
        return engine.scheduler.preemptions, [[pair for pair in answer if pair[0]] for answer in answers]

    preemptions, answers = run(Limits(128, 3, kv_cache_tokens=192))
    assert preemptions
    assert run(Limits(128, 3)) == (0, answers)


@pytest.mark.parametrize("cache_format", ["fp16", "e4m3"])
@pytest.mark.parametrize("shared", [10, 32, 45, 70])
def test_a_reused_prefix_gives_the_same_log_probabilities(tiny_llama, shared, cache_format):
    def scores(engine, prompt):
        sequence = engine.add(prompt, greedy(6, logprobs=3))
        return sequence, [score for step in run_to_end(engine) for score in step[0].scores]

    loaded, first = load(tiny_llama, kv_cache_format=cache_format), random_tokens(70)
    second = first[:shared] + random_tokens(9, seed=1)
    _, expected = scores(Engine(loaded, LIMITS), second)
    engine = Engine(loaded, LIMITS)
    scores(engine, first)
    sequence, actual = scores(engine, second)
    assert (sequence.reused, actual) == (shared, expected)


def test_a_prompt_is_scored_across_chunks_even_when_it_is_cached(tiny_llama):
    loaded, prompt = load(tiny_llama), random_tokens(50)
    expected = logits_of(loaded.forward, prompt).log_softmax(1)[range(49), prompt[1:]]
    engine = Engine(loaded, Limits(256, 1, 16))
    complete(engine, prompt, greedy(1))
    engine.add(prompt, greedy(0, logprobs=0), scores_prompt=True)
    outputs = [step[0] for step in run_to_end(engine)]
    torch.testing.assert_close(torch.tensor([s.logprob for out in outputs for s in out.prompt_scores]), expected)
    assert (outputs[-1].tokens, outputs[-1].finish_reason) == ([], "length")


def test_any_end_token_stops_unless_ignored(tiny_llama):
    loaded, prompt = load(tiny_llama), random_tokens(5)
    free = complete(Engine(loaded, LIMITS), prompt, greedy(12))
    engine = Engine(loaded, LIMITS, frozenset({262, free[4]}))
    sequence = engine.add(prompt, greedy(12))
    assert run_to_end(engine)[-1][0].finish_reason == "stop"
    assert generated(sequence) == free[: free.index(free[4]) + 1]
    assert complete(engine, prompt, greedy(12, ignore_eos=True)) == free


def test_an_answer_ends_at_max_seq_len(tiny_llama):
    limits = Limits(33, 1)
    assert len(complete(Engine(load(tiny_llama, limits=limits), limits), random_tokens(30), Sampling())) == 3


def test_the_engine_seed_repeats_requests_that_have_none(tiny_llama):
    loaded = load(tiny_llama)

    def two_answers(seed):
        engine = Engine(loaded, LIMITS, seed=seed)
        return [complete(engine, [5], Sampling(temperature=1, max_tokens=10)) for _ in range(2)]

    first, second = two_answers(0)
    assert two_answers(0) == [first, second] != two_answers(1)
    assert first != second


def test_nan_logits_fail_only_their_own_request(tiny_llama):
    loaded = load(tiny_llama, caches_weights=False)
    expected = complete(Engine(loaded, LIMITS), [5, 6], greedy(4))
    loaded.model.weights.tables["embedding"][260] = 0x7FC0  # NaN in bf16
    engine = Engine(loaded, LIMITS)
    bad, good = engine.add([260], greedy(4)), engine.add([5, 6], greedy(4))
    errors = {out.sequence: out.error for step in run_to_end(engine) for out in step if out.error}
    assert list(errors) == [bad]
    assert "NaN" in str(errors[bad])
    assert generated(good) == expected


def test_the_cache_takes_memory_only_as_it_fills(tiny_llama):
    limits, before = Limits(512, 4096), psutil.Process().memory_info().rss
    loaded = load(tiny_llama, limits=limits)
    complete(Engine(loaded, limits), random_tokens(100), greedy(4))
    assert loaded.kv_cache_bytes > 800e6
    assert psutil.Process().memory_info().rss - before < 100e6


def test_running_out_of_memory_fails_the_running_requests_and_spares_the_waiting(tiny_llama):
    loaded, limits, faults = load(tiny_llama), Limits(256, 1), [MemoryError()]

    def forward(batch):
        if faults:
            raise faults.pop()
        return loaded.forward(batch)

    engine = Engine(dataclasses.replace(loaded, forward=forward), limits)
    running, waiting = engine.add([5, 6], greedy(4)), engine.add([5, 6], greedy(4))
    [failure] = engine.step()
    assert (failure.sequence, failure.error.exit_code) == (running, 3)
    run_to_end(engine)
    assert generated(waiting) == complete(Engine(loaded, limits), [5, 6], greedy(4))
