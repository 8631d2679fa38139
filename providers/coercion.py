"""The one path from what people type, in a prompt, a flag or a file, to typed values."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    model_validator,
)
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from llama_wizard.errors import BadInputError
from llama_wizard.model_names import is_one_line, resolve_model
from llama_wizard.suggest import advise
from llama_wizard.units import parse_integer

ConfigT = TypeVar("ConfigT", bound="Config")


def keyword(value: object) -> str:
    """Case, width, outer spaces and dashes never matter in a key or a fixed word."""
    return unicodedata.normalize("NFKC", str(value)).strip().lower().replace("-", "_")


def pick(value: object, choices: list[str], aliases: Mapping[str, str] | None = None) -> str:
    word = (aliases or {}).get(keyword(value), keyword(value))
    if word not in choices:
        raise ValueError(f"{value!r} is not valid. {advise(word, choices)}")
    return word


def one_of(*choices: str, **aliases: str) -> BeforeValidator:
    return BeforeValidator(lambda value: pick(value, list(choices), aliases))


def _none_if_blank(value: object) -> object:
    return None if isinstance(value, str) and keyword(value) in ("", "none", "null", "~") else value


def _text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"{value!r} is not text. Put it in quotes.")
    if not (text := str(value).strip()) or not is_one_line(text):
        raise ValueError(f"{value!r} is not valid. Give one line of text.")
    return text


def _model_name(value: object, info: ValidationInfo) -> str:
    name = value if isinstance(value, str) and value.strip() else _text(value)  # a path may have any character
    try:
        return resolve_model(name, (info.context or {}).get("folder"))
    except BadInputError as error:
        raise ValueError(str(error)) from error


WHOLE = BeforeValidator(parse_integer)
OPTIONAL = BeforeValidator(_none_if_blank)
Text = Annotated[str, BeforeValidator(_text)]
ModelName = Annotated[str, BeforeValidator(_model_name)]


def _fault(location: tuple[str | int, ...], message: str) -> InitErrorDetails:
    return InitErrorDetails(
        type=PydanticCustomError("invalid", "{message}", {"message": message}), loc=location, input=None
    )


def _explain(error: ErrorDetails) -> str:
    limits, seen = error.get("ctx", {}), error["input"]
    match error["type"]:
        case "missing":
            return "This is required. Add it."
        case "value_error":
            return str(limits["error"])
        case "greater_than_equal":
            return f"{seen} is too small. Give at least {limits['ge']}."
        case "less_than_equal" | "less_than":
            return f"{seen} is too large. Give at most {limits.get('le') or limits['lt'] - 1}."
    return error["msg"]


class Config(BaseModel):
    """The base of every typed config. It normalises keys, and reports an unknown one with its nearest match."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, hide_input_in_errors=True)

    @classmethod
    def advise_key(cls, key: str) -> str:
        return advise(key, cls.model_fields)

    @model_validator(mode="wrap")
    @classmethod
    def _read_keys(cls, data: object, handler: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(data, cls):
            return data
        if not isinstance(data, Mapping):
            raise ValueError(f"Expected keys and values, such as: {', '.join(list(cls.model_fields)[:4])}.")
        known: dict[str, object] = {}
        faults = []
        for written, value in data.items():
            key = keyword(written).replace(" ", "_")
            if key not in cls.model_fields:
                faults.append(_fault((str(written),), f"Unknown key. {cls.advise_key(key)}"))
            elif key in known:
                faults.append(_fault((key,), "This is given twice. Keep one."))
            else:
                known[key] = value
        # A key left without a value takes its default.
        given = {key: value for key, value in known.items() if value is not None}
        try:
            result = handler(given)
        except ValidationError as error:
            faults += [_fault(detail["loc"], _explain(detail)) for detail in error.errors()]
        if faults:
            raise ValidationError.from_exception_data(cls.__name__, faults)
        return result


def inline_mapping(value: object, example: str) -> object:
    """Reads a mapping that was typed in a prompt or a flag, and leaves anything else alone."""
    if not isinstance(value, str) or not value.strip().startswith("{"):
        return value
    import yaml

    try:
        return yaml.load(value, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise ValueError(f"{value!r} is not a valid mapping. Write it like {example}.") from None


def read_tagged(
    value: object, types: Mapping[str, type[ConfigT]], default: str, context: Mapping[str, Any] | None = None
) -> ConfigT:
    """Reads a union's member from its `type` alone, or from a mapping that has one."""
    if isinstance(value, BaseModel):
        value = value.model_dump()
    fields = dict(value) if isinstance(value, Mapping) else {"type": value}
    key = next((key for key in fields if keyword(key) == "type"), "type")
    written = fields.get(key) or default
    # Listing the providers searches every installed package, so only a wrong name does that.
    fields[key] = name = keyword(written) if keyword(written) in types else pick(written, list(types))
    return types[name].model_validate(fields, context=context)


@dataclass(frozen=True)
class Fault:
    """One thing that is wrong with a config, and the keys that lead to it."""

    location: tuple[str, ...]
    message: str

    def __str__(self) -> str:
        return f"{'.'.join(self.location)}: {self.message}" if self.location else self.message


class ConfigError(BadInputError):
    """A config is invalid. It lists every fault, so that all can be mended at once."""

    def __init__(self, faults: list[Fault]) -> None:
        super().__init__("\n".join(map(str, faults)))
        self.faults = faults


def coerce(config_type: type[ConfigT], data: object, **context: object) -> ConfigT:
    """Validates `data`, or raises ConfigError with every fault in it."""
    try:
        return config_type.model_validate(data, context=context)
    except ValidationError as error:
        faults = [Fault(tuple(map(str, detail["loc"])), _explain(detail)) for detail in error.errors()]
        raise ConfigError(faults) from None
