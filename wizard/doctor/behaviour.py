"""Checks of how a running model answers."""

import re
import time
from dataclasses import dataclass

from llama_wizard.errors import BadInputError
from llama_wizard.generation import Chunk, Message, Request, Sampling
from llama_wizard.providers.protocol import Provider, Tokenizing, generate
from llama_wizard.units import counted
from llama_wizard.wizard.doctor.findings import Finding

_CHAT = (Message("user", "Hello."), Message("assistant", "Hi!"), Message("user", "What is the capital of France?"))
_STORY = (Message("user", "Tell me a long story about a lighthouse."),)
_MARKER = re.compile(r"<\|[\w-]+\|>|</s>|<end_of_turn>")
_TIMED_TOKENS = 64
_PATIENT_TOKENS = 512  # room to think first
SHORTEST_CONTEXT = 256


@dataclass(frozen=True)
class Stream:
    chunks: list[Chunk]
    times: list[float]

    @property
    def text(self) -> str:
        return "".join(chunk.text for chunk in self.chunks)

    @property
    def tokens(self) -> int:
        usage = self.chunks[-1].usage
        return usage.completion_tokens if usage else len(self.chunks)

    @property
    def tokens_per_second(self) -> float | None:
        seconds = self.times[-1] - self.times[0]
        return (self.tokens - 1) / seconds if seconds and self.tokens > 1 else None


def _listen(provider: Provider, messages: tuple[Message, ...], sampling: Sampling) -> Stream:
    stream = Stream([], [])
    for chunk in generate(provider, Request(messages, sampling)):
        stream.chunks.append(chunk)
        stream.times.append(time.perf_counter())
    return stream


def timed_story(provider: Provider) -> Stream:
    """Sampled, since a greedy answer may repeat itself, which speculation would speed up."""
    _listen(provider, _STORY, Sampling(max_tokens=2))
    return _listen(provider, _STORY, Sampling(temperature=1, seed=0, max_tokens=_TIMED_TOKENS))


def check_streaming(story: Stream) -> Finding:
    pieces = sum(bool(chunk.text or chunk.reasoning) for chunk in story.chunks)
    counts = f"{counted(story.tokens, 'token')} came in {counted(pieces, 'piece')}"
    if pieces < 2:
        return Finding("Streaming", "warn", f"{counts}. If a proxy is in between, it may be buffering.")
    if "\N{REPLACEMENT CHARACTER}" in story.text[:-1]:  # the limit may have cut the last one short
        return Finding("Streaming", "warn", f"{counts}, with broken characters. Check the model's tokenizer files.")
    return Finding("Streaming", "ok", f"{counts} of whole characters.")


def check_template(provider: Provider) -> Finding:
    if not provider.info.has_chat_template:
        return Finding("Template", "warn", "There is none, so it continues text. To chat, choose an instruct model.")
    try:
        if isinstance(provider, Tokenizing):
            tokens = provider.tokenize(Request(_CHAT))
            if lost := [message.content for message in _CHAT if message.content not in provider.detokenize(tokens)]:
                return Finding("Template", "fail", f"It leaves {lost[0]!r} out of a chat of three messages.")
        _listen(provider, _CHAT, Sampling(max_tokens=1))
    except BadInputError as error:
        return Finding("Template", "fail", error.problem)
    try:
        _listen(provider, (Message("system", "Be brief."), *_CHAT), Sampling(max_tokens=1))
    except BadInputError as error:
        return Finding("Template", "warn", f"It takes no system prompt. {error.problem}")
    return Finding("Template", "ok", "It takes a system prompt and several turns.")


def check_end_tokens(provider: Provider) -> Finding:
    if not provider.info.has_chat_template:
        return Finding("End tokens", "skip", "A model that continues text need not stop.")
    most = min(_PATIENT_TOKENS, provider.info.max_seq_len // 2)
    answer = _listen(provider, _CHAT[-1:], Sampling(temperature=0, max_tokens=most))
    fix = "Add the token that ends a turn to eos_token_id in its generation_config.json."
    if marker := _MARKER.search(answer.text):
        return Finding("End tokens", "fail", f"The answer holds {marker[0]} as text. {fix}")
    if answer.chunks[-1].finish_reason == "stop":
        return Finding("End tokens", "ok", f"It stopped by itself after {counted(answer.tokens, 'token')}.")
    if any(chunk.reasoning for chunk in answer.chunks):
        return Finding("End tokens", "warn", f"It was still thinking or answering after {most} tokens.")
    return Finding("End tokens", "fail", f"A short question's answer had not ended after {most} tokens. {fix}")
