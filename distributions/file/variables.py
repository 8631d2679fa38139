"""`${env.X}` in a file's values. A secret stays a reference; anything else is filled in."""

import os
import re
from pathlib import PurePath

from llama_wizard.files import expand
from llama_wizard.providers.coercion import Fault, keyword

REFERENCE = re.compile(r"\$\{env\.(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?:(?P<form>:=|:\+|:|\+)(?P<text>[^{}]*))?\}")
_OPENING = "${env."
_ESCAPED_OPENING = "$${env."  # stands for the text itself
_SECRET_NAME = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_SECRET_KEY = "api_key"
_LOGIN = re.compile(r"://[^/\s]+@")


def value_of(name: str) -> str:
    """An empty variable is unset."""
    return os.environ.get(name, "").strip()


def _fill(match: re.Match[str]) -> str:
    name, form, text = match.groups()
    value = value_of(name)
    if form in ("+", ":+"):
        return text if value else ""
    if _SECRET_NAME.search(name):
        raise ValueError(f"{name} looks like a secret, and would be saved as text here. Only api_key may name one.")
    if not value and form is None:
        raise ValueError(f"{name} is not set. Export it, or give a default: ${{env.{name}:=VALUE}}.")
    return value or text


def substitute(text: str) -> str | None:
    """None if the variables leave nothing."""
    pieces = text.split(_ESCAPED_OPENING)
    if any(_OPENING in REFERENCE.sub("", piece) for piece in pieces):
        raise ValueError("This is not a whole reference. Write ${env.NAME} or ${env.NAME:=DEFAULT}.")
    filled = _OPENING.join(REFERENCE.sub(_fill, piece) for piece in pieces)
    if filled != text and filled in ("", "null"):
        return None
    return str(expand(filled)) if filled.startswith("~/") else filled


def _refuse_logins(text: str) -> None:
    """A proxy's or an index's address often holds a password."""
    for match in REFERENCE.finditer(text.replace(_ESCAPED_OPENING, "")):
        if match["form"] not in ("+", ":+") and _LOGIN.search(value_of(match["name"])):
            raise ValueError(f"{match['name']} holds a login, which would be saved as text. Give an address with none.")


def escape_paths(data: object) -> object:
    """For saving: a folder whose name looks like a reference must be read back as that folder."""
    if isinstance(data, dict):
        return {key: escape_paths(value) for key, value in data.items()}
    is_path = isinstance(data, str) and PurePath(data).is_absolute()
    return str(data).replace(_OPENING, _ESCAPED_OPENING) if is_path else data


def substitute_all(data: object, faults: list[Fault], location: tuple[str, ...] = ()) -> object:
    """A value that can't be filled in is left out, and added to `faults`."""
    if isinstance(data, dict):
        return {
            key: value if keyword(key) == _SECRET_KEY else substitute_all(value, faults, (*location, key))
            for key, value in data.items()
        }
    if isinstance(data, list):
        items = (substitute_all(item, faults, (*location, str(index))) for index, item in enumerate(data))
        return [item for item in items if item is not None]
    if not isinstance(data, str):
        return data
    try:
        _refuse_logins(data)
        return substitute(data)
    except ValueError as error:
        faults.append(Fault(location, str(error)))
        return None
