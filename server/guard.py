"""Keeps out web pages and, when there is a key, anyone without it."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from llama_wizard.server.failures import ApiError

OPEN_PATHS = ("/health",)


def _names_this_machine(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class AccessGuard:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        if self._api_key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode("latin-1"), self._api_key.encode())
            if path in OPEN_PATHS or (matches and scheme.lower() == "bearer"):
                return None
            return ApiError(401, "Send the server's key as `Authorization: Bearer KEY`.", code="invalid_api_key")
        # A web page can reach loopback too, but it can't hide its own name in these two headers.
        if not _names_this_machine(f"//{headers.get('host', '')}"):
            return ApiError(403, "This server answers only to localhost. Set api_key to use another name.")
        if "origin" in headers and not _names_this_machine(headers["origin"]):
            return ApiError(403, "This server does not answer web pages from other hosts.")
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)
