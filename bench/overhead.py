"""How far a run over loopback HTTP is from the bound that token arrival and tool times set.

    python -m fanjoin.bench.overhead

The model is simulated: it streams a fixed plan and a fixed answer on a fixed schedule.
"""

import asyncio
import json
import math
import statistics
import time
from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

from fanjoin.adapters import OpenAIChat
from fanjoin.bench.http_server import HttpRequest, HttpResponse, serve
from fanjoin.kernel.kernel import Kernel
from fanjoin.planners.compiler.compiler import Compiler

FIRST_TOKEN_SECONDS = 0.46
TOKENS_PER_SECOND = 50
CHARS_PER_TOKEN = 4
ANSWER = "Final Answer: " + "word " * 13 + "."  # 20 tokens
REPEATS = 5


class Step(NamedTuple):
    seconds: float
    needs: tuple[int, ...] = ()


WORKLOADS = {
    "two lookups": [Step(0.6), Step(0.9)],
    "eight lookups": [Step(0.3 + 0.1 * n) for n in range(8)],
    "lookups, then sums": [Step(0.4), Step(1.2), Step(0.6), Step(0.3, (1, 3)), Step(0.3, (2, 4))],
    "a chain of ten": [Step(0.2, (n,) if n else ()) for n in range(10)],
    "fifty lookups": [Step(0.6)] * 50,
}


async def work(seconds: float, needs: list[Any]) -> float:
    """Take some time."""
    await asyncio.sleep(seconds)
    return seconds


def plan_lines(steps: list[Step]) -> list[str]:
    calls = [f"work({step.seconds:g}, [{', '.join(f'${each}' for each in step.needs)}])" for step in steps]
    return [f"{number}. {call}" for number, call in enumerate([*calls, "join()"], 1)]


def arrival(chars: int) -> float:
    """When the token that holds the last of the first `chars` characters is sent."""
    return FIRST_TOKEN_SECONDS + (math.ceil(chars / CHARS_PER_TOKEN) - 1) / TOKENS_PER_SECOND


def bound(steps: list[Step]) -> float:
    """The run's time if all but the model and the tools took none."""
    lines = plan_lines(steps)
    ended: list[float] = []
    for number, step in enumerate(steps, 1):
        written = arrival(len("\n".join(lines[:number])))
        ended.append(max([written, *(ended[each - 1] for each in step.needs)]) + step.seconds)
    plan_ended = arrival(len("\n".join(lines).removesuffix(")")))
    return max(plan_ended, *ended) + arrival(len(ANSWER))


async def measure(steps: list[Step]) -> list[float]:
    """The seconds of each run. The first includes opening a connection."""

    async def reply(request: HttpRequest) -> HttpResponse:
        planning = request.json["messages"][-1]["content"] == "Go."
        return HttpResponse(_tokens("\n".join(plan_lines(steps)) if planning else ANSWER))

    times = []
    async with (
        serve(reply) as url,
        Kernel(Compiler(), model=OpenAIChat("m", base_url=url, api_key=""), tools=[work]) as kernel,
    ):
        for _ in range(REPEATS):
            began = time.perf_counter()
            result = await kernel.run("Go.")
            times.append(time.perf_counter() - began)
            if result.status != "finished" or [task.state for task in result.tasks] != ["done"] * len(steps):
                raise RuntimeError(f"the run went wrong, so its time means nothing: {result}")
    return times


async def _tokens(text: str) -> AsyncGenerator[bytes, None]:
    clock = asyncio.get_running_loop().time
    began = clock()
    for start in range(0, len(text), CHARS_PER_TOKEN):
        await asyncio.sleep(began + arrival(start + 1) - clock())
        yield _event({"delta": {"content": text[start : start + CHARS_PER_TOKEN]}})
    yield _event({"delta": {}, "finish_reason": "stop"}) + b"data: [DONE]\n\n"


def _event(choice: dict[str, Any]) -> bytes:
    return f"data: {json.dumps({'choices': [choice]})}\n\n".encode()


async def main() -> None:
    print(f"Simulated model over loopback HTTP, {REPEATS} runs each. Time as a multiple of the bound:")
    print(f"{'':20} {'bound':>7} {'median':>7} {'worst':>7}")
    for name, steps in WORKLOADS.items():
        ratios = [seconds / bound(steps) for seconds in await measure(steps)]
        print(f"{name:20} {bound(steps):5.2f} s {statistics.median(ratios):7.3f} {max(ratios):7.3f}")


if __name__ == "__main__":
    asyncio.run(main())
