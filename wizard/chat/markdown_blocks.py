"""Renders a model's Markdown as lines for a terminal, and never hides any of its text."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.rules_block.table import escapedSplit
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Heading, ListItem, Markdown, MarkdownElement
from rich.segment import Segment, Segments
from rich.syntax import Syntax
from rich.text import Text
from rich.theme import Theme

from llama_wizard.wizard.output import printable

# What Markdown would take for syntax, although a model seldom means it so.
_LITERAL = re.compile(
    r"""
      (?<=[A-Za-z0-9]) \*+ (?=[A-Za-z0-9(])  |  (?<=\)) \*+ (?=[0-9(])  # arithmetic: 2*3*4, (a+b)*2
    | (?<=/) \*+ (?=[/.])  |  \*\* (?=/\*)                              # globs: src/*/*.py, **/*.py
    | __[a-z0-9_]+__                                                    # Python's special names
    | \\ [^`\n]?                                                        # Windows paths and LaTeX
    """,
    re.VERBOSE,
)
_SYNTAX = re.compile(r"""[\s*_~`#>+=|:.()\[\]<"'-]""")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_THEME = Theme({"markdown.code": "bold cyan", "markdown.code_block": "none"})


def _keep_literal(state: StateInline, silent: bool) -> bool:
    if not (match := _LITERAL.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += match[0]
    state.pos = match.end()
    return True


class _Parser(MarkdownIt):
    def normalizeLink(self, url: str) -> str:
        """An address is only shown, so it needs no percent-encoding."""
        return url


def _parser() -> MarkdownIt:
    # Each disabled rule would hide some of what the model wrote, or could spell a control character: &#27;, <x:%1b>.
    parser = _Parser("commonmark", {"html": False}).disable(["autolink", "entity", "image", "reference", "escape"])
    parser.inline.ruler.before("escape", "literal", _keep_literal)
    return parser.enable("strikethrough")


_PARSER, _TABLELESS_PARSER = _parser().enable("table"), _parser()


class _Code(CodeBlock):
    """No frame, indent or background, so that it can be copied."""

    info = ""  # all that follows the opening fence, such as a language and a file's name

    @classmethod
    def create(cls, markdown: Markdown, token: Token) -> "_Code":
        block = cls(token.info.strip().partition(" ")[0] or "text", markdown.code_theme)
        block.info = token.info
        return block

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text(f"```{self.info}", "dim")
        code = str(self.text).rstrip()
        yield Syntax(code, self.lexer_name, theme="ansi_dark", background_color="default", word_wrap=True)
        yield Text("```", "dim")


class _Heading(Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        self.text.justify = "left"
        yield self.text


class _Item(ListItem):
    """Keeps the number that was written. Markdown would count on from the list's first."""

    number = 0

    @classmethod
    def create(cls, markdown: Markdown, token: Token) -> "_Item":
        item = cls()
        item.number = int(token.info or 0)
        return item

    def render_number(self, console: Console, options: ConsoleOptions, number: int, last_number: int) -> RenderResult:
        return super().render_number(console, options, self.number, max(self.number, last_number))


class _Block(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = {
        **Markdown.elements,
        "fence": _Code,
        "code_block": _Code,
        "heading_open": _Heading,
        "list_item_open": _Item,
    }

    def __init__(self, tokens: list[Token]) -> None:
        super().__init__("", hyperlinks=False)  # a link's address stays in sight
        self.parsed = tokens
        for child in (child for token in self.parsed for child in token.children or ()):
            if child.type == "softbreak":  # a poem keeps its lines
                child.type = "hardbreak"
            elif child.type == "link_open":
                title = f' "{child.attrs["title"]}"' if "title" in child.attrs else ""
                child.attrs["href"] = printable(f"{child.attrs['href']}{title}")  # &#9; is decoded in both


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


def _blocks(source: str) -> Iterator[tuple[list[Token], list[str]]]:
    """Each top-level block's tokens, and the lines that it was written as."""
    lines = source.split("\n")
    tokens = []
    for token in _PARSER.parse(source):
        tokens.append(token)
        if token.level == 0 and token.nesting <= 0:
            written = lines[slice(*tokens[0].map or (0, 0))]
            if _loses_cells(tokens, lines):
                tokens = _TABLELESS_PARSER.parse("\n".join(written))
            yield tokens, written
            tokens = []


def last_block_start(source: str) -> int:
    """Where the last top-level block begins. Nothing that follows can change the text before it."""
    lines = source.split("\n")[:-1]  # an unfinished line may yet turn out to be anything
    starts = [token.map[0] for token in _PARSER.parse("\n".join(lines)) if token.level == 0 and token.map]
    return sum(len(line) + 1 for line in lines[: starts[-1]]) if len(starts) > 1 else 0


def _styled(console: Console, row: list[Segment]) -> str:
    width = Text("".join(segment.text for segment in row).rstrip()).cell_len
    with console.capture() as captured:
        console.print(Segments(Segment.adjust_line_length(row, width) if width else []), end="")
    return captured.get()


def _lines(console: Console, content: Markdown | Text) -> list[str]:
    """With their colour codes, and without blank lines at either end."""
    with console.use_theme(_THEME):
        lines = [_styled(console, row) for row in console.render_lines(content, pad=False)]
    filled = [index for index, line in enumerate(lines) if line]
    return lines[filled[0] : filled[-1] + 1] if filled else []


def lacks_text(shown: list[str], written: list[str]) -> bool:
    """Whether any character that is not Markdown's own syntax occurs less often in `shown` than in `written`."""

    def characters(lines: list[str]) -> Counter[str]:
        return Counter(_SYNTAX.sub("", _COLOUR_CODE.sub("", "".join(lines))))

    return bool(characters(written) - characters(shown))


def render_blocks(console: Console, source: str) -> Iterator[list[str]]:
    """The lines of each top-level block.

    The parser drops what is nested too deeply, and rich cuts what is too wide for its column.
    A block that would lose text, in those ways or any other, is shown as it was written.
    """
    for tokens, written in _blocks(source):
        lines = _lines(console, _Block(tokens))
        if not lines or lacks_text(lines, written):
            lines = _lines(console, Text("\n".join(written), overflow="fold"))
        yield lines
