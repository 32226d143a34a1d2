import asyncio
import gzip
import json
import logging
import socket

import httpx
import pytest

from fanjoin import Budget, Compiler, Kernel, ReAct
from fanjoin.adapters import OpenAIChat
from fanjoin.bench.simulation.http_server import HttpResponse
from support import real_time
from support.provider import DONE, calls, event, provider, refuses, says
from support.runs import ask

pytestmark = real_time

KEY = "sk-test-0123456789"


async def answer(url, planner=ask, tools=(), budget=None, **options):
    model = OpenAIChat("m", base_url=url, **{"api_key": KEY, "retries": 0, **options})
    async with Kernel(planner, model=model, tools=tools, budget=budget) as kernel:
        return await kernel.run("Hi")


async def test_a_request_holds_only_what_was_asked_for():
    usage = b'data: {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2}}\n\n'
    async with provider(
        HttpResponse(event({"content": "a\u2028é"}) + event(finish="stop") + usage + DONE)
    ) as (url, requests):
        result = await answer(url)
    assert (result.answer, result.usage.input_tokens, result.usage.estimated) == ("a\u2028é", 9, False)
    assert (requests[0].target, requests[0].headers["authorization"]) == (
        "/v1/chat/completions",
        f"Bearer {KEY}",
    )
    assert requests[0].json == {
        "model": "m",
        "messages": [{"role": "user", "content": "Hi"}],
        "stream": True,
        "stream_options": {"include_usage": True},
    }


async def test_options_the_environment_and_a_token_budget_shape_the_request(monkeypatch):
    async with provider("ok") as (url, requests):
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/")
        monkeypatch.setenv("OPENAI_API_KEY", "from-env\n")
        await answer(
            None, api_key=None, budget=Budget(tokens=100), options={"seed": 1, "stream_options": None}
        )
    (request,) = requests
    assert (request.target, request.headers["authorization"]) == ("/v1/chat/completions", "Bearer from-env")
    assert (request.json["seed"], request.json["max_tokens"], "stream_options" in request.json) == (
        1,
        95,
        False,
    )


async def test_a_task_runs_while_the_server_is_still_sending_the_plan():
    ran = asyncio.Event()

    async def mark():
        ran.set()

    async def plan():
        yield event({"content": "1. mark()\n"})
        await ran.wait()
        yield says('2. finish("ok")').body

    async with provider(HttpResponse(plan())) as (url, _):
        assert (await answer(url, Compiler(), [mark], Budget(seconds=30))).answer == "ok"


async def test_tool_calls_make_the_round_trip_under_names_that_providers_allow(shop):
    def call_it(request):
        return calls(request.json["tools"][0]["function"]["name"], place="Oslo")

    dotted = [each for each in shop.tools if getattr(each, "name", "") == "geo.lookup"]
    async with provider(call_it, "ok") as (url, requests):
        await answer(url, ReAct(), dotted)
    *_, asked, answered = requests[1].json["messages"]
    assert (shop.calls, requests[0].json["parallel_tool_calls"]) == (
        [["geo.lookup", {"place": "Oslo"}]],
        False,
    )
    assert asked["tool_calls"][0]["function"]["name"].isidentifier()
    assert answered == {"role": "tool", "content": "ok", "tool_call_id": "c1"}


@pytest.mark.parametrize("marks", [{"index": 0}, {"index": 0, "id": "same"}, {}])
async def test_calls_that_a_server_does_not_tell_apart_all_run(shop, marks):
    pieces = [
        marks | {"function": {"name": "search", "arguments": json.dumps({"query": each})}} for each in "ab"
    ]
    body = b"".join(event({"tool_calls": [piece]}) for piece in pieces) + event(finish="stop") + DONE
    async with provider(HttpResponse(body), "ok") as (url, _):
        assert [task.value for task in (await answer(url, ReAct(parallel=True), shop.tools)).tasks] == [
            "<a>",
            "<b>",
        ]


async def cut_stream():
    yield event({"content": "It is"})
    raise ConnectionError


async def silent_stream():
    yield event({"content": "It is"})
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (
            refuses(401, f"Incorrect API key provided: {KEY}.\nSee the docs."),
            "HTTP 401 (check the API key): Incorrect",
        ),
        (refuses(401, "Bad key sk-te******6789"), "Bad key [key]"),
        (
            refuses(404, "model 'm' not found"),
            "check the model's name and the base URL): model 'm' not found",
        ),
        (HttpResponse(b"<html><h1>Bad Gateway</h1></html>", 502), "HTTP 502: Bad Gateway"),
        (HttpResponse(b"<html>Welcome</html>", 200, {"content-type": "text/html"}), "a web page"),
        (HttpResponse(b""), "the reply was empty"),
        (HttpResponse(b"data: {oops\n\n"), "not a chat completion"),
        (
            HttpResponse(event({"content": "It"}) + b'data: {"error": {"message": "overloaded"}}\n\n'),
            "overloaded",
        ),
        (HttpResponse(event({"content": "It"}) + DONE), "the stream ended before the reply did"),
        (HttpResponse(event({"refusal": "I cannot."}, "stop") + DONE), "the model refused: I cannot."),
        (lambda _: HttpResponse(cut_stream()), "the connection broke"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_a_failure_is_one_line_that_names_its_cause_and_no_key(response, cause, caplog):
    caplog.set_level(logging.DEBUG)
    async with provider(response) as (url, _):
        result = await answer(url)
    assert (result.status, "\n" in result.reason) == ("failed", False)
    assert cause in result.reason
    assert KEY not in json.dumps(result.trace) + caplog.text


async def test_a_server_that_falls_silent_times_out():
    async with provider(lambda _: HttpResponse(silent_stream())) as (url, _):
        assert "timed out" in (await answer(url, timeout=0.1)).reason


async def test_credentials_in_the_url_are_sent_but_not_logged(caplog):
    caplog.set_level(logging.DEBUG)
    async with provider(refuses(401, "Not hunter2, nor hunter3")) as (url, requests):
        result = await answer(url.replace("//", "//ada:hunter2@") + "?key=hunter3")
    assert requests[0].target == "/v1/chat/completions?key=hunter3"
    assert requests[0].headers["authorization"] == "Basic YWRhOmh1bnRlcjI="
    assert "hunter" not in result.reason + caplog.text


async def test_a_compressed_reply_is_read():
    async with provider(HttpResponse(gzip.compress(says("ok").body), 200, {"content-encoding": "gzip"})) as (
        url,
        _,
    ):
        assert (await answer(url)).answer == "ok"


async def test_an_error_whose_body_breaks_off_keeps_its_status():
    async with provider(lambda _: HttpResponse(cut_stream(), 401)) as (url, _):
        assert "HTTP 401" in (await answer(url)).reason


async def test_a_wrong_address_is_named_without_its_credentials():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening.getsockname()[1]}/v1"
        url = f"http://ada:hunter2@{address}?key=hunter3"
        reason = (await answer(url)).reason
    assert f"m at http://{address}: cannot connect" in reason
    assert "hunter" not in reason + repr(OpenAIChat("m", base_url=url, api_key="hunter4"))


async def test_a_missing_key_is_named_before_any_request():
    client = httpx.AsyncClient(transport=httpx.MockTransport(lambda _: pytest.fail("a request was sent")))
    assert "set OPENAI_API_KEY" in (await answer(None, api_key=None, client=client)).reason


@pytest.mark.parametrize("options", [{"base_url": "localhost:8080"}, {"api_key": "a\nb"}, {"max_tokens": 0}])
def test_bad_settings_raise_at_construction(options):
    with pytest.raises(ValueError, match=r"must|holds"):
        OpenAIChat("m", **options)


async def test_the_caller_s_client_is_used_and_left_open():
    async with provider("ok") as (url, requests), httpx.AsyncClient(headers={"x-team": "a"}) as client:
        await answer(url, client=client)
        assert (requests[0].headers["x-team"], client.is_closed) == ("a", False)
