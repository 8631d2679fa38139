"""The options that stand for a distribution's fields, shared by every command that takes them.

They arrive as text and are typed by the configs, as any other answer is.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

_FIELDS = {
    "model": "A Hub id, a folder or an alias.",
    "quantization": "auto, fp8, int8, int4, none, bf16, fp16 or fp32.",
    "torch_seed": "Makes sampling repeatable.",
    "max_seq_len": "Most tokens of prompt and answer, such as 8k.",
    "max_batch_size": "Requests answered at once.",
    "device": "auto, cpu, cuda, cuda:N or mps.",
    "kv_cache_dtype": "auto, fp16, bf16 or fp8.",
    "revision": "A Hub branch, tag or commit.",
    "speculation": "auto or none.",
    "draft_model": "A small model that guesses tokens ahead.",
    "threads": "CPU threads.",
    "environment": "Where it runs: current.",
    "provider": "What runs it: reference.",
    "host": "The server's address.",
    "port": "The server's port.",
    "api_key": "A reference to the server's key: '${env.NAME}'.",
}

Commands = dict[str, Callable[..., None]]
Flags = dict[str, object]
Target = Annotated[
    str, typer.Argument(help="A distribution's name or file, a model alias, a Hub id or a model folder.")
]
Name = Annotated[str, typer.Argument(help="A distribution's name.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Download = Annotated[bool, typer.Option("--download/--no-download", help="Download and try the model after saving.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask for confirmation.")]


def with_field_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces the command's `flags` parameter with an option for each field, and gathers those given."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {key: value for key in _FIELDS if (value := arguments.pop(key)) is not None}
        command(flags=given, **arguments)

    parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "flags"]
    for key, help in _FIELDS.items():
        option = typer.Option(f"--{key.replace('_', '-')}", help=help, metavar="VALUE")
        annotation = Annotated[str | None, option]
        parameters.append(inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
