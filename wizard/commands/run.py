"""Commands that run a model."""

import select
import sys
from contextlib import suppress
from typing import Annotated

import typer

from llama_wizard.errors import BadInputError
from llama_wizard.wizard.flags import AsJson, Commands, Flags, Target, Targets, with_field_flags

_PATIENCE_SECONDS = 3


def _piped_text() -> str:
    from llama_wizard.wizard import output

    if sys.stdin.isatty():
        return ""
    with suppress(OSError, ValueError):  # Windows can't wait on a pipe
        if not select.select([sys.stdin], [], [], _PATIENCE_SECONDS)[0]:
            output.say("Waiting for standard input to end. If there is none, add `< /dev/null`.", "dim")
    raw = sys.stdin.buffer.read()
    try:
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError as error:
        raise BadInputError(
            "Standard input is not UTF-8 text.", "Convert it first, as with `iconv -t UTF-8`."
        ) from error


@with_field_flags
def run(
    flags: Flags,
    target: Target,
    prompt: Annotated[str | None, typer.Argument(help="Answer this and stop. Piped input follows it.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 always takes the likeliest token.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes each answer repeatable.")] = None,
) -> None:
    """Chat, or answer one prompt."""
    from llama_wizard.distributions import proofs
    from llama_wizard.distributions.targets import resolve_target
    from llama_wizard.generation import Message, Sampling
    from llama_wizard.providers.embeddings import wrong_task
    from llama_wizard.wizard.actions.running import ready_to_chat
    from llama_wizard.wizard.chat.answers import opening, stream_answer

    sampling = Sampling(temperature=temperature, max_tokens=max_tokens, seed=seed)
    distribution = resolve_target(target, flags)
    is_chat = prompt is None and sys.stdin.isatty()
    text = "\n\n".join(filter(None, (prompt, _piped_text())))
    if not is_chat and not text.strip():
        raise BadInputError("The prompt is empty.", "Give one as an argument or on standard input.")
    if any("\ud800" <= character <= "\udfff" for character in text + (system or "")):
        raise BadInputError("The prompt is not valid Unicode.", "Give it in the encoding of this terminal.")
    with ready_to_chat(distribution) as provider:
        proofs.note_that_it_runs(distribution)
        if provider.info.task:
            raise wrong_task(provider.info, "chat")
        if is_chat:
            from llama_wizard.wizard.chat import converse

            converse(provider, sampling, system)
        else:
            stream_answer(provider, [*opening(provider, system), Message("user", text)], sampling, [])


@with_field_flags
def serve(flags: Flags, targets: Targets = None) -> None:
    """Serve in the foreground: one model, several, or with no target all that you have."""
    from llama_wizard.distributions.run import logs
    from llama_wizard.wizard.actions import serving

    logs.take_over()
    serving.serve(serving.origin_of(targets or [], flags))


@with_field_flags
def bench(
    flags: Flags,
    target: Target,
    rounds: Annotated[int, typer.Option(min=1, help="Speeds are medians of this many runs.")] = 3,
    quality: Annotated[bool, typer.Option(help="Compare with the unquantized model, loading that too.")] = True,
    as_json: AsJson = False,
) -> None:
    """Measure speed, memory and accuracy on this machine."""
    from llama_wizard.distributions.targets import resolve_target
    from llama_wizard.wizard.actions.benchmark import run_benchmark

    run_benchmark(resolve_target(target, flags), rounds, quality, as_json)


COMMANDS: Commands = {"run": run, "serve": serve, "bench": bench}
