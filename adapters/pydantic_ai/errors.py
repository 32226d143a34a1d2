"""A failure in pydantic-ai or an SDK, as the fault that our HTTP adapters would report."""

import json
import re
from dataclasses import replace

from pydantic_ai import exceptions as ai

from fanjoin.adapters.http.provider_errors import one_safe_line, status_error, transport_error
from fanjoin.dispatch.faults import Fault, FaultKind, Throttled
from fanjoin.kernel.errors import FINAL, ModelError, describe

# pydantic-ai knows what a provider's codes mean where the status misleads, or is missing in mid-stream.
_KINDS: dict[type[ai.ModelAPIError], FaultKind] = {
    ai.ModelQuotaExceededError: "unavailable",
    ai.ModelAuthenticationError: "unavailable",
    ai.ModelNotFoundError: "unavailable",
    ai.ModelRateLimitError: "throttled",
    ai.ModelServerError: "transient",
    ai.ModelUnavailableError: "transient",
    ai.ModelConnectionError: "transient",
}
# The names of botocore's and google-auth's errors, which pydantic-ai lets pass.
_NO_CREDENTIALS = re.compile(r"Credentials?Error|Token\w*Error|RefreshError")
# When AWS refuses a signature, it quotes the request's headers.
_SESSION_TOKEN = re.compile(r"x-amz-security-token:\s*([\w+/=-]+)")


def model_error(error: Exception, secrets: list[str]) -> ModelError:
    failure = _translated(error)
    secrets = [*secrets, *_SESSION_TOKEN.findall(failure.reason)]
    return ModelError(one_safe_line(failure.reason, secrets), fault=failure.fault)


def _translated(error: Exception) -> ModelError:
    if isinstance(error, ModelError):
        return error
    if isinstance(error, ExceptionGroup):  # from a FallbackModel, which is worth retrying if any member is
        failures = [_translated(each) for each in error.exceptions]
        return next((it for it in failures if it.fault.kind in ("throttled", "transient")), failures[-1])
    if isinstance(error, Throttled):
        return ModelError(str(error), fault=Fault("throttled", error.retry_after))
    if isinstance(error, ai.ModelAPIError):
        return _api_error(error)
    if isinstance(error, ai.UserError | ai.ContentFilterError):
        return ModelError(error.message, fault=FINAL)
    if _NO_CREDENTIALS.search(type(error).__name__):
        return ModelError(f"check the credentials: {describe(error)}", fault=Fault("unavailable"))
    return transport_error(error)


def _api_error(error: ai.ModelAPIError) -> ModelError:
    if isinstance(error, ai.ModelHTTPError):
        failure = status_error(error.status_code, error.headers or {}, _body(error.body))
    else:
        is_final = isinstance(error, ai.ModelRequestRejectedError)
        failure = ModelError(error.message, fault=FINAL if is_final else None)
    fault = failure.fault
    if isinstance(error, ai.ModelContextWindowExceededError):
        fault = Fault("final", context_full=True)
    elif fault.kind in ("final", "transient", "throttled") and not fault.context_full:
        kind = next((kind for each, kind in _KINDS.items() if isinstance(error, each)), fault.kind)
        # A 429 is always worth the wait, unless the quota is spent.
        kind = fault.kind if (fault.kind, kind) == ("throttled", "transient") else kind
        fault = replace(fault, kind=kind, retry_after=fault.retry_after or error.retry_after)
    return ModelError(failure.reason, fault=fault)


def _body(body: object) -> bytes:
    match body:
        case {"Error": {"Code": code, "Message": message}}:  # boto3 has parsed it
            body = {"message": f"{code}: {message}"}
    text = body if isinstance(body, str) else json.dumps(body, default=str) if body else ""
    return text.encode(errors="replace")
