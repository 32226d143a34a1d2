"""pydantic-ai's real models and their SDKs, against mocks on loopback. Importing them takes seconds."""

import asyncio
import base64
import json
import os
import sys
from contextlib import aclosing, asynccontextmanager

import anyio.to_thread
import pytest
from pydantic import BaseModel

from fanjoin import (
    Attachment,
    Compiler,
    Kernel,
    Limits,
    Message,
    ModelError,
    ReAct,
    Throttled,
    ToolError,
    tool,
)
from fanjoin.adapters import PydanticAIModel, Request, TokenCap, Usage
from fanjoin.bench.simulation.http_server import HttpResponse, serve
from support import real_time
from support.clouds import (
    bedrock_call,
    bedrock_delta,
    bedrock_end,
    bedrock_refuses,
    bedrock_says,
    frame,
    gemini_chunk,
    gemini_error,
    gemini_refuses,
    gemini_says,
)
from support.command import FANJOIN, execute
from support.models import Scripted
from support.provider import event, provider, refuses
from support.runs import ask

pytestmark = [pytest.mark.slow, real_time]

BEDROCK, GEMINI = "bedrock:us.anthropic.claude-sonnet-5-5", "google:gemini-3.5-flash"
OPENAI, RESPONSES, ANTHROPIC = "openai-chat:m", "openai:gpt-6-luna", "anthropic:claude-sonnet-5-5"
KEY = "dummy-key-123456"
PNG = Attachment(b"\x89PNG\r\n\x1a\nmap", media_type="image/png")
CALLED = Message("assistant", "", tool_calls=[{"name": "forecast", "arguments": "{}", "id": "a"}])
PDF = Attachment(b"%PDF-1.4", media_type="application/pdf")


@pytest.fixture(autouse=True)
def dummy_credentials(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "GEMINI_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, f"dummy-{name}")
    for name in ("GOOGLE", "OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{name}_API_KEY", KEY)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")


@asynccontextmanager
async def serving(name, *script, **options):
    async with (
        provider(*script) as (url, requests),
        aclosing(PydanticAIModel(name, base_url=url, **options)) as model,
    ):
        yield model, requests


async def parts_of(model, *messages, **fields):
    asked = Request(messages=messages or (Message("user", "Oslo?"),), **fields)
    return [part async for part in model.stream(asked)]


async def failure_of(model, *messages):
    with pytest.raises(ModelError) as raised:
        await parts_of(model, *messages)
    return raised.value


async def run(planner, model, *tools):
    async with Kernel(planner, model=model, tools=tools) as kernel:
        return await kernel.run("Oslo?")


@tool(effect="read")
async def forecast(city: str = "Oslo") -> str:
    if city == "Atlantis":
        raise ToolError("no such city")
    return f"Snow in {city}."


@pytest.mark.parametrize(
    ("name", "reply", "usage"),
    [
        (
            BEDROCK,
            bedrock_says("Snow", cacheReadInputTokens=100, cacheWriteInputTokens=20),
            Usage(input_tokens=130, output_tokens=5, cached_tokens=100, cache_write_tokens=20),
        ),
        (
            GEMINI,
            gemini_says("Snow", cachedContentTokenCount=4, thoughtsTokenCount=7),
            Usage(input_tokens=10, output_tokens=12, cached_tokens=4),
        ),
    ],
)
async def test_text_and_usage(name, reply, usage):
    async with serving(name, reply, max_tokens=300) as (model, requests):
        parts = await parts_of(model, Message("system", "Be brief."), Message("user", "Oslo \ud83d?"))
    assert ([each for each in parts if isinstance(each, str)], parts[-1]) == (["Snow"], usage)
    body = requests[0].json
    if name == BEDROCK:
        assert body["system"] == [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}]
        assert (body["inferenceConfig"], model.provider) == ({"maxTokens": 300}, "aws.bedrock")
    else:
        assert body["systemInstruction"]["parts"] == [{"text": "Be brief."}]
        assert (body["generationConfig"]["maxOutputTokens"], model.provider) == (300, "gcp.gemini")


@pytest.mark.parametrize(
    ("name", "protocol", "start", "rest", "last"),
    [
        (BEDROCK, "text", bedrock_delta(text="1. look()\n"), bedrock_end(), bedrock_says),
        (GEMINI, "text", gemini_chunk({"text": "1. look()\n"}), gemini_chunk(finish="STOP"), gemini_says),
        (
            BEDROCK,
            "native",
            bedrock_call(0, "run_plan", '{"plan": "1. lo', "ok()\\n"),
            bedrock_delta(toolUse={"input": '"}'}) + bedrock_end("tool_use"),
            bedrock_says,
        ),
    ],
    ids=["bedrock", "gemini", "native"],
)
async def test_a_task_starts_while_the_plan_is_still_streaming(name, protocol, start, rest, last):
    started = asyncio.Event()

    @tool(effect="read")
    async def look() -> str:
        started.set()
        return "white"

    async def plan():
        yield start
        await started.wait()
        yield rest

    async with serving(name, HttpResponse(plan()), last("Final Answer: Snow"), timeout=5) as (
        model,
        requests,
    ):
        result = await run(Compiler(protocol=protocol), model, look)
    assert (result.answer[-4:], len(requests), result.tasks[0].value) == ("Snow", 2, "white")


async def test_bedrock_gets_its_signed_thinking_back_with_the_results():
    first = (
        bedrock_delta(reasoningContent={"text": "Hm."})
        + bedrock_delta(reasoningContent={"signature": "signed"})
        + bedrock_delta(1, reasoningContent={"redactedContent": "c2VjcmV0"})
        + bedrock_call(2, "forecast", '{"city": ', '"Atlantis"}')
        + bedrock_call(3, "forecast", "")
        + bedrock_end("tool_use")
    )
    async with serving(BEDROCK, HttpResponse(first), bedrock_says("Snow")) as (model, requests):
        assert (await run(ReAct(), model, forecast)).answer == "Snow"
    _, reply, results = requests[1].json["messages"]
    assert reply["content"] == [
        {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "signed"}}},
        {"reasoningContent": {"redactedContent": "c2VjcmV0"}},
        {"toolUse": {"toolUseId": "tooluse_2", "name": "forecast", "input": {"city": "Atlantis"}}},
        {"toolUse": {"toolUseId": "tooluse_3", "name": "forecast", "input": {}}},
    ]
    failed, done = (each["toolResult"] for each in results["content"][:2])
    assert "no such city" in failed["content"][0]["text"]
    assert "Snow in Oslo." in done["content"][0]["text"]


async def test_gemini_gets_its_signatures_back_and_a_tool_may_have_any_name():
    def first(request):
        name = request.json["tools"][0]["functionDeclarations"][0]["name"]
        assert name.isascii()
        calls = [{"functionCall": {"name": name, "args": {"city": each}}} for each in ("Oslo", "Atlantis")]
        calls[0]["thoughtSignature"] = "c2lnbmVk"
        return HttpResponse(gemini_chunk({"text": "Hm.", "thought": True}, *calls, finish="STOP"))

    async with serving(GEMINI, first, gemini_says("Snow")) as (model, requests):
        result = await run(ReAct(), model, tool(forecast, name="vær"))
    assert (result.answer, [each.state for each in result.tasks]) == ("Snow", ["done", "failed"])
    _, reply, results = requests[1].json["contents"]
    assert [each.get("thoughtSignature") for each in reply["parts"]] == [None, "c2lnbmVk", None]
    assert "Snow in Oslo." in str(results["parts"][0]["functionResponse"]["response"])


@pytest.mark.parametrize(
    ("name", "reply", "mark"),
    [(BEDROCK, bedrock_says("ok"), '"status": "error"'), (GEMINI, gemini_says("ok"), '{"error": "no"}')],
)
async def test_a_failed_call_is_marked(name, reply, mark):
    async with serving(name, reply) as (model, requests):
        for is_error in (True, False):
            result = Message("tool", "no", tool_call_id="a", is_error=is_error)
            await parts_of(model, Message("user", "Oslo?"), CALLED, result, tools=(forecast,))
    assert [mark in json.dumps(each.json) for each in requests] == [True, False]


async def test_attachments_follow_their_labels_or_become_notes():
    archive, notes = (Attachment(b"Bring skis", media_type=it) for it in ("application/zip", "text/plain"))
    question = Message("user", "Look", attachments=(PNG, PDF, archive, notes))
    async with serving(BEDROCK, bedrock_says("ok")) as (model, requests):
        await parts_of(model, question)
    text, image_label, image, document_label, document = requests[0].json["messages"][0]["content"]
    assert f"{archive} is not shown" in text["text"]
    assert "Bring skis" in text["text"]
    assert (image_label, document_label) == ({"text": str(PNG)}, {"text": str(PDF)})
    assert image == {"image": {"format": "png", "source": {"bytes": PNG.base64}}}
    assert document["document"]["source"] == {"bytes": PDF.base64}
    async with serving(GEMINI, gemini_says("ok"), media_types=["image/*"]) as (model, requests):
        await parts_of(model, question)
    text, label, image = requests[0].json["contents"][0]["parts"]
    assert (f"{PDF} is not shown" in text["text"], label) == (True, {"text": str(PNG)})
    assert base64.urlsafe_b64decode(image["inlineData"]["data"]) == PNG.data


@pytest.mark.parametrize(("name", "reply"), [(BEDROCK, bedrock_says("ok")), (GEMINI, gemini_says("ok"))])
async def test_a_tools_attachment_is_sent(name, reply):
    result = Message("tool", 'The "map"', tool_call_id="a", attachments=(PNG, PDF))
    async with serving(name, reply) as (model, requests):
        await parts_of(model, Message("user", "Oslo?"), CALLED, result, tools=(forecast,))
    body = json.dumps(requests[0].json)
    assert all(each in body for each in (json.dumps(result.text)[1:-1], str(PNG), PNG.base64, PDF.base64))


@pytest.mark.parametrize(
    ("name", "passed_on"),
    [
        (BEDROCK, []),
        (GEMINI, []),
        ("google-cloud:gemini-3.5-flash", ["a.png", "b", "c.pdf"]),
        (OPENAI, ["a.png", "b"]),
        (RESPONSES, ["a.png", "b", "c.pdf"]),
        (ANTHROPIC, ["a.png", "b", "c.pdf"]),
    ],
)
async def test_a_url_goes_to_the_provider_or_becomes_a_note_and_is_never_fetched(name, passed_on):
    async with provider("fetched") as (files, fetches):
        names = ["a.png", "b", "c.pdf", "d.txt", "e.mp3"]
        attachments = [Attachment.from_url(f"{files}/{each}") for each in names]
        async with serving(name, refuses(400, "seen"), media_types=["*"]) as (model, requests):
            await failure_of(model, Message("user", "Look", attachments=attachments))
    body = json.dumps(requests[0].json)
    assert ([each for each in names if f'{files}/{each}"' in body], fetches) == (passed_on, [])
    assert body.count("is not shown") == len(names) - len(passed_on)


async def test_gemini_gets_a_note_for_an_office_document():
    letter = Attachment(b"letter", media_type="application/msword")
    async with serving(GEMINI, gemini_says("ok")) as (model, requests):
        await parts_of(model, Message("user", "Look", attachments=(letter,)))
    (part,) = requests[0].json["contents"][0]["parts"]
    assert f"{letter} is not shown" in part["text"]


async def test_an_image_that_the_provider_refuses_becomes_a_note():
    script = bedrock_refuses(400, "ValidationException", "Could not process image"), bedrock_says("Snow")
    async with serving(BEDROCK, *script) as (model, requests), Kernel(ReAct(), model=model) as kernel:
        assert (await kernel.run("Oslo?", attachments=[PNG])).answer == "Snow"
    assert [PNG.base64 in json.dumps(each.json) for each in requests] == [True, False]


async def test_anthropic_is_asked_not_to_hold_back_a_plan():
    async with serving(ANTHROPIC, refuses(400, "seen")) as (model, requests):
        await run(Compiler(protocol="native"), model, forecast)
    assert {each["name"]: each["eager_input_streaming"] for each in requests[0].json["tools"]}["run_plan"]


def in_stream(kind, message="no"):
    return HttpResponse(bedrock_delta(text="Sn") + frame(kind, {"message": message}, is_error=True))


async def broken(start):
    yield start
    raise ConnectionResetError


RETRY_INFO = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "7s"}]
DAILY = [{"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}]}]
SNOW = gemini_chunk({"text": "Sn"})
FAULTS = [
    (BEDROCK, bedrock_refuses(429, "ThrottlingException"), "throttled"),
    (BEDROCK, bedrock_refuses(429, "ThrottlingException", **{"retry-after": "7"}), "throttled 7.0"),
    (BEDROCK, bedrock_refuses(429, "ModelNotReadyException"), "throttled"),
    (BEDROCK, in_stream("throttlingException"), "throttled"),
    (BEDROCK, in_stream("modelStreamErrorException"), "transient"),
    (BEDROCK, in_stream("validationException", "Input is too long for requested model."), "final full"),
    (BEDROCK, bedrock_refuses(503, "ServiceUnavailableException"), "transient"),
    (BEDROCK, bedrock_refuses(500, "InternalServerException"), "transient"),
    (BEDROCK, bedrock_refuses(403, "AccessDeniedException"), "unavailable"),
    (BEDROCK, bedrock_refuses(400, "ServiceQuotaExceededException"), "unavailable"),
    (
        BEDROCK,
        bedrock_refuses(400, "ValidationException", "The provided model identifier is invalid."),
        "unavailable",
    ),
    (BEDROCK, bedrock_refuses(400, "ValidationException", "Input is too long for this model."), "final full"),
    (BEDROCK, bedrock_refuses(400, "ValidationException"), "final"),
    (BEDROCK, HttpResponse(bedrock_end("model_context_window_exceeded")), "final full"),
    (BEDROCK, bedrock_says("No", "guardrail_intervened"), "final"),
    (BEDROCK, bedrock_says("", "malformed_tool_use"), "transient"),
    (BEDROCK, HttpResponse(bedrock_delta(text="Sn")), "transient"),
    (BEDROCK, HttpResponse(b""), "transient"),
    (BEDROCK, lambda _: HttpResponse(broken(bedrock_delta(text="Sn"))), "transient"),
    (GEMINI, gemini_refuses(429, "RESOURCE_EXHAUSTED", details=RETRY_INFO), "throttled 7.0"),
    (GEMINI, gemini_refuses(429, "RESOURCE_EXHAUSTED", details=DAILY), "unavailable"),
    (GEMINI, HttpResponse(SNOW + b"data: %b\n\n" % gemini_error(429, "RESOURCE_EXHAUSTED")), "throttled"),
    (GEMINI, gemini_refuses(503, "UNAVAILABLE"), "transient"),
    (
        GEMINI,
        gemini_refuses(400, "INVALID_ARGUMENT", "API key not valid. Pass a valid API key."),
        "unavailable",
    ),
    (
        GEMINI,
        gemini_refuses(400, "INVALID_ARGUMENT", "The input token count exceeds the maximum"),
        "final full",
    ),
    (GEMINI, gemini_refuses(400, "INVALID_ARGUMENT"), "final"),
    (GEMINI, gemini_says("", "SAFETY"), "final"),
    (GEMINI, gemini_says("", "MALFORMED_FUNCTION_CALL"), "transient"),
    (GEMINI, HttpResponse(SNOW), "transient"),
    (GEMINI, HttpResponse(b""), "transient"),
    (GEMINI, lambda _: HttpResponse(broken(SNOW)), "transient"),
    (OPENAI, refuses(429, "slow down", **{"retry-after": "7"}), "throttled 7.0"),
    (OPENAI, refuses(429, "insufficient_quota"), "unavailable"),
    (OPENAI, refuses(429, "Request too large for this model"), "refused"),
    (OPENAI, HttpResponse(event({"content": "Sn"})), "transient"),
    (RESPONSES, refuses(500, "oops"), "transient"),
    (ANTHROPIC, refuses(529, "Overloaded"), "transient"),
    (ANTHROPIC, refuses(400, "prompt is too long"), "final full"),
]


@pytest.mark.parametrize(("name", "reply", "expected"), FAULTS)
async def test_each_failure_has_its_fault_and_no_sdk_retries_it(name, reply, expected):
    async with serving(name, reply) as (model, requests):
        fault = (await failure_of(model)).fault
    found = filter(None, (fault.kind, fault.retry_after, fault.context_full and "full"))
    assert (" ".join(map(str, found)), len(requests)) == (expected, 1)


@pytest.mark.parametrize(
    ("name", "reply"),
    [(BEDROCK, bedrock_says("Sn", "max_tokens")), (GEMINI, gemini_says("Sn", "MAX_TOKENS"))],
)
async def test_the_token_cap(name, reply):
    async with serving(name, reply) as (model, _):
        assert (await parts_of(model))[-1] == TokenCap()


async def test_a_reply_that_loses_only_its_usage_is_whole():
    start = bedrock_delta(text="Snow") + frame("messageStop", {"stopReason": "end_turn"})

    async def reply():
        yield start
        await asyncio.sleep(0.1)
        raise ConnectionResetError

    async with serving(BEDROCK, HttpResponse(reply())) as (model, _):
        result = await run(ask, model)
    assert (result.answer, result.usage.estimated) == ("Snow", True)


async def test_the_kernel_retries_and_falls_back():
    throttled = bedrock_refuses(429, "ThrottlingException", **{"retry-after": "0.01"})
    script = throttled, bedrock_says("Snow"), bedrock_refuses(403, "AccessDeniedException")
    options = {"limits": Limits(concurrency=2), "fallbacks": [Scripted("spare")]}
    async with serving(BEDROCK, *script, **options) as (model, requests):
        assert [(await run(ask, model)).answer for _ in range(2)] == ["Snow", "spare"]
    assert len(requests) == 3


@pytest.mark.parametrize("mode", ["legacy", "standard"])
async def test_a_shared_boto_client_still_retries_for_other_code(mode):
    import boto3
    from botocore.config import Config
    from pydantic_ai.models.bedrock import BedrockConverseModel
    from pydantic_ai.models.wrapper import WrapperModel
    from pydantic_ai.providers.bedrock import BedrockProvider

    async with provider(bedrock_refuses(500, "InternalServerException")) as (url, requests):
        config = Config(retries={"mode": mode, "total_max_attempts": 2})
        client = boto3.Session().client("bedrock-runtime", endpoint_url=url, config=config)
        inner = BedrockConverseModel("amazon.nova-pro-v1:0", provider=BedrockProvider(bedrock_client=client))
        await failure_of(PydanticAIModel(WrapperModel(inner)))
        assert len(requests) == 1
        with pytest.raises(client.exceptions.InternalServerException):
            await asyncio.to_thread(client.converse_stream, modelId="m")
        client.close()
    assert len(requests) == 3


async def test_bedrock_replies_neither_queue_for_threads_nor_take_the_applications():
    count, all_open, go_on = 100, asyncio.Event(), asyncio.Event()

    async def reply():
        if len(requests) == count:
            all_open.set()
        await go_on.wait()
        yield bedrock_delta(text="Snow") + bedrock_end()

    async with serving(BEDROCK, lambda _: HttpResponse(reply())) as (model, requests):
        replies = asyncio.gather(*(parts_of(model) for _ in range(count)))
        try:
            async with asyncio.timeout(20):
                await all_open.wait()
                await anyio.to_thread.run_sync(int)
        finally:
            go_on.set()
            assert all("Snow" in each for each in await replies)
    assert anyio.to_thread.current_default_thread_limiter().total_tokens == 40


async def test_a_bedrock_request_that_is_cancelled_before_its_response_takes_no_others_thread():
    anyio.to_thread.current_default_thread_limiter().total_tokens = 1
    arrived, go_on = asyncio.Event(), asyncio.Event()

    @asynccontextmanager
    async def respond(_):
        arrived.set()
        await go_on.wait()
        yield bedrock_says("Snow")

    async with serve(respond) as url, aclosing(PydanticAIModel(BEDROCK, base_url=url)) as model:
        asking = asyncio.create_task(parts_of(model))
        await arrived.wait()
        asking.cancel()
        await asyncio.wait([asking])
        try:
            assert await asyncio.wait_for(anyio.to_thread.run_sync(int), 5) == 0
        finally:
            go_on.set()


class Weather(BaseModel):
    sky: str


class Readings(BaseModel):
    degrees: dict[str, int]


def asking_for(output):
    async def planner(run, question):
        return await run.ask(question, output=output)

    return planner


@pytest.mark.parametrize(
    ("name", "says", "field"),
    [
        (BEDROCK, bedrock_says, "outputConfig"),
        (GEMINI, gemini_says, "responseJsonSchema"),
        (OPENAI, str, "json_schema"),
    ],
)
@pytest.mark.parametrize(
    ("answer", "is_sent"), [(Weather(sky="white"), True), (Readings(degrees={"Oslo": -3}), False)]
)
async def test_an_outputs_schema_is_sent_if_it_has_a_strict_form(name, says, field, answer, is_sent):
    async with serving(name, says(answer.model_dump_json())) as (model, requests):
        assert (await run(asking_for(type(answer)), model)).answer == answer
    assert (field in json.dumps(requests[0].json)) == is_sent


@pytest.mark.parametrize(
    ("name", "refusals", "sent"),
    [(BEDROCK, 1, [True, False, False]), ("bedrock:amazon.nova-pro-v1:0", 0, [False] * 2)],
)
async def test_a_model_that_takes_no_schema_is_asked_without_it(name, refusals, sent):
    script = [bedrock_refuses(400, "ValidationException")] * refusals + [bedrock_says('{"sky": "white"}')]
    async with serving(name, *script) as (model, requests):
        for _ in range(2):
            assert (await run(asking_for(Weather), model)).answer == Weather(sky="white")
    assert ["outputConfig" in each.json for each in requests] == sent


async def test_a_callers_google_client_does_not_retry_and_is_left_open():
    from google.genai.types import HttpRetryOptions
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    script = gemini_refuses(503, "UNAVAILABLE", "for own-key-9876"), gemini_says("Snow")
    async with provider(*script) as (url, requests):
        own = GoogleProvider(api_key="own-key-9876", base_url=url, retry_options=HttpRetryOptions(attempts=3))
        async with GoogleModel("gemini-3.5-flash", provider=own) as inner:
            failure = await failure_of(model := PydanticAIModel(inner))
            assert (failure.reason, len(requests)) == ("gemini-3.5-flash: HTTP 503: for [key]", 1)
            await model.aclose()
            assert "Snow" in await parts_of(model)


async def test_a_model_is_used_again_after_its_kernel_has_closed():
    async with serving(GEMINI, gemini_says("Snow")) as (model, requests):
        await parts_of(model)
        assert [(await run(ask, model)).answer for _ in range(2)] == ["Snow", "Snow"]
    assert requests[2].connection > requests[1].connection


@pytest.mark.parametrize(
    ("name", "start"),
    [(BEDROCK, bedrock_delta(text="Sn")), (GEMINI, SNOW), (OPENAI, event({"content": "Sn"}))],
    ids=["bedrock", "gemini", "openai"],
)
@pytest.mark.parametrize("how", ["cancelled", "closed", "stalled"])
async def test_an_abandoned_stream_is_closed(name, start, how):
    left, has_text = asyncio.Event(), asyncio.Event()

    async def reply():
        try:
            yield start
            await asyncio.Event().wait()
        finally:
            left.set()

    async def read():
        async with aclosing(model.stream(Request(messages=(Message("user", "Oslo?"),)))) as parts:
            async for part in parts:
                if part == "Sn":
                    has_text.set()
                    if how == "closed":
                        return

    async with serving(name, HttpResponse(reply()), timeout=2 if how == "stalled" else 60) as (model, _):
        reading = asyncio.create_task(read())
        await asyncio.wait_for(has_text.wait(), 10)
        if how == "cancelled":
            await asyncio.sleep(0.05)
            reading.cancel()
        (outcome,) = await asyncio.gather(reading, return_exceptions=True)
        await asyncio.wait_for(left.wait(), 5)
    assert ("timed out" in str(outcome)) == (how == "stalled")


async def test_samples_differ_in_spite_of_a_seed_and_settings_are_passed_on():
    async with serving(OPENAI, "Snow", settings={"seed": 1, "temperature": 0, "max_tokens": 50}) as (
        model,
        requests,
    ):
        assert "Snow" in await parts_of(model)
        await parts_of(model, temperature=0.7, max_tokens=9)
    sent = [
        [each.json.get(name) for name in ("seed", "temperature", "max_completion_tokens")]
        for each in requests
    ]
    assert (sent, model.max_tokens) == ([[1, 0, 50], [None, 0.7, 9]], 50)


@pytest.mark.parametrize(("name", "reply"), [(BEDROCK, bedrock_says("Snow")), (GEMINI, gemini_says("Snow"))])
async def test_what_a_model_cannot_honour_is_left_out_without_a_warning(name, reply):
    async with serving(name, reply) as (model, _):
        assert "Snow" in await parts_of(model, temperature=0.7, tools=(forecast,), parallel_tool_calls=False)


def responds(*messages):
    """A reply of the Responses API, from the phase and text of each message."""
    response = {"id": "r", "model": "m", "created_at": 1, "output": []}
    events = [{"type": "response.created", "response": response}]
    for index, (phase, text) in enumerate(messages):
        item = {"type": "message", "id": f"m{index}", "role": "assistant", "content": [], "phase": phase}
        place = {"item_id": item["id"], "output_index": index, "content_index": 0}
        events.append({"type": "response.output_item.added", "item": item, "output_index": index})
        events.append({"type": "response.output_text.delta", "delta": text, "logprobs": [], **place})
        events.append({"type": "response.output_text.done", "text": text, "logprobs": [], **place})
    events.append({"type": "response.completed", "response": response | {"status": "completed"}})
    return HttpResponse("".join(f"data: {json.dumps(each)}\n\n" for each in events).encode())


async def test_commentary_is_no_part_of_a_reply_and_cannot_stand_for_one():
    remark = ("commentary", "I will check.")
    async with serving(RESPONSES, responds(remark), responds(remark, ("final_answer", "Snow"))) as (
        model,
        requests,
    ):
        assert (await run(ask, model)).answer == "Snow"
    assert "Commentary is not read" in json.dumps(requests[1].json)


async def test_a_model_that_was_told_of_its_commentary_may_keep_drafts_there():
    reply = responds(("commentary", '1. forecast("Rome")'), ("final_answer", "Snow"))
    async with serving(RESPONSES, reply) as (model, requests):
        assert ((await run(ask, model)).answer, len(requests)) == ("Snow", 2)


async def test_an_error_holds_no_session_token():
    quoted = "The canonical string was 'host:x\nx-amz-security-token:IQoJ/b3+Jp==\n'"
    async with serving(BEDROCK, bedrock_refuses(403, "InvalidSignatureException", quoted)) as (model, _):
        failure = await failure_of(model)
    assert ("IQoJ" in failure.reason, failure.__context__) == (False, None)


async def test_pydantic_ais_test_models_work():
    from pydantic_ai.models.test import TestModel

    result = await run(ReAct(), PydanticAIModel(TestModel(custom_output_text="Snow")), forecast)
    assert (result.answer, len(result.tasks)) == ("Snow", 1)


@pytest.mark.parametrize("kind", ["function", "subclass", "fallback"])
async def test_a_model_that_cannot_stream_works(kind):
    from pydantic_ai import ModelHTTPError, ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models import Model
    from pydantic_ai.models.fallback import FallbackModel
    from pydantic_ai.models.function import FunctionModel

    async def reply(messages, *_):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart("forecast", {"city": "Rome"}), ToolCallPart("forecast")])
        text = " ".join(each.content for each in messages[-1].parts)
        return ModelResponse([TextPart(text)], provider_url="http://127.0.0.1")

    async def down(*_):
        raise ModelHTTPError(503, "down")

    class Own(Model):
        model_name = system = "own"
        request = staticmethod(reply)

    inner = {
        "function": FunctionModel(reply),
        "subclass": Own(),
        "fallback": FallbackModel(FunctionModel(down), FunctionModel(reply)),
    }[kind]
    assert (await run(ReAct(), PydanticAIModel(inner), forecast)).answer == "Snow in Rome. Snow in Oslo."


def raising(error):
    from pydantic_ai.models.function import FunctionModel

    async def reply(*_):
        raise error
        yield

    return FunctionModel(stream_function=reply)


async def test_a_function_may_say_that_it_is_throttled():
    fault = (await failure_of(PydanticAIModel(raising(Throttled(retry_after=3))))).fault
    assert (fault.kind, fault.retry_after) == ("throttled", 3)


@pytest.mark.parametrize(("statuses", "kind"), [((429, 401), "throttled"), ((400, 401), "unavailable")])
async def test_a_fallback_model_is_retried_if_any_member_may_recover(statuses, kind):
    from pydantic_ai import ModelHTTPError
    from pydantic_ai.models.fallback import FallbackModel

    inner = FallbackModel(*(raising(ModelHTTPError(each, "m")) for each in statuses))
    assert (await failure_of(PydanticAIModel(inner))).fault.kind == kind


async def test_a_fallback_models_member_may_turn_caching_off():
    from pydantic_ai.models.bedrock import BedrockConverseModel
    from pydantic_ai.models.fallback import FallbackModel
    from pydantic_ai.providers.bedrock import BedrockProvider

    async with provider(bedrock_says("Snow")) as (url, requests):
        own = BedrockProvider(base_url=url)
        member = BedrockConverseModel(BEDROCK.partition(":")[2], provider=own, settings={"cache": False})
        model = PydanticAIModel(FallbackModel(member))
        await parts_of(model, Message("system", "Be brief."), Message("user", "Oslo?"))
        own.client.close()
    assert requests[0].json["system"] == [{"text": "Be brief."}]


def test_mistakes_raise_at_once(monkeypatch):
    with pytest.raises(TypeError, match="a pydantic-ai model or its name, not Scripted"):
        PydanticAIModel(Scripted())
    with pytest.raises(ValueError, match="Unknown model"):
        PydanticAIModel("bedrok:m")
    monkeypatch.setitem(sys.modules, "fanjoin.adapters.pydantic_ai.client", None)
    with pytest.raises(ImportError, match=r"fanjoin\[pydantic-ai\]"):
        PydanticAIModel(BEDROCK)


async def test_the_command_line(monkeypatch):
    async with provider(bedrock_says("The answer is Snow")) as (url, _):
        monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", url)
        command = "run", "Oslo?", "--planner", "chain-of-thought", "--model", f"pydantic-ai:{BEDROCK}"
        code, out, err = await execute(*FANJOIN, *command, env=dict(os.environ))
    assert (code, "Snow" in out) == (0, True), err


@pytest.mark.parametrize(
    ("name", "missing", "said"),
    [
        (BEDROCK, ["AWS_DEFAULT_REGION"], "Set AWS_DEFAULT_REGION"),
        (BEDROCK, ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "check the credentials"),
        (GEMINI, ["GOOGLE_API_KEY"], "GOOGLE_API_KEY"),
        ("cohere:command", [], "pydantic-ai-slim[cohere]"),
    ],
)
async def test_the_command_line_says_what_is_missing(name, missing, said):
    env = {key: value for key, value in os.environ.items() if key not in missing} | {"COLUMNS": "500"}
    async with provider("unused") as (url, requests):
        command = "run", "Oslo?", "--model", f"pydantic-ai:{name}", "--base-url", url
        code, out, err = await execute(*FANJOIN, *command, env=env)
    assert (code in (1, 2), said in out + err, "Traceback" in err, requests) == (True, True, False, []), err
