"""A provider's failure: its kind, and one line that names the cause and holds no key."""

import json
import re
from collections.abc import Mapping
from typing import Any

import httpx

from fanjoin.adapters.connections import StaleConnection
from fanjoin.dispatch.faults import Fault
from fanjoin.kernel.errors import ModelError
from fanjoin.kernel.http_faults import status_fault
from fanjoin.kernel.values import shorten

_HINTS = {
    401: "check the API key",
    403: "check the API key and its rights",
    404: "check the model's name and the base URL",
    405: "check the base URL",
}
_MAX_MESSAGE_CHARS = 400

_SPENT = re.compile(r"insufficient_quota|credit_balance|billing_not_active|spend_limit|usage_limit_exceeded")
_NEVER_FITS = re.compile(r"request too large", re.IGNORECASE)
_THROTTLED = re.compile(r"rate_limit|slow_down|resource_exhausted", re.IGNORECASE)
_BAD_REQUEST = re.compile(r"invalid_request|context_length|exceed_context")


def status_error(status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
    text = body.decode(errors="replace")
    try:
        said = error_message(json.loads(text))
    except (ValueError, RecursionError):
        said = re.sub(r"<[^<>]*>", " ", text).strip()
    hint = _HINTS.get(status) or ("check the base URL" if 300 <= status < 400 else "")
    reason = f"HTTP {status}{f' ({hint})' if hint else ''}: {said or httpx.codes.get_reason_phrase(status)}"
    return ModelError(reason, fault=_fault(status, headers, text))


def stream_error(error: Any) -> ModelError:
    """An error that came after HTTP 200. What it would have been as a status is told from its body."""
    text = json.dumps(error)
    if code := re.search(r'"(?:code|status|status_code)": "?([45]\d\d)\b', text):
        status = int(code[1])
    else:
        status = 429 if _THROTTLED.search(text) else 400 if _BAD_REQUEST.search(text) else 500
    return ModelError(error_message(error), fault=_fault(status, {}, text))


def _fault(status: int, headers: Mapping[str, str], body: str) -> Fault:
    if _SPENT.search(body):  # this and the next come as 429 too, but no wait will help
        return Fault("unavailable")
    if status == 429 and _NEVER_FITS.search(body):
        return Fault("refused")
    return Fault("final") if status >= 500 and _BAD_REQUEST.search(body) else status_fault(status, headers)


def error_message(body: Any) -> str:
    """Find the words in any of the shapes that servers give their errors."""
    match body:
        case {"error": inner} | {"message": inner} | {"detail": inner} | {"msg": inner} if inner:
            return error_message(inner)
        case [first, *_]:
            return error_message(first)
    return body if isinstance(body, str) else json.dumps(body)


def transport_error(error: httpx.HTTPError) -> ModelError:
    if isinstance(error, StaleConnection):
        return ModelError(f"the connection broke: {error}", fault=Fault("stale"))
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        return ModelError(f"cannot connect (check the base URL): {str(error) or 'timed out'}")
    if isinstance(error, httpx.TimeoutException):
        return ModelError("the server stopped sending, and the request timed out")
    return ModelError(f"the connection broke: {str(error) or type(error).__name__}")


def one_safe_line(message: str, secrets: list[str]) -> str:
    """Providers echo a wrong key, whole or partly masked."""
    for secret in filter(None, secrets):
        # A placeholder key such as "x" must not blank out every x.
        pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<![\w-]){re.escape(secret)}(?![\w-])"
        message = re.sub(pattern, "[key]", message)
    words = shorten(message, 10 * _MAX_MESSAGE_CHARS).split()
    line = " ".join("[key]" if "****" in word else word for word in words)
    return shorten(line, _MAX_MESSAGE_CHARS)
