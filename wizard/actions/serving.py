"""Starts and stops servers, in the foreground or the background.

The builders are imported only when needed, so that serving from this Python starts sooner.
"""

import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from llama_wizard.distributions import proofs, store
from llama_wizard.distributions.config import Distribution, from_record, is_name
from llama_wizard.distributions.file.answers import Answers, to_answers
from llama_wizard.distributions.run import servers
from llama_wizard.distributions.run.servers import Origin, Server
from llama_wizard.distributions.targets import resolve_target
from llama_wizard.errors import BadInputError, MachineError, UserError
from llama_wizard.files import expand, is_file
from llama_wizard.model_names import is_local, resolve_model
from llama_wizard.providers.defaults import with_defaults
from llama_wizard.server import listener
from llama_wizard.wizard import output
from llama_wizard.wizard.actions.choosing import target_to_run
from llama_wizard.wizard.actions.running import running
from llama_wizard.wizard.actions.sizing import sized

if TYPE_CHECKING:
    from llama_wizard.distributions.build.environments import Build


_PATH_FLAGS = ("model", "draft_model", "adapter")


def _absolute(word: str) -> str:
    """A file's or a folder's whole path. Any other word stays as it is."""
    if is_file(word):
        return str(expand(word).absolute())
    with suppress(BadInputError):
        if is_local(model := resolve_model(word)):
            return model
    return word


def origin_of(targets: list[str], flags: Answers) -> Origin:
    """In words that mean the same from any folder."""
    words = [target if store.exists(target) else _absolute(target) for target in targets]
    return Origin(words, {key: _absolute(str(value)) if key in _PATH_FLAGS else value for key, value in flags.items()})


def distribution_of(origin: Origin) -> Distribution:
    """For an origin with one target."""
    if "keep_alive" in origin.flags:
        output.warn("A server of one model never unloads it, so --keep-alive has no effect.")
    return target_to_run(origin.targets[0], origin.flags)


@contextmanager
def recorded(name: str, server: Server) -> Iterator[None]:
    """Shows a foreground server to `ps`, `run` and `stop`, if it is the only one of that name."""
    with ExitStack() as cleanup:
        try:
            with store.locked(name, purpose="server"):
                if not servers.find(name):
                    servers.record(name, server)
                    cleanup.callback(servers.forget, name, server)
        except (OSError, UserError):
            output.warn(f"`llama ps` will not show this server: {store.folder_of(name)} can't be written.")
        yield


def _open_port(host: str, port: int) -> socket.socket:
    """If a server of ours holds the port, the error names it."""
    try:
        return listener.open_port(host, port)
    except MachineError as error:
        for name in store.names_with_server_records():
            if (server := servers.find(name)) and (server.host, server.port) == (host, port):
                stop = "llama stop" if name == store.FRONT else f"llama stop {name}"
                fix = f"`{stop}` stops the server that has it. Or choose another with `--port`."
                raise MachineError(error.problem, fix) from error
        raise


def _announce(distribution: Distribution, server: Server) -> None:
    proofs.note_that_it_runs(distribution)
    output.say(f"Serving {distribution.provider.model} at {server.url}/v1")
    if server.container and not distribution.server.api_key:
        output.say(f"A container always needs a key. `llama show {distribution.name} --key` prints this one's.")


def _as_asked(server: Server, distribution: Distribution, origin: Origin) -> Server:
    """Its record holds the settings that were given, without the sizes that we chose."""
    return replace(server, settings=distribution.model_dump(mode="json"), origin=origin)


def serve_here(distribution: Distribution, origin: Origin | None) -> None:
    """With no origin, another process started this one. It has chosen the sizes, and keeps the record."""
    from llama_wizard.server.app import create_app

    config = distribution.server
    api_key = config.read_api_key()
    with (
        _open_port(config.host, config.port) as port,
        running(sized(distribution, serves=True) if origin else distribution, attach=False) as provider,
    ):
        server = Server.of_this_process(distribution, port.getsockname()[1])
        app = create_app(with_defaults(provider, distribution.defaults), distribution.name, api_key, config)

        def announce() -> None:
            if origin:
                loaded = replace(server, device=provider.info.device or "remote", origin=origin)
                record.enter_context(recorded(distribution.name, loaded))
                proofs.note_that_it_runs(distribution)
            model = provider.info.model.replace("\n", "\\n")  # our parent waits for this as one line
            output.say(f"Serving {model} at {listener.url_of(port)}/v1")

        with ExitStack() as record:
            listener.serve(app, port, announce)


def _prepare(distribution: Distribution) -> "Build | None":
    """The key and the port are checked before anything slow."""
    from llama_wizard.wizard.actions import building

    distribution.server.read_api_key()
    _open_port(distribution.server.host, distribution.server.port).close()
    return building.ready_build(distribution)


def _echo_all(lines: Iterator[str]) -> None:
    from llama_wizard.wizard.actions import building

    for line in lines:
        building.echo(line)


def serve(origin: Origin) -> None:
    if origin.is_front:
        from llama_wizard.wizard.actions import front

        with _open_port(*front.address_of(origin)) as port:
            front.serve(origin, port, lambda server: recorded(store.FRONT, server))
        return
    distribution = distribution_of(origin)
    if distribution.environment.type == "current":
        serve_here(distribution, origin)
        return
    from llama_wizard.wizard.actions import building

    build = _prepare(distribution)
    assert build
    with (
        building.tied_server(sized(distribution, serves=True), build, is_private=False) as (launch, _),
        recorded(distribution.name, _as_asked(launch.server, distribution, origin)),
    ):
        previous = signal.signal(signal.SIGTERM, lambda *_: launch.server.stop())
        _announce(distribution, launch.server)
        # In a thread, so that the server never blocks on its output while we wait for it to stop.
        relay = threading.Thread(target=_echo_all, args=(launch.lines,), daemon=True)
        relay.start()
        try:
            while launch.process.poll() is None:
                time.sleep(0.1)
        except KeyboardInterrupt:
            launch.server.stop()
            raise
        finally:
            signal.signal(signal.SIGTERM, previous)
            relay.join(2)  # not for ever: a worker that outlives the server holds the pipe open
    if launch.process.returncode:
        raise launch.failure([])


def _started_already(distribution: Distribution) -> bool:
    name = distribution.name
    if not (server := servers.wait_for(name)):
        return False
    restart = f"Run `llama stop {name}` first, or `llama restart {name}` if you changed its file."
    if from_record(server.settings) != distribution:
        raise BadInputError(f"{name} is running at {server.url} with other settings.", restart)
    if server.state() != "ready":
        raise UserError(f"{name} is running, but can't generate.", f"See `llama logs {name}`. {restart}")
    output.say(f"{name} is running already, at {server.url}/v1")
    return True


def start(origin: Origin) -> None:
    if origin.is_front:
        from llama_wizard.wizard.actions import front

        front.start(origin)
    else:
        _start_one(distribution_of(origin), origin)


def _start_one(distribution: Distribution, origin: Origin) -> None:
    from llama_wizard.distributions.run.launching import Launch
    from llama_wizard.wizard.actions import building

    name = distribution.name
    with store.locked(name, lambda: output.say(f"Waiting for another start of {name}..."), "start"):
        if _started_already(distribution):
            return
        build = _prepare(distribution)
        if build is None:
            building.download(distribution)
        log = store.folder_of(name) / store.SERVER_LOG
        launch = Launch(sized(distribution, serves=True), build, log, is_tied=False)
        try:
            # Recorded at once, so that it can be stopped even if we are killed.
            servers.record(name, _as_asked(launch.server, distribution, origin))
            launch.wait_until_ready(building.echo).close()
            servers.record(name, _as_asked(launch.server, distribution, origin))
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


def _model_called(name: str) -> str | None:
    """The model of the server or the distribution that has this name."""
    if server := servers.recorded(name):
        return str(server.settings["provider"]["model"])
    return store.load(name).provider.model if store.exists(name) else None


def server_name(target: str | None) -> str:
    """The name that a target's server is recorded under. With no target, the front's."""
    if target is None:
        return store.FRONT
    # A server and its log may outlive their distribution file.
    if store.has_server_record(target) or store.exists(target):
        return target
    if is_name(target) and (store.folder_of(target) / store.SERVER_LOG).exists():
        return target
    with suppress(BadInputError):
        meant = resolve_target(target, {}, notify=lambda note: None)
        # Two models can lead to one name. And a server may run a GGUF file that was chosen for its target.
        origin = server.origin if (server := servers.recorded(meant.name)) else None
        if _model_called(meant.name) in (None, meant.provider.model) or (
            origin and _absolute(target) in origin.targets
        ):
            return meant.name
    return store.require(target).parent.name  # raises, with the nearest name


def _origin_in(name: str, server: Server) -> Origin:
    """For a record of the first release, the flags are the settings that differ from the saved ones."""
    if server.origin:
        return server.origin
    saved = to_answers(store.load(name))
    served = from_record(server.settings)
    answers = to_answers(served) if served else {}
    return Origin([name], {key: value for key, value in answers.items() if value not in (None, saved.get(key))})


def restart(name: str, target: str | None) -> None:
    """Starts a server that is not running. One whose settings no longer read is left running."""
    server = servers.recorded(name)
    origin = _origin_in(name, server) if server else origin_of([target] if target else [], {})
    if origin.is_front:
        from llama_wizard.wizard.actions import offers

        offers.server_config(origin.flags).read_api_key()
        offers.offered(origin.targets, origin.flags, lambda note: None, strict=True)
    else:
        resolve_target(origin.targets[0], origin.flags).server.read_api_key()
    stop(name)
    start(origin)
