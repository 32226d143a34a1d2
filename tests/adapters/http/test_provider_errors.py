import json
import time
from email.utils import formatdate

import httpx
import pytest

from fanjoin import ModelError
from fanjoin.adapters.http.provider_errors import status_error, stream_error
from fanjoin.dispatch.http_faults import advertised_limits, status_fault
from support import data
from support.dialects import ADAPTERS, Wire, error, parts_of


def body(**error):
    return json.dumps({"error": error}).encode()


@pytest.mark.parametrize(
    ("status", "headers", "said", "kind"),
    [
        (429, {}, body(code="rate_limit_exceeded"), "throttled"),
        (429, {}, body(type="insufficient_quota"), "unavailable"),
        (429, {}, body(details={"error_code": "enforced_spend_limit_reached"}), "unavailable"),
        (429, {}, body(message="Request too large for gpt-4o on tokens per min"), "refused"),
        (413, {}, body(message="Request too large for model on tokens per minute"), "refused"),
        (400, {}, body(message="Your credit balance is too low"), "unavailable"),
        (400, {}, body(message="You have reached your specified API usage limits"), "unavailable"),
        (400, {}, body(message="Please pass a valid API key"), "unavailable"),
        (401, {}, b"", "unavailable"),
        (400, {}, b"", "final"),
        (422, {}, b"", "final"),
        (408, {}, b"", "transient"),
        (529, {}, b"<html>", "transient"),
        (500, {}, body(type="exceed_context_size_error"), "final"),
        (500, {"x-should-retry": "false"}, b"", "unavailable"),
        (400, {"x-should-retry": "true"}, b"", "transient"),
    ],
)
def test_a_response_s_kind(status, headers, said, kind):
    assert status_error(status, headers, said).fault.kind == kind


@pytest.mark.parametrize(
    ("said", "kind"),
    [
        ({"code": 429}, "throttled"),
        ({"type": "rate_limit_error"}, "throttled"),
        ({"type": "overloaded_error"}, "transient"),
        ({"type": "invalid_request_error", "code": "tool_use_failed"}, "malformed"),
        ({"code": "insufficient_quota"}, "unavailable"),
        ({"type": "authentication_error"}, "unavailable"),
        ({"code": "bio_policy"}, "final"),
    ],
)
def test_the_kind_of_an_error_after_http_200(said, kind):
    assert stream_error(said).fault.kind == kind


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "1.5"}, 1.5),
        ({"retry-after": "9", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "Thu, 01 Jan 1970 00:00:00 GMT"}, 0),
        *(({"retry-after": junk}, None) for junk in ("soon", "-1", "nan", "1e999", "")),
    ],
)
def test_retry_after(headers, seconds):
    assert status_fault(429, httpx.Headers(headers)).retry_after == seconds


def test_gemini_s_wait_is_read_from_its_body():
    said = b"[" + body(message="Slow down", details=[{"retryDelay": "7.5s"}]) + b"]"
    failure = status_error(429, {}, said)
    assert (failure.reason, failure.fault.retry_after) == ("HTTP 429: Slow down", 7.5)


def test_openrouter_s_error_has_the_upstream_provider_s_words():
    said = body(message="Provider returned error", metadata={"raw": "No such tool"})
    assert status_error(400, {}, said).reason.endswith("Provider returned error: No such tool")


def test_retry_after_as_a_date():
    assert (
        3000
        < status_fault(429, {"retry-after": formatdate(time.time() + 3600, usegmt=True)}).retry_after
        <= 3600
    )


@pytest.mark.parametrize(
    ("limit", "remaining", "reset", "rpm"),
    [
        ("500", "499", "120ms", 500),
        ("500", "0", "1m0s", 500),
        ("-1", "-1", "0", None),
        ("1000", "999", "1m26.4s", None),
        ("14400", "14399", "6s", None),
        ("10", "9", "100ms", None),
    ],
    ids=["a minute's", "used up", "unknown", "a day's", "a large day's", "a second's"],
)
def test_only_limits_per_minute_are_learnt(limit, remaining, reset, rpm):
    headers = {"limit": limit, "remaining": remaining, "reset": reset}
    assert (
        advertised_limits({f"x-ratelimit-{name}-requests": value for name, value in headers.items()}).get(
            "rpm"
        )
        == rpm
    )


def test_recorded_errors_are_retried_only_if_they_are_throttles():
    for row in data.public("provider_wire/errors.jsonl"):
        kind = status_error(row["status"], row["headers"], row["body"].encode()).fault.kind
        others = ("malformed",) if "tool_use_failed" in row["body"] else ("final", "unavailable")
        assert kind in (("throttled",) if row["status"] == 429 else others), row["body"]


def test_a_full_context_is_told_from_every_other_recorded_error():
    for row in data.public("provider_wire/errors.jsonl"):
        fault = status_error(row["status"], row["headers"], row["body"].encode()).fault
        assert fault.context_full == ("context_length" in row["path"] and row["status"] == 400), row["body"]


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize(
    "response",
    [
        error(400, "Your input exceeds the context window of this model.", code="context_length_exceeded"),
        error(400, "prompt is too long: 3333404 tokens > 200000 maximum"),
        error(400, "This model's maximum context length is 4096 tokens. However, you requested 5000 tokens"),
        error(400, "The decoder prompt (length 5000) is longer than the maximum model length of 4096."),
        error(500, "request (2331 tokens) exceeds the available context size (1024 tokens)"),
        [b'event: error\ndata: {"error": {"code": 500, "message": "Context size has been exceeded."}}\n\n'],
    ],
)
async def test_every_adapter_says_when_the_context_is_full(adapter, response):
    with pytest.raises(ModelError) as raised:
        await parts_of(Wire(response).model(adapter))
    assert (raised.value.fault.kind, raised.value.fault.context_full) == ("final", True)
