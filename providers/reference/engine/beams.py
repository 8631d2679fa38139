"""Beam search, as transformers does it by default. Beams share the cache blocks of their common past."""

import math
from dataclasses import dataclass

from llama_wizard.generation import FinishReason, Sampling
from llama_wizard.providers.reference.engine.continuation import Output, score_prompt
from llama_wizard.providers.reference.engine.logit_rules import Grammar, Rules, TextRules, nothing_allowed
from llama_wizard.providers.reference.engine.sampler import Score, best_tokens, log_softmax
from llama_wizard.providers.reference.engine.scheduler import Scheduler, Sequence
from llama_wizard.providers.reference.model.batch import Span
from llama_wizard.providers.reference.model.forward import Logits


@dataclass
class _Beam:
    sequence: Sequence
    grammar: Grammar | None
    total: float  # its log-probability, after the request's biases and penalties
    scores: list[Score]


@dataclass
class _Candidate:
    parent: _Beam
    token: int
    score: Score
    total: float
    standing: float  # the total, less the price of having better siblings


class BeamSearch:
    def __init__(
        self, leader: Sequence, scheduler: Scheduler, sampling: Sampling, rules: Rules, text_rules: TextRules
    ) -> None:
        self._leader, self._scheduler, self._sampling, self._rules = leader, scheduler, sampling, rules
        self._width = leader.slots
        self._reaches_stop = text_rules.reaches_stop
        self._beams = [_Beam(leader, text_rules.grammar, 0.0, [])]
        self._finished: list[tuple[float, Output]] = []  # the best first

    @property
    def sequences(self) -> list[Sequence]:
        return [beam.sequence for beam in self._beams]

    def advance(self, results: list[tuple[Span, Logits]]) -> Output:
        """`results` are in the order of `sequences`. No token is given out until the search ends."""
        leader, candidates = self._leader, []
        prompt_scores = score_prompt(self._beams[0].sequence, *results[0], self._sampling.logprobs)
        for beam, (span, logits) in zip(self._beams, results, strict=True):
            self._scheduler.advance(beam.sequence, span.start + len(span.tokens))
            if beam.sequence.is_decoding:
                candidates += self._candidates(beam, logits[-1])
        if not self._beams[0].sequence.is_decoding:
            return Output(leader, prompt_scores)

        survivors = self._select(candidates)
        if survivors and self._can_improve(max(survivor.total for survivor in survivors)):
            self._grow(survivors)
            return Output(leader, prompt_scores)
        if not self._finished:
            raise nothing_allowed()
        best, *others = (output for _, output in self._finished)
        best.prompt_scores, best.runners_up = prompt_scores, others
        leader.tokens[leader.prompt_length :] = best.tokens
        return best

    def _candidates(self, beam: _Beam, logits: Logits) -> list[_Candidate]:
        logprobs = log_softmax(logits)
        alternatives = best_tokens(logprobs, self._sampling.logprobs or 0)
        adjusted = self._rules.apply(logprobs, beam.sequence.tokens, beam.grammar)
        price = abs(self._sampling.beam_search_diversity_rate or 0)
        # Enough that the beams can be filled even if every end token is among them.
        count = self._width + max(self._width, len(self._rules.endings))
        candidates = []
        for rank, (token, value) in enumerate(best_tokens(adjusted, count)):
            if value > -math.inf:
                total, score = beam.total + value, Score(float(logprobs[token]), alternatives)
                candidates.append(_Candidate(beam, token, score, total, total - price * rank))
        return candidates

    def _per_length(self, total: float) -> float:
        """For a beam that has one token more than ours have now."""
        length = len(self._beams[0].scores) + 1
        penalty = 1.0 if self._sampling.length_penalty is None else self._sampling.length_penalty
        return total / math.pow(length, penalty)

    def _ending(self, generated: list[int]) -> FinishReason | None:
        if generated[-1] in self._rules.endings or (self._reaches_stop and self._reaches_stop(generated)):
            return "stop"
        return "length" if self._leader.prompt_length + len(generated) == self._leader.max_length else None

    def _select(self, candidates: list[_Candidate]) -> list[_Candidate]:
        """The candidates that go on. Those that end are kept as answers, if they rank within the width."""
        survivors = []
        for rank, candidate in enumerate(sorted(candidates, key=lambda candidate: -candidate.standing)):
            parent = candidate.parent
            generated = [*parent.sequence.tokens[self._leader.prompt_length :], candidate.token]
            if not (reason := self._ending(generated)):
                survivors.append(candidate)
            elif rank < self._width:
                output = Output(self._leader, [], generated, [*parent.scores, candidate.score], reason)
                self._finished.append((self._per_length(candidate.total), output))
            if len(survivors) == self._width:
                break
        self._finished = sorted(self._finished, key=lambda pair: -pair[0])[: self._width]
        return survivors

    def _can_improve(self, best_total: float) -> bool:
        return len(self._finished) < self._width or self._per_length(best_total) > self._finished[-1][0]

    def _grow(self, survivors: list[_Candidate]) -> None:
        """A beam's first child takes over its sequence, and further children get forks of it."""
        unclaimed = {survivor.parent.sequence for survivor in survivors}
        for beam in self._beams:
            if beam.sequence not in unclaimed:
                self._scheduler.remove(beam.sequence)
        self._beams = []
        for survivor in survivors:
            parent = survivor.parent
            if parent.sequence in unclaimed:
                unclaimed.remove(sequence := parent.sequence)
            else:
                sequence = self._scheduler.fork(parent.sequence)
            grammar = parent.grammar.copy() if parent.grammar else None
            self._beams.append(_Beam(sequence, grammar, survivor.total, [*parent.scores, survivor.score]))
        for beam, survivor in zip(self._beams, survivors, strict=True):
            beam.sequence.slots = 1
            beam.sequence.tokens.append(survivor.token)
            if beam.grammar:
                beam.grammar.accept(survivor.token)
        self._beams[0].sequence.slots += self._width - len(self._beams)  # kept for when there are more again
