"""Every failure as a status and an error body."""

import json
import logging
import traceback

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from llama_wizard.errors import BadInputError, BusyError, ContextLengthError, OptionError, UserError
from llama_wizard.generation import Json

logger = logging.getLogger(__name__)

_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_LONGEST_MESSAGE = 1000  # a message can quote what the client sent


def json_response(content: object, status: int = 200) -> Response:
    """In ASCII, which can hold any string that a client or a model can produce."""
    return Response(json.dumps(content), status, _HEADERS.get(status), "application/json")


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message[:_LONGEST_MESSAGE], param, code

    def body(self, path: str) -> Json:
        """In Triton's shape on its routes, and in OpenAI's on all others."""
        if path.startswith("/v2/"):
            return {"error": self.message}
        kind = "rate_limit_error" if self.status == 429 else "server_error" if self.status >= 500 else None
        details = {"message": self.message, "type": kind or "invalid_request_error"}
        return {"error": {**details, "param": self.param, "code": self.code}}

    def response(self, path: str) -> Response:
        return json_response(self.body(path), self.status)


def _invalid_body(error: ValidationError) -> ApiError:
    detail = error.errors(include_url=False, include_input=False)[0]
    param = ".".join(str(part) for part in detail["loc"] if part != "[key]")[:_LONGEST_MESSAGE] or None
    if detail["type"] == "extra_forbidden":
        return ApiError(400, f"This server does not support {param}. Leave it out.", param, "unsupported_parameter")
    message = "Input should be an object" if detail["type"] == "model_type" else detail["msg"]
    return ApiError(400, f"{param or 'The request body'}: {message.removeprefix('Value error, ')}.", param)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ValidationError():
            return _invalid_body(error)
        case ContextLengthError():
            return ApiError(400, str(error), code="context_length_exceeded")
        case OptionError():
            return ApiError(400, str(error), error.option)
        case BadInputError():
            return ApiError(400, str(error))
        case BusyError():
            return ApiError(429, str(error), code="rate_limit_exceeded")
        case UserError():
            return ApiError(503, str(error))
        case HTTPException():
            return ApiError(error.status_code, error.detail)
    # Without the exception's own text, which could quote the prompt.
    logger.error(
        "A request failed with %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
    return ApiError(500, "The request failed because of a bug in llama-wizard. The server's log has the details.")
