"""What each saved distribution is doing, and which of them want the same port."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath

from llama_wizard.distributions import store
from llama_wizard.distributions.config import Distribution
from llama_wizard.errors import UserError
from llama_wizard.providers.quantization import shortest_name
from llama_wizard.wizard import output

STOPPED = "stopped"
ON_DEMAND = "on demand"  # the server of several models loads it for the first request
_EVERY_ADDRESS = {"0.0.0.0", "::"}
_LAST_PORT = 65535


@dataclass(frozen=True)
class SavedState:
    """A distribution, with the port that it answers at now, or else the one in its file."""

    distribution: Distribution
    state: str
    port: int
    is_shared: bool = False  # the port is that of the server of several models

    @property
    def name(self) -> str:
        return self.distribution.name

    @property
    def shown_port(self) -> str:
        return str(self.port or "any")

    @property
    def short_model(self) -> str:
        """Without its owner on the Hub, or the folders above it."""
        return PurePath(self.distribution.provider.model).name

    @property
    def quantization(self) -> str:
        quantization = getattr(self.distribution.provider, "quantization", None)
        return shortest_name(quantization) if quantization else ""

    @property
    def can_chat(self) -> bool:
        from llama_wizard.providers.engines import task_of

        return not task_of(self.distribution.provider)


def readable_distributions() -> list[Distribution]:
    """Warns of each that can't be read."""
    readable = []
    for name in store.names():
        try:
            readable.append(store.load(name))
        except UserError as error:
            output.warn(f"{name} can't be read. {error}")
    return readable


def _in_front(distributions: list[Distribution]) -> dict[str, SavedState]:
    """The states of those that a running server of several models offers."""
    from llama_wizard.distributions.run import servers
    from llama_wizard.wizard.actions import front_client, offers

    front = servers.find(store.FRONT)
    if not front or not front.origin:
        return {}
    offered = offers.offered(front.origin.targets, front.origin.flags, lambda note: None)
    loaded = {}
    with suppress(UserError):  # without its key, we know only what it offers
        loaded = {report["name"]: report["state"] for report in front_client.loaded_models(front)}
    return {
        each.name: SavedState(each, loaded.get(each.name, ON_DEMAND), front.port, is_shared=True)
        for each in distributions
        if each.name in offered
    }


def _on_its_own(distribution: Distribution) -> SavedState | None:
    if not store.has_server_record(distribution.name):
        return None
    from llama_wizard.distributions.run import servers

    server = servers.find(distribution.name)
    return SavedState(distribution, server.state(), server.port) if server else None


def saved_states() -> list[SavedState]:
    """With no server on record, this imports none of the code that talks to one."""
    distributions = readable_distributions()
    shared = _in_front(distributions) if store.has_server_record(store.FRONT) else {}
    return [
        _on_its_own(each) or shared.get(each.name) or SavedState(each, STOPPED, each.server.port)
        for each in distributions
    ]


def _clash(first: Distribution, second: Distribution) -> bool:
    hosts = {each.server.host.replace("localhost", "127.0.0.1") for each in (first, second)}
    return first.server.port == second.server.port != 0 and (len(hosts) == 1 or bool(hosts & _EVERY_ADDRESS))


def _warn_of(names: list[str], port: int, saved: list[Distribution]) -> None:
    taken = {each.server.port for each in saved}
    free = next((other for other in range(port + 1, _LAST_PORT + 1) if other not in taken), 0)
    output.warn(
        f"{', '.join(names[:-1])} and {names[-1]} have the same port, {port}, so only one can be started at a time. "
        f"`llama configure {names[-1]} --port {free} --yes` moves one, and `llama start` serves them all together."
    )


def warn_of_shared_ports(states: list[SavedState]) -> None:
    """Not for those that the server of several models offers, since their own ports are not in use."""
    saved = [state.distribution for state in states]
    left = [state.distribution for state in states if not state.is_shared]
    while left:
        first = left.pop(0)
        if others := [each for each in left if _clash(first, each)]:
            _warn_of([each.name for each in (first, *others)], first.server.port, saved)
            left = [each for each in left if each not in others]


def warn_if_port_is_shared(distribution: Distribution) -> None:
    """For one that has just been saved."""
    saved = []
    for name in store.names():
        with suppress(UserError):
            saved.append(store.load(name))
    if others := [each.name for each in saved if each.name != distribution.name and _clash(each, distribution)]:
        _warn_of([*others, distribution.name], distribution.server.port, saved)
