"""Steady demand on a model, and what a provider's log says about it."""

import asyncio
import gzip
import json
import os
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any

from fanjoin.dispatch.concurrency import Nursery
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.run import Run

Table = list[list[str]]
"""A row of headings, and then the rows."""


async def ask(run: Run, question: str) -> str:
    return str(await run.ask(question))


async def saturate(
    kernel: Kernel, question: Callable[[], str], *, clients: int, seconds: float
) -> Counter[str]:
    """Each client starts a run when its last has ended. Gives the count of each status."""
    statuses, clock = Counter[str](), asyncio.get_running_loop().time
    until = clock() + seconds

    async def client() -> None:
        while clock() < until:
            statuses[(await kernel.run(question())).status] += 1

    async with Nursery() as nursery:
        await asyncio.gather(*(nursery.spawn(client()) for _ in range(clients)))
    return statuses


def fullest_minute(charges: Iterable[tuple[float, float]]) -> float:
    """The most that any 60 seconds hold, both ends included."""
    window: deque[tuple[float, float]] = deque()
    total = most = 0.0
    for time, amount in sorted(charges):
        window.append((time, amount))
        total += amount
        while window[0][0] < time - 60:
            total -= window.popleft()[1]
        most = max(most, total)
    return most


def most_at_once(calls: list[tuple[float, float]]) -> int:
    """Each call is when it began and how long it took."""
    changes = [(began, 1) for began, _ in calls] + [(began + took - 1e-5, -1) for began, took in calls]
    return max(accumulate(change for _, change in sorted(changes)))


def public_data(name: str) -> list[Any]:
    """The rows of a data set under FANJOIN_DATA. If it is absent, this says so and gives none."""
    path = Path(os.environ.get("FANJOIN_DATA", ""), name)
    if not path.is_file():
        print(f"Left out: {name} is absent. Set FANJOIN_DATA to the folder that holds it.", file=sys.stderr)
        return []
    data = path.read_bytes()
    return [
        json.loads(line) for line in (gzip.decompress(data) if path.suffix == ".gz" else data).splitlines()
    ]
