"""Refusals, each in the shape that its protocol's clients read."""

import json
import logging

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from la_jax.errors import ImageError, LaJaxError, OptionError, PromptError
from la_jax.files.paths import without_folders

log = logging.getLogger("la_jax.server")

_RETRY_SECONDS = 5


class Refusal(LaJaxError):
    def __init__(self, message: str, status: int = 400, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field = status, field


def refusal_of(error: BaseException) -> Refusal:
    """A failure of our own is logged, and its details stay here."""
    match error:
        case Refusal():
            return error
        case ImageError() | OptionError() | PromptError():
            return Refusal(str(error))
        case HTTPException():
            return Refusal(f"{error.detail}: see /openapi.json.", error.status_code)
        case ValidationError():
            first = error.errors(include_input=False)[0]
            field = ".".join(map(str, first["loc"]))[:80]
            if first["type"] == "extra_forbidden":
                return Refusal(f"{field} is not supported: leave it out.", field=field)
            return Refusal(
                f"{field or 'The body'} is not valid: {first['msg']}.", field=field or None
            )
        case LaJaxError():
            log.error("%s", error)
            return Refusal(without_folders(str(error)), 500)
    log.error("A request failed: %r", error)
    return Refusal("The server failed: its log says why.", 500)


def error_body(path: str, refusal: Refusal) -> dict[str, object]:
    status, message = refusal.status, str(refusal)
    if path.startswith("/anylabeling"):
        code = "INVALID_REQUEST" if status < 500 else "INFERENCE_ERROR"
        return {"success": False, "error": {"code": code, "message": message}}
    if path.startswith("/label-studio"):
        return {"status": status, "detail": message}
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = kinds.get(status, "invalid_request_error" if status < 500 else "server_error")
    code_or_none = status if path == "/v1/detection" else None  # LocalAI's is a number
    return {
        "error": {"message": message, "type": kind, "param": refusal.field, "code": code_or_none}
    }


def error_response(path: str, refusal: Refusal) -> JSONResponse:
    headers = {
        401: {"WWW-Authenticate": "Bearer"},
        429: {"Retry-After": str(_RETRY_SECONDS)},
        500: {"X-Should-Retry": "false"},  # or OpenAI's clients have the work done three times
        503: {"Retry-After": str(_RETRY_SECONDS)},
    }
    if path.startswith("/label-studio") and refusal.status < 500:  # it shows only the status
        log.warning("Label Studio's request was refused: %s", refusal)
    return AsciiJSON(error_body(path, refusal), refusal.status, headers.get(refusal.status))


class AsciiJSON(JSONResponse):
    """A request's own text may not be valid Unicode."""

    def render(self, content: object) -> bytes:
        return json.dumps(content).encode()
