"""The HTTP application: every route, behind the access guard and the memory budget."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from llama_wizard.providers.protocol import Provider
from llama_wizard.server import descriptors
from llama_wizard.server.anthropic.routes import anthropic_routes
from llama_wizard.server.budget import Budget
from llama_wizard.server.config import ServerConfig
from llama_wizard.server.embeddings.routes import embedding_routes
from llama_wizard.server.encoding import json_response
from llama_wizard.server.failures import ApiError, as_api_error, error_response
from llama_wizard.server.guard import LIVENESS_PATHS, AccessGuard
from llama_wizard.server.ollama.routes import ollama_routes
from llama_wizard.server.openai.routes import openai_routes
from llama_wizard.server.request_log import RequestLog
from llama_wizard.server.responses.routes import responses_routes
from llama_wizard.server.service import Service
from llama_wizard.server.status import status_routes
from llama_wizard.server.triton.routes import triton_routes
from llama_wizard.server.vllm.routes import token_routes

_POLLED = (*LIVENESS_PATHS, "/v2/health/ready", "/metrics")
_LLAMA_STACK = "/v1/openai/v1"  # where Llama Stack 0.2 had OpenAI's routes


def _listing(routes: list[Route]) -> list[str]:
    shown = (route for route in routes if not route.path.startswith(_LLAMA_STACK))
    return [f"{'POST' if 'POST' in (route.methods or ()) else 'GET'} {route.path_format}" for route in shown]


def _answering_errors(app: ASGIApp) -> ASGIApp:
    """Starlette's own handler raises a bug again, and uvicorn would then log its text, which may quote a prompt."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except Exception as error:
            await error_response(as_api_error(error), scope)(scope, receive, send)

    return answer


def guarded_app(routes: list[Route], api_key: str | None, config: ServerConfig) -> Starlette:
    """Serves any routes with this server's access rules, limits, error shapes and log."""
    listing = _listing(routes)

    async def index(request: Request) -> Response:
        """Ollama's and Anthropic's tools ask for this to see whether the server is up."""
        return json_response({"server": "llama-wizard", "routes": listing})

    async def refuse_route(request: Request, error: Exception) -> Response:
        status = error.status_code if isinstance(error, HTTPException) else 404
        advice = f"This server has no such route. It serves {', '.join(listing)}."
        return error_response(ApiError(status, advice, cause="There is no such route."), request.scope)

    middleware = [
        Middleware(AccessGuard, api_key=api_key, config=config),
        Middleware(Budget, most_requests=descriptors.most_requests()),
        Middleware(_answering_errors),
    ]
    if origins := config.allowed_origins:  # outside the guard, since a browser sends no key with its preflight
        cors = Middleware(CORSMiddleware, allow_origins=origins, allow_methods=("GET", "POST"), allow_headers=("*",))
        middleware.insert(0, cors)
    middleware.insert(0, Middleware(RequestLog, polled=_POLLED))
    handlers = {HTTPException: refuse_route}
    return Starlette(routes=[*routes, Route("/", index)], middleware=middleware, exception_handlers=handlers)


def create_app(provider: Provider, name: str, api_key: str | None, config: ServerConfig) -> Starlette:
    """Clients may call the model by its own name or by the distribution's `name`."""
    service = Service(provider, name, config)
    routes = [
        *openai_routes(service, "/v1"),
        *openai_routes(service, _LLAMA_STACK),
        *responses_routes(service, "/v1"),
        *responses_routes(service, _LLAMA_STACK),
        *anthropic_routes(service),
        *ollama_routes(service),
        *embedding_routes(service, config.max_queue, ("/v1", _LLAMA_STACK)),
        *triton_routes(service),
        *token_routes(service),
        *status_routes(service),
    ]
    return guarded_app(routes, api_key, config)
