"""Commands that make a distribution."""

from typing import Annotated

import typer

from llama_wizard.wizard.flags import Commands, Download, Flags, Name, with_field_flags

AcceptReview = Annotated[bool, typer.Option("--yes", "-y", help="Accept the review screen.")]
Resume = Annotated[
    bool | None,
    typer.Option("--resume/--no-resume", help="Continue an unfinished set-up, or don't, unasked."),
]
Force = Annotated[bool, typer.Option("--force", help="Go on even if it won't fit.")]


@with_field_flags
def setup(
    flags: Flags,
    name: Annotated[str | None, typer.Argument(help="What to call it. By default, after the model.")] = None,
    yes: AcceptReview = False,
    resume: Resume = None,
    download: Download = True,
    force: Force = False,
    purpose: Annotated[
        str | None, typer.Option(help="What it is for, which sets the defaults: chat, agent, team or search.")
    ] = None,
) -> None:
    """Set up a model by answering a few questions."""
    start_wizard(name, flags, yes, resume, download, force, purpose)


@with_field_flags
def configure(
    flags: Flags,
    name: Name,
    yes: AcceptReview = False,
    resume: Resume = None,
    download: Download = True,
    force: Force = False,
) -> None:
    """Answer the questions again, with the saved answers as defaults."""
    from llama_wizard.distributions import store

    store.require(name)
    start_wizard(name, flags, yes, resume, download, force)


def start_wizard(
    name: str | None,
    flags: Flags,
    accept: bool = False,
    resume: bool | None = None,
    download: bool = True,
    force: bool = False,
    purpose: str | None = None,
) -> None:
    from llama_wizard.wizard.prompting.prompters import make_prompter
    from llama_wizard.wizard.setup.flow import run_wizard
    from llama_wizard.wizard.setup.switches import Switches

    run_wizard(
        make_prompter(),
        name,
        flags,
        Switches(accept=accept, resume=resume, download=download, force=force, purpose=purpose),
    )


COMMANDS: Commands = {"setup": setup, "configure": configure}
