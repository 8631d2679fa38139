"""A chat's turns, and which of them still fit in the model's context."""

import bisect
import time
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain

from llama_wizard.errors import BadInputError, ContextLengthError, OptionError, UserError
from llama_wizard.generation import Chunk, Message, Request, Sampling, Usage
from llama_wizard.providers.protocol import UNKNOWN_LENGTH, Tokenizing, generate
from llama_wizard.units import counted
from llama_wizard.wizard import output
from llama_wizard.wizard.chat.answers import chat_request, show_answer
from llama_wizard.wizard.chat.model import ChatModel

# The rest of max_seq_len is kept for the next question and its answer.
_HISTORY_SHARE = 0.75
_TEMPLATE_CHARACTERS = 40  # roughly what a chat template adds to a turn
_CHARACTERS_IN_TOKEN = 4  # roughly, in English
_THINKING_OPTIONS = ("chat_template_kwargs", "enable_thinking", "reasoning_effort")


@dataclass(frozen=True)
class Turn:
    question: str
    answer: str
    tokens: int = 0  # 0 if unknown, as after a change of model. The next answer's usage fills it in.

    @property
    def characters(self) -> int:
        return len(self.question) + len(self.answer) + _TEMPLATE_CHARACTERS


@dataclass(frozen=True)
class Timing:
    usage: Usage
    first_token_seconds: float
    seconds: float
    was_stopped: bool
    is_exact: bool  # a server tells its counts only at the end of an answer

    @property
    def tokens_per_second(self) -> float | None:
        writing = self.seconds - self.first_token_seconds
        return (self.usage.completion_tokens - 1) / writing if self.usage.completion_tokens > 1 and writing else None


@dataclass
class Conversation:
    """The turns so far, and the settings for the next answer."""

    model: ChatModel
    sampling: Sampling
    system: str | None
    think: bool | str | None = None  # a switch or a level of effort. None leaves it to the model.
    markdown: bool = True
    turns: list[Turn] = field(default_factory=list)
    dropped: int = 0  # early turns that the model no longer sees. They are still saved.
    timings: list[Timing] = field(default_factory=list)

    def start_from(self, turns: list[Turn]) -> None:
        self.turns, self.dropped = turns, 0

    def switch_model(self, target: str) -> None:
        """The turns stay. The new model has its own context, and counts their tokens in its own way."""
        self.model.switch(target)
        self.start_from([replace(turn, tokens=0) for turn in self.turns])
        self.timings = []

    def undo(self) -> Turn:
        turn = self.turns.pop()
        self.dropped = min(self.dropped, self._first_with_room(self.turns, 0))
        return turn

    def context_meter(self) -> str:
        used, limit = _tokens(self.turns[self.dropped :]), self.model.info.max_seq_len
        return str(used) if limit == UNKNOWN_LENGTH else f"{output.meter(used / limit, 10)} {used}/{limit}"

    def ask(self, question: str) -> None:
        self._take_turn(self.turns, question)

    def retry(self) -> None:
        """The old answer stays unless a new one begins."""
        self._take_turn(self.turns[:-1], self.turns[-1].question)

    def _first_with_room(self, turns: list[Turn], earliest: int) -> int:
        """The first of the latest turns that fit in the history's share of the context, and at least `earliest`."""
        room = _HISTORY_SHARE * self.model.info.max_seq_len
        first = len(turns)
        while first > earliest and turns[first - 1].tokens <= room:
            first -= 1
            room -= turns[first].tokens
        return first

    def _request(self, turns: list[Turn], question: str) -> Request:
        messages = [Message("system", self.system)] if self.system is not None else []
        for turn in turns:
            messages += [Message("user", turn.question), Message("assistant", turn.answer)]
        return chat_request([*messages, Message("user", question)], self.sampling, self.think)

    def _begin(self, turns: list[Turn], question: str) -> tuple[int, Chunk, Generator[Chunk, None, None]]:
        """The first turn that the model is shown, its answer's first chunk, and the others."""
        first = self._first_with_room(turns, min(self.dropped, len(turns)))
        while True:
            chunks = generate(self.model.provider(), self._request(turns[first:], question))
            try:
                return first, next(chunks), chunks
            except ContextLengthError:
                if first == len(turns):
                    raise
                first += _turns_to_drop(turns[first:])
            except OptionError as error:
                if error.option in _THINKING_OPTIONS:
                    raise BadInputError(error.problem, "`/think default` leaves it to the model.") from None
                raise

    def _usage_so_far(self, turns: list[Turn], question: str, shown: list[Chunk]) -> tuple[Usage, bool]:
        """For an answer that was stopped before it told its usage. Also returns whether the counts are exact."""
        provider = self.model.provider()
        if isinstance(provider, Tokenizing):
            with suppress(UserError):
                prompt = provider.tokenize(self._request(turns, question))
                return Usage(len(prompt), sum(chunk.token_count for chunk in shown)), True
        uncounted = sum(turn.characters for turn in (*turns, Turn(question, "")) if not turn.tokens)
        return Usage(_tokens(turns) + uncounted // _CHARACTERS_IN_TOKEN, len(shown)), False

    def _take_turn(self, earlier: list[Turn], question: str) -> None:
        self.model.provider()  # if it must be loaded again, that is no part of the answer's time
        shown: list[Chunk] = []
        started = time.monotonic()
        first, chunk, rest = self._begin(earlier, question)
        waited = time.monotonic() - started
        try:
            with closing(rest):
                if first > self.dropped:
                    output.warn(
                        f"The chat has outgrown max_seq_len, so from this answer on the model no longer sees "
                        f"{counted(first, 'early turn')}. /save still keeps every turn."
                    )
                show_answer(chain([chunk], rest), self.model.info, shown, self.markdown)
        finally:
            seconds = time.monotonic() - started
            if answer := "".join(chunk.text for chunk in shown):
                self.turns = [*earlier, Turn(question, answer)]
                self.dropped = first
            if shown:
                told = shown[-1].usage
                usage, is_exact = (told, True) if told else self._usage_so_far(earlier[first:], question, shown)
                self.timings.append(Timing(usage, waited, seconds, not shown[-1].finish_reason, is_exact))
                if answer:
                    self.turns[first:] = _with_counts(self.turns[first:], usage.prompt_tokens + usage.completion_tokens)
        self._report(self.timings[-1])

    def _report(self, timing: Timing) -> None:
        took = f"{counted(timing.usage.completion_tokens, 'token')} in {timing.seconds:.1f} s"
        took = took if timing.is_exact else f"About {took}"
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
