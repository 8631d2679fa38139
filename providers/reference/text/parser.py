"""Parses an answer's text as it streams."""

from collections.abc import Sequence
from dataclasses import dataclass

from llama_wizard.generation import ToolCall
from llama_wizard.providers.reference.text.calls.reading import Calling
from llama_wizard.providers.reference.text.detokenizer import StopFilter
from llama_wizard.providers.reference.text.reasoning import Enclosure, Thinking
from llama_wizard.providers.reference.text.splitters import (
    CallCollector,
    EnclosureSplitter,
    MarkRemover,
    reasoning_splitter,
)


@dataclass(frozen=True)
class Markup:
    """How an answer sets its reasoning, its content and its calls apart."""

    thinking: Thinking | None = None
    content_marks: Enclosure | None = None
    calling: Calling | None = None
    special_marks: frozenset[str] = frozenset()  # the special tokens among those marks, which decoding must keep


class AnswerParser:
    """Sets reasoning aside, drops the content's marks, cuts at a stop string and gathers tool calls, in that order."""

    def __init__(self, markup: Markup, stops: Sequence[str] = ()) -> None:
        self._splitter = reasoning_splitter(markup.thinking) if markup.thinking else None
        self._unwrapper = EnclosureSplitter(markup.content_marks) if markup.content_marks else None
        self._stops = StopFilter(stops)
        self._collector = CallCollector(markup.calling) if markup.calling else None
        self._reasoning_cleaner = MarkRemover(markup.special_marks)
        self._content_cleaner = MarkRemover(markup.special_marks)
        self._reasoning = ""
        self._content = ""

    @property
    def is_thinking(self) -> bool:
        return self._splitter is not None and self._splitter.is_inside

    @property
    def stop_string(self) -> str | None:
        """The one that ended the answer. Text after it is ignored."""
        return self._stops.matched

    def _add_split(self, reasoning: str, content: str, may_stop: bool) -> None:
        self._reasoning += self._reasoning_cleaner.push(reasoning)
        self._add_unwrapped("".join(self._unwrapper.push(content)) if self._unwrapper else content, may_stop)

    def _add_unwrapped(self, content: str, may_stop: bool) -> None:
        if not self.stop_string:
            self._add_kept(self._stops.push(content) if may_stop else content)

    def _add_kept(self, content: str) -> None:
        self._content += self._content_cleaner.push(self._collector.push(content) if self._collector else content)

    def push(self, piece: str, may_stop: bool = True) -> None:
        if not self.stop_string:
            reasoning, content = self._splitter.push(piece) if self._splitter else ("", piece)
            self._add_split(reasoning, content, may_stop)

    def finish(self, may_stop: bool = True) -> list[ToolCall]:
        """Releases the text that each stage held back."""
        if self._splitter and not self.stop_string:
            self._add_split(*self._splitter.flush(), may_stop)
        if self._unwrapper:
            self._add_unwrapped("".join(self._unwrapper.flush()), may_stop)
        self._add_kept(self._stops.flush())
        content, calls = self._collector.flush() if self._collector else ("", [])
        self._content += self._content_cleaner.push(content) + self._content_cleaner.flush()
        self._reasoning += self._reasoning_cleaner.flush()
        return calls

    def take(self) -> tuple[str, str]:
        """The reasoning and the content that have become certain since the last time."""
        parts = self._reasoning, self._content
        self._reasoning = self._content = ""
        return parts
