"""The routes for health, version and metrics."""

from prometheus_client.exposition import choose_encoder
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llama_wizard import __version__
from llama_wizard.server.encoding import json_response
from llama_wizard.server.service import Service


def status_routes(service: Service) -> list[Route]:
    async def status(good: str, bad: str) -> Response:
        fault = await service.fault()
        return json_response({"status": bad, "message": fault}, 503) if fault else json_response({"status": good})

    async def health(request: Request) -> Response:
        return await status("ok", "error")

    async def llama_stack_health(request: Request) -> Response:
        return await status("OK", "Error")

    async def version(request: Request) -> Response:
        return json_response({"version": __version__})

    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.dispatcher.metrics.registry), headers={"content-type": content_type})

    return [
        Route("/health", health),
        Route("/v1/health", llama_stack_health),
        Route("/v1/version", version),
        Route("/metrics", metrics),
    ]
