"""In every format, each way for a reply to end is told apart from the others."""

import asyncio
import json
import logging
import traceback

import httpx
import pytest

from fanjoin import Budget, Compiler, Kernel, Limits, ModelError, ReAct
from fanjoin.adapters import Anthropic, OpenAIChat, OpenAIResponses, ToolCall, Usage
from support.dialects import ADAPTERS, Thought, Wire, error, named, parts_of, written
from support.models import Scripted
from support.provider import DONE, event
from support.runs import ask, solve

every_adapter = pytest.mark.parametrize("adapter", ADAPTERS)


async def outcome(adapter, *script, **settings):
    return await solve(ask, Wire(*script).model(adapter, **settings))


def unfinished(adapter, text="It is so."):
    """The events up to the last of the text."""
    return written(adapter, text)[: {OpenAIChat: -3, OpenAIResponses: -2, Anthropic: -3}[adapter]]


def paced(*steps):
    async def chunks():
        for step in steps:
            if isinstance(step, bytes):
                yield step
            else:
                await asyncio.sleep(step)

    return chunks


@every_adapter
async def test_a_whole_reply_gives_its_text_and_exact_usage(adapter):
    result = await outcome(adapter, written(adapter, Thought("Hm."), "It is\u2028é."))
    assert (result.answer, result.usage) == (
        "It is\u2028é.",
        Usage(model_calls=1, input_tokens=100, output_tokens=7, cached_tokens=60, cache_write_tokens=30),
    )


@every_adapter
async def test_reasoning_is_never_read_as_a_plan(adapter, shop):
    reply = written(adapter, Thought('1. send("hi")\n'), '1. search("a")\n2. finish($1)')
    result = await solve(Compiler(), Wire(reply).model(adapter), shop.tools)
    assert (result.answer, shop.sent) == ("<a>", [])


@every_adapter
async def test_a_stream_cut_at_any_event_before_its_ending_is_a_failure(adapter):
    events = written(adapter, Thought("Hm."), "It is so.")
    for end in range(1, len(events) - {OpenAIChat: 2, OpenAIResponses: 0, Anthropic: 1}[adapter]):
        result = await outcome(adapter, events[:end])
        assert (result.status, result.usage.estimated) == ("failed", True)
        assert "the stream ended before the reply did" in result.reason


@every_adapter
async def test_a_token_cap_leaves_only_a_partial_answer(adapter):
    result = await outcome(adapter, written(adapter, "It is", ending="cap"))
    assert (result.status, result.partial, result.usage.output_tokens) == ("exhausted", "It is", 7)
    assert "token cap" in result.reason


@pytest.mark.parametrize(("echo", "status"), [({}, "exhausted"), ({"max_output_tokens": 16}, "finished")])
async def test_llama_cpp_s_completed_response_at_the_cap_is_cut_off(echo, status):
    last = named("response.completed", response={"usage": {"input_tokens": 5, "output_tokens": 16}, **echo})
    assert (
        await outcome(OpenAIResponses, [*unfinished(OpenAIResponses), last], max_tokens=16)
    ).status == status


@every_adapter
@pytest.mark.parametrize("arguments", ["", '{"query": "a'])
async def test_a_call_that_the_cap_cut_short_does_not_run(adapter, arguments, shop):
    reply = written(adapter, ToolCall("nothing", arguments, id="c1"), ending="cap")
    result = await solve(ReAct(), Wire(reply).model(adapter), shop.tools)
    assert (result.status, result.tasks) == ("exhausted", [])


@every_adapter
async def test_a_call_without_arguments_runs(adapter, shop):
    wire = Wire(written(adapter, ToolCall("nothing", "", id="c1")), written(adapter, "ok"))
    assert [task.state for task in (await solve(ReAct(), wire.model(adapter), shop.tools)).tasks] == ["done"]


@every_adapter
@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ([], "the reply was empty"),
        ([b"data: {oops\n\n"], "the reply is not a"),
        ([b"data: 5\n\n"], "the reply is not a"),
        (httpx.Response(200, json={"models": []}), "the reply is not a"),
        (httpx.Response(200, json=[{"error": {"message": "Too busy"}}]), "Too busy"),
        (error(200, "Too busy"), "Too busy"),
        ([b"event: error\ndata: Too busy\n\n"], "Too busy"),
        ([b"[" * 100_000] * 81, "a body of more than 8,000,000 bytes"),
        (httpx.Response(307, headers={"location": "http://127.0.0.2/"}), "HTTP 307 (check the base URL)"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_what_is_no_reply_fails_with_its_cause(adapter, step, cause):
    result = await solve(ask, (wire := Wire(step)).model(adapter))
    assert (result.status, cause in result.reason, len(wire.requests)) == ("failed", True, 1)


@pytest.mark.parametrize(
    ("adapter", "last", "kind"),
    [
        (OpenAIChat, event(error={"message": "Said so", "code": 502}), "transient"),
        (
            OpenAIChat,
            event(choices=[{"finish_reason": "error", "error": {"message": "Said so"}}]),
            "transient",
        ),
        (OpenAIChat, event(x_groq={"error": "Said so"}), "transient"),
        (OpenAIChat, b'error: {"code": 400, "message": "Said so"}\n\n', "final"),
        (OpenAIChat, b'data: {"object": "error", "code": 400, "message": "Said so"}\n\n', "final"),
        (OpenAIChat, event({"refusal": "Said so"}, "stop"), "final"),
        (OpenAIResponses, named("error", code="rate_limit_exceeded", message="Said so"), "throttled"),
        (
            OpenAIResponses,
            named("error", error={"code": "insufficient_quota", "message": "Said so"}),
            "unavailable",
        ),
        (
            OpenAIResponses,
            named("response.failed", response={"error": {"code": "invalid_prompt", "message": "Said so"}}),
            "final",
        ),
        (
            OpenAIResponses,
            named("response.refusal.delta", delta="Said so") + named("response.completed", response={}),
            "final",
        ),
        (Anthropic, named("error", error={"type": "overloaded_error", "message": "Said so"}), "transient"),
        (Anthropic, b"".join(written(Anthropic, ending="refusal", explanation="Said so")[1:]), "final"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_an_error_or_refusal_after_http_200_has_the_provider_s_words(adapter, last, kind):
    with pytest.raises(ModelError, match=r": Said so$") as raised:
        await parts_of(Wire([*unfinished(adapter), last]).model(adapter))
    assert raised.value.fault.kind == kind


@every_adapter
@pytest.mark.parametrize("begun", [False, True])
@pytest.mark.parametrize("words", [b"Upstream: too busy", b'Oh {\n "error": "Upstream: too busy"\n}\n'])
async def test_words_outside_any_event_explain_a_cut_stream(adapter, begun, words):
    result = await outcome(adapter, [*unfinished(adapter) * begun, words[:9], words[9:]])
    assert (result.status, "Upstream: too busy" in result.reason) == ("failed", True)


@pytest.mark.parametrize("rest", [b"da", b'data: {"choices": [', b"id: 1\nretry: 5\n: wait"])
async def test_an_event_that_was_cut_is_not_quoted(rest):
    result = await outcome(OpenAIChat, [*unfinished(OpenAIChat), rest])
    assert result.reason.endswith("the stream ended before the reply did")


@every_adapter
@pytest.mark.parametrize("data", [b"still here", b"[1]", b"7", b'{"step": 1}'])
async def test_a_gateway_s_own_events_are_ignored(adapter, data):
    first, *rest = written(adapter, "ok")
    result = await outcome(adapter, [first, b"event: heartbeat\ndata: %b\n\n" % data, *rest])
    assert result.answer == "ok"


@pytest.mark.parametrize("ending", ["schema_enforcement_failed", "refusal", "cap"])
async def test_the_write_of_a_reply_that_ended_badly_does_not_run(ending, shop):
    reply = written(Anthropic, ToolCall("send", '{"text": "hi"}', id="c1"), ending=ending)
    wire = Wire(paced(*reply[:-2], 1, *reply[-2:]), written(Anthropic, "ok"))
    result = await solve(ReAct(), wire.model(Anthropic), shop.tools)
    assert ([task.state for task in result.tasks], shop.sent) == (["skipped"], [])


@pytest.mark.parametrize(
    ("adapter", "ending", "status"),
    [
        (OpenAIChat, "content_filter", "failed"),
        (OpenAIChat, "insufficient_system_resource", "failed"),
        (OpenAIChat, "function_call_filter: MALFORMED_FUNCTION_CALL", "failed"),
        (OpenAIChat, "model_length", "exhausted"),
        (OpenAIChat, "eos", "finished"),
        (OpenAIResponses, "content_filter", "failed"),
        (OpenAIResponses, "reasoning_deadline_exceeded", "failed"),
        (Anthropic, "refusal", "failed"),
        (Anthropic, "schema_enforcement_failed", "failed"),
        (Anthropic, "model_context_window_exceeded", "exhausted"),
        (Anthropic, "pause_turn", "exhausted"),
        (Anthropic, "stop_sequence", "finished"),
    ],
)
async def test_the_reason_for_stopping_decides(adapter, ending, status):
    assert (await outcome(adapter, written(adapter, "It is", ending=ending))).status == status


@every_adapter
@pytest.mark.parametrize(("keep_alive", "seconds"), [([], 60), ([7, b": wait\n\n", named("ping")] * 99, 180)])
async def test_a_stall_is_found_within_the_default_budget(adapter, keep_alive, seconds):
    result = await outcome(adapter, paced(*unfinished(adapter), *keep_alive, 1000))
    assert (result.status, result.seconds, "stalled" in result.reason) == ("failed", seconds, True)


@every_adapter
async def test_a_model_may_think_long_and_write_slowly(adapter):
    steps = [step for each in written(adapter, *["so"] * 5) for step in (50 * (b'"o"' in each), each)]
    result = await solve(ask, Wire(paced(170, *steps)).model(adapter), budget=Budget(seconds=900))
    assert (result.answer.replace("\n", ""), result.seconds >= 420) == ("so" * 5, True)


@every_adapter
async def test_a_silence_in_the_midst_of_reasoning_is_no_stall(adapter):
    steps = [
        step for each in written(adapter, Thought("Hm"), "ok") for step in (170 * (b'"m"' in each), each)
    ]
    result = await outcome(adapter, paced(*steps))
    assert (result.answer, result.seconds) == ("ok", 170)


async def test_a_server_that_never_answers_gives_way_to_a_fallback():
    client = httpx.AsyncClient(transport=httpx.MockTransport(lambda _: asyncio.sleep(1000)))
    model = Anthropic("m", api_key="key", client=client, timeout=5, retries=0, fallbacks=[Scripted("spare")])
    result = await solve(ask, model)
    assert (result.answer, result.seconds) == ("spare", 5)


async def test_a_cancellation_at_the_moment_of_a_stall_is_not_lost():
    reading = asyncio.create_task(parts_of(Wire(paced(1000)).model(OpenAIChat, timeout=5)))
    asyncio.get_running_loop().call_later(5, reading.cancel)
    await asyncio.wait([reading])
    assert reading.cancelled()


@every_adapter
async def test_a_whole_reply_does_not_wait_for_the_connection_to_close(adapter):
    result = await outcome(adapter, paced(*written(adapter, "ok"), *[0.01, b": wait\n\n"] * 999))
    assert (result.answer, result.seconds) == ("ok", pytest.approx(0.02))


@pytest.mark.parametrize("usage", [None, {}, {"prompt_tokens": 0, "completion_tokens": 0}])
async def test_usage_that_is_omitted_is_estimated_and_marked(usage):
    result = await outcome(OpenAIChat, [event({"content": "x" * 40}, "stop", usage=usage), DONE])
    assert (result.usage.output_tokens, result.usage.estimated) == (10, True)


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"), [(0, 3, (6, 10)), (50, 0, (50, 10)), (0, 0, (6, 10))]
)
@every_adapter
async def test_the_part_of_usage_that_a_server_did_not_count_is_estimated(adapter, prompt, reply, expected):
    counts = {"input_tokens": prompt, "output_tokens": reply}
    whole = {
        OpenAIChat: {
            "choices": [{"message": {"content": "x" * 40}}],
            "usage": {"prompt_tokens": prompt, "completion_tokens": reply},
        },
        OpenAIResponses: {
            "output": [{"type": "message", "content": [{"type": "output_text", "text": "x" * 40}]}],
            "usage": counts,
        },
        Anthropic: {
            "content": [{"type": "text", "text": "x" * 40}],
            "stop_reason": "end_turn",
            "usage": counts,
        },
    }[adapter]
    usage = (await outcome(adapter, httpx.Response(200, json=whole))).usage
    assert (usage.input_tokens, usage.output_tokens, usage.estimated) == (*expected, True)


async def test_a_cut_message_keeps_the_prompt_s_count_and_estimates_the_rest():
    usage = (await outcome(Anthropic, unfinished(Anthropic, "x" * 40))).usage
    assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens) == (100, 60, 10)


@every_adapter
async def test_the_limits_in_the_headers_pace_later_requests(adapter):
    header = "anthropic-ratelimit-requests-limit" if adapter is Anthropic else "X-RateLimit-Limit-Requests"
    wire = Wire(httpx.Response(200, headers={header: "2"}, content=b"".join(written(adapter, "ok"))))
    async with Kernel(ask, model=wire.model(adapter, limits=Limits(concurrency="auto"))) as kernel:
        assert sum([(await kernel.run("?")).seconds for _ in range(4)]) >= 59


@every_adapter
@pytest.mark.parametrize("status", [200, 401])
async def test_no_secret_is_in_a_repr_log_trace_or_error(adapter, status, caplog):
    caplog.set_level(logging.DEBUG)
    key, token = "sk-hunter1-0123", "hunter2-0123"
    wire = Wire(error(status, f"Neither {key} nor {token} will do"))
    model = wire.model(adapter, api_key=key, headers={"X-Gateway-Token": token})
    with pytest.raises(ModelError, match=r"Neither \[key\] nor \[key\]") as raised:
        await parts_of(model)
    shown = [*traceback.format_exception(raised.value), repr(raised.value.__context__), repr(vars(model))]
    assert "hunter" not in json.dumps([shown, repr(model), (await solve(ask, model)).trace, caplog.text])
    assert wire.requests[0].headers["x-gateway-token"] == token


async def test_no_secret_is_in_what_the_caller_s_own_client_raises():
    def refuse(request):
        raise RuntimeError(f"cannot sign {request.headers['authorization']}")

    client = httpx.AsyncClient(transport=httpx.MockTransport(refuse))
    result = await solve(ask, OpenAIChat("m", api_key="sk-hunter1-0123", client=client, retries=0))
    assert result.reason.endswith("RuntimeError: cannot sign Bearer [key]")
