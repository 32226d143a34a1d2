"""More runs than a quota can serve, and how many of them finish."""

import asyncio
import random
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from fanjoin.bench.cases.support.agents import Agent
from fanjoin.bench.cases.support.load import fullest_minute, most_at_once
from fanjoin.dispatch.concurrency import Nursery
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.budget import Budget
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.models.model import Part, Request

Scarce = Literal["rpm", "tpm", "concurrency", "tool rpm", "tool concurrency"]

_SAMPLE = 50
_SLOTS = 64  # of the plain semaphore, which is far more than its limiter keeps busy


@dataclass(frozen=True, kw_only=True)
class Load:
    """Runs of one planner, offered at `times` the capacity of the one limit that is `scarce`."""

    planner: str = "Compiler"
    scarce: Scarce = "rpm"
    times: float = 2
    is_burst: bool = False
    """Whether all arrive at once. If not, they arrive at random for three time budgets."""
    capacity: int = 100
    """About how many runs the limit allows within one time budget."""
    budget: float = 300
    tenants: int = 0


class Goodput(NamedTuple):
    """How a load went. Under steady arrivals, `finished` leaves out the first time budget and the tail."""

    finished: float
    """As a share of the runs that the limit allows."""
    wasted: float
    """The share of model calls that went to runs that did not finish."""
    fullest: float
    """The highest share of the limit in use, in any minute or at any moment."""


class PlainLimits:
    """The usual way: a semaphore and a rate limiter around each model call, first come, first served.

    The limiter is a lock and a sleep, because waiting in aiolimiter spins in virtual time.
    """

    def __init__(self, rpm: int) -> None:
        self._semaphore, self._lock = asyncio.Semaphore(_SLOTS), asyncio.Lock()
        self._gap, self._next_start = 60 / rpm, 0.0

    async def _wait_for_rate(self) -> None:
        clock = asyncio.get_running_loop().time
        async with self._lock:
            await asyncio.sleep(self._next_start - clock())
            self._next_start = clock() + self._gap

    async def around_model(
        self, request: Request, context: Any, call: Callable[[Request], AsyncGenerator[Part, None]]
    ) -> AsyncGenerator[Part, None]:
        async with self._semaphore, aclosing(call(request)) as parts:
            await self._wait_for_rate()
            async for part in parts:
                yield part


async def measure(load: Load, *, is_plain: bool = False) -> Goodput:
    agent, clock, setting = Agent(load.planner), asyncio.get_running_loop().time, load.scarce.split()[-1]
    need = await _need_of_a_run(load) * (1 if setting == "concurrency" else 60)
    limit = max(round(load.capacity * need / load.budget), 1)
    rate, settings = limit / need, dict[str, Any]({setting: limit})
    limits, is_tool = None if is_plain else Limits(**settings), load.scarce.startswith("tool")
    kernel = Kernel(
        agent.planner,
        model=agent.provider.model(limits=None if is_tool else limits, accounting="anthropic"),
        tools=[agent.tool(limits if is_tool else None)],
        hooks=[PlainLimits(limit)] if is_plain else [],
        budget=Budget(seconds=load.budget),
    )
    began, draw = clock(), random.Random(0)
    counted = (0, load.budget) if load.is_burst else (load.budget, 3 * load.budget)
    finished = useful_calls = 0

    async def run() -> None:
        nonlocal finished, useful_calls
        result = await kernel.run("?", tenant=str(draw.randrange(load.tenants)) if load.tenants else None)
        if result.status == "finished":
            finished += counted[0] <= clock() - began <= counted[1]
            useful_calls += result.usage.model_calls

    offered = round(load.times * rate * counted[1])
    arrivals = sorted(0 if load.is_burst else draw.uniform(0, counted[1]) for _ in range(offered))
    async with Nursery() as nursery:
        runs = []
        for arrival in arrivals:
            if (wait := began + arrival - clock()) > 0:
                await asyncio.sleep(wait)
            runs.append(nursery.spawn(run()))
        await asyncio.gather(*runs)
    uses = _uses(agent, load.scarce)
    return Goodput(
        finished=finished / (rate * (counted[1] - counted[0])),
        wasted=1 - useful_calls / len(agent.provider.log),
        fullest=(most_at_once(uses) if setting == "concurrency" else fullest_minute(uses)) / limit,
    )


async def _need_of_a_run(load: Load) -> float:
    """The mean of the requests, tokens or seconds that it takes when nothing is limited."""
    agent = Agent(load.planner)
    kernel = Kernel(agent.planner, model=agent.provider.model(), tools=[agent.tool()])
    for result in await asyncio.gather(*(kernel.run("?") for _ in range(_SAMPLE))):
        result.raise_for_status()
    return sum(amount for _, amount in _uses(agent, load.scarce)) / _SAMPLE


def _uses(agent: Agent, scarce: Scarce) -> list[tuple[float, float]]:
    """When each call began and how much it took, by the provider's or the tool's own log."""
    log = agent.provider.log
    match scarce:
        case "rpm":
            return [(each.arrived, 1) for each in log]
        case "tpm":
            return [(each.arrived, each.real_tokens) for each in log]
        case "concurrency":
            return [(each.arrived, (each.ended or each.arrived) - each.arrived) for each in log]
        case "tool rpm":
            return [(began, 1) for began, _ in agent.tool_calls]
        case "tool concurrency":
            return agent.tool_calls
