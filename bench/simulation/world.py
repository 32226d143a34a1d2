"""An invented world, and the tools that look into it. Every fact and every delay follows from a name."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from pydantic import BaseModel

from fanjoin.dispatch.checks import require_amount
from fanjoin.kernel.tools.tool import AnyTool, tool

_SYLLABLES = [first + vowel for first in "bdfghklmnprstvz" for vowel in "aeiou"]
_GENRES = ("comedy", "western", "thriller", "musical", "romance", "fantasy", "mystery", "satire")


@dataclass(frozen=True, kw_only=True)
class ToolTime:
    """The duration of a simulated tool call, which is log-normal about `median` seconds."""

    median: float = 0.6
    sigma: float = 0.8

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_amount(name, value)


def invent_name(rng: random.Random) -> str:
    """A name of 17 characters, like the average title in the paper's questions about movies."""
    return " ".join("".join(rng.choices(_SYLLABLES, k=4)).title() for _ in range(2))


def search(title: str) -> str:
    """Give the opening of the encyclopedia's article on a title."""
    rng = random.Random(title)
    year, genre = rng.randint(1920, 2020), rng.choice(_GENRES)
    director, star, town = (invent_name(rng) for _ in range(3))
    return (
        f"{title} is a {year} {genre} film, written and directed by {director}. It stars {star} as "
        f"a stranger who comes to the town of {town}, and was shot there in the course of one summer."
    )


def population(town: str) -> int:
    """Count the people who live in a town."""
    return random.Random(town).randint(10_000, 999_999)


def add(a: int, b: int) -> int:
    """Give a + b."""
    return a + b


def subtract(a: int, b: int) -> int:
    """Give a - b."""
    return a - b


def teacher(person: str) -> str:
    """Name who taught a person."""
    return invent_name(random.Random(f"teacher of {person}"))


def members(band: str) -> list[str]:
    """Name the members of a band."""
    rng = random.Random(f"members of {band}")
    return [invent_name(rng) for _ in range(rng.randint(2, 8))]


def born(person: str) -> int:
    """Give a person's year of birth."""
    return random.Random(person).randint(1940, 2005)


class Hit(BaseModel):
    """One result of `find`."""

    url: str
    score: float


def find(topic: str) -> list[Hit]:
    """List pages about films on a topic, each with a score from 0 to 1."""
    rng = random.Random(f"pages on {topic}")
    good = rng.randint(2, 8)
    scores = [rng.randint(6, 9) if rank < good else rng.randint(1, 4) for rank in range(10)]
    rng.shuffle(scores)
    return [Hit(url=invent_name(rng).replace(" ", "_"), score=score / 10) for score in scores]


def fetch(url: str) -> str:
    """Give the text of a page."""
    return search(url.replace("_", " "))


def summarise(text: str) -> str:
    """Summarise a text."""
    return text.partition(",")[0]


def slow_tool(fact: Callable[..., Any], time: ToolTime, *, seed: int, hedge: bool) -> AnyTool:
    """The same call takes the same time, whoever makes it. Only a hedge draws a time of its own."""
    under_way = Counter[str]()

    @wraps(fact)
    async def look_up(**args: Any) -> Any:
        call = f"{fact.__name__}{sorted(args.items())}"
        rng = random.Random(f"{seed} {call} {under_way[call] if hedge else 0}")
        under_way[call] += 1
        try:
            await asyncio.sleep(time.median * rng.lognormvariate(0, time.sigma))
        finally:
            under_way[call] -= 1
        return fact(**args)

    return tool(look_up, effect="read", hedge=hedge, prefetch=True)
