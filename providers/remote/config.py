"""The remote provider's settings."""

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from llama_wizard.addresses import is_loopback
from llama_wizard.providers.coercion import Text
from llama_wizard.providers.keys import KeyReference, read_key
from llama_wizard.providers.protocol import ProviderConfig

OLLAMA_URL = "http://localhost:11434/v1"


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


class RemoteConfig(ProviderConfig):
    """The settings for forwarding to any server with OpenAI's API."""

    type: Literal["remote"] = "remote"
    model: Text = Field(description="The model's name on that server.")
    base_url: Annotated[Text, AfterValidator(_base_url)] = Field(
        OLLAMA_URL, description="The server's address, usually ending in /v1. By default, a local Ollama's."
    )
    api_key: KeyReference = Field(
        None, description="The variable that holds that server's key: ${env.NAME}, or ${env.NAME:=} if it may be unset."
    )

    @property
    def is_loopback(self) -> bool:
        return is_loopback(urlsplit(self.base_url).hostname or "")

    def read_api_key(self) -> str | None:
        return read_key(self.api_key)
