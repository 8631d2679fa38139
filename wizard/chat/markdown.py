"""Markdown that is drawn while it is still being written."""

import re
import time
from collections.abc import Iterator
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.rules_block.table import escapedSplit
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Heading, Markdown, MarkdownElement
from rich.segment import Segment, Segments
from rich.syntax import Syntax
from rich.text import Text
from rich.theme import Theme

from llama_wizard.wizard.output import printable

_OPERATOR = re.compile(r"(?<=[A-Za-z0-9])\*+(?=[A-Za-z0-9(])|(?<=\))\*+(?=[0-9(])|__[a-z0-9_]+__")
_THEME = Theme({"markdown.code": "bold cyan", "markdown.code_block": "none"})
_DRAWING_SHARE = 0.05  # of the time: the model needs the rest


def _keep_operator(state: StateInline, silent: bool) -> bool:
    """As emphasis, 2*3*4 would read 234, and __init__ would read init."""
    if not (match := _OPERATOR.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += match[0]
    state.pos = match.end()
    return True


def _parser() -> MarkdownIt:
    # Each disabled rule would hide some of what the model wrote, or could spell a control character: &#27;, <x:%1b>.
    parser = MarkdownIt("commonmark", {"html": False}).disable(["autolink", "entity", "image", "reference"])
    parser.inline.ruler.before("emphasis", "operator", _keep_operator)
    return parser.enable("strikethrough")


_PARSER, _TABLELESS_PARSER = _parser().enable("table"), _parser()


class _Code(CodeBlock):
    """No frame, indent or background, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text("```" + ("" if self.lexer_name == "text" else self.lexer_name), "dim")
        code = str(self.text).rstrip()
        yield Syntax(code, self.lexer_name, theme="ansi_dark", background_color="default", word_wrap=True)
        yield Text("```", "dim")


class _Heading(Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        self.text.justify = "left"
        yield self.text


class _Block(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = {
        **Markdown.elements,
        "fence": _Code,
        "code_block": _Code,
        "heading_open": _Heading,
    }

    def __init__(self, tokens: list[Token]) -> None:
        super().__init__("", hyperlinks=False)  # a link's address stays in sight
        self.parsed = tokens
        for child in (child for token in self.parsed for child in token.children or ()):
            if child.type == "softbreak":  # a poem keeps its lines
                child.type = "hardbreak"


def _loses_cells(tokens: list[Token], lines: list[str]) -> bool:
    """Whether a table has a row that is wider than its heading, as a | in code makes it. The rest would be dropped."""
    columns = 0
    for token in tokens:
        columns = 0 if token.type == "table_open" else columns + (token.type == "th_open")
        if token.type == "tr_open" and token.map and columns:
            cells = escapedSplit(lines[token.map[0]].lstrip("> ").strip().removeprefix("|"))
            if any(cell.strip() for cell in cells[columns:]):
                return True
    return False


def _blocks(source: str) -> Iterator[_Block]:
    tokens, lines = [], source.split("\n")
    for token in _PARSER.parse(source):
        tokens.append(token)
        if token.level == 0 and token.nesting <= 0:
            if (span := tokens[0].map) and _loses_cells(tokens, lines):
                tokens = _TABLELESS_PARSER.parse("\n".join(lines[slice(*span)]))
            yield _Block(tokens)
            tokens = []


def _last_block_start(source: str) -> int:
    """Where the last top-level block begins. Nothing that follows can change the text before it."""
    lines = source.split("\n")[:-1]  # an unfinished line may yet turn out to be anything
    starts = [token.map[0] for token in _PARSER.parse("\n".join(lines)) if token.level == 0 and token.map]
    return sum(len(line) + 1 for line in lines[: starts[-1]]) if len(starts) > 1 else 0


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
        if end := _last_block_start(self._source):
            finished = self._render(self._source[:end])
            self._draw(finished)
            self._source, self._drawn, self._gap = self._source[end:], self._drawn[len(finished) :], [""]
        self._draw(self._render(self._source))
        self._next_drawing = started + (time.monotonic() - started) / _DRAWING_SHARE

    def close(self) -> None:
        self._draw(self._render(self._source))

    def _render(self, source: str) -> list[str]:
        """Block by block, so that the spacing never depends on where the text was cut."""
        rendered: list[str] = []
        for block in _blocks(source):
            with self._console.use_theme(_THEME):
                lines = [self._styled(row) for row in self._console.render_lines(block, pad=False)]
            if filled := [index for index, line in enumerate(lines) if line]:
                rendered += [*([""] if rendered else self._gap), *lines[filled[0] : filled[-1] + 1]]
        return rendered

    def _styled(self, row: list[Segment]) -> str:
        width = Text("".join(segment.text for segment in row).rstrip()).cell_len
        with self._console.capture() as captured:
            self._console.print(Segments(Segment.adjust_line_length(row, width) if width else []), end="")
        return captured.get()

    def _draw(self, lines: list[str]) -> None:
        pairs = zip(self._drawn, lines, strict=False)
        same = next((index for index, (old, new) in enumerate(pairs) if old != new), min(len(self._drawn), len(lines)))
        same = max(same, len(self._drawn) - self._console.height + 1)  # the rest has scrolled out of reach
        up = f"\x1b[{len(self._drawn) - same}A" if same < len(self._drawn) else ""
        self._drawn[same:] = lines[same:]
        self._console.file.write(f"\r{up}\x1b[J" + "".join(f"{line}\n" for line in lines[same:]))
        self._console.file.flush()
