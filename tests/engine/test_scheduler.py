"""The scheduler and the cache's bookkeeping, through the engine, on a model that shows any wrong state."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest

from llama_wizard.errors import BadInputError
from llama_wizard.generation import Sampling
from llama_wizard.providers.reference.engine import drafts, loop
from llama_wizard.providers.reference.engine.drafts import DraftModel
from llama_wizard.providers.reference.engine.logit_rules import TextRules
from llama_wizard.providers.reference.engine.loop import Engine
from llama_wizard.providers.reference.engine.sampler import score
from llama_wizard.providers.reference.engine.speculation import Speculator
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.state import StateSpec
from support.hash_model import STATES, VOCABULARY, HashModel, logits_after

END = VOCABULARY - 1
every_state = pytest.mark.parametrize("state", STATES.values(), ids=STATES)
with_snapshots = pytest.mark.parametrize("state", [*STATES.values()][1:], ids=[*STATES][1:])


@pytest.fixture(autouse=True)
def free_drafts(monkeypatch):
    """Every step takes the same time and drafting takes none, so speculation always pays."""
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    monkeypatch.setattr(drafts, "time", SimpleNamespace(perf_counter=itertools.count(step=1e-9).__next__))


class Rig:
    def __init__(self, limits, state=STATES["pages"], speculation=None, on_device=False, overlaps=False):
        self.model, speculator = HashModel(limits, state), None
        loaded = self.model.runnable(on_device, overlaps)
        if speculation == "lookup":
            speculator = Speculator()
        elif speculation:
            self.drafter = HashModel(limits, speculation, wrong_every=5)
            draft = DraftModel(self.drafter.runnable(), limits, loaded)
            draft.relative_size = 1e-9
            speculator = Speculator(draft)
        self.engine = Engine(loaded, limits, frozenset({END}), speculator)
        self.scheduler, self.outputs = self.engine.scheduler, {}

    def add(self, prompt, max_tokens, scores_prompt=False, rules=None, **settings):
        sampling = Sampling(**{"temperature": 0, "ignore_eos": True, "max_tokens": max_tokens, **settings})
        request = self.engine.add(list(prompt), sampling, scores_prompt, rules)
        self.outputs[request] = []
        return request

    def step(self):
        outputs = self.engine.step()
        for output in outputs:
            if output.error:
                raise output.error
            self.outputs[output.sequence].append(output)
        return outputs

    def finish(self):
        for steps in range(20_000):
            if not self.engine.has_work:
                return steps
            self.step()
        raise AssertionError("requests never finished")

    def run(self, *arguments, **settings):
        request = self.add(*arguments, **settings)
        self.finish()
        return request

    def answer(self, request):
        """All that a client is told."""
        outputs = self.outputs[request]
        return (
            [token for output in outputs for token in output.tokens],
            [each for output in outputs for each in output.prompt_scores + output.scores],
            [output.finish_reason for output in outputs if output.finish_reason],
            [other.tokens for other in outputs[-1].runners_up],
        )

    def read_next_step(self):
        self.step()
        return [len(span.tokens) for span in self.model.batches[-1].spans]


class NoRepeats:
    """A grammar that forbids the last token that it accepted."""

    def __init__(self, last=0):
        self.last = last

    def allowed(self):
        return np.arange(VOCABULARY) != self.last

    def accept(self, token):
        self.last = token

    def copy(self):
        return NoRepeats(self.last)


def words(count, seed=0):
    return random.Random(seed).choices(range(END), k=count)


def random_request(chance, limits, earlier):
    shared = earlier[: chance.choice([len(earlier), chance.randint(0, len(earlier))])]
    prompt = (shared + chance.choices(range(VOCABULARY), k=chance.choice([0, 3, 40])) or [0])[: limits.max_seq_len - 1]
    options = [{}, {}, {"temperature": 1, "seed": chance.randrange(99)}, {"logprobs": 2}, {"frequency_penalty": 1}]
    options += [{"beam_width": chance.randint(1, limits.max_batch_size)}, {"ignore_eos": False}]
    longest = min(limits.max_seq_len - len(prompt), 80)
    return {
        "prompt": prompt,
        "max_tokens": chance.choice([0, longest, longest, chance.randint(0, longest), chance.randint(0, longest)]),
        "scores_prompt": chance.random() < 0.15,
        **chance.choice(options),
    }


def run_random_traffic(state, seed, overlaps=False):
    chance = random.Random(seed)
    if seed % 2:  # a pool so small that requests get preempted
        context, places, pool = chance.choice([96, 150]), chance.randint(3, 6), chance.choice([160, 192, 224])
    else:
        context, places, pool = chance.choice([33, 64, 200]), chance.randint(1, 5), None
    limits = Limits(context, places, chance.choice([5, 16, 256]), chance.choice([4, 48]), pool)
    speculation, on_device = chance.choice([None, "lookup", state, STATES["all"]]), chance.random() < 0.3
    rig = Rig(limits, state, overlaps=True) if overlaps else Rig(limits, state, speculation, on_device)
    asked, started = {}, []
    for step in range(50):
        if step < 4 or chance.random() < 0.1:
            earlier = chance.choice([*asked]).tokens if asked and chance.random() < 0.6 else []
            options = random_request(chance, limits, earlier)
            has_grammar = chance.random() < 0.2
            for _ in range(chance.choice([1, 1, 3])):
                try:
                    request = rig.add(**options, rules=TextRules(grammar=NoRepeats() if has_grammar else None))
                    asked[request] = (options, has_grammar)
                except BadInputError:
                    assert pool and options["beam_width"] > 1
        if asked and chance.random() < 0.04:
            rig.engine.remove(cancelled := chance.choice([*asked]))
            del asked[cancelled]
        rig.step()
        started += [request for request in asked if request.has_started and request not in started]
    rig.finish()

    expected = {}
    for request, (options, has_grammar) in asked.items():
        if id(options) not in expected:
            alone = Rig(Limits(context, places))
            rules = TextRules(grammar=NoRepeats() if has_grammar else None)
            expected[id(options)] = alone.answer(alone.run(**options, rules=rules))
        assert rig.answer(request) == expected[id(options)]
        assert request.reused < request.prompt_length
    started = [request for request in started if request in asked]
    assert started == [*asked][: len(started)]
    assert pool or not rig.scheduler.preemptions
    assert_nothing_leaked(rig.scheduler.cache, limits.capacity(state))
    return rig


def assert_nothing_leaked(cache, capacity):
    while len(cache._snapshots):
        cache._snapshots.evict()
    assert cache.pages.free == capacity.blocks
    assert cache._windows.free == capacity.window_blocks
    assert sorted(cache._free_slots) == list(range(capacity.recurrent_slots))


@every_state
def test_random_traffic_gets_the_answers_that_each_request_gets_alone(state):
    rigs = [run_random_traffic(state, seed) for seed in (1, 11, 12, 13, 14, 15)]
    assert any(rig.scheduler.preemptions for rig in rigs)
    assert any(request.reused for rig in rigs for request in rig.outputs)
    assert any(len(output.tokens) > 1 for rig in rigs for outputs in rig.outputs.values() for output in outputs)


@every_state
def test_random_traffic_gets_those_answers_when_steps_are_launched_early(state):
    rigs = [run_random_traffic(state, seed, overlaps=True) for seed in (1, 11, 12, 13, 14, 15)]
    assert any(rig.scheduler.preemptions for rig in rigs)
    assert any(request.reused for rig in rigs for request in rig.outputs)
    assert sum(rig.model.early_launches for rig in rigs) > sum(len(rig.model.batches) for rig in rigs) / 2


def test_every_step_but_the_first_is_launched_early_and_none_is_wasted_at_a_length():
    rig = Rig(Limits(128, 2), overlaps=True)
    for seed, length in enumerate([5, 9, 4]):
        rig.add(words(10, seed), length)
    assert rig.finish() == 9  # the third takes the first one's place with no gap
    assert (len(rig.model.batches), rig.model.early_launches) == (9, 8)
    assert rig.model.computed == 3 * 10 + 4 + 8 + 3


@every_state
@pytest.mark.parametrize("length", [30, 31, 32])
def test_a_request_that_stops_during_an_early_step_leaves_its_state_for_the_next_turn(state, length):
    rig, prompt = Rig(Limits(128, 1), state, overlaps=True), words(length)
    first = rig.run(prompt, 20, stop_token_ids=[int(logits_after(prompt).argmax())])
    assert len(first.tokens) == length + 1
    second = rig.run([*first.tokens, 5], 9)
    assert second.reused == length + state.recurrent  # which has read the stop token too
    assert second.tokens[-9:] == [logits_after(second.tokens[:at]).argmax() for at in range(length + 2, length + 11)]


@every_state
def test_a_request_that_gets_no_token_fails_alone_and_leaves_no_state_of_an_early_step(state):
    limits = Limits(128, 2)
    rig = Rig(limits, state, overlaps=True)
    grammar = NoRepeats()
    failing, other = rig.add(words(40), 20, rules=TextRules(grammar=grammar)), rig.add(words(9, 1), 20)
    rig.step()
    grammar.allowed = lambda: np.zeros(VOCABULARY, bool)
    assert [output.sequence for output in rig.engine.step() if output.error] == [failing]
    rig.finish()
    for request in other, rig.run([*failing.tokens, 0, 1], 5):
        positions = range(request.prompt_length, request.max_length)
        assert request.tokens[request.prompt_length :] == [
            logits_after(request.tokens[:at]).argmax() for at in positions
        ]
    assert_nothing_leaked(rig.scheduler.cache, limits.capacity(state))


@pytest.mark.parametrize(("requests", "is_early"), [(32, False), (33, True)])
def test_steps_are_launched_early_once_speculation_stops(requests, is_early):
    rig = Rig(Limits(64, requests), speculation="lookup", overlaps=True)
    for first in range(requests):
        rig.add([first % END], 12)
    rig.finish()
    assert bool(rig.model.early_launches) == is_early


@every_state
def test_an_answer_and_its_prompts_scores_are_those_of_a_model_with_no_cache(state):
    rig, prompt = Rig(Limits(256, 2, 16), state), words(90)
    tokens = rig.run(prompt, 60, scores_prompt=True, logprobs=1).tokens
    assert tokens[90:] == [logits_after(tokens[:at]).argmax() for at in range(90, 150)]
    [request] = rig.outputs
    assert rig.answer(request)[1] == [score(logits_after(tokens[:at]), tokens[at], 1) for at in range(1, 150)]


@pytest.mark.parametrize("state", [STATES["pages"], STATES["all"]], ids=["pages", "all"])
@pytest.mark.parametrize("speculation", ["pages", "all"])
def test_a_draft_model_of_any_kind_saves_steps(state, speculation):
    plain, drafted = Rig(Limits(256, 2), state), Rig(Limits(256, 2), state, STATES[speculation])
    assert drafted.run(words(20), 150).tokens == plain.run(words(20), 150).tokens
    assert len(drafted.model.batches) < len(plain.model.batches) / 2
    assert drafted.drafter.computed < 4 * 170  # it never starts again from the beginning


@pytest.mark.parametrize(("state", "places"), [*((name, 1) for name in STATES), ("all", 4)])
@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_a_chats_next_turn_recomputes_at_most_the_last_turn(state, drops_reasoning, places):
    rig = Rig(Limits(1024, places), STATES[state], "lookup")
    header, think = [1, 2, 3], [4, 4, 5]
    chats = [[seed, *words(30, seed)] for seed in range(max(places, 2))]
    known = [0] * len(chats)
    for turn in range(3):
        for index, chat in enumerate(chats):
            chat += [*words(20, turn), END, *header]
            request = rig.run(chat + think, 45)
            assert request.reused >= known[index]
            # Without its reasoning, the turn differs from the generation prompt's last tokens on.
            known[index] = len(chat) - len(header) if drops_reasoning else len(request.tokens) - 1
            chat += [0, *request.tokens[-10:], END] if drops_reasoning else [*request.tokens[len(chat) :], END]


@with_snapshots
def test_a_prompt_without_end_tokens_may_differ_in_its_last_tokens(state):
    rig, prompt = Rig(Limits(512, 1), state), words(200)
    rig.run(prompt, 100)
    assert rig.run([*prompt[:190], END], 1).reused >= 184


@with_snapshots
def test_a_system_prompt_is_kept_once_two_chats_have_shared_it(state):
    rig, system = Rig(Limits(1024, 1), state), [*words(300), END]
    reused = [rig.run([*system, *words(100, seed), END, 1], 5).reused for seed in range(1, 14)]
    assert min(reused[2:]) >= len(system)


@with_snapshots
def test_a_long_answer_keeps_its_prompts_snapshot_through_other_traffic(state):
    rig, prompt = Rig(Limits(2048, 2), state), [*words(150), END, 1, 2]
    rig.add(prompt, 100)
    for seed in range(90):
        if not rig.scheduler.waiting:
            rig.add(words(60, seed + 1), 1)
        rig.step()
    rig.finish()
    assert rig.run([*prompt[:-1], 3, 3], 1).reused >= 151


def test_window_layers_hold_only_their_window():
    limits, state = Limits(4096, 4, prefill_tokens=64), StateSpec(window=128)
    assert limits.capacity(state).window_blocks < limits.blocks / 8
    rig = Rig(limits, state)
    rig.run(words(1500), 100)
    written = [block for block in rig.model.windows if any(block)]
    assert len(written) <= 2 * state.blocks_per_window  # its own window, and the snapshot at the prompt's end


@every_state
def test_a_small_pool_preempts_the_youngest_and_changes_no_answer(state):
    def run(pool):
        rig = Rig(Limits(128, 4, kv_cache_tokens=pool), state)
        requests = [rig.add([seed] * 20, 80, temperature=1, seed=seed, logprobs=1) for seed in range(5)]
        finished = []
        while rig.engine.has_work:
            finished += [output.sequence for output in rig.step() if output.finish_reason]
        assert finished == requests
        assert len(rig.outputs[requests[0]]) == 80  # the oldest never paused
        return rig.scheduler.preemptions, [(rig.answer(request), request.reused) for request in requests]

    (never, expected), (preemptions, answers) = run(None), run(192)
    assert never == 0 < preemptions
    assert answers == expected


def test_requests_that_share_a_prefix_are_charged_for_it_once():
    rig = Rig(Limits(256, 3, kv_cache_tokens=320))
    for mark in range(3):
        rig.add([*words(192), mark], 20)
    rig.step()
    assert rig.read_next_step() == [1, 1, 1]


@pytest.mark.parametrize("state", [STATES["pages"], STATES["all"]], ids=["pages", "all"])
def test_new_beams_take_their_blocks_from_other_requests(state):
    def run(pool):
        rig = Rig(Limits(128, 5, kv_cache_tokens=pool), state)
        requests = [rig.add(words(70), 50), rig.add(words(20, 1), 40, beam_width=4)]
        rig.finish()
        return rig.scheduler.preemptions, [rig.answer(request) for request in requests]

    preemptions, answers = run(256)
    assert preemptions and answers == run(None)[1]


def test_beams_that_could_outgrow_the_pool_are_refused():
    rig = Rig(Limits(256, 4, kv_cache_tokens=256))
    with pytest.raises(BadInputError, match="kv_cache_tokens"):
        rig.add(words(10), 100, beam_width=4)
    assert len(rig.run(words(10), 50, beam_width=4).tokens) == 60


def test_a_burst_of_prompts_is_read_in_order():
    rig = Rig(Limits(1024, 4, 256, 256))
    for seed in range(3):
        rig.add(words(400, seed), 1)
    assert [rig.read_next_step() for _ in range(5)] == [[256], [144, 112], [256], [32, 224], [176]]


def test_a_long_prompt_is_read_in_small_chunks_and_lets_a_short_one_by():
    rig = Rig(Limits(2048, 3))
    rig.add([1], 100)
    rig.step()
    rig.add([2] * 2000, 1), rig.add([3] * 10, 5)
    assert rig.read_next_step() == [1, 10, 38]
    assert [span.outputs for span in rig.model.batches[-1].spans] == [1, 1, 0]


@every_state
def test_answers_to_one_prompt_read_and_score_it_once(state):
    rig, prompt = Rig(Limits(1024, 4, 1024), state), [*words(700), END, 1]
    requests = [rig.add(prompt, 2, scores_prompt=True, logprobs=2) for _ in range(6)]
    rig.finish()
    assert rig.model.computed < len(prompt) + 6 * 3
    assert all(rig.answer(request) == rig.answer(requests[0]) for request in requests)
    assert max(len(output.prompt_scores) for outputs in rig.outputs.values() for output in outputs) == 256


@every_state
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_step_that_runs_out_of_memory_leaves_no_half_written_state(state, overlaps, monkeypatch):
    rig = Rig(Limits(256, 1), state, overlaps=overlaps)
    first = rig.add(words(50), 100)
    for _ in range(10):
        rig.step()
    with monkeypatch.context() as patch:
        write = rig.model._write
        patch.setattr(rig.model, "_write", lambda span: (write(span), bytearray(2**60)))
        if overlaps:  # the step that was already under way still counts
            assert rig.step()[0].tokens
        [failure] = rig.engine.step()
    assert "out of memory" in str(failure.error)
    tokens = rig.run(first.tokens, 1).tokens
    assert tokens[-1] == logits_after(tokens[:-1]).argmax()


def test_an_early_step_that_runs_out_of_memory_fails_only_its_own_requests(monkeypatch):
    rig = Rig(Limits(64, 1), overlaps=True)
    finished, failing, later = rig.add([1], 2), rig.add([2], 9), rig.add([3], 1)
    rig.step()
    with monkeypatch.context() as patch:
        patch.setattr(rig.model, "_write", lambda span: bytearray(2**60))
        assert [(output.sequence, output.finish_reason) for output in rig.step()] == [(finished, "length")]
    assert [output.sequence for output in rig.engine.step() if output.error] == [failing]
    rig.finish()
    assert len(later.tokens) == 2


def test_a_request_that_gave_up_its_place_early_still_ends_if_its_own_step_then_fails(monkeypatch):
    monkeypatch.setattr(HashModel, "prepare", lambda model, batch: bytearray(2**60))
    rig = Rig(Limits(64, 2), overlaps=True)
    requests = [rig.add([1], 1), rig.add([2], 9)]
    assert [output.sequence for output in rig.engine.step() if output.error] == requests
    assert not rig.engine.has_work


def test_only_the_rows_that_need_logits_leave_the_device():
    rig = Rig(Limits(64, 3), on_device=True)
    rig.add([1], 5), rig.add([2], 3, logprobs=1), rig.add([3], 5, temperature=1)
    rig.finish()
    assert rig.model.fetched == [1, 1, 1]


@pytest.mark.parametrize("length", [5, 31, 32, 33, 64, 90])
def test_a_next_turn_computes_only_its_new_tokens(length):
    rig = Rig(Limits(128, 1))
    first = rig.run(words(length - 3), 3)
    rig.run([*first.tokens, 5, 6], 1)
    assert rig.model.batches[-1].tokens == [first.tokens[-1], 5, 6]


def test_sequences_that_ran_side_by_side_each_find_their_own_history():
    rig = Rig(Limits(256, 4))
    firsts = [rig.add([1] * 31 + [2], 82, temperature=1, seed=seed) for seed in range(2)]
    rig.finish()
    assert [rig.run([*first.tokens, 5], 1).reused for first in firsts] == [113, 113]


def test_the_least_recently_used_prefix_is_evicted_first():
    rig = Rig(Limits(96, 1))
    assert [rig.run([mark] * 20, 1).reused for mark in (1, 2, 3, 4, 3, 1)] == [0, 0, 0, 0, 19, 0]


def test_an_old_prefix_is_found_among_many_newer_ones():
    rig = Rig(Limits(2048, 4))
    for seed in range(100):
        rig.run(words(40, seed), 1)
    assert rig.run([*words(40, 0), 1], 1).reused == 40


@pytest.mark.parametrize(("requests", "is_drafted"), [(32, True), (33, False)])
def test_nothing_is_drafted_for_a_crowd(requests, is_drafted):
    rig = Rig(Limits(64, requests), speculation="lookup")
    for first in range(requests):
        rig.add([first % END], 12)
    rig.step()
    assert len(rig.scheduler.running) == requests and rig.scheduler.can_speculate == is_drafted
