"""A provider's `api_key` field. It names a variable, so that the key reaches no file."""

import os
import re
from typing import Annotated

from pydantic import BeforeValidator

from llama_wizard.errors import BadInputError
from llama_wizard.providers.coercion import OPTIONAL

_REFERENCE = re.compile(r"\$\{env\.(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?P<optional>:=?)?\}")


def _reference(value: object) -> str:
    if not isinstance(value, str) or not _REFERENCE.fullmatch(value.strip()):
        raise ValueError("Keep the key in an environment variable, and name that here: ${env.REMOTE_API_KEY}.")
    return value.strip()


KeyReference = Annotated[Annotated[str, BeforeValidator(_reference)] | None, OPTIONAL]


def read_key(reference: str | None) -> str | None:
    if not (match := _REFERENCE.fullmatch(reference or "")):
        return None
    key = os.environ.get(match["name"], "").strip()
    if not key and not match["optional"]:
        raise BadInputError(f"api_key names {match['name']}, which is not set.", "Export it, then try again.")
    if not (key.isascii() and key.isprintable()):
        raise BadInputError(f"{match['name']} does not hold a key.", "Set it to one line of ASCII text.")
    return key or None
