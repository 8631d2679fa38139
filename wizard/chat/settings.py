"""The sampling settings that `/set` changes and a saved chat keeps."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from llama_wizard.errors import BadInputError
from llama_wizard.generation import Sampling
from llama_wizard.suggest import advise
from llama_wizard.units import parse_integer

DEFAULT = "default"


def _number(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        raise ValueError(f"{value!r} is not a number.") from None


def _length(value: object) -> int:
    if (count := parse_integer(value)) < 1:
        raise ValueError(f"{count} is too small. Give at least 1.")
    return count


def _stop_strings(value: object) -> tuple[str, ...]:
    """One string as it is typed, or JSON for a line break or for several."""
    if isinstance(value, str) and value.startswith(('"', '["')):
        value = json.loads(value)
    strings = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(string, str) for string in strings):
        raise ValueError(f"{value!r} is not text.")
    return tuple(map(str, strings))


SAMPLING: dict[str, Callable[[object], Any]] = {
    "temperature": _number,
    "top_p": _number,
    "top_k": parse_integer,
    "min_p": _number,
    "repetition_penalty": _number,
    "presence_penalty": _number,
    "frequency_penalty": _number,
    "max_tokens": _length,
    "seed": parse_integer,
    "stop": _stop_strings,
}


def with_settings(sampling: Sampling, settings: Mapping[str, object]) -> Sampling:
    for name, value in settings.items():
        if name not in SAMPLING:
            raise BadInputError(f"{name!r} is not a setting.", advise(name, SAMPLING))
        try:
            typed = getattr(Sampling(), name) if str(value).lower() in (DEFAULT, "none") else SAMPLING[name](value)
        except (ValueError, RecursionError) as error:
            raise BadInputError(f"{name}: {error}", f"`/set {name} {DEFAULT}` takes the model's own.") from None
        sampling = replace(sampling, **{name: typed})
    return sampling


def changed_settings(sampling: Sampling) -> dict[str, object]:
    return {name: value for name in SAMPLING if (value := getattr(sampling, name)) not in (None, ())}
