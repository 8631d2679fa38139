"""Takes the port before the model loads, and serves on it afterwards."""

import errno
import gc
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from starlette.types import ASGIApp

from llama_wizard.errors import MachineError, describe_os_error

DRAIN_SECONDS = 30


def open_port(host: str, port: int) -> socket.socket:
    """A listening socket. Connections wait in its queue until the server starts."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # With the protocol named, asyncio turns off Nagle's algorithm, which would delay streamed tokens.
        listener = socket.socket(family, kind, protocol)
        try:
            if os.name == "posix":
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen()
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        cause = describe_os_error(error) if isinstance(error, OSError) else "that is no host name"
        busy = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
        fix = "Stop what is using it, or choose another with `--port`." if busy else "Check `--host` and `--port`."
        raise MachineError(f"Can't listen on port {port} of {host}: {cause}.", fix) from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def collecting_often() -> Iterator[None]:
    """Runs the garbage collector often, since a failed request leaves reference cycles that hold its body.

    Freezing the objects that start-up made keeps each collection short.
    """
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(2000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


def serve(app: ASGIApp, listener: socket.socket, when_ready: Callable[[], None] = lambda: None) -> None:
    """Until SIGTERM or Ctrl-C, after which the requests under way get `DRAIN_SECONDS` to finish."""
    from llama_wizard.server.connections import HttpServer
    from llama_wizard.server.request_log import logging_to_stderr

    server = HttpServer(app, DRAIN_SECONDS)
    # Once it has drained, uvicorn raises the signal again. Being asked to stop is no failure, so we absorb that.
    previous = signal.signal(signal.SIGTERM, server.handle_exit)
    try:
        when_ready()
        with collecting_often(), logging_to_stderr():
            server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, previous)
