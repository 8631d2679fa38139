"""One line in the log for each request. It never holds a prompt or an answer."""

import json
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llama_wizard.generation import Usage

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499  # as nginx logs it
_LONGEST_VALUE = 200
_KEY = "llama_wizard.entry"


@dataclass
class Entry:
    """What the routes tell the log about a request."""

    model: str | None = None
    usage: Usage | None = None
    cause: str | None = None  # why it was refused or ended early
    is_logged_elsewhere: bool = False  # it was forwarded to a process that logs it


def entry_of(scope: Scope) -> Entry:
    entry: Entry = scope.setdefault(_KEY, Entry())
    return entry


def _shown(text: str) -> str:
    """Quoted unless it is one plain word, so that a client can't forge a line or drive the terminal."""
    text = text[:_LONGEST_VALUE]
    return text if re.fullmatch(r"[A-Za-z0-9_.:/-]+", text) else json.dumps(text)


def _line(scope: Scope, entry: Entry, status: int, seconds: float) -> str:
    words = [_shown(scope["method"]), _shown(scope["path"]), str(status)]
    if entry.model:
        words.append(f"model={_shown(entry.model)}")
    if usage := entry.usage:
        words.append(f"prompt={usage.prompt_tokens} cached={usage.cached_tokens} generated={usage.completion_tokens}")
    words.append(f"time={seconds:.3f}s")
    if entry.cause:
        words.append(f"cause={_shown(entry.cause)}")
    return " ".join(words)


class RequestLog:
    """Middleware that logs each request as it ends. Those to `polled` paths are logged only if they fail."""

    def __init__(self, app: ASGIApp, polled: tuple[str, ...]) -> None:
        self._app = app
        self._polled = polled

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        entry = entry_of(scope)
        status = CLIENT_LEFT

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            is_routine = status == 200 and scope["path"] in self._polled
            if not (is_routine or entry.is_logged_elsewhere):
                logger.info("%s", _line(scope, entry, status, time.perf_counter() - started))


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Shows all of the server's messages, each after the time."""
    servers = logging.getLogger(__package__)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    servers.addHandler(handler)
    servers.setLevel(logging.INFO)
    servers.propagate = False
    try:
        yield
    finally:
        servers.removeHandler(handler)
        servers.setLevel(logging.NOTSET)
        servers.propagate = True
