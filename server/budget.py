"""Limits how many requests are open, and the memory that their bodies and unsent answers hold."""

from starlette.types import ASGIApp, Receive, Scope, Send

from llama_wizard.generation import Chunk
from llama_wizard.server.failures import ApiError, error_response
from llama_wizard.server.guard import LIVENESS_PATHS

BUDGET_BYTES = 512 * 2**20
# Roughly what Python's objects take.
_CHUNK_BYTES = 300
_SCORE_BYTES = 200
_KEY = "llama_wizard.account"


def _busy(what: str) -> ApiError:
    return ApiError(429, f"The server holds too {what} at once. Try again shortly.", code="rate_limit_exceeded")


def size_of(chunk: Chunk) -> int:
    """An estimate of the memory that a chunk holds until it is sent."""
    scores = sum(1 + len(score.alternatives) for score in chunk.scores)
    own = _CHUNK_BYTES + len(chunk.text) + len(chunk.reasoning) + scores * _SCORE_BYTES
    return own + sum(map(size_of, chunk.runners_up))


class Account:
    """The part of the budget that one request holds."""

    def __init__(self, budget: "Budget") -> None:
        self._budget = budget
        self.held = 0

    def charge(self, size: int) -> None:
        """A request may hold no more than it leaves free, so large ones are refused while small ones still fit."""
        if self.held + size > BUDGET_BYTES // 2:
            problem = f"The request and its unsent answers would take over {BUDGET_BYTES // 2**21} MiB of memory."
            raise ApiError(400, f"{problem} Ask for fewer choices or logprobs, or read the answer as a stream.")
        if self.held + size > self._budget.free - size:
            raise _busy("much data")
        self.held += size
        self._budget.free -= size

    def release(self, size: int) -> None:
        self.held -= size
        self._budget.free += size


def account_of(scope: Scope) -> Account:
    account: Account = scope[_KEY]
    return account


class Budget:
    """Middleware that gives each request an `Account`. Health checks are never refused."""

    def __init__(self, app: ASGIApp, most_requests: int) -> None:
        self._app = app
        self._places = most_requests
        self.free = BUDGET_BYTES

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._places <= 0 and scope["path"] not in LIVENESS_PATHS:
            await error_response(_busy("many requests"), scope)(scope, receive, send)
            return
        account = scope[_KEY] = Account(self)
        self._places -= 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._places += 1
            account.release(account.held)
