"""The set-up with no questions."""

from typing import Annotated

import typer

from llama_wizard.wizard.flags import Commands, Download, Flags, with_field_flags


@with_field_flags
def install(
    flags: Flags,
    file: Annotated[str, typer.Argument(help="A distribution file, or - for standard input.")],
    download: Download = True,
) -> None:
    """Set up a model from a YAML file, with no questions."""
    from llama_wizard.distributions.answers import with_answers
    from llama_wizard.distributions.yaml_file import read_distribution
    from llama_wizard.wizard import installing

    distribution = with_answers(read_distribution(file), flags)
    installing.check(distribution)
    installing.save(distribution)
    if download:
        with installing.running(distribution) as provider:
            installing.prove(provider, distribution.name)


COMMANDS: Commands = {"install": install}
