"""Starts llama-wizard inside a distribution's environment, and follows it until it serves."""

import json
import os
import re
import secrets
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from llama_wizard.distributions.build import containers
from llama_wizard.distributions.build.environments import Build
from llama_wizard.distributions.build.prefix import python_in
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.environment_config import DockerEnvironment
from llama_wizard.distributions.file.variables import value_of
from llama_wizard.distributions.run import logs
from llama_wizard.distributions.run.servers import (
    GUEST_MODULE,
    JOB_VARIABLE,
    MADE_KEY_VARIABLE,
    SERVE_WORDS,
    Origin,
    Server,
    birth_of,
    local_url,
)
from llama_wizard.errors import BadInputError, MachineError, UserError
from llama_wizard.providers.coercion import Config
from llama_wizard.providers.remote.connection import Endpoint
from llama_wizard.providers.remote.provider import Client
from llama_wizard.server import listener
from llama_wizard.server.config import ServerConfig

# A built environment may hold an older release than its caller, so this line never changes.
_READY = re.compile(r"Serving .* at http\S+/v1")

Job = dict[str, Any]  # "tied", and either "serve" or the options of "bench"

# We read a log line by line, so FORCE_COLOR must not wrap or colour it.
_PLAIN_OUTPUT = {"TTY_COMPATIBLE": "0", "TTY_INTERACTIVE": "0", "FORCE_COLOR": ""}
_LINES_SHOWN = 12


def _changed_fields(config: Config) -> dict[str, Any]:
    """An older llama-wizard would refuse the newer fields, even at their defaults."""
    changed = config.model_dump(mode="json", exclude_defaults=True).keys() | {"type"}
    return {key: value for key, value in config.model_dump(mode="json").items() if key in changed}


@dataclass(frozen=True)
class Invocation:
    """The command that starts llama-wizard in an environment."""

    command: list[str]
    variables: dict[str, str] = field(repr=False)  # secrets travel here, never in the command
    container: str | None = None
    engine: list[str] | None = None

    def spawn(self, is_tied: bool, output: IO[bytes] | int | None) -> "subprocess.Popen[bytes]":
        """A tied process ends when its input closes, so it can't outlive us even if we are killed."""
        return subprocess.Popen(
            self.command,
            stdin=subprocess.PIPE if is_tied else subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT if output else None,
            env={**os.environ, **self.variables, **(_PLAIN_OUTPUT if output else {})},
            start_new_session=True,  # Ctrl-C in a chat stops only the answer
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0) if output else 0,
        )


def _job_variables(distribution: Distribution, job: Job) -> dict[str, str]:
    parts = {"provider": _changed_fields(distribution.provider), "server": _changed_fields(distribution.server)}
    if distribution.defaults:
        parts["defaults"] = distribution.defaults.model_dump(mode="json")
    described = json.dumps({"distribution": {"name": distribution.name, **parts}, **job})
    return {JOB_VARIABLE: described, "PYTHONIOENCODING": "utf-8"}


def in_container(distribution: Distribution, build: Build, job: Job, image: containers.Image) -> Invocation:
    environment, server = distribution.environment, distribution.server
    if not isinstance(environment, DockerEnvironment):  # its settings changed, but the new build failed
        environment = DockerEnvironment(run_args=tuple(build.run_args))
    containers.check(distribution.model_copy(update={"environment": environment}))
    name = f"{image.volume}-{uuid.uuid4().hex[:8]}"
    options = ["--rm", "--name", name, *containers.run_options(image, distribution, build.is_for_gpu)]
    if "serve" in job and not environment.shares_host_network:
        options += ["--publish", containers.published(server.host, server.port)]
        server = server.model_copy(update={"host": containers.ALL_ADDRESSES})
    variables = _job_variables(containers.seen_inside(distribution, server), job)
    variables["LLAMA_HEALTH_URL"] = f"{local_url(server.host, server.port)}/health"
    keys = [key["name"] for key in containers.key_references(distribution)]
    passed = [name for name in keys if name in os.environ or name == MADE_KEY_VARIABLE]
    options += [word for variable in (*variables, *passed) for word in ("--env", variable)]
    options += [*(["--interactive"] if job["tied"] else []), *environment.run_args, "--entrypoint", "python"]
    engine = image.engine.command
    return Invocation([*engine, "run", *options, image.tag, "-m", GUEST_MODULE], variables, name, engine)


def invocation(distribution: Distribution, build: Build | None, job: Job) -> Invocation:
    """With no build, it runs in our own Python."""
    if build and (image := build.image):
        return in_container(distribution, build, job, image)
    # Neither the current folder nor, in a built environment, PYTHONPATH may stand in for its packages.
    python = [str(python_in(build.folder)), "-I", "-X", "utf8"] if build else [sys.executable, "-P"]
    return Invocation([*python, "-m", GUEST_MODULE], _job_variables(distribution, job))


def with_made_key(distribution: Distribution) -> Distribution:
    server = distribution.server.model_copy(update={"api_key": f"${{env.{MADE_KEY_VARIABLE}}}"})
    return distribution.model_copy(update={"server": server})


def _piped_lines(process: "subprocess.Popen[bytes]") -> Iterator[str]:
    assert process.stdout
    with process.stdout:
        for line in process.stdout:
            yield line.decode(errors="replace").rstrip("\r\n")
    process.wait()


class ServerProcess:
    """A server that this process starts, and its output. With no `log`, the caller must go on reading `lines`."""

    def __init__(self, call: Invocation, log: Path | None, is_tied: bool) -> None:
        if log is None:
            self.process = call.spawn(is_tied, subprocess.PIPE)
            self.lines = _piped_lines(self.process)
            return
        if not is_tied:  # it outlives us, so it must rotate its log itself
            call = replace(call, variables=call.variables | {logs.LOG_VARIABLE: str(log)})
        with logs.begin(log) as output:
            self.process = call.spawn(is_tied, output)
        self.lines = logs.follow(log, lambda: self.process.poll() is None)

    def wait_for_ready_line(self, echo: Callable[[str], None]) -> None:
        """Waits for the child's ready line, not for the port, which another program may have taken."""
        held: list[str] = []
        for line in self.lines:
            if _READY.fullmatch(line):
                for each in held:
                    echo(each)
                return
            if held or line.startswith(("Error: ", "Traceback ")):
                held.append(line)
            else:
                echo(line)
        raise self.failure(held)

    def failure(self, lines: list[str]) -> UserError:
        code = self.process.returncode
        kind = {BadInputError.exit_code: BadInputError, MachineError.exit_code: MachineError}.get(code, UserError)
        if lines:
            return kind("\n".join(lines[-_LINES_SHOWN:]).removeprefix("Error: "))
        if code in (-9, 128 + 9):
            return MachineError("The server was killed, as happens when memory runs out.", "See `llama plan`.")
        return UserError(f"The server ended with status {code}.", "Its last output is above.")


def serve_command(origin: Origin) -> list[str]:
    """`llama serve` in our own Python."""
    return [sys.executable, *SERVE_WORDS, *origin.arguments()]


class Launch(ServerProcess):
    """A distribution's server. A private one takes a free port of loopback, and a key that only we know."""

    def __init__(
        self,
        distribution: Distribution,
        build: Build | None,
        log: Path | None,
        *,
        is_tied: bool,
        is_private: bool = False,
        variables: dict[str, str] | None = None,
    ) -> None:
        settings = distribution.model_dump(mode="json")
        config = distribution.server
        if is_private:
            config = ServerConfig(port=0, max_queue=config.max_queue)
        self.key = config.read_api_key()
        with listener.open_port(config.host, config.port) as probe:
            port = probe.getsockname()[1]
        # keep_alive is the front's alone, and an older release would refuse it.
        config = config.model_copy(update={"port": port, "keep_alive": None})
        distribution = distribution.model_copy(update={"server": config})
        added = dict(variables or {})
        if not self.key and (is_private or (build and build.image)):
            self.key = (not is_private and value_of(containers.KEY_VARIABLE)) or secrets.token_urlsafe(32)
            distribution = with_made_key(distribution)
            added[MADE_KEY_VARIABLE] = self.key
        call = invocation(distribution, build, {"serve": True, "tied": is_tied})
        super().__init__(replace(call, variables=call.variables | added), log, is_tied)
        pid = self.process.pid
        self.server = Server(pid, birth_of(pid) or "", config.host, port, settings, call.container, call.engine)

    def wait_until_ready(self, echo: Callable[[str], None]) -> Client:
        self.wait_for_ready_line(echo)
        client = Client(Endpoint(f"{self.server.local_url}/v1", self.key))
        self.server = replace(self.server, device=client.info.device or "remote")
        return client

    def close(self) -> None:
        """Ends it without waiting for answers."""
        if self.process.stdin:
            self.process.stdin.close()
        try:
            self.process.wait(10 if self.process.stdin else 0)
        except subprocess.TimeoutExpired:
            self.server.stop()
            self.process.wait()
