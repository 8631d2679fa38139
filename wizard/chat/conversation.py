"""A chat's turns, and which of them still fit in the model's context."""

import bisect
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain

from llama_wizard.errors import ContextLengthError
from llama_wizard.generation import Chunk, Message, Request, Sampling, Usage
from llama_wizard.providers.protocol import UNKNOWN_LENGTH, Provider, generate
from llama_wizard.units import counted
from llama_wizard.wizard import output
from llama_wizard.wizard.chat.answers import show_answer

# The rest of max_seq_len is kept for the next question and its answer.
_HISTORY_SHARE = 0.75
_TEMPLATE_CHARACTERS = 40  # roughly what a chat template adds to a turn


@dataclass(frozen=True)
class Turn:
    question: str
    answer: str
    tokens: int = 0  # 0 if unknown, as after an interrupted answer. The next answer's usage fills it in.

    @property
    def characters(self) -> int:
        return len(self.question) + len(self.answer) + _TEMPLATE_CHARACTERS


@dataclass(frozen=True)
class Timing:
    usage: Usage
    first_token_seconds: float
    seconds: float

    @property
    def tokens_per_second(self) -> float | None:
        writing = self.seconds - self.first_token_seconds
        return (self.usage.completion_tokens - 1) / writing if self.usage.completion_tokens > 1 and writing else None


@dataclass
class Conversation:
    """The turns so far, and the settings for the next answer."""

    provider: Provider
    sampling: Sampling
    system: str | None
    markdown: bool = True
    turns: list[Turn] = field(default_factory=list)
    dropped: int = 0  # early turns that the model no longer sees. They are still saved.
    timings: list[Timing] = field(default_factory=list)

    def start_from(self, turns: list[Turn]) -> None:
        self.turns, self.dropped = turns, 0

    def undo(self) -> Turn:
        turn = self.turns.pop()
        self.dropped = min(self.dropped, self._first_with_room(self.turns, 0))
        return turn

    def context_meter(self) -> str:
        used, limit = _tokens(self.turns[self.dropped :]), self.provider.info.max_seq_len
        return str(used) if limit == UNKNOWN_LENGTH else f"{output.meter(used / limit, 10)} {used}/{limit}"

    def ask(self, question: str) -> None:
        self._take_turn(self.turns, question)

    def retry(self) -> None:
        """The old answer stays unless a new one begins."""
        self._take_turn(self.turns[:-1], self.turns[-1].question)

    def _first_with_room(self, turns: list[Turn], earliest: int) -> int:
        """The first of the latest turns that fit in the history's share of the context, and at least `earliest`."""
        room = _HISTORY_SHARE * self.provider.info.max_seq_len
        first = len(turns)
        while first > earliest and turns[first - 1].tokens <= room:
            first -= 1
            room -= turns[first].tokens
        return first

    def _begin(self, turns: list[Turn], question: str) -> tuple[int, Chunk, Generator[Chunk, None, None]]:
        """The first turn that the model is shown, its answer's first chunk, and the others."""
        first = self._first_with_room(turns, min(self.dropped, len(turns)))
        while True:
            messages = [Message("system", self.system)] if self.system is not None else []
            for turn in turns[first:]:
                messages += [Message("user", turn.question), Message("assistant", turn.answer)]
            chunks = generate(self.provider, Request([*messages, Message("user", question)], self.sampling))
            try:
                return first, next(chunks), chunks
            except ContextLengthError:
                if first == len(turns):
                    raise
                first += _turns_to_drop(turns[first:])

    def _take_turn(self, earlier: list[Turn], question: str) -> None:
        pieces: list[str] = []
        started = time.monotonic()
        first = self.dropped
        usage = None
        try:
            first, chunk, rest = self._begin(earlier, question)
            waited = time.monotonic() - started
            with closing(rest):
                if first > self.dropped:
                    output.warn(
                        f"The chat has outgrown max_seq_len, so from this answer on the model no longer sees "
                        f"{counted(first, 'early turn')}. /save still keeps every turn."
                    )
                usage = show_answer(chain([chunk], rest), self.provider.info, pieces, self.markdown).usage
            if usage:
                self.timings.append(Timing(usage, waited, time.monotonic() - started))
        finally:
            if any(pieces):
                seen = [*earlier[first:], Turn(question, "".join(pieces))]
                if usage:
                    seen = _with_counts(seen, usage.prompt_tokens + usage.completion_tokens)
                self.turns = earlier[:first] + seen
                self.dropped = first
        if usage:
            self._report(self.timings[-1])

    def _report(self, timing: Timing) -> None:
        took = f"{counted(timing.usage.completion_tokens, 'token')} in {timing.seconds:.1f} s"
        output.say(f"{took} | context {self.context_meter()}", "dim")
        if self._first_with_room(self.turns, self.dropped) > self.dropped == 0:
            output.warn("The context is nearly full: your next message will push out the earliest turns.")


def _tokens(turns: list[Turn]) -> int:
    return sum(turn.tokens for turn in turns)


def _turns_to_drop(turns: list[Turn]) -> int:
    """After a refusal, drops a share of the text. One turn at a time would tokenize a long chat once for each turn."""
    ends = list(accumulate(turn.characters for turn in turns))
    return max(1, bisect.bisect_right(ends, (1 - _HISTORY_SHARE) * ends[-1]))


def _with_counts(turns: list[Turn], total: int) -> list[Turn]:
    """Divides the tokens that no turn accounts for among the turns without a count, by their length."""
    tokens = max(total - _tokens(turns), 0)
    characters = sum(turn.characters for turn in turns if not turn.tokens)
    filled = []
    for turn in turns:
        share = 0
        if not turn.tokens:
            share = tokens * turn.characters // characters
            tokens -= share
            characters -= turn.characters
        filled.append(replace(turn, tokens=turn.tokens + share))
    return filled
