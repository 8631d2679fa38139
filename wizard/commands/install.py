"""Commands that install a distribution without questions, and export it for another machine."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llama_wizard.errors import BadInputError
from llama_wizard.wizard.flags import Commands, Download, Flags, NewName, Target, Template, with_field_flags

if TYPE_CHECKING:
    from llama_wizard.distributions.config import Distribution


def read_source(file: str | None, template: str | None, flags: Flags) -> "Distribution":
    """A file, a starter, or the name of a saved distribution."""
    from llama_wizard.distributions import store
    from llama_wizard.distributions.file import starters
    from llama_wizard.distributions.file.answers import with_answers
    from llama_wizard.distributions.yaml_file import read_distribution
    from llama_wizard.files import is_file
    from llama_wizard.wizard import output

    if file is None and template is not None:
        return starters.load(template, flags)
    if file is None or template is not None:
        names = ", ".join(starters.descriptions())
        raise BadInputError("Give either a file or `--template`.", f"The templates are: {names}.")
    if store.exists(file) and not is_file(file):
        return with_answers(store.load(file), flags)
    return read_distribution(file, flags, output.say)


@with_field_flags
def install(
    flags: Flags,
    file: Annotated[
        str | None,
        typer.Argument(help="A distribution file, a bundle, - for standard input, or a name to build again."),
    ] = None,
    template: Template = None,
    name: NewName = None,
    download: Download = True,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print what would be run, and change nothing.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Go on even if it won't fit.")] = False,
) -> None:
    """Set up a model from a YAML file, with no questions."""
    from llama_wizard.distributions.build import environments
    from llama_wizard.distributions.export import bundles
    from llama_wizard.wizard import output
    from llama_wizard.wizard.actions import building, choosing, installing
    from llama_wizard.wizard.plan import fit

    flags = flags if name is None else {**flags, "name": name}
    bundle = bundles.Bundle(Path(file)) if file and not template and bundles.is_bundle(file) else None
    distribution = (
        bundle.distribution(flags) if bundle else choosing.with_files_chosen(read_source(file, template, flags))
    )
    if bundle and distribution.environment.type not in ("venv", "current"):
        raise BadInputError("A bundle holds only wheels.", "Use `--environment venv` or `--environment current`.")
    if not bundle:  # a bundle's model can be checked only once it is unpacked
        if download and not dry_run:
            installing.repair(distribution)
        installing.check(distribution)
    if dry_run:
        is_offline = bundle and distribution.environment.type == "venv"
        building.print_plan(distribution, environments.wheelhouse_for(distribution) if is_offline else None)
        return
    with installing.keeping_what_worked(distribution):
        if bundle:
            with output.TerminalReporter() as reporter:
                bundle.unpack(distribution, reporter.progress)
            installing.check(distribution)
        installing.save(distribution)
        if download:
            installing.finish(distribution, force)
        else:  # it may be run later with more memory free, so a shortfall only warns
            fit.require_fit(distribution, force=True)


@with_field_flags
def export(
    flags: Flags,
    target: Target,
    format: Annotated[str, typer.Option(help="docker, conda, bundle or triton.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder or file to write.")],
) -> None:
    """Write a distribution out for another machine."""
    from llama_wizard.distributions.targets import resolve_target
    from llama_wizard.files import expand
    from llama_wizard.providers.coercion import pick
    from llama_wizard.wizard.actions.choosing import with_files_chosen
    from llama_wizard.wizard.actions.exporting import FORMATS

    try:
        write = FORMATS[pick(format, list(FORMATS))]
    except ValueError as error:
        raise BadInputError(f"--format: {error}") from None
    write(with_files_chosen(resolve_target(target, flags)), expand(str(output)))


COMMANDS: Commands = {"install": install, "export": export}
