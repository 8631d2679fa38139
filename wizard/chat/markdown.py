"""Markdown that is drawn while it is still being written."""

import time

from rich.console import Console

from llama_wizard.wizard.chat.markdown_blocks import lacks_text, last_block_start, render_blocks
from llama_wizard.wizard.output import printable

_DRAWING_SHARE = 0.05  # the most of the time that drawing may take, since the model needs the cores


class MarkdownStream:
    """Renders only the unfinished block again, and rewrites only its lines that have changed."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._source = ""
        self._drawn: list[str] = []
        self._gap: list[str] = []  # the blank line after the finished blocks
        self._next_drawing = 0.0

    def write(self, text: str) -> None:
        self._source += printable(text.replace("\r", ""))
        if (started := time.monotonic()) < self._next_drawing:
            return
        if end := last_block_start(self._source):
            finished = self._render(self._source[:end])
            self._draw(finished, is_final=True)
            self._source = self._source[end:]
            self._drawn = self._drawn[len(finished) :]
            self._gap = [""]
        self._draw(self._render(self._source))
        self._next_drawing = started + (time.monotonic() - started) / _DRAWING_SHARE

    def close(self) -> None:
        self._draw(self._render(self._source), is_final=True)

    def _render(self, source: str) -> list[str]:
        """Block by block, so that the spacing never depends on where the text was cut."""
        rendered: list[str] = []
        for lines in render_blocks(self._console, source):
            if lines:
                rendered += [*([""] if rendered else self._gap), *lines]
        return rendered

    def _draw(self, lines: list[str], is_final: bool = False) -> None:
        pairs = zip(self._drawn, lines, strict=False)
        same = next((index for index, (old, new) in enumerate(pairs) if old != new), min(len(self._drawn), len(lines)))
        kept = max(same, len(self._drawn) - self._console.height + 1)  # lines that have scrolled away can't change
        up = f"\x1b[{len(self._drawn) - kept}A" if kept < len(self._drawn) else ""
        if is_final and lacks_text(self._drawn[same:kept], lines[same:kept]):
            # A new layout has moved text up into those lines. Repeating some is better than losing any.
            kept = same
        self._drawn[kept:] = lines[kept:]
        self._console.file.write(f"\r{up}\x1b[J" + "".join(f"{line}\n" for line in lines[kept:]))
        self._console.file.flush()
