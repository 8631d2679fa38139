"""The distribution: one typed description of what to run, where, and how to serve it."""

import logging
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    model_serializer,
)
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from llama_wizard.distributions.environment_config import ENVIRONMENTS, AnyEnvironment, Environment
from llama_wizard.errors import UserError
from llama_wizard.gguf.names import without_ending
from llama_wizard.model_names import is_local, shown_name
from llama_wizard.providers.coercion import WHOLE, Config, Text, coerce, read_tagged
from llama_wizard.providers.defaults import Defaults
from llama_wizard.providers.protocol import ProviderConfig
from llama_wizard.providers.registry import DEFAULT_PROVIDER, config_types
from llama_wizard.server.config import ServerConfig
from llama_wizard.suggest import nearest

logger = logging.getLogger(__name__)

VERSION = 1
ENVIRONMENT_TYPES = tuple(ENVIRONMENTS)

_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,62}[A-Za-z0-9])?")


def is_name(text: str) -> bool:
    """Names become file names, so none may hold a path."""
    return _NAME.fullmatch(text) is not None


def name_for(model: str) -> str:
    shown = shown_name(model).removeprefix("ollama:").removesuffix(":latest") if is_local(model) else model
    last_part = without_ending(re.split(r"[/\\]", shown.rstrip("/\\"))[-1])
    return re.sub(r"[^a-z0-9._]+", "-", last_part.lower())[:60].strip("-._") or "model"


def _name(text: str) -> str:
    if not is_name(text):
        raise ValueError(
            f"{text!r} is not a valid name. Use up to 64 ASCII letters, digits, dots, dashes and underscores, "
            "and start and end with a letter or digit."
        )
    return text


def _version(number: int) -> int:
    if number != VERSION:
        raise ValueError(f"This llama-wizard reads version {VERSION}, not {number}. A newer file needs an upgrade.")
    return number


def _read_provider(value: object, info: ValidationInfo) -> ProviderConfig:
    return read_tagged(value, config_types(), DEFAULT_PROVIDER, info.context)


class Distribution(Config):
    """A model, the environment and provider that run it, and the settings of its server."""

    version: Annotated[int, WHOLE, AfterValidator(_version)] = VERSION
    name: Annotated[Text, AfterValidator(_name)] = Field(description="What to call it in `llama run NAME`.")
    environment: AnyEnvironment = Field(
        default_factory=Environment, description="Where it runs. current is here, in the Python that runs llama."
    )
    provider: Annotated[SerializeAsAny[ProviderConfig], BeforeValidator(_read_provider)]
    server: ServerConfig = Field(default_factory=ServerConfig)
    defaults: Defaults | None = Field(None, description="A system prompt and sampling, for requests that bring none.")

    @model_serializer(mode="wrap")
    def _without_absent_defaults(self, write: SerializerFunctionWrapHandler) -> dict[str, object]:
        """So that a release which has no `defaults` can still read the file."""
        return {name: value for name, value in write(self).items() if (name, value) != ("defaults", None)}

    @classmethod
    def advise_key(cls, key: str) -> str:
        sections = {
            "provider": config_types()[DEFAULT_PROVIDER].model_fields,
            "server": ServerConfig.model_fields,
            "defaults": Defaults.model_fields,
        }
        for section, fields in sections.items():
            if match := nearest(key, fields, cutoff=0.85):
                return f"Did you mean {match!r}, indented under `{section}`?"
        return super().advise_key(key)


def from_record(fields: object) -> Distribution | None:
    """A distribution that one of our records holds, or None if it is damaged.

    Compare this and not the raw fields: a record from an older release lacks the newer ones.
    """
    try:
        return coerce(Distribution, fields)
    except UserError:
        return None


def _working_providers(warn: Callable[[str], None]) -> Iterator[type[ProviderConfig]]:
    for name in (types := config_types()):
        try:
            yield types[name]
        except UserError as error:
            warn(str(error))


def json_schema(warn: Callable[[str], None] = logger.warning) -> dict[str, Any]:
    """Describes the normalised form, and the plain words that stand for a mapping."""
    providers = list(_working_providers(warn))
    models: list[type[Config]] = [Distribution, *providers]
    references, combined = models_json_schema([(model, "validation") for model in models])
    definitions = combined["$defs"]
    schema = definitions.pop("Distribution")
    del definitions["ProviderConfig"]
    properties = schema["properties"]
    properties["version"]["const"] = VERSION
    properties["name"]["pattern"] = f"^{_NAME.pattern}$"
    properties["provider"] = {"anyOf": [references[model, "validation"] for model in providers]}
    del properties["environment"]["discriminator"]
    properties["environment"]["anyOf"] = [{"enum": [*ENVIRONMENT_TYPES]}, *properties["environment"].pop("oneOf")]
    for model in providers:
        described = definitions[references[model, "validation"]["$ref"].removeprefix("#/$defs/")]
        if model.model_fields["type"].default != DEFAULT_PROVIDER:
            described["required"] = ["type", *described.get("required", ())]
        if "discriminator" in (quantization := described["properties"].get("quantization", {})):
            words = list(quantization.pop("discriminator")["mapping"])
            quantization["anyOf"] = [{"enum": words}, *quantization.pop("oneOf")]
    return {"$schema": GenerateJsonSchema.schema_dialect, **schema, "$defs": definitions}
