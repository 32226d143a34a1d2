"""A hook that caches the results of read tools across runs. A hit takes nothing from the tool's quota."""

import asyncio
import json
import time

from fanjoin import Compiler, Kernel, Limits, tool
from fanjoin.adapters import FunctionModel


class ReadCache:
    """Results by user, whom the run's context names, so that nobody is given another's."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.results: dict[str, tuple[float, object]] = {}

    async def around_tool(self, task, context, call):
        if task.effect != "read":
            try:
                return await call()
            finally:
                self.results = {}  # the call may have changed what they say
        now = time.monotonic()
        results, key = self.results, json.dumps([context, task.tool, task.args], sort_keys=True)
        for expired in [each for each in results if results[each][0] <= now]:
            del results[expired]
        if key not in results:
            results[key] = (now + self.seconds, await call())
        return results[key][1]


quota = Limits(rpm=60)


@tool(effect="read", limits=quota)
async def exchange_rate(currency: str) -> float:
    """Give the price of a currency in euros."""
    await asyncio.sleep(0.3)
    return {"NOK": 0.085, "PEN": 0.25}[currency]


async def scripted(request):
    yield '1. exchange_rate("NOK")\n2. finish($1)'


async def main() -> None:
    model, hooks = FunctionModel(scripted), [ReadCache(seconds=60)]
    async with Kernel(Compiler(), model=model, tools=[exchange_rate], hooks=hooks) as kernel:
        for user in ("ada", "ada", "bob"):
            result = await kernel.run("What is a krone worth?", context=user)
            print(
                f"{user}: {result.answer} in {result.seconds:.1f} s, {quota.stats().admitted} requests so far"
            )


asyncio.run(main())
