"""A provider's failure: its kind, and one line that names the cause and holds no key."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import httpx

from fanjoin.dispatch.faults import Fault
from fanjoin.dispatch.http_faults import status_fault
from fanjoin.kernel.errors import ModelError, describe, leaf
from fanjoin.kernel.values.previews import shorten

_HINTS = {
    401: "check the API key",
    403: "check the API key and its rights",
    404: "check the model's name and the base URL",
    405: "check the base URL",
}
_MAX_MESSAGE_CHARS = 400
_MAX_FEEDBACK_CHARS = 4000

_OUT_OF_CREDIT = re.compile(
    r"insufficient_quota|credit.balance|billing_(?:not_active|error)|spend_limit|usage_limit_exceeded"
    r"|specified (?:workspace )?API usage limits"
)
_WRONG_KEY = re.compile(r"authentication_error|permission_error|API_KEY_INVALID|valid API key")
_NEVER_FITS = re.compile(r"request too large", re.IGNORECASE)
_THROTTLED = re.compile(r"rate_?limit|too_many_requests|slow_down|resource_exhausted", re.IGNORECASE)
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|too_many_prompt_tokens|(?:prompt|input) (?:is )?too long"
    r"|max(?:imum)? (?:context|model|prompt) length|context size has been exceeded"
    r"|input token count.{0,40}exceeds"
    r"|exceeds? (?:the )?(?:available )?context (?:window|size|limit)|reduce the length of the messages",
    re.IGNORECASE,
)
_BAD_REQUEST = re.compile(r"invalid_request|context_length|exceed_context")
_FORBIDDEN = re.compile(r"invalid_prompt|_policy|content_filter|request_too_large|residency_mismatch")
_BAD_CALL = re.compile(r'"tool_use_failed"')
_RETRY_DELAY = re.compile(r'"retryDelay": ?"(\d{1,9}(?:\.\d+)?)s"')


class StaleConnection(httpx.TransportError):
    """The failure of a kept-alive connection that the server had closed.

    The next request gets a new connection. Retrying is left to the caller, as it counts against the quota.
    """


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
    elif _THROTTLED.search(text):
        status = 429
    else:
        status = 400 if any(each.search(text) for each in (_BAD_REQUEST, _FORBIDDEN, _WRONG_KEY)) else 500
    return ModelError(error_message(error), fault=_fault(status, {}, text))


def _fault(status: int, headers: Mapping[str, str], body: str) -> Fault:
    if _BAD_CALL.search(body):  # Groq checks calls itself. Its error quotes the call, so it may say anything.
        said = shorten(body, _MAX_FEEDBACK_CHARS)
        return Fault(
            "malformed", feedback=f"Your tool call was refused, and did not run. Correct it.\n{said}"
        )
    if _OUT_OF_CREDIT.search(body) or (status == 400 and _WRONG_KEY.search(body)):
        return Fault("unavailable")  # whatever the status, no wait will help, but another model may
    if status in (413, 429) and _NEVER_FITS.search(body):
        return Fault("refused")
    if status != 429 and _OVERFLOW.search(body):
        return Fault("final", context_full=True)
    if status >= 500 and _BAD_REQUEST.search(body):
        return Fault("final")
    fault = status_fault(status, headers)
    if fault.retry_after is None and (delay := _RETRY_DELAY.search(body)):  # Gemini says it in the body
        return replace(fault, retry_after=float(delay[1]))
    return fault


def error_message(body: Any) -> str:
    """Find the words in any of the shapes that servers give their errors."""
    match body:
        case {"message": str(said), "metadata": {"raw": str(upstream)}}:
            return f"{said}: {upstream}"
        case {"msg": str(said), "loc": [*_, field]}:
            return f"{field}: {said}"
        case {"error": inner} | {"message": inner} | {"detail": inner} | {"msg": inner} if inner:
            return error_message(inner)
        case [first, *_]:
            return error_message(first)
    return body if isinstance(body, str) else json.dumps(body)


def transport_error(error: Exception) -> ModelError:
    if isinstance(error, StaleConnection):
        return ModelError(f"the connection broke: {error}", fault=Fault("stale"))
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        return ModelError(f"cannot connect (check the base URL): {str(error) or 'timed out'}")
    if isinstance(error, httpx.TimeoutException | TimeoutError):
        return ModelError("the reply stalled, and the request timed out")
    if isinstance(error, httpx.HTTPError | OSError):
        return ModelError(f"the connection broke: {str(error) or type(error).__name__}")
    return ModelError(describe(leaf(error)))


def one_safe_line(message: str, secrets: list[str]) -> str:
    """The message as one short line with no key in it. Providers echo a wrong key, whole or masked."""
    for secret in filter(None, secrets):
        # A placeholder key such as "x" must not blank out every x.
        pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<![\w-]){re.escape(secret)}(?![\w-])"
        message = re.sub(pattern, "[key]", message)
    words = shorten(message, 10 * _MAX_MESSAGE_CHARS).split()
    line = " ".join("[key]" if "****" in word else word for word in words)
    return shorten(line, _MAX_MESSAGE_CHARS)
