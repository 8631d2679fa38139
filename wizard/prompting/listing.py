"""Lays a question's options out as aligned lines."""

from prompt_toolkit.utils import get_cwidth

from llama_wizard.wizard.output import printable
from llama_wizard.wizard.prompting.options import Option, Suggestions

_WIDEST_LABEL = 26
_CUT = "..."


def _within(text: str, width: int) -> str:
    if get_cwidth(text) <= width:
        return text
    while text and get_cwidth(text + _CUT) > width:
        text = text[:-1]
    return text.rstrip(" ,;") + _CUT


class Listing:
    """The columns are as wide as any option needs, so that they stay in place during a search."""

    def __init__(self, suggestions: Suggestions) -> None:
        options, self._headers = suggestions.options, suggestions.headers
        self._label_width = min(max((get_cwidth(option.shown[0]) for option in options), default=0), _WIDEST_LABEL)
        rows = [self._headers, *(option.cells for option in options if option.cells)]
        self._widths = [max(map(len, column)) for column in zip(*rows, strict=True)] if self._headers else []

    def _join(self, label: str, cells: tuple[str, ...], note: str) -> str:
        padding = " " * (self._label_width - get_cwidth(label))
        figures = [cell.rjust(width) for cell, width in zip(cells, self._widths, strict=False)]
        return "  ".join((label + padding, *figures, note)).rstrip()

    def header(self) -> str:
        return self._join("", self._headers, "")

    def line(self, option: Option, width: int) -> tuple[str, list[str]]:
        """The line, and the parts of it that had to be cut short."""
        label, note = map(printable, option.shown)
        if label.startswith("/"):  # a path is known by its end
            short = _within(label[::-1], self._label_width)[::-1]
        else:
            short = _within(label, self._label_width)
        whole = self._join(short, option.cells, note)
        return _within(whole, width), [
            text for text, is_cut in ((label, short != label), (note, get_cwidth(whole) > width)) if is_cut
        ]
