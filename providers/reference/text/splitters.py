"""Splits an answer's text into reasoning, content and tool calls, alike however the text arrives in pieces."""

from dataclasses import dataclass

from llama_wizard.generation import ToolCall
from llama_wizard.providers.reference.text.tool_formats import ToolFormat, read_calls


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    has_begun: bool = False  # the prompt ends with the opener


@dataclass(frozen=True)
class Calling:
    format: ToolFormat
    names: frozenset[str]
    parallel: bool


def _before_mark(text: str, mark: str) -> int:
    """How much of the text comes before the mark, or what could become it, and the white space leading to that."""
    at = text.find(mark)
    if at < 0:
        starts = range(max(len(text) - len(mark), 0), len(text) + 1)
        at = next(start for start in starts if mark.startswith(text[start:]))
    return len(text[:at].rstrip())


class ReasoningSplitter:
    """Only an answer's start can be reasoning. White space around the marks is dropped."""

    def __init__(self, thinking: Thinking) -> None:
        self.is_thinking = thinking.has_begun
        self._thinking = thinking
        self._is_decided = self._trims = thinking.has_begun
        self._held = ""

    def push(self, piece: str) -> tuple[str, str]:
        """The reasoning and the content that are now certain."""
        text, self._held, reasoning = self._held + piece, "", ""
        opener, closer = self._thinking.opener, self._thinking.closer
        if not self._is_decided:
            if text.lstrip().startswith(opener):
                text, self.is_thinking, self._trims = text.lstrip().removeprefix(opener), True, True
            elif opener.startswith(text.lstrip()):
                self._held = text
                return "", ""
            self._is_decided = True
        if self.is_thinking:
            text = self._trimmed(text)
            safe = _before_mark(text, closer)
            if closer not in text:
                self._held = text[safe:]
                return text[:safe], ""
            reasoning, text = text[:safe], text.partition(closer)[2]
            self.is_thinking, self._trims = False, True
        return reasoning, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._trims:
            text = text.lstrip()
            self._trims = not text
        return text

    def flush(self) -> tuple[str, str]:
        text, self._held = self._held, ""
        return (text.rstrip(), "") if self.is_thinking else ("", text)


class CallCollector:
    """Passes content on until a call may have begun, and reads the rest when the answer ends."""

    def __init__(self, calling: Calling) -> None:
        self._calling = calling
        self._held = ""
        self._is_first = True
        self._is_collecting = False

    def push(self, piece: str) -> str:
        self._held += piece
        format = self._calling.format
        if self._is_collecting or (self._is_first and format.may_be_unmarked and self._held.lstrip()[:1] == "{"):
            self._is_collecting = True
            return ""
        safe = _before_mark(self._held, format.opener)
        content, self._held = self._held[:safe], self._held[safe:]
        self._is_first &= not content
        self._is_collecting = format.opener in self._held
        return content

    def flush(self) -> tuple[str, list[ToolCall]]:
        calls, content = read_calls(self._held, self._calling.format, self._calling.names)
        return content, calls if self._calling.parallel else calls[:1]
