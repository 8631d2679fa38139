import random

import pytest

from llama_wizard.generation import Sampling
from llama_wizard.providers.reference.engine import loop as engine_module
from llama_wizard.providers.reference.engine.drafts import DraftModel, PromptLookup
from llama_wizard.providers.reference.engine.loop import Engine
from llama_wizard.providers.reference.engine.sequence import Sequence
from llama_wizard.providers.reference.engine.speculation import Speculator
from llama_wizard.providers.reference.model.limits import MAX_DRAFT_TOKENS, Limits
from llama_wizard.schemes import DEFAULT_INT4
from support.engine import FP8, FP32, LIMITS, complete, generated, greedy, load, random_tokens, run_to_end


class CheapDraftModel(DraftModel):
    """Reports no cost, so that it is used whatever this machine's speed."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.relative_size = 1e-9

    def draft(self, sequences, count):
        return super().draft(sequences, count)[0], 1e-9


@pytest.fixture
def steady_clock(monkeypatch):
    class Clock:
        now = 0

        def perf_counter(self):
            self.now += 1
            return self.now

    monkeypatch.setattr(engine_module, "time", Clock())


def test_look_up_continues_the_longest_match():
    tokens = [1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 1, 2, 3, 4]
    assert PromptLookup().draft(tokens, 3) == (4, [5, 6, 9])
    assert PromptLookup().draft([1, 2, 1, 2], 5) == (2, [1, 2, 1, 2, 1])
    assert PromptLookup().draft([1, 2, 3], 5) == (0, [])


@pytest.mark.parametrize("scheme", [FP8, FP32], ids=str)
@pytest.mark.parametrize("temperature", [0, 0.3])
def test_drafts_save_steps_and_change_no_token(steady_clock, tiny_llama, scheme, temperature):
    loaded = load(tiny_llama, scheme)
    requests = [
        (random_tokens(10 + 20 * seed, seed % 2), Sampling(temperature=temperature, seed=seed, max_tokens=60 + seed))
        for seed in range(6)
    ]

    def run(speculator):
        engine = Engine(loaded, LIMITS, speculator=speculator)
        sequences = [engine.add(*pair) for pair in requests]
        steps = len(run_to_end(engine))
        assert engine.scheduler.pool.free == LIMITS.blocks
        return [generated(sequence) for sequence in sequences], steps

    expected, plain_steps = run(None)
    tokens, steps = run(Speculator(CheapDraftModel(load(tiny_llama, DEFAULT_INT4), LIMITS, loaded)))
    assert tokens == expected
    assert steps < 0.85 * plain_steps


def test_the_draft_model_drafts_as_if_it_had_never_been_wrong(tiny_llama):
    loaded, chance = load(tiny_llama), random.Random(0)
    draft, sequence = DraftModel(load(tiny_llama), LIMITS, loaded), Sequence(random_tokens(25), 256)
    for _ in range(15):
        assert draft.follow(sequence) and draft.catch_up([sequence])
        (drafted,), _ = draft.draft([sequence], 4)
        assert drafted == complete(Engine(loaded, LIMITS), sequence.tokens, greedy(4))
        sequence.tokens += drafted[: chance.randint(0, 4)] + random_tokens(chance.choice([1, 1, 5]), chance.random())


def test_the_draft_model_reads_a_long_prompt_a_chunk_at_a_time(tiny_llama):
    loaded = load(tiny_llama)
    draft = DraftModel(loaded, Limits(256, 4, prefill_tokens=40), loaded)
    sequences = [Sequence(random_tokens(50, seed), 256) for seed in range(2)]
    assert all(map(draft.follow, sequences))
    progress = [(draft.catch_up(sequences), sum(map(draft.backlog, sequences))) for _ in range(3)]
    assert progress == [(False, 60), (False, 20), (True, 2)]


def test_an_end_token_inside_a_draft_ends_the_answer(steady_clock, tiny_llama):
    loaded, prompt = load(tiny_llama), random_tokens(8)
    free = complete(Engine(loaded, LIMITS), prompt, greedy(30))
    for end in set(free):
        speculator = Speculator(CheapDraftModel(load(tiny_llama), LIMITS, loaded))
        answer = complete(Engine(loaded, LIMITS, frozenset({end}), speculator), prompt, greedy(30))
        assert answer == free[: free.index(end) + 1]


class ScriptedDraftModel:
    def __init__(self, text, hit_rate, seconds):
        self.text, self.hit_rate, self.seconds = text, hit_rate, seconds
        self.random, self.spent, self.relative_size = random.Random(0), 0, 0.1

    def catch_up(self, sequences):
        return True

    def follow(self, sequence):
        return True

    def deepest(self, sequences):
        return MAX_DRAFT_TOKENS

    def backlog(self, sequence):
        return 1

    def draft(self, sequences, count):
        self.spent += count * self.seconds
        truth = self.text[len(sequences[0].tokens) :][:count]
        return [[token if self.random.random() < self.hit_rate else -1 for token in truth]], self.seconds


def simulated_speed_up(text, row_cost, draft_model=None):
    """Against plain decoding, on a machine where a step takes 1, and `row_cost` for each further row."""
    speculator, sequence, spent = Speculator(draft_model), Sequence(text[:200], len(text)), 0
    while len(sequence.tokens) < len(text):
        speculator.propose([sequence], MAX_DRAFT_TOKENS)
        rows = 1 + len(sequence.draft)
        for token in [*sequence.draft, None]:
            sequence.tokens.append(text[len(sequence.tokens)])
            if token != sequence.tokens[-1]:
                break
        sequence.draft = []
        spent += (seconds := 1 + row_cost * (rows - 1))
        speculator.observe(rows, seconds)
    return (len(text) - 200) / (spent + (draft_model.spent if draft_model else 0))


def test_look_up_is_used_fully_on_copied_text():
    assert simulated_speed_up(list(range(200)) * 3, row_cost=0.1) > 4


@pytest.mark.parametrize("row_cost", [0.05, 0.3, 1])
def test_look_up_backs_off_when_matches_mislead(row_cost):
    chance = random.Random(0)
    assert simulated_speed_up([chance.randrange(12) for _ in range(800)], row_cost) > 0.95


@pytest.mark.parametrize(
    ("hit_rate", "seconds", "row_cost", "at_least"),
    [(0.7, 0.1, 0.05, 1.6), (0, 0.1, 0.05, 0.95), (0.9, 1, 0.05, 0.95), (0.7, 0.1, 1, 0.95)],
)
def test_a_draft_model_is_used_only_while_it_pays(hit_rate, seconds, row_cost, at_least):
    text = list(range(800))
    assert simulated_speed_up(text, row_cost, ScriptedDraftModel(text, hit_rate, seconds)) > at_least
