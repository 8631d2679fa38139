"""Commands that read or remove distributions."""

from typing import TYPE_CHECKING, Annotated

import typer

from llama_wizard.errors import UserError
from llama_wizard.wizard.flags import AsJson, Commands, Flags, Name, Yes, with_field_flags

if TYPE_CHECKING:
    from llama_wizard.distributions.config import Distribution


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
    file: Annotated[str, typer.Argument(help="A distribution file, or - for standard input.")],
    as_json: AsJson = False,
) -> None:
    """Check a distribution file and print it normalised."""
    from llama_wizard.distributions.answers import with_answers
    from llama_wizard.distributions.yaml_file import read_distribution

    _print(with_answers(read_distribution(file), flags), as_json)


def schema(as_json: Annotated[bool, typer.Option("--json", hidden=True)] = False) -> None:
    """Print the JSON Schema of distribution files."""
    from llama_wizard.distributions.config import json_schema
    from llama_wizard.wizard import output

    output.print_json(json_schema())


def show(name: Name, as_json: AsJson = False) -> None:
    """Print a distribution."""
    from llama_wizard.distributions import store
    from llama_wizard.wizard import output

    _print(store.load(name), as_json)
    if not as_json:
        output.say(str(store.path_of(name)), "dim")


def list_distributions(as_json: AsJson = False) -> None:
    """List the distributions."""
    from llama_wizard.distributions import store
    from llama_wizard.providers.quantization import shortest_name
    from llama_wizard.wizard import output

    readable = []
    for name in store.names():
        try:
            readable.append(store.load(name))
        except UserError as error:
            output.warn(f"{name} can't be read. {error}")
    if as_json:
        output.print_json([distribution.model_dump(mode="json") for distribution in readable])
    elif not readable:
        output.say("No distributions yet. Run `llama setup` to make one.")
    else:
        rows = []
        for distribution in readable:
            quantization = getattr(distribution.provider, "quantization", None)
            shown = shortest_name(quantization) if quantization else ""
            rows.append((distribution.name, distribution.provider.model, shown, distribution.environment.type))
        output.print_table(rows, ("NAME", "MODEL", "QUANTIZATION", "ENVIRONMENT"))


def remove(name: Name, yes: Yes = False) -> None:
    """Remove a distribution. Its model stays on disk."""
    from llama_wizard.distributions import store
    from llama_wizard.wizard import output
    from llama_wizard.wizard.prompters import make_prompter
    from llama_wizard.wizard.unfinished import discard_unfinished

    store.require(name)
    if not yes and not make_prompter().confirm(f"Remove {name}?", default=False):
        output.say(f"Kept {name}.")
        return
    store.remove(name)
    discard_unfinished(name)
    output.say(f"Removed {name}. Its model is still on disk: see `llama models`.")


COMMANDS: Commands = {"list": list_distributions, "show": show, "rm": remove, "validate": validate, "schema": schema}
