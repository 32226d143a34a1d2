"""What the contenders are asked to do, and the least time in which it can be done."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from fanjoin.bench.simulation.provider import CHARS_PER_TOKEN

Runner = Callable[[], Awaitable[Any]]
NumberTool = Callable[[int], Awaitable[int]]
GraphTool = Callable[[int, list[int]], Awaitable[int]]
TextTool = Callable[[str], Awaitable[str]]

QUESTION = "What is known of these eight keys?"
ANSWER = "All eight keys were looked up, and each of them has a value that is now on file."
KEYS = [f"key {number}" for number in range(8)]

PAIRS = range(4)
SECONDS_PER_CALL = 0.15
"""How long the model takes to write each call of the pairs."""


class Step(NamedTuple):
    """One task of a graph: its duration and its dependencies."""

    seconds: float
    needs: list[int]
    """Earlier steps, by their places in the graph."""


def random_graph(seed: int) -> list[Step]:
    draw = random.Random(seed)
    return [
        Step(0.1 * draw.lognormvariate(0, 0.8), draw.sample(range(place), min(draw.randint(0, 3), place)))
        for place in range(30)
    ]


def critical_path(steps: Sequence[Step], *, seconds_per_call: float = 0) -> float:
    """When the last step ends, if each starts once it has been written and its inputs exist."""
    ended: list[float] = []
    for count, step in enumerate(steps, 1):
        ended.append(max([count * seconds_per_call, *(ended[each] for each in step.needs)]) + step.seconds)
    return max(ended)


def pairs(seed: int | None) -> list[Step]:
    """The first call of every pair, then the second. Without a seed, all take the same time."""
    draw = random.Random(seed)
    needs: list[list[int]] = [[] for _ in PAIRS] + [[pair] for pair in PAIRS]
    return [Step(0.4 if seed is None else 0.6 * draw.lognormvariate(0, 0.8), each) for each in needs]


def value_of(key: str) -> str:
    return f"the value of {key}"


def tokens(text: str) -> list[str]:
    return [text[start : start + CHARS_PER_TOKEN] for start in range(0, len(text), CHARS_PER_TOKEN)]


async def paced(calls: Sequence[str], ending: str) -> AsyncIterator[str]:
    """Each call's text takes the same time, and the ending none, so no language gains by being shorter."""
    clock = asyncio.get_running_loop().time
    began = clock()
    for written, pieces in enumerate(map(tokens, calls)):
        for count, piece in enumerate(pieces, 1):
            await asyncio.sleep(began + (written + count / len(pieces)) * SECONDS_PER_CALL - clock())
            yield piece
    yield ending
