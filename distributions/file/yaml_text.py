"""From a YAML file's bytes to plain data, with the line of each part, and back."""

import codecs
import re
from dataclasses import dataclass, field

import yaml

from llama_wizard.errors import BadInputError
from llama_wizard.providers.coercion import keyword

LARGEST_FILE = 1_000_000
_MOST_NODES = 10_000
_DEEPEST = 20
# Text in quotes, or a run of spaces of either kind.
_QUOTED_OR_SPACES = re.compile(r"""(?<![^\s\[{,:])("(?:[^"\\]|\\.)*+"|'[^']*+')|[ \xa0]+""")


def _decode(raw: bytes, source: str) -> str:
    encoding = "utf-8-sig"
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif raw[:2].count(0) == 1:  # UTF-16 with no mark: the first character is always ASCII
        encoding = "utf-16-le" if raw[0] else "utf-16-be"
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInputError(f"{source}:{line}: This is not UTF-8 text.", "Save the file as UTF-8.") from error


def _with_plain_spaces(line: str) -> str:
    """Web pages turn YAML's spaces into no-break ones. Those inside a value stay, since a file's name may have them."""
    punctuation = ":,[]{}" if "{" in line or "[" in line else ":"
    start = len(line) - len(line.lstrip(" -\xa0"))

    def plain(match: re.Match[str]) -> str:
        before, after = line[match.start() - 1], line[match.end() : match.end() + 1]
        is_syntax = match.start() < start or before in punctuation or after in ("", "#", *punctuation)
        return " " * len(match[0]) if is_syntax and not match[1] else match[0]

    return _QUOTED_OR_SPACES.sub(plain, line) if "\xa0" in line else line


def _tidy(text: str) -> str:
    """Undoes what editors, web pages and chats add, and keeps the lines' numbers."""
    lines = (_with_plain_spaces(line.rstrip(" \t\r\xa0")) for line in text.split("\n"))
    return "\n".join("" if re.fullmatch(r"```\w*", line) else line for line in lines)


def _compose(text: str, source: str) -> yaml.Node:
    try:
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # The parser's own text quotes the line, which could hold a secret.
        mark = error.problem_mark
        line = mark.line + 1 if mark else 1
        if "\\t" in str(error.problem):
            raise BadInputError(f"{source}:{line}: YAML does not allow a tab here.", "Use spaces.") from None
        problem = ", ".join(filter(None, (error.context, error.problem)))
        is_reference = mark and text[: mark.index + 1].endswith("${")
        raise BadInputError(
            f"{source}:{line}: This is not valid YAML: {problem}.",
            "Inside braces, put ${env.NAME} in quotes."
            if is_reference
            else "Check the indentation, colons and quotes.",
        ) from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
        raise BadInputError(f"{source} is not a YAML text file.", "Save it as plain UTF-8 text.") from None
    if root is None:
        raise BadInputError(f"{source} is empty.", "Run `llama setup` to write a distribution.")
    return root


@dataclass
class Document:
    """Leaves every scalar as the text that was written, as a prompt or a flag would give it.

    YAML's own typing would read `010` as 8, `1.10` as 1.1 and a model called `no` as false.
    """

    source: str
    data: object = None
    faults: list[tuple[int, str]] = field(default_factory=list)  # those that leave the rest readable, by line
    _lines: dict[tuple[str, ...], int] = field(default_factory=dict)
    _nodes: int = 0
    _characters: int = 0

    def _refuse(self, node: yaml.Node, problem: str, fix: str) -> BadInputError:
        return BadInputError(f"{self.source}:{node.start_mark.line + 1}: {problem}", fix)

    def _count(self, node: yaml.Node, depth: int) -> None:
        self._nodes += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self._nodes > _MOST_NODES or self._characters > LARGEST_FILE or depth > _DEEPEST:
            raise self._refuse(node, "This expands to far more than a distribution holds.", "Remove its aliases.")

    def read(self, node: yaml.Node, path: tuple[str, ...] = ()) -> object:
        self._count(node, len(path))
        self._lines.setdefault(path, node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*path, str(index))) for index, item in enumerate(node.value)]
        mapping: dict[str, object] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._refuse(key, "A key must be a plain word.", "Check the braces and brackets.")
            self._count(key, len(path))
            inner, line = (*path, keyword(key.value)), key.start_mark.line + 1
            if inner in self._lines:
                self.faults.append((line, f"{key.value} is already set on line {self._lines[inner]}. Keep one."))
            else:
                self._lines[inner] = line
                mapping[key.value] = self.read(value, inner)
        return mapping

    def line_of(self, location: tuple[str, ...]) -> int:
        path = tuple(map(keyword, location))
        return next((self._lines[path[:end]] for end in range(len(path), 0, -1) if path[:end] in self._lines), 1)


class _Dumper(yaml.SafeDumper):
    """Writes invisible characters as escapes, so that no editor, and no tidying of ours, changes them."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if text.isprintable() else '"')

    def write_double_quoted(self, text: str, split: bool = True) -> None:
        self.allow_unicode = text.isprintable()
        super().write_double_quoted(text, split=False)
        self.allow_unicode = True


_Dumper.add_representer(str, _Dumper.represent_text)


def write_document(data: object) -> str:
    """Each value stays on one line."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=LARGEST_FILE)


def read_document(raw: bytes, source: str) -> Document:
    if len(raw) > LARGEST_FILE:
        raise BadInputError(f"{source} is over 1 MB.", "Give a distribution's YAML file, or a model's folder.")
    document = Document(source)
    document.data = document.read(_compose(_tidy(_decode(raw, source)), source))
    return document
