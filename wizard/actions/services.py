"""Installs, restarts and removes a server's service."""

import os
import re
import sys
import time

from llama_wizard.distributions import store
from llama_wizard.distributions.build import containers
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.run import logs, servers, services
from llama_wizard.distributions.run.launching import serve_command
from llama_wizard.distributions.run.servers import Origin
from llama_wizard.errors import BadInputError, MachineError, UserError
from llama_wizard.files import home
from llama_wizard.server import listener
from llama_wizard.server.config import ServerConfig
from llama_wizard.wizard import output
from llama_wizard.wizard.actions import building, front, offers, serving

# A service gets none of the shell's variables. These are copied by name, since any other might hold a secret.
_COPIED = (
    *("PATH", "LD_LIBRARY_PATH", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE"),
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION"),
    *("LLAMA_WIZARD_CPU_KERNEL", "LLAMA_WIZARD_GPU_KERNEL"),
    *("HUGGINGFACE_HUB_CACHE", "DOCKER_HOST", "DOCKER_CONTEXT"),
)
_PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.1


def _copied_variables() -> dict[str, str]:
    variables = {variable: os.environ[variable] for variable in _COPIED if variable in os.environ}
    if re.search(r"://.*:.*@", variables.get("DOCKER_HOST", "")):
        del variables["DOCKER_HOST"]
        output.warn(f"DOCKER_HOST holds a password, so it is not copied. Set it in {services.keys_file()}.")
    return variables


def _require_keys(config: ServerConfig, distributions: list[Distribution]) -> None:
    """The user's file must set every variable that the server's key or a provider's names."""
    needed = {config.key_variable} if config.key_variable else set()
    for distribution in distributions:
        references = containers.key_references(distribution.model_copy(update={"server": ServerConfig()}))
        needed |= {key["name"] for key in references if not key["form"]}
    path = services.keys_file()
    text = path.read_text("utf-8") if path.exists() else ""
    for variable in sorted(needed):
        if not re.search(rf"^{variable}=\S", text, re.MULTILINE):
            raise BadInputError(
                f"A service can't see {variable} in your shell, and we never write a key to a file.",
                f"Put the line {variable}=YOUR_KEY in {path}, let only you read it (`chmod 600`), and try again.",
            )


def restart(name: str) -> None:
    """Returns once the server is ready, or once it is clear that it will take long."""
    log = store.folder_of(name) / store.SERVER_LOG
    serving.stop(name)  # one that the service did not start would hold the port
    logs.begin(log).close()
    services.service_of(name).restart()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    logs_command = "llama logs" if name == store.FRONT else f"llama logs {name}"
    while not (server := servers.find(name)):
        _, has_failed, failure = f"\n{log.read_text('utf-8', 'replace')}".partition("\nError: ")
        if has_failed:
            raise UserError(f"The service is installed, but did not start: {failure.strip()}", f"See `{logs_command}`.")
        if time.monotonic() > deadline:
            output.say(f"The service is not ready yet. `{logs_command}` shows how far it is.")
            return
        time.sleep(_POLL_SECONDS)
    output.say(f"Serving at {server.url}/v1")


def install(origin: Origin) -> None:
    if os.name != "posix":
        raise MachineError("A service needs systemd or launchd.", "Run `llama start` from the Task Scheduler.")
    if origin.is_front:
        name = store.FRONT
        config = offers.server_config(origin.flags)
        named = offers.offered(origin.targets, origin.flags, output.warn, strict=True) if origin.targets else {}
        _require_keys(config, list(named.values()))
        front.prepare(origin)
    else:
        distribution = serving.distribution_of(origin)
        name = distribution.name
        config = distribution.server
        _require_keys(config, [distribution])
        if not building.ready_build(distribution):
            building.download(distribution)
    if not servers.find(name):
        listener.open_port(config.host, config.port).close()
    variables = _copied_variables()
    variables["LLAMA_WIZARD_HOME"] = str(home())
    variables[logs.LOG_VARIABLE] = str(store.folder_of(name) / store.SERVER_LOG)
    keys = services.keys_file() if services.keys_file().exists() else None
    service = services.service_of(name)
    service.install(services.Program(serve_command(origin), variables, keys))
    output.say(f"Installed {service.path}. It starts when you log in, and again if it fails.")
    if sys.platform == "linux":
        output.say("To start it at boot and keep it after you log out, run `loginctl enable-linger`.")
    restart(name)


def remove(name: str) -> bool:
    """False if there was none."""
    service = services.service_of(name)
    if not service.path.exists():
        return False
    service.remove()
    output.say(f"Removed {service.path}.")
    return True
