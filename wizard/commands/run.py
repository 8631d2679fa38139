"""Commands that run a model."""

import select
import sys
from contextlib import suppress
from typing import Annotated

import typer

from llama_wizard.errors import BadInputError
from llama_wizard.wizard import completion
from llama_wizard.wizard.flags import AsJson, Commands, Flags, Target, Targets, with_field_flags

_PATIENCE_SECONDS = 3

Temperature = Annotated[float | None, typer.Option(help="0 always takes the likeliest token.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, help="The longest answer.")]
System = Annotated[str | None, typer.Option(help="A system prompt.")]
Seed = Annotated[int | None, typer.Option(help="Makes each answer repeatable.")]
Think = Annotated[bool | None, typer.Option(help="Whether a model that can think before it answers does so.")]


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


def _require_unicode(text: str) -> None:
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise BadInputError("The prompt is not valid Unicode.", "Give it in the encoding of this terminal.")


@with_field_flags
def run(
    flags: Flags,
    target: Target,
    prompt: Annotated[str | None, typer.Argument(help="Answer this and stop. Piped input follows it.")] = None,
    temperature: Temperature = None,
    max_tokens: MaxTokens = None,
    system: System = None,
    seed: Seed = None,
    think: Think = None,
) -> None:
    """Answer one prompt, or chat if there is none."""
    if prompt is None and sys.stdin.isatty():
        chat(flags, target, temperature, max_tokens, system, seed, think)
        return
    from llama_wizard.generation import Message, Sampling
    from llama_wizard.wizard.actions.choosing import target_to_run
    from llama_wizard.wizard.chat.answers import chat_request, opening, stream_answer
    from llama_wizard.wizard.chat.model import answering
    from llama_wizard.wizard.chat.pictures import note_pictures

    sampling = Sampling(temperature=temperature, max_tokens=max_tokens, seed=seed)
    distribution = target_to_run(target, flags)
    text = "\n\n".join(filter(None, (prompt, _piped_text())))
    if not text.strip():
        raise BadInputError("The prompt is empty.", "Give one as an argument or on standard input.")
    _require_unicode(text + (system or ""))
    with answering(distribution) as provider:
        note_pictures(prompt or "")
        messages = [*opening(provider.info, system), Message("user", text)]
        stream_answer(provider, chat_request(messages, sampling, think))


def _only_distribution() -> str:
    """With several to choose from, it asks at a terminal."""
    from llama_wizard.wizard.actions.states import saved_states
    from llama_wizard.wizard.commands.home import option_of
    from llama_wizard.wizard.prompting.prompters import make_prompter

    states = [state for state in saved_states() if state.can_chat]
    if len(states) == 1:
        return states[0].name
    if not states:
        advice = "Run `llama setup`, or name a model, as in `llama chat smollm2:1.7b`."
        raise BadInputError("There is no saved set-up to chat with.", advice)
    if not sys.stdin.isatty():
        raise BadInputError("There are several set-ups.", f"Name one: {', '.join(state.name for state in states)}.")
    return make_prompter().choose("Chat with", list(map(option_of, states)))


@with_field_flags
def chat(
    flags: Flags,
    target: Annotated[
        str | None,
        typer.Argument(
            help="A distribution or a model. By default, one that you saved.", autocompletion=completion.targets
        ),
    ] = None,
    temperature: Temperature = None,
    max_tokens: MaxTokens = None,
    system: System = None,
    seed: Seed = None,
    think: Think = None,
) -> None:
    """Chat with a model."""
    from llama_wizard.generation import Sampling
    from llama_wizard.wizard.actions.choosing import target_to_run
    from llama_wizard.wizard.chat import chat_with

    sampling = Sampling(temperature=temperature, max_tokens=max_tokens, seed=seed)
    _require_unicode(system or "")
    chat_with(target_to_run(_only_distribution() if target is None else target, flags), sampling, system, think)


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
    """Measure speed, memory and accuracy on this machine.

    With a list, as in --quantization fp8,int8,int4, it compares them and recommends one.
    """
    from llama_wizard.wizard.actions import benchmark, comparing
    from llama_wizard.wizard.actions.choosing import target_to_run

    quantizations = comparing.listed(str(flags.get("quantization", "")))
    if len(quantizations) > 1:
        distribution = target_to_run(target, {**flags, "quantization": quantizations[0]})
        comparing.compare(distribution, quantizations, rounds, quality, as_json, target)
    else:
        benchmark.run_benchmark(target_to_run(target, flags), rounds, quality, as_json)


COMMANDS: Commands = {"chat": chat, "run": run, "serve": serve, "bench": bench}
