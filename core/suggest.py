"""Near matches for a mistyped word."""

import difflib
from collections.abc import Iterable


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower()[:200], by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def advise(word: str, choices: Iterable[str]) -> str:
    """The nearest choice, if one is near, and then all of them."""
    options = list(choices)
    match = nearest(word, options)
    guess = f"Did you mean {match!r}? " if match else ""
    return f"{guess}Choose from: {', '.join(options)}."
