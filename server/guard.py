"""Keeps out web pages and, when there is a key, anyone without it."""

import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from llama_wizard.addresses import is_loopback
from llama_wizard.server.config import ANY, ServerConfig
from llama_wizard.server.failures import ApiError, error_response

LIVENESS_PATHS = ("/health", "/v1/health", "/v2/health/live")
# A container's names for the machine that runs it. Like `.localhost`, no web site can own one.
_CONTAINER_HOSTS = ("host.docker.internal", "gateway.docker.internal", "host.containers.internal")


def _host_in(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_local(host: str) -> bool:
    name = host.removesuffix(".")
    return is_loopback(name) or name.endswith(".localhost")


class AccessGuard:
    """Middleware that checks each request's `Host`, `Origin` and key."""

    def __init__(self, app: ASGIApp, api_key: str | None, config: ServerConfig) -> None:
        self._app, self._api_key, self._config = app, api_key, config
        # A server on a network can't know all of its names. It always has a key, which guards it instead.
        self._takes_any_host = ANY in config.allowed_hosts or not (config.is_loopback or config.allowed_hosts)

    def _has_key(self, headers: Headers, api_key: str) -> bool:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        offered = (given if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(hmac.compare_digest(key.strip().encode("latin-1"), api_key.encode()) for key in offered)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        if self._api_key and path in LIVENESS_PATHS:
            return None
        # A web page can reach loopback too, but it can't hide its own name in these two headers.
        host, origin = _host_in(f"//{headers.get('host', '')}"), headers.get("origin")
        if not (self._takes_any_host or _is_local(host) or host in (*_CONTAINER_HOSTS, *self._config.allowed_hosts)):
            return ApiError(403, "This server does not answer to that Host. Add it to allowed_hosts.")
        if origin is not None and not (_is_local(_host_in(origin)) or {ANY, origin} & {*self._config.allowed_origins}):
            return ApiError(403, "This server does not answer web pages from that Origin. Add it to allowed_origins.")
        if self._api_key and not self._has_key(headers, self._api_key):
            advice = "Send the server's key as `Authorization: Bearer KEY`, or in `X-Api-Key`."
            return ApiError(401, advice, code="invalid_api_key")
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (error_response(refusal, scope) if refusal else self._app)(scope, receive, send)
