"""A thousand runs at once against a simulated provider that allows 600 requests a minute."""

import asyncio

from fanjoin import Kernel, Limits
from fanjoin.bench import ProviderQuota, SimulatedProvider, in_virtual_time


async def ask(run, question):
    return await run.ask(question)


async def load(limits: Limits) -> None:
    provider = SimulatedProvider(lambda _: "Hello", quota=ProviderQuota(rpm=600, enforcement="second"))
    async with Kernel(ask, model=provider.model(limits=limits)) as kernel:
        results = await asyncio.gather(*(kernel.run("Hi") for _ in range(1000)))
    finished = sum(result.status == "finished" for result in results)
    seconds = max(result.seconds for result in results)
    print(f"{limits!r:28} {finished} done in {seconds:.0f} simulated s, {limits.stats().throttles} throttled")


for limits in (Limits(), Limits(concurrency="auto"), Limits(rpm=600)):
    in_virtual_time(load(limits))
