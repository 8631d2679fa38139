"""The steps after the answers, shared by the wizard and by `llama install`. None depends on where the provider runs."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from weakref import WeakKeyDictionary

from llama_wizard import hub
from llama_wizard.distributions import store
from llama_wizard.distributions.build import environments, own_package
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.run import servers
from llama_wizard.errors import UserError
from llama_wizard.files import read_record, replacing, write_record
from llama_wizard.providers.protocol import Provider
from llama_wizard.providers.registry import start_provider
from llama_wizard.providers.remote.connection import Endpoint
from llama_wizard.providers.remote.provider import Client
from llama_wizard.wizard import output
from llama_wizard.wizard.actions import building

_servers: WeakKeyDictionary[Provider, servers.Server] = WeakKeyDictionary()


def check(distribution: Distribution) -> None:
    """Refuses what is known not to work. A model that can't be reached yet passes."""
    if distribution.environment.type == "current":
        distribution.provider.check_installed()
    elif not environments.is_up_to_date(distribution):
        environments.builder_for(distribution).check()
    with suppress(hub.ModelUnreachableError):
        distribution.provider.check()


def _is_saved(distribution: Distribution) -> bool:
    with suppress(UserError):
        return store.load(distribution.name) == distribution
    return False


def save(distribution: Distribution) -> None:
    name = distribution.name
    with building.locked(name):
        if _is_saved(distribution):
            output.say(f"Kept {store.path_of(name)}")
            return
        verb = "Updated" if store.exists(name) else "Saved"
        output.say(f"{verb} {store.save(distribution)}")
    if servers.find(name):
        output.warn(f"{name} goes on with its earlier settings until `llama stop {name}` and `llama start {name}`.")


@contextmanager
def keeping_what_worked(name: str) -> Iterator[None]:
    """If an install fails, the saved file comes back, provided that it had generated a token."""
    path, proven = store.path_of(name), None
    with suppress(UserError):
        if read_record(path.with_name(store.PROOF)).get("distribution") == store.load(name).model_dump(mode="json"):
            proven = path.read_bytes()
    try:
        yield
    except BaseException:
        if proven and proven != path.read_bytes():
            with replacing(path) as file:
                file.write(proven)
            output.say(f"{name} keeps its previous settings.")
        raise


def build(distribution: Distribution) -> bool:
    """Makes its environment ready to run. True if that took a build, which has then generated a token."""
    return building.build(distribution) is not None


def _attached(distribution: Distribution) -> Provider | None:
    name, wanted = distribution.name, distribution.model_dump(mode="json")
    if not (server := servers.find(name)):
        return None
    if any(server.settings[part] != wanted[part] for part in ("provider", "environment")):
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
    if provider is None and (built := building.ready_build(distribution)):
        with building.tied_server(distribution, built) as (launch, client):
            _servers[client] = launch.server
            yield client
        return
    if provider is None:
        with output.TerminalReporter() as reporter:
            provider = start_provider(distribution.provider, reporter)
        output.say(provider.info.summary, "dim")
    with closing(provider):
        yield provider


def pid_of(provider: Provider) -> int | None:
    """The process on this machine that holds the model."""
    if provider in _servers:
        return _servers[provider].model_pid()
    return None if isinstance(provider, Client) else os.getpid()


def announce(name: str) -> None:
    output.say(f"The model generates. Chat with `llama run {name}`, or serve it with `llama serve {name}`.", "green")


def prove(provider: Provider, name: str) -> None:
    building.generate_tokens(provider)
    announce(name)


def finish_node(distribution: Distribution) -> None:
    """One node of several can't be tried alone."""
    if not build(distribution):
        building.download(distribution)
    output.say(f"Installed. Run `llama serve {distribution.name} --node-rank N` on every node.", "green")


def finish(distribution: Distribution, force: bool) -> None:
    """Plans, builds and tries a saved distribution, unless just this has been done before."""
    from llama_wizard.wizard.plan.fit import require_fit  # `llama run` has no use for the planner

    if not distribution.provider.starts_alone:
        finish_node(distribution)
        return
    name, path = distribution.name, store.folder_of(distribution.name) / store.PROOF
    proof = {"distribution": distribution.model_dump(mode="json"), "product": own_package.digest()}
    if read_record(path) == proof and environments.is_up_to_date(distribution):
        building.download(distribution)
        output.say(f"{name} is installed already. Nothing to do.", "green")
        return
    require_fit(distribution, force)
    if build(distribution):
        announce(name)
    else:
        with running(distribution) as provider:
            prove(provider, name)
    write_record(path, proof)
