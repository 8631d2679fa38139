"""OpenAI's routes."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llama_wizard.server.encoding import json_response
from llama_wizard.server.exchange import Exchange
from llama_wizard.server.openai.chat import ChatBody
from llama_wizard.server.openai.completions import CompletionBody
from llama_wizard.server.openai.models import model_card, model_list
from llama_wizard.server.openai.writers import ChatWriter, CompletionWriter
from llama_wizard.server.reading import read_body, translated
from llama_wizard.server.service import Service


def openai_routes(service: Service, prefix: str) -> list[Route]:
    card = model_card(service.provider.info, service.name)

    async def chat(request: Request) -> Response:
        body = await read_body(request, ChatBody)
        writer = ChatWriter(service.served_name(body.model), body, body.logprobs)
        return Exchange(service.dispatcher, await translated(request, body.order), writer)

    async def complete(request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        writer = CompletionWriter(service.served_name(body.model), body, body.logprobs is not None)
        return Exchange(service.dispatcher, await translated(request, body.order), writer)

    async def list_models(request: Request) -> Response:
        return json_response(model_list([card]))

    async def show_model(request: Request) -> Response:
        service.served_name(request.path_params["model"])
        return json_response(card)

    return [
        Route(f"{prefix}/chat/completions", chat, methods=["POST"]),
        Route(f"{prefix}/completions", complete, methods=["POST"]),
        Route(f"{prefix}/models", list_models),
        Route(f"{prefix}/models/{{model:path}}", show_model),
    ]
