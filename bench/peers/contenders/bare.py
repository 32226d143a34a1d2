"""The baselines: no framework, no validation and no record."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx

from fanjoin.bench.peers.workloads import QUESTION, GraphTool, NumberTool, Runner, Step, TextTool

_TOOLS = [{"type": "function", "function": {"name": "lookup"}}]


def graph(steps: list[Step], work: GraphTool) -> Runner:
    async def run() -> None:
        async def when_ready(place: int) -> int:
            return await work(place, [await tasks[each] for each in steps[place].needs])

        tasks: list[asyncio.Task[int]] = []  # an eager task looks at it before the next is made
        tasks.extend(asyncio.create_task(when_ready(place)) for place in range(len(steps)))
        await asyncio.gather(*tasks)

    return run


def wide(count: int, increment: NumberTool) -> Runner:
    async def run() -> int:
        return max(await asyncio.gather(*map(increment, range(count))))

    return run


def deep(count: int, increment: NumberTool) -> Runner:
    async def run() -> int:
        x = 0
        for _ in range(count):
            x = await asyncio.ensure_future(increment(x))
        return x

    return run


@asynccontextmanager
async def agent(url: str, lookup: TextTool, *, stream: bool) -> AsyncIterator[Runner]:
    async def ask(messages: list[Any]) -> Any:
        body = {"model": "scripted", "messages": messages, "tools": _TOOLS, "stream": stream}
        async with client.stream("POST", "chat/completions", json=body) as response:
            if stream:
                return await _joined(response)
            return json.loads(await response.aread())["choices"][0]["message"]

    async def answer(call: Any) -> dict[str, str]:
        value = await lookup(json.loads(call["function"]["arguments"])["key"])
        return {"role": "tool", "tool_call_id": call["id"], "content": value}

    async def run() -> Any:
        messages = [{"role": "user", "content": QUESTION}]
        while (reply := await ask(messages)).get("tool_calls"):
            messages += [reply, *await asyncio.gather(*map(answer, reply["tool_calls"]))]
        return reply["content"]

    async with httpx.AsyncClient(base_url=url) as client:
        yield run


async def _joined(response: httpx.Response) -> dict[str, Any]:
    text, calls = "", []
    async for line in response.aiter_lines():
        for choice in json.loads(line[6:])["choices"] if line.startswith("data: {") else ():
            text += choice["delta"].get("content", "")
            for piece in choice["delta"].get("tool_calls", ()):
                if "id" in piece:
                    calls.append(piece)
                else:
                    calls[-1]["function"]["arguments"] += piece["function"]["arguments"]
    return {"role": "assistant", "content": text, "tool_calls": calls}
