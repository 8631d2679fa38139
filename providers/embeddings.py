"""What a provider offers if its model embeds texts or reranks them. It is optional, beside `Provider`."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from llama_wizard.errors import BadInputError, UserError
from llama_wizard.providers.protocol import Provider, ProviderInfo

MODEL_LIMIT = -1  # as `cut_at`, stands for the model's max_seq_len
_ROUTES = {"embed": "/v1/embeddings", "rerank": "/v1/rerank"}
_KINDS = {"embed": "an embedding model", "rerank": "a rerank model"}


@dataclass(frozen=True)
class EmbedRequest:
    """Asks for one vector for each input. Token ids are taken as they are, with no prompt or special tokens added."""

    inputs: Sequence[str | Sequence[int]]
    dimensions: int | None = None
    prompt_name: str | None = None  # one of the model's own prompts, such as query
    cut_at: int | None = None  # the tokens to keep of each input; with None, one that is too long is refused


@dataclass(frozen=True)
class Embeddings:
    """A float32 vector for each input, and how many tokens were read."""

    vectors: Sequence["array[float]"]
    tokens: int


@dataclass(frozen=True)
class RerankRequest:
    """Asks how well each document answers the query."""

    query: str
    documents: Sequence[str]
    cut_at: int | None = None  # as in EmbedRequest, for the query and one document together


@dataclass(frozen=True)
class Relevance:
    """A score for each document, in the request's order, and how many tokens were read."""

    scores: Sequence[float]
    tokens: int


class Cancellation:
    """Lets another thread tell a blocking call that its result is no longer wanted."""

    def __init__(self) -> None:
        self._is_cancelled = False
        self._callbacks: list[Callable[[], None]] = []

    def cancel(self) -> None:
        self._is_cancelled = True
        for callback in self._callbacks:
            callback()

    def on_cancel(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        self.check()

    def check(self) -> None:
        if self._is_cancelled:
            raise UserError("The request was cancelled.")


@runtime_checkable
class Encoding(Protocol):
    """A provider that embeds or reranks. Both calls block, and any thread may make them."""

    def embed(self, request: EmbedRequest, cancellation: Cancellation) -> Embeddings: ...

    def rerank(self, request: RerankRequest, cancellation: Cancellation) -> Relevance: ...


def wrong_task(info: ProviderInfo, action: str) -> BadInputError:
    """For a request that this kind of model can't answer. `action` is what was asked, such as "rerank"."""
    if info.task in _KINDS:
        fix = f"Serve it with `llama serve`, and send requests to {_ROUTES[info.task]}."
        return BadInputError(f"{info.model} is {_KINDS[info.task]}, so it can't {action}.", fix)
    fix = "Use a model such as sentence-transformers/all-MiniLM-L6-v2 to embed, or a cross-encoder to rerank."
    return BadInputError(f"{info.model} is served as a model that generates text, so it can't {action}.", fix)


def try_encoder(provider: Provider, task: str) -> None:
    """Embeds or reranks a word, to prove that the model runs."""
    if not isinstance(provider, Encoding):
        raise wrong_task(provider.info, task)
    if task == "rerank":
        provider.rerank(RerankRequest("Hi", ["Hi"], MODEL_LIMIT), Cancellation())
    else:
        provider.embed(EmbedRequest(["Hi"], cut_at=MODEL_LIMIT), Cancellation())
