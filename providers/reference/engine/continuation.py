"""What the engine asks of a request, and the usual kind: one that continues its prompt token by token."""

from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from llama_wizard.generation import FinishReason, Sampling
from llama_wizard.providers.reference.engine.logit_rules import Grammar, Rules, edited, nothing_allowed
from llama_wizard.providers.reference.engine.sampler import Sampler, not_finite, pick, score
from llama_wizard.providers.reference.engine.sequence import Sequence
from llama_wizard.providers.reference.model.batch import Draw, Score
from llama_wizard.providers.reference.model.edits import Edits
from llama_wizard.providers.reference.model.forward import Logits


@dataclass
class Output:
    """What one step did for one request."""

    sequence: Sequence
    prompt_scores: list[Score] = field(default_factory=list)  # continuing from the prompt's second token
    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    runners_up: list["Output"] = field(default_factory=list)  # of a beam search


@dataclass(slots=True)
class Rows:
    """What a step computed for one sequence: rows of logits, or else the tokens that the device drew from them."""

    sequence: Sequence
    logits: Logits
    drawn: list[int] = field(default_factory=list)
    scores: list[Score] | None = None  # of the drawn tokens, if their draws asked


@dataclass(slots=True)
class Decision:
    """What a request made of a step's rows, for the engine to carry out."""

    output: Output
    accepted: int = 0  # draft tokens that turned out right
    branches: list[tuple[Sequence, int]] | None = None  # the next beams: a parent and a token each


class Strategy(Protocol):
    """How a request chooses its tokens."""

    def device_can_draw(self, can_score: bool) -> bool:
        """False if the request must see the next step's logits. `can_score` is whether the device gives scores."""

    def draws(self) -> list[Draw]:
        """How the device draws the next step's tokens, if it can."""

    def decide(self, rows: list[Rows]) -> Decision:
        """Takes the rows that predict new tokens, for each of the request's sequences in order."""


class Continuation:
    """Chooses each token greedily or by sampling, and appends it to the sequence."""

    def __init__(
        self, sequence: Sequence, sampling: Sampling, rules: Rules, grammar: Grammar | None, sampler: Sampler
    ) -> None:
        self._sequence = sequence
        self._logprobs = sampling.logprobs
        self._rules = rules
        self._grammar = grammar
        self._sampler = sampler
        self._tallies = rules.new_tallies()
        self._error: Exception | None = None

    @property
    def _is_constrained(self) -> bool:
        return self._grammar is not None or self._rules.apply_from(len(self._sequence.tokens))

    def device_can_draw(self, can_score: bool) -> bool:
        if self._sequence.draft and self._is_constrained:  # a later row's edits depend on the tokens before it
            return False
        return can_score or self._logprobs is None

    def draws(self) -> list[Draw]:
        sequence = self._sequence
        if not self._is_constrained:
            return self._sampler.draws(len(sequence.tokens), sequence.draft)
        [draw] = self._sampler.draws(len(sequence.tokens), [])
        return [replace(draw, edits=self._edits_for_device())]

    def _edits(self) -> Edits:
        return self._rules.edits(self._sequence.tokens, self._grammar, self._tallies)

    def _edits_for_device(self) -> Edits:
        """It is called during the whole batch's pass, so an error is kept for this request's decision."""
        try:
            return self._edits()
        except Exception as error:
            self._error = error
            return Edits()

    def decide(self, rows: list[Rows]) -> Decision:
        if self._error:
            raise self._error
        [own] = rows
        sequence, output = self._sequence, Output(self._sequence)
        if len(sequence.tokens) == sequence.max_length:  # only the prompt was asked for
            output.finish_reason = "length"
            return Decision(output)
        accepted = 0
        while True:
            token = own.drawn[accepted] if own.drawn else self._choose(own.logits[accepted])
            self._append(token, output)
            if own.scores:
                output.scores.append(own.scores[accepted])
            elif self._logprobs is not None:
                output.scores.append(score(own.logits[accepted], token, self._logprobs))
            # The next row counts only if it was computed from the token that was really chosen.
            if output.finish_reason or sequence.draft[accepted : accepted + 1] != [token]:
                return Decision(output, accepted)
            accepted += 1

    def _choose(self, logits: Logits) -> int:
        [draw] = self._sampler.draws(len(self._sequence.tokens), [])
        return pick(edited(logits, self._edits()) if self._is_constrained else logits, draw)

    def _allows_nothing(self) -> bool:
        return not np.isfinite(self._edits().applied_to(np.zeros(self._rules.vocab_size, np.float32))).any()

    def _append(self, token: int, output: Output) -> None:
        if token < 0:
            raise nothing_allowed() if self._allows_nothing() else not_finite()
        self._sequence.tokens.append(token)
        output.tokens.append(token)
        self._sampler.accept(token)
        if token in self._rules.endings:
            output.finish_reason = "stop"
            return
        if self._grammar:
            self._grammar.accept(token)
        if len(self._sequence.tokens) == self._sequence.max_length:
            output.finish_reason = "length"
