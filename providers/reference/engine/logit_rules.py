"""What a request favours and forbids: biases, penalties, banned words, a minimum length and a grammar."""

import math
from array import array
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
from llama_wizard.providers.reference.model.edits import Amounts, Edits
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
        self._always = [word[0] for word in words if len(word) == 1]
        self._after: dict[tuple[int, ...], set[int]] = defaultdict(set)
        self._start_lengths: dict[int, set[int]] = defaultdict(set)  # by the last token of the start
        for *start, last in words:
            if start:
                self._after[tuple(start)].add(last)
                self._start_lengths[start[-1]].add(len(start))

    def after(self, tokens: list[int]) -> list[int]:
        """The tokens that would complete a word."""
        starts = (tuple(tokens[-length:]) for length in self._start_lengths.get(tokens[-1], ()))
        return [*self._always, *(token for start in starts for token in self._after.get(start, ()))]


class Tally:
    """Counts the tokens of a list that only grows, reading each of them once."""

    def __init__(self, start: int) -> None:
        self._read = start
        self._places: dict[int, int] = {}
        self._tokens, self._counts = array("q"), array("f")

    def of(self, tokens: list[int]) -> Amounts:
        """The distinct tokens from the start on, and how often each occurs."""
        for token in tokens[self._read :]:
            if (place := self._places.setdefault(token, len(self._tokens))) == len(self._tokens):
                self._tokens.append(token)
                self._counts.append(0)
            self._counts[place] += 1
        self._read = len(tokens)
        return np.array(self._tokens), np.array(self._counts)


class Rules:
    """One request's changes to the logits. Its tables are built on first use, so a waiting request holds none."""

    def __init__(
        self,
        sampling: Sampling,
        prompt_length: int,
        vocab_size: int,
        end_tokens: frozenset[int],
        banned: Sequence[Sequence[int]] = (),
    ) -> None:
        self.vocab_size = vocab_size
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
    def _biases(self) -> Amounts | None:
        if not (bias := self._sampling.logit_bias):
            return None
        return np.array([*bias], dtype=np.int64), np.array([*bias.values()], dtype=np.float32)

    @cached_property
    def _banned(self) -> _BannedWords:
        return _BannedWords(self._words)

    def apply_from(self, position: int) -> bool:
        """Whether the rules can change the choice of the token at `position`, or of any after it."""
        return self._always_apply or position < self._shortest

    def new_tallies(self) -> tuple[Tally, Tally]:
        """Of all of a sequence's tokens, and of the generated ones."""
        return Tally(0), Tally(self._prompt_length)

    def edits(self, tokens: list[int], grammar: Grammar | None, tallies: tuple[Tally, Tally] | None = None) -> Edits:
        """For the token that follows `tokens`. A sequence that keeps its `tallies` is spared counting again."""
        whole, answer = tallies or self.new_tallies()
        edits = Edits(grammar.allowed() if grammar else None, self._biases)
        if self._repetition != 1:
            edits.seen, edits.repetition = whole.of(tokens)[0], self._repetition
        if self._presence or self._frequency:
            generated, counts = answer.of(tokens)
            edits.penalties = generated, -(self._presence + self._frequency * counts)
        forbidden = self._banned.after(tokens) if self._words else []
        if len(tokens) < self._shortest:
            forbidden += [token for token in self.endings if token < self.vocab_size]
        if forbidden:
            edits.forbidden = np.array(forbidden, dtype=np.int64)
        return edits


def edited(logits: Logits, edits: Edits) -> Logits:
    """A changed copy. What is forbidden gets minus infinity."""
    if not math.isfinite(logits.max()):
        raise not_finite()
    return edits.applied_to(logits)
