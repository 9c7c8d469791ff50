"""JSON replies. Every failure is a status and `{"error": one sentence}`."""

from collections.abc import Mapping
from dataclasses import dataclass
from traceback import walk_tb

import msgspec
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, Response

from ...engine import Cancelled, InputError, LesioncapError, TimedOut
from ..reporting.text import printable, tell


@dataclass
class Problem:
    error: str


def reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def page_reply(html: str) -> Response:
    """Returns a page that no other site may frame."""
    return HTMLResponse(html, headers={"Content-Security-Policy": "frame-ancestors 'none'"})


def refusal(error: Exception) -> Response:
    """Returns the response for an error. An unexpected one is a 500, and is logged."""
    status, headers = 422, None
    if isinstance(error, HTTPException):
        status, sentence, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, RequestValidationError | ValidationError):
        first = error.errors()[0]
        cause = "there is no such option" if first["type"] == "extra_forbidden" else first["msg"]
        sentence = f"`{first['loc'][-1]}` cannot be used: {cause[0].lower()}{cause[1:]}."
    elif isinstance(error, InputError):
        sentence = str(error)
    elif isinstance(error, TimedOut):
        status, sentence = 504, "The request was not done within its own `timeout`."
    elif isinstance(error, Cancelled):
        status, sentence = 503, "The request was given up."
    else:
        status, sentence = 500, str(error) if isinstance(error, LesioncapError) else "The server failed."
        log_failure(error)
    return reply(Problem(printable(sentence)), status, headers)


def log_failure(error: Exception) -> None:
    """Logs an error's type and stack, innermost call last. Its message is left out, since it may quote the upload."""
    tell(f"A request failed with {type(error).__name__}.")
    for frame, line in walk_tb(error.__traceback__):
        tell(f"  {frame.f_code.co_filename}, line {line}, in {frame.f_code.co_name}")
