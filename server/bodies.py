"""What the request bodies of every API share: how they treat a field that they don't have."""

import logging
import re
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from llama_wizard.generation import Json
from llama_wizard.server.failures import ApiError
from llama_wizard.suggest import nearest

logger = logging.getLogger(__name__)

MOST_MESSAGES = 16_384
MOST_TOOLS = 512
TOOL_NAME = r"^[A-Za-z0-9_.-]{1,128}$"
_MOST_UNKNOWN_FIELDS = 128
_MOST_NOTED = 200
_TYPO_LIKENESS = 0.88
_noted: set[str] = set()

# For each option, the values at which it asks for nothing.
IdleValues = Mapping[str, Collection[object]]


def _loggable(name: str) -> str:
    """A field's name that is no identifier might be the client's own text."""
    return name if re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name) else "a field with an unusual name"


def note_ignored(name: str) -> None:
    shown = _loggable(name)
    if shown not in _noted and len(_noted) < _MOST_NOTED:
        _noted.add(shown)
        logger.warning("A client sent %s, which has no effect here. This is logged once.", shown)


def unsupported(name: str, fix: str = "Leave it out.") -> ApiError:
    cause = f"This server does not support {_loggable(name)}."
    return ApiError(400, f"This server does not support {name[:100]}. {fix}", name, "unsupported_parameter", cause)


@cache
def _field_names(body_type: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in body_type.model_fields.items())


class Returned(BaseModel):
    """A part of a chat's history. Clients send back what they were given, with notes that we ignore."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Body(BaseModel):
    """A JSON object of options, in which null means that an option was not given.

    Our user can't edit the client that sends it, so an unknown field is accepted and logged. The exceptions are
    those that would change the answer: the options in `lacking`, and misspellings of the body's own fields.
    """

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False, defer_build=True)
    lacking: ClassVar[IdleValues] = {}

    @classmethod
    def translate(cls, given: Json) -> Json:
        """Puts options that clients know by other names under the body's own."""
        return given

    @classmethod
    def take_unknown(cls, name: str, given: Json) -> None:
        if meant := nearest(name, _field_names(cls) - given.keys(), _TYPO_LIKENESS):
            raise unsupported(name, f"Did you mean {meant}?")
        note_ignored(name)

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = cls.translate({key: value for key, value in data.items() if value is not None})
        unknown = [name for name in given if name not in _field_names(cls)]
        if len(unknown) > _MOST_UNKNOWN_FIELDS:
            raise ValueError(f"More than {_MOST_UNKNOWN_FIELDS} fields are unknown")
        for name in unknown:
            if name not in cls.lacking:
                cls.take_unknown(name, given)
            elif given[name] not in (*cls.lacking[name], "", [], {}) or not cls.lacking[name]:
                raise unsupported(name)
        return given


def one_or_many(is_one: Callable[[Any], bool]) -> BeforeValidator:
    """Takes one item as a list of it. A union would do too, but its errors would also describe the other form."""
    return BeforeValidator(lambda value: [value] if is_one(value) else value)


def text_as(make: Callable[[str], object]) -> BeforeValidator:
    """Takes a string as short for a list of the one item that `make` gives."""
    return BeforeValidator(lambda value: [make(value)] if isinstance(value, str) else value)


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}
