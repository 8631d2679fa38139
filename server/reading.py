"""Reads a request's JSON body, within limits."""

import asyncio
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from llama_wizard.server.failures import ApiError

LARGEST_BODY = 8 * 2**20
DEEPEST_NESTING = 64
_PARSED_IN_PLACE = 2**16  # a larger body would hold up every stream

BodyT = TypeVar("BodyT", bound="Body")


class Body(BaseModel):
    """An option that we can't honour is refused by name. Null means that an option was not given."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)
    # Options that we lack, with the values at which they ask for nothing.
    harmless: ClassVar[dict[str, list[object]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_options(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value not in (None, *cls.harmless.get(key, ()))}


def one_or_many(is_one: Callable[[Any], bool]) -> BeforeValidator:
    """In place of a union, whose errors would be about the member that the client didn't mean."""
    return BeforeValidator(lambda value: [value] if is_one(value) else value)


def _check_nesting(data: object) -> None:
    level = [data]
    for _ in range(DEEPEST_NESTING + 1):
        if not (containers := [value for value in level if isinstance(value, dict | list)]):
            return
        level = [item for value in containers for item in (value.values() if isinstance(value, dict) else value)]
    raise ApiError(400, f"The request body is nested more than {DEEPEST_NESTING} levels deep.")


def parse_json(raw: bytes | str) -> object:
    try:
        data = from_json(raw, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"The request body is not valid JSON: {error}.") from None
    _check_nesting(data)
    return data


def _check_size(size: int) -> None:
    if size > LARGEST_BODY:
        raise ApiError(413, f"The request body is over {LARGEST_BODY // 2**20} MiB.")


async def read_body(request: Request, body_type: type[BodyT]) -> BodyT:
    _check_size(int(request.headers.get("content-length", 0)))
    raw = bytearray()
    try:
        async for piece in request.stream():
            raw += piece
            _check_size(len(raw))
    except ClientDisconnect:
        raise ApiError(400, "The request body ended early.") from None

    def parse() -> BodyT:
        return body_type.model_validate(parse_json(bytes(raw)))

    return parse() if len(raw) <= _PARSED_IN_PLACE else await asyncio.to_thread(parse)
