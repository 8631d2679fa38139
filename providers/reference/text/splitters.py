"""Splits an answer's text into reasoning, content and tool calls, alike however the text arrives in pieces."""

import re
from collections.abc import Collection

from llama_wizard.generation import ToolCall
from llama_wizard.providers.reference.text.calls.formats import HARMONY
from llama_wizard.providers.reference.text.calls.patterns import fill
from llama_wizard.providers.reference.text.calls.reading import Calling, read_calls
from llama_wizard.providers.reference.text.reasoning import Channels, Enclosure, Thinking


def _find_mark(text: str, marks: Collection[str]) -> tuple[int, str]:
    """Where the first mark starts, and which it is. With none, where the text's end could be the start of one."""
    if found := [(at, mark) for mark in marks if (at := text.find(mark)) >= 0]:
        return min(found)
    for at in range(max(len(text) - max(map(len, marks), default=0), 0), len(text)):
        if any(mark.startswith(text[at:]) for mark in marks):
            return at, ""
    return len(text), ""


def _before_mark(text: str, mark: str) -> int:
    """The length of the text that surely precedes the mark, without the white space that may lead up to it."""
    return len(text[: _find_mark(text, [mark])[0]].rstrip())


class EnclosureSplitter:
    """Splits off an enclosure that starts the text. White space around its marks is dropped."""

    def __init__(self, enclosure: Enclosure) -> None:
        self.is_inside = enclosure.is_open
        self._enclosure = enclosure
        self._is_decided = enclosure.is_open
        self._drops_space = enclosure.is_open
        self._held = ""

    def push(self, piece: str) -> tuple[str, str]:
        """What is now known to lie inside the enclosure, and what outside it."""
        text = self._held + piece
        self._held = inside = ""
        opener, closer = self._enclosure.opener, self._enclosure.closer
        if not self._is_decided:
            if text.lstrip().startswith(opener):
                text = text.lstrip().removeprefix(opener)
                self.is_inside = self._drops_space = True
            elif opener.startswith(text.lstrip()):
                self._held = text
                return "", ""
            self._is_decided = True
        if self.is_inside:
            text = self._trimmed(text)
            safe = _before_mark(text, closer)
            inside = text[:safe]
            if closer not in text:
                self._held = text[safe:]
                return inside, ""
            text = text.partition(closer)[2]
            self.is_inside = False
            self._drops_space = True
        return inside, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._drops_space:
            text = text.lstrip()
            self._drops_space = not text
        return text

    def flush(self) -> tuple[str, str]:
        text, self._held = self._held, ""
        return (text.rstrip(), "") if self.is_inside else ("", text)


_HEADER_STARTS = ("<|start|>", "<|channel|>", "<|message|>", "to=")
_HEADER_END = "<|message|>"
_MESSAGE_ENDS = ("<|end|>", "<|eom|>", "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([\w.-]+)")


class ChannelSplitter:
    """Sorts messages by their headers. A Harmony call goes on as content, with its header in one standard form."""

    def __init__(self) -> None:
        self.is_inside = False  # a message of reasoning
        self._is_in_header = True
        self._held = ""
        self._has_reasoned = False

    def _read_header(self, header: str) -> tuple[str, str]:
        found = _RECIPIENT.search(header)
        recipient = found[1] if found else None
        if recipient and "<|channel|>" in header:
            return "", HARMONY.opener + fill(HARMONY.heads[0], name=recipient)
        if recipient != "self" and "<|channel|>analysis" not in header:
            return "", ""
        gap = "\n" if self._has_reasoned else ""
        self.is_inside = self._has_reasoned = True
        return gap, ""

    def _step(self) -> tuple[str, str] | None:
        """Takes a header, or some of a message, from the held text. None if that has to wait for more."""
        text = self._held
        if self._is_in_header:
            start = text.lstrip()
            if start.startswith(_HEADER_STARTS):
                if _HEADER_END not in text:
                    return None
                header, _, self._held = text.partition(_HEADER_END)
                self._is_in_header = False
                return self._read_header(header)
            if any(mark.startswith(start) for mark in _HEADER_STARTS):
                return None
            self._is_in_header = False  # text with no header is content
        at, mark = _find_mark(text, _MESSAGE_ENDS)
        if not at and not mark:
            return None
        self._held = text[at + len(mark) :]
        parts = (text[:at], "") if self.is_inside else ("", text[:at])
        if mark:
            self.is_inside = False
            self._is_in_header = True
        return parts

    def push(self, piece: str) -> tuple[str, str]:
        """The reasoning and the content that are now certain."""
        self._held += piece
        steps = list(iter(self._step, None))
        return "".join(step[0] for step in steps), "".join(step[1] for step in steps)

    def flush(self) -> tuple[str, str]:
        text, self._held = self._held, ""
        if self._is_in_header and text.lstrip().startswith(_HEADER_STARTS):
            return "", ""
        return (text, "") if self.is_inside else ("", text)


def reasoning_splitter(thinking: Thinking) -> EnclosureSplitter | ChannelSplitter:
    return ChannelSplitter() if isinstance(thinking, Channels) else EnclosureSplitter(thinking)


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
        calls, content = read_calls(self._held, self._calling)
        return content, calls if self._calling.parallel else calls[:1]


class MarkRemover:
    """Removes the special tokens that were decoded only to split the answer by."""

    def __init__(self, marks: Collection[str]) -> None:
        self._marks = marks
        self._held = ""

    def push(self, piece: str) -> str:
        kept = ""
        self._held += piece
        while True:
            at, mark = _find_mark(self._held, self._marks)
            kept += self._held[:at]
            self._held = self._held[at + len(mark) :]
            if not mark:
                return kept

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text
