"""Turns tokens into text as they come. The pieces always join to the text of the whole."""

from collections.abc import Callable, Sequence

INCOMPLETE = "\ufffd"
_LONGEST_CONTEXT = 8
_MOST_PENDING = 64


class Detokenizer:
    """Decodes new tokens after a few old ones, since a token's text can depend on its neighbour."""

    def __init__(self, decode: Callable[[Sequence[int]], str], preceding: Sequence[int] = ()) -> None:
        self._decode = decode
        suffixes = (preceding[-count:] for count in range(1, _LONGEST_CONTEXT + 1))
        whole = (suffix for suffix in suffixes if (text := decode(suffix)) and INCOMPLETE not in text)
        self._context = list(next(whole, ()))
        self._pending: list[int] = []
        self._sent = len(decode(self._context))  # characters of the context and the pending tokens

    def _new_text(self) -> str:
        return self._decode(self._context + self._pending)[self._sent :]

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self._new_text()
        if text and not text.endswith(INCOMPLETE):
            self._context, self._pending = self._pending, []
            self._sent = len(self._decode(self._context))
            return text
        if len(self._pending) < _MOST_PENDING:
            return ""  # the next token may complete the character
        # An endless run of broken characters would take quadratic time. Only the last can still be completed.
        if text:
            self._context, self._pending = [], self._pending[-_LONGEST_CONTEXT:]
            self._sent = len(self._decode(self._pending)) - 1
        else:
            self._pending = []
        return text[:-1]

    def flush(self) -> str:
        text, self._pending = self._new_text(), []
        return text


class StopFilter:
    """Ends the text before a stop string, holding back whatever could still become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched: str | None = None

    @property
    def stopped(self) -> bool:
        return self.matched is not None

    def push(self, piece: str) -> str:
        if not self._stops:
            return piece
        text = self._held + piece
        # The stop that is completed first wins, so the result doesn't depend on where tokens split.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.matched = text[start:end]
            self._held = ""
            return text[:start]
        undecided = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = next(undecided, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text
