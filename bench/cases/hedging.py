"""Hedging a simulated model whose first-token times are resampled from LLMPerf's, in virtual time."""

import statistics
from collections.abc import Sequence

from fanjoin.bench.cases.support.load import Table, ask, public_data
from fanjoin.bench.simulation.provider import Latency, SimulatedProvider
from fanjoin.bench.simulation.virtual_time import in_virtual_time
from fanjoin.kernel.kernel import Kernel

CALLS = 10_000


async def measure(samples: Sequence[float], *, hedge: bool, calls: int = CALLS) -> tuple[list[float], float]:
    """The percentiles of the time to the first token, and the share of extra requests."""
    provider = SimulatedProvider(lambda _: "ok", latency=Latency(samples=samples))
    kernel = Kernel(ask, model=provider.model(hedge=hedge))
    seconds = [(await kernel.run("?")).seconds for _ in range(calls)]
    return statistics.quantiles(seconds, n=100), len(provider.log) / calls - 1


def report() -> Table:
    table = [["Times from", "Hedged", "p50", "p95", "p99", "Extra calls"]]
    rows = [row for row in public_data("llmperf_latency/requests.jsonl") if not row["error_code"]]
    for name, provider in (
        ("All providers", None),
        ("Replicate (a long tail)", "replicate"),
        ("Groq (a short one)", "groq"),
    ):
        samples = [row["ttft_s"] for row in rows if provider in (None, row["provider"])]
        for hedge in (False, True) if samples else ():
            percentiles, extra = in_virtual_time(measure(samples, hedge=hedge))
            times = [f"{percentiles[rank - 1]:.2f} s" for rank in (50, 95, 99)]
            table.append([name, "yes" if hedge else "no", *times, f"{extra:.1%}"])
    return table
