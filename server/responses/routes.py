"""The route of OpenAI's Responses API."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llama_wizard.server.exchange import Exchange
from llama_wizard.server.reading import read_body, translated
from llama_wizard.server.service import Service


def responses_routes(service: Service, prefix: str) -> list[Route]:
    async def respond(request: Request) -> Response:
        # Imported on first use, so that a server's start doesn't pay for an API that no client may call.
        from llama_wizard.server.responses.body import ResponseBody
        from llama_wizard.server.responses.writer import ResponseWriter

        body = await read_body(request, ResponseBody)
        writer = ResponseWriter(service.served_name(body.model), body)
        return Exchange(service.dispatcher, await translated(request, body.order), writer)

    return [Route(f"{prefix}/responses", respond, methods=["POST"])]
