"""The command that points another program at our server."""

from typing import Annotated

import typer

from llama_wizard.wizard import completion
from llama_wizard.wizard.flags import Commands


def connect(
    tool: Annotated[str, typer.Argument(help="codex, claude, opencode, continue or open-webui.")],
    target: Annotated[
        str | None, typer.Argument(help="The distribution or model to use.", autocompletion=completion.targets)
    ] = None,
) -> None:
    """Print the settings that make a coding tool or chat page use your models."""
    from llama_wizard.wizard.actions import connecting

    connecting.print_settings(tool, target)


COMMANDS: Commands = {"connect": connect}
