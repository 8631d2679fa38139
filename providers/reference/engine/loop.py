"""Steps a batch of sequences: schedule, run, sample. Token ids in, token ids out."""

import random
import time
from typing import cast

from llama_wizard.errors import MachineError
from llama_wizard.generation import Sampling
from llama_wizard.providers.reference.engine.beams import BeamSearch
from llama_wizard.providers.reference.engine.continuation import Continuation, Output
from llama_wizard.providers.reference.engine.logit_rules import Rules, TextRules
from llama_wizard.providers.reference.engine.sampler import Sampler
from llama_wizard.providers.reference.engine.scheduler import Scheduler, Sequence
from llama_wizard.providers.reference.engine.speculation import Speculator
from llama_wizard.providers.reference.model.batch import Batch, Span
from llama_wizard.providers.reference.model.forward import Logits, Runnable
from llama_wizard.providers.reference.model.limits import Limits


class Engine:
    """Not thread-safe: one thread adds, removes and steps."""

    def __init__(
        self,
        loaded: Runnable,
        limits: Limits,
        end_tokens: frozenset[int] = frozenset(),
        speculator: Speculator | None = None,
        seed: int | None = None,
    ) -> None:
        self.scheduler = Scheduler(limits)
        self._loaded = loaded
        self._end_tokens = end_tokens
        self._speculator = speculator
        self._seeds = random.Random(seed)
        self._requests: dict[Sequence, Continuation | BeamSearch] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._requests)

    def add(
        self, prompt: list[int], sampling: Sampling, scores_prompt: bool = False, text_rules: TextRules | None = None
    ) -> Sequence:
        """The sequence stands for the request, in outputs and in `remove`."""
        scheduler, vocabulary, text_rules = (
            self.scheduler,
            self._loaded.spec.vocab_size,
            text_rules or TextRules(),
        )
        if not all(0 <= token < vocabulary for token in prompt):
            raise ValueError("A token id is outside the vocabulary.")
        longest = scheduler.limits.max_seq_len
        if sampling.max_tokens is not None:
            longest = min(longest, len(prompt) + sampling.max_tokens)
        slots = (sampling.beam_width or 1) if longest > len(prompt) else 1
        sequence = Sequence(list(prompt), longest, scores_prompt, slots)
        rules = Rules(sampling, len(prompt), self._end_tokens, text_rules.banned)
        request: Continuation | BeamSearch
        if slots > 1:
            request = BeamSearch(sequence, scheduler, sampling, rules, text_rules)
        else:
            seed = self._seeds.getrandbits(64) if sampling.seed is None else sampling.seed
            sampler = Sampler(sampling, seed, vocabulary)
            request = Continuation(sequence, scheduler, sampling, rules, text_rules.grammar, sampler)
        scheduler.add(sequence)
        self._requests[sequence] = request
        return sequence

    def remove(self, sequence: Sequence) -> None:
        if request := self._requests.pop(sequence, None):
            for member in request.sequences:
                self.scheduler.remove(member)
            if self._speculator:
                self._speculator.forget(sequence)

    def step(self) -> list[Output]:
        try:
            outputs = self._compute()
        except MemoryError:
            error = MachineError("The device ran out of memory.", "Lower max_batch_size, or free some memory.")
            outputs = [Output(leader, error=error) for leader in self._running()]
        for output in outputs:
            if output.finish_reason or output.error:
                self.remove(output.sequence)
        return outputs

    def _running(self) -> dict[Sequence, Continuation | BeamSearch]:
        leaders = (sequence.leader or sequence for sequence in self.scheduler.running)
        return {leader: self._requests[leader] for leader in leaders}

    def _compute(self) -> list[Output]:
        scheduler = self.scheduler
        scheduler.admit()
        for source, target in scheduler.pool.take_copies():
            self._loaded.cache.copy_block(source, target)
        if not (requests := self._running()):
            return []
        # Beside a prompt or beams, a step is bound by arithmetic, so checking guesses is no longer cheap.
        speculator = self._speculator
        if speculator and all(s.is_decoding and isinstance(r, Continuation) for s, r in requests.items()):
            speculator.propose(scheduler.running)
        else:
            speculator = None

        spans = scheduler.schedule()
        batch = Batch(list(spans.values()))
        started = time.perf_counter()
        rows = self._run(batch, spans)
        seconds = time.perf_counter() - started

        results, row = {}, 0
        for sequence, span in spans.items():
            results[sequence] = span, rows[row : row + span.outputs]
            row += span.outputs
        outputs = []
        for leader, request in requests.items():
            try:
                if isinstance(request, Continuation):
                    outputs.append(request.advance(*results[leader]))
                else:
                    outputs.append(request.advance([cast(tuple[Span, Logits], results[s]) for s in request.sequences]))
            except Exception as error:  # one request's failure is its own
                outputs.append(Output(leader, error=error))
        if speculator:
            speculator.observe(len(batch.tokens), seconds)
        return outputs

    def _run(self, batch: Batch, spans: dict[Sequence, Span]) -> Logits | list[int]:
        """Leaves the logits on the device if it can sample, and no request needs to see them."""
        forward, sample = self._loaded.forward, self._loaded.sample
        if sample is None:
            return forward(batch)
        draws = []
        for sequence, span in spans.items():
            if span.outputs:
                request = self._requests[sequence.leader or sequence]
                if isinstance(request, BeamSearch) or request.needs_logits:
                    return forward(batch)
                draws += request.sampler.draws(len(sequence.tokens), sequence.draft)
        return sample(batch, draws)
