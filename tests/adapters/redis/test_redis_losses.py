"""What Redis has lost, or may have, is never run again. Each `RedisJournal` is as far apart as a process."""

import asyncio
import time
from datetime import timedelta

import pytest
from redis import Redis

from fanjoin import JournalError, Kernel, RunBusy, UnknownRun, tool
from fanjoin.adapters import RedisJournal
from fanjoin.adapters.redis import connection, losses
from fanjoin.adapters.redis.losses import RunLost
from support.models import Scripted
from support.servers import DURABLE, redis_server

NEW = ("Why?", "first")
RUN = "fanjoin:journal:run:a"
NO_INFO = ("--rename-command", "INFO", "")
NO_CONFIG = ("--rename-command", "CONFIG", "")
RESTRICTED = ("--user", "default", "on", "nopass", "~fanjoin:*", "+@all", "-@dangerous", "+save")


@pytest.fixture
def server(request):
    with redis_server(*getattr(request, "param", ())) as server:
        yield server


def command(server, *words):
    with Redis.from_url(server.url) as client:
        return client.execute_command(*words)


def restart(server):
    server.kill()
    server.start()


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


async def write(journal, status="paused", run_id="a", entry="more"):
    lease = await journal.claim(run_id, create=NEW)
    await lease.append([entry], status)
    await lease.release()


async def is_lost(journal):
    for attempt in (journal.read, journal.claim, lambda run_id: journal.claim(run_id, create=NEW)):
        with pytest.raises(RunLost, match=r"'a' .* is lost.* use a new id"):
            await attempt("a")
    return True


async def test_a_run_lost_during_a_write_does_not_write_again(server):
    paid = []

    @tool(effect="write")
    async def pay():
        paid.append(command(server, "FLUSHALL"))

    def kernel():
        journal = RedisJournal(server.url)
        return Kernel(lambda run, _: run.call(pay, {}), model=Scripted(""), journal=journal)

    async with kernel() as first, kernel() as second:
        for each in (first, first, second):
            with pytest.raises(RunLost):
                await each.run("Pay.", run_id="a")
    assert len(paid) == 1


@pytest.mark.parametrize("status", ["running", "paused", "finished"])
async def test_a_loss_that_one_process_can_see_is_made_known_to_all(server, status):
    await write(journal := RedisJournal(server.url), status)
    command(server, "FLUSHALL")
    assert await is_lost(journal)
    assert await is_lost(RedisJournal(server.url, trust_restarts=True))
    assert [(run.run_id, run.status) for run in await journal.runs()] == [("a", "interrupted")]


async def test_a_loss_stays_known_if_its_mark_is_lost_or_cannot_be_stored(server):
    await write(journal := RedisJournal(server.url))
    for memory in (0, 0, 1):
        command(server, "FLUSHALL")
        command(server, "CONFIG", "SET", "maxmemory", memory)
        assert await is_lost(journal)


@pytest.mark.parametrize("taken_over", [False, True])
async def test_an_owner_whose_entries_are_lost_is_not_told_that_the_run_is_busy(server, taken_over):
    await write(RedisJournal(server.url))
    backup = command(server, "DUMP", RUN)
    lease = await RedisJournal(server.url).claim("a")
    await lease.append(["a payment is about to be sent"], "running")
    command(server, "RESTORE", RUN, 0, backup, "REPLACE")
    if taken_over:
        await write(RedisJournal(server.url), entry="as many entries, but not the same")
    with pytest.raises(RunLost):
        await lease.append(["it was sent"], "running")
    await lease.release()
    assert await is_lost(RedisJournal(server.url))


async def test_an_owner_marks_a_loss_before_its_next_write(server):
    lease = await RedisJournal(server.url, lease_seconds=0.1).claim("a", create=NEW)
    command(server, "FLUSHALL")
    until(lambda: command(server, "EXISTS", RUN))
    assert await is_lost(RedisJournal(server.url))
    await lease.release()


@pytest.mark.parametrize("status", ["paused", "finished"])
async def test_a_run_that_another_process_pruned_is_not_lost(server, status):
    await write(journal := RedisJournal(server.url), status)
    await RedisJournal(server.url).prune(older_than=timedelta(0), unfinished=True)
    with pytest.raises(UnknownRun):
        await journal.read("a")
    await write(journal, entry="anew")
    assert await journal.read("a") == ["first", "anew"]
    command(server, "DEL", RUN, "fanjoin:journal:runs")
    assert await is_lost(journal)


async def test_only_pruning_unfinished_runs_frees_a_lost_id(server):
    await write(journal := RedisJournal(server.url), "finished")
    command(server, "FLUSHALL")
    assert await is_lost(journal)
    assert await RedisJournal(server.url).prune(older_than=timedelta(0)) == 0
    assert await RedisJournal(server.url).prune(older_than=timedelta(0), unfinished=True) == 1
    await write(journal)


async def test_only_the_latest_runs_are_remembered(server, monkeypatch):
    monkeypatch.setattr(losses, "_REMEMBERED_RUNS", 2)
    journal = RedisJournal(server.url)
    for run_id in "abac":
        await write(journal, run_id=run_id)
    command(server, "FLUSHALL")
    assert await is_lost(journal)
    await write(journal, run_id="b")


@pytest.mark.parametrize("server", [RESTRICTED, NO_INFO + NO_CONFIG], indirect=True)
async def test_runs_are_shared_without_info_until_the_script_cache_is_emptied(server):
    leases = await asyncio.gather(*(RedisJournal(server.url).claim(each, create=NEW) for each in "abcdef"))
    with pytest.raises(RunBusy):
        await RedisJournal(server.url).claim("a")
    for run_id, lease in zip("abcdef", leases, strict=True):
        await lease.release()
        await write(RedisJournal(server.url), run_id=run_id)
    command(server, "SCRIPT", "FLUSH")
    with pytest.raises(RunLost, match="has restarted"):
        await RedisJournal(server.url).claim("a")


@pytest.mark.parametrize("server", [NO_INFO], indirect=True)
async def test_a_restart_just_after_the_marker_was_checked_is_noticed(server):
    await write(journal := RedisJournal(server.url))
    has_marker, restarts = journal._store.connection.has_marker, [("SCRIPT", "FLUSH")]

    def check_and_restart(marker):
        found = has_marker(marker)
        if restarts:
            command(server, *restarts.pop())
        return found

    journal._store.connection.has_marker = check_and_restart
    with pytest.raises(RunLost, match="has restarted"):
        await journal.claim("a")


@pytest.mark.parametrize("server", [NO_INFO], indirect=True)
async def test_a_run_stored_without_a_server_s_id_is_readable_and_in_doubt(server):
    await write(RedisJournal(server.url))
    command(server, "HSET", RUN, "server", "")
    command(server, "HDEL", RUN, "synced")
    command(server, "DEL", "fanjoin:journal:meta")
    assert await RedisJournal(server.url).read("a") == ["first", "more"]
    with pytest.raises(RunLost, match=r"without INFO.* trust_restarts=True"):
        await RedisJournal(server.url).claim("a")
    await write(RedisJournal(server.url, trust_restarts=True))
    await write(RedisJournal(server.url))


@pytest.mark.slow
@pytest.mark.parametrize("server", [(), RESTRICTED, NO_INFO, NO_CONFIG], indirect=True)
async def test_a_redis_that_came_back_with_old_data_is_not_believed(server):
    await write(RedisJournal(server.url), "finished", "b")
    lease = await RedisJournal(server.url, lease_seconds=600).claim("a", create=NEW)
    command(server, "SAVE")
    await lease.append(["a payment is about to be sent"], "running")
    restart(server)
    with pytest.raises(RunLost, match=r"could repeat a side effect: Redis has restarted.* trust_restarts"):
        await RedisJournal(server.url).claim("a")
    for run_id in "bcc":
        await write(RedisJournal(server.url), run_id=run_id)
    with pytest.raises(RunLost, match="is lost"):
        await lease.append(["it was sent"], "running")
    await lease.release()
    assert await is_lost(RedisJournal(server.url, trust_restarts=True))


@pytest.mark.slow
@pytest.mark.parametrize("server", [(), RESTRICTED], indirect=True)
async def test_a_run_in_progress_goes_on_if_its_entries_survived(server):
    lease = await RedisJournal(server.url).claim("a", create=NEW)
    command(server, "SAVE")
    restart(server)
    await lease.append(["second"], "finished")
    await lease.release()


@pytest.mark.slow
async def test_a_run_that_an_outage_stopped_is_not_started_afresh(server, monkeypatch):
    monkeypatch.setattr(connection, "OUTAGE_SECONDS", 0.1)
    lease = await (journal := RedisJournal(server.url)).claim("a", create=NEW)
    server.kill()
    with pytest.raises(JournalError, match="cannot be reached"):
        await lease.append(["second"], "running")
    await lease.release()
    server.start()
    assert await is_lost(journal)


@pytest.mark.slow
@pytest.mark.parametrize("server", [DURABLE + NO_INFO], indirect=True)
async def test_a_durable_redis_needs_no_info(server):
    await write(RedisJournal(server.url))
    restart(server)
    await write(RedisJournal(server.url))


@pytest.mark.slow
@pytest.mark.parametrize("server", [DURABLE], indirect=True)
@pytest.mark.parametrize("setting", [("appendfsync", "everysec"), ("no-appendfsync-on-rewrite", "yes")])
async def test_settings_corrected_after_a_run_was_written_do_not_vouch_for_it(server, setting):
    command(server, "CONFIG", "SET", *setting)
    await write(RedisJournal(server.url))
    restart(server)
    for _ in range(2):
        with pytest.raises(RunLost, match="synced every write"):
            await RedisJournal(server.url).claim("a")


@pytest.mark.slow
@pytest.mark.parametrize("server", [(*DURABLE, "--repl-diskless-sync-delay", "0")], indirect=True)
async def test_a_replica_that_took_over_is_not_believed_however_it_syncs(server):
    await write(RedisJournal(server.url))
    with redis_server(*DURABLE, "--replicaof", "127.0.0.1", str(server.port)) as replica:
        until(lambda: command(replica, "INFO")["master_link_status"] == "up")
        command(replica, "REPLICAOF", "NO", "ONE")
        with pytest.raises(RunLost, match="a replica has taken over"):
            await RedisJournal(replica.url).claim("a")
        await write(RedisJournal(replica.url, trust_restarts=True))
        await write(RedisJournal(replica.url))
