"""What could go wrong unnoticed in bench/peers. No peer need be installed."""

import asyncio
import sys

import pytest

from fanjoin.bench.peers import measures, workloads
from fanjoin.bench.peers.contenders import bare
from fanjoin.bench.peers.contenders import fanjoin as ours
from fanjoin.bench.peers.rows import ROWS, cells
from fanjoin.bench.peers.workloads import Step
from support import real_time
from support.command import execute
from support.sampling import slow


@pytest.fixture(autouse=True)
def few_runs(monkeypatch):
    monkeypatch.setattr(measures, "_LEAST_CPU_SECONDS", 0)


def test_the_critical_path_is_the_longest_chain_and_waits_for_each_call_to_be_written():
    diamond = [Step(1, []), Step(2, [0]), Step(5, [0]), Step(1, [1, 2]), Step(3, [])]
    assert workloads.critical_path(diamond) == 7
    assert workloads.critical_path(diamond, seconds_per_call=2) == 13


@pytest.mark.parametrize("contender", [ours, bare])
async def test_a_graph_takes_its_critical_path_when_computing_takes_no_time(contender):
    assert await measures.over_critical_path(contender.graph) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("seeds", [[None], range(5)])
async def test_the_pairs_take_their_bound_when_computing_takes_no_time(seeds):
    bound = await measures.bound_for_pairs(seeds)
    assert await measures.seconds_for_pairs(ours.pairs, seeds) == pytest.approx(bound, abs=1e-4)
    assert (bound == pytest.approx(1.6)) == (seeds == [None])


@pytest.mark.parametrize("shape", [ours.wide, ours.deep])
@pytest.mark.parametrize("options", [{}, {"by_token": True}, {"export": True}])
async def test_fanjoin_makes_every_call(shape, options):
    log = []

    async def increment(x: int) -> int:
        log.append(x)
        return x + 1

    assert await shape(20, increment, **options)() == 20
    assert log == list(range(20))


@pytest.mark.slow
@real_time
@pytest.mark.parametrize(
    ("row", "name"), [("http", "fanjoin"), slow("http", "bare httpx"), slow("http-whole", "bare httpx")]
)
async def test_the_server_leads_a_client_through_every_lookup_to_the_answer(row, name):
    assert await ROWS[row].contenders[name]() > 0  # or it raises `WorkNotDone`


async def test_a_contender_that_skips_a_call_gets_no_figure():
    def cheat(count, increment):
        return lambda: increment(count - 1)

    with pytest.raises(measures.WorkNotDone):
        await measures.microseconds_per_task(cheat, 10)


async def test_a_contender_that_ignores_inputs_gets_no_figure():
    def cheat(steps, work):
        return lambda: asyncio.gather(*(work(place, []) for place in range(len(steps))))

    with pytest.raises(measures.WorkNotDone):
        await measures.over_critical_path(cheat)


@pytest.mark.slow
async def test_memory_is_what_each_run_holds_while_it_waits():
    def hoarder(count, increment):
        async def run():
            ballast = bytearray(1024 * 1024)
            return await bare.wide(count, increment)() + ballast[0]

        return run

    assert 1024 < await measures.kib_per_waiting_run(hoarder, 10) < 1050


def test_the_target_follows_the_best_peer_and_needs_them_all():
    peers = {"openai-agents": 40, "LangChain": 20, "pydantic-ai": 60, "bare httpx": 1}
    assert cells(ROWS["http"], {"fanjoin": 4, **peers})[-2:] == ["A fifth of the best: 4.0 ms", "Yes"]
    assert cells(ROWS["http"], {"fanjoin": 5, **peers})[-1] == "No"
    assert cells(ROWS["http"], {"fanjoin": 6, "pydantic-ai": 60})[-1] == ""


@real_time
@pytest.mark.slow
async def test_the_command_prints_a_row_without_any_peer():
    code, out, err = await execute(sys.executable, "-m", "fanjoin.bench.peers", "wider", "--alone")
    assert code == 0, err
    assert out.splitlines()[-1].startswith("| CPU per no-op task, 10,000 wide | ")
