"""What each provider is sent."""

from dataclasses import dataclass
from typing import Any

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import validate
from pydantic import BaseModel, Field

from fanjoin import Budget, Compiler, Kernel, Message, ReAct
from fanjoin.adapters import Anthropic, OpenAIChat, OpenAIResponses, ToolCall
from fanjoin.adapters.http.conversation import normalise
from support.dialects import ADAPTERS, Wire, error, parts_of, written
from support.runs import solve

every_adapter = pytest.mark.parametrize("adapter", ADAPTERS)


@dataclass
class Place:
    name: str


class Trip(BaseModel):
    stops: list[Place] = Field(min_length=1)
    days: int | None = Field(None, ge=1)


class Loose(BaseModel):
    counts: dict[str, Any]


class Region(BaseModel):
    parts: list["Region"]


def schema_in(body):
    holder = body.get("text") or body.get("output_config") or {}
    return (body.get("response_format", {}).get("json_schema") or holder.get("format") or {}).get("schema")


async def sent(adapter, *messages, settings=None, **request):
    await parts_of(
        (wire := Wire(written(adapter, "ok"))).model(adapter, **settings or {}), *messages, **request
    )
    return wire.bodies[0]


@pytest.mark.parametrize(
    ("adapter", "path", "fields"),
    [
        (OpenAIResponses, "/v1/responses", {"input": [{"role": "user", "content": "?"}], "store": False}),
        (
            Anthropic,
            "/v1/messages",
            {
                "messages": [{"role": "user", "content": [{"type": "text", "text": "?"}]}],
                "max_tokens": 32_000,
            },
        ),
    ],
)
async def test_a_request_holds_only_what_was_asked_for(adapter, path, fields):
    await parts_of((wire := Wire(written(adapter, "ok"))).model(adapter))
    assert (wire.requests[0].url.path, wire.bodies) == (path, [{"model": "m", "stream": True, **fields}])


@pytest.mark.slow
@given(
    st.lists(st.builds(Message, st.sampled_from(["system", "user", "assistant"]), st.text(" ab", max_size=2)))
)
def test_any_conversation_comes_out_alternating_with_all_its_words(messages):
    tidied = normalise(messages)
    turns = [message.role for message in tidied[tidied[0].role == "system" :]]
    assert turns == ["user", "assistant"] * (len(turns) // 2) + ["user"]
    assert all(message.text.strip() for message in tidied)
    for role in ("system", "user", "assistant"):
        words = [
            [c for m in each if m.role == role for c in m.text if c in "ab"] for each in (messages, tidied)
        ]
        assert words[0] == words[1]


@pytest.mark.parametrize(
    ("adapter", "settings", "expected"),
    [
        (OpenAIChat, {}, {"temperature", "logprobs"}),
        (OpenAIChat, {"name": "gpt-5.6"}, set()),
        (OpenAIChat, {"provider": "groq"}, {"temperature"}),
        (OpenAIChat, {"options": {"temperature": None}}, {"logprobs"}),
        (OpenAIResponses, {}, {"temperature", "include"}),
        (OpenAIResponses, {"name": "o3"}, set()),
        (Anthropic, {}, set()),
    ],
)
async def test_a_wish_to_sample_reaches_only_those_that_take_it(adapter, settings, expected):
    body = await sent(adapter, settings=settings, temperature=0.7, logprobs=True)
    assert body.keys() & {"temperature", "logprobs", "include"} == expected


@pytest.mark.parametrize(
    ("refusal", "gone", "come"),
    [
        (error(400, "Unsupported value: 'temperature'"), {"temperature"}, set()),
        (error(400, 'Unknown name "parallel_tool_calls"'), {"parallel_tool_calls"}, set()),
        (
            httpx.Response(
                422, json={"detail": [{"loc": ["body", "stream_options"], "msg": "Extra inputs"}]}
            ),
            {"stream_options"},
            set(),
        ),
        (
            error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."),
            {"max_tokens"},
            {"max_completion_tokens"},
        ),
        (error(400, "Function tools with reasoning_effort are not supported"), set(), {"reasoning_effort"}),
    ],
)
async def test_what_a_server_refuses_is_changed_at_once_and_for_good(refusal, gone, come, shop):
    model = (wire := Wire(refusal, written(OpenAIChat, "ok"))).model(OpenAIChat, max_tokens=99)
    for _ in range(2):
        result = await solve(lambda run, q: run.solve(ReAct(), q, temperature=1), model, shop.tools)
        assert (result.answer, result.seconds) == ("ok", 0)
    first, second, third = wire.bodies
    assert (first.keys() - second.keys(), second.keys() - first.keys(), third) == (gone, come, second)


async def test_each_spelling_of_the_cap_is_tried_once():
    wire = Wire(error(400, "Unsupported parameter: max_tokens or max_completion_tokens"))
    result = await solve(lambda run, q: run.ask(q), wire.model(OpenAIChat, max_tokens=99))
    assert (result.status, ["max_tokens" in body for body in wire.bodies]) == ("failed", [True, False])


async def test_the_caller_s_own_option_is_never_dropped():
    model = (wire := Wire(error(400, "Bad temperature"))).model(OpenAIChat, options={"temperature": 9})
    result = await solve(lambda run, q: run.ask(q), model)
    assert ("Bad temperature" in result.reason, len(wire.requests)) == (True, 1)


@every_adapter
async def test_an_output_type_is_enforced_by_the_provider(adapter):
    wire = Wire(written(adapter, '{"stops": [{"name": "Oslo"}], "days": null}'))
    result = await solve(lambda run, q: run.ask(q, output=Trip), wire.model(adapter))
    schema = schema_in(wire.bodies[0])
    validate(result.answer.model_dump(), schema)
    assert (schema["required"], schema["$defs"]["Place"]["additionalProperties"]) == (
        ["stops", "days"],
        False,
    )
    assert "minimum" not in str(schema)


@every_adapter
async def test_a_type_that_contains_itself_is_sent_as_an_object(adapter):
    schema = schema_in(await sent(adapter, output_schema=Region.model_json_schema()))
    validate({"parts": [{"parts": []}]}, schema)
    assert (schema["type"], schema["required"]) == ("object", ["parts"])


@every_adapter
@pytest.mark.parametrize(("output", "text"), [(list[int], "[1]"), (Loose, '{"counts": {"a": 1}}')])
async def test_a_type_that_cannot_be_enforced_is_not_bent_to_fit(adapter, output, text):
    wire = Wire(written(adapter, text))
    assert (await solve(lambda run, q: run.ask(q, output=output), wire.model(adapter))).status == "finished"
    hinted = output is Loose and adapter is not Anthropic
    assert schema_in(wire.bodies[0]) == (Loose.model_json_schema() if hinted else None)
    assert "'strict': True" not in str(wire.bodies[0])


@every_adapter
async def test_a_refused_schema_is_left_to_the_prompt_and_others_are_still_sent(adapter):
    wire = Wire(
        error(400, "Schema is too complex"), written(adapter, '{"name": "a", "stops": [{"name": "a"}]}')
    )
    async with Kernel(lambda run, q: run.ask(q, output=run.context), model=wire.model(adapter)) as kernel:
        for output in (Trip, Trip, Place):
            (await kernel.run("?", context=output)).raise_for_status()
    assert [bool(schema_in(body)) for body in wire.bodies] == [True, False, False, True]


async def test_options_join_the_fields_that_we_fill():
    settings = {"options": {"output_config": {"effort": "low"}}}
    body = await sent(Anthropic, settings=settings, output_schema=Trip.model_json_schema())
    assert body["output_config"].keys() == {"effort", "format"}


async def test_deepseek_is_asked_for_json_without_a_schema():
    body = await sent(OpenAIChat, settings={"provider": "deepseek"}, output_schema=Trip.model_json_schema())
    assert body["response_format"] == {"type": "json_object"}


FOREIGN_TURNS = [
    Message("user", "?"),
    *[
        Message("assistant", "", tool_calls=(ToolCall("geo.lookup", "{}", id="functions.geo:0"),)),
        Message("tool", "", tool_call_id="functions.geo:0"),
    ]
    * 2,
    Message("user", "Answer now."),
]


async def test_mistral_gets_its_own_ids_and_order():
    body = await sent(OpenAIChat, *FOREIGN_TURNS, settings={"provider": "mistral", "max_tokens": 9})
    ids = [message["tool_calls"][0]["id"] for message in body["messages"][1:5:2]]
    assert [(len(id), id.isalnum()) for id in set(ids)] == [(9, True)] * 2
    assert [message["tool_call_id"] for message in body["messages"][2:5:2]] == ids
    assert [message["role"] for message in body["messages"][-3:]] == ["tool", "assistant", "user"]
    assert body.keys() == {"model", "messages", "stream", "max_tokens"}


async def test_anthropic_gets_results_first_in_one_turn_under_ids_that_it_allows():
    _, first, _, second, last = (
        turn["content"] for turn in (await sent(Anthropic, *FOREIGN_TURNS))["messages"]
    )
    assert [block["type"] for block in last] == ["tool_result", "text"]
    assert first[0]["id"] != second[0]["id"] == last[0]["tool_use_id"]
    assert second[0]["id"].isalnum()


def cached(body):
    turns = [body.get("system", []), *(turn["content"] for turn in body["messages"])]
    return [index for index, blocks in enumerate(turns) if "'cache_control'" in str(blocks)]


@pytest.mark.parametrize(
    ("adapter", "settings"),
    [(Anthropic, {}), (OpenAIChat, {"provider": "openrouter", "name": "anthropic/claude"})],
)
async def test_what_later_requests_share_is_cached_and_the_question_is_not(adapter, settings, shop):
    wire = Wire(written(adapter, '1. finish("ok")'))
    await solve(Compiler(), wire.model(adapter, **settings), shop.tools)
    await solve(ReAct(), wire.model(adapter, **settings), shop.tools)
    await solve(ReAct(), wire.model(adapter, **settings, options={"cache_control": None}), shop.tools)
    plan, react, opted_out = wire.bodies
    system = int(adapter is OpenAIChat)
    assert cached(plan) == [system, len(plan["messages"]) - 1]
    assert (cached(react), "cache_control" in str(opted_out)) == ([system, system + 1], False)


@pytest.mark.parametrize(
    ("adapter", "options"), [(OpenAIResponses, {}), (Anthropic, {"thinking": {"budget_tokens": 1024}})]
)
async def test_a_budget_below_the_provider_s_least_cap_is_exhausted_without_a_request(adapter, options):
    model = (wire := Wire()).model(adapter, options=options)
    result = await solve(lambda run, q: run.ask(q), model, budget=Budget(tokens=20))
    assert (result.status, result.usage.input_tokens, wire.requests) == ("exhausted", 0, [])
    with pytest.raises(ValueError, match="max_tokens must be"):
        wire.model(adapter, options=options, max_tokens=15)
