"""Beam search, as transformers does it by default. Beams share the cache blocks of their common past."""

import math
from dataclasses import dataclass

import numpy as np

from llama_wizard.generation import FinishReason, Sampling
from llama_wizard.providers.reference.engine.continuation import Decision, Output, Rows
from llama_wizard.providers.reference.engine.logit_rules import Grammar, Rules, TextRules, edited, nothing_allowed
from llama_wizard.providers.reference.engine.sampler import best_tokens, log_softmax, ranked_tokens
from llama_wizard.providers.reference.engine.sequence import Sequence
from llama_wizard.providers.reference.model.batch import Draw, Score
from llama_wizard.providers.reference.model.forward import Logits


@dataclass
class _Beam:
    grammar: Grammar | None
    total: float  # its log-probability, after the request's biases and penalties
    scores: list[Score]


@dataclass
class _Candidate:
    parent: _Beam
    sequence: Sequence  # the parent's
    token: int
    score: Score
    total: float
    standing: float  # what it is ranked by: the total, less the diversity penalty for its rank among its siblings


class BeamSearch:
    """Keeps the most likely continuations, and gives out no token until the search ends."""

    def __init__(self, request: Sequence, sampling: Sampling, rules: Rules, text_rules: TextRules) -> None:
        self._request = request
        self._sampling = sampling
        self._rules = rules
        self._width = request.beam_width
        self._reaches_stop = text_rules.reaches_stop
        self._beams = [_Beam(text_rules.grammar, 0.0, [])]
        self._finished: list[tuple[float, Output]] = []  # the best first

    def device_can_draw(self, can_score: bool) -> bool:
        return False

    def draws(self) -> list[Draw]:
        raise NotImplementedError("A beam search needs the logits.")

    def decide(self, rows: list[Rows]) -> Decision:
        request, candidates = self._request, []
        for beam, own in zip(self._beams, rows, strict=True):
            candidates += self._candidates(beam, own.sequence, own.logits[0])
        survivors = self._select(candidates)
        if survivors and self._can_improve(max(survivor.total for survivor in survivors)):
            self._beams = [self._grow(survivor) for survivor in survivors]
            return Decision(Output(request), branches=[(each.sequence, each.token) for each in survivors])
        if not self._finished:
            raise nothing_allowed()
        best, *others = (output for _, output in self._finished)
        best.runners_up = others
        return Decision(best)

    def _candidates(self, beam: _Beam, sequence: Sequence, logits: Logits) -> list[_Candidate]:
        logprobs = log_softmax(logits)
        alternatives = best_tokens(logprobs, self._sampling.logprobs or 0)
        adjusted = edited(logprobs, self._rules.edits(sequence.tokens, beam.grammar))
        penalty = abs(self._sampling.beam_search_diversity_rate or 0)
        # Enough that the beams can be filled even if every end token is among them.
        ranked = ranked_tokens(adjusted, self._width + max(self._width, len(self._rules.endings)))
        # An end token counts only if it ranks within the width.
        counts = (np.arange(len(ranked)) < self._width) | ~np.isin(ranked, self._rules.ending_ids)
        candidates = []
        for rank in np.flatnonzero(counts)[: 2 * self._width].tolist():
            token = int(ranked[rank])
            if adjusted[token] > -math.inf:
                total = beam.total + float(adjusted[token])
                score = Score(float(logprobs[token]), alternatives)
                candidates.append(_Candidate(beam, sequence, token, score, total, total - penalty * rank))
        return candidates

    def _per_length(self, total: float) -> float:
        """A total with the length penalty applied, for a beam one token longer than the current ones."""
        length = len(self._beams[0].scores) + 1
        penalty = 1.0 if self._sampling.length_penalty is None else self._sampling.length_penalty
        return total / math.pow(length, penalty)

    def _ending(self, generated: list[int]) -> FinishReason | None:
        if generated[-1] in self._rules.endings or (self._reaches_stop and self._reaches_stop(generated)):
            return "stop"
        return "length" if self._request.prompt_length + len(generated) == self._request.max_length else None

    def _select(self, candidates: list[_Candidate]) -> list[_Candidate]:
        """The candidates that go on. Those that end are kept as answers, if they rank within the width."""
        survivors = []
        for rank, candidate in enumerate(sorted(candidates, key=lambda candidate: -candidate.standing)):
            parent = candidate.parent
            generated = [*candidate.sequence.tokens[self._request.prompt_length :], candidate.token]
            if not (reason := self._ending(generated)):
                survivors.append(candidate)
            elif rank < self._width:
                output = Output(self._request, [], generated, [*parent.scores, candidate.score], reason)
                self._finished.append((self._per_length(candidate.total), output))
            if len(survivors) == self._width:
                break
        self._finished = sorted(self._finished, key=lambda pair: -pair[0])[: self._width]
        return survivors

    def _can_improve(self, best_total: float) -> bool:
        return len(self._finished) < self._width or self._per_length(best_total) > self._finished[-1][0]

    @staticmethod
    def _grow(survivor: _Candidate) -> _Beam:
        grammar = survivor.parent.grammar.copy() if survivor.parent.grammar else None
        if grammar:
            grammar.accept(survivor.token)
        return _Beam(grammar, survivor.total, [*survivor.parent.scores, survivor.score])
