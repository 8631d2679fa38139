"""The HTTP application: every route, behind the access guard."""

from fastapi import APIRouter, FastAPI, Request
from prometheus_client.exposition import choose_encoder
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from llama_wizard import __version__
from llama_wizard.errors import UserError
from llama_wizard.providers.protocol import Provider
from llama_wizard.server.config import ServerConfig
from llama_wizard.server.failures import ApiError, as_api_error, json_response
from llama_wizard.server.guard import AccessGuard
from llama_wizard.server.openai.routes import openai_routes
from llama_wizard.server.service import Service
from llama_wizard.server.triton.routes import triton_routes
from llama_wizard.server.vllm.routes import token_routes


async def _respond_to_error(request: Request, error: Exception) -> Response:
    return as_api_error(error).response(request.scope["path"])


def _status_routes(service: Service) -> APIRouter:
    router = APIRouter()

    async def status(good: str, bad: str) -> Response:
        fault = await service.fault()
        return json_response({"status": bad, "message": fault}, 503) if fault else json_response({"status": good})

    @router.api_route("/health", methods=["GET", "HEAD"])  # as `wget --spider` probes
    async def health() -> Response:
        return await status("ok", "error")

    @router.get("/v1/health")
    async def llama_stack_health() -> Response:
        return await status("OK", "Error")

    @router.get("/v1/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @router.get("/metrics")
    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.dispatcher.metrics.registry), headers={"content-type": content_type})

    return router


def create_app(provider: Provider, name: str, api_key: str | None, config: ServerConfig) -> FastAPI:
    """Clients may call the model by its own name or by the distribution's `name`."""
    app = FastAPI(title="llama-wizard", version=__version__, docs_url=None, redoc_url=None, openapi_url=None)
    app.add_middleware(AccessGuard, api_key=api_key, config=config)
    if config.allowed_origins:  # outside the guard, since a browser sends no key with its preflight
        origins = config.allowed_origins
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=("GET", "POST"), allow_headers=("*",))
    for error_type in (ApiError, UserError, ValidationError, HTTPException, Exception):
        app.add_exception_handler(error_type, _respond_to_error)

    service = Service(provider, name, config)
    openai = openai_routes(service)
    app.include_router(openai, prefix="/v1")
    app.include_router(openai, prefix="/v1/openai/v1")  # where Llama Stack 0.2 had them
    app.include_router(triton_routes(service), prefix="/v2")
    app.include_router(token_routes(service))
    app.include_router(_status_routes(service))
    return app
