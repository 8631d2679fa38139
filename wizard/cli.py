"""The `llama` program: its commands, and the one place where failures become exit codes.

Commands import what they need when they run, so that `--help` and the first question are quick.
"""

import atexit
import gc
import io
import os
import sys
from typing import Annotated

import typer

from llama_wizard import __version__
from llama_wizard.errors import MachineError, UserError, describe_os_error
from llama_wizard.wizard.commands import (
    connect,
    distributions,
    home,
    install,
    lifecycle,
    models,
    plan,
    quantize,
    run,
    service,
    setup,
)
from llama_wizard.wizard.flags import Commands, with_options
from llama_wizard.wizard.help_pages import SectionedCommand, SectionedProgram
from llama_wizard.wizard.signals import Termination

INTERRUPTED = 130
DEBUG_VARIABLE = "LLAMA_WIZARD_DEBUG"
# Imports make many objects and little garbage. At the usual 700, collecting is a sixth of the start-up time.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def print_help(
    words: Annotated[list[str] | None, typer.Argument(metavar="[COMMAND]", help="The command to explain.")] = None,
) -> None:
    """List the commands, or explain one."""
    arguments = [*(words or ()), "--help"]
    _dispatch(arguments)


def print_version() -> None:
    """Print the version."""
    print(f"llama-wizard {__version__}")


COMMANDS: Commands = {
    name: command
    for group in (setup, install, plan, run, lifecycle, connect, distributions, quantize, models)
    for name, command in group.COMMANDS.items()
} | {"help": print_help, "version": print_version}


def root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """From nothing to a fast local language model.

    With no command, it shows your set-ups, or starts the wizard if you have none.
    """
    if version:
        print_version()
        raise typer.Exit
    if context.invoked_subcommand is None:
        home.open_home()


def _is_completing() -> bool:
    return any(name.startswith("_") and name.endswith("_COMPLETE") for name in os.environ)


def _program_for(arguments: list[str]) -> typer.Typer:
    """Has only the commands and options that these arguments need, since building them all would delay every start."""
    program = typer.Typer(
        cls=SectionedProgram,
        epilog="`llama help COMMAND` explains a command and its options.",
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    program.callback(invoke_without_command=True)(root)
    is_completing = _is_completing()
    if not is_completing and arguments[0] in COMMANDS:
        program.command(arguments[0], cls=SectionedCommand)(with_options(COMMANDS[arguments[0]], arguments[1:]))
        return program
    only_lists_commands = not is_completing and COMMANDS.keys().isdisjoint(arguments)
    for name, command in COMMANDS.items():
        program.command(name, cls=SectionedCommand)(with_options(command, [] if only_lists_commands else None))
    models_app = typer.Typer(rich_markup_mode=None)
    models_app.callback(invoke_without_command=True)(models.list_models)
    models_app.command("rm")(models.remove_model)
    program.add_typer(models_app, name="models")
    service_app = typer.Typer(rich_markup_mode=None, help="Start a server at login or boot.", no_args_is_help=True)
    for name, command in service.COMMANDS.items():
        words: list[str] | None = None if is_completing or "service" in arguments else []
        service_app.command(name, cls=SectionedCommand)(with_options(command, words))
    program.add_typer(service_app, name="service")
    return program


def _dispatch(arguments: list[str]) -> None:
    """Typer imports pydantic to parse anything, which would double the wait for the wizard's first question."""
    if arguments not in ([], ["setup"]) or _is_completing():
        _program_for(arguments)(arguments)
    elif arguments:
        setup.start_wizard(None, {})
    else:
        home.open_home()


def _as_user_error(error: Exception) -> UserError:
    if isinstance(error, UserError):
        return error
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return MachineError("Memory ran out.", "Choose a smaller model, quantization, max_seq_len or max_batch_size.")
    if isinstance(error, OSError) and error.filename:
        return UserError(f"Can't use {error.filename}: {error.strerror}.", "Check the path and its permissions.")
    if isinstance(error, OSError) and error.errno:
        return UserError(
            f"The system refused a read or a write: {describe_os_error(error)}.",
            "Check the free space, the current folder, and where the output goes.",
        )
    return UserError(
        f"llama-wizard hit a bug of its own: {type(error).__name__}: {error}",
        f"Please report it, with the traceback that {DEBUG_VARIABLE}=1 prints.",
    )


def _prepare_streams() -> None:
    # A closed stream's descriptor would go to the next file that we open. Opening in this order refills 0, 1 and 2.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a model may write what the locale can't
            stream.reconfigure(errors="backslashreplace")


def _flush_results() -> None:
    """Raises a write error while we can still explain it, and keeps Python from repeating it at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _skip_last_collection() -> None:
    """Saves the time of a full garbage collection at exit. Triton would report the frozen objects as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def _run_command() -> None:
    try:
        try:
            _dispatch(sys.argv[1:])
        finally:
            _flush_results()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:  # the reader has all that it wants, as with `| head`
        sys.exit(UserError.exit_code)
    except Exception as error:
        if os.environ.get(DEBUG_VARIABLE):
            raise
        from llama_wizard.wizard import output

        failure = _as_user_error(error)
        output.show_error(failure)
        sys.exit(failure.exit_code)


def main() -> None:
    atexit.register(_skip_last_collection)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # pydantic would search every installed package for plug-ins, which would then see our configs and requests.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    _prepare_streams()
    with Termination() as termination:
        try:
            _run_command()
        finally:
            if termination.exit_code:  # typer would report every interruption as Ctrl-C
                sys.exit(termination.exit_code)
