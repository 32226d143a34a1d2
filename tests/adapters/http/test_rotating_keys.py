"""An `api_key` that is a function is asked for each request, and what it gives is never shown."""

import json
import logging
from itertools import count

import pytest

from fanjoin.adapters import OpenAIChat
from support import real_time
from support.dialects import ADAPTERS, Wire, error, written
from support.provider import provider
from support.runs import ask, solve


def tokens():
    numbers = count(1)

    async def token():
        return f"secret-token-{next(numbers)}"

    return token


@pytest.mark.parametrize("adapter", ADAPTERS)
async def test_each_retry_has_a_new_one(adapter):
    wire = Wire(error(503, "busy"), error(401, "expired"), written(adapter, "ok"))
    assert (await solve(ask, wire.model(adapter, api_key=tokens(), retries=2))).answer == "ok"
    sent = [request.headers["authorization"] for request in wire.requests]
    assert sent == [f"Bearer secret-token-{number}" for number in (1, 2, 3)]


@real_time
@pytest.mark.parametrize("api_key", [lambda: "sync\n", lambda: tokens()()])
async def test_a_plain_function_works_with_our_own_client(api_key):
    async with provider("ok") as (url, requests):
        await solve(ask, OpenAIChat("m", base_url=url, api_key=api_key))
    assert requests[0].headers["authorization"] in ("Bearer sync", "Bearer secret-token-1")


async def fails():
    raise RuntimeError("secret-token-1 was revoked")


async def gives_bytes():
    return b"secret-token-1"


async def gives_two_lines():
    return "secret-token-1\nmore"


@pytest.mark.parametrize(
    ("api_key", "said"),
    [
        (tokens(), "wrong key [key]"),
        (fails, "the api_key function raised RuntimeError"),
        (gives_bytes, "must be a str, not bytes"),
        (gives_two_lines, "holds a line break"),
    ],
)
async def test_it_is_in_no_error_or_log(api_key, said, caplog):
    caplog.set_level(logging.DEBUG)
    model = Wire(error(401, "wrong key secret-token-1")).model(OpenAIChat, api_key=api_key)
    result = await solve(ask, model)
    assert (result.status, said in result.reason) == ("failed", True)
    assert "secret-token" not in json.dumps(result.trace) + caplog.text + repr(model)
