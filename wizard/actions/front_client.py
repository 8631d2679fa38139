"""What other commands ask of a running front."""

from dataclasses import replace

from llama_wizard.distributions import store
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.run import servers
from llama_wizard.distributions.run.servers import Server
from llama_wizard.errors import UserError
from llama_wizard.generation import Json
from llama_wizard.providers.protocol import Provider
from llama_wizard.providers.remote.connection import Call, Endpoint
from llama_wizard.providers.remote.provider import Client
from llama_wizard.wizard import output
from llama_wizard.wizard.actions.offers import digest_of


def _endpoint(server: Server) -> Endpoint:
    return Endpoint(server.local_url, server.api_key())


def _get(server: Server, route: str) -> object:
    return Call(_endpoint(server)).get(server.local_url + route, timeout=60)


def cards(server: Server) -> list[Json]:
    """Its listing of models. A server of one model has one too."""
    listing = _get(server, "/v1/models")
    return listing["data"] if isinstance(listing, dict) else []


def loaded_models(server: Server) -> list[Json]:
    reports = _get(server, "/v1/processes")
    return reports if isinstance(reports, list) else []


def _load(server: Server, body: Json) -> None:
    """By Ollama's request with no prompt. Its reply holds no events, so this only waits for it."""
    list(Call(_endpoint(server)).events("/api/generate", body))


def unload(*names: str) -> str | None:
    """Unloads the first of these that the front has loaded, and returns its name."""
    if not (server := servers.find(store.FRONT)):
        return None
    loaded = {report["name"] for report in loaded_models(server)}
    if name := next((name for name in names if name in loaded), None):
        _load(server, {"model": name, "keep_alive": 0})
    return name


def attach(distribution: Distribution) -> Provider | None:
    """The front's copy of the model, if it offers one with these settings. The front loads it if need be."""
    from llama_wizard.wizard.actions.hosting import missing_download

    if not (server := servers.find(store.FRONT)) or missing_download(distribution):
        return None
    try:
        offered = cards(server)
    except UserError as error:
        output.warn(f"The server at {server.url} can't be used, so the model is loaded beside it. {error.problem}")
        return None
    alike = [card for card in offered if card["llama_wizard"]["digest"] == digest_of(distribution)]
    if not alike:
        if any(card["llama_wizard"]["name"] == distribution.name for card in offered):
            output.warn(f"{server.url} offers {distribution.name} with other settings, so it is loaded beside it.")
        return None
    card = next((card for card in alike if card["llama_wizard"]["name"] == distribution.name), alike[0])
    output.say(f"Using the running server at {server.url}.", "dim")
    _load(server, {"model": card["id"]})
    summary = next(each["llama_wizard"]["summary"] for each in cards(server) if each["id"] == card["id"])
    client = Client(Endpoint(f"{server.local_url}/v1", server.api_key()), card["id"])
    client.info = replace(client.info, model=distribution.provider.model, summary=summary)
    output.say(summary, "dim")
    return client
