"""Commands for a server in the background."""

from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llama_wizard.errors import UserError
from llama_wizard.wizard.flags import AsJson, Commands, Flags, ServerName, Targets, with_field_flags

if TYPE_CHECKING:
    from llama_wizard.distributions.run.servers import Server

_FRONT = "The server of several models"
_HEADERS = ("NAME", "STATE", "MODEL", "ENVIRONMENT", "DEVICE", "MEMORY", "ADDRESS", "UNTIL")


def _command(verb: str, name: str | None) -> str:
    return f"`llama {verb} {name}`" if name else f"`llama {verb}`"


@with_field_flags
def start(flags: Flags, targets: Targets = None) -> None:
    """Serve in the background: one model, several, or with no target all that you have."""
    from llama_wizard.wizard.actions import serving

    serving.start(serving.origin_of(targets or [], flags))


def _listed_names(name: str) -> list[str]:
    """What the front may call a model. It lists a download by its Hub id, not by an alias."""
    from llama_wizard.distributions import store
    from llama_wizard.model_names import resolve_model

    bare = name.removesuffix(":latest")
    if not store.exists(bare):
        with suppress(UserError):
            return [bare, resolve_model(bare)]
    return [bare]


def stop(name: ServerName = None) -> None:
    """Stop a server once its answers are finished, or unload one model of several."""
    from llama_wizard.distributions import store
    from llama_wizard.wizard import output
    from llama_wizard.wizard.actions import front_client, serving

    if name and not store.has_server_record(name) and front_client.unload(*_listed_names(name)):
        output.say(f"Unloaded {name}.")
    elif serving.stop(found := serving.server_name(name)):
        output.say(f"Stopped {name or _FRONT.lower()}.")
    elif name and (unloaded := front_client.unload(found)):
        output.say(f"Unloaded {unloaded}.")
    else:
        others = "" if name else ", ".join(store.names_with_server_records())
        advice = f" To stop another, name it: {others}." if others else ""
        output.say(f"{name or _FRONT} is not running.{advice}")


def restart(name: ServerName = None) -> None:
    """Stop a server and start it again, with its flags and with its files as they are now."""
    from llama_wizard.distributions.run.services import service_of
    from llama_wizard.wizard.actions import services, serving

    found = serving.server_name(name)
    if service_of(found).path.exists():
        services.restart(found)
    else:
        serving.restart(found, name)


def logs(
    name: ServerName = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the server ends.")] = False,
    tail: Annotated[int | None, typer.Option("--tail", "-n", min=0, help="Print only the last N lines.")] = None,
) -> None:
    """Print the log of the latest background server."""
    from llama_wizard.distributions import store
    from llama_wizard.distributions.run import logs, servers
    from llama_wizard.wizard import output
    from llama_wizard.wizard.actions import serving

    found = serving.server_name(name)
    log = store.folder_of(found) / store.SERVER_LOG
    if not log.exists():
        raise UserError(f"{name or _FRONT} has never run in the background.", f"{_command('start', name)} starts it.")
    server = servers.find(found) if follow else None
    offset = 0 if tail is None else logs.tail_offset(log, tail)
    for line in logs.follow(log, lambda: bool(server and server.is_alive()), offset):
        print(output.printable(line), flush=True)


def _front_reports(server: "Server") -> list[dict[str, Any]]:
    """The front itself, then each model that it has loaded."""
    from llama_wizard.wizard import output
    from llama_wizard.wizard.actions import front_client

    blank = dict.fromkeys(("model", "environment", "device", "memory_bytes", "gpu_memory_bytes", "pid", "container"))
    shared = {"url": server.url, "expires_at": None}
    try:
        loaded = front_client.loaded_models(server)
    except UserError as error:
        output.warn(f"The models that {server.url} has loaded are not shown. {error}")
        loaded = []
    own = {"name": "(several)", "state": server.state(), **blank, **shared, "pid": server.pid}
    return [own, *({**blank, **shared, **report} for report in loaded)]


def _row(report: dict[str, Any]) -> list[str]:
    from llama_wizard.units import format_bytes

    sizes = [(report["memory_bytes"], ""), (report["gpu_memory_bytes"], " on GPU")]
    memory = " + ".join(format_bytes(size) + place for size, place in sizes if size)
    until = "stopped"
    if report["expires_at"]:
        expiry = datetime.fromisoformat(report["expires_at"]).astimezone()
        until = expiry.strftime("%H:%M:%S" if expiry.date() == datetime.now().astimezone().date() else "%Y-%m-%d %H:%M")
    cells = [report[key] for key in ("name", "state", "model", "environment", "device")]
    return [cell or "-" for cell in (*cells, memory, report["url"], report["state"] != "starting" and until)]


def ps(as_json: AsJson = False) -> None:
    """List the running servers and the loaded models."""
    from llama_wizard.distributions import store
    from llama_wizard.distributions.run import servers
    from llama_wizard.wizard import output

    reports = []
    for name in store.names_with_server_records():
        if (server := servers.find(name)) and server.is_front:
            reports += _front_reports(server)
        elif server:
            reports.append(
                {"name": name, "state": server.state(), **server.report(), "url": server.url, "expires_at": None}
            )
        elif servers.recorded(name):
            shown = None if name == store.FRONT else name
            output.warn(f"{shown or _FRONT} ended without `llama stop`. {_command('logs', shown)} may say why.")
    if as_json:
        output.print_json(reports)
    elif reports:
        output.print_table(map(_row, reports), _HEADERS)
    else:
        output.say("Nothing is running. `llama start` serves your models.")


COMMANDS: Commands = {"start": start, "stop": stop, "restart": restart, "ps": ps, "logs": logs}
