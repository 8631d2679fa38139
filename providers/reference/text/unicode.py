"""Mends text that is not valid Unicode."""

from typing import Any


def well_formed(text: str) -> str:
    """Replaces half of a surrogate pair with U+FFFD. JavaScript leaves one when it cuts a text inside an emoji."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def well_formed_json(value: Any) -> Any:
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, dict):
        return {well_formed_json(key): well_formed_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [well_formed_json(item) for item in value]
    return value
