"""A chat's turns, and which of them still fit in the model's context."""

import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain

from llama_wizard.errors import ContextLengthError
from llama_wizard.generation import Chunk, Message, Request, Sampling, Usage
from llama_wizard.providers.protocol import UNKNOWN_LENGTH, Provider, generate
from llama_wizard.units import counted
from llama_wizard.wizard import output
from llama_wizard.wizard.chat.answers import show_answer

# The rest of max_seq_len is kept for the next question and its answer.
_HISTORY_SHARE = 0.75


@dataclass(frozen=True)
class Turn:
    question: str
    answer: str
    tokens: int = 0  # 0 if it was interrupted: the next turn then counts them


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

    def _first_with_room(self, turns: list[Turn], first: int) -> int:
        while _tokens(turns[first:]) > _HISTORY_SHARE * self.provider.info.max_seq_len:
            first += 1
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
                first += 1

    def _take_turn(self, earlier: list[Turn], question: str) -> None:
        pieces: list[str] = []
        started, first, tokens = time.monotonic(), self.dropped, 0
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
                tokens = max(usage.prompt_tokens + usage.completion_tokens - _tokens(earlier[first:]), 0)
                self.timings.append(Timing(usage, waited, time.monotonic() - started))
        finally:
            if any(pieces):
                self.turns, self.dropped = [*earlier, Turn(question, "".join(pieces), tokens)], first
        if usage:
            self._report(self.timings[-1])

    def _report(self, timing: Timing) -> None:
        took = f"{counted(timing.usage.completion_tokens, 'token')} in {timing.seconds:.1f} s"
        output.say(f"{took} | context {self.context_meter()}", "dim")
        if self._first_with_room(self.turns, self.dropped) > self.dropped == 0:
            output.warn("The context is nearly full: your next message will push out the earliest turns.")


def _tokens(turns: list[Turn]) -> int:
    return sum(turn.tokens for turn in turns)
