"""Opaque fields go back with ReAct's tool calls: unchanged, in place, and only where they are valid."""

import json

import pytest

from fanjoin import Kernel, ReAct, tool
from fanjoin.adapters import Anthropic, OpenAIChat, OpenAIResponses, SQLiteJournal, ToolCall
from support import real_time
from support.dialects import ADAPTERS, Remark, Thought, Wire, error, written
from support.provider import DONE, event
from support.runs import solve

CALL = ToolCall("search", '{"query": "a"}', id="c1")
PIECE = {"id": "c1", "function": {"name": "search", "arguments": CALL.arguments}}
SIGNATURE = {"google": {"thought_signature": "signed"}}


async def second_request(adapter, reply, tools, **settings):
    wire = Wire(reply, written(adapter, "ok"))
    result = await solve(ReAct(parallel=True), wire.model(adapter, **settings), tools)
    assert (result.answer, {task.state for task in result.tasks}) == ("ok", {"done"})
    return wire.bodies[1]


async def test_anthropic_gets_its_blocks_back_in_their_order(shop):
    redacted = {"type": "redacted_thinking", "data": "hidden"}
    blocks = [
        "First. ",
        Thought("Hm.", "s1"),
        CALL,
        redacted,
        Thought("", "s2"),
        "Then.\n",
        ToolCall("nothing", "", id="c2"),
    ]
    body = await second_request(Anthropic, written(Anthropic, *blocks), shop.tools)
    assert body["messages"][1]["content"] == [
        {"type": "text", "text": "First. "},
        {"type": "thinking", "thinking": "Hm.", "signature": "s1"},
        {"type": "tool_use", "id": "c1", "name": "search", "input": {"query": "a"}},
        redacted,
        {"type": "thinking", "thinking": "", "signature": "s2"},
        {"type": "text", "text": "Then.\n"},
        {
            "type": "tool_use",
            "id": "c2",
            "name": "nothing",
            "input": {},
            "cache_control": {"type": "ephemeral"},
        },
    ]


async def test_responses_gets_its_reasoning_items_and_phases_back(shop):
    body = await second_request(
        OpenAIResponses, written(OpenAIResponses, Thought("Hm."), Remark("Look."), CALL), shop.tools
    )
    reasoning, message, call, output = body["input"][2:]
    assert (reasoning["encrypted_content"], message["phase"]) == ("signed", "commentary")
    assert [item["id"] for item in (reasoning, message, call)] == ["item0", "item1", "item2"]
    assert output == {"type": "function_call_output", "call_id": call["call_id"], "output": "<a>"}


async def test_reasoning_that_could_not_be_read_again_is_not_referred_to(shop):
    body = await second_request(
        OpenAIResponses, written(OpenAIResponses, Thought("Hm.", None), CALL), shop.tools
    )
    assert "item" not in json.dumps(body["input"])


@pytest.mark.parametrize("adapter", ADAPTERS)
async def test_a_turn_that_breaks_after_its_call_keeps_the_thinking_before_the_call(adapter, shop):
    events = written(adapter, Thought("Before."), CALL, Thought("After."))
    body = json.dumps(
        await second_request(adapter, events[: -1 if adapter is OpenAIResponses else -3], shop.tools)
    )
    assert ("Before." in body, "After." in body) == (True, adapter is OpenAIChat)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
async def test_a_chat_server_gets_its_reasoning_back_in_the_field_that_it_used(field, shop):
    reply = [event({field: "H"}), event({field: "m."}), event({"tool_calls": [PIECE]}, "stop"), DONE]
    turn = (await second_request(OpenAIChat, reply, shop.tools))["messages"][2]
    assert (turn.keys(), turn[field]) == ({"role", "content", "tool_calls", field}, "Hm.")


async def test_openrouter_s_fragments_are_joined_into_their_signed_blocks(shop):
    text, encrypted = (
        {"type": "reasoning.text", "index": 0},
        {"type": "reasoning.encrypted", "index": 0, "data": "x"},
    )
    fragments = [text | {"text": "H", "signature": ""}, text | {"text": "m."}, text | {"signature": "s"}]
    reply = [
        *(event({"reasoning": each.get("text"), "reasoning_details": [each]}) for each in fragments),
        event({"tool_calls": [PIECE]}),
        event({"reasoning_details": [encrypted]}, "tool_calls"),
    ]
    turn = (await second_request(OpenAIChat, reply, shop.tools))["messages"][2]
    assert turn["reasoning_details"] == [text | {"text": "Hm.", "signature": "s"}, encrypted]


@pytest.mark.parametrize(
    "pieces",
    [
        [PIECE | {"extra_content": SIGNATURE}],
        [PIECE, {"extra_content": SIGNATURE}],
        [{"extra_content": SIGNATURE}, PIECE],
    ],
    ids=["with its call", "after it", "before it"],
)
async def test_gemini_s_signature_goes_back_with_its_call(pieces, shop):
    other = PIECE | {"id": "c2"}
    reply = [*(event({"tool_calls": [each]}) for each in [*pieces, other]), event(finish="stop")]
    turn = (await second_request(OpenAIChat, reply, shop.tools, provider="gemini"))["messages"][2]
    assert [call.get("extra_content") for call in turn["tool_calls"]] == [SIGNATURE, None]


@pytest.mark.parametrize("first", ADAPTERS)
@pytest.mark.parametrize(
    ("second", "settings", "stand_in"),
    [
        (OpenAIChat, {"provider": "gemini"}, "skip_thought_signature_validator"),
        (OpenAIChat, {"provider": "deepseek"}, '"reasoning_content": ""'),
        (OpenAIResponses, {"name": "other"}, "c1"),
        (Anthropic, {"name": "other"}, "c1"),
    ],
)
async def test_a_fallback_never_sees_another_model_s_thinking(first, second, settings, stand_in, shop):
    spare = Wire(written(second, "ok"))
    wire = Wire(written(first, Thought("Private."), CALL), error(503, "Down"))
    result = await solve(ReAct(), wire.model(first, fallbacks=[spare.model(second, **settings)]), shop.tools)
    assert ("Private." in json.dumps(wire.bodies[1]), result.answer) == (True, "ok")
    assert ("Private." in json.dumps(spare.bodies), stand_in in json.dumps(spare.bodies)) == (False, True)


async def long_run(adapter, tools, **settings):
    turns = [
        written(
            adapter,
            Thought(f"<{n}>", f"<{n}>"),
            ToolCall("echo", json.dumps({"value": [n] * 60}), id=f"c{n}"),
        )
        for n in range(14)
    ]
    wire = Wire(*turns, written(adapter, "ok"))
    assert (await solve(ReAct(max_history_chars=2500), wire.model(adapter, **settings), tools)).answer == "ok"
    assert "earlier turns are left out" in json.dumps(wire.bodies[-1])
    return wire.bodies


async def test_a_signature_goes_back_exactly_as_long_as_all_before_it_is_unchanged(shop):
    conversations = [
        [[block | {"cache_control": None} for block in turn["content"]] for turn in body["messages"]]
        for body in await long_run(Anthropic, shop.tools)
    ]
    seen = set()
    for turns in conversations:
        for index in range(1, len(turns), 2):
            asked_in = conversations[int(turns[index][-1]["id"].removeprefix("c"))]
            seen.add(signed := turns[index][0]["type"] == "thinking")
            assert signed == (turns[:index] == asked_in)
    assert seen == {True, False}


@pytest.mark.parametrize(
    ("adapter", "options"),
    [(OpenAIChat, {}), (OpenAIResponses, {}), (Anthropic, {"thinking": {"budget_tokens": 1024}})],
)
async def test_thinking_that_is_bound_to_nothing_outlives_a_trimming(adapter, options, shop):
    for body in map(json.dumps, await long_run(adapter, shop.tools, options=options)):
        assert [f"<{n}>" in body for n in range(14)] == [f'"c{n}"' in body for n in range(14)]


@pytest.mark.parametrize("adapter", ADAPTERS)
@real_time
async def test_thinking_survives_a_pause_and_a_new_kernel(adapter, tmp_path):
    @tool(effect="write", approval=True)
    async def search(query: str) -> str:
        return query

    wire = Wire(written(adapter, Thought("Kept."), CALL), written(adapter, "ok"))

    def new_kernel():
        journal = SQLiteJournal(tmp_path / "runs.db")
        return Kernel(ReAct(), model=wire.model(adapter), tools=[search], journal=journal)

    async with new_kernel() as kernel:
        paused = await kernel.run("?")
    async with new_kernel() as kernel:
        result = await kernel.resume(paused.run_id, approve=[paused.pending[0].id])
    assert (result.answer, ["Kept." in json.dumps(body) for body in wire.bodies]) == ("ok", [False, True])
