"""Every failure as a status and an OpenAI error body."""

import json
import logging

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from llama_wizard.errors import BadInputError, ContextLengthError, UserError
from llama_wizard.server.responses import Json

logger = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code

    def body(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return Response(json.dumps(self.body()), self.status, media_type="application/json")


def _invalid_body(error: ValidationError) -> ApiError:
    # Of a union's several complaints, the one that got furthest into the value says the most.
    detail = max(error.errors(), key=lambda detail: len(detail["loc"]))
    names = [str(part) for part in detail["loc"] if isinstance(part, int) or part.isidentifier()]
    param = ".".join(name for name in names if name != "str") or None
    if detail["type"] == "extra_forbidden":
        param = param or str(detail["loc"][-1])
        return ApiError(400, f"This server does not support {param}. Leave it out.", param, "unsupported_parameter")
    return ApiError(400, f"{param or 'The request body'}: {detail['msg']}.", param)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ValidationError():
            return _invalid_body(error)
        case ContextLengthError():
            return ApiError(400, str(error), code="context_length_exceeded")
        case BadInputError():
            return ApiError(400, str(error))
        case UserError():
            return ApiError(503, str(error))
        case HTTPException():
            return ApiError(error.status_code, error.detail)
    logger.error("A request failed.", exc_info=error)
    return ApiError(500, "The request failed because of a bug in llama-wizard. The server's log has the details.")
