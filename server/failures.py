"""Every failure as a status and an error body."""

import logging
import traceback

from pydantic import ValidationError
from starlette.responses import Response
from starlette.types import Scope

from llama_wizard.errors import BadInputError, BusyError, ContextLengthError, OptionError, UserError
from llama_wizard.generation import Json
from llama_wizard.server.encoding import json_response
from llama_wizard.server.request_log import entry_of

logger = logging.getLogger(__name__)

_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_LONGEST_MESSAGE = 1000  # a message can quote what the client sent
_TOO_LONG = "maximum context length"  # LiteLLM and aider look for these words


class ApiError(Exception):
    """A failure as a client is told it: an HTTP status, a message, and the option at fault.

    The log shows `cause`. It is the message, unless that might quote a prompt.
    """

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None, cause: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message[:_LONGEST_MESSAGE]
        self.param = param and param[:_LONGEST_MESSAGE]
        self.code = code
        self.cause = cause or self.message


def openai_error(error: ApiError) -> Json:
    kind = "rate_limit_error" if error.status == 429 else "server_error" if error.status >= 500 else None
    details = {"message": error.message, "type": kind or "invalid_request_error"}
    return {"error": {**details, "param": error.param, "code": error.code}}


def anthropic_error(error: ApiError) -> Json:
    kind = _ANTHROPIC_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    preface = "prompt is too long. " if error.code == "context_length_exceeded" else ""  # Anthropic's own words
    return {"type": "error", "error": {"type": kind, "message": preface + error.message}}


def plain_error(error: ApiError) -> Json:
    """Ollama's and Triton's shape."""
    return {"error": error.message}


def error_body(error: ApiError, path: str) -> Json:
    """In the shape of the API that `path` belongs to, and in OpenAI's on all other routes."""
    if path.startswith(("/v2/", "/api/")):
        return plain_error(error)
    return anthropic_error(error) if path.startswith("/v1/messages") else openai_error(error)


def error_response(error: ApiError, scope: Scope) -> Response:
    entry_of(scope).cause = error.cause
    return json_response(error_body(error, scope["path"]), error.status, _HEADERS.get(error.status))


def _invalid_body(error: ValidationError) -> ApiError:
    detail = error.errors(include_url=False, include_input=False)[0]
    param = ".".join(str(part) for part in detail["loc"] if part != "[key]") or None
    message = "Input should be an object" if detail["type"] == "model_type" else detail["msg"]
    subject = param or "The request body"
    cause = f"{subject} is not valid ({detail['type']})."
    return ApiError(400, f"{subject}: {message.removeprefix('Value error, ')}.", param, cause=cause)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ValidationError():
            return _invalid_body(error)
        case ContextLengthError():
            preface = "" if _TOO_LONG in str(error) else f"The prompt exceeds the model's {_TOO_LONG}. "
            cause = "The prompt is longer than max_seq_len."
            return ApiError(400, f"{preface}{error}", code="context_length_exceeded", cause=cause)
        case OptionError():
            return ApiError(400, str(error), error.option, cause=f"{error.option} was refused.")
        case BadInputError():
            return ApiError(400, str(error), cause="The provider refused the request.")
        case BusyError():
            return ApiError(429, str(error), code="rate_limit_exceeded", cause="The queue is full.")
        case UserError():
            return ApiError(503, str(error), cause="The provider failed.")
    # Without the exception's own text, which could quote the prompt.
    logger.error(
        "A request failed with %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
    return ApiError(500, "The request failed because of a bug in llama-wizard. The server's log has the details.")
