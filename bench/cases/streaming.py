"""CPU per streamed token through the whole kernel, beside a bare httpx loop that parses the same events.

50 streams get 50 tokens a second each, one event at a time, from a server in a process of its own. A figure
is the best of three turns, and includes the fixed cost of its runs. The streams that one core carries are
worked out from it.
"""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import httpx

from fanjoin.adapters import Anthropic, OpenAIChat, OpenAIResponses
from fanjoin.adapters.http.model import HttpModel
from fanjoin.bench.cases.support.load import Table
from fanjoin.bench.cases.support.servers import serve_parent, server_process
from fanjoin.bench.simulation.http_server import HttpResponse, serve
from fanjoin.kernel.kernel import Kernel
from fanjoin.planners.compiler.compiler import Compiler
from fanjoin.planners.react.react import ReAct

STREAMS, TOKENS_PER_SECOND, TURNS = 50, 50, 3
SENTENCE = [" The", " order", " left", " our", " store", " on", " Monday", ",", " as", " planned", "."]
TOKENS = ["Final", " Answer", ":", *(SENTENCE * 9), "\n\n", *(SENTENCE * 9)]

Answer = Callable[[], Awaitable[str]]


class Format(NamedTuple):
    """One API: its adapter and route, its events for a reply, and where an event holds text."""

    adapter: type[HttpModel]
    route: str
    opening: list[dict[str, Any]]
    event: Callable[[str], dict[str, Any]]
    closing: list[dict[str, Any]]
    text_of: Callable[[Any], str]


def _chunk(delta: dict[str, str], finish: str | None = None) -> dict[str, Any]:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
    envelope = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1_700_000_000, "model": "m"}
    return {**envelope, "choices": [choice], "usage": None}


_USAGE = {"input_tokens": 100, "output_tokens": len(TOKENS)}
_PLACE = {"item_id": "msg_1", "output_index": 0, "content_index": 0, "logprobs": ()}

FORMATS = [
    Format(
        OpenAIChat,
        "/chat/completions",
        [_chunk({"role": "assistant"})],
        lambda text: _chunk({"content": text}),
        [_chunk({}, "stop") | {"usage": {"prompt_tokens": 100, "completion_tokens": len(TOKENS)}}],
        lambda event: event["choices"][0]["delta"].get("content", ""),
    ),
    Format(
        OpenAIResponses,
        "/responses",
        [{"type": "response.created", "response": {}}],
        lambda text: {"type": "response.output_text.delta", **_PLACE, "delta": text},
        [{"type": "response.completed", "response": {"usage": _USAGE}}],
        lambda event: event.get("delta", ""),
    ),
    Format(
        Anthropic,
        "/v1/messages",
        [{"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}],
        lambda text: {
            "type": "content_block_delta",
            "index": 0,
            "delta": {"type": "text_delta", "text": text},
        },
        [{"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": _USAGE}],
        lambda event: event.get("delta", {}).get("text", ""),
    ),
]


async def bare(client: httpx.AsyncClient, url: str, api: Format) -> str:
    texts = []
    async with client.stream("POST", url + api.route, json={"stream": True}) as response:
        async for line in response.aiter_lines():
            if line.startswith("data: "):
                texts.append(api.text_of(json.loads(line[6:])))
    return "".join(texts).removeprefix("Final Answer:").strip()


async def by_run(kernel: Kernel) -> str:
    return str((await kernel.run("?")).answer)


async def by_stream(kernel: Kernel) -> str:
    async with kernel.stream("?") as events:
        return "".join([event.text async for event in events if event.type == "answer_delta"])


async def seconds_per_token(answer: Answer) -> float:
    async def in_turn(place: int) -> str:
        # Spread out, so that each event wakes the loop by itself, as those of unrelated users do.
        await asyncio.sleep(place * (1 + 1 / STREAMS) / TOKENS_PER_SECOND)
        return await answer()

    began = time.process_time()
    answers = await asyncio.gather(*map(in_turn, range(STREAMS)))
    seconds = time.process_time() - began
    if set(answers) != {"".join(TOKENS[3:]).strip()}:
        raise RuntimeError(f"an answer is wrong, so the time means nothing: {set(answers)}")
    return seconds / STREAMS / len(TOKENS)


async def measure(url: str, api: Format) -> Table:
    async with AsyncExitStack() as stack:
        client = httpx.AsyncClient(limits=httpx.Limits(keepalive_expiry=60), trust_env=False)
        ways: dict[str, Answer] = {"bare": partial(bare, await stack.enter_async_context(client), url, api)}
        for planner in (Compiler(), ReAct()):
            kernel = Kernel(planner, model=api.adapter("m", base_url=url, api_key=""))
            await stack.enter_async_context(kernel)
            for name, way in (("run", by_run), ("stream", by_stream)):
                ways[f"`{type(planner).__name__}`, `kernel.{name}`"] = partial(way, kernel)
        turns = [{name: await seconds_per_token(way) for name, way in ways.items()} for _ in range(TURNS)]
    best = {name: min(turn[name] for turn in turns) for name in ways}
    floor = best.pop("bare")
    return [
        [
            f"`{api.adapter.__name__}`, {name}",
            *(f"{1e6 * each:.0f} µs" for each in (seconds, floor)),
            f"{seconds / floor:.2f}",
            f"{1 / seconds / TOKENS_PER_SECOND:.0f}",
        ]
        for name, seconds in best.items()
    ]


async def _measure_all() -> Table:
    async with server_process(__name__) as url:
        return [row for api in FORMATS for row in await measure(url, api)]


def report() -> Table:
    return [["Case", "Per token", "Bare httpx", "Ratio", "Streams a core"], *asyncio.run(_measure_all())]


def _written(*events: dict[str, Any]) -> bytes:
    lines = []
    for event in events:
        lines += [f"event: {event['type']}\n"] if "type" in event else []
        lines.append(f"data: {json.dumps(event)}\n\n")
    return "".join(lines).encode()


async def _paced(events: list[bytes]) -> AsyncGenerator[bytes, None]:
    for event in events:
        await asyncio.sleep(1 / TOKENS_PER_SECOND)
        yield event


if __name__ == "__main__":
    replies = {
        api.route: [_written(*api.opening), *map(_written, map(api.event, TOKENS)), _written(*api.closing)]
        for api in FORMATS
    }
    serve_parent(serve(lambda request: nullcontext(HttpResponse(_paced(replies[request.target])))))
