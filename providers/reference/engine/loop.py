"""Steps a batch of requests: schedule, run, postprocess. Token ids in, token ids out."""

import random
import time
from collections.abc import Callable

import numpy as np

from llama_wizard.errors import MachineError
from llama_wizard.generation import Sampling
from llama_wizard.providers.reference.engine.beams import BeamSearch
from llama_wizard.providers.reference.engine.continuation import Continuation, Decision, Output, Rows, Strategy
from llama_wizard.providers.reference.engine.logit_rules import Rules, TextRules
from llama_wizard.providers.reference.engine.prompt_scores import PromptScores
from llama_wizard.providers.reference.engine.sampler import GREEDY, Sampler
from llama_wizard.providers.reference.engine.scheduler import Scheduler
from llama_wizard.providers.reference.engine.sequence import Sequence, history_length
from llama_wizard.providers.reference.engine.speculation import Speculator
from llama_wizard.providers.reference.engine.steps import EarlyStep, Step
from llama_wizard.providers.reference.model.forward import Logits, Runnable, do_nothing
from llama_wizard.providers.reference.model.limits import Limits

_NO_LOGITS: Logits = np.empty((0, 0), dtype=np.float32)


class Engine:
    """Generates for many requests at once on one model. Not thread-safe: one thread adds, removes and steps."""

    def __init__(
        self,
        loaded: Runnable,
        limits: Limits,
        end_tokens: frozenset[int] = frozenset(),
        speculator: Speculator | None = None,
        seed: int | None = None,
    ) -> None:
        self.scheduler = Scheduler(limits, loaded.state)
        self._loaded = loaded
        self._end_tokens = end_tokens
        self._speculator = speculator
        self._seeds = random.Random(seed)
        self._strategies: dict[Sequence, Strategy] = {}
        self._prompt_scores = PromptScores()
        self._early: EarlyStep | None = None  # the next step, if the card is already running it

    @property
    def has_work(self) -> bool:
        return bool(self._strategies)

    @property
    def waits_for_device(self) -> bool:
        """Whether the host has time to spare during a step."""
        return self._loaded.sample is not None

    def add(
        self, prompt: list[int], sampling: Sampling, scores_prompt: bool = False, text_rules: TextRules | None = None
    ) -> Sequence:
        """Queues a request. The sequence stands for it, in outputs and in `remove`."""
        if prompt and not 0 <= min(prompt) <= max(prompt) < self._loaded.spec.vocab_size:
            raise ValueError("A token id is outside the vocabulary.")
        longest = self.scheduler.limits.max_seq_len
        if sampling.max_tokens is not None:
            longest = min(longest, len(prompt) + sampling.max_tokens)
        width = (sampling.beam_width or 1) if longest > len(prompt) else 1
        request = Sequence(list(prompt), longest, scores_prompt, width, history_length(prompt, self._end_tokens))
        strategy = self._strategy(request, sampling, text_rules or TextRules())
        self.scheduler.add(request)
        self._strategies[request] = strategy
        self._prompt_scores.add(request, sampling.logprobs or 0)
        return request

    def _strategy(self, request: Sequence, sampling: Sampling, text_rules: TextRules) -> Strategy:
        vocab_size = self._loaded.spec.vocab_size
        rules = Rules(sampling, request.prompt_length, vocab_size, self._end_tokens, text_rules.banned)
        if request.beam_width > 1:
            return BeamSearch(request, sampling, rules, text_rules)
        seed = self._seeds.getrandbits(64) if sampling.seed is None else sampling.seed
        sampler = Sampler(sampling, seed, vocab_size)
        return Continuation(request, sampling, rules, text_rules.grammar, sampler)

    def remove(self, sequence: Sequence) -> None:
        """Cancels a request. One that has already ended is ignored."""
        if self._strategies.pop(sequence, None):
            if self._early:
                self._early.drop(sequence)
            self.scheduler.remove(sequence)
            self._prompt_scores.forget(sequence)
            if self._speculator:
                self._speculator.forget(sequence)

    def step(self, meanwhile: Callable[[], None] = do_nothing) -> list[Output]:
        """Runs one forward pass, and gives an output for each request that made progress.

        If there is a pass, `meanwhile` is called during it, or else just before. It must leave the engine alone.
        """
        outputs = self._replay_prompt_scores()
        try:
            step, speculator = self._schedule()
            if not step.spans:
                return outputs
            started = time.perf_counter()
            rows = self._run(step, meanwhile)
            seconds = time.perf_counter() - started
        except MemoryError:
            return outputs + self._fail_running()
        outputs += self._postprocess(step, rows)
        if speculator:
            speculator.observe(len(step.batch.tokens), seconds)
        return outputs

    def _replay_prompt_scores(self) -> list[Output]:
        """Gives the next request in line the scores that are already known for its prompt."""
        if not self.scheduler.waiting:
            return []
        request = self.scheduler.waiting[0]
        scores = self._prompt_scores.replay(request, self.scheduler.admitted)
        return [Output(request, scores)] if scores else []

    def _schedule(self) -> tuple[Step, Speculator | None]:
        """The step, and the speculator if it had a say in it."""
        early, self._early = self._early, None
        if early and early.spans:
            if early.ran_out_of_memory:
                raise MemoryError
            return early, None
        scheduler = self.scheduler
        scheduler.admit()
        speculator = self._speculator if scheduler.can_speculate else None
        if speculator:
            speculator.propose(scheduler.running, scheduler.cache.draft_room)
        return Step(scheduler, self._loaded.cache), speculator

    def _run(self, step: Step, meanwhile: Callable[[], None]) -> dict[Sequence, Rows]:
        """Where the device can sample, only the rows of requests that need logits leave it."""
        loaded, spans, places = self._loaded, step.spans, step.places
        on_device = self._drawn_on_device(step) if loaded.sample else {}
        on_host = [sequence for sequence, span in spans.items() if span.outputs and sequence not in on_device]
        if loaded.sample is None or (on_host and not (on_device and loaded.fetch_logits)):
            meanwhile()
            logits = loaded.forward(step.batch)
            return {sequence: Rows(sequence, logits[places[sequence]]) for sequence in spans}

        def while_waiting() -> None:
            meanwhile()
            # Drafts follow from the tokens that are still being drawn, so speculation rules an early step out.
            if loaded.prepare and not on_host and (self._speculator is None or self.scheduler.is_crowded):
                self._early = EarlyStep(step, self.scheduler, loaded.cache, loaded.prepare)

        draws = (
            draw
            for sequence, place in places.items()
            for draw in (
                on_device[sequence].draws() if sequence in on_device else [GREEDY] * (place.stop - place.start)
            )
        )
        drawn = loaded.sample(step.batch, draws, while_waiting)
        if self._early:
            self._early.launch(drawn)
        rows = {sequence: Rows(sequence, _NO_LOGITS, drawn[places[sequence]]) for sequence in spans}
        numbers = range(len(drawn))
        if loaded.fetch_scores and (scores := loaded.fetch_scores()):
            for sequence in on_device:
                if places[sequence].start in scores:
                    rows[sequence].scores = [scores[at] for at in numbers[places[sequence]]]
        if on_host and loaded.fetch_logits:
            logits = loaded.fetch_logits([at for sequence in on_host for at in numbers[places[sequence]]])
            for sequence in on_host:
                count = spans[sequence].outputs
                rows[sequence], logits = Rows(sequence, logits[:count]), logits[count:]
        return rows

    def _drawn_on_device(self, step: Step) -> dict[Sequence, Strategy]:
        """The sequences whose tokens the device can choose."""
        can_score, found = self._loaded.fetch_scores is not None, {}
        for request in self.scheduler.admitted:
            wants_token = request in step.spans and step.spans[request].outputs and not request.unscored
            if wants_token and (strategy := self._strategies[request]).device_can_draw(can_score):
                found[request] = strategy
        return found

    def _postprocess(self, step: Step, rows: dict[Sequence, Rows]) -> list[Output]:
        # An early step follows only one without beams. It has advanced the scheduler, so `admitted` is its own.
        requests = {sequence: [sequence] for sequence in step.spans} if self._early else self.scheduler.admitted
        decisions = []
        for request, sequences in requests.items():
            if sequences[0] not in step.spans:  # its prompt waits for older ones
                continue
            try:
                decision = self._decide(request, [rows[sequence] for sequence in sequences])
            except Exception as error:  # fails this request, and no other
                decision = Decision(Output(request, error=error))
            else:
                if not self._early:
                    for sequence in sequences:
                        self.scheduler.advance(sequence, step.spans[sequence], decision.accepted)
            decisions.append(decision)
        outputs = [decision.output for decision in decisions]
        for output in outputs:
            if output.finish_reason or output.error:
                self._finish(output)
        for decision in decisions:  # last, since new beams may need the blocks of other requests
            if decision.branches:
                self.scheduler.branch(decision.output.sequence, decision.branches)
        return outputs

    def _decide(self, request: Sequence, rows: list[Rows]) -> Decision:
        prompt_scores = []
        if request.unscored:
            prompt_scores = self._prompt_scores.compute(request, rows[0].logits)
            rows = [Rows(request, rows[0].logits[len(prompt_scores) :])]
        has_rows = rows[0].drawn or len(rows[0].logits)
        decision = self._strategies[request].decide(rows) if has_rows else Decision(Output(request))
        decision.output.prompt_scores = prompt_scores
        return decision

    def _finish(self, output: Output) -> None:
        request = output.sequence
        self.remove(request)
        if request.beam_width > 1:  # the search's first sequence need not be the beam that won
            request.tokens[request.prompt_length :] = output.tokens

    def _fail_running(self) -> list[Output]:
        error = MachineError("The device ran out of memory.", "Lower max_batch_size, or free some memory.")
        self._early = None
        waiting = set(self.scheduler.waiting)  # the rest include any that gave up their places to an early step
        outputs = [Output(request, error=error) for request in self._strategies if request not in waiting]
        for output in outputs:
            self._finish(output)
        return outputs
