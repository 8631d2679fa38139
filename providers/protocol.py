"""What every inference provider offers, whatever runs behind it."""

import queue
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from pydantic import Field

from llama_wizard.generation import Chunk, Request
from llama_wizard.providers.coercion import Config, ModelName

# Receives an answer's chunks, or the exception that ended it, on the provider's thread. Must not block.
Sink = Callable[[Chunk | Exception], None]
UNKNOWN_LENGTH = 2**24  # the max_seq_len of a provider that can't know it


class Reporter(Protocol):
    """Shows the user what happens while a provider downloads and loads its model."""

    def warn(self, message: str) -> None: ...

    def progress(self, task: str, done: int, total: int | None) -> None: ...


class ProviderConfig(Config):
    """The `provider` section of a distribution. Each provider's settings extend it."""

    type: str
    model: ModelName = Field(description="A Hub id, a model's folder, or a name from `llama models`.")

    @property
    def starts_alone(self) -> bool:
        """False for one node of several, which can't be tried until the others run."""
        return True

    def check_installed(self) -> None:
        """Raises if this Python lacks what the provider runs on."""

    def check(self) -> None:
        """Raises what can be known to be wrong without downloading anything large."""

    def download(self, reporter: Reporter) -> None:
        """Fetches whatever the provider needs to start offline."""


@dataclass(frozen=True)
class ProviderInfo:
    """What a running provider tells about its model. None stands for what it can't know."""

    model: str
    summary: str  # one line, as a sentence: device, kernel, quantization and memory
    max_seq_len: int
    has_chat_template: bool
    device: str | None = None
    memory_bytes: int | None = None  # the weights and a full KV cache
    max_batch_size: int | None = None
    fills_middle: bool | None = None  # whether it takes `Request.suffix`
    thinks: bool | None = None  # whether its answers can start with reasoning
    task: str | None = None  # "embed" or "rerank" for a model that does that, and generates no text
    offloaded_bytes: int = 0  # the part of memory_bytes that is on the CPU, although the device is a GPU


class Provider(Protocol):
    """A loaded model that answers requests. Any thread may call it."""

    @property
    def info(self) -> ProviderInfo: ...

    def submit(self, request: Request, sink: Sink) -> Callable[[], None]:
        """Starts an answer and returns the function that cancels it. A bad request raises here, or reaches `sink`."""

    def fault(self) -> str | None:
        """Why it can't generate, or None if it can."""

    def close(self) -> None: ...


@runtime_checkable
class Tokenizing(Protocol):
    """A provider that has the model's tokenizer."""

    def tokenize(self, request: Request, add_special_tokens: bool = True) -> list[int]: ...

    def detokenize(self, tokens: Sequence[int]) -> str: ...


@dataclass(frozen=True)
class Occupancy:
    """How full a provider's batch, queue and KV cache are."""

    running: int
    waiting: int
    kv_blocks_used: int
    kv_blocks: int
    preemptions: int = 0  # since the start


@runtime_checkable
class Batching(Protocol):
    """A provider that runs its own queue and KV cache."""

    def occupancy(self) -> Occupancy: ...


def generate(provider: Provider, request: Request) -> Generator[Chunk, None, None]:
    """The answer's chunks. Closing the generator cancels the rest."""
    events: queue.SimpleQueue[Chunk | Exception] = queue.SimpleQueue()
    cancel = provider.submit(request, events.put)
    try:
        while True:
            event = events.get()
            if isinstance(event, Exception):
                raise event
            yield event
            if event.finish_reason:
                return
    finally:
        cancel()
