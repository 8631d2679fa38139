"""The fixed parts of a call format are strings in which $name, $id and $key stand for what varies."""

import re
from functools import cache

PLACEHOLDER = re.compile(r"(\$name|\$id|\$key)")
_VARYING = {"$name": r"(?P<name>[\w.-]+)", "$id": r"\w+", "$key": r'(?P<key>[^<>"\n]+?)'}
_ATOM = re.compile(r"\$name|\$id|\$key|<[^<>\s$]*>|\w+|\S")


def atoms(text: str) -> list[str]:
    """Its tags, words and other characters, without the white space between them."""
    return _ATOM.findall(text)


def fill(pattern: str, **values: str) -> str:
    return PLACEHOLDER.sub(lambda found: values.get(found[0][1:], found[0]), pattern)


@cache
def loosely(pattern: str) -> re.Pattern[str]:
    """Matches the pattern with any white space before and between its atoms, since models vary in that."""
    return re.compile("".join(r"\s*" + _VARYING.get(atom, re.escape(atom)) for atom in atoms(pattern)))
