"""One request in the engine: turns each step's rows into its next tokens."""

from dataclasses import dataclass, field

from llama_wizard.generation import FinishReason, Sampling
from llama_wizard.providers.reference.engine.logit_rules import Grammar, Rules, nothing_allowed
from llama_wizard.providers.reference.engine.sampler import Sampler, Score, not_finite, pick, score
from llama_wizard.providers.reference.engine.scheduler import Scheduler, Sequence
from llama_wizard.providers.reference.model.batch import Span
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


def score_prompt(sequence: Sequence, span: Span, logits: Logits, alternatives: int | None) -> list[Score]:
    """Of the span's leading rows, those that predict a token of the prompt."""
    if not sequence.scores_prompt:
        return []
    following = sequence.tokens[span.start + 1 : min(span.start + 1 + len(logits), sequence.prompt_length)]
    return [score(row, token, alternatives or 0) for row, token in zip(logits, following, strict=False)]


class Continuation:
    """Greedy or sampled."""

    def __init__(
        self,
        sequence: Sequence,
        scheduler: Scheduler,
        sampling: Sampling,
        rules: Rules,
        grammar: Grammar | None,
        sampler: Sampler,
    ) -> None:
        self.sequences = [sequence]
        self.sampler = sampler
        self._sequence, self._scheduler = sequence, scheduler
        self._rules, self._grammar, self._logprobs = rules, grammar, sampling.logprobs

    @property
    def needs_logits(self) -> bool:
        sequence = self._sequence
        is_scored = self._logprobs is not None or sequence.scores_prompt
        return is_scored or self._grammar is not None or self._rules.bind(len(sequence.tokens))

    def _choose(self, logits: Logits) -> int:
        tokens = self._sequence.tokens
        [draw] = self.sampler.draws(len(tokens), [])
        if not (self._grammar or self._rules.bind(len(tokens))):
            return pick(logits, draw)
        if (token := pick(self._rules.apply(logits, tokens, self._grammar), draw)) < 0:
            raise nothing_allowed()
        return token

    def _append(self, token: int, output: Output) -> None:
        if token < 0:
            raise not_finite()
        self._sequence.tokens.append(token)
        output.tokens.append(token)
        self.sampler.accept(token)
        if token in self._rules.endings:
            output.finish_reason = "stop"
        elif self._grammar:
            self._grammar.accept(token)

    def advance(self, span: Span, rows: Logits | list[int]) -> Output:
        """`rows` are logits, or the tokens that the device drew from them."""
        sequence, output = self._sequence, Output(self._sequence)
        if not isinstance(rows, list):
            output.prompt_scores = score_prompt(sequence, span, rows, self._logprobs)
        computed = span.start + len(span.tokens) - len(sequence.draft)
        for index, row in enumerate(rows[len(output.prompt_scores) :]):
            if len(sequence.tokens) < sequence.max_length:
                self._append(token := row if isinstance(row, int) else self._choose(row), output)
                if self._logprobs is not None and not isinstance(row, int):
                    output.scores.append(score(row, token, self._logprobs))
            if len(sequence.tokens) == sequence.max_length:
                output.finish_reason = output.finish_reason or "length"
            # The next row counts only if it was computed from the token that we really chose.
            if output.finish_reason or sequence.draft[index : index + 1] != [token]:
                break
            computed += 1
        self._scheduler.advance(sequence, computed)
        return output
