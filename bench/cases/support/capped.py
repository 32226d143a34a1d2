"""Seeded families of providers with a cap that they do not state, and a few seconds of 429s on top."""

import asyncio
import math
import random
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Literal

from fanjoin.adapters.function_model import FunctionModel
from fanjoin.bench.cases.support.load import ask, saturate
from fanjoin.bench.simulation.enforcement import Enforcer, ProviderQuota
from fanjoin.dispatch.faults import Throttled
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.models.model import Request

Kind = Literal["at once", "second", "bucket", "window"]
KINDS: tuple[Kind, ...] = ("at once", "second", "bucket", "window")


@dataclass(frozen=True, kw_only=True)
class Blip:
    """A provider that refuses every call for some `seconds`, whatever its load."""

    kind: Kind
    cap: int
    """Calls at once, or a minute."""
    start: float
    seconds: float
    latency: float = 3
    retry_after: Literal["none", "second", "rest"] = "none"
    """What the blip's refusals ask for. Unless it is "none", those over the cap give the true wait."""


def capped(kind: Kind, cap: int) -> ProviderQuota:
    return ProviderQuota(concurrency=cap) if kind == "at once" else ProviderQuota(rpm=cap, enforcement=kind)


def random_blip(kind: Kind, seed: int, *, early: bool) -> Blip:
    rng = random.Random(f"{kind} {seed} {early}")
    latency, rate = 0.5 * 16 ** rng.random(), 10 ** rng.random()
    return Blip(
        kind=kind,
        cap=math.ceil(rate * (latency if kind == "at once" else 60)),
        start=rng.uniform(0, 60) if early else rng.uniform(60, 200),
        seconds=rng.choice((1, 2, 5, 10, 30, 90)),
        latency=latency,
        retry_after=rng.choice(("none", "none", "second", "rest")),
    )


async def used_after(blip: Blip, seed: int = 0) -> float:
    """The share of the capacity that "auto" uses in the minute after the blip."""
    rng, enforcer = random.Random(seed), Enforcer(capped(blip.kind, blip.cap))
    clock = asyncio.get_running_loop().time
    over, work = clock() + blip.start + blip.seconds, 0.0

    async def reply(_: Request) -> AsyncGenerator[str, None]:
        nonlocal work
        now = clock()
        if over - blip.seconds <= now < over:
            wait = over - now if blip.retry_after == "rest" else 1
        else:
            wait = enforcer.admit(0, now)
        if wait:
            await asyncio.sleep(0.05 * rng.lognormvariate(0, 0.5))
            raise Throttled(retry_after=None if blip.retry_after == "none" else math.ceil(wait))
        seconds = blip.latency * rng.uniform(0.6, 1.4)
        if blip.kind == "at once":
            work += max(min(now + seconds, over + 60) - max(now, over), 0) / 60
        else:
            work += over <= now < over + 60
        await asyncio.sleep(seconds)
        enforcer.finish(0, clock())
        yield "ok"

    kernel = Kernel(ask, model=FunctionModel(reply, limits=Limits(concurrency="auto")))
    filling = blip.cap if blip.kind == "at once" else blip.cap / 60 * blip.latency
    await saturate(kernel, lambda: "?", clients=math.ceil(2 * filling) + 4, seconds=over + 60 - clock())
    return min(work / blip.cap, 1)  # what a bucket had saved up can take it above the whole
