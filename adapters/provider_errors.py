"""A provider's failure as one line that names the cause, and holds no key."""

import json
import re
from typing import Any

import httpx

from fanjoin.kernel.values import shorten

_HINTS = {
    401: "check the API key",
    403: "check the API key and its rights",
    404: "check the model's name and the base URL",
    405: "check the base URL",
}
_MAX_MESSAGE_CHARS = 400


def status_message(status: int, body: bytes) -> str:
    text = body.decode(errors="replace")
    try:
        said = error_message(json.loads(text))
    except (ValueError, RecursionError):
        said = re.sub(r"<[^<>]*>", " ", text).strip()
    hint = _HINTS.get(status) or ("check the base URL" if 300 <= status < 400 else "")
    return f"HTTP {status}{f' ({hint})' if hint else ''}: {said or httpx.codes.get_reason_phrase(status)}"


def error_message(body: Any) -> str:
    """Find the words in any of the shapes that servers give their errors."""
    match body:
        case {"error": inner} | {"message": inner} | {"detail": inner} | {"msg": inner} if inner:
            return error_message(inner)
        case [first, *_]:
            return error_message(first)
    return body if isinstance(body, str) else json.dumps(body)


def transport_message(error: httpx.HTTPError) -> str:
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        return f"cannot connect (check the base URL): {str(error) or 'timed out'}"
    if isinstance(error, httpx.TimeoutException):
        return "the server stopped sending, and the request timed out"
    return f"the connection broke: {str(error) or type(error).__name__}"


def one_safe_line(message: str, secrets: list[str]) -> str:
    """Providers echo a wrong key, whole or partly masked."""
    for secret in filter(None, secrets):
        # A placeholder key such as "x" must not blank out every x.
        pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<![\w-]){re.escape(secret)}(?![\w-])"
        message = re.sub(pattern, "[key]", message)
    words = shorten(message, 10 * _MAX_MESSAGE_CHARS).split()
    line = " ".join("[key]" if "****" in word else word for word in words)
    return shorten(line, _MAX_MESSAGE_CHARS)
