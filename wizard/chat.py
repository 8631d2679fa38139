"""Streams answers to the terminal: one for a prompt, or many in a conversation."""

import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from llama_wizard.errors import BadInputError, ContextLengthError
from llama_wizard.generation import Chunk, Message, Request, Sampling
from llama_wizard.providers.protocol import Provider, generate
from llama_wizard.units import counted
from llama_wizard.wizard import output

_HELP = "/clear starts afresh, /bye or Ctrl-D leaves, and Ctrl-C stops an answer."
# The rest of max_seq_len is kept for the next question and its answer.
_HISTORY_SHARE = 0.75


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


def _read_plain_line() -> str:
    output.messages.print(">>> ", end="")
    return input()


def _line_reader() -> Callable[[], str]:
    """Prompts on stderr, so that a redirected stdout gets only the answers."""
    if not output.is_interactive():
        return _read_plain_line
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    session: PromptSession[str] = PromptSession(">>> ", output=create_output(sys.stderr))
    return session.prompt


@dataclass(frozen=True)
class _Turn:
    question: Message
    answer: Message
    tokens: int  # 0 if it was interrupted: the next turn then counts them


def _take_turn(
    provider: Provider, start: list[Message], turns: list[_Turn], question: Message, sampling: Sampling
) -> list[_Turn]:
    """Answers the question, and returns the history to go on with."""
    pieces: list[str] = []
    started, kept, tokens = time.monotonic(), list(turns), 0
    while sum(turn.tokens for turn in kept) > _HISTORY_SHARE * provider.info.max_seq_len:
        del kept[0]
    try:
        while True:
            history = [message for turn in kept for message in (turn.question, turn.answer)]
            try:
                usage = stream_answer(provider, [*start, *history, question], sampling, pieces).usage
                break
            except ContextLengthError:
                if not kept:
                    raise
                del kept[0]
        if usage:
            tokens = usage.prompt_tokens + usage.completion_tokens - sum(turn.tokens for turn in kept)
            output.say(f"{counted(usage.completion_tokens, 'token')} in {time.monotonic() - started:.1f} s", "dim")
    except KeyboardInterrupt:
        output.say("Stopped.", "dim")
    if dropped := len(turns) - len(kept):
        output.warn(f"The chat outgrew max_seq_len, so the model no longer sees {counted(dropped, 'early turn')}.")
    return [*kept, _Turn(question, Message("assistant", "".join(pieces)), tokens)] if any(pieces) else kept


def converse(provider: Provider, sampling: Sampling, system: str | None) -> None:
    start, read_line = opening(provider, system), _line_reader()
    turns: list[_Turn] = []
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
                turns = _take_turn(provider, start, turns, Message("user", line), sampling)
            except BadInputError as error:
                output.show_error(error)
