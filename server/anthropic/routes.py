"""Anthropic's routes. Their modules are imported on first use, which keeps a server's start quick."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llama_wizard.server import threads
from llama_wizard.server.encoding import json_response
from llama_wizard.server.exchange import Exchange
from llama_wizard.server.reading import read_body, threads_for, translated
from llama_wizard.server.service import Service


def anthropic_routes(service: Service) -> list[Route]:
    async def messages(request: Request) -> Response:
        from llama_wizard.server.anthropic.body import MessagesBody
        from llama_wizard.server.anthropic.writer import MessageWriter

        body = await read_body(request, MessagesBody)
        writer = MessageWriter(service.served_name(body.model))
        return Exchange(service.dispatcher, await translated(request, body.order), writer)

    async def count_tokens(request: Request) -> Response:
        from llama_wizard.server.anthropic.body import MessagesBody

        body = await read_body(request, MessagesBody)
        tokenizer = service.tokenizer(body.model)

        def count() -> int:
            order = body.order()
            return len(order.attempt(tokenizer.tokenize, order.prompts[0]))

        return json_response({"input_tokens": await threads.run_on(threads_for(request.scope), count)})

    return [
        Route("/v1/messages", messages, methods=["POST"]),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
    ]
