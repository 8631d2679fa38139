"""What a request favours and forbids: biases, penalties, banned words, a minimum length and a grammar."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import numpy.typing as npt

from llama_wizard.errors import BadInputError
from llama_wizard.generation import Sampling
from llama_wizard.providers.reference.engine.sampler import not_finite
from llama_wizard.providers.reference.model.forward import Logits


class Grammar(Protocol):
    """Follows an answer token by token, and says which tokens keep it well formed."""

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


class _BannedWords:
    """Token sequences that must not be completed, indexed so that a step's cost does not grow with their number."""

    def __init__(self, words: Sequence[Sequence[int]]) -> None:
        self._always = np.array([word[0] for word in words if len(word) == 1], dtype=np.int64)
        self._after: dict[tuple[int, ...], set[int]] = defaultdict(set)
        self._start_lengths: dict[int, set[int]] = defaultdict(set)  # by the last token of the start
        for *start, last in words:
            if start:
                self._after[tuple(start)].add(last)
                self._start_lengths[start[-1]].add(len(start))

    def forbid(self, logits: Logits, tokens: list[int]) -> None:
        logits[self._always] = -np.inf
        for length in self._start_lengths.get(tokens[-1], ()):
            if banned := self._after.get(tuple(tokens[-length:])):
                logits[list(banned)] = -np.inf


class Rules:
    """One request's changes to the logits. Its tables are built on first use, so a waiting request holds none."""

    def __init__(
        self, sampling: Sampling, prompt_length: int, end_tokens: frozenset[int], banned: Sequence[Sequence[int]] = ()
    ) -> None:
        self._sampling = sampling
        self._end_tokens = end_tokens
        self._words = banned
        self._prompt_length = prompt_length
        self._shortest = prompt_length + (sampling.min_tokens or 0)
        self._repetition = sampling.repetition_penalty or 1
        self._presence = sampling.presence_penalty or 0
        self._frequency = sampling.frequency_penalty or 0
        has_penalty = self._repetition != 1 or self._presence or self._frequency
        self._always_apply = bool(has_penalty or sampling.logit_bias or banned)

    @cached_property
    def endings(self) -> frozenset[int]:
        """The tokens that end the answer."""
        return frozenset(self._sampling.stop_token_ids).union(() if self._sampling.ignore_eos else self._end_tokens)

    @cached_property
    def ending_ids(self) -> npt.NDArray[np.int64]:
        return np.array([*self.endings], dtype=np.int64)

    @cached_property
    def _biases(self) -> tuple[npt.NDArray[np.int64], Logits]:
        bias = self._sampling.logit_bias or {}
        return np.array([*bias], dtype=np.int64), np.array([*bias.values()], dtype=np.float32)

    @cached_property
    def _banned(self) -> _BannedWords:
        return _BannedWords(self._words)

    def apply_from(self, position: int) -> bool:
        """Whether the rules can change the choice of the token at `position`, or of any after it."""
        return self._always_apply or position < self._shortest

    def apply(self, logits: Logits, tokens: list[int], grammar: Grammar | None = None) -> Logits:
        """A copy, changed in the order that transformers uses. What is forbidden gets minus infinity."""
        if not math.isfinite(logits.max()):
            raise not_finite()
        logits = np.where(grammar.allowed(), logits, np.float32(-np.inf)) if grammar else logits.copy()
        biased, biases = self._biases
        logits[biased] += biases
        if self._repetition != 1:
            seen = np.array(tokens)
            values = logits[seen]
            logits[seen] = np.where(values > 0, values / self._repetition, values * self._repetition)
        if self._presence or self._frequency:
            generated, counts = np.unique(np.array(tokens[self._prompt_length :], dtype=np.int64), return_counts=True)
            logits[generated] -= self._presence + self._frequency * counts
        self._banned.forbid(logits, tokens)
        if len(tokens) < self._shortest:
            logits[self.ending_ids[self.ending_ids < len(logits)]] = -np.inf
        return logits
