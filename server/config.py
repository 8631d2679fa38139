"""The server's settings. Reading them imports no web framework."""

import ipaddress
import os
import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from llama_wizard.errors import BadInputError
from llama_wizard.providers.coercion import OPTIONAL, WHOLE, Config, Text

_SECRET_REFERENCE = re.compile(r"\$\{env\.([A-Za-z_][A-Za-z0-9_]*)\}")


def _host(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text.strip("[]")))
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?", text):
            raise ValueError(f"{text!r} is not an address or a host name. Give one such as 127.0.0.1.") from None
    return text.lower()


def _secret_reference(value: object) -> str:
    # The message never repeats the value: it may be the secret itself.
    if not isinstance(value, str) or not _SECRET_REFERENCE.fullmatch(value.strip()):
        raise ValueError("Keep the key in an environment variable, and name that here: ${env.LLAMA_API_KEY}.")
    return value.strip()


class ServerConfig(Config):
    host: Annotated[Text, AfterValidator(_host)] = Field(
        "127.0.0.1", description="The address to listen on. Any but loopback needs api_key."
    )
    port: Annotated[int, Field(ge=0, le=65535), WHOLE] = Field(
        8321, description="The port to listen on, or 0 for any free one."
    )
    api_key: Annotated[Annotated[str, BeforeValidator(_secret_reference)] | None, OPTIONAL] = Field(
        None, description="The variable that holds the key for clients, written as ${env.NAME}."
    )

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @model_validator(mode="after")
    def _exposure_needs_key(self) -> Self:
        if not self.is_loopback and not self.api_key:
            raise ValueError(
                f"Listening on {self.host} opens the model to the network. "
                "Set api_key to a reference such as ${env.LLAMA_API_KEY} first."
            )
        return self

    def read_api_key(self) -> str | None:
        match = _SECRET_REFERENCE.fullmatch(self.api_key or "")
        if match and not os.environ.get(match[1], "").strip():
            raise BadInputError(f"api_key names {match[1]}, which is not set.", "Export it, then try again.")
        return os.environ[match[1]].strip() if match else None
