"""The HTTP routes."""

import time
from contextlib import suppress
from typing import TypeVar

from fastapi import FastAPI, Request
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from llama_wizard import __version__
from llama_wizard.errors import BadInputError, UserError
from llama_wizard.model_names import resolve_model
from llama_wizard.providers.protocol import Provider
from llama_wizard.server.config import ServerConfig
from llama_wizard.server.exchange import Exchange
from llama_wizard.server.failures import ApiError, as_api_error
from llama_wizard.server.guard import AccessGuard
from llama_wizard.server.requests import ChatBody, CompletionBody, GenerationBody
from llama_wizard.server.responses import ChatWriter, CompletionWriter, Json

LARGEST_BODY = 8 * 2**20

BodyT = TypeVar("BodyT", bound=GenerationBody)


async def _read(request: Request, body_type: type[BodyT]) -> BodyT:
    raw = bytearray()
    try:
        async for piece in request.stream():
            raw += piece
            if len(raw) > LARGEST_BODY:
                raise ApiError(413, f"The request body is over {LARGEST_BODY // 2**20} MiB.")
    except ClientDisconnect:
        raise ApiError(400, "The request body ended early.") from None
    return body_type.model_validate_json(raw)


async def _respond_to_error(request: Request, error: Exception) -> Response:
    return as_api_error(error).response()


def create_app(provider: Provider, name: str, api_key: str | None, config: ServerConfig) -> FastAPI:
    """Clients may call the model by its own name or by the distribution's `name`."""
    app = FastAPI(title="llama-wizard", version=__version__, docs_url=None, redoc_url=None, openapi_url=None)
    app.add_middleware(AccessGuard, api_key=api_key)
    for error_type in (ApiError, UserError, ValidationError, HTTPException, Exception):
        app.add_exception_handler(error_type, _respond_to_error)
    model = provider.info.model
    card = {
        "id": model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "llama-wizard",
        "max_model_len": provider.info.max_seq_len,
    }

    def served_name(asked: str | None) -> str:
        with suppress(BadInputError):
            if not asked or asked in (name, model) or resolve_model(asked) == model:
                return asked or model
        raise ApiError(404, f"This server runs {model!r}, not {asked!r}.", "model", "model_not_found")

    @app.get("/health")
    async def health() -> Response:
        fault = provider.fault()
        return JSONResponse({"status": "error", "message": fault}, 503) if fault else JSONResponse({"status": "ok"})

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{asked:path}")
    async def show_model(asked: str) -> Json:
        served_name(asked)
        return card

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = await _read(request, CompletionBody)
        writer = CompletionWriter(served_name(body.model), body.logprobs is not None)
        return Exchange(provider, body, body.requests(), writer)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = await _read(request, ChatBody)
        writer = ChatWriter(served_name(body.model), body.logprobs, body.stream)
        return Exchange(provider, body, body.requests(), writer)

    return app
