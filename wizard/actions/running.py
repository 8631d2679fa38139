"""Gets a provider for a distribution: its running server, a private server in its environment, or this process.

Builders and clients are imported only when needed, since every `llama run` waits for this module.
"""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from llama_wizard.distributions import store
from llama_wizard.distributions.config import Distribution, from_record
from llama_wizard.providers.defaults import with_defaults
from llama_wizard.providers.protocol import Provider
from llama_wizard.providers.registry import start_provider
from llama_wizard.wizard import output

if TYPE_CHECKING:
    from llama_wizard.distributions.run.servers import Server

_servers: "WeakKeyDictionary[Provider, Server]" = WeakKeyDictionary()


def _answers_alike(first: Distribution, second: Distribution) -> bool:
    return all(getattr(first, part) == getattr(second, part) for part in ("provider", "environment", "defaults"))


def _attached(distribution: Distribution) -> Provider | None:
    name = distribution.name
    if not store.has_server_record(name):
        return None
    from llama_wizard.distributions.run import servers
    from llama_wizard.providers.remote.connection import Endpoint
    from llama_wizard.providers.remote.provider import Client

    if not (server := servers.find(name)):
        return None
    served = from_record(server.settings)
    if not served or not _answers_alike(served, distribution):
        output.warn(f"{name} is running with other settings, so the model is loaded again beside it.")
        return None
    if server.state() == "starting":
        output.say(f"Waiting for {name} to finish starting...")
        if not (server := servers.wait_for(name)):
            return None
    client = Client(Endpoint(f"{server.local_url}/v1", server.api_key()))
    output.say(client.info.summary, "dim")
    output.say(f"Using the running server at {server.url}.", "dim")
    _servers[client] = server
    return client


@contextmanager
def running(distribution: Distribution, attach: bool = True) -> Iterator[Provider]:
    """The distribution's running server if it has one, or else its model, loaded in its environment."""
    provider = _attached(distribution) if attach else None
    if provider is None and distribution.environment.type != "current":
        from llama_wizard.wizard.actions import building

        build = building.ready_build(distribution)
        assert build
        with building.tied_server(distribution, build) as (launch, client):
            _servers[client] = launch.server
            yield client
        return
    if provider is None:
        with output.TerminalReporter() as reporter:
            provider = start_provider(distribution.provider, reporter)
        output.say(provider.info.summary, "dim")
    with closing(provider):
        yield provider


def _from_front(distribution: Distribution) -> Provider | None:
    if not store.has_server_record(store.FRONT):
        return None
    from llama_wizard.wizard.actions import front_client

    return front_client.attach(distribution)


@contextmanager
def ready_to_chat(distribution: Distribution) -> Iterator[Provider]:
    """As `running`, with the distribution's `defaults` and the longest context that fits."""
    from llama_wizard.wizard.actions.sizing import sized

    attached = _attached(distribution) or _from_front(distribution)
    with closing(attached) if attached else running(sized(distribution), attach=False) as provider:
        yield with_defaults(provider, distribution.defaults)


def pid_of(provider: Provider) -> int | None:
    """The process on this machine that holds the model."""
    from llama_wizard.providers.remote.provider import Client

    if provider in _servers:
        return _servers[provider].model_pid()
    return None if isinstance(provider, Client) else os.getpid()
