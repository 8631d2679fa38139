"""One HTTP exchange with another server, which any thread can break off."""

import base64
import http.client
import json
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from llama_wizard.addresses import is_loopback
from llama_wizard.errors import BadInputError, BusyError, ContextLengthError, OptionError, UserError
from llama_wizard.generation import Json

CONNECT_SECONDS = 10
_LARGEST_REPLY = 64 * 2**20
_LONGEST_MESSAGE = 1000


@dataclass(frozen=True)
class Endpoint:
    """A server's address, and the key that it wants."""

    base_url: str
    api_key: str | None = field(default=None, repr=False)

    def refusal(self, status: int, content: object) -> UserError:
        """Servers write an error as OpenAI does, as its inner part alone, or as plain text."""
        error = content.get("error", content) if isinstance(content, dict) else content
        details = error if isinstance(error, dict) else {"message": error}
        message = str(details.get("message") or details.get("detail") or "").strip()
        message = (message.replace(self.api_key, "***") if self.api_key else message)[:_LONGEST_MESSAGE]
        if status == 401:
            return UserError(f"{self.base_url} refused the key.", "Check the variable that api_key names.")
        if "context_length_exceeded" in str(details.get("code")) or "exceed_context" in str(details.get("type")):
            return ContextLengthError(message)
        if status == 400 and "maximum context length" in message:
            return ContextLengthError(message)
        if status in (400, 413, 422) and message:
            return OptionError(str(details["param"]), message) if details.get("param") else BadInputError(message)
        return (BusyError if status == 429 else UserError)(f"{self.base_url} answered HTTP {status}. {message}".strip())


class Call:
    """Requests to an endpoint that can be cancelled. It follows no redirect, so the key goes to no other address."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._headers = {"Content-Type": "application/json"}
        if endpoint.api_key:
            if not (endpoint.api_key.isascii() and endpoint.api_key.isprintable()):  # http.client's error would show it
                raise BadInputError("The API key can't go into a header.", "Set it to one line of ASCII text.")
            self._headers["Authorization"] = f"Bearer {endpoint.api_key}"
        self._socket: socket.socket | None = None
        self.cancelled = threading.Event()

    def cancel(self) -> None:
        self.cancelled.set()
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _connect(self, url: str) -> tuple[http.client.HTTPConnection, str]:
        """The connection, and the target for its request line, which is the whole URL for an HTTP proxy."""
        parts = urlsplit(url)
        host = parts.hostname or ""
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        port, address = parts.port or kind.default_port, getproxies().get(parts.scheme)
        if not address or is_loopback(host) or proxy_bypass(host):
            return kind(host, port, timeout=CONNECT_SECONDS), parts.path
        try:
            proxy = urlsplit(address if "://" in address else f"http://{address}")
            connection = kind(proxy.hostname or "", proxy.port or 80, timeout=CONNECT_SECONDS)
        except (ValueError, http.client.InvalidURL):  # their messages can quote the password
            fix = "Write it as http://HOST:PORT, and percent-encode any password."
            raise BadInputError(f"{parts.scheme}_proxy is not an address.", fix) from None
        login = base64.b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
        proxy_headers = {"Proxy-Authorization": f"Basic {login}"} if proxy.username else {}
        if parts.scheme == "https":
            connection.set_tunnel(host, port, proxy_headers)
            return connection, parts.path
        self._headers |= proxy_headers
        return connection, url

    def _lines(self, url: str, body: Json | None, timeout: float | None) -> Iterator[bytes]:
        connection, target = self._connect(url)
        try:
            connection.connect()
            self._socket = connection.sock
            connection.sock.settimeout(timeout)
            if self.cancelled.is_set():
                return
            content = None if body is None else json.dumps(body).encode()
            connection.request("GET" if body is None else "POST", target, content, self._headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    text = response.read(_LARGEST_REPLY).decode(errors="replace")
                    raise self._endpoint.refusal(response.status, _parsed(text))
                yield from iter(lambda: response.readline(_LARGEST_REPLY), b"")
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            verb = "Lost the connection to" if self._socket else "Can't reach"
            fix = "Check that the server is running, and that base_url is its address."
            raise UserError(f"{verb} {self._endpoint.base_url}: {cause}.", fix) from error
        finally:
            connection.close()

    def get(self, url: str, timeout: float = CONNECT_SECONDS) -> object:
        return _parsed(b"".join(self._lines(url, None, timeout)).decode(errors="replace"))

    def post(self, route: str, body: Json) -> object:
        """Waits without limit, as `events` does."""
        return _parsed(b"".join(self._lines(self._endpoint.base_url + route, body, None)).decode(errors="replace"))

    def events(self, route: str, body: Json) -> Iterator[Json]:
        """Waits without limit: the server may be loading its model, or have a queue."""
        for line in self._lines(self._endpoint.base_url + route, body, None):
            name, _, text = line.decode(errors="replace").partition(":")
            if name != "data":
                continue
            if text.strip() == "[DONE]":
                return
            event = _parsed(text)
            if not isinstance(event, dict) or event.get("error"):
                raise self._endpoint.refusal(_status_in(event), event)
            yield event


def _status_in(event: object) -> int:
    """vLLM finds some requests bad only once the stream has begun, and gives the status in the event."""
    match event:
        case {"error": {"code": int(code)}} if 400 <= code < 600:
            return code
    return 500


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
