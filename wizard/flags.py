"""The options that stand for a distribution's fields, shared by every command that takes them.

Each typed field of the server and of every provider, plug-ins included, is a flag. Values arrive as text and are
typed by the configs, as any other answer is.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

import typer

from llama_wizard.errors import UserError
from llama_wizard.wizard import completion

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

Command = Callable[..., None]
Commands = dict[str, Command]
Flags = dict[str, object]
Target = Annotated[
    str,
    typer.Argument(
        help="A distribution's name or file, a model alias, a Hub id or a model folder.",
        autocompletion=completion.targets,
    ),
]
Targets = Annotated[
    list[str] | None,
    typer.Argument(
        help="Distributions or models. With none, every distribution and every model on disk is offered.",
        autocompletion=completion.targets,
    ),
]
Name = Annotated[str, typer.Argument(help="A distribution's name.", autocompletion=completion.names)]
ServerName = Annotated[
    str | None,
    typer.Argument(
        help="The target that it was started with. Give none for the server of several models.",
        autocompletion=completion.names,
    ),
]
NewName = Annotated[str | None, typer.Option("--name", help="Call it this.")]
Template = Annotated[str | None, typer.Option(help="A starter from `llama list --templates`, in place of a file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Download = Annotated[bool, typer.Option("--download/--no-download", help="Download and try the model after saving.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask for confirmation.")]


_WHERE = "Where it runs"
# What most people set. The bundled engine's other fields have a section of their own in --help.
_MODEL_FIELDS = ("model", "quantization", "max_seq_len", "max_batch_size", "revision", "adapter", "trust_remote_code")

# The commands that take field flags, each with the only keys that it takes, or None for all.
_KEYS_TAKEN: dict[Command, tuple[str, ...] | None] = {}


def with_field_flags(command: Command) -> Command:
    """Marks a command whose `flags` parameter gathers the field flags that were given."""
    _KEYS_TAKEN[command] = None
    return command


def with_some_field_flags(*keys: str) -> Callable[[Command], Command]:
    def mark(command: Command) -> Command:
        _KEYS_TAKEN[command] = keys
        return command

    return mark


@dataclass(frozen=True)
class FieldFlag:
    key: str  # as in an answer
    help: str
    section: str  # of --help
    is_switch: bool = False  # takes no value, and has a --no- form
    is_list: bool = False  # we split its value at commas


def _flag_of(key: str, field: "FieldInfo", section: str) -> FieldFlag:
    from pydantic import BeforeValidator

    is_optional = type(None) in get_args(field.annotation)
    kind = get_args(field.annotation)[0] if is_optional else field.annotation
    parses_text = any(isinstance(each, BeforeValidator) for each in field.metadata)
    is_list = get_origin(kind) in (list, tuple, set, frozenset) and not parses_text
    description = field.description or ""
    unnamed = [word for word in completion.WORDS.get(key, ()) if word not in description]
    choices = f" One of: {', '.join(completion.WORDS[key])}." if unnamed else ""
    return FieldFlag(key, f"{description}{choices}", section, is_switch=kind is bool, is_list=is_list)


def field_flags() -> Iterator[FieldFlag]:
    """The commonest come first, and a provider's config is imported only when its turn comes."""
    from llama_wizard.distributions.config import Distribution
    from llama_wizard.distributions.file.answers import provider_key
    from llama_wizard.providers.registry import DEFAULT_PROVIDER, PROVIDERS, config_types
    from llama_wizard.server.config import ServerConfig

    seen = {"type"}

    def section_of(provider: str, name: str) -> str:
        if provider != DEFAULT_PROVIDER:
            return f"With --provider {provider}"
        return "Model" if name in _MODEL_FIELDS else "Engine"

    def new_flags_of(provider: str) -> Iterator[FieldFlag]:
        with suppress(UserError):  # a broken plug-in harms only those who choose it
            for name, field in config_types()[provider].model_fields.items():
                if name not in seen:
                    seen.add(name)
                    yield _flag_of(provider_key(name), field, section_of(provider, name))

    yield from new_flags_of(DEFAULT_PROVIDER)
    yield _flag_of("environment", Distribution.model_fields["environment"], _WHERE)
    yield from (_flag_of(name, field, "Server") for name, field in ServerConfig.model_fields.items())
    yield FieldFlag("provider", f"What runs the model: {', '.join(PROVIDERS)}.", _WHERE)
    for provider in PROVIDERS:
        yield from new_flags_of(provider)


def _spellings(flag: FieldFlag, taken: set[str]) -> list[str]:
    """A field named like one of the command's own options, such as a plug-in's `seed`, is --provider-seed."""
    word = flag.key.replace("_", "-")
    if f"--{word}" in taken | {"--help"}:
        word = f"provider-{word}"
    return [f"--{word}", f"--no-{word}"] if flag.is_switch else [f"--{word}"]


def _own_options(parameters: Iterable[inspect.Parameter]) -> set[str]:
    options: set[str] = set()
    for parameter in parameters:
        for info in get_args(parameter.annotation)[1:]:
            if isinstance(info, typer.models.OptionInfo):
                # Inside Annotated, typer keeps an option's first name as its `default`.
                names = [name for name in (info.default, *(info.param_decls or ())) if isinstance(name, str)]
                word = parameter.name.replace("_", "-")
                options.update("/".join(names).split("/") if names else (f"--{word}", f"--no-{word}"))
    return options


def _flags_needed(keys: tuple[str, ...] | None, taken: set[str], words: Sequence[str] | None) -> list[FieldFlag]:
    """Only those that were typed, since loading them all would delay every command.

    Any other option, such as --help or a typo, needs them all.
    """
    offered = (flag for flag in field_flags() if keys is None or flag.key in keys)
    if words is None:
        return list(offered)
    unknown = {word.partition("=")[0] for word in words if word.startswith("-") and word != "-"} - taken
    passed, typed = [], []
    while unknown and (flag := next(offered, None)):
        passed.append(flag)
        if found := unknown.intersection(_spellings(flag, taken)):
            typed.append(flag)
            unknown -= found
    return passed if unknown else typed


def _parameter(flag: FieldFlag, taken: set[str]) -> inspect.Parameter:
    names = "/".join(_spellings(flag, taken))
    annotation: object
    if flag.is_switch:
        annotation = Annotated[bool | None, typer.Option(names, help=flag.help, rich_help_panel=flag.section)]
    else:
        complete = completion.for_field(flag.key)
        option = typer.Option(
            names, help=flag.help, metavar="VALUE", autocompletion=complete, rich_help_panel=flag.section
        )
        annotation = Annotated[str | None, option]
    return inspect.Parameter(f"field_{flag.key}", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_options(command: Command, words: Sequence[str] | None) -> Command:
    """The command as typer must see it to parse `words`: with an option for each field in place of `flags`.

    With None for `words`, it has every option.
    """
    if command not in _KEYS_TAKEN:
        return command
    parameters = [each for each in inspect.signature(command).parameters.values() if each.name != "flags"]
    taken = _own_options(parameters)
    needed = _flags_needed(_KEYS_TAKEN[command], taken, words)

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given: Flags = {}
        for flag in needed:
            if (value := arguments.pop(f"field_{flag.key}")) is not None:
                given[flag.key] = [item.strip() for item in value.split(",") if item.strip()] if flag.is_list else value
        command(flags=given, **arguments)

    parameters += (_parameter(flag, taken) for flag in needed)
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
