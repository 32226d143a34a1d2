"""`concurrency="auto"` against a capacity that it is not told: halved and restored, or cut off by a blip."""

import asyncio
from dataclasses import replace
from statistics import mean
from typing import NamedTuple

from fanjoin.bench.cases.support.capped import KINDS, Kind, random_blip, used_after
from fanjoin.bench.cases.support.load import Table, ask, saturate
from fanjoin.bench.simulation.enforcement import ProviderQuota
from fanjoin.bench.simulation.provider import Latency, SimulatedProvider
from fanjoin.bench.simulation.virtual_time import in_virtual_time
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.kernel import Kernel

PHASE = 300
BLIP_SEEDS = range(100, 120)  # tune on others, so that these stay a fair test
REPLY = "word" * 75
LATENCY = Latency(tokens_per_chunk=40)

CAPACITIES = {
    "4 at once": ProviderQuota(concurrency=4),
    "20 at once": ProviderQuota(concurrency=20),
    "100 at once": ProviderQuota(concurrency=100),
    "300 rpm, by the second": ProviderQuota(rpm=300, enforcement="second"),
    "600 rpm, by the second": ProviderQuota(rpm=600, enforcement="second"),
    "600 rpm, by a bucket": ProviderQuota(rpm=600, enforcement="bucket"),
    "600 rpm, by a window": ProviderQuota(rpm=600),
    "600 rpm, by a window, with headers": ProviderQuota(rpm=600, sends_limits=True),
    "120 rpm, by the second": ProviderQuota(rpm=120, enforcement="second"),
    "60 rpm, by the second": ProviderQuota(rpm=60, enforcement="second"),
    "60 rpm, by a window": ProviderQuota(rpm=60),
}


class Outcome(NamedTuple):
    """The share of the capacity used, the share of requests throttled, and the runs lost."""

    used: float
    throttled: float
    lost: int


async def measure(
    quota: ProviderQuota,
    *,
    seed: int = 0,
    phase: float = PHASE,
    latency: Latency = LATENCY,
    clients: int | None = None,
) -> Outcome:
    quota = replace(quota)
    name, full = ("concurrency", quota.concurrency) if quota.concurrency else ("rpm", quota.rpm or 0)
    provider = SimulatedProvider(lambda _: REPLY, latency=latency, quota=quota, seed=seed)
    kernel = Kernel(ask, model=provider.model(limits=Limits(concurrency="auto")))
    loop = asyncio.get_running_loop()
    end = loop.time() + 3 * phase
    loop.call_later(phase, setattr, quota, name, full // 2)
    loop.call_later(2 * phase, setattr, quota, name, full)
    statuses = await saturate(
        kernel,
        lambda: "?",
        clients=clients or (3 * full if quota.concurrency else full // 4),
        seconds=3 * phase,
    )

    requests = [each for each in provider.log if each.arrived < end]
    served = [each for each in requests if each.status == 200]
    # In seconds of a place, or in requests times 60.
    used = sum(min(each.ended or end, end) - each.arrived if quota.concurrency else 60 for each in served)
    lost = statuses.total() - statuses["finished"]
    # A bucket is full at the start, and grows when it is restored.
    saved_up = 60 * (2 * full - full // 2) if quota.enforcement == "bucket" else 0
    return Outcome(used / (phase * (2 * full + full // 2) + saved_up), 1 - len(served) / len(requests), lost)


def after_blips(kind: Kind, *, early: bool) -> list[str]:
    used = [in_virtual_time(used_after(random_blip(kind, seed, early=early), seed)) for seed in BLIP_SEEDS]
    name = f"{kind}, after a blip {'in' if early else 'past'} the first minute"
    reached = sum(each >= 0.8 for each in used)
    return [
        name,
        "some",
        f"{mean(used):.0%}, least {min(used):.0%}, {reached} of {len(used)} at 80%",
        "-",
        "-",
    ]


def report() -> Table:
    table = [["Capacity", "Retry-After", "Used", "Throttled", "Runs lost"]]
    for name, quota in CAPACITIES.items():
        for hint in (False, True):
            used, throttled, lost = in_virtual_time(measure(replace(quota, sends_retry_after=hint)))
            table.append([name, "yes" if hint else "no", f"{used:.1%}", f"{throttled:.1%}", str(lost)])
    quota, slow = CAPACITIES["300 rpm, by the second"], replace(LATENCY, first_token=30, sigma=0.2)
    used, throttled, lost = in_virtual_time(measure(quota, latency=slow, clients=200))
    return [
        *table,
        ["300 rpm, by the second, calls of 30 s", "yes", f"{used:.1%}", f"{throttled:.1%}", str(lost)],
        *(after_blips(kind, early=early) for kind in KINDS for early in (False, True)),
    ]
