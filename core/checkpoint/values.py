"""Typed access to a model's JSON settings."""

from typing import Any

from llama_wizard.errors import BadInputError

_LARGEST_NUMBER = 1e18


class UnimplementedError(Exception):
    """A valid setting that our decoder lacks. The argument names it."""


def is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < _LARGEST_NUMBER


class Values:
    """A null counts as absent. Callers' defaults are those of the program that defines the format."""

    def __init__(self, written: dict[str, Any], source: str, filename: str = "config.json") -> None:
        self.written, self.source, self.filename = written, source, filename

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.written.get(key) is None else self.written[key]

    def refuse(self, key: str, expected: str) -> BadInputError:
        found = f"has no {key}" if self.get(key) is None else f"sets {key} to {self.written[key]!r:.200}"
        return BadInputError(f"The {self.filename} of {self.source} {found}.", f"llama-wizard needs {expected}.")

    def unimplemented(self, key: str) -> UnimplementedError:
        return UnimplementedError(f"{key} {self.written[key]!r:.60}")

    def number(self, key: str, default: float | None = None) -> float:
        value: float = self.get(key, default)
        if not is_positive(value):
            raise self.refuse(key, "a positive number there")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.number(key, default)
        if value != int(value):
            raise self.refuse(key, "a whole number there")
        return int(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.refuse(key, "true or false there")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.refuse(key, "a name there")
        return value

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        value = self.get(key)
        if not isinstance(value, list) or len(value) != length or not all(map(is_positive, value)):
            raise self.refuse(key, f"a list of {length} positive numbers there")
        return tuple(value)

    def section(self, key: str) -> "Values":
        """Empty if it is absent."""
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.refuse(key, "an object there")
        return Values(value, self.source, self.filename)

    def over(self, /, **defaults: Any) -> "Values":
        """Fills in the keys that are left out. A null that is written stays."""
        return Values(defaults | self.written, self.source, self.filename)
