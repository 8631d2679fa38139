"""Tokenizes a long text one window at a time, since the tokenizers library takes 400 bytes of memory a character.

Windows overlap. Near its edges a window's tokens may differ from the whole text's, so two are joined at a place
well inside the overlap where both have the same tokens.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tokenizers import Tokenizer

from llama_wizard.errors import BadInputError

WINDOW = 2**16  # characters
_OVERLAP = 2**12
_EDGE = 2**9
_AGREEING_TOKENS = 4
_MOST_SHIFTS = 32


@dataclass(frozen=True)
class _Window:
    start: int
    ids: list[int]
    offsets: list[tuple[int, int]]

    def runs(self, first: int, last: int) -> dict[tuple[int, ...], int]:
        """The index of each run of tokens that starts between two places in the text, by its place and its ids."""
        return {
            (self.start + offset, *self.ids[index : index + _AGREEING_TOKENS]): index
            for index, (offset, _) in enumerate(self.offsets)
            # The bytes of one character may be several tokens with one offset. A run starts only at the first.
            if first <= self.start + offset <= last and self.offsets[index - 1][0] != offset
        }


def _encode(tokenizer: Tokenizer, text: str, start: int, length: int) -> _Window:
    # The batch form releases the interpreter's lock, so a long text stalls no other stream.
    [encoding] = tokenizer.encode_batch([text[start : start + length]], add_special_tokens=False)
    return _Window(start, encoding.ids, encoding.offsets)


def _next_window(tokenizer: Tokenizer, text: str, window: _Window) -> tuple[int, _Window, int]:
    """Where this window hands over, the next window, and where that takes over."""
    end = window.start + WINDOW
    ours = window.runs(end - _OVERLAP + _EDGE, end - _EDGE)
    # In a long run of one character, the tokens depend on where the window starts.
    boundaries = sorted(run[0] for run in window.runs(end - _OVERLAP - _EDGE, end - _OVERLAP))
    for shift in range(_MOST_SHIFTS):
        start = max(boundaries, default=end - _OVERLAP) - shift
        theirs = _encode(tokenizer, text, start, end - start).runs(start, end)
        if run := next((run for run in ours if run in theirs), None):
            return ours[run], _encode(tokenizer, text, start, WINDOW), theirs[run]
    raise BadInputError(
        f"The text is too long to tokenize at once, and has no break between tokens near character {end:,}.",
        "Send it in parts.",
    )


def encode_in_windows(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """The text's ids, in parts, without the special tokens that the tokenizer would add."""
    window = _encode(tokenizer, text, 0, WINDOW)
    first = 0
    while window.start + WINDOW < len(text):
        last, following, following_first = _next_window(tokenizer, text, window)
        yield window.ids[first:last]
        window, first = following, following_first
    yield window.ids[first:]
