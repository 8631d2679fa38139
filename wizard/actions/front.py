"""Runs the front, the server of several models, in the foreground or the background."""

import os
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing

from llama_wizard.distributions import store
from llama_wizard.distributions.run import servers
from llama_wizard.distributions.run.launching import Invocation, ServerProcess, serve_command
from llama_wizard.distributions.run.servers import Origin, Server
from llama_wizard.errors import BadInputError, UserError
from llama_wizard.server import listener
from llama_wizard.units import counted
from llama_wizard.wizard import output
from llama_wizard.wizard.actions import building, offers


def address_of(origin: Origin) -> tuple[str, int]:
    config = offers.server_config(origin.flags)
    return config.host, config.port


def prepare(origin: Origin) -> None:
    """Downloads and builds what the targets need, since no request may."""
    from llama_wizard.wizard.actions.hosting import missing_download

    if origin.targets:
        for distribution in offers.offered(origin.targets, origin.flags, output.warn, strict=True).values():
            if not building.ready_build(distribution) and missing_download(distribution):
                building.download(distribution)


def serve(origin: Origin, port: socket.socket, record: Callable[[Server], AbstractContextManager[None]]) -> None:
    from llama_wizard.server.front.app import create_front
    from llama_wizard.wizard.actions.hosting import ThisHost

    config = offers.server_config(origin.flags)
    api_key = config.read_api_key()
    prepare(origin)
    settings = {"server": config.model_dump(mode="json")}
    birth = servers.birth_of(os.getpid()) or ""
    server = Server(os.getpid(), birth, config.host, port.getsockname()[1], settings, origin=origin)
    with ExitStack() as recorded, closing(ThisHost(origin)) as host:
        count = len(host.offers())
        if not count:
            output.warn("There is no model to offer yet. One from `llama pull` or `llama setup` is offered at once.")

        def announce() -> None:
            recorded.enter_context(record(server))
            output.say(f"Serving {counted(count, 'model')} at {listener.url_of(port)}/v1")

        listener.serve(create_front(host, api_key, config), port, announce)


def start(origin: Origin) -> None:
    config = offers.server_config(origin.flags)
    with store.locked(store.FRONT, lambda: output.say("Waiting for another start..."), "start"):
        if running := servers.find(store.FRONT):
            if running.origin != origin:
                problem = f"A server of several models is running at {running.url} with other targets or flags."
                raise BadInputError(problem, "Run `llama stop` first.")
            output.say(f"It is running already, at {running.url}/v1")
            return
        config.read_api_key()
        listener.open_port(config.host, config.port).close()
        prepare(origin)  # here, where progress shows
        call = Invocation(serve_command(origin), {"PYTHONIOENCODING": "utf-8"})
        child = ServerProcess(call, store.folder_of(store.FRONT) / store.SERVER_LOG, is_tied=False)
        try:
            child.wait_for_ready_line(building.echo)
            if not (server := servers.find(store.FRONT)):
                raise UserError(
                    "The server could not record itself.", f"Check that {store.folder_of(store.FRONT)} can be written."
                )
        except BaseException:
            child.process.terminate()
            child.process.wait()
            raise
    output.say(f"Serving {', '.join(origin.targets) or 'all your models'} at {server.url}/v1")
