"""The contract of a journal, which every store keeps. It runs in virtual time, as a user's tests may."""

import asyncio
import os
import random
import sys
import time
from contextlib import ExitStack, asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from subprocess import PIPE, Popen

import pytest

from fanjoin import Kernel, RunBusy, UnknownRun, tool
from fanjoin.adapters import PostgresJournal, RedisJournal, SQLiteJournal
from support.models import Scripted
from support.runs import nothing_left_running, now
from support.servers import PgBouncer, redis_server

NEW = ("Why?", "first")
LEASE = 1
LONG = random.Random(0).randbytes(5000).hex()  # too long for an index, even compressed


@pytest.fixture(params=["sqlite", "redis", "postgres", pytest.param("pgbouncer", marks=pytest.mark.slow)])
def journal(request, tmp_path, schema):
    """Makes another object on the same store with each call, as another process would."""
    with ExitStack() as stack:
        if request.param == "sqlite":
            yield partial(SQLiteJournal, str(tmp_path / "runs #1?.db"))
        elif request.param == "redis":
            yield partial(RedisJournal, stack.enter_context(redis_server()).url, lease_seconds=LEASE)
        else:
            server = request.getfixturevalue("postgres")
            if request.param == "pgbouncer":
                server = stack.enter_context(PgBouncer(server))
            yield partial(PostgresJournal, server.url, schema=schema, lease_seconds=LEASE)


@asynccontextmanager
async def claimed(journal, run_id="a", create=NEW):
    lease = await journal.claim(run_id, create=create)
    try:
        yield lease
    finally:
        await lease.release()


async def store(journal, run_id, status):
    async with claimed(journal, run_id) as lease:
        await lease.append(["more"], status)


async def statuses(journal, **options):
    return [(run.run_id, run.status) for run in await journal.runs(**options)]


async def when_free(journal, run_id="a"):
    """SQLite must not need a second try."""
    for _ in range(0 if isinstance(journal, SQLiteJournal) else 300):
        if await journal.runs(status="interrupted"):
            break
        await asyncio.to_thread(time.sleep, 0.05)
    return await journal.claim(run_id)


def program(journal, body):
    source = f"""
import asyncio, os, sys
from {journal.func.__module__} import {journal.func.__name__} as Journal
from fanjoin import RunBusy
journal = Journal(*{journal.args}, **{journal.keywords})
lease = asyncio.run(journal.claim("a", create={NEW}))
{body}"""
    return Popen([sys.executable, "-u", "-c", source], stdin=PIPE, stdout=PIPE, text=True)


async def test_entries_come_back_in_order(journal):
    entries = [f'{{"n": {number}}}' for number in range(120)]
    with nothing_left_running():
        async with claimed(journal()) as lease:
            await lease.append(entries[:1], "running")
            await lease.append([], "running")
            await lease.append(entries[1:], "paused")
            assert (lease.entries, await journal().read("a")) == (["first"], ["first", *entries])
    async with claimed(journal(), create=("Another?", "ignored")) as lease:
        assert (lease.entries, (await journal().runs())[0].question) == (["first", *entries], "Why?")


@pytest.mark.parametrize(
    "text",
    ["", "007", "\\'; DROP TABLE runs; --", "*\r\n{a} %s", "nul\0here", "日本 \ud83d \ud83d\ude00", LONG],
    ids=lambda text: ascii(text[:30]),
)
async def test_any_text_stays_as_it_is(journal, text):
    async with claimed(journal(), text, (text, text)) as lease:
        await lease.append([text, "x" * 2_000_000], "finished")
    (run,) = await journal().runs()
    assert (run.run_id, run.question, await journal().read(text)) == (
        text,
        text,
        [text, text, "x" * 2_000_000],
    )
    assert await journal().prune(older_than=timedelta(0)) == 1


async def test_an_unknown_run(journal):
    await store(journal(), "other", "finished")
    for attempt in (journal().read, journal().claim):
        with pytest.raises(UnknownRun, match="no run 'a'"):
            await attempt("a")


async def test_of_many_claims_at_once_one_wins(journal):
    journals = [journal() for _ in range(4)] * 3
    outcomes = await asyncio.gather(
        *(each.claim("a", create=NEW) for each in journals), return_exceptions=True
    )
    (lease,) = [each for each in outcomes if not isinstance(each, RunBusy)]
    await lease.release()
    assert await journal().read("a") == ["first"]


async def test_a_lease_that_was_given_back_can_neither_write_nor_free_the_next(journal):
    first = journal()
    async with claimed(first, "kept"):
        async with claimed(first) as old:
            pass
        async with claimed(journal()):
            with pytest.raises(RunBusy):
                await old.append(["late"], "finished")
            await old.release()
            with pytest.raises(RunBusy):
                await first.claim("a")
    assert await first.read("a") == ["first"]


@pytest.mark.slow
async def test_a_killed_owner_keeps_its_entries_and_loses_its_lease(journal):
    with program(journal, "asyncio.run(lease.append(['last'], 'running')); print(); input()") as owner:
        owner.stdout.readline()
        assert await statuses(journal()) == [("a", "running")]
        with pytest.raises(RunBusy):
            await journal().claim("a")
        owner.kill()
    lease = await when_free(journal())
    await lease.release()
    assert lease.entries == ["first", "last"]


@pytest.mark.slow
async def test_an_owner_whose_loop_is_blocked_keeps_its_lease(journal):
    async with claimed(journal()):
        time.sleep(0 if journal.func is SQLiteJournal else LEASE * 1.3)  # noqa: ASYNC251
        with pytest.raises(RunBusy):
            await journal().claim("a")


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
async def test_a_forked_child_has_no_part_in_its_parent_s_lease(journal):
    forking = """
async def child():
    for attempt in (lease.append(["child"], "running"), journal.claim("a")):
        try:
            await attempt
        except RunBusy:
            print("busy", end=" ")
    await lease.release()
    await (await journal.claim("b", create=("?", "b"))).append(["child"], "finished")
if not os.fork():
    asyncio.run(child())
    print()
sys.stdin.read()"""
    with program(journal, forking) as parent:
        assert parent.stdout.readline() == "busy busy \n"
        assert await statuses(journal()) == [("b", "finished"), ("a", "running")]
        parent.kill()
        parent.wait()
        await (await when_free(journal())).release()
        with pytest.raises(RunBusy):
            await journal().claim("b")
    assert await journal().read("b") == ["b", "child"]


@pytest.mark.parametrize("turns", [1, 3, 30])
async def test_a_cancelled_claim_leaves_no_lease(journal, turns):
    mine = journal()
    await store(mine, "a", "paused")
    async with claimed(mine, "kept"):
        claiming = asyncio.create_task(mine.claim("a"))
        for _ in range(turns):
            await asyncio.sleep(0)
        if not claiming.cancel():
            await claiming.result().release()
        await asyncio.wait([claiming])
        async with claimed(journal()) as lease:
            assert lease.entries == ["first", "more"]


async def test_listing(journal):
    assert await journal().runs() == []
    for status in ("finished", "paused", "running"):
        await store(journal(), status[0], status)
    before = await journal().runs()
    async with claimed(journal(), "f"), claimed(journal(), "live"):
        assert (await journal().runs())[1:] == before
        assert await statuses(journal(), status="running") == [("live", "running")]
        assert await statuses(journal(), status="interrupted") == [("r", "interrupted")]
    assert [run.status for run in before] == ["interrupted", "paused", "finished"]
    assert (
        datetime.now(UTC) - timedelta(minutes=5) < before[0].created < before[0].updated <= datetime.now(UTC)
    )


async def test_pruning(journal):
    mine = journal()
    for status in ("finished", "failed", "exhausted", "paused", "running"):
        await store(mine, status, status)
    async with claimed(journal(), "exhausted"):
        assert await mine.prune(older_than=timedelta.max, unfinished=True) == 0
        assert await mine.prune(older_than=timedelta(0)) == 2
        assert await mine.prune(older_than=timedelta(0), unfinished=True) == 2
    assert await statuses(mine) == [("exhausted", "exhausted")]
    async with claimed(mine, "finished") as lease:
        assert lease.entries == ["first"]
    for bad, error in ((timedelta(days=-1), ValueError), (30, TypeError)):
        with pytest.raises(error, match="older_than"):
            await mine.prune(older_than=bad)


@pytest.mark.slow
async def test_many_runs_at_once(journal):
    mine = journal()
    await asyncio.gather(*(store(mine, str(number), "finished") for number in range(250)))
    assert (len(await journal().runs(status="finished")), await mine.prune(older_than=timedelta(0))) == (
        250,
        250,
    )


def test_closing_keeps_leases_and_the_journal_serves_another_loop(journal):
    mine = journal()
    lease = asyncio.run(mine.claim("a", create=NEW))
    for _ in range(2):
        asyncio.run(mine.aclose())
    with pytest.raises(RunBusy):
        asyncio.run(journal().claim("a"))
    asyncio.run(lease.append(["more"], "finished"))
    asyncio.run(lease.release())
    assert asyncio.run(mine.read("a")) == ["first", "more"]


async def test_closing_does_not_disturb_work_in_progress(journal):
    mine = journal()
    await asyncio.gather(
        *(step for name in "abcdef" for step in (store(mine, name, "finished"), mine.aclose()))
    )
    assert len(await mine.runs(status="finished")) == 6


async def test_a_virtual_clock_does_not_jump_while_the_store_works(journal):
    mine, began, really_began = journal(), now(), time.monotonic()
    async with asyncio.timeout(300):
        await asyncio.gather(*(store(mine, name, "finished") for name in "abc"))
        await mine.runs()
        await mine.aclose()
    assert now() - began <= time.monotonic() - really_began


async def test_a_run_is_approved_through_another_kernel(journal):
    paid = []

    @tool(effect="write", approval=True)
    async def pay(amount: int):
        await asyncio.sleep(5)
        paid.append(amount)

    def kernel():
        return Kernel(
            lambda run, _: run.call(pay, {"amount": 7}), model=Scripted(""), tools=[pay], journal=journal()
        )

    async with kernel() as first:
        paused = await first.run("Pay.", run_id="a")
    assert (await statuses(journal()), paid) == ([("a", "paused")], [])
    async with kernel() as second:
        await second.resume("a", approve=[paused.pending[0].id])
        assert ((await second.run("Pay.", run_id="a")).status, paid) == ("finished", [7])
