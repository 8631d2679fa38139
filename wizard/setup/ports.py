"""A port for a new set-up, so that it can be started beside the saved ones."""

from contextlib import suppress
from itertools import count

from llama_wizard.distributions import store
from llama_wizard.errors import UserError

_HIGHEST = 65535


def unclaimed_port(wanted: int) -> int:
    """The first from `wanted` up that no saved distribution has. 0, which takes any free port, stays."""
    claimed = set()
    for name in store.names():
        with suppress(UserError):
            claimed.add(store.load(name).server.port)
    port = next(port for port in count(wanted) if port not in claimed)
    return port if wanted and port <= _HIGHEST else 0
