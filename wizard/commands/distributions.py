"""Commands that read or remove distributions."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from llama_wizard.errors import UserError
from llama_wizard.wizard.commands.install import read_source
from llama_wizard.wizard.flags import AsJson, Commands, Flags, Name, NewName, Template, Yes, with_field_flags

if TYPE_CHECKING:
    from llama_wizard.distributions.config import Distribution
    from llama_wizard.wizard.actions.states import SavedState


def _print(distribution: "Distribution", as_json: bool) -> None:
    from llama_wizard.distributions.yaml_file import to_yaml
    from llama_wizard.wizard import output

    if as_json:
        output.print_json(distribution.model_dump(mode="json"))
    else:
        print(to_yaml(distribution), end="")


@with_field_flags
def validate(
    flags: Flags,
    file: Annotated[str | None, typer.Argument(help="A distribution file, or - for standard input.")] = None,
    template: Template = None,
    name: NewName = None,
    as_json: AsJson = False,
) -> None:
    """Check a distribution file and print it normalised."""
    _print(read_source(file, template, flags if name is None else {**flags, "name": name}), as_json)


def schema(as_json: Annotated[bool, typer.Option("--json", hidden=True)] = False) -> None:
    """Print the JSON Schema of distribution files."""
    from llama_wizard.distributions.config import json_schema
    from llama_wizard.wizard import output

    output.print_json(json_schema(output.warn))


def _print_key(name: str) -> None:
    from llama_wizard.distributions import store
    from llama_wizard.distributions.run import servers

    store.require(name)
    server = servers.find(name)
    if not server or not (key := server.made_key()):
        raise UserError(f"{name} has no key of our making.", "Only a running container without api_key has one.")
    print(key)


def show(
    name: Name,
    as_json: AsJson = False,
    key: Annotated[bool, typer.Option("--key", help="Print the key that was made for its running container.")] = False,
) -> None:
    """Print a distribution."""
    from llama_wizard.distributions import store
    from llama_wizard.distributions.build import environments
    from llama_wizard.wizard import output

    if key:
        _print_key(name)
        return
    distribution = store.load(name)
    _print(distribution, as_json)
    if as_json:
        return
    output.say(str(store.path_of(name)), "dim")
    if distribution.environment.type != "current":
        build = environments.current(name)
        if build:
            output.say(f"Its environment and lock are in {build.folder}", "dim")
        if reason := build.outdated_reason(distribution) if build else "is not built":
            output.warn(f"Its environment {reason}. `llama install {name}` builds it.")


def _print_templates(as_json: bool) -> None:
    from llama_wizard.distributions.file import starters
    from llama_wizard.wizard import output

    rows = starters.descriptions().items()
    if as_json:
        output.print_json([{"name": name, "description": description} for name, description in rows])
    else:
        output.print_table(rows, ("TEMPLATE", "FOR"))


def _print_states(saved: "list[SavedState]") -> None:
    """A narrow window gets short model names, and no environments if none is built."""
    from llama_wizard.wizard import output

    columns: dict[str, list[str]] = {
        "NAME": [each.name for each in saved],
        "MODEL": [each.distribution.provider.model for each in saved],
        "QUANTIZATION": [each.quantization for each in saved],
        "ENVIRONMENT": [each.distribution.environment.type for each in saved],
        "PORT": [each.shown_port for each in saved],
        "STATE": [each.state for each in saved],
    }
    if not output.fits([list(columns), *zip(*columns.values(), strict=True)]):
        columns["MODEL"] = [each.short_model for each in saved]
        if set(columns["ENVIRONMENT"]) == {"current"}:
            del columns["ENVIRONMENT"]
    output.print_table(zip(*columns.values(), strict=True), list(columns))


def list_distributions(
    as_json: AsJson = False,
    templates: Annotated[bool, typer.Option("--templates", help="List the starters for `--template`.")] = False,
) -> None:
    """List the distributions, with their ports and states."""
    from llama_wizard.wizard import output
    from llama_wizard.wizard.actions import states

    if templates:
        _print_templates(as_json)
    elif as_json:
        output.print_json([each.model_dump(mode="json") for each in states.readable_distributions()])
    elif saved := states.saved_states():
        _print_states(saved)
        states.warn_of_shared_ports(saved)
    else:
        output.say("No distributions yet. Run `llama setup` to make one.")


def remove(name: Name, yes: Yes = False) -> None:
    """Remove a distribution and its environment. Its model stays on disk."""
    from llama_wizard.distributions import store
    from llama_wizard.distributions.build import environments
    from llama_wizard.distributions.run import servers
    from llama_wizard.wizard import output
    from llama_wizard.wizard.actions import building, front_client, services, serving
    from llama_wizard.wizard.prompting.prompters import make_prompter
    from llama_wizard.wizard.setup.unfinished import discard_unfinished

    store.require(name)
    is_link = store.folder_of(name).is_symlink()  # its server and builds are another folder's
    question = f"Stop and remove {name}?" if not is_link and servers.find(name) else f"Remove {name}?"
    if not yes and not make_prompter().confirm(question, default=False):
        output.say(f"Kept {name}.")
        return
    with building.locked(name):
        if not is_link:
            services.remove(name)
            serving.stop(name)
            with suppress(UserError):  # without the front's key, the model stays loaded until it is idle
                front_client.unload(name)
            if (store.folder_of(name) / store.BUILD_RECORD).exists():
                output.say(f"Removing the environment of {name}...")
            environments.remove_all(name)
        store.remove(name)
    if store.folder_of(name).exists():
        output.say(f"Kept the files in {store.folder_of(name)} that are not ours.")
    discard_unfinished(name)
    output.say(f"Removed {name}. Its model is still on disk: see `llama models`.")


COMMANDS: Commands = {"list": list_distributions, "show": show, "rm": remove, "validate": validate, "schema": schema}
