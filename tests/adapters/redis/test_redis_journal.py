"""What is Redis's own: outages, restarts, damaged data and passwords."""

import asyncio
import sys
import traceback
from datetime import timedelta

import pytest
from redis import Redis

from fanjoin import JournalError, RunBusy
from fanjoin.adapters import RedisJournal, RedisLimits
from fanjoin.adapters.redis import connection
from support.servers import DURABLE, redis_server

NEW = ("Why?", "first")
RUN = "fanjoin:journal:run:a"


@pytest.fixture
def server():
    with redis_server() as server:
        yield server


def command(server, *words):
    with Redis.from_url(server.url) as client:
        return client.execute_command(*words)


async def fill(server):
    lease = await RedisJournal(server.url).claim("a", create=NEW)
    await lease.append(["second", "third"], "paused")
    await lease.release()


async def test_a_durable_redis_can_restart_under_a_run():
    with redis_server(*DURABLE) as server:
        await fill(server)
        lease = await (journal := RedisJournal(server.url)).claim("b", create=NEW)
        server.kill()
        await asyncio.gather(lease.append(["second"], "finished"), asyncio.to_thread(server.start))
        await lease.release()
        await (resumed := await journal.claim("a")).release()
        assert (await journal.read("b"), len(resumed.entries)) == (["first", "second"], 3)


async def test_a_redis_that_stays_down(server, monkeypatch):
    monkeypatch.setattr(connection, "OUTAGE_SECONDS", 0.1)
    lease = await (journal := RedisJournal(server.url)).claim("a", create=NEW)
    server.kill()
    for attempt in (lease.append(["second"], "running"), journal.runs(), journal.claim("b", create=NEW)):
        with pytest.raises(JournalError, match=f"Redis at {server.url} cannot be reached"):
            await attempt
    await lease.release()


async def test_a_write_whose_reply_is_lost_is_stored_once(server):
    journal = RedisJournal(server.url)
    send, replies = journal._store.connection.run, []

    def lose_every_other_reply(*arguments):
        replies.append(send(*arguments))
        if len(replies) % 2:
            raise connection.RedisFailure("no reply", transient=True)
        return replies[-1]

    journal._store.connection.run = lose_every_other_reply
    lease = await journal.claim("a", create=NEW)
    await lease.append(["second"], "finished")
    await lease.release()
    assert await RedisJournal(server.url).read("a") == ["first", "second"]


async def test_an_expired_lease_serves_until_another_owner_claims_the_run(server):
    old = await RedisJournal(server.url).claim("a", create=NEW)
    command(server, "HSET", RUN, "expires", 1)
    await old.append(["second"], "running")
    command(server, "HSET", RUN, "expires", 1)
    new = await RedisJournal(server.url).claim("a")
    with pytest.raises(RunBusy):
        await old.append(["late"], "finished")
    await old.release()
    await new.append(["third"], "finished")
    await new.release()
    assert await RedisJournal(server.url).read("a") == ["first", "second", "third"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (("HDEL", RUN, "2"), "is damaged"),
        (("HDEL", RUN, "length"), "is damaged"),
        (("HSET", RUN, "1", "7 secund"), "is damaged"),
        (("DEL", RUN), "evicted or deleted"),
        (("SET", "fanjoin:journal:format", 2), "format 2, newer"),
        (("SET", "fanjoin:journal:format", "A4"), "another program"),
        (("SET", RUN, "theirs"), "wrong kind of value"),
    ],
)
async def test_damaged_foreign_and_newer_data(server, damage, message):
    await fill(server)
    command(server, *damage)
    before, journal = command(server, "DUMP", "fanjoin:journal:runs"), RedisJournal(server.url)
    for attempt in (journal.read("a"), journal.claim("a", create=NEW)):
        with pytest.raises(JournalError, match=message):
            await attempt
    assert command(server, "DUMP", "fanjoin:journal:runs") == before


async def test_pruning_clears_an_evicted_run(server):
    await fill(server)
    command(server, "DEL", RUN)
    journal = RedisJournal(server.url)
    assert (await journal.prune(older_than=timedelta(0), unfinished=True), await journal.runs()) == (1, [])


async def test_a_full_redis_stores_nothing(server):
    lease = await (journal := RedisJournal(server.url)).claim("a", create=NEW)
    command(server, "CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(JournalError, match="maxmemory"):
        await lease.append(["second"], "finished")
    await lease.release()
    assert (await journal.read("a"), await journal.prune(older_than=timedelta(0), unfinished=True)) == (
        ["first"],
        1,
    )


async def test_prefixes_keep_journals_apart(server):
    await fill(server)
    assert await RedisJournal(server.url, prefix="other").runs() == []


@pytest.mark.parametrize("form", ["redis://:{}@{}/0", "redis://default:{}@{}", "redis://{1}?password={0}"])
async def test_a_password_works_and_is_never_shown(form):
    with redis_server("--requirepass", "hunter/2") as server:
        right, wrong = (form.format(word, server.address) for word in ("hunter%2F2", "hunter3"))
        assert await RedisJournal(right).runs() == []
        with pytest.raises(JournalError, match="refused") as caught:
            await RedisJournal(wrong).runs()
    shown = [RedisJournal(right), RedisLimits(right, "x", rpm=1), *traceback.format_exception(caught.value)]
    assert "hunter" not in repr(shown)


@pytest.mark.parametrize(
    "url",
    ["redis://:hunter/2@127.0.0.1", "redis://me:1?hunter@127.0.0.1", "http://:hunter@127.0.0.1", "hunter"],
)
def test_a_bad_url_is_not_repeated(url):
    with pytest.raises(ValueError, match="percent-encoded") as caught:
        RedisJournal(url)
    assert "hunter" not in "".join(traceback.format_exception(caught.value))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ImportError, match=r"fanjoin\[redis\]"):
        RedisJournal("redis://127.0.0.1")
