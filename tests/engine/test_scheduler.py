"""Seeded property tests of the scheduler and block pool, over a cache simulated with integers."""

import random

import pytest

from llama_wizard.memory import BLOCK_TOKENS
from llama_wizard.providers.reference.engine.scheduler import Scheduler, Sequence
from llama_wizard.providers.reference.model.batch import Batch
from llama_wizard.providers.reference.model.limits import MAX_DRAFT_TOKENS, Limits


class Simulation:
    """A slot holds the whole prefix that it was computed from, so any stale or foreign entry shows."""

    def __init__(self, limits, seed=0):
        self.scheduler, self.random = Scheduler(limits), random.Random(seed)
        self.cache = [[None] * BLOCK_TOKENS for _ in range(limits.blocks)]
        self.admitted = []

    def add(self, prompt, new_tokens, **options):
        sequence = Sequence(list(prompt), len(prompt) + new_tokens, **options)
        self.scheduler.add(sequence)
        return sequence

    def step(self, drafting=False):
        scheduler = self.scheduler
        scheduler.admit()
        self.admitted += [sequence for sequence in scheduler.running if sequence not in self.admitted]
        for source, target in scheduler.pool.take_copies():
            self.cache[target] = list(self.cache[source])
        for sequence in scheduler.running:
            if drafting and sequence.is_decoding:
                room = min(MAX_DRAFT_TOKENS, sequence.max_length - len(sequence.tokens) - 1)
                sequence.draft = [self.random.randrange(2) for _ in range(self.random.randint(0, room))]

        spans = scheduler.schedule()
        slots = Batch(list(spans.values())).slots
        assert len(set(slots)) == len(slots) <= scheduler.limits.max_step_tokens
        assert set(spans) == set(scheduler.running)
        assert len(spans) <= scheduler.limits.max_batch_size
        for sequence, span in spans.items():
            assert span.tokens, "a running sequence was starved"
            known = sequence.tokens[: span.start] + span.tokens
            for at in range(span.start, len(known)):
                self.cache[span.blocks[at // BLOCK_TOKENS]][at % BLOCK_TOKENS] = known[: at + 1]
        for sequence, span in spans.items():
            known = sequence.tokens[: span.start] + span.tokens
            for at in range(len(known)):
                assert self.cache[span.blocks[at // BLOCK_TOKENS]][at % BLOCK_TOKENS] == known[: at + 1]
            accepted = sequence.draft[: self.random.randint(0, len(sequence.draft))]
            computed = len(known) - len(sequence.draft) + len(accepted)
            if computed >= sequence.prompt_length:
                sequence.tokens += [*accepted, self.random.randrange(2)]
            scheduler.advance(sequence, computed)
            if len(sequence.tokens) == sequence.max_length:
                scheduler.remove(sequence)
        return spans

    def finish(self):
        for _ in range(20_000):
            if not self.step():
                return
        raise AssertionError("requests never finished")


@pytest.mark.parametrize("seed", range(60))
def test_random_traffic_reads_right_entries_leaks_no_block_and_starves_nobody(seed):
    chance = random.Random(seed)
    limits = Limits(chance.choice([33, 64, 150]), chance.randint(1, 5), chance.choice([2, 16, 256]), 4)
    simulation, sequences, aborted = Simulation(limits, seed), [], set()
    for _ in range(120):
        if chance.random() < 0.25:
            earlier = chance.choice(sequences).tokens if sequences else []
            shared = earlier[: chance.choice([len(earlier), chance.randint(0, len(earlier))])]
            prompt = (shared + [chance.randrange(2) for _ in range(chance.randint(1, 40))])[: limits.max_seq_len - 1]
            room = limits.max_seq_len - len(prompt)
            sequences.append(simulation.add(prompt, chance.randint(1, room), scores_prompt=chance.random() < 0.1))
        if sequences and chance.random() < 0.08:
            aborted.add(victim := chance.choice(sequences))
            simulation.scheduler.remove(victim)
        simulation.step(drafting=chance.random() < 0.5)
    simulation.finish()
    assert simulation.scheduler.pool.free == limits.blocks
    assert all(len(sequence.tokens) == sequence.max_length for sequence in sequences if sequence not in aborted)
    assert simulation.admitted == [sequence for sequence in sequences if sequence in simulation.admitted]


def test_a_long_prompt_is_read_in_small_chunks_beside_other_streams():
    simulation = Simulation(Limits(2048, 3))
    talker = simulation.add([1], 100)
    simulation.step()
    long, short = simulation.add([2] * 1000, 1), simulation.add([3] * 10, 5)
    spans = simulation.step()
    assert [len(spans[sequence].tokens) for sequence in (talker, short, long)] == [1, 10, 38]
    assert [spans[sequence].outputs for sequence in (talker, short, long)] == [1, 1, 0]


@pytest.mark.parametrize("length", [5, 31, 32, 33, 64, 90])
def test_a_next_turn_computes_only_its_new_tokens(length):
    simulation = Simulation(Limits(128, 1))
    first = simulation.add(range(length - 3), 3)
    simulation.finish()
    second = simulation.add([*first.tokens, 7, 8], 1)
    assert simulation.step()[second].tokens == [first.tokens[-1], 7, 8]


def test_sequences_that_ran_side_by_side_each_find_their_own_history():
    simulation = Simulation(Limits(256, 4))
    firsts = [simulation.add([9] * 64 + [mark] * 50, 1) for mark in (3, 4)]
    simulation.finish()
    seconds = [simulation.add([*first.tokens, 5], 1) for first in firsts]
    simulation.finish()
    assert [sequence.reused for sequence in seconds] == [114, 114]


def test_the_least_recently_used_prefix_is_evicted_first():
    simulation = Simulation(Limits(96, 1))
    reused = []
    for mark in (1, 2, 3, 4, 3, 1):
        sequence = simulation.add([mark] * 20, 1)
        simulation.finish()
        reused.append(sequence.reused)
    assert reused == [0, 0, 0, 0, 19, 0]


def test_an_old_prefix_is_found_among_many_newer_ones():
    simulation = Simulation(Limits(2048, 4))
    for mark in range(100):
        simulation.add([mark] * 40, 1)
    simulation.finish()
    again = simulation.add([0] * 41, 1)
    simulation.finish()
    assert again.reused == 40
