"""Searches a question's options for what is being typed."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher

from llama_wizard.wizard.prompting.options import Option

_WORD_OR_NUMBER = re.compile(r"[a-z]+|[0-9][0-9.]*")
_SHORTEST_WITH_A_TYPO = 4
_LEAST_LIKENESS = 0.75


def _spelling(option: Option) -> str:
    return " ".join((option.value, *option.shown)).lower()


def _without_joiners(text: str) -> str:
    return re.sub(r"[-_]", "", text)


def _is_near(typed: str, known: str) -> bool:
    """Only a word may have a typo, since another number names another model. The word may also be unfinished."""
    if known.startswith(typed):
        return True
    if len(typed) < _SHORTEST_WITH_A_TYPO or not typed.isalpha():
        return False
    return any(SequenceMatcher(None, typed, each).ratio() >= _LEAST_LIKENESS for each in (known, known[: len(typed)]))


def exact_matches(text: str, options: Sequence[Option]) -> list[Option]:
    words = _without_joiners(text.lower()).split()
    return [option for option in options if all(word in _without_joiners(_spelling(option)) for word in words)]


def near_matches(text: str, options: Sequence[Option]) -> list[Option]:
    """The nearest come first."""
    typed = _WORD_OR_NUMBER.findall(text.lower())

    def is_match(option: Option) -> bool:
        known = _WORD_OR_NUMBER.findall(_spelling(option))
        return all(any(_is_near(word, each) for each in known) for word in typed)

    def misses(option: Option) -> int:
        return len(set(typed) - set(_WORD_OR_NUMBER.findall(_spelling(option))))

    return sorted(filter(is_match, options), key=misses) if typed else []
