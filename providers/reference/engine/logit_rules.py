"""What a request favours and forbids: biases, penalties, banned words, a least length and a grammar."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import numpy.typing as npt

from llama_wizard.errors import BadInputError
from llama_wizard.generation import Sampling
from llama_wizard.providers.reference.engine.sampler import not_finite
from llama_wizard.providers.reference.model.forward import Logits


class Grammar(Protocol):
    def allowed(self) -> npt.NDArray[np.bool_]:
        """For each token, whether it may come next."""

    def accept(self, token: int) -> None: ...

    def copy(self) -> "Grammar": ...


@dataclass(frozen=True)
class TextRules:
    """The options that take a tokenizer to understand, in the engine's terms."""

    banned: Sequence[Sequence[int]] = ()
    grammar: Grammar | None = None
    reaches_stop: Callable[[list[int]], bool] | None = None  # whether a beam's generated tokens hold a stop string


def nothing_allowed() -> BadInputError:
    return BadInputError("The request rules out every next token.", "Loosen bad_words, min_tokens or the schema.")


class Rules:
    def __init__(
        self, sampling: Sampling, prompt_length: int, end_tokens: frozenset[int], banned: Sequence[Sequence[int]] = ()
    ) -> None:
        self.endings = frozenset(sampling.stop_token_ids).union(() if sampling.ignore_eos else end_tokens)
        self._prompt_length = prompt_length
        self._shortest = prompt_length + (sampling.min_tokens or 0)
        self._repetition = sampling.repetition_penalty or 1
        self._presence, self._frequency = sampling.presence_penalty or 0, sampling.frequency_penalty or 0
        bias = sampling.logit_bias or {}
        self._biased, self._biases = np.array([*bias], dtype=np.int64), np.array([*bias.values()], dtype=np.float32)
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *start, last in banned:
            self._banned_after[tuple(start)].append(last)
        self._start_lengths = {len(start) for start in self._banned_after}
        self._always = bool(self._repetition != 1 or self._presence or self._frequency or bias or banned)

    def bind(self, length: int) -> bool:
        """Whether they can change the choice of the token at position `length`, or of any after it."""
        return self._always or length < self._shortest

    def apply(self, logits: Logits, tokens: list[int], grammar: Grammar | None = None) -> Logits:
        """A copy, changed in the order that transformers uses. What is forbidden gets minus infinity."""
        if not math.isfinite(logits.max()):
            raise not_finite()
        logits = np.where(grammar.allowed(), logits, np.float32(-np.inf)) if grammar else logits.copy()
        logits[self._biased] += self._biases
        if self._repetition != 1:
            seen = np.array(tokens)
            values = logits[seen]
            logits[seen] = np.where(values > 0, values / self._repetition, values * self._repetition)
        if self._presence or self._frequency:
            generated, counts = np.unique(np.array(tokens[self._prompt_length :], dtype=np.int64), return_counts=True)
            logits[generated] -= self._presence + self._frequency * counts
        for length in self._start_lengths:
            if banned := self._banned_after.get(tuple(tokens[max(len(tokens) - length, 0) :])):
                logits[banned] = -np.inf
        if len(tokens) < self._shortest:
            logits[[token for token in self.endings if token < len(logits)]] = -np.inf
        return logits
