"""`OpenAIChat` over loopback HTTP in real time. The simulated provider has a process of its own."""

import asyncio
import gc
import os
import random
import sys
import time

from fanjoin.adapters import OpenAIChat
from fanjoin.bench.cases.support.load import Table, ask
from fanjoin.bench.cases.support.servers import serve_parent, server_process
from fanjoin.bench.simulation.provider import Latency, SimulatedProvider
from fanjoin.kernel.kernel import Kernel

REPLY = "word" * 20


def open_files() -> int:
    return len(os.listdir("/dev/fd"))


async def cancel_at_random(kernel: Kernel, requests: int, within: float) -> int:
    """Twenty callers each give up at a random moment. Gives the count of runs that were cut short."""
    moments, cancelled = random.Random(0), 0

    async def caller() -> None:
        nonlocal cancelled
        while cancelled < requests:
            try:
                async with asyncio.timeout(within * moments.random() ** 3):  # often while connecting
                    await kernel.run("?")
            except TimeoutError:
                cancelled += 1

    await asyncio.gather(*(caller() for _ in range(20)))
    return cancelled


async def cpu_per_request(url: str, streams: int, requests: int) -> float:
    async with Kernel(ask, model=OpenAIChat("m", base_url=url, api_key="", retries=0)) as kernel:

        async def caller(count: int) -> None:
            for _ in range(count):
                (await kernel.run("?")).raise_for_status()

        await asyncio.gather(*(caller(1) for _ in range(streams)))
        began = time.process_time()
        await asyncio.gather(*(caller(requests // streams) for _ in range(streams)))
        return (time.process_time() - began) / requests


async def _measure() -> Table:
    async with server_process(__name__, 0.05, 200) as url:
        gc.disable()  # a socket that only the collector closes is a leak
        before = open_files()
        async with Kernel(ask, model=OpenAIChat("m", base_url=url, api_key="", retries=0)) as kernel:
            cancelled = await cancel_at_random(kernel, 2000, within=0.25)
            status = (await kernel.run("?")).status
        await asyncio.sleep(0.1)
        leaked = open_files() - before
        gc.enable()
    # Slow replies, because a saturated loop reads in batches, which would flatter the larger number.
    async with server_process(__name__, 2, 5) as url:
        few, many = [1000 * await cpu_per_request(url, streams, 5 * streams) for streams in (50, 500)]
    return [
        ["Case", "Result"],
        [
            f"{cancelled:,} requests cancelled at random moments",
            f"The next one {status}; {leaked} sockets left open",
        ],
        [
            "CPU per request, warm, at 50 and 500 streams",
            f"{few:.1f} and {many:.1f} ms: {many / few:.2f} times",
        ],
    ]


def report() -> Table:
    return asyncio.run(_measure())


if __name__ == "__main__":
    latency = Latency(
        first_token=float(sys.argv[1]), tokens_per_second=float(sys.argv[2]), tokens_per_chunk=5
    )
    serve_parent(SimulatedProvider(lambda _: REPLY, latency=latency, keep_log=False).serve())
