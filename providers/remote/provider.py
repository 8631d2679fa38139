"""Forwards requests to a server with OpenAI's API. That is also how we reach an environment of our own."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from typing import Any, TypeVar

from llama_wizard.errors import BadInputError, BusyError, ContextLengthError, UserError
from llama_wizard.generation import Chunk, Json, Request
from llama_wizard.providers.embeddings import Cancellation, Embeddings, EmbedRequest, Relevance, RerankRequest
from llama_wizard.providers.protocol import UNKNOWN_LENGTH, ProviderInfo, Reporter, Sink
from llama_wizard.providers.remote import bodies, embeddings
from llama_wizard.providers.remote.config import RemoteConfig
from llama_wizard.providers.remote.connection import Call, Endpoint
from llama_wizard.providers.remote.replies import read_chunks
from llama_wizard.suggest import advise

_MOST_CALLS = 512  # each has a thread and a socket
_SECONDS_BETWEEN_PROBES = 2
_MOST_NAMES_SHOWN = 20

T = TypeVar("T")


def _cards(endpoint: Endpoint) -> dict[str, Json]:
    listing = Call(endpoint).get(f"{endpoint.base_url}/models")
    cards = (listing["data"] or []) if isinstance(listing, dict) and "data" in listing else listing
    if not isinstance(cards, list) or not all(isinstance(card, dict) and "id" in card for card in cards):
        raise UserError(f"{endpoint.base_url} does not answer as OpenAI's API does.", "Check base_url.")
    return {str(card["id"]): card for card in cards}


def _is_ollama(endpoint: Endpoint) -> bool:
    with suppress(UserError):
        reply = Call(endpoint).get(f"{endpoint.base_url.removesuffix('/v1')}/api/version")
        return isinstance(reply, dict) and "version" in reply
    return False


def _dialect(endpoint: Endpoint, cards: dict[str, Json]) -> bodies.Dialect:
    first: Json = next(iter(cards.values()), {})
    if "llama_wizard" in first:
        return bodies.OURS
    return bodies.BY_OWNER.get(str(first.get("owned_by"))) or (bodies.OLLAMA if _is_ollama(endpoint) else bodies.OTHER)


class Client:
    """A provider whose model runs on another server.

    With no `model`, it takes the server's first. If the server is one of ours, `info` is that server's own.
    """

    def __init__(self, endpoint: Endpoint, model: str | None = None) -> None:
        self._endpoint = endpoint
        cards = _cards(endpoint)
        self._dialect = _dialect(endpoint, cards)
        self._model = model or next(iter(cards))
        card = self._card(cards)
        length = card.get("max_model_len") or card.get("context_window") or card.get("context_length")
        known: dict[str, Any] = {
            "model": self._model,
            "summary": f"Forwarding to {self._model} at {endpoint.base_url}",
            "max_seq_len": length if isinstance(length, int) else UNKNOWN_LENGTH,
            "has_chat_template": True,
        }
        theirs = card.get("llama_wizard") or {}
        own = ("model", "summary") if model else ()
        known |= {field.name: theirs[field.name] for field in fields(ProviderInfo) if field.name in theirs.keys() - own}
        self.info = ProviderInfo(**known)
        self._calls: set[Call] = set()
        self._probed = time.monotonic()
        self._fault = ""

    def _card(self, cards: dict[str, Json]) -> Json:
        if card := cards.get(self._model) or cards.get(f"{self._model}:latest"):
            return card
        # A server with one model may take other names for it, and refuses a wrong one itself.
        if len(cards) == 1 and self._dialect is not bodies.OLLAMA:
            return next(iter(cards.values()))
        pull = f" Or run `ollama pull {self._model}`." if self._dialect is bodies.OLLAMA else ""
        choices = advise(self._model, list(cards)[:_MOST_NAMES_SHOWN]) if cards else "It has no models."
        raise BadInputError(f"{self._endpoint.base_url} has no model {self._model!r}.", choices + pull)

    def submit(self, request: Request, sink: Sink) -> Callable[[], None]:
        """A refusal by the server comes later, as the first event that the sink receives."""
        route, body = bodies.write_request(request, self._model, self._dialect)
        if len(self._calls) >= _MOST_CALLS:
            raise BusyError(f"{_MOST_CALLS} requests are waiting for the remote server.", "Try again later.")
        call = Call(self._endpoint)
        self._calls.add(call)
        threading.Thread(target=self._forward, args=(call, request, route, body, sink), daemon=True).start()
        return call.cancel

    def _chunks(self, call: Call, route: str, body: Json) -> Iterator[Chunk]:
        chunks = read_chunks(call.events(route, body))
        try:
            first = next(chunks)
        except BadInputError as refusal:
            if (simpler := bodies.relaxed(body, refusal, self._dialect)) is None:
                raise
            try:
                yield from self._chunks(call, route, simpler)
            except BadInputError as second:
                # A prompt that is itself too long is refused again, by some servers for another reason.
                raise refusal if isinstance(refusal, ContextLengthError) else second from None
        else:
            yield first
            yield from chunks

    def _forward(self, call: Call, request: Request, route: str, body: Json, sink: Sink) -> None:
        try:
            for chunk in self._chunks(call, route, body):
                sink(chunk if request.parallel_tool_calls else replace(chunk, tool_calls=chunk.tool_calls[:1]))
        except UserError as error:
            sink(error)  # after a cancel too: `close` must not leave anyone waiting
        except (LookupError, TypeError, ValueError, AttributeError):
            sink(UserError(f"The answer from {self._endpoint.base_url} is not in OpenAI's format.", "Check base_url."))
        finally:
            self._calls.discard(call)

    def _post(self, route: str, body: Json, read: Callable[[object], T], cancellation: Cancellation) -> T:
        call = Call(self._endpoint)
        cancellation.on_cancel(call.cancel)
        self._calls.add(call)
        try:
            return read(call.post(route, body))
        except (LookupError, TypeError, ValueError, AttributeError):
            problem = f"The answer from {self._endpoint.base_url}{route} is not in the usual format."
            raise UserError(problem, "Check base_url.") from None
        finally:
            self._calls.discard(call)

    def embed(self, request: EmbedRequest, cancellation: Cancellation) -> Embeddings:
        body = embeddings.embed_body(request, self._model, takes_base64=self._dialect is bodies.OURS)
        read = partial(embeddings.read_embeddings, count=len(request.inputs))
        return self._post("/embeddings", body, read, cancellation)

    def rerank(self, request: RerankRequest, cancellation: Cancellation) -> Relevance:
        read = partial(embeddings.read_relevance, count=len(request.documents))
        return self._post("/rerank", embeddings.rerank_body(request, self._model), read, cancellation)

    def fault(self) -> str | None:
        if time.monotonic() - self._probed > _SECONDS_BETWEEN_PROBES:
            self._probed = time.monotonic()
            try:
                _cards(self._endpoint)
                self._fault = ""
            except UserError as error:
                self._fault = error.problem
        return self._fault or None

    def close(self) -> None:
        for call in list(self._calls):
            call.cancel()


class RemoteProvider(Client):
    """The provider of `type: remote`."""

    def __init__(self, config: RemoteConfig, reporter: Reporter) -> None:
        super().__init__(Endpoint(config.base_url, config.read_api_key()), config.model)
