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
from llama_wizard.server.budget import Budget
from llama_wizard.server.config import ServerConfig
from llama_wizard.server.failures import as_api_error, error_response
from llama_wizard.server.guard import AccessGuard
from llama_wizard.server.openai.routes import openai_routes
from llama_wizard.server.service import Service
from llama_wizard.server.status import status_routes
from llama_wizard.server.triton.routes import triton_routes
from llama_wizard.server.vllm.routes import token_routes


async def _respond_to_error(request: Request, error: Exception) -> Response:
    return error_response(as_api_error(error), request.scope)


def _answering_errors(app: ASGIApp) -> ASGIApp:
    """Starlette's own handler raises a bug again, and uvicorn would then log its text, which may quote a prompt."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except Exception as error:
            await error_response(as_api_error(error), scope)(scope, receive, send)

    return answer


def guarded_app(routes: list[Route], api_key: str | None, config: ServerConfig) -> Starlette:
    """Serves any routes with this server's access rules, limits and error shapes."""
    middleware = [
        Middleware(AccessGuard, api_key=api_key, config=config),
        Middleware(Budget, most_requests=descriptors.most_requests()),
        Middleware(_answering_errors),
    ]
    if origins := config.allowed_origins:  # outside the guard, since a browser sends no key with its preflight
        cors = Middleware(CORSMiddleware, allow_origins=origins, allow_methods=("GET", "POST"), allow_headers=("*",))
        middleware.insert(0, cors)
    return Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _respond_to_error})


def create_app(provider: Provider, name: str, api_key: str | None, config: ServerConfig) -> Starlette:
    """Clients may call the model by its own name or by the distribution's `name`."""
    service = Service(provider, name, config)
    routes = [
        *openai_routes(service, "/v1"),
        *openai_routes(service, "/v1/openai/v1"),  # where Llama Stack 0.2 had them
        *triton_routes(service),
        *token_routes(service),
        *status_routes(service),
    ]
    return guarded_app(routes, api_key, config)
