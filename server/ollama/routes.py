"""Ollama's routes. Their bodies are imported on first use, which keeps a server's start quick."""

from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llama_wizard.server.encoding import json_response
from llama_wizard.server.exchange import Exchange
from llama_wizard.server.ollama import models
from llama_wizard.server.ollama.writer import OllamaWriter
from llama_wizard.server.reading import read_body, translated
from llama_wizard.server.service import Service


def ollama_routes(service: Service) -> list[Route]:
    info = service.provider.info
    started = datetime.now(UTC)

    async def answer(request: Request) -> Response:
        from llama_wizard.server.ollama.body import ChatBody, GenerateBody

        is_chat = request.scope["path"] == "/api/chat"
        body = await read_body(request, ChatBody if is_chat else GenerateBody)
        writer = OllamaWriter(service.served_name(body.model), is_chat)
        order = await translated(request, body.order)
        return Exchange(service.dispatcher, order, writer) if order else json_response(writer.loaded())

    async def show(request: Request) -> Response:
        from llama_wizard.server.ollama.body import ShowBody

        body = await read_body(request, ShowBody)
        service.served_name(body.model or body.name)
        return json_response(models.description(info, started))

    async def tags(request: Request) -> Response:
        return json_response({"models": [models.tag(info, info.model, started)]})

    async def processes(request: Request) -> Response:
        return json_response({"models": [models.process(info, info.model)]})

    async def version(request: Request) -> Response:
        return json_response({"version": models.API_VERSION})

    return [
        Route("/api/chat", answer, methods=["POST"]),
        Route("/api/generate", answer, methods=["POST"]),
        Route("/api/show", show, methods=["POST"]),
        Route("/api/tags", tags),
        Route("/api/ps", processes),
        Route("/api/version", version),
    ]
