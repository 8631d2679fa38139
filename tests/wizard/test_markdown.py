"""Streamed Markdown, as an emulated terminal shows it."""

import io
import random
import re

import pyte
import pytest
from rich.console import Console

from llama_wizard.wizard.chat import markdown

ANSWER = """# Plan

Some **bold** words and `code`, in a paragraph that is long enough to be wrapped at sixty columns.
Roses are red,
漢字 are wide.

1. First
2. Second

   with more
3. Third

```python
def twice(x):

    return "x" * 2
```

| a | b |
|---|---|
| 1 | a much longer cell |

> The end. See [the site](https://example.org/page).
"""


def shown(pieces, rows=60, **settings):
    file = io.StringIO()
    console = Console(file=file, force_terminal=True, width=60, height=rows, color_system="standard", **settings)
    stream = markdown.MarkdownStream(console)
    for piece in pieces:
        stream.write(piece)
    stream.close()
    screen = pyte.HistoryScreen(60, rows, history=5000)
    pyte.Stream(screen).feed(file.getvalue().replace("\n", "\r\n"))
    scrolled = ["".join(row[column].data for column in range(60)) for row in screen.history.top]
    return "\n".join(line.rstrip() for line in (*scrolled, *screen.display)).rstrip(), screen


@pytest.fixture(autouse=True)
def _draw_every_piece(monkeypatch):
    monkeypatch.setattr(markdown, "_DRAWING_SHARE", 1e9)


def test_markdown_is_rendered_and_code_is_coloured_and_can_be_copied():
    text, screen = shown([ANSWER], no_color=False)
    assert "Some bold words and code," in text and "\nRoses are red,\n" in text and "https://example.org/page" in text
    assert '\ndef twice(x):\n\n    return "x" * 2\n' in text
    row = text.split("\n").index("def twice(x):")
    assert len({screen.buffer[row][column].fg for column in range(13)}) >= 3


@pytest.mark.parametrize("seed", range(4))
def test_any_pieces_leave_the_screen_as_the_whole_does(seed):
    cuts = sorted(random.Random(seed).sample(range(len(ANSWER)), 70))
    pieces = [ANSWER[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert shown(pieces)[0] == shown([ANSWER])[0]


def test_a_block_taller_than_the_screen_is_written_once():
    code = [f"x{number} = {number}\n" for number in range(30)]
    assert shown(["```python\n", *code, "```"], rows=8)[0] == f"```python\n{''.join(code)}```"


@pytest.mark.parametrize(
    ("written", "seen"),
    [
        ("a\x1b[2Jb\x1b]0;title\x07\x9b1m", r"a\x1b[2Jb\x1b]0;title\x07\x9b1m"),
        ("[bold red]x[/bold red] [/oops] :smile:", "[bold red]x[/bold red] [/oops] :smile:"),
        ("<div>kept</div> &#13; &#27;[1m", "<div>kept</div> &#13; &#27;[1m"),
        ("<http://x/%1b]0;title%1b%5c> <a%1b@b.c>", "<http://x/%1b]0;title%1b%5c> <a%1b@b.c>"),
        ("[1]: https://example.org", "[1]: https://example.org"),
        ("```\n\x1b[31m[red]\n```", "```\n\\x1b[31m[red]\n```"),
    ],
)
def test_escape_codes_and_markup_are_shown_as_text(written, seen):
    text, screen = shown(written)
    assert text == seen and screen.title == ""


@pytest.mark.parametrize(
    ("written", "seen"),
    [
        ("2*3*4, x**2 + y**2, (a+b)*(c+d)*2 and __init__", "2*3*4, x**2 + y**2, (a+b)*(c+d)*2 and __init__"),
        ("*a* **f(x)** _b_ 这是**重要**的", "a f(x) b 这是重要的"),
        ("| a |\n|---|\n| `x | y` |", "| a |\n|---|\n| x | y |"),
        ("```plaintext title=a.txt\nx\n```", "```plaintext title=a.txt\nx\n```"),
        (r"C:\Users\me\.cache, \\server\*.txt, \(x\_1\) \*a\*", r"C:\Users\me\.cache, \\server\*.txt, \(x\_1\) \*a\*"),
        ("src/*/tests/*/*.py and **/*.c or **/*.h", "src/*/tests/*/*.py and **/*.c or **/*.h"),
        ('[a](http://b/é "The title")', 'a (http://b/é "The title")'),
        ("3. c\n2. b\n1984. a", " 3 c\n 2 b\n 1984 a"),
        ("1. 2. 3. 4. 5. 6. 7. 8. 9. 10. end\n\nmore", "1. 2. 3. 4. 5. 6. 7. 8. 9. 10. end\n\nmore"),
        ("#", "#"),
    ],
)
def test_markdown_changes_no_meaning(written, seen):
    assert shown(written)[0] == seen


def test_a_table_whose_rows_fit_is_drawn_as_one():
    assert "|" not in shown(["| a | b |\n|---|---|\n| 1 | 2 |\n3 | 4\n| 5 |"])[0]


FRAGMENTS = [
    *("@", "@ @ @ @ @ @ @ @ @", "\n", "\n", "\n\n", " ", "\t", "    ", "\n- ", "\n7. ", "\n> ", "\n## ", "\n===\n"),
    *("**", "*", "_", "~~", "`", "\n```@ @\n", "\n```\n", "\n---\n", "\\", "\\\\", "\\\n", "\\|", "&amp;", "漢"),
    *('[@](@ "@")', "[@](<@\\_@>)", "![@](@)", "\n[@]: @ '@'\n", "[^@]", "[", "](", ")", "<@ @='@'>", "<!-- @ -->"),
    *("\n" + "- " * 11 + "@", "\n" + "> " * 21 + "@", "\n" + "1000. " * 9 + "@"),
    *("\n\n| @ | @ |\n|--|--:|\n", "| @ | @@@@@@@@@@@@@@ |\n", "| @ | `@|@` | @ |\n", "| | @ @ @ @ @ @ @ @ @ @ |\n"),
]


@pytest.mark.parametrize("seed", range(30))
def test_no_text_is_lost_whatever_is_written(seed):
    rng = random.Random(seed)
    template = "".join(rng.choices(FRAGMENTS, k=30))
    words = [chr(0x5000 + number) for number in range(template.count("@"))]  # one character, so none can be wrapped
    unused = iter(words)
    written = re.sub("@", lambda _: next(unused), template)
    cuts = sorted(rng.sample(range(len(written)), 8))
    text, _ = shown([written[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)], rows=4)
    assert [word for word in words if word not in text] == []
    assert text.count("\\") >= written.count("\\")
