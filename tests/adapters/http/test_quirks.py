"""What particular models and servers take, refuse or leave unsaid."""

import gzip
import json
from types import SimpleNamespace

import httpx
import httpx2
import pytest

from fanjoin import Budget, Limits, Message, ModelError, ReAct
from fanjoin.adapters import Anthropic, OpenAIChat, OpenAIResponses, ToolCall
from fanjoin.dispatch.http_faults import advertised_limits
from support import real_time
from support.dialects import ADAPTERS, Wire, error, gist, parts_of, written
from support.provider import DONE, event, provider
from support.runs import ask, solve

NO_TOOLS = error(400, "Function tools with reasoning_effort are not supported. Set it to 'none'.")


@pytest.mark.parametrize("adapter", [OpenAIChat, OpenAIResponses])
@pytest.mark.parametrize(
    ("name", "effort", "takes_one"),
    [
        ("gpt-5", None, False),
        ("gpt-5.1", None, True),
        ("gpt-5.1-codex", None, False),
        ("gpt-5.2-pro", None, False),
        ("gpt-5.4-mini", None, True),
        ("gpt-5.4", "low", False),
        ("gpt-6-luna", None, False),
        ("gpt-6-luna", "none", True),
        ("llama", "low", True),
    ],
)
async def test_gpt_gets_a_temperature_unless_it_reasons(adapter, name, effort, takes_one):
    options = {"reasoning_effort": effort} if adapter is OpenAIChat else {"reasoning": {"effort": effort}}
    model = (wire := Wire(written(adapter, "ok"))).model(adapter, name, options=effort and options)
    await parts_of(model, temperature=0.7)
    assert ("temperature" in wire.bodies[0]) == takes_one


async def test_a_model_that_takes_no_tools_over_chat_is_pointed_to_responses(shop):
    wire = Wire(NO_TOOLS, error(400, "Unsupported value: 'reasoning_effort' does not support 'none'."))
    result = await solve(ReAct(), wire.model(OpenAIChat, "gpt-6-astra"), shop.tools)
    assert ("use OpenAIResponses" in result.reason, "none" in result.reason) == (True, False)


@pytest.mark.parametrize(
    "refusal",
    ["max_tokens: 32000 > 8192", "'max_tokens' is too large: this model's maximum context length is 32768"],
)
@pytest.mark.parametrize(("own", "caps"), [(None, [32_000, 8192]), (20_000, [20_000])])
async def test_only_anthropic_s_default_cap_is_lowered_for_a_server_that_refuses_it(refusal, own, caps):
    wire = Wire(error(400, refusal), written(Anthropic, "ok"))
    await solve(ask, wire.model(Anthropic, max_tokens=own))
    assert [body["max_tokens"] for body in wire.bodies] == caps


@pytest.mark.parametrize(
    ("refusal", "caps"),
    [
        (error(400, "max_tokens is too large: this model supports at most 16384"), [25_000, 8192, 8192]),
        (error(400, "The maximum context length is 26000 (25000 in the completion)"), [25_000, 8192, 25_000]),
        (error(429, "Request too large for tokens per min"), [25_000, 8192, 25_000]),
        (error(429, "Rate limit reached: 25000 requested"), [25_000, 25_000, 25_000]),
        (error(413, "Request too large for tokens per minute"), [25_000, 8192, 25_000]),
        (error(400, "The maximum context length is 2000"), [25_000, 25_000, 25_000]),
    ],
)
async def test_a_budget_s_cap_is_lowered_for_the_prompts_that_need_it(refusal, caps):
    model = (wire := Wire(refusal, written(OpenAIChat, "ok"))).model(OpenAIChat)
    with pytest.raises(ModelError):
        await parts_of(model, Message("user", "word" * 2000), max_tokens=25_000)
    for words in (2000, 10):
        await parts_of(model, Message("user", "word" * words), max_tokens=25_000)
    assert [body["max_tokens"] for body in wire.bodies] == caps


@pytest.mark.parametrize(
    ("settings", "tokens", "default", "sent"),
    [
        ({}, None, 32_000, 32_000),
        ({}, 10**6, 32_000, 25_000),
        ({"max_tokens": 32_000}, 10**6, 32_000, 32_000),
        ({"accounting": "strict"}, None, 8192, 8192),
    ],
)
async def test_anthropic_s_cap_leaves_room_to_think_within_a_small_quota(settings, tokens, default, sent):
    model = (wire := Wire(written(Anthropic, "ok"))).model(Anthropic, limits=Limits(tpm=20_000), **settings)
    result = await solve(ask, model, budget=Budget(tokens=tokens))
    assert (result.answer, wire.bodies[0]["max_tokens"]) == ("ok", sent)
    assert model.max_tokens == result.trace["model_calls"][0]["max_tokens"] == default


async def test_claude_s_arguments_come_unbuffered_unless_its_server_refuses(shop):
    wire = Wire(error(400, "tools.0.eager_input_streaming: not permitted"), written(Anthropic, "ok"))
    assert (await solve(ReAct(), wire.model(Anthropic), shop.tools)).answer == "ok"
    sent = [{tool.get("eager_input_streaming") for tool in body["tools"]} for body in wire.bodies]
    assert sent == [{True}, {None}]


BAD_CALL = {"code": "tool_use_failed", "message": "missing properties: 'query'", "failed_generation": "{oops"}


@pytest.mark.parametrize(
    "failure",
    [
        error(400, **BAD_CALL),
        [event(error=BAD_CALL | {"status_code": 400})],
        [event({"content": "Let me look."}), event(x_groq={"error": BAD_CALL})],
    ],
)
async def test_a_call_that_groq_refuses_is_told_to_the_model(failure, shop):
    call = written(OpenAIChat, ToolCall("search", '{"query": "a"}', id="c"))
    wire = Wire(failure, call, written(OpenAIChat, "ok"))
    result = await solve(ReAct(), wire.model(OpenAIChat, provider="groq"), shop.tools)
    told = wire.bodies[1]["messages"][-1]["content"]
    assert (result.answer, len(shop.calls), "'query'" in told, "{oops" in told) == ("ok", 1, True, True)


async def test_more_tools_than_groq_takes_are_refused_with_the_way_out():
    tools = [SimpleNamespace(name=f"t{n}", description="", schema={"type": "object"}) for n in range(129)]
    model = (wire := Wire(written(OpenAIChat, "ok"))).model(OpenAIChat, provider="groq")
    await parts_of(model, tools=tools[:128])
    with pytest.raises(ModelError, match=r'at most 128 .* has 129.*protocol="text"'):
        await parts_of(model, tools=tools)
    assert len(wire.requests) == 1


@pytest.mark.parametrize(
    ("settings", "sent", "read", "warnings"),
    [
        ({"provider": "ollama"}, 5000, 3900, 1),
        ({"base_url": "http://localhost:11434/v1"}, 30_000, 8000, 1),
        ({"provider": "ollama"}, 9000, 7500, 0),
        ({"provider": "ollama"}, 1000, 500, 0),
        ({"provider": "vllm"}, 5000, 3900, 0),
    ],
)
async def test_a_prompt_that_ollama_has_cut_is_warned_of_once(settings, sent, read, warnings, caplog):
    usage = {"prompt_tokens": read, "completion_tokens": 1}
    model = Wire([event({"content": "ok"}, "stop", usage=usage), DONE]).model(OpenAIChat, **settings)
    for _ in range(2):
        await parts_of(model, Message("user", "word" * sent))
    assert caplog.text.count("OLLAMA_CONTEXT_LENGTH") == warnings


@pytest.mark.parametrize(("period", "limits"), [("10", {"rpm": 120}), ("60", {"rpm": 20}), ("86400", {})])
def test_azure_says_for_what_period_a_limit_is(period, limits):
    said = {"limit": "20", "remaining": "19", "reset": "0", "renewalperiod": period}
    assert advertised_limits({f"x-ratelimit-{name}-requests": text for name, text in said.items()}) == limits


@pytest.mark.parametrize("adapter", ADAPTERS)
async def test_an_httpx2_client_is_used_and_its_errors_are_understood(adapter):
    requests, body = [], gzip.compress(b"".join(written(adapter, "ok")))

    def respond(request):
        requests.append(request)
        if len(requests) == 1:
            raise httpx2.ConnectError("no route")
        return httpx2.Response(200, headers={"content-encoding": "gzip"}, content=body)

    async with httpx2.AsyncClient(transport=httpx2.MockTransport(respond)) as client:
        model = adapter("m", base_url="http://127.0.0.1/v1", api_key="k", client=client, retries=0)
        first, second = [await solve(ask, model) for _ in range(2)]
    assert ("cannot connect" in first.reason, second.answer) == (True, "ok")
    assert (requests[1].headers["authorization"], json.loads(requests[1].content)["model"]) == (
        "Bearer k",
        "m",
    )


@real_time
async def test_an_httpx2_client_gets_its_connection_back():
    async with (
        provider("ok") as (url, _),
        httpx2.AsyncClient(limits=httpx2.Limits(max_connections=1)) as client,
    ):
        model = OpenAIChat("m", base_url=url, client=client, timeout=2, retries=0)
        assert [gist(await parts_of(model))["text"] for _ in range(3)] == ["ok"] * 3


def test_a_sync_client_is_refused_at_once():
    with httpx.Client(verify=False) as client, pytest.raises(TypeError, match="AsyncClient"):
        OpenAIChat("m", client=client)
