"""`llama connect`: finds the server and the model for a tool, and prints its settings."""

import shlex
from contextlib import suppress

from llama_wizard.distributions import store
from llama_wizard.distributions.build.containers import KEY_VARIABLE
from llama_wizard.distributions.config import Distribution, from_record
from llama_wizard.distributions.run import servers
from llama_wizard.distributions.run.servers import Server, local_url
from llama_wizard.errors import BadInputError, UserError
from llama_wizard.providers.coercion import keyword, pick
from llama_wizard.providers.engines import engine_of, task_of
from llama_wizard.providers.reference.planner.facts import look_up
from llama_wizard.server.config import ServerConfig
from llama_wizard.wizard import output
from llama_wizard.wizard.actions import front_client, offers
from llama_wizard.wizard.actions.sizing import sized
from llama_wizard.wizard.actions.tool_settings import ALIASES, TOOLS, ClientTool, Connection


def _tool_called(name: str) -> ClientTool:
    try:
        return TOOLS[pick(name, list(map(keyword, TOOLS)), ALIASES).replace("_", "-")]
    except ValueError:
        raise BadInputError(f"There are no settings for {name!r}.", f"Choose one of: {', '.join(TOOLS)}.") from None


def _planned_context(distribution: Distribution) -> int | None:
    if config := engine_of(sized(distribution).provider):
        with suppress(UserError):
            return config.length_for(look_up(config.model, config.revision).spec)
    return getattr(distribution.provider, "max_seq_len", None)


def _to_running(server: Server, name: str, distribution: Distribution) -> Connection:
    """Only a loaded model's context is certain."""
    context = None
    with suppress(UserError):
        cards = (card for card in front_client.cards(server) if card["id"] == name or not server.is_front)
        context = next((card["max_model_len"] for card in cards), None)
    if server.container and not server.key_variable:
        output.say(f"Its container has a key of our making: `export {KEY_VARIABLE}=$(llama show {name} --key)`.")
    variable = server.key_variable or (KEY_VARIABLE if server.container else None)
    return Connection(server.local_url, name, context or _planned_context(distribution), variable)


def _to_stopped(name: str, distribution: Distribution, target: str | None) -> Connection:
    config = distribution.server if target else ServerConfig()
    command = shlex.join(["llama", "start", *filter(None, [target])])
    if not config.port:
        raise BadInputError(f"{name} takes any free port, so it has no address yet.", f"Run `{command}` first.")
    output.warn(f"No server offers {name} yet. `{command}` starts one at this address.")
    is_container = target and distribution.environment.type == "docker"
    variable = config.key_variable or (KEY_VARIABLE if is_container else None)
    return Connection(local_url(config.host, config.port), name, _planned_context(distribution), variable)


def _generating(choices: dict[str, Distribution]) -> dict[str, Distribution]:
    return {name: each for name, each in choices.items() if not task_of(each.provider)}


def _connection(target: str | None) -> Connection:
    """A target's own server comes before the front. With no target, the front comes first."""
    running = {name: server for name in store.names_with_server_records() if (server := servers.find(name))}
    front = running.pop(store.FRONT, None)
    shared = (
        offers.offered(front.origin.targets, front.origin.flags, lambda note: None) if front and front.origin else {}
    )
    if target:
        name, distribution = offers.named(target, {})
        if task := task_of(distribution.provider):
            raise BadInputError(f"{name} is a model to {task} with.", "Name one that generates text.")
        choices = {name: distribution}
    else:
        alone = {name: served for name, server in running.items() if (served := from_record(server.settings))}
        choices = _generating(shared) or _generating(alone) or _generating(offers.offered([], {}, output.warn))
    if not choices:
        advice = "Name one after the tool, or get one with `llama setup` or `llama pull MODEL`."
        raise BadInputError("No model that generates text is on offer.", advice)
    name, distribution = next(iter(choices.items()))
    if len(choices) > 1:
        output.say(f"These settings are for {name}, the first of {len(choices)} models. Name another after the tool.")
    if distribution.name in running and (target or name not in shared):
        return _to_running(running[distribution.name], name, distribution)
    if front and name in shared:
        return _to_running(front, name, shared[name])
    return _to_stopped(name, distribution, target)


def print_settings(tool_name: str, target: str | None) -> None:
    """Only the settings go to standard output, so that they can be redirected."""
    tool = _tool_called(tool_name)
    connection = _connection(target)
    output.say(tool.place)
    if connection.key_variable:
        output.say(f"The server needs its key. {tool.key_advice.format(connection.key_variable)}")
    print(tool.settings(connection))
    if connection.context is None:
        output.say(f"The context of {connection.model} is not known. {tool.title} wants {tool.least_context} tokens.")
    elif connection.context < tool.least_context:
        output.warn(
            f"{connection.model} has a context of {connection.context} tokens, and {tool.title} wants at least "
            f"{tool.least_context}. Raise max_seq_len if `llama plan` allows it, or choose another model."
        )
