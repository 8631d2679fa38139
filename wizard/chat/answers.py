"""Shows one answer as it arrives: as Markdown on a capable terminal, and exactly as written in a pipe."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager

from llama_wizard.generation import Chunk, Message, Request, Sampling
from llama_wizard.providers.protocol import Provider, ProviderInfo, generate
from llama_wizard.wizard import output


def opening(info: ProviderInfo, system: str | None) -> list[Message]:
    if not info.has_chat_template:
        output.say("This model has no chat template, so it continues your text rather than answering it.", "dim")
    return [Message("system", system)] if system is not None else []


@contextmanager
def _plain_writer() -> Iterator[Callable[[str], None]]:
    started = False

    def write(text: str) -> None:
        nonlocal started
        started = True
        print(output.printable(text) if sys.stdout.isatty() else text, end="", flush=True)

    try:
        yield write
    finally:
        if started:
            print(flush=True)


@contextmanager
def answer_writer(markdown: bool) -> Iterator[Callable[[str], None]]:
    if markdown and sys.stdout.isatty() and not output.results.is_dumb_terminal and not output.results.legacy_windows:
        from llama_wizard.wizard.chat.markdown import MarkdownStream

        with closing(MarkdownStream(output.results)) as stream:
            yield stream.write
    else:
        with _plain_writer() as write:
            yield write


def _with_reasoning_shown(chunks: Iterable[Chunk], shown: list[Chunk]) -> Iterator[Chunk]:
    """A model's thinking goes to stderr, and is no part of its answer."""
    is_thinking = False
    try:
        for chunk in chunks:
            shown.append(chunk)
            if chunk.reasoning:
                output.messages.print(output.printable(chunk.reasoning), style="dim", end="", soft_wrap=True)
                is_thinking = True
            if chunk.text or chunk.finish_reason:
                if is_thinking:
                    output.say("\n")
                    is_thinking = False
                yield chunk
    except KeyboardInterrupt:
        if is_thinking:
            output.say()
        raise


def show_answer(chunks: Iterable[Chunk], info: ProviderInfo, shown: list[Chunk], markdown: bool = True) -> None:
    """`shown` keeps the chunks even if it is interrupted."""
    with answer_writer(markdown and info.has_chat_template) as write:
        for chunk in _with_reasoning_shown(chunks, shown):
            write(chunk.text)
    usage, limit = chunk.usage, info.max_seq_len
    if chunk.finish_reason == "length" and usage and usage.prompt_tokens + usage.completion_tokens >= limit:
        output.warn(f"The answer was cut off at max_seq_len ({limit} tokens). Raise it with --max-seq-len.")


def chat_request(messages: list[Message], sampling: Sampling, think: bool | str | None) -> Request:
    """`think` is a switch, a level of effort, or None to leave it to the model."""
    if think is None:
        return Request(messages, sampling)
    from llama_wizard.server.chats import thinking_options

    return Request(messages, sampling, template_options=thinking_options(think))


def stream_answer(provider: Provider, request: Request) -> None:
    with closing(generate(provider, request)) as chunks:
        show_answer(chunks, provider.info, [])
