"""OpenAI's routes."""

import time
from dataclasses import asdict

from fastapi import APIRouter, Request
from starlette.responses import Response

from llama_wizard import __version__
from llama_wizard.generation import Json
from llama_wizard.providers.protocol import UNKNOWN_LENGTH
from llama_wizard.server.exchange import Exchange
from llama_wizard.server.failures import json_response
from llama_wizard.server.openai.chat import ChatBody
from llama_wizard.server.openai.completions import CompletionBody
from llama_wizard.server.openai.writers import ChatWriter, CompletionWriter
from llama_wizard.server.reading import read_body
from llama_wizard.server.service import Service


def _model_card(service: Service) -> Json:
    info = service.provider.info
    return {
        "id": info.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "llama-wizard",
        "max_model_len": None if info.max_seq_len == UNKNOWN_LENGTH else info.max_seq_len,
        "llama_wizard": {**asdict(info), "name": service.name, "version": __version__},
        # Llama Stack's clients read these.
        "identifier": info.model,
        "type": "model",
        "model_type": "llm",
        "provider_id": "llama-wizard",
        "metadata": {},
        "custom_metadata": {"model_type": "llm"},
    }


def openai_routes(service: Service) -> APIRouter:
    router, card = APIRouter(), _model_card(service)

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read_body(request, ChatBody)
        writer = ChatWriter(service.served_name(body.model), body, body.logprobs)
        return Exchange(service.dispatcher, body.order(), writer)

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        writer = CompletionWriter(service.served_name(body.model), body, body.logprobs is not None)
        return Exchange(service.dispatcher, body.order(), writer)

    @router.get("/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @router.get("/models/{asked:path}")
    async def show_model(asked: str) -> Response:
        service.served_name(asked)
        return json_response(card)

    return router
