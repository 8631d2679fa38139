"""The routes that embed and rerank. Their bodies are imported on first use, which keeps a server's start quick."""

import math
import time
import uuid
from array import array
from base64 import b64encode
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llama_wizard.generation import Usage
from llama_wizard.providers.embeddings import Embeddings, EmbedRequest
from llama_wizard.server.budget import account_of
from llama_wizard.server.embeddings.calls import Calls
from llama_wizard.server.encoding import json_response
from llama_wizard.server.reading import read_body
from llama_wizard.server.request_log import entry_of
from llama_wizard.server.service import Service


def _unit_length(vector: "array[float]") -> list[float]:
    length = math.hypot(*vector) or 1
    return [value / length for value in vector]


def embedding_routes(service: Service, max_queue: int, openai_prefixes: tuple[str, ...]) -> list[Route]:
    calls = Calls(service.provider, max_queue)

    def count(request: Request, tokens: int) -> None:
        entry_of(request.scope).usage = Usage(tokens, 0)
        service.dispatcher.metrics.prompt_tokens.inc(tokens)

    async def embed(request: Request, wanted: EmbedRequest) -> Embeddings:
        result = await calls.make(request, partial(calls.encoder("embed").embed, wanted))
        count(request, result.tokens)
        account_of(request.scope).charge(sum(len(vector) * vector.itemsize for vector in result.vectors))
        return result

    async def openai_embeddings(request: Request) -> Response:
        from llama_wizard.server.embeddings.bodies import EmbedBody

        body = await read_body(request, EmbedBody)
        model = service.served_name(body.model)
        result = await embed(request, body.request())
        is_base64 = body.encoding_format == "base64"
        written = (b64encode(vector).decode() if is_base64 else vector.tolist() for vector in result.vectors)
        data = ({"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(written))
        usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
        return json_response({"object": "list", "model": model, "data": data, "usage": usage})

    async def ollama_embed(request: Request) -> Response:
        from llama_wizard.server.embeddings.bodies import EmbedBody

        started = time.perf_counter_ns()
        body = await read_body(request, EmbedBody)
        model = service.served_name(body.model)
        result = Embeddings([], 0) if body.input in ([], [""]) else await embed(request, body.request())
        counts = {"total_duration": time.perf_counter_ns() - started, "prompt_eval_count": result.tokens}
        return json_response({"model": model, "embeddings": map(_unit_length, result.vectors), **counts})

    async def ollama_embeddings(request: Request) -> Response:
        from llama_wizard.server.embeddings.bodies import PromptBody

        body = await read_body(request, PromptBody)
        service.served_name(body.model)
        if not body.prompt:
            return json_response({"embedding": []})
        result = await embed(request, EmbedRequest([body.prompt], cut_at=body.cut_at))
        return json_response({"embedding": result.vectors[0].tolist()})

    async def rerank(request: Request) -> Response:
        from llama_wizard.server.embeddings.bodies import RerankBody

        body = await read_body(request, RerankBody)
        model = service.served_name(body.model)
        result = await calls.make(request, partial(calls.encoder("rerank").rerank, body.request()))
        count(request, result.tokens)
        ranked = sorted(enumerate(result.scores), key=lambda pair: -pair[1])[: body.top_n or None]
        results = (
            {"index": index, "relevance_score": score}
            | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
            for index, score in ranked
        )
        usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
        return json_response({"id": f"rerank-{uuid.uuid4().hex}", "model": model, "results": results, "usage": usage})

    return [
        *(Route(f"{prefix}/embeddings", openai_embeddings, methods=["POST"]) for prefix in openai_prefixes),
        Route("/v1/rerank", rerank, methods=["POST"]),
        Route("/api/embed", ollama_embed, methods=["POST"]),
        Route("/api/embeddings", ollama_embeddings, methods=["POST"]),
    ]
