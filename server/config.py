"""The server's settings. Reading them imports no web framework."""

import ipaddress
import os
import re
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from llama_wizard.addresses import is_loopback
from llama_wizard.errors import BadInputError
from llama_wizard.providers.coercion import OPTIONAL, WHOLE, Config, Text, keyword

ANY = "*"
DEFAULT_KEEP_ALIVE = 300
FOREVER = -1  # as keep_alive
_LONGEST_KEEP_ALIVE = 10 * 365 * 24 * 3600
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?(ms|s|m|h) ?"
_SECRET_REFERENCE = re.compile(r"\$\{env\.([A-Za-z_][A-Za-z0-9_]*)\}")


def _host(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text.strip("[]")))
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?", text):
            raise ValueError(f"{text!r} is not an address or a host name. Give one such as 127.0.0.1.") from None
    return text.lower()


def _allowed_host(text: str) -> str:
    """A port is dropped, since only the name is checked."""
    with_port = re.fullmatch(r"([^:]+|\[.+\]):[0-9]{1,5}", text)
    return text if text == ANY else _host(with_port[1] if with_port else text)


def _origin(text: str) -> str:
    origin = text.lower().removesuffix("/")
    if origin != ANY and not re.fullmatch(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?", origin):
        raise ValueError(f"{text!r} is not an origin. Give a scheme and a host, such as https://app.example.")
    # Browsers leave out a scheme's default port.
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _listed(value: object) -> object:
    if isinstance(value, str):
        return [] if keyword(value) in ("none", "null") else value.replace(",", " ").split()
    if not isinstance(value, list | tuple):
        raise ValueError(f"{value!r} is not valid. Give a list, or names with commas between them.")
    return value


def read_duration(value: object) -> float:
    """Seconds, from a number or from text such as 5m or 1h30m. As in Ollama, a negative time is `FOREVER`."""
    text = str(value).strip().lower()
    if text == "forever":
        return FOREVER
    unsigned = text.removeprefix("-")
    if re.fullmatch(r"[0-9]{1,20}(\.[0-9]{1,20})?", unsigned):
        seconds = float(unsigned)
    elif re.fullmatch(f"(?:{_DURATION_PART}){{1,4}}", unsigned):
        seconds = sum(float(count) * _SECONDS_IN[unit] for count, unit in re.findall(_DURATION_PART, unsigned))
    else:
        raise ValueError(f"{text[:40]!r} is not a time. Give seconds, a time such as 30m or 2h, or forever.")
    is_negative = seconds and text.startswith("-")
    return FOREVER if is_negative or seconds > _LONGEST_KEEP_ALIVE else seconds


def _secret_reference(value: object) -> str:
    # The message never repeats the value: it may be the secret itself.
    if not isinstance(value, str) or not _SECRET_REFERENCE.fullmatch(value.strip()):
        raise ValueError("Keep the key in an environment variable, and name that here: ${env.LLAMA_API_KEY}.")
    return value.strip()


class ServerConfig(Config):
    """The `server` section of a distribution: where it listens, and who may call it."""

    host: Annotated[Text, AfterValidator(_host)] = Field(
        "127.0.0.1", description="The address to listen on. Any but loopback needs api_key."
    )
    port: Annotated[int, Field(ge=0, le=65535), WHOLE] = Field(
        8321, description="The port to listen on, or 0 for any free one."
    )
    api_key: Annotated[Annotated[str, BeforeValidator(_secret_reference)] | None, OPTIONAL] = Field(
        None, description="The variable that holds the key for clients, written as ${env.NAME}."
    )
    allowed_hosts: Annotated[tuple[Annotated[Text, AfterValidator(_allowed_host)], ...], BeforeValidator(_listed)] = (
        Field((), description="Other names that clients may use for this server, as they do through a proxy.")
    )
    allowed_origins: Annotated[tuple[Annotated[Text, AfterValidator(_origin)], ...], BeforeValidator(_listed)] = Field(
        (), description="Web pages that may call this server, such as https://app.example."
    )
    max_queue: Annotated[int, Field(ge=0, le=2**20), WHOLE] = Field(
        1024, description="The most answers that may wait for a place in the batch."
    )
    keep_alive: Annotated[Annotated[float, BeforeValidator(read_duration)] | None, OPTIONAL] = Field(
        None, description="With several models: how long an idle one stays loaded, such as 30m or forever. Default: 5m."
    )

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    @model_validator(mode="after")
    def _exposure_needs_key(self) -> Self:
        if not self.is_loopback and not self.api_key:
            raise ValueError(
                f"Listening on {self.host} opens the model to the network. "
                "Set api_key to a reference such as ${env.LLAMA_API_KEY} first."
            )
        if ANY in self.allowed_hosts + self.allowed_origins and not self.api_key:
            raise ValueError(f"Allowing {ANY} opens the model to every web page. Name each one, or set api_key first.")
        return self

    @model_serializer(mode="wrap")
    def _without_unused_extras(self, write: SerializerFunctionWrapHandler) -> dict[str, object]:
        """Most servers need none of these, so a saved file has them only when they were changed."""
        extras = ("allowed_hosts", "allowed_origins", "max_queue", "keep_alive")
        unused = {name for name in extras if getattr(self, name) == ServerConfig.model_fields[name].default}
        return {name: value for name, value in write(self).items() if name not in unused}

    @property
    def key_variable(self) -> str | None:
        match = _SECRET_REFERENCE.fullmatch(self.api_key or "")
        return match[1] if match else None

    def read_api_key(self) -> str | None:
        variable = self.key_variable
        if variable and not os.environ.get(variable, "").strip():
            raise BadInputError(f"api_key names {variable}, which is not set.", "Export it, then try again.")
        return os.environ[variable].strip() if variable else None
