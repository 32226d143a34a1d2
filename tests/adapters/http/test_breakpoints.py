"""From GPT-5.6 on, a prompt's prefix is cached only where it is marked."""

import json

import pytest

from fanjoin import Compiler, ReAct
from fanjoin.adapters import OpenAIChat, OpenAIResponses, ToolCall
from support.dialects import Wire, error, written
from support.runs import solve

both = pytest.mark.parametrize("adapter", [OpenAIChat, OpenAIResponses])
MARK = "prompt_cache_breakpoint"


def unread(bodies):
    """How many messages of each request a cache that follows OpenAI's guide would not have."""
    cache, counts = set(), []
    for body in bodies:
        messages, marked = body.get("messages") or body["input"], []
        for index, message in enumerate(messages, 1):
            blocks = message.get(field := "output" if "output" in message else "content")
            if isinstance(blocks, list) and blocks[-1].pop(MARK, None) == {"mode": "explicit"}:
                assert message.get("role") != "assistant"
                marked.append(index)
                message[field] = blocks[0]["text"]
        prefixes = {end: json.dumps([body.get("tools"), messages[:end]]) for end in [*marked, len(messages)]}
        counts.append(len(messages) - max((end for end in prefixes if prefixes[end] in cache), default=0))
        cache |= {prefixes[end] for end in [*marked[-3:], len(messages)]}
    return counts


@both
async def test_a_second_question_and_a_joiner_reuse_what_came_before(adapter, shop):
    plan, answer = written(adapter, '1. search("a")'), written(adapter, "Oslo")
    model = (wire := Wire(plan, answer, plan, answer)).model(adapter, "gpt-6-luna")
    for question in ("One?", "Two?"):
        await solve(Compiler(), model, shop.tools, question)
    assert unread(wire.bodies) == [8, 2, 2, 2]


@both
async def test_native_turns_reuse_the_tools_and_each_other(adapter, shop):
    calls = [written(adapter, ToolCall("search", f'{{"query": "{n}"}}', id=f"c{n}")) for n in range(3)]
    model = (wire := Wire(*calls, written(adapter, "Oslo"))).model(adapter, "gpt-5.6-terra")
    for question in ("One?", "Two?"):
        await solve(ReAct(), model, shop.tools, question)
    assert unread(wire.bodies) == [2, 2, 2, 2, 1]


@both
async def test_a_conversation_reads_all_but_its_last_turns_from_the_cache(adapter):
    model, history = (wire := Wire(written(adapter, "Yes."))).model(adapter, "gpt-6.3-astra"), []
    for number in range(5):
        history = (await solve(Compiler(), model, question=f"{number}?", history=history)).messages
    assert unread(wire.bodies) == [8, 2, 2, 2, 2]


@both
@pytest.mark.parametrize(
    ("name", "settings", "is_marked"),
    [
        ("gpt-5.5", {}, False),
        ("gpt-35-turbo", {}, False),
        ("gpt-oss-120b", {}, False),
        ("gpt-6-luna", {"provider": "vllm"}, False),
        ("gpt-6-luna", {"options": {MARK: None}}, False),
        ("gpt-6-luna", {"base_url": "https://a.openai.azure.com/openai/deployments/d?api-version=1"}, False),
        ("gpt-6-luna", {"base_url": "https://a.openai.azure.com"}, True),
        ("azure/gpt-6-luna", {}, True),
        ("openai/gpt-5.10", {"provider": "openrouter"}, True),
        ("our-deployment", {"options": {"prompt_cache_options": {"ttl": "30m"}}}, True),
    ],
)
async def test_only_models_and_servers_that_know_the_mark_get_it(adapter, name, settings, is_marked):
    await solve(Compiler(), (wire := Wire(written(adapter, "ok"))).model(adapter, name, **settings))
    assert (MARK in json.dumps(wire.bodies)) == is_marked


@both
async def test_a_gateway_that_refuses_it_is_not_sent_it_again(adapter):
    wire = Wire(error(400, f"Unknown parameter: '{MARK}'"), written(adapter, "ok"))
    model = wire.model(adapter, "gpt-6-luna")
    assert [(await solve(Compiler(), model)).answer for _ in range(2)] == ["ok", "ok"]
    assert [MARK in json.dumps(body) for body in wire.bodies] == [True, False, False]
