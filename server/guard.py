"""Keeps out web pages and, when there is a key, anyone without it."""

import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from llama_wizard.addresses import is_loopback
from llama_wizard.server.config import ANY, ServerConfig
from llama_wizard.server.failures import ApiError

LIVENESS_PATHS = ("/health", "/v1/health", "/v2/health/live")


def _host_in(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


class AccessGuard:
    def __init__(self, app: ASGIApp, api_key: str | None, config: ServerConfig) -> None:
        self._app, self._api_key, self._config = app, api_key, config
        # On a network it has names that it can't know, and the key guards it.
        self._takes_any_host = ANY in config.allowed_hosts or not (config.is_loopback or config.allowed_hosts)

    def _has_key(self, headers: Headers, api_key: str) -> bool:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        return hmac.compare_digest(given.strip().encode("latin-1"), api_key.encode()) and scheme.lower() == "bearer"

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        if self._api_key and path in LIVENESS_PATHS:
            return None
        # A web page can reach loopback too, but it can't hide its own name in these two headers.
        host, origin = _host_in(f"//{headers.get('host', '')}"), headers.get("origin")
        if not (self._takes_any_host or is_loopback(host) or host in self._config.allowed_hosts):
            return ApiError(403, "This server does not answer to that Host. Add it to allowed_hosts.")
        if origin is not None and not (
            is_loopback(_host_in(origin)) or {ANY, origin} & {*self._config.allowed_origins}
        ):
            return ApiError(403, "This server does not answer web pages from that Origin. Add it to allowed_origins.")
        if self._api_key and not self._has_key(headers, self._api_key):
            return ApiError(401, "Send the server's key as `Authorization: Bearer KEY`.", code="invalid_api_key")
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (refusal.response(scope["path"]) if refusal else self._app)(scope, receive, send)
