"""Starts and stops servers, in the foreground or the background.

The builders are imported only when needed, so that serving from this Python starts sooner.
"""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from llama_wizard.distributions import proofs, store
from llama_wizard.distributions.config import Distribution, from_record
from llama_wizard.distributions.run import servers
from llama_wizard.distributions.run.servers import Server
from llama_wizard.errors import BadInputError, UserError
from llama_wizard.server import listener
from llama_wizard.wizard import output
from llama_wizard.wizard.actions.running import running

if TYPE_CHECKING:
    from llama_wizard.distributions.build.environments import Build


@contextmanager
def _recorded(name: str, server: Server) -> Iterator[None]:
    """Shows a foreground server to `ps`, `run` and `stop`, if it is a saved distribution's only one."""
    with ExitStack() as cleanup:
        try:
            if store.exists(name):
                with store.locked(name, purpose="server"):
                    if not servers.find(name):
                        servers.record(name, server)
                        cleanup.callback(servers.forget, name, server)
        except (OSError, UserError):
            output.warn(f"`llama ps` will not show this server: {store.folder_of(name)} can't be written.")
        yield


def _announce(distribution: Distribution, server: Server) -> None:
    proofs.note_that_it_runs(distribution)
    output.say(f"Serving {distribution.provider.model} at {server.url}/v1")
    if server.container and not distribution.server.api_key:
        output.say(f"A container always needs a key. `llama show {distribution.name} --key` prints this one's.")


def serve_here(distribution: Distribution, is_recorded: bool = True) -> None:
    from llama_wizard.server.app import create_app

    config = distribution.server
    api_key = config.read_api_key()
    with listener.open_port(config.host, config.port) as port, running(distribution, attach=False) as provider:
        server = Server.of_this_process(distribution, port.getsockname()[1])
        app = create_app(provider, distribution.name, api_key, config)

        def announce() -> None:
            if is_recorded:
                loaded = replace(server, device=provider.info.device or "remote")
                record.enter_context(_recorded(distribution.name, loaded))
                proofs.note_that_it_runs(distribution)
            model = provider.info.model.replace("\n", "\\n")  # our parent waits for this as one line
            output.say(f"Serving {model} at {listener.url_of(port)}/v1")

        with ExitStack() as record:
            listener.serve(app, port, announce)


def _prepare(distribution: Distribution) -> "Build | None":
    """The key and the port are checked before anything slow."""
    from llama_wizard.wizard.actions import building

    distribution.server.read_api_key()
    listener.open_port(distribution.server.host, distribution.server.port).close()
    return building.ready_build(distribution)


def serve(distribution: Distribution) -> None:
    if distribution.environment.type == "current":
        serve_here(distribution)
        return
    from llama_wizard.wizard.actions import building

    build = _prepare(distribution)
    assert build
    with (
        building.tied_server(distribution, build, is_private=False) as (launch, _),
        _recorded(distribution.name, launch.server),
    ):
        previous = signal.signal(signal.SIGTERM, lambda *_: launch.server.stop())
        _announce(distribution, launch.server)
        try:
            for line in launch.lines:
                building.echo(line)
        except KeyboardInterrupt:
            launch.server.stop()
            raise
        finally:
            signal.signal(signal.SIGTERM, previous)
    if launch.process.returncode:
        raise launch.failure([])


def _started_already(distribution: Distribution) -> bool:
    name = distribution.name
    if not (server := servers.wait_for(name)):
        return False
    restart = f"Run `llama stop {name}` first."
    if from_record(server.settings) != distribution:
        raise BadInputError(f"{name} is running at {server.url} with other settings.", restart)
    if server.state() != "ready":
        raise UserError(f"{name} is running, but can't generate.", f"See `llama logs {name}`. {restart}")
    output.say(f"{name} is running already, at {server.url}/v1")
    return True


def start(distribution: Distribution) -> None:
    from llama_wizard.distributions.run.launching import Launch
    from llama_wizard.wizard.actions import building

    name = distribution.name
    with store.locked(name, lambda: output.say(f"Waiting for another start of {name}..."), "start"):
        if _started_already(distribution):
            return
        build = _prepare(distribution)
        if build is None:
            building.download(distribution)
        launch = Launch(distribution, build, store.folder_of(name) / store.SERVER_LOG, is_tied=False)
        try:
            servers.record(name, launch.server)  # at once, so that it can be stopped even if we are killed
            launch.wait_until_ready(building.echo).close()
            servers.record(name, launch.server)
        except BaseException:
            launch.close()
            servers.forget(name, launch.server)
            raise
    _announce(distribution, launch.server)


def stop(name: str) -> bool:
    """False if it was not running."""
    server = servers.recorded(name)
    was_running = bool(server and server.is_alive())
    if server:
        server.stop()
        servers.forget(name, server)
    return was_running
