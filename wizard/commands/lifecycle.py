"""Commands for a server in the background."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from llama_wizard.errors import UserError
from llama_wizard.wizard.flags import AsJson, Commands, Flags, Name, with_field_flags

if TYPE_CHECKING:
    from llama_wizard.distributions.run.servers import Server


@with_field_flags
def start(flags: Flags, name: Name) -> None:
    """Serve in the background. Returns once the model is ready."""
    from llama_wizard.distributions import store
    from llama_wizard.distributions.file.answers import with_answers
    from llama_wizard.wizard.actions import serving

    serving.start(with_answers(store.load(name), flags))


def stop(name: Name) -> None:
    """Stop a server, once its answers are finished."""
    from llama_wizard.distributions import store
    from llama_wizard.wizard import output
    from llama_wizard.wizard.actions import serving

    if not store.has_server_record(name):  # a server may outlive its distribution file
        store.require(name)
    output.say(f"Stopped {name}." if serving.stop(name) else f"{name} is not running.")


def logs(
    name: Name, follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the server ends.")] = False
) -> None:
    """Print the log of the latest background server."""
    from llama_wizard.distributions import store
    from llama_wizard.distributions.run import launching, servers
    from llama_wizard.wizard import output

    if not store.has_server_record(name):
        store.require(name)
    log = store.folder_of(name) / store.SERVER_LOG
    if not log.exists():
        raise UserError(f"{name} has never run in the background.", f"`llama start {name}` starts it.")
    server = servers.find(name) if follow else None
    for line in launching.follow(log, lambda: bool(server and server.is_alive())):
        print(output.printable(line), flush=True)


def _describe(name: str, server: "Server") -> dict[str, Any]:
    resident, on_gpus = server.memory()
    return {
        "name": name,
        "state": server.state(),
        "model": server.settings["provider"]["model"],
        "environment": server.settings["environment"]["type"],
        "device": server.device,
        "memory_bytes": resident,
        "gpu_memory_bytes": on_gpus,
        "url": server.url,
        "pid": server.model_pid(),
        "container": server.container,
    }


def _row(report: dict[str, Any]) -> list[str]:
    from llama_wizard.units import format_bytes

    sizes = [(report["memory_bytes"], ""), (report["gpu_memory_bytes"], " on GPU")]
    memory = " + ".join(format_bytes(size) + place for size, place in sizes if size)
    cells = [*(report[key] for key in ("name", "state", "model", "environment", "device")), memory, report["url"]]
    return [cell or "-" for cell in cells]


def ps(as_json: AsJson = False) -> None:
    """List the running servers."""
    from llama_wizard.distributions import store
    from llama_wizard.distributions.run import servers
    from llama_wizard.wizard import output

    reports = []
    for name in store.names_with_server_records():
        if server := servers.find(name):
            reports.append(_describe(name, server))
        elif servers.recorded(name):
            output.warn(f"{name} ended without `llama stop`. `llama logs {name}` may say why.")
    if as_json:
        output.print_json(reports)
    elif reports:
        output.print_table(map(_row, reports), ("NAME", "STATE", "MODEL", "ENVIRONMENT", "DEVICE", "MEMORY", "ADDRESS"))
    else:
        output.say("Nothing is running. `llama start NAME` starts a distribution.")


COMMANDS: Commands = {"start": start, "stop": stop, "ps": ps, "logs": logs}
