"""The remote provider's settings."""

import ipaddress
import os
import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from llama_wizard.errors import BadInputError
from llama_wizard.providers.coercion import OPTIONAL, Text
from llama_wizard.providers.protocol import ProviderConfig

OLLAMA_URL = "http://localhost:11434/v1"

_KEY_REFERENCE = re.compile(r"\$\{env\.(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?P<optional>:=?)?\}")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _base_url(text: str) -> str:
    # No message repeats the text: an address can hold a password.
    advice = f"Give an address such as {OLLAMA_URL}."
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not re.fullmatch(r"[!-~]+", text):
        raise ValueError(f"This is not an HTTP address. {advice}")
    if url.username is not None or url.query or url.fragment:
        raise ValueError(f"The address may hold no user, password or query: a key belongs in api_key. {advice}")
    path = re.sub(r"(/chat)?/completions$", "", url.path.rstrip("/"))
    return f"{url.scheme}://{url.netloc}{path or '/v1'}"


def _key_reference(value: object) -> str:
    if not isinstance(value, str) or not _KEY_REFERENCE.fullmatch(value.strip()):
        raise ValueError("Keep the key in an environment variable, and name that here: ${env.REMOTE_API_KEY}.")
    return value.strip()


class RemoteConfig(ProviderConfig):
    """Any server with OpenAI's API."""

    type: Literal["remote"] = "remote"
    model: Text = Field(description="The model's name on that server.")
    base_url: Annotated[Text, AfterValidator(_base_url)] = Field(
        OLLAMA_URL, description="The server's address, usually ending in /v1. By default, a local Ollama's."
    )
    api_key: Annotated[Annotated[str, BeforeValidator(_key_reference)] | None, OPTIONAL] = Field(
        None, description="The variable that holds that server's key: ${env.NAME}, or ${env.NAME:=} if it may be unset."
    )

    @property
    def is_loopback(self) -> bool:
        return is_loopback(urlsplit(self.base_url).hostname or "")

    def read_api_key(self) -> str | None:
        if not (match := _KEY_REFERENCE.fullmatch(self.api_key or "")):
            return None
        key = os.environ.get(match["name"], "").strip()
        if not key and not match["optional"]:
            raise BadInputError(f"api_key names {match['name']}, which is not set.", "Export it, then try again.")
        if not (key.isascii() and key.isprintable()):
            raise BadInputError(f"{match['name']} does not hold a key.", "Set it to one line of ASCII text.")
        return key or None
