"""The options that stand for a distribution's fields, shared by every command that takes them.

They arrive as text and are typed by the configs, as any other answer is.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer

from llama_wizard.wizard import completion

FIELDS = {
    "model": "A Hub id, a folder or an alias.",
    "quantization": "auto, fp8, int8, int4, none, bf16, fp16 or fp32.",
    "torch_seed": "Makes sampling repeatable.",
    "max_seq_len": "Most tokens of prompt and answer, such as 8k.",
    "max_batch_size": "Requests answered at once.",
    "device": "auto, cpu, cuda, cuda:N or mps.",
    "kv_cache_dtype": "auto, fp16, bf16 or fp8.",
    "revision": "A Hub branch, tag or commit.",
    "adapter": "A LoRA adapter's Hub id or folder.",
    "trust_remote_code": "Run code from the model's repository.",
    "speculation": "auto or none.",
    "draft_model": "A small model that guesses tokens ahead.",
    "threads": "CPU threads.",
    "tensor_parallel_size": "GPUs, or CPU processes, that share the model.",
    "environment": "Where it runs: current, venv, conda or docker.",
    "provider": "What runs it: reference, remote, ray, vllm or a plug-in.",
    "base_url": "The remote provider's address.",
    "provider_api_key": "A reference to the remote provider's key: '${env.NAME}'.",
    "replicas": "The ray provider's copies of the model.",
    "max_replicas": "How many the ray provider may run under load.",
    "gpus_per_replica": "GPUs for each of the ray provider's copies, such as 1 or 0.5.",
    "address": "The ray provider's cluster: auto or HOST:PORT.",
    "pipeline_parallel_size": "The vllm provider's groups of layers.",
    "node_rank": "This machine's number among the vllm provider's nodes.",
    "host": "The server's address.",
    "port": "The server's port.",
    "api_key": "A reference to the server's key: '${env.NAME}'.",
    "allowed_hosts": "Other names that clients may use for this server, with commas between.",
    "allowed_origins": "Web pages that may call the server, such as https://app.example.",
    "max_queue": "Most answers that may wait for a place.",
}
SWITCHES = ("trust_remote_code",)  # these take no value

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
Name = Annotated[str, typer.Argument(help="A distribution's name.", autocompletion=completion.names)]
NewName = Annotated[str | None, typer.Option("--name", help="Call it this.")]
Template = Annotated[str | None, typer.Option(help="A starter from `llama list --templates`, in place of a file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Download = Annotated[bool, typer.Option("--download/--no-download", help="Download and try the model after saving.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask for confirmation.")]


def _parameter(key: str) -> inspect.Parameter:
    flag = f"--{key.replace('_', '-')}"
    option = typer.Option(flag, help=FIELDS[key], metavar="VALUE", autocompletion=completion.for_field(key))
    annotation: object = Annotated[str | None, option]
    if key in SWITCHES:
        annotation = Annotated[bool | None, typer.Option(f"{flag}/--no-{flag[2:]}", help=FIELDS[key])]
    return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_field_flags(command: Command, only: Iterable[str] = FIELDS) -> Command:
    """Replaces the command's `flags` parameter with an option for each field, and gathers those given."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {key: value for key in only if (value := arguments.pop(key)) is not None}
        command(flags=given, **arguments)

    parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "flags"]
    parameters += map(_parameter, only)
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def with_some_field_flags(*keys: str) -> Callable[[Command], Command]:
    return functools.partial(with_field_flags, only=keys)
