"""Reads and writes distribution files. Faults name the file and the line."""

import codecs
import re
import sys
from pathlib import Path

import yaml

from llama_wizard.distributions.config import Distribution
from llama_wizard.errors import BadInputError, describe_os_error
from llama_wizard.providers.coercion import ConfigError, coerce, keyword

LARGEST_FILE = 1_000_000
_MOST_NODES = 10_000
_DEEPEST = 20

_Lines = dict[tuple[str, ...], int]


def _decode(raw: bytes, source: str) -> str:
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInputError(f"{source}:{line}: This is not UTF-8 text.", "Save the file as UTF-8.") from error


def _tidy(text: str) -> str:
    """Undoes what copying from a web page or a chat adds, and keeps the lines' numbers."""
    return re.sub(r"(?m)^```\w*[ \r]*$", "", text.replace("\N{NO-BREAK SPACE}", " "))


class _Reader:
    """Leaves every scalar as the text that was written, as a prompt or a flag would give it.

    YAML's own typing would read `010` as 8, `1.10` as 1.1 and a model called `no` as false.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self.lines: _Lines = {}
        self._nodes = 0

    def refuse(self, node: yaml.Node, problem: str, fix: str) -> BadInputError:
        return BadInputError(f"{self.source}:{node.start_mark.line + 1}: {problem}", fix)

    def read(self, node: yaml.Node, path: tuple[str, ...] = ()) -> object:
        self._nodes += 1
        if self._nodes > _MOST_NODES or len(path) > _DEEPEST:
            raise self.refuse(node, "This expands to far more than a distribution holds.", "Remove its aliases.")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*path, str(index))) for index, item in enumerate(node.value)]
        mapping: dict[str, object] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.refuse(key, "A key must be a plain word.", "Check the braces and brackets.")
            inner = (*path, keyword(key.value))
            if inner in self.lines:
                problem = f"{key.value} is already set on line {self.lines[inner]}."
                raise self.refuse(key, problem, "Keep one of the two.")
            self.lines[inner] = key.start_mark.line + 1
            mapping[key.value] = self.read(value, inner)
        return mapping

    def line_of(self, location: tuple[str, ...]) -> int:
        path = tuple(map(keyword, location))
        return next((self.lines[path[:end]] for end in range(len(path), 0, -1) if path[:end] in self.lines), 1)


def _compose(text: str, source: str) -> yaml.Node:
    try:
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # The parser's own text quotes the line, which could hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if "\\t" in str(error.problem):
            raise BadInputError(f"{source}:{line}: YAML does not allow a tab here.", "Use spaces.") from None
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise BadInputError(
            f"{source}:{line}: This is not valid YAML: {problem}.",
            "Check the indentation, colons and quotes.",
        ) from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
        raise BadInputError(f"{source} is not a YAML text file.", "Save it as plain UTF-8 text.") from None
    if root is None:
        raise BadInputError(f"{source} is empty.", "Run `llama setup` to write a distribution.")
    return root


def parse(raw: bytes, source: str, folder: Path) -> Distribution:
    """Relative model folders are taken from `folder`."""
    if len(raw) > LARGEST_FILE:
        raise BadInputError(f"{source} is over 1 MB.", "Give a distribution's YAML file, or a model's folder.")
    reader = _Reader(source)
    data = reader.read(_compose(_tidy(_decode(raw, source)), source))
    try:
        return coerce(Distribution, data, folder=folder)
    except ConfigError as error:
        located = sorted((reader.line_of(fault.location), str(fault)) for fault in error.faults)
        raise BadInputError("\n".join(f"{source}:{line}: {fault}" for line, fault in located)) from None


def read_distribution(path: Path | str) -> Distribution:
    """Reads a distribution file, or standard input for `-`."""
    if str(path) == "-":
        return parse(sys.stdin.buffer.read(LARGEST_FILE + 1), "<stdin>", Path.cwd())
    try:
        with Path(path).open("rb") as file:
            raw = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise BadInputError(f"Can't read {path}: {describe_os_error(error)}.", "Check the path.") from error
    return parse(raw, str(path), Path(path).absolute().parent)


def to_yaml(distribution: Distribution) -> str:
    return yaml.safe_dump(distribution.model_dump(mode="json"), sort_keys=False, allow_unicode=True, width=1000)
