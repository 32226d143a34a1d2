"""Real servers' responses, cut into pieces, against a plain reading of the same bytes."""

import json

import httpx
import pytest

from fanjoin import Exhausted, ModelError
from fanjoin.adapters import Anthropic, OpenAIChat, ToolCall
from support import data
from support.dialects import ADAPTERS, Thought, Wire, gist, parts_of, written
from support.sampling import slow


async def read(adapter, status, headers, body, size):
    async def pieces():
        for start in range(0, len(body), size):
            yield body[start : start + size]

    transport = httpx.MockTransport(lambda _: httpx.Response(status, headers=headers, content=pieces()))
    async with httpx.AsyncClient(transport=transport) as client:
        return gist(await parts_of(adapter("m", base_url="http://127.0.0.1/v1", client=client)))


def chunks_of(body):
    if body.lstrip().startswith("{"):
        return [json.loads(body)]
    lines = [line[5:] for line in body.split("\n") if line.startswith("data:")]
    return [json.loads(line) for line in lines if line.strip() != "[DONE]"]


def plain_completion(body):
    chunks, calls = chunks_of(body), []
    choices = [choice for chunk in chunks for choice in chunk.get("choices") or () if not choice.get("index")]
    deltas = [choice.get("message" if body.lstrip().startswith("{") else "delta") or {} for choice in choices]
    contents = [delta.get("content") or "" for delta in deltas]
    for function in (call["function"] for delta in deltas for call in delta.get("tool_calls") or ()):
        if function.get("name"):
            calls.append([function["name"], ""])
        calls[-1][1] += function.get("arguments") or ""
    usages = [chunk.get("usage") or chunk.get("x_groq", {}).get("usage") for chunk in chunks]
    if usage := next(filter(None, reversed(usages)), None):
        counts = usage | (usage.get("prompt_tokens_details") or {})
        cached = counts.get("cached_tokens") or counts.get("num_cached_tokens") or 0
        usage = (usage["prompt_tokens"], usage["total_tokens"] - usage["prompt_tokens"], cached)
    return {
        "text": "".join(
            each if isinstance(each, str) else "".join(block.get("text", "") for block in each)
            for each in contents
        ),
        "calls": list(map(tuple, calls)),
        "usage": usage,
        "capped": any(choice.get("finish_reason") == "length" for choice in choices),
    }


def plain_message(body):
    chunks, blocks, counts = chunks_of(body), [], {}
    for chunk in chunks:
        blocks += chunk.get("content") or [chunk[key] for key in chunk if key == "content_block"]
        for key in chunk.get("delta", {}).keys() & {"text", "thinking", "partial_json"}:
            blocks[-1][key] = blocks[-1].get(key, "") + chunk["delta"][key]
        counts |= chunk.get("message", chunk).get("usage", {})
    cached = counts.get("cache_read_input_tokens", 0)
    prompt = counts["input_tokens"] + cached + counts.get("cache_creation_input_tokens", 0)
    return {
        "text": "".join(block["text"] for block in blocks if block["type"] == "text"),
        "reasoning": "".join(block.get("thinking", "") for block in blocks),
        "calls": [
            (block["name"], block.get("partial_json") or json.dumps(block["input"], ensure_ascii=False))
            for block in blocks
            if block["type"] == "tool_use"
        ],
        "usage": (prompt, counts["output_tokens"], cached),
    }


async def check(adapter, status, headers, body, size, *, fails):
    reading = read(adapter, status, headers, body.encode(), size)
    if fails:
        with pytest.raises(ModelError, match=f"HTTP {status}.*: ." if status != 200 else "."):
            await reading
    elif '"pause_turn"' in body:
        with pytest.raises(Exhausted, match="the provider paused the reply"):
            await reading
    else:
        expected = plain_message(body) if adapter is Anthropic else plain_completion(body)
        assert {name: value for name, value in (await reading).items() if name in expected} == expected


@pytest.mark.parametrize(
    "row", data.own("local_servers/wire.jsonl.gz"), ids=lambda row: f"{row['server']}-{row['case']}"
)
async def test_local_servers(row):
    fails = row["status"] != 200 or not row["body"] or row["case"] == "models"
    for size in (1, 10**7):
        await check(
            OpenAIChat, row["status"], {"content-type": row["content_type"]}, row["body"], size, fails=fails
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("streams.jsonl.gz", 97),
        slow("streams.jsonl.gz", 10**7),
        ("responses.jsonl.gz", 997),
        ("errors.jsonl", 1),
        slow("streams.jsonl.gz", 7),
    ],
)
async def test_hosted_providers(name, size):
    rows = data.public(f"provider_wire/{name}")
    for row in rows:
        fails = bool({"error", "error_in_200", "refusal"} & set(row["tags"]))
        adapter = OpenAIChat if "chat" in row["api"] else Anthropic
        await check(adapter, row["status"], row["headers"], row["body"], size, fails=fails)
    assert len(rows) >= 20


@pytest.mark.parametrize("adapter", ADAPTERS)
async def test_line_endings_and_cuts_change_no_part(adapter):
    events = written(adapter, Thought("Hm…"), "Så\u2028🙂", ToolCall("f", '{"a": "é"}', id="c1"))
    body = b"".join(events).replace(b"\n", b"\r\n")
    cut = [body[start : start + 1] for start in range(len(body))]
    assert await parts_of(Wire(cut).model(adapter)) == await parts_of(Wire(events).model(adapter))
