"""Turns tokens into text as they come. The pieces always join to the text of the whole."""

from collections.abc import Callable, Sequence

INCOMPLETE = "\ufffd"
_LONGEST_CONTEXT = 8


class Detokenizer:
    """Decodes new tokens after a few old ones, since a token's text can depend on its neighbour."""

    def __init__(self, decode: Callable[[Sequence[int]], str], preceding: Sequence[int] = ()) -> None:
        self._decode = decode
        suffixes = (preceding[-count:] for count in range(1, _LONGEST_CONTEXT + 1))
        whole = (suffix for suffix in suffixes if (text := decode(suffix)) and INCOMPLETE not in text)
        self._context = list(next(whole, ()))
        self._pending: list[int] = []

    def _new_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self._new_text()
        if not text or text.endswith(INCOMPLETE):  # the next token may complete the character
            return ""
        self._context, self._pending = self._pending, []
        return text

    def flush(self) -> str:
        text, self._pending = self._new_text(), []
        return text


class StopFilter:
    """Ends the text before a stop string, holding back whatever could still become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, piece: str) -> str:
        if not self._stops:
            return piece
        text = self._held + piece
        # The stop that is completed first wins, so the result doesn't depend on where tokens split.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        undecided = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = next(undecided, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text
