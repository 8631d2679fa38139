"""Streams answers to the terminal: one for a prompt, or many in a conversation."""

import sys
import time
from collections.abc import Callable
from contextlib import closing

from llama_wizard.errors import BadInputError, ContextLengthError
from llama_wizard.generation import Chunk, Message, Request, Sampling
from llama_wizard.providers.protocol import Provider, generate
from llama_wizard.wizard import output

_HELP = "/clear starts afresh, /bye or Ctrl-D leaves, and Ctrl-C stops an answer."


def opening(provider: Provider, system: str | None) -> list[Message]:
    if not provider.info.has_chat_template:
        output.say("This model has no chat template, so it continues your text rather than answering it.", "dim")
    return [Message("system", system)] if system is not None else []


def stream_answer(provider: Provider, messages: list[Message], sampling: Sampling, pieces: list[str]) -> Chunk:
    """Prints the answer, and returns its last chunk. `pieces` keeps its text even if it is interrupted."""
    show: Callable[[str], str] = output.printable if sys.stdout.isatty() else str
    try:
        with closing(generate(provider, Request(messages, sampling))) as chunks:
            for chunk in chunks:
                pieces.append(chunk.text)
                print(show(chunk.text), end="", flush=True)
    finally:
        if pieces:
            print(flush=True)
    usage, limit = chunk.usage, provider.info.max_seq_len
    if chunk.finish_reason == "length" and usage and usage.prompt_tokens + usage.completion_tokens >= limit:
        output.warn(f"The answer was cut off at max_seq_len ({limit} tokens). Raise it with --max-seq-len.")
    return chunk


def _line_reader() -> Callable[[], str]:
    if not output.is_interactive():
        return lambda: input(">>> ")
    from prompt_toolkit import PromptSession

    session: PromptSession[str] = PromptSession(">>> ")
    return session.prompt


def _take_turn(provider: Provider, start: list[Message], turns: list[Message], sampling: Sampling) -> list[Message]:
    """Answers the last of `turns`, and returns the history to go on with."""
    pieces: list[str] = []
    started, kept = time.monotonic(), list(turns)
    try:
        while True:
            try:
                last = stream_answer(provider, start + kept, sampling, pieces)
                break
            except ContextLengthError:
                if len(kept) == 1:
                    raise
                kept = kept[2:]
        if last.usage:
            output.say(f"{last.usage.completion_tokens} tokens in {time.monotonic() - started:.1f} s", "dim")
    except KeyboardInterrupt:
        output.say("Stopped.", "dim")
    if dropped := (len(turns) - len(kept)) // 2:
        output.warn(f"The chat outgrew max_seq_len, so the model no longer sees its oldest {dropped} turn(s).")
    return [*kept, Message("assistant", "".join(pieces))] if any(pieces) else kept[:-1]


def converse(provider: Provider, sampling: Sampling, system: str | None) -> None:
    start, read_line = opening(provider, system), _line_reader()
    turns: list[Message] = []
    output.say(_HELP, "dim")
    while True:
        try:
            line = read_line()
        except KeyboardInterrupt:
            output.say("Use /bye or Ctrl-D to leave.", "dim")
            continue
        except EOFError:
            return
        command = line.strip().lower()
        if command in ("/bye", "/exit", "/quit"):
            return
        if command == "/clear":
            turns = []
            output.say("Cleared.", "dim")
        elif command.startswith("/") and (command[1:].isalpha() or command == "/?"):
            output.say(_HELP, "dim")
        elif command:
            try:
                turns = _take_turn(provider, start, [*turns, Message("user", line)], sampling)
            except BadInputError as error:
                output.show_error(error)
