"""Short versions of the benchmarks of crashes, failover and the journal's cost."""

import sys
from types import SimpleNamespace

import pytest

from fanjoin.bench.cases import failover, journalling
from fanjoin.bench.cases.support.crash_agent import Call, faults
from support import real_time
from support.command import execute
from support.journals import Notebook
from support.servers import DURABLE, postgres_server, redis_server, require
from support.temporal import temporal_server

FAULTS = [*faults([], set(), []), "Runs that did not finish"]


def test_the_witness_finds_each_kind_of_fault():
    calls = [Call("charge", "a", "old", "first", 1), Call("charge", "a", "new", "second", 2)]
    tasks = [SimpleNamespace(tool="charge", state="done", value=value) for value in ("new", "second")]
    assert list(faults(calls, {"first"}, [SimpleNamespace(tasks=tasks)]).values()) == [1] * 5


@pytest.mark.slow
@real_time
async def test_killed_runs_repeat_and_lose_nothing():
    require("initdb")
    code, out, err = await execute(sys.executable, "-m", "fanjoin.bench.cases.crashes", 24)
    assert code == 0, err
    rows = {name: counts for name, *counts in (line.split(" | ") for line in out.splitlines())}
    assert (rows["Kills"], {name: rows[name] for name in FAULTS}) == (
        ["12"] * 4,
        {name: ["0"] * 4 for name in FAULTS},
    )
    assert {"Killed while a plan streamed", "Finished on resuming", "Paused, naming an unknown call"} < set(
        rows
    )


@pytest.mark.alone
@real_time
@pytest.mark.slow
@pytest.mark.parametrize(
    "server", [postgres_server, lambda: redis_server(*DURABLE)], ids=["postgres", "redis"]
)
async def test_a_killed_worker_s_runs_pass_to_another_that_waits_out_its_leases(server):
    with temporal_server() as temporal, server() as store:
        tally = await failover.measure(temporal.address, store.url, runs=9, failover=4, lease=9)
    assert {name: tally[name] for name in FAULTS} == dict.fromkeys(FAULTS, 0)
    assert tally["Finished"] + tally["Paused, naming an unknown call"] == 9
    assert tally["Calls on record at the kill"] > 0


@pytest.mark.parametrize(("effect", "commits"), [("read", 0), ("once", 2)])
async def test_dispatch_stays_mid_stream_and_waits_only_for_intents(effect, commits):
    for bare, kept in await journalling.measure(effect, Notebook(delay=0.005), pairs=4):
        assert kept.mid_stream == bare.mid_stream >= 7
        assert kept.starts == pytest.approx(bare.starts, abs=commits * 0.005 + 1e-6)
        assert bare.seconds < kept.seconds < bare.seconds + 0.021
