"""Running servers: finding a distribution's, measuring it and stopping it."""

import json
import os
import re
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import psutil
from pydantic import TypeAdapter

from llama_wizard import hardware
from llama_wizard.distributions import store
from llama_wizard.distributions.config import Distribution, from_record
from llama_wizard.distributions.file.answers import with_answers
from llama_wizard.distributions.tools import ask, last_line, perform
from llama_wizard.errors import UserError
from llama_wizard.files import read_record, write_record
from llama_wizard.providers.coercion import coerce
from llama_wizard.providers.remote.connection import Call, Endpoint
from llama_wizard.server.config import ServerConfig
from llama_wizard.server.listener import DRAIN_SECONDS

# A built environment may hold an older release than its caller, so these two never change.
JOB_VARIABLE = "LLAMA_WIZARD_JOB"
GUEST_MODULE = "llama_wizard.wizard.guest"
# Holds the key that we make for a server which needs one and has none. It is never written down.
MADE_KEY_VARIABLE = "LLAMA_WIZARD_SERVER_KEY"

SERVE_WORDS = ["-P", "-m", "llama_wizard", "serve"]  # what follows `python` in a front's or a service's command

_STOP_SECONDS = DRAIN_SECONDS + 10
_POLL_SECONDS = 0.05


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def local_url(host: str, port: int) -> str:
    """Where its own machine reaches a server that listens on `host`."""
    return _url({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


def birth_of(pid: int) -> str | None:
    """Tells a process from any other that has had its id. None once it has ended."""
    try:
        if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return None
        if not psutil.LINUX:
            return repr(psutil.Process(pid).create_time())
        # On Linux, psutil's time moves whenever the clock is set.
        ticks = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
    except (psutil.Error, OSError, ValueError):
        return None
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{boot.read_text().strip() if boot.exists() else ''} {ticks}"


def _gpu_bytes(pids: set[int]) -> int | None:
    if not hardware.nvidia_gpus():
        return None
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            users = [user for card in cards for user in pynvml.nvmlDeviceGetComputeRunningProcesses(card)]
            return sum(user.usedGpuMemory or 0 for user in users if user.pid in pids) or None
        finally:
            pynvml.nvmlShutdown()
    return None


@dataclass(frozen=True)
class Origin:
    """The targets and flags that a server was started with, so that it can be started again. Paths are absolute."""

    targets: list[str]
    flags: dict[str, Any]

    @property
    def is_front(self) -> bool:
        return len(self.targets) != 1

    def arguments(self) -> list[str]:
        """For `llama serve`."""
        words = []
        for key, value in self.flags.items():
            flag = key.replace("_", "-")
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                words.append(f"--{flag}={','.join(value) if isinstance(value, list) else value}")
        return [*words, *self.targets]

    @classmethod
    def from_arguments(cls, words: list[str]) -> "Origin":
        """Reads what `arguments` wrote. Each value stays text, as on a command line."""
        flags: dict[str, Any] = {}
        for word in words:
            if word.startswith("--"):
                flag, has_value, value = word[2:].partition("=")
                key = flag if has_value else flag.removeprefix("no-")
                flags[key.replace("-", "_")] = value if has_value else key == flag
        return cls([word for word in words if not word.startswith("--")], flags)


@dataclass(frozen=True)
class Server:
    """A server's process or container, as its record describes it."""

    pid: int  # for a container, that of the engine's client
    birth: str  # from `birth_of`
    host: str
    port: int
    settings: dict[str, Any]  # the distribution, with its flags. A front has only its `server` section.
    container: str | None = None
    engine: list[str] | None = None
    device: str | None = None  # as the loaded model reported it
    origin: Origin | None = None  # the first release recorded none

    @classmethod
    def of_this_process(cls, distribution: Distribution, port: int) -> "Server":
        settings = distribution.model_dump(mode="json")
        return cls(os.getpid(), birth_of(os.getpid()) or "", distribution.server.host, port, settings)

    @property
    def is_front(self) -> bool:
        return self.origin is not None and self.origin.is_front

    @property
    def key_variable(self) -> str | None:
        return ServerConfig(api_key=self.settings["server"]["api_key"]).key_variable

    @property
    def url(self) -> str:
        return _url(self.host, self.port)

    @property
    def local_url(self) -> str:
        return local_url(self.host, self.port)

    def _inspect(self, template: str) -> Any:
        answer = ask(
            *self.engine or (), "container", "inspect", "--format", f"{{{{json {template}}}}}", str(self.container)
        )
        return None if answer.returncode else json.loads(answer.stdout)

    def _process(self) -> psutil.Process | None:
        with suppress(psutil.Error, ValueError):
            process = psutil.Process(self.pid)  # psutil refuses to signal a later process that reuses the id
            if birth_of(self.pid) == self.birth:
                return process
        return None

    def is_alive(self) -> bool:
        return self._process() is not None or bool(self.container and self._inspect(".State.Running"))

    def state(self) -> Literal["starting", "ready", "failing"]:
        """A server that is loading holds its port, but does not answer yet."""
        try:
            Call(Endpoint(self.local_url)).get(f"{self.local_url}/health", 10 if self.device else 1)
        except UserError:
            return "failing" if self.device else "starting"
        return "ready"

    def made_key(self) -> str | None:
        variables = (
            dict(line.partition("=")[::2] for line in self._inspect(".Config.Env") or ()) if self.container else {}
        )
        return variables.get(MADE_KEY_VARIABLE)

    def api_key(self) -> str | None:
        return self.made_key() or ServerConfig(api_key=self.settings["server"]["api_key"]).read_api_key()

    def model_pid(self) -> int | None:
        """None for a container inside a virtual machine."""
        if not self.container:
            return self.pid
        with suppress(psutil.Error, TypeError, ValueError):
            pid = int(self._inspect(".State.Pid"))
            if any("llama_wizard" in word for word in psutil.Process(pid).cmdline()):
                return pid
        return None

    def memory(self) -> tuple[int | None, int | None]:
        """Resident bytes, and bytes on GPUs."""
        if pid := self.model_pid():
            with suppress(psutil.Error):
                family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
                return sum(each.memory_info().rss for each in family), _gpu_bytes({each.pid for each in family})
        status = ask(*self.engine, "exec", str(self.container), "cat", "/proc/1/status").stdout if self.engine else ""
        match = re.search(r"VmRSS:\s*(\d+) kB", status)
        return int(match[1]) * 1024 if match else None, None

    def report(self) -> dict[str, Any]:
        """What `llama ps` shows of a server of one model."""
        resident, on_gpus = self.memory()
        return {
            "model": self.settings["provider"]["model"],
            "environment": self.settings["environment"]["type"],
            "device": self.device,
            "memory_bytes": resident,
            "gpu_memory_bytes": on_gpus,
            "pid": self.model_pid(),
            "container": self.container,
        }

    def _wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._process() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return self._process() is None

    def stop(self) -> None:
        """Asks it to end, so that answers in progress can finish, and kills it if it does not."""
        if self.engine and self.container:
            answer = perform(*self.engine, "stop", "-t", str(_STOP_SECONDS), self.container)
            if answer.returncode and self._inspect(".State.Running"):
                raise UserError(f"Can't stop the container {self.container}: {last_line(answer.stderr)}")
            self._wait(0 if answer.returncode else _STOP_SECONDS)  # its client removes it
        for send in (psutil.Process.terminate, psutil.Process.kill):
            if process := self._process():
                try:
                    send(process)
                except psutil.AccessDenied:
                    raise UserError(f"Process {self.pid} belongs to another user.", "Stop it as that user.") from None
                except psutil.NoSuchProcess:
                    break
                self._wait(_STOP_SECONDS)
        if self.engine and self.container:
            perform(*self.engine, "rm", "--force", self.container)


_SERVER = TypeAdapter(Server)


def record(name: str, server: Server) -> None:
    for path in store.server_records(name):
        write_record(path, {"folder": str(store.folder_of(name).resolve()), "server": asdict(server)})


def _read(path: Path) -> tuple[str, Server] | None:
    """The folder that a record was written for, and its server. None if it is absent or damaged."""
    fields = read_record(path)
    with suppress(ValueError, TypeError, KeyError):
        server = _SERVER.validate_python(fields["server"])
        settings = server.settings
        named = [fields["folder"]]
        if not server.is_front:
            named += [settings["provider"]["model"], settings["environment"]["type"]]
        if all(isinstance(text, str) for text in named) and "api_key" in settings["server"]:
            return fields["folder"], server
    return None


def _from_serve_command(name: str, process: psutil.Process, origin: Origin) -> Server:
    own = {key: value for key, value in origin.flags.items() if key in ServerConfig.model_fields}
    if not origin.is_front and store.exists(name):
        distribution = with_answers(store.load(name), origin.flags)
        config, settings = distribution.server, distribution.model_dump(mode="json")
    else:
        config = coerce(ServerConfig, own)
        settings = {"server": config.model_dump(mode="json")}
        if not origin.is_front:  # nothing is saved, so its command is all that tells
            settings["provider"] = {"model": origin.targets[0]}
            settings["environment"] = {"type": origin.flags.get("environment", "current")}
    sockets = (each for member in (process, *process.children()) for each in member.net_connections())
    port = config.port or next((each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN), 0)
    return Server(process.pid, birth_of(process.pid) or "", config.host, port, settings, origin=origin)


def _from_process_list(name: str) -> Server | None:
    """Finds a background server that has no usable record: it is the process that writes to the log."""
    log = str((store.folder_of(name) / store.SERVER_LOG).resolve())
    for process in psutil.process_iter(["cmdline"]):
        command = process.info["cmdline"] or []
        is_serve = command[1 : len(SERVE_WORDS) + 1] == SERVE_WORDS
        with suppress(psutil.Error, KeyError, ValueError, UserError):
            if not (is_serve or command[-1:] == [GUEST_MODULE]):
                continue
            if all(file.path != log for file in process.open_files()):
                continue
            if is_serve:
                return _from_serve_command(name, process, Origin.from_arguments(command[len(SERVE_WORDS) + 1 :]))
            if not (served := from_record(json.loads(process.environ()[JOB_VARIABLE])["distribution"])):
                continue
            birth = birth_of(process.pid) or ""
            server = Server(process.pid, birth, served.server.host, served.server.port, served.model_dump(mode="json"))
            if "--name" not in command:
                return server
            container = command[command.index("--name") + 1]
            return replace(server, container=container, engine=command[: command.index("run")])
    return None


def recorded(name: str) -> Server | None:
    """It may have ended since. A copy of a distribution's folder has no claim to the original's server."""
    if not store.has_server_record(name):
        return None
    readable = [found for path in store.server_records(name) if (found := _read(path))]
    if not readable:
        return _from_process_list(name)
    ours = [server for folder, server in readable if folder == str(store.folder_of(name).resolve())]
    running = (server for server in ours if birth_of(server.pid) == server.birth)
    return next(running, ours[0] if ours else None)


def find(name: str) -> Server | None:
    server = recorded(name)
    return server if server and server.is_alive() else None


def forget(name: str, server: Server) -> None:
    """Removes the records, unless another server has been started since."""
    with store.locked(name, purpose="server"):
        known = find(name)
        if not known or (known.pid, known.birth) == (server.pid, server.birth):
            for path in store.server_records(name):
                path.unlink(missing_ok=True)
            with suppress(OSError):  # it is empty if it was made only for the record
                store.folder_of(name).rmdir()


def wait_for(name: str) -> Server | None:
    """Waits until a server that is starting is ready. None if it ends instead."""
    while (server := find(name)) and server.state() == "starting":
        time.sleep(10 * _POLL_SECONDS)
    return server
