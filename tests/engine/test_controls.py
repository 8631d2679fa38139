"""Greedy and beam search under each control, against transformers."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from llama_wizard.generation import Sampling
from llama_wizard.providers.reference.engine.logit_rules import TextRules
from llama_wizard.providers.reference.engine.loop import Engine
from llama_wizard.providers.reference.engine.speculation import Speculator
from llama_wizard.providers.reference.model.limits import Limits
from support.engine import (
    FP32,
    Drafter,
    complete,
    generated,
    greedy,
    load,
    random_tokens,
    run_to_end,
    transformers_model,
)
from support.hash_model import pick_edited

WIDE = Limits(128, 6)
PROMPT = random_tokens(27)  # so that beams fork on both sides of a block's edge


@pytest.fixture(scope="module")
def loaded(tiny_llama):
    return load(tiny_llama, FP32, WIDE, threads=1)


@pytest.fixture(scope="module")
def reference(tiny_llama):
    model = transformers_model(tiny_llama)

    def generate(ends, prompt=PROMPT, **settings):
        settings = {"do_sample": False, "eos_token_id": sorted(ends), "pad_token_id": 262, **settings}
        inputs = torch.tensor([prompt])
        rows = model.generate(inputs, attention_mask=torch.ones_like(inputs), **settings)[:, len(prompt) :].tolist()
        return [row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)] for row in rows]

    return generate


@pytest.fixture(scope="module")
def free(loaded):
    return complete(Engine(loaded, WIDE), PROMPT, greedy(20))


def search(engine, sampling, prompt=PROMPT, **options):
    engine.add(prompt, sampling, **options)
    [last] = run_to_end(engine)[-1]
    assert engine.scheduler.pool.free == WIDE.blocks
    return [last, *last.runners_up]


def test_each_request_of_one_batch_keeps_its_own_controls(loaded, reference, free):
    ends, banned = {max(free[:15], key=free.index)}, [[free[0]], free[2:4]]
    cases = [
        ({}, (), {}),
        ({"repetition_penalty": 0.5}, (), {"repetition_penalty": 0.5}),
        ({"min_tokens": 16}, (), {"min_new_tokens": 16}),
        ({"logit_bias": {free[1]: -9, 7: 2}}, (), {"sequence_bias": [[[free[1]], -9.0], [[7], 2.0]]}),
        ({}, banned[:1], {"bad_words_ids": banned[:1]}),
        ({}, banned[1:], {"bad_words_ids": banned[1:]}),
    ]
    engine = Engine(loaded, WIDE, frozenset(ends))
    sequences = [engine.add(PROMPT, greedy(20, **ours), False, TextRules(words)) for ours, words, _ in cases]
    assert max(map(len, run_to_end(engine))) == len(cases)
    answers = [generated(sequence) for sequence in sequences]
    assert answers == [reference(ends, max_new_tokens=20, **theirs)[0] for _, _, theirs in cases]
    assert answers.count(answers[0]) == 1


def test_a_stop_token_ends_an_answer_that_ignores_the_models_own(loaded, free):
    engine = Engine(loaded, WIDE, frozenset({free[1]}))
    answer = complete(engine, PROMPT, greedy(20, ignore_eos=True, stop_token_ids=[free[5]]))
    assert answer == free[: free.index(free[5]) + 1]


def test_a_request_that_forbids_every_token_fails_alone(loaded, free):
    engine = Engine(loaded, WIDE)
    everything = TextRules([[token] for token in range(263)])
    bad = [engine.add(PROMPT, greedy(5, beam_width=width), False, everything) for width in (1, 2)]
    good = engine.add(PROMPT, greedy(20))
    errors = {out.sequence: str(out.error) for step in run_to_end(engine) for out in step if out.error}
    assert list(errors) == bad and all("rules out" in error for error in errors.values())
    assert generated(good) == free


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("width", "ours", "theirs"),
    [
        (2, {}, {}),
        (5, {}, {}),
        (4, {"length_penalty": 0}, {"length_penalty": 0.0}),
        (4, {"length_penalty": 2}, {"length_penalty": 2.0}),
        (3, {"length_penalty": -1, "min_tokens": 6}, {"length_penalty": -1.0, "min_new_tokens": 6}),
        (3, {"repetition_penalty": 1.5}, {"repetition_penalty": 1.5}),
    ],
)
def test_beams_are_those_of_transformers(loaded, reference, seed, width, ours, theirs):
    prompt, ends = random_tokens(27, seed), set(range(2 + seed, 258, 14))  # so many that beams end at every length
    answers = search(Engine(loaded, WIDE, frozenset(ends)), greedy(14, beam_width=width, **ours), prompt)
    expected = reference(ends, prompt, max_new_tokens=14, num_beams=width, num_return_sequences=width, **theirs)
    assert [answer.tokens for answer in answers] == expected
    assert all((answer.finish_reason == "stop") == (answer.tokens[-1] in ends) for answer in answers)


def test_a_search_with_more_stop_tokens_than_others_matches_transformers(loaded, reference):
    ends = set(range(263)) - set(range(3, 263, 9))
    answers = search(Engine(loaded, WIDE), greedy(8, beam_width=3, length_penalty=2, stop_token_ids=sorted(ends)))
    expected = reference(ends, max_new_tokens=8, num_beams=3, num_return_sequences=3, length_penalty=2.0)
    assert [answer.tokens for answer in answers] == expected


def test_a_beams_scores_are_those_of_its_text_as_a_prompt(loaded):
    for answer in search(Engine(loaded, WIDE), greedy(12, beam_width=3)):
        [scored] = search(Engine(loaded, WIDE), greedy(0), PROMPT + answer.tokens, scores_prompt=True)
        expected = [score.logprob for score in scored.prompt_scores[-12:]]
        assert [score.logprob for score in answer.scores] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("rate", [50, -50])
def test_diversity_keeps_beams_from_sharing_a_parent(loaded, rate):
    def first_tokens(**settings):
        return {answer.tokens[0] for answer in search(Engine(loaded, WIDE), greedy(12, beam_width=4, **settings))}

    assert len(first_tokens()) < len(first_tokens(beam_search_diversity_rate=rate)) == 4


def test_beams_in_a_crowd_are_as_alone_and_a_cancelled_search_frees_every_block(loaded):
    requests = [
        (random_tokens(20 + 7 * at, at % 2), greedy(40, beam_width=width)) for at, width in enumerate([3, 1, 4, 2, 6])
    ]
    alone = [complete(Engine(loaded, WIDE), *request) for request in requests]
    engine = Engine(loaded, WIDE, speculator=Speculator())
    cancelled = engine.add(PROMPT, greedy(90, beam_width=2))
    sequences = [engine.add(*request) for request in requests]
    for _ in range(10):
        engine.step()
    engine.remove(cancelled)
    while engine.has_work:
        engine.step()
        assert len(engine.scheduler.running) <= WIDE.max_batch_size
    assert [generated(sequence) for sequence in sequences] == alone
    assert engine.scheduler.pool.free == WIDE.blocks


def test_answers_to_one_prompt_read_it_once(loaded):
    engine = Engine(loaded, WIDE)
    sequences = [engine.add(random_tokens(70), Sampling(seed=seed, max_tokens=3)) for seed in range(3)]
    run_to_end(engine)
    assert [sequence.reused for sequence in sequences] == [0, 69, 69]


class SamplingDevice:
    """Stands in for a back end that keeps its logits to itself."""

    def __init__(self, forward):
        self.forward, self.calls = forward, []

    def __call__(self, batch):
        self.calls.append("logits")
        return self.forward(batch)

    def sample(self, batch, draws, meanwhile):
        self.calls.append("sample")
        return [pick_edited(row, draw) for row, draw in zip(self.forward(batch), draws, strict=True)]


@pytest.mark.parametrize("drafting", [False, True])
def test_a_device_that_samples_gives_the_hosts_tokens(loaded, drafting):
    decaying = {"top_p": 0.9, "top_p_decay": 0.7, "top_p_reset_ids": range(0, 263, 4)}
    settings = [{"temperature": 0}, {}, {"top_k": 5}, {"top_k": 10**30, "min_p": 0.1}, decaying, {"max_tokens": 0}]
    requests = [
        (random_tokens(40, at), Sampling(**{"seed": at, "max_tokens": 30, **own})) for at, own in enumerate(settings)
    ]
    texts = [prompt + complete(Engine(loaded, WIDE), prompt, sampling) for prompt, sampling in requests]
    device = SamplingDevice(loaded.forward)
    limits = dataclasses.replace(WIDE, prefill_tokens=60)
    engine = Engine(
        dataclasses.replace(loaded, forward=device, sample=lambda *arguments: device.sample(*arguments)),
        limits,
        speculator=Drafter(texts) if drafting else None,
    )
    sequences = [engine.add(*request) for request in requests]
    assert (len(run_to_end(engine)) < 20) == drafting
    assert [sequence.tokens for sequence in sequences] == texts
    assert set(device.calls) == {"sample"}


@pytest.mark.parametrize(
    ("settings", "steps_on_host"),
    [
        ({"logprobs": 0}, 4),
        ({"beam_width": 2}, 4),
        ({"repetition_penalty": 1.2, "frequency_penalty": 1, "logit_bias": {5: 1}, "min_tokens": 2}, 0),
        ({"repetition_penalty": 1, "stop_token_ids": [0]}, 0),
    ],
)
def test_logits_come_to_the_host_only_while_a_request_needs_them(loaded, settings, steps_on_host):
    plain, device = Sampling(seed=1, max_tokens=8), SamplingDevice(loaded.forward)
    engine = Engine(
        dataclasses.replace(loaded, forward=device, sample=lambda *arguments: device.sample(*arguments)), WIDE
    )
    other = engine.add([5], greedy(4, **settings))
    assert complete(engine, [6], plain) == complete(Engine(loaded, WIDE), [6], plain)
    assert other.tokens[1:] == complete(Engine(loaded, WIDE), [5], greedy(4, **settings))
    assert device.calls == ["logits"] * steps_on_host + ["sample"] * (8 - steps_on_host)


@pytest.mark.parametrize(("allowed", "fault"), [(lambda: np.zeros(263, bool), "rules out"), (lambda: 1 / 0, "by zero")])
def test_a_grammar_that_fails_on_the_device_fails_its_request_alone(loaded, allowed, fault):
    device = SamplingDevice(loaded.forward)
    engine = Engine(dataclasses.replace(loaded, forward=device, sample=device.sample), WIDE)
    engine.add([5], greedy(1), text_rules=TextRules(grammar=SimpleNamespace(allowed=allowed)))
    engine.add([6], greedy(1))
    bad, good = engine.step()
    assert fault in str(bad.error) and (len(good.tokens), good.error, device.calls) == (1, None, ["sample"])


def test_a_row_that_the_device_finds_not_finite_fails_alone(loaded):
    device = SamplingDevice(loaded.forward)
    device.sample = lambda batch, draws, meanwhile: [-1, 7]
    engine = Engine(
        dataclasses.replace(loaded, forward=device, sample=lambda *arguments: device.sample(*arguments)), WIDE
    )
    engine.add([5], greedy(1)), engine.add([6], greedy(1))
    bad, good = engine.step()
    assert "NaN" in str(bad.error) and (good.tokens, good.error) == ([7], None)
